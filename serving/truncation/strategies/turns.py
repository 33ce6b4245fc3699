"""The `turns` strategy, which drops the oldest exchanges and turns, and on which the others build."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from serving.api.prompts import Chat, Edit, Json
from serving.config import TruncationConfig
from serving.counting.counter import Count, Counter, media_parts, priced_parts, text_of
from serving.limits import Gate
from serving.truncation.outline import INSTRUCTION_ROLES, Message
from serving.truncation.selection import ChatSelection, KeptMessages, select

# A message's size is known only roughly outside its chat. If the cut chat proves too long, sizes are scaled up in
# these fixed steps, so that the next turn most likely needs the same step and finds the same cut.
_SIZE_SCALES = (1, 1.05, 1.2, 1.5, 2.5, 6, 1000)
_CLIENTS_OWN = re.compile(r"(?s)<([\w-]{0,20}(?:system|reminder|environment|notification)[\w-]{0,20})>.*?(?:</\1>|\Z)")
"""The tags in which agents' clients wrap what they add to a chat, such as Claude Code's `<system-reminder>`."""

BRIDGE: Json = {"role": "assistant", "content": "[...]"}
"""Stands where a cut would leave a user's message with no reply before it, if the model's template refuses that."""


class Fitted(NamedTuple):
    """A chat that has been made to fit, as far as it can be."""

    edit: Edit
    size: Count
    cached_tokens: int


class Turns:
    """Fits one chat of `tokens` to its gate. `fit` does no I/O, and may run on any thread."""

    spare_tokens = 0
    """The room that a cut leaves for something to take the place of what it drops."""
    selection: ChatSelection

    def __init__(
        self, chat: Chat, tokens: int, gate: Gate, counter: Counter, settings: TruncationConfig, prefix_cache: bool
    ) -> None:
        self.chat, self.tokens, self.gate = chat, tokens, gate
        self.counter, self.settings, self.prefix_cache = counter, settings, prefix_cache

    def fit(self) -> Fitted:
        chat, counter, settings = self.chat, self.counter, self.settings
        opening = [*(m for m in chat.messages[:1] if m["role"] in INSTRUCTION_ROLES), {"role": "user", "content": "a"}]
        fixed = counter.chat(opening, chat.options).tokens - sum(map(counter.message, opening))
        outline = self.outline(fixed)
        for scale in _SIZE_SCALES:
            self.selection = select(
                outline if scale == 1 else [_scaled(message, scale) for message in outline],
                fixed,
                self.gate,
                keep=settings.keep,
                prefix_cache=self.prefix_cache,
                keep_first=settings.keep_first,
                gap_tokens=self.spare_tokens + counter.alternates * counter.message(BRIDGE),
            )
            kept = self.selection.kept
            gate = keeping(self.gate, [chat.messages[i] for i in kept])
            fitted = self.shorten(self.counted(self.edit(kept, self.selection.window)), gate)
            spare = self.spare_tokens * (len(kept) < len(chat.messages))
            if gate.allowed_output(fitted.size.tokens + spare, fitted.cached_tokens) is not None:
                break
        return fitted

    def outline(self, fixed_tokens: int) -> list[Message]:
        """The messages, with the sizes by which the cut is chosen. `fixed_tokens` are the template's and the tools'."""
        messages = self.chat.messages
        asked = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        return [_outline(message, self.counter.message(message, i > asked)) for i, message in enumerate(messages)]

    def contents(self, window: KeptMessages) -> dict[int, Any]:
        """New content for messages in the window."""
        return {}

    def shorten(self, fitted: Fitted, gate: Gate) -> Fitted:
        """A strategy's chance to rewrite the messages that are kept, once their size is known."""
        return fitted

    def edit(self, order: list[int] | list[int | Json], window: KeptMessages) -> Edit:
        """The chat with these messages, old and new, in a form that its template accepts."""
        bridged: list[int | Json] = [*order]
        if self.counter.alternates:
            roles = [(self.chat.messages[each] if isinstance(each, int) else each)["role"] for each in order]
            spoken = [at for at, role in enumerate(roles) if role not in INSTRUCTION_ROLES]
            for before, at in reversed([*pairwise(spoken)]):
                first, second = order[before], order[at]
                were_next = isinstance(first, int) and second == first + at - before
                if roles[at] == "user" and roles[before] != "assistant" and not were_next:
                    bridged.insert(at, BRIDGE)
        return Edit(bridged, self.contents(window))

    def counted(self, edit: Edit) -> Fitted:
        count = self.counter.chat(edit.applied(self.chat.messages), self.chat.options)
        return Fitted(edit, count, int(count.tokens * self.selection.cached_share))


def keeping(gate: Gate, messages: list[Json]) -> Gate:
    """The gate once only these messages are left, whose videos are the only ones still to be paid for."""
    extra_joules = sum(part.joules for part in priced_parts(messages))
    return replace(gate, pricing=gate.pricing._replace(extra_joules=extra_joules))


def _outline(message: Json, tokens: int) -> Message:
    calls, answers = message.get("tool_calls"), message.get("tool_call_id")
    ids = tuple([str(call.get("id")) for call in calls if isinstance(call, dict)]) if isinstance(calls, list) else ()
    if message.get("function_call"):  # OpenAI's older form, which has no ids
        ids += ("",)
    if message["role"] != "user":
        return Message(message["role"], tokens, ids, None if answers is None else str(answers))
    typed = bool(_CLIENTS_OWN.sub("", text_of(message)).strip())
    return Message("user", tokens, ids, typed=typed, is_reminder=not (typed or media_parts([message])))


def _scaled(message: Message, scale: float) -> Message:
    return message._replace(tokens=message.tokens * scale, maskable_tokens=message.maskable_tokens * scale)
