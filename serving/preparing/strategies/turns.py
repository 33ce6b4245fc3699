"""The `turns` strategy, which drops the oldest turns, and on which the others build."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

from serving.api.dialects import Chat, Json
from serving.api.request import Ask, Request
from serving.config import TruncationConfig
from serving.policy.limits import Gate
from serving.policy.truncation import PINNED_ROLES, Message, select
from serving.preparing.counting.counter import Count, Counter, extra_joules

# A message's size is known only roughly outside its chat. If the cut chat proves too long, sizes are scaled up in
# these fixed steps, so that the next turn most likely needs the same step and finds the same cut.
_SIZE_SCALES = (1, 1.05, 1.2, 1.5, 2.5, 6, 1000)


class Fitted(NamedTuple):
    """The indices of the messages to send, new content for some of them, and the size of the result."""

    kept: list[int]
    shortened: dict[int, Any]
    size: Count
    cached_tokens: int
    revise: Callable[[Request, Ask], Awaitable["Fitted"]] | None = None
    """For a strategy that can do better by asking a model. It is never called for a quote or in shadow mode."""


class Turns:
    """Fits one chat of `tokens` to its gate. `fit` does no I/O, and may run on any thread."""

    def __init__(
        self, chat: Chat, tokens: int, gate: Gate, counter: Counter, settings: TruncationConfig, prefix_cache: bool
    ) -> None:
        self.chat, self.tokens, self.gate = chat, tokens, gate
        self.counter, self.settings, self.prefix_cache = counter, settings, prefix_cache

    def fit(self) -> Fitted:
        chat, counter = self.chat, self.counter
        opening = [*(m for m in chat.messages[:1] if m["role"] in PINNED_ROLES), {"role": "user", "content": "a"}]
        fixed = counter.chat(opening, chat.options).tokens - sum(map(counter.message, opening))
        outline = self.outline(fixed)
        for scale in _SIZE_SCALES:
            scaled = outline if scale == 1 else [m._replace(tokens=m.tokens * scale) for m in outline]
            kept, share = select(scaled, fixed, self.gate, keep=self.settings.keep, prefix_cache=self.prefix_cache)
            messages = [chat.messages[i] for i in kept]
            count, gate = counter.chat(messages, chat.options), keeping(self.gate, messages)
            fitted = self.shorten(Fitted(kept, {}, count, int(count.tokens * share)), gate)
            if gate.allowed_output(fitted.size.tokens, fitted.cached_tokens) is not None:
                break
        return fitted

    def outline(self, fixed_tokens: int) -> list[Message]:
        """The messages, with the sizes by which the cut is chosen. `fixed_tokens` are the template's and the tools'."""
        messages = self.chat.messages
        asked = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        return [_outline(message, self.counter.message(message, i > asked)) for i, message in enumerate(messages)]

    def shorten(self, fitted: Fitted, gate: Gate) -> Fitted:
        """A strategy's chance to rewrite the messages that are kept."""
        return fitted


def keeping(gate: Gate, messages: list[Json]) -> Gate:
    """The gate once only these messages are left, whose videos are the only ones still to be paid for."""
    return replace(gate, pricing=gate.pricing._replace(extra_joules=extra_joules(messages)))


def _outline(message: Json, tokens: int) -> Message:
    calls, answers = message.get("tool_calls"), message.get("tool_call_id")
    ids = tuple(str(call.get("id")) for call in calls if isinstance(call, dict)) if isinstance(calls, list) else ()
    return Message(message["role"], tokens, ids, None if answers is None else str(answers))
