"""Following an engine's server-sent events. Almost all pass as the bytes that came; only the ending is rewritten."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import orjson

from serving.api.prompts import Json
from serving.errors import ApiError

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_SAMPLE_BYTES = 16 * 1024
_CALLS = ("tool_calls", "function", "name", "arguments", "partial_json")
_WRITTEN = ("text", "delta", "message", "content", "refusal", "thinking", *_CALLS)
_LINE_END = re.compile(rb"\r\n?")


class EventStream(ABC):
    """Splits what an engine sends into events. A dialect's subclass knows their meaning."""

    markers: tuple[bytes, bytes]
    """Only events that come with one of these are inspected."""

    def __init__(self) -> None:
        self.usage: Json | None = None
        """The engine's counts for the whole answer or, while it is written, for the answer so far."""
        self.opening_usage: Json | None = None
        """The counts that the engine gave before it wrote anything."""
        self.done = False
        self.answer_id: Any = None
        self.partial = bytearray()
        """What has come of an event that has not ended."""
        self._held: Json | None = None  # the event that may turn out to be the last, and so carry the energy
        self._last = b""
        self._sample: list[bytes] = []
        self._sampled_bytes = self._passed_bytes = 0

    def feed(self, data: bytes) -> bytes:
        """Take what one read gave, and return the whole events that can go on now."""
        if self.partial or not data.endswith(b"\n\n") or b"\r" in data:
            data = self._whole_events(data)
        if self._held is not None or self.markers[0] in data or self.markers[1] in data:
            data = b"".join(self._inspect(raw) for raw in data.split(b"\n\n") if raw and not self.done)
        if data:
            if data[0] != 58 or b"\ndata:" in data:  # not just a comment
                self._last = data
            self._passed_bytes += len(data)
            if self._sampled_bytes < _SAMPLE_BYTES:
                self._sample.append(data)
                self._sampled_bytes += len(data)
        return data

    def end_of_input(self) -> bytes:
        """Return a last event that lacks its blank line, as some servers send it. Half an event is dropped."""
        rest, self.partial = bytes(self.partial), bytearray()
        return self.feed(rest + b"\n\n") if payload_of(rest) == b"[DONE]" or parse_event(rest) is not None else b""

    @property
    def failed(self) -> bool:
        """Whether the engine's last word was an error."""
        last = self._last_event()
        return bool(last.get("error")) or "error" in (last.get("object"), last.get("type"))

    def error(self) -> tuple[int, bytes]:
        """The status and the body of the error with which the stream `failed`."""
        last = self._last_event()
        code = (last["error"] if isinstance(last.get("error"), dict) else last).get("code")
        return code if type(code) is int and 400 <= code < 600 else 500, json.dumps(last).encode()

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the engine said that it had finished."""

    def written(self) -> tuple[str, float]:
        """A sample of the text that has passed, and how many times as much there was in all."""
        text = "".join(text for data in self._sample for text in texts_in(data))
        return text, self._passed_bytes / max(1, self._sampled_bytes)

    @abstractmethod
    def ending(self, energy: Json) -> bytes:
        """The end of a complete stream."""

    @abstractmethod
    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        """The end of a stream that died. `error` is None if the engine has sent its own."""

    @abstractmethod
    def _inspect(self, raw: bytes) -> bytes:
        """Note what an event says, and return what can go on now."""

    def _whole_events(self, data: bytes) -> bytes:
        """Return the events that this data completes, and keep the rest. It looks at each byte once."""
        partial = self.partial
        # Only CR and LF end a line, never U+2028 or U+0085. A final CR may be the first half of a CRLF.
        if partial.endswith(b"\r"):
            data = b"\r" + data
            del partial[-1]
        unsure = b"\r" if data.endswith(b"\r") else b""
        searched = max(0, len(partial) - 1)
        partial += _LINE_END.sub(b"\n", data.removesuffix(unsure)) + unsure if b"\r" in data else data
        if (end := partial.rfind(b"\n\n", searched)) < 0:
            return b""
        self.partial = partial[end + 2 :]
        return bytes(partial[: end + 2])

    def _last_event(self) -> Json:
        return next((event for raw in reversed(self._last.split(b"\n\n")) if (event := parse_event(raw))), {})


def parse_json(data: bytes) -> Json | None:
    """An engine's JSON object; None if it is anything else."""
    try:
        value = orjson.loads(data)
    except ValueError:
        try:
            value = json.loads(data)  # Python's servers write a log probability of -Infinity, which is not JSON
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def generated_texts(value: Any, thoughts: bool = True, calls: bool = True) -> Iterator[str]:
    """The text that the model wrote, in choices, deltas or output items."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from generated_texts(item, thoughts, calls)
    elif isinstance(value, dict) and (thoughts or value.get("type") != "reasoning"):
        for name in _WRITTEN:
            if name in value and (calls or name not in _CALLS) and (thoughts or name != "thinking"):
                yield from generated_texts(value[name], thoughts, calls)
        if calls and isinstance(value.get("input"), dict):
            yield json.dumps(value["input"], ensure_ascii=False)
        if thoughts:
            yield from generated_texts(value.get("reasoning") or value.get("reasoning_content"))


def texts_in(events: bytes) -> Iterator[str]:
    """What the model wrote in each of these events."""
    for raw in events.split(b"\n\n"):
        if event := parse_event(raw):
            yield "".join(generated_texts([event.get("choices"), event.get("delta")]))


def payload_of(raw: bytes) -> bytes:
    return b"\n".join([line[5:].strip() for line in raw.split(b"\n") if line.startswith(b"data:")])


def parse_event(raw: bytes) -> Json | None:
    payload = payload_of(raw)
    return parse_json(payload) if payload.startswith(b"{") else None


def write_event(value: Json) -> bytes:
    try:
        return b"data: %s\n\n" % orjson.dumps(value)
    except TypeError:  # half of a surrogate pair, which only the standard library can write
        return b"data: %s\n\n" % json.dumps(value).encode()


def write_named(event: Json) -> bytes:
    """An event that is also named by its type."""
    return b"event: %s\n%s" % (event["type"].encode(), write_event(event))


def energy_comment(energy: Json) -> bytes:
    return b": energy %s\n\n" % orjson.dumps(energy)
