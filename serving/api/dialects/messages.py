"""Anthropic's `/v1/messages`. It is read as the chat that vLLM makes of it, and sent on as it came."""

from itertools import groupby
from typing import Any

from serving.api.dialects.base import TEMPLATE_FIELDS, Dialect, chat_of, is_count
from serving.api.events import EventStream, energy_comment, parse_event, write_named
from serving.api.prompts import Chat, Edit, Json, holding_text
from serving.errors import ApiError, Overflow
from serving.pricing import Pricing, Usage

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"}
_NOT_CONTENT = ("tool_result", "tool_use", "thinking", "redacted_thinking")
_BLOCK_FIELDS = frozenset(("type", "id", "tool_use_id", "cache_control", "signature"))
_TEXT_FIELDS, _RESULT_FIELDS = _BLOCK_FIELDS | {"text"}, _BLOCK_FIELDS | {"content"}
_REPLY_FIELDS = _BLOCK_FIELDS | {"name", "input", "thinking", "data"}
_BILLING_LINE, _BILLING_CHARS = "x-anthropic-billing-header", 256
_LEAST_THINKING_TOKENS = 1024


class MessageStream(EventStream):
    """A stream of Anthropic's API. `message_start` counts the input, and `message_delta` the output or both."""

    markers = (b"message_", b"[DONE]")
    _counts: Json | None = None

    @property
    def complete(self) -> bool:
        return self.done

    def ending(self, energy: Json) -> bytes:
        stop = {"type": "message_stop"}
        events = [{**self._held, "energy": energy}, stop] if self._held else [{**stop, "energy": energy}]
        return b"".join(map(write_named, events))

    def failure(self, energy: Json, error: ApiError | None) -> bytes:
        return self._release() + energy_comment(energy) + (write_named(_error(error)) if error else b"")

    def _inspect(self, raw: bytes) -> bytes:
        event = parse_event(raw) or {}
        kind = event.get("type")
        if kind == "message_stop":
            self.done = True
            return b""
        if kind == "message_start" and isinstance(event.get("message"), dict):
            self._count(event["message"].get("usage"))
            self.opening_usage = {"output_tokens": 0} | (self._counts or {})
        if kind != "message_delta":
            return (b"" if kind in (None, "ping") else self._release()) + raw + b"\n\n"
        if self._count(event.get("usage")):
            self.usage = self._counts
        earlier, self._held = self._release(), event
        return earlier

    def _count(self, usage: Any) -> bool:
        given = {name: n for name, n in usage.items() if n is not None} if isinstance(usage, dict) else {}
        self._counts = (self._counts or {}) | given
        return "output_tokens" in given

    def _release(self) -> bytes:
        held, self._held = self._held, None
        return write_named(held) if held else b""


_Place = tuple[int | None, int | None]
"""Where a chat message comes from: the index of the request's message, and of the block if it is a result."""


class Messages(Dialect):
    path, prompt_field, read_fields = "/messages", "messages", ("system", *TEMPLATE_FIELDS)
    smallest = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    cap_fields = ("max_tokens", "n_predict")
    shaping_fields = ("thinking",)
    no_tool_choice = {"type": "none"}
    keep_alive = write_named({"type": "ping"})
    rewords_overflow = True
    vllm_bounds_thinking_since = (0, 31)

    def read(self, body: Json) -> Chat:
        options = chat_of(body.get("messages"), body).options
        if isinstance(options["tools"], list):
            options["tools"] = [_as_chat_tool(tool) for tool in options["tools"]]
        return Chat([*_as_chat(body).values()], options)

    def write(self, body: Json, edit: Edit) -> Json:
        places, messages = [*_as_chat(body)], list[Json]()
        for source, group in groupby(edit.order, lambda each: places[each][0] if isinstance(each, int) else each):
            if isinstance(source, dict):
                messages.append(source)
            elif source is not None:
                kept = {places[index][1]: edit.contents.get(index) for index in group if isinstance(index, int)}
                messages.append(_rewritten(body["messages"][source], kept))
        return {"messages": messages}

    def recognises(self, body: Json) -> bool:
        messages = body["messages"] if isinstance(body.get("messages"), list) else []
        blocks = (block for message in messages if isinstance(message, dict) for block in _blocks(message))
        return "system" in body or any(_kind(block) in ("tool_use", "tool_result") for block in blocks)

    def authorizations(self, headers: dict[bytes, bytes]) -> list[str]:
        """The credentials in both headers, since Anthropic's clients may send a placeholder in one."""
        key = headers.get(b"x-api-key")
        return [*super().authorizations(headers), *([f"Bearer {key.decode('latin-1')}"] if key else [])]

    def error(self, error: ApiError) -> Json:
        return _error(error)

    def error_event(self, error: ApiError) -> bytes:
        return write_named(_error(error))

    def stream(self, body: Json, pricing: Pricing, *, running_count: bool) -> tuple[EventStream, Json]:
        return MessageStream(), {}

    def usage(self, usage: Any) -> Usage | None:
        """The engine's counts, with the cached tokens that this API leaves out of `input_tokens` put back."""
        if not isinstance(usage, dict) or not all(is_count(usage.get(f"{n}_tokens")) for n in ("input", "output")):
            return None
        read, written = (usage.get(f"cache_{name}_input_tokens") for name in ("read", "creation"))
        input_tokens = usage["input_tokens"] + sum(filter(is_count, (read, written)))
        # vLLM writes zeros when it has no counts.
        return Usage(input_tokens, usage["output_tokens"], read if is_count(read) else None) if input_tokens else None

    def thinking_bounded(self, body: Json, tokens: int, *, offer: bool) -> Json:
        """The fields that bound the thinking, or turn it off below this API's smallest budget."""
        thinking = body["thinking"] if isinstance(body.get("thinking"), dict) else {}
        given, off = thinking.get("budget_tokens"), thinking.get("type") not in (None, "enabled", "adaptive")
        if off or not (given > tokens if is_count(given) else offer):
            return {}
        bounded = thinking | {"type": "enabled", "budget_tokens": tokens}
        return {"thinking": bounded if tokens >= _LEAST_THINKING_TOKENS else {"type": "disabled"}}


def _error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if isinstance(error, Overflow):
        message = f"prompt is too long: {error.tokens} tokens > {error.most_tokens} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}


def _blocks(message: Json) -> list[Any]:
    return message["content"] if isinstance(message.get("content"), list) else []


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _as_chat(body: Json) -> dict[_Place, Json]:
    """The request's messages as a chat, by where each comes from.

    Each tool result becomes a message of its own, so a user's message that holds only results starts no turn. An agent
    sends hundreds of blocks with each request, so this looks at each of them once.
    """
    chat: dict[_Place, Json] = {}
    if body.get("system"):
        chat[None, None] = {"role": "system", "content": _system(body["system"])}
    for source, message in enumerate(body["messages"]):
        blocks, content, extras, results = message.get("content"), [], dict[str, Any](), 0
        for number, block in enumerate(blocks) if type(blocks) is list else ():
            kind = block.get("type") if type(block) is dict else None
            if kind == "tool_result":
                chat[source, number], results = _as_result(block), results + 1
            elif kind in _NOT_CONTENT:
                _add_to_reply(extras, kind, block)
            else:
                content.append(block)
        if type(blocks) is not list or len(content) == len(blocks):
            chat[source, None] = message
        elif results < len(blocks) or len(message) > 2:
            chat[source, None] = {**message, "content": content or "", **extras}
    return chat


def _system(system: Any) -> Any:
    """The system prompt, without Claude Code's first block, which changes with every request and which vLLM drops."""
    if not isinstance(system, list) or any(_kind(b) != "text" or not isinstance(b.get("text"), str) for b in system):
        return system
    billing = system[0]["text"].startswith(_BILLING_LINE) and len(system[0]["text"]) <= _BILLING_CHARS
    blocks = system[billing:]
    return blocks if any(_rest(block, _TEXT_FIELDS) for block in blocks) else "".join(block["text"] for block in blocks)


def _rest(block: Json, known: frozenset[str] = _BLOCK_FIELDS) -> Json:
    rest = None if known.issuperset(block) else holding_text(block, known)
    return {"rest of a block": rest} if rest else {}


def _as_result(block: Json) -> Json:
    content = block.get("content")
    if type(content) is list and len(content) == 1 and type(only := content[0]) is dict:
        plain = only.get("type") == "text" and type(only.get("text")) is str and _TEXT_FIELDS.issuperset(only)
        content = only["text"] if plain else content
    return {
        "role": "tool",
        "tool_call_id": block.get("tool_use_id"),
        "content": content,
        **_rest(block, _RESULT_FIELDS),
    }


def _add_to_reply(fields: Json, kind: object, block: Json) -> None:
    """Add a call or a thought to a chat message's fields."""
    if kind == "tool_use":
        function = {"name": block.get("name"), "arguments": block.get("input") or {}}
        fields.setdefault("tool_calls", []).append({"id": block.get("id"), "type": "function", "function": function})
    elif kind == "thinking" and block.get("thinking"):
        fields["reasoning"] = fields.get("reasoning", "") + str(block["thinking"])
    if rest := _rest(block, _REPLY_FIELDS):
        fields.setdefault("rest of its blocks", []).append(rest)


def _rewritten(message: Json, kept: dict[int | None, Any]) -> Json:
    """One of the request's messages, with only what a cut keeps of it.

    `kept` has the results that stay, by their blocks, and under None the rest; each with any new content.
    """
    blocks, content = _blocks(message), kept.get(None)
    if len(blocks) == 1 == len(kept) == len(message) - 1 and next(iter(kept.values())) is None:
        return message
    if not any(_kind(block) in _NOT_CONTENT for block in blocks):
        return message if content is None else message | {"content": content}
    # New content takes the place of the first of the old, which comes after any results and before any calls.
    pending = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    new = []
    for number, block in enumerate(blocks):
        if _kind(block) == "tool_result":
            if number in kept:
                new.append(block if kept[number] is None else block | {"content": kept[number]})
        elif None in kept and (content is None or _kind(block) in _NOT_CONTENT):
            new.append(block)
        else:
            new, pending = new + pending, []
    return (message if None in kept else {"role": message["role"]}) | {"content": new + pending}


def _as_chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "input_schema" not in tool:
        return tool
    named = {"parameters" if name == "input_schema" else name: tool[name] for name in tool if name not in _BLOCK_FIELDS}
    return {"type": "function", "function": named | _rest({"parameters": tool.get("parameters")})}
