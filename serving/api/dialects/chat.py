"""`/v1/chat/completions`."""

from serving.api.dialects.base import Chat, Dialect, template_options
from serving.api.events import EventStream, Json, energy_comment, parse_event, payload_of, write_event
from serving.errors import ApiError, invalid


class ChunkStream(EventStream):
    """A stream of chat or completion chunks."""

    markers = (b'_tokens"', b"[DONE]")

    @property
    def complete(self) -> bool:
        """transformers sends no [DONE]."""
        if self.done or (self._held is not None and not self._held.get("choices")):
            return True
        return self._sequences == 1 and _finishes(self._held or self._last_event())

    def ending(self, energy: Json, counted_usage: Json) -> bytes:
        held = self._held
        if self._wants_usage:
            if held is None:
                last = self._last_event()
                held = {name: last[name] for name in ("id", "object", "created", "model") if name in last}
                held |= {"choices": [], "usage": self.usage or counted_usage}
            return write_event({**held, "energy": energy}) + b"data: [DONE]\n\n"
        return self._release() + energy_comment(energy) + b"data: [DONE]\n\n"

    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        done = b"data: [DONE]\n\n" if self.done else b""
        return self._release() + energy_comment(energy) + (write_event(error.body()) if error else done)

    def _inspect(self, raw: bytes) -> bytes:
        if not raw or self.done:
            return b""
        payload = payload_of(raw)
        if payload == b"[DONE]":
            self.done = True
            return b""
        if not payload:
            return raw + b"\n\n"
        earlier = self._release()
        event = parse_event(raw) if self.markers[0] in raw else None
        if event is None or not isinstance(event.get("usage"), dict):
            return earlier + raw + b"\n\n"
        self.usage = event["usage"]
        # llama-server puts the usage on its last choice, and vLLM can be asked to put it on every one.
        if event.get("choices") and not (self._wants_usage and _finishes(event)):
            del event["usage"]
            return earlier + (raw + b"\n\n" if self._wants_usage else write_event(event))
        self._held = event
        return earlier

    def _release(self) -> bytes:
        held, self._held = self._held, None
        return write_event(held) if held is not None and self._wants_usage else b""


def _finishes(event: Json) -> bool:
    choices = event.get("choices")
    return isinstance(choices, list) and any(isinstance(c, dict) and c.get("finish_reason") for c in choices)


class Chunked(Dialect):
    """A dialect whose streams are chunks, which state their usage only when asked to."""

    def stream(self, body: Json, sequences: int) -> tuple[EventStream, Json]:
        options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
        wants_usage = bool(options.get("include_usage"))
        asking = body.get("stream") and not wants_usage
        changes = {"stream_options": {**options, "include_usage": True}} if asking else {}
        return ChunkStream(wants_usage, sequences), changes


class ChatCompletions(Chunked):
    path, prompt_field, takes_video = "/chat/completions", "messages", True

    def read(self, body: Json) -> Chat:
        messages = body.get("messages")
        if not isinstance(messages, list) or not messages:
            raise invalid("messages", "a list of at least one message")
        for index, message in enumerate(messages):
            if not isinstance(message, dict) or not isinstance(message.get("role"), str):
                raise invalid(f"messages[{index}]", "an object with a 'role'")
        return Chat(messages, template_options(body))
