"""Counting chats and prompts, remembering the count of every piece of text seen lately."""

import json
from typing import Any, NamedTuple

import orjson

from serving.api.dialects import Chat, Json
from serving.preparing.counting.template import ChatTemplate
from serving.preparing.counting.tokenizer import Tokenizer

_REMEMBERED = 100_000
_TEXT_PARTS = ("text", "refusal", "thinking")
# Used where there is no template: role markers around a message, and a default system prompt at its longest.
_MESSAGE_TOKENS, _CHAT_TOKENS = 5, 30


class Count(NamedTuple):
    tokens: int
    warnings: tuple[str, ...] = ()


class PricedPart(dict[str, Any]):
    """A part of a message's content, such as a video, whose tokens and further joules have been worked out."""

    def __init__(self, part: Json, tokens: int, joules: float) -> None:
        super().__init__(part)
        self.tokens, self.joules = tokens, joules


class Counter:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, media_tokens: int) -> None:
        self._tokenizer, self._media_tokens = tokenizer, media_tokens
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._template: ChatTemplate | None = None
        self._tool_template: ChatTemplate | None = None
        self._separator: str | None = None
        self._overhead = dict.fromkeys(("user", "assistant"), _MESSAGE_TOKENS)
        if tokenizer.chat_template:
            self._template = self._tool_template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens)
            self._calibrate(self._template)
        if tokenizer.tool_template:
            self._tool_template = ChatTemplate(tokenizer.tool_template, tokenizer.named_tokens)

    @property
    def exact(self) -> bool:
        return self._tokenizer.exact

    def text(self, text: str) -> int:
        key = hash(text)
        tokens = self._recent.get(key)
        if tokens is None:
            tokens = self._older.get(key) or self._tokenizer.count(text)
            if len(self._recent) >= _REMEMBERED:
                self._older, self._recent = self._recent, {}
            self._recent[key] = tokens
        return tokens

    def each(self, prompt: Chat | list[str | list[int]]) -> list[Count]:
        """What a dialect read: one count for a chat, or one for each bare prompt."""
        return [self.chat(*prompt)] if isinstance(prompt, Chat) else [self.prompt(each) for each in prompt]

    def prompt(self, prompt: str | list[int]) -> Count:
        """A completion's prompt, as text or as token ids."""
        if not isinstance(prompt, str):
            return Count(len(prompt))
        return Count(self.text(prompt) + self._tokenizer.added_to_prompt, () if self.exact else ("tokens_estimated",))

    def chat(self, messages: list[Json], options: Json) -> Count:
        """The whole prompt. `options` are the template's variables, `tools` among them."""
        tools = options.get("tools")
        template = self._tool_template if tools else self._template
        media = media_parts(messages)
        warnings = () if all(isinstance(part, PricedPart) for part in media) else ("media_estimated",)
        rendered = template and template.render([_for_template(m, template) for m in messages], options)
        if template is None or not rendered:
            tokens = _CHAT_TOKENS + self._json(tools) + sum(map(self.message, messages))
            return Count(tokens, (*warnings, "tokens_estimated"))
        tokens = self._rendered(rendered) + self._media(media)
        # What a template leaves out is counted all the same: an engine may be running a template that shows it.
        if not template.shows_tools:
            tokens += self._json(tools)
        if not template.shows_calls:
            tokens += sum(map(self._calls, messages))
        return Count(tokens, warnings)

    def message(self, message: Json) -> int:
        """About what one message adds to a chat. It depends on no other message."""
        overhead = self._overhead["assistant" if message["role"] == "assistant" else "user"]
        return overhead + self.text(text_of(message)) + self._calls(message) + self._media(media_parts([message]))

    def _rendered(self, prompt: str) -> int:
        if self._separator is None:
            return self.text(prompt)
        # A tokenizer splits at special tokens before anything else, so these counts add up exactly, and earlier
        # turns are found in the cache.
        first, *rest = prompt.split(self._separator)
        return self.text(first) + sum([self.text(self._separator + piece) for piece in rest])

    def _media(self, parts: list[Any]) -> int:
        return sum([part.tokens if isinstance(part, PricedPart) else self._media_tokens for part in parts])

    def _calls(self, message: Json) -> int:
        return self._json(message.get("tool_calls") or message.get("function_call"))

    def _json(self, value: Any) -> int:
        return self.text(json.dumps(value, ensure_ascii=False)) if value else 0

    def _calibrate(self, template: ChatTemplate) -> None:
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user", "assistant", "user")]
        short, long = template.render(chat[:3], {}), template.render(chat, {})
        if not short or not long:
            return
        each_turn = {token: long.count(token) - short.count(token) for token in self._tokenizer.separators}
        if any(each_turn.values()):
            self._separator = max(each_turn, key=each_turn.__getitem__)
        turn = max(0, self._rendered(long) - self._rendered(short) - 2 * self.text("a"))
        self._overhead = {"user": turn // 2, "assistant": turn - turn // 2}


def text_of(message: Json) -> str:
    """A message's text, with the parts of list content joined as vLLM joins them."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(text for part in content if (text := part_text(part)) is not None)
    return "" if content is None else json.dumps(content, ensure_ascii=False)


def part_text(part: Any) -> str | None:
    """The text of one part of list content; None for an image or the like."""
    if not isinstance(part, dict):
        return str(part)
    return next((part[name] for name in _TEXT_PARTS if isinstance(part.get(name), str)), None)


def media_parts(messages: list[Json]) -> list[Any]:
    """The parts of these messages that are not text."""
    return [
        part for m in messages if type(m.get("content")) is list for part in m["content"] if part_text(part) is None
    ]


def extra_joules(messages: list[Json]) -> float:
    return sum([part.joules for part in media_parts(messages) if isinstance(part, PricedPart)])


def _for_template(message: Json, template: ChatTemplate) -> Json:
    role = message["role"]
    if len(message) == 2 and role in ("user", "assistant", "system") and isinstance(message.get("content"), str):
        return message
    if role == "developer" and not template.shows_developer:
        role = "system"
    elif role in ("tool", "function") and not template.shows_results:
        role = "user"
    plain = {name: value for name, value in message.items() if value is not None and value != []}
    if isinstance(plain.get("tool_calls"), list):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
    return {**plain, "role": role, "content": text_of(message)}


def _with_parsed_arguments(call: Any) -> Any:
    """The API carries arguments as a JSON string; templates expect the object."""
    try:
        return {**call, "function": {**call["function"], "arguments": orjson.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError):
        return call
