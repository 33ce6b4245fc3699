"""Counting chats and prompts, remembering the count of every piece of text seen lately."""

import re
from collections.abc import Container
from typing import Any, NamedTuple, cast

import orjson

from serving.api.prompts import NAME_CHARS, OTHER_FIELDS, Chat, Counted, Json, Prompt, Shared, holding_text
from serving.counting.template import ChatTemplate, to_json
from serving.counting.tokenizer import Tokenizer

_REMEMBERED = 100_000
_TEXT_PARTS = ("text", "refusal", "thinking")
_MEDIA = ("image_url", "video_url", "audio_url", "input_audio", "file", "file_data", "image_embeds", "audio_embeds")
_MEDIA_TYPE = re.compile("image|audio|video|file|embeds|screenshot")
_PART_FIELDS = frozenset(("type", "cache_control", "signature", "annotations", "logprobs", *_MEDIA))
_MESSAGE_FIELDS = frozenset(("content", "tool_calls", "reasoning", "reasoning_content", "cache_control", "annotations"))
_PLAIN_FIELDS = _MESSAGE_FIELDS | {"role", "tool_call_id"}
_PACKED_TOKENS_PER_CHAR = 3 / 16  # of 32-bit token ids in base64
# Used where there is no template: role markers around a message, and a default system prompt at its longest.
_MESSAGE_TOKENS, _CHAT_TOKENS = 5, 30


class Count(NamedTuple):
    tokens: int
    warnings: tuple[str, ...] = ()


class PricedPart(dict[str, Any]):
    """A video or the like, with its tokens, its further joules and the time that the engine takes to read it."""

    def __init__(self, part: Json, tokens: int, joules: float, wait_s: float = 0.0) -> None:
        super().__init__(part)
        self.tokens, self.joules, self.wait_s = tokens, joules, wait_s


class Counter:
    """Counts the tokens of prompts for one model. It is safe to use from several threads."""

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
        templates = self._template, self._tool_template
        self._never_shows_reasoning = all(each is not None and not each.knows_reasoning for each in templates)
        self.exact, template = tokenizer.exact, self._template
        self.alternates = bool(template and template.alternates)
        self.drops_old_reasoning = bool(template and template.drops_old_reasoning)
        self.switches_thinking = bool(template and template.switches_thinking)

    def without_markers(self, text: str) -> str:
        """The text without the special tokens that mark roles, which an engine would take for real ones."""
        for marker in self._tokenizer.separators:
            text = text.replace(marker, "")
        return text

    def text(self, text: str) -> int:
        key = hash(text)
        tokens = self._recent.get(key)
        if tokens is None:
            tokens = self._older.get(key) or self._tokenizer.count(text)
            if len(self._recent) >= _REMEMBERED:
                self._older, self._recent = self._recent, {}
            self._recent[key] = tokens
        return tokens

    def each(self, prompts: Chat | list[Prompt]) -> list[Count]:
        """What a dialect read: one count for a chat, or one for each prompt."""
        return [self.chat(*prompts)] if isinstance(prompts, Chat) else [self.prompt(each) for each in prompts]

    def prompt(self, prompt: Prompt) -> Count:
        if isinstance(prompt, str):
            tokens = self.text(prompt) + self._tokenizer.added_to_prompt
            return Count(tokens, () if self.exact else ("tokens_estimated",))
        if isinstance(prompt, Chat):
            return self.chat(*prompt)
        if isinstance(prompt, Shared):
            return self._shared(prompt)
        if isinstance(prompt, tuple):
            counts = [self.prompt(part) for part in cast("tuple[Prompt, ...]", prompt)]
            return Count(sum([n for n, _ in counts]), tuple(code for _, codes in counts for code in codes))
        return Count(len(prompt) if isinstance(prompt, list) else self._loose(prompt))

    def _shared(self, part: Shared) -> Count:
        if self not in part.counts:
            part.counts[self] = self.prompt(part.prompt)
        return cast("Count", part.counts[self])

    def chat(self, messages: list[Json], options: Json) -> Count:
        """The whole prompt. `options` are the template's variables, `tools` among them.

        What the template leaves out is counted all the same, since an engine may be running one that shows it.
        """
        tools = options.get("tools")
        template = self._tool_template if tools else self._template
        rich = [m for m in messages if len(m) != 2 or type(m.get("content")) is not str]
        media = media_parts(rich)
        warnings = () if all(isinstance(part, PricedPart) for part in media) else ("media_estimated",)
        rendered = template and template.render([_for_template(m, template) for m in messages], options)
        if template is None or not rendered:
            tokens = _CHAT_TOKENS + self._json(tools) + self._options(options, ()) + sum(map(self.message, messages))
            return Count(tokens, (*warnings, "tokens_estimated"))
        tokens = self._rendered(rendered) + self._options(options, template.names)
        if not template.shows_tools:
            tokens += self._json(tools)
        for message in rich:
            tokens += self._beside_content(message, template.names)
            if not template.shows_calls and "tool_calls" in message:
                tokens += self._json(message.get("tool_calls"))
            if not template.shows_reasoning and ("reasoning" in message or "reasoning_content" in message):
                tokens += self._reasoning(message)
        return Count(tokens, warnings)

    def message(self, message: Json, latest: bool = True) -> int:
        """About what one message adds to a chat. Many templates show reasoning only in the `latest` turn."""
        role = message["role"]
        tokens = self._overhead["assistant" if role == "assistant" else "user"] + self.text(text_of(message))
        if len(message) == 2 and type(message.get("content")) is str and role in ("user", "assistant"):
            return tokens
        if latest or not self.drops_old_reasoning:
            tokens += self._reasoning(message)
        return tokens + self._json(message.get("tool_calls")) + self._beside_content(message, ())

    def _reasoning(self, message: Json) -> int:
        if self._never_shows_reasoning and message["role"] == "assistant":
            return 0
        return self.text(reasoning) if (reasoning := reasoning_of(message)) else 0

    def _beside_content(self, message: Json, shown: Container[str]) -> int:
        """The tokens of a message's media, and of its fields other than its text, calls and reasoning."""
        if type(message.get("content")) is not list and _is_plain(message):
            return 0
        fields = holding_text(message, _MESSAGE_FIELDS)
        tokens = self._loose({name: value for name, value in fields.items() if name not in shown}) if fields else 0
        if "name" not in shown and "name" not in fields and type(message.get("name")) is str:
            tokens += self.text(message["name"])
        for part in message["content"] if type(message.get("content")) is list else ():
            if isinstance(part, PricedPart):
                tokens += part.tokens
            elif isinstance(part, dict) and (text := part_text(part)) is None and not _is_media(part):
                tokens += self._json(part)  # such as a reference to a tool, whose definition counts among the tools
            elif isinstance(part, dict):
                rest = {n: v for n, v in holding_text(part, _PART_FIELDS).items() if v is not text and not _is_file(v)}
                tokens += self._loose(rest) + (self._media_tokens if text is None else 0)
        return tokens

    def _options(self, options: Json, shown: Container[str]) -> int:
        if len(options) == 1 and "tools" in options:
            return 0
        unshown = {name: v for name, v in holding_text(options, ("tools", OTHER_FIELDS)).items() if name not in shown}
        return self._loose(unshown) + self._loose(options.get(OTHER_FIELDS) or {})

    def _loose(self, fields: Json) -> int:
        """The most tokens that an engine could make of fields whose place in the prompt is unknown."""
        tokens = 0
        for value in fields.values():
            if isinstance(value, Counted):
                tokens += value.tokens
            elif isinstance(value, str):
                tokens += max(self.text(value), int(len(value) * _PACKED_TOKENS_PER_CHAR))
            elif _are_ids(value):
                tokens += len(value)
            elif isinstance(value, dict) and (ids := {name: v for name, v in value.items() if _are_ids(v)}):
                tokens += self._loose(ids) + self._json({name: v for name, v in value.items() if name not in ids})
            else:
                tokens += self._json(value)
        return tokens

    def _rendered(self, prompt: str) -> int:
        if self._separator is None:
            return self.text(prompt)
        # A tokenizer splits at special tokens before anything else, so these counts add up exactly, and earlier
        # turns are found in the cache.
        first, *rest = prompt.split(self._separator)
        return self.text(first) + sum([self.text(self._separator + piece) for piece in rest])

    def _json(self, value: Any) -> int:
        """A value as templates write it. Its count is remembered under an encoding that is much quicker to make."""
        if not value:
            return 0
        if (tokens := self._recent.get(key := ~hash(orjson.dumps(value)))) is None:
            tokens = self.text(text := to_json(value))
            if hash(text) in self._recent:  # so it is no guess
                self._recent[key] = tokens
        return tokens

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
    return "" if content is None else to_json(content)


def part_text(part: Any) -> str | None:
    """The text of one part of list content; None for an image or the like."""
    if not isinstance(part, dict):
        return str(part)
    if len(part) == 2 and type(part.get("text")) is str and "type" in part:
        return str(part["text"])
    if any(part.get(name) for name in _MEDIA) or _is_file(part.get("source")):
        return None
    return next((part[name] for name in _TEXT_PARTS if isinstance(part.get(name), str)), None)


def _is_media(part: Json) -> bool:
    """Whether a part without text is an image, a clip or a file."""
    named = any(part.get(name) for name in _MEDIA) or _is_file(part.get("source"))
    return named or _MEDIA_TYPE.search(str(part.get("type"))) is not None


def _is_file(source: Any) -> bool:
    """Whether this is the `source` of one of Anthropic's images, or of a document that is not plain text."""
    return isinstance(source, dict) and source.get("type") in ("base64", "url", "file")


def _is_plain(message: Json) -> bool:
    """Whether it has only the usual fields of an agent's messages, of which there are many."""
    return _PLAIN_FIELDS.issuperset(message) and len(f"{message['role']}{message.get('tool_call_id')}") <= NAME_CHARS


def _are_ids(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {int}


def reasoning_of(message: Json) -> str:
    """A message's thinking: the longer of its two fields, since engines differ on which wins."""
    first, second = message.get("reasoning"), message.get("reasoning_content")
    return max(str(first or ""), str(second or ""), key=len) if first or second else ""


def media_parts(messages: list[Json]) -> list[Any]:
    """The images, clips and files in these messages."""
    parts = (part for m in messages if type(m.get("content")) is list for part in m["content"])
    return [part for part in parts if part_text(part) is None and _is_media(part)]


def priced_parts(messages: list[Json]) -> list[PricedPart]:
    parts = (part for m in messages if type(m.get("content")) is list for part in m["content"])
    return [part for part in parts if isinstance(part, PricedPart)]


def _for_template(message: Json, template: ChatTemplate) -> Json:
    role = message["role"]
    if len(message) == 2 and role in ("user", "assistant", "system") and isinstance(message.get("content"), str):
        return message
    if (
        role == "tool"
        and len(message) == 3
        and type(message.get("tool_call_id")) is type(message.get("content")) is str
    ):
        return message if template.shows_results else {**message, "role": "user"}
    if role == "developer" and not template.shows_developer:
        role = "system"
    elif role in ("tool", "function") and not template.shows_results:
        role = "user"
    plain = {name: value for name, value in message.items() if value is not None and value != []}
    if isinstance(plain.get("tool_calls"), list):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
    if template.knows_reasoning and (reasoning := reasoning_of(message)):  # vLLM gives the template both names
        plain["reasoning"] = plain["reasoning_content"] = reasoning
    plain["role"], plain["content"] = role, text_of(message)
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    """The API carries arguments as a JSON string; templates expect the object."""
    try:
        function = call["function"]
        arguments = function["arguments"]
        return (
            {**call, "function": {**function, "arguments": orjson.loads(arguments)}} if type(arguments) is str else call
        )
    except (KeyError, TypeError, ValueError):
        return call
