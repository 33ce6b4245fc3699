"""`/v1/responses`."""

from typing import Any

from serving.api.dialects.base import TEMPLATE_FIELDS, Dialect, as_chat_tool, template_options
from serving.api.events import KEEP_ALIVE_COMMENT, EventStream, energy_comment, parse_event, payload_of, write_named
from serving.api.prompts import Chat, Edit, Json, holding_text
from serving.errors import ApiError, Overflow, invalid
from serving.pricing import Pricing

_ITEM_FIELDS = ("type", "id", "call_id", "status", "role", "content", "encrypted_content")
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

    def ending(self, energy: Json) -> bytes:
        assert self._held is not None
        return write_named({**self._held, "response": {**self._held["response"], "energy": energy}, "energy": energy})

    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        if self._held is not None:
            return self.ending(energy)
        if error is None:
            return energy_comment(energy) + b"data: [DONE]\n\n" * self.done
        number = self._last_event().get("sequence_number")
        return energy_comment(energy) + _error_event(error.body(), number + 1 if isinstance(number, int) else 0)

    def _inspect(self, raw: bytes) -> bytes:
        event = parse_event(raw)
        if self.answer_id is None and event is not None and isinstance(event.get("response"), dict):
            self.answer_id = event["response"].get("id")
        if event is None or event.get("type") not in _ENDINGS or not isinstance(event.get("response"), dict):
            self.done = payload_of(raw) == b"[DONE]"
            return b"" if self.done else raw + b"\n\n"
        usage = event["response"].get("usage")
        self._held, self.usage, self.done = event, usage if isinstance(usage, dict) else None, True
        return b""


class Responses(Dialect):
    """OpenAI's Responses API. Each input item reads as one message, after one for the instructions."""

    path, prompt_field, read_fields = "/responses", "input", ("instructions", *TEMPLATE_FIELDS)
    smallest = {"input": "Hi", "max_output_tokens": 1, "store": False}
    cap_fields = ("max_output_tokens", "n_predict")
    shaping_fields = ("reasoning", "previous_response_id")
    keep_alive = KEEP_ALIVE_COMMENT
    rewords_overflow = True
    vllm_bounds_thinking_since = (0, 34)

    def error(self, error: ApiError) -> Json:
        """The error's body. Codex knows an overflow by its code alone, so every overflow has that code."""
        body = error.body()
        return {"error": body["error"] | {"code": "context_length_exceeded"}} if isinstance(error, Overflow) else body

    def error_event(self, error: ApiError) -> bytes:
        """The error as two events: OpenAI's libraries raise on the first, and Codex reads only the second."""
        body = self.error(error)
        failed = {"type": "response.failed", "sequence_number": 1, "response": {"status": "failed", **body}}
        return _error_event(body, 0) + write_named(failed)

    def unpriced(self, body: Json) -> str | None:
        return "A background response cannot be priced" if body.get("background") else None

    def continues(self, body: Json) -> bool:
        return bool(body.get("previous_response_id") or body.get("conversation"))

    def stores(self, body: Json) -> bool:
        return body.get("store") is not False

    def stream(self, body: Json, pricing: Pricing, *, running_count: bool) -> tuple[EventStream, Json]:
        return ResponseStream(), {}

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

    def write(self, body: Json, edit: Edit) -> Json:
        items, first = body["input"], bool(body.get("instructions"))
        if isinstance(items, str):
            return {"input": edit.contents.get(first, items)}

        def item_at(index: int) -> Any:
            item = items[index - first]
            field = "output" if "output" in item else "content"
            return {**item, field: edit.contents[index]} if index in edit.contents else item

        order = [each for each in edit.order if not (first and each == 0)]
        return {"input": [item_at(each) if isinstance(each, int) else each for each in order]}

    def aside(self, body: Json, edit: Edit, cap: int) -> Json:
        return super().aside(body, edit, cap) | {"store": False}


def _error_event(body: Json, sequence_number: int) -> bytes:
    return write_named({**body["error"], "type": "error", "sequence_number": sequence_number, **body})


def _as_message(item: Json) -> Json:
    read: tuple[str, ...] = ()
    if isinstance(item.get("role"), str):
        message = {"role": item["role"], "content": item.get("content")}
    elif "call_id" in item and "output" in item:
        message, read = {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}, ("output",)
    elif item.get("type") == "reasoning":
        thought = item.get("content") or item.get("summary")
        message = {"role": "assistant", "content": ""} | _as_reasoning(thought)
        read = () if item.get("content") else ("summary",)
    else:
        function = {"name": item.get("name", item.get("type")), "arguments": item.get("arguments", item)}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        message = {"role": "assistant", "content": item.get("content") or "", "tool_calls": [call]}
        read = ("name", "arguments") if "arguments" in item else tuple(item)
    rest = holding_text(item, (*_ITEM_FIELDS, *read)) if len(item) > 2 else None
    return message | {"rest of an item": rest} if rest else message


def _as_reasoning(parts: Any) -> Json:
    """A thought as a message's fields. Parts that hold more than text count as content, so nothing is missed."""
    plain = isinstance(parts, list) and all(isinstance(p, dict) and p.keys() == {"type", "text"} for p in parts)
    return {"reasoning": "\n".join(str(part["text"]) for part in parts)} if plain else {"content": parts}
