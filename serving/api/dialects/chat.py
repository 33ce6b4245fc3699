"""`/v1/chat/completions`."""

from typing import Any

from serving.api.dialects.base import TEMPLATE_FIELDS, Dialect, chat_of, is_count
from serving.api.events import KEEP_ALIVE_COMMENT, EventStream, energy_comment, parse_event, payload_of, write_event
from serving.api.prompts import Chat, Json
from serving.errors import ApiError
from serving.pricing import Pricing


class ChunkStream(EventStream):
    """A stream of chat or completion chunks."""

    markers = (b'_tokens"', b"[DONE]")

    def __init__(self, wants_usage: bool = False, sequences: int = 1, *, own_count: bool = False) -> None:
        """Follow a stream. With `own_count`, only the gateway has asked for the usage on every chunk."""
        super().__init__()
        self._wants_usage, self._sequences, self._own_count = wants_usage, sequences, own_count
        self._totals: list[Json] = []
        self._latest: Json | None = None

    @property
    def complete(self) -> bool:
        """Whether the stream reached its end, also on an engine that sends no [DONE]."""
        if self.done or (self._held is not None and not self._held.get("choices")):
            return True
        return self._sequences == 1 and _finishes(self._held or self._last_event())

    def ending(self, energy: Json) -> bytes:
        held = self._held
        if self._wants_usage:
            if held is None:
                last = self._last_event()
                held = {name: last[name] for name in ("id", "object", "created", "model") if name in last}
                held |= {"choices": [], "usage": self.usage}
            return write_event({**held, "energy": energy}) + b"data: [DONE]\n\n"
        return self._release() + energy_comment(energy) + b"data: [DONE]\n\n"

    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        done = b"data: [DONE]\n\n" if self.done else b""
        return self._release() + energy_comment(energy) + (write_event(error.body()) if error else done)

    def _inspect(self, raw: bytes) -> bytes:
        payload = payload_of(raw)
        if payload == b"[DONE]":
            self.done = True
            if self._sequences > 1:
                self.usage = _added(self._totals) if self._totals else self._latest
            return b""
        if not payload:
            return raw + b"\n\n"
        earlier = self._release()
        event = parse_event(raw) if self.markers[0] in raw else None
        if event is None or not isinstance(event.get("usage"), dict):
            return earlier + raw + b"\n\n"
        if self._sequences == 1:
            self.usage = event["usage"]
        else:
            self._note(event)
        # llama-server puts the usage on its last choice, and vLLM can be asked to put it on every one.
        shown = self._wants_usage and not self._own_count
        if event.get("choices") and not (shown and _finishes(event)):
            del event["usage"]
            return earlier + (raw + b"\n\n" if shown else write_event(event))
        self._held = event
        return earlier

    def _note(self, event: Json) -> None:
        """Keep a usage that may not be the whole: vLLM counts each answer apart, and TensorRT-LLM each prompt."""
        self._latest = event["usage"]
        if not event.get("choices"):
            self._totals.append(event["usage"])

    def end_of_input(self) -> bytes:
        rest = super().end_of_input()
        self.usage = self.usage or (_added(self._totals) if self._totals else None)
        return rest

    def _release(self) -> bytes:
        held, self._held = self._held, None
        return write_event(held) if held is not None and self._wants_usage else b""


def _added(usages: list[Any]) -> Json:
    """The sum of several usage objects, in each field where all of them give a count."""
    columns = {name: [usage.get(name) for usage in usages] for name in usages[0]}
    return {
        name: sum(values) if all(map(is_count, values)) else _added(values)
        for name, values in columns.items()
        if all(map(is_count, values)) or all(isinstance(value, dict) for value in values)
    }


def _finishes(event: Json) -> bool:
    choices = event.get("choices")
    return isinstance(choices, list) and any(isinstance(c, dict) and c.get("finish_reason") for c in choices)


class Chunked(Dialect):
    """A dialect whose streams are chunks, which state their usage only when asked to."""

    keep_alive = KEEP_ALIVE_COMMENT

    def stream(self, body: Json, pricing: Pricing, *, running_count: bool) -> tuple[EventStream, Json]:
        options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
        wants_usage, needed = bool(options.get("include_usage")), options | {"include_usage": True}
        # vLLM counts each of several answers apart.
        own_count = running_count and pricing.sequences == 1 and not options.get("continuous_usage_stats")
        needed |= {"continuous_usage_stats": True} if own_count else {}
        changes = {"stream_options": needed} if body.get("stream") and needed != options else {}
        return ChunkStream(wants_usage, pricing.sequences, own_count=own_count), changes


class ChatCompletions(Chunked):
    path, prompt_field, read_fields, takes_video = "/chat/completions", "messages", TEMPLATE_FIELDS, True
    smallest = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

    def read(self, body: Json) -> Chat:
        return chat_of(body.get("messages"), body)
