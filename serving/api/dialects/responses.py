"""`/v1/responses`."""

from typing import Any

from serving.api.dialects.base import Chat, Dialect, as_chat_tool, template_options
from serving.api.events import EventStream, Json, energy_comment, parse_event, payload_of, write_event
from serving.errors import ApiError, invalid

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponseStream(EventStream):
    """A stream of the Responses API, whose last event holds the whole response."""

    markers = (b'"response":', b"[DONE]")

    @property
    def failed(self) -> bool:
        return super().failed or (self._held is not None and self._held["type"] == "response.failed")

    @property
    def complete(self) -> bool:
        return self._held is not None

    def ending(self, energy: Json, counted_usage: Json) -> bytes:
        assert self._held is not None
        event = {**self._held, "response": {**self._held["response"], "energy": energy}, "energy": energy}
        return b"event: %s\n%s" % (event["type"].encode(), write_event(event))

    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        if self._held is not None:
            return self.ending(energy, {})
        if error is None:
            return energy_comment(energy) + b"data: [DONE]\n\n" * self.done
        body, number = error.body(), self._last_event().get("sequence_number")
        number = number + 1 if isinstance(number, int) else 0
        event = {**body["error"], "type": "error", "sequence_number": number, **body}
        return energy_comment(energy) + b"event: error\n" + write_event(event)

    def _inspect(self, raw: bytes) -> bytes:
        if not raw or self.done:
            return b""
        event = parse_event(raw)
        if event is None or event.get("type") not in _ENDINGS or not isinstance(event.get("response"), dict):
            self.done = payload_of(raw) == b"[DONE]"
            return b"" if self.done else raw + b"\n\n"
        usage = event["response"].get("usage")
        self._held, self.usage, self.done = event, usage if isinstance(usage, dict) else None, True
        return b""


class Responses(Dialect):
    """Each input item reads as one message, after one for the instructions."""

    path, prompt_field, stream_kind = "/responses", "input", ResponseStream
    cap_fields = ("max_output_tokens", "n_predict")

    def unpriced(self, body: Json) -> str | None:
        return "A background response cannot be priced" if body.get("background") else None

    def continues(self, body: Json) -> bool:
        return bool(body.get("previous_response_id") or body.get("conversation"))

    def read(self, body: Json) -> Chat:
        items = body.get("input")
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise invalid("input", "a string or a list of items")
        instructions = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        options = template_options(body)
        if isinstance(options.get("tools"), list):
            options["tools"] = [as_chat_tool(tool) for tool in options["tools"]]
        return Chat(instructions + [_as_message(item) for item in items], options)

    def write(self, body: Json, kept: list[int], shortened: dict[int, Any]) -> Json:
        items, first = body["input"], bool(body.get("instructions"))
        if isinstance(items, str):
            return {"input": shortened.get(first, items)}

        def item_at(index: int) -> Any:
            item = items[index - first]
            field = "output" if "output" in item else "content"
            return {**item, field: shortened[index]} if index in shortened else item

        return {"input": [item_at(index) for index in kept if index >= first]}


def _as_message(item: Json) -> Json:
    if isinstance(item.get("role"), str):
        return {"role": item["role"], "content": item.get("content")}
    if "call_id" in item and "output" in item:
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    if item.get("type") == "reasoning":
        return {"role": "assistant", "content": item.get("content") or item.get("summary")}
    function = {"name": item.get("name", item.get("type")), "arguments": item.get("arguments", item)}
    call = {"id": item.get("call_id"), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
