"""What a request puts before the model, whatever its dialect."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]

OTHER_FIELDS = "other fields"
"""In a chat's options, what else the request holds that an engine may put in the prompt. No template can name it."""

NAME_CHARS = 64  # enough for an id, or for a switch such as {"type": "function", "function": {"name": "search"}}


class Chat(NamedTuple):
    """A prompt as chat messages."""

    messages: list[Json]
    options: Json
    """Variables for the chat template."""


class Edit(NamedTuple):
    """Changes to a chat's messages."""

    order: list[int | Json]
    """The indices of those that stay and, among them, new ones with a role and a text."""
    contents: dict[int, Any]
    """New content for some that stay."""

    @property
    def kept(self) -> list[int]:
        return [each for each in self.order if isinstance(each, int)]

    def applied(self, messages: list[Json]) -> list[Json]:
        changed = {index: {**messages[index], "content": content} for index, content in self.contents.items()}
        return [changed.get(each) or messages[each] if isinstance(each, int) else each for each in self.order]


class Counted(NamedTuple):
    """A part of a prompt whose length is known."""

    tokens: int


@dataclass(frozen=True, slots=True)
class Shared:
    """A part of many prompts, which each counter counts once."""

    prompt: "Prompt"
    counts: dict[object, Any] = field(default_factory=dict)


Prompt = str | list[int] | Chat | Json | Shared | tuple["Prompt", ...]
"""A text, token ids, a chat, a mapping of fields whose use is unknown, or several of these in a row."""


def holding_text(fields: Json, known: Container[str] = ()) -> Json:
    """The fields, other than the `known`, that could add to a prompt: all but numbers, names and switches."""
    return {name: value for name, value in fields.items() if name not in known and len(str(value)) > NAME_CHARS}
