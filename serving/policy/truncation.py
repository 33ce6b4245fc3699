"""Which messages of a chat to keep.

Moving the cut throws away the engine's prefix cache, so the cut moves rarely and far. Nothing is remembered between
requests: the chat's own history is replayed, one earlier request after another, which finds the same cuts again on
any gateway.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from serving.policy.limits import Gate

PINNED_ROLES = ("system", "developer")


class Message(NamedTuple):
    """What truncation needs to know of a message."""

    role: str
    tokens: float
    calls: tuple[str, ...] = ()
    """The ids of the tool calls that it makes."""
    answers: str | None = None
    """The id of the tool call whose result it is."""


class Truncation(NamedTuple):
    tokens_before: int
    tokens_after: int
    messages_dropped: int
    messages_shortened: int
    saved_joules: float
    """Against sending everything, at the plan's concurrency and with the cache hits expected either way."""


class Selection(NamedTuple):
    kept: list[int]
    """Indices of the messages to send, in order."""
    cached_share: float
    """The share of the resulting prompt that the chat's previous request also began with."""


class _Window(NamedTuple):
    """Keeps the pinned messages, everything from `start` on and, if `start` is inside a turn, that turn's question."""

    start: int = 0
    question: int | None = None


def select(
    messages: Sequence[Message], fixed_tokens: float, gate: Gate, *, keep: float = 0.5, prefix_cache: bool = True
) -> Selection:
    """Drop the oldest turns; if the latest is too long by itself, its oldest tool exchanges too.

    `fixed_tokens` are the template's and the tool definitions'. A cut leaves at most `keep` of the room for history.
    The result may still be over a limit, when nothing more may go or a cut would cost more than it saves.
    """
    chat = _Chat(messages, fixed_tokens)
    window, size, cached = _Window(), 0.0, 0.0
    for end in chat.request_ends:
        # `size` is still the previous request's, all of which the engine is expected to hold.
        cached = size if prefix_cache else 0.0
        cached_after_cut = min(cached, chat.preamble_tokens)
        if window.question is not None and (turn := chat.turns(window.start, end)):
            window, cached = chat.from_turn(turn[0]), cached_after_cut
        size = chat.size(window, end)
        if gate.has_room(size, cached):
            continue
        cut = _deep_cut(chat, window, end, gate, keep, cached_after_cut)
        cut_size = chat.size(cut, end)
        price, answer = gate.pricing.joules, gate.planned_tokens
        cheaper = price(cut_size, answer, cached_after_cut) < price(size, answer, cached)
        if cut_size < size and (cheaper or gate.too_long(size)):
            window, size, cached = cut, cut_size, cached_after_cut
    kept = [i for i, m in enumerate(messages) if i >= window.start or i == window.question or m.role in PINNED_ROLES]
    return Selection(kept, cached / size if size else 0.0)


def _deep_cut(chat: "_Chat", window: _Window, end: int, gate: Gate, keep: float, cached: float) -> _Window:
    pinned = chat.size(_Window(end), end)
    full = min(chat.size(window, end), gate.limits.max_input_tokens or float("inf"))
    target = pinned + keep * (full - pinned)

    def deep_enough(cut: _Window) -> bool:
        size = chat.size(cut, end)
        return size <= target and gate.has_room(size, cached)

    def shallowest(among: range, cut_at: Callable[[int], _Window]) -> _Window:
        first = bisect_left(among, True, key=lambda number: deep_enough(cut_at(number)))
        return cut_at(among[min(first, len(among) - 1)])

    if turns := chat.turns(window.start, end):
        window = shallowest(turns, chat.from_turn)
    steps = chat.steps(window.start, end)
    if steps and not gate.has_room(chat.size(window, end), cached):
        window = shallowest(steps, chat.from_step)
    return window


class _Chat:
    """Where a chat may be cut, and the size of what a cut leaves."""

    def __init__(self, messages: Sequence[Message], fixed_tokens: float) -> None:
        roles = [m.role for m in messages]
        self._pinned = [*accumulate((m.tokens * (m.role in PINNED_ROLES) for m in messages), initial=fixed_tokens)]
        self._history = [*accumulate((m.tokens * (m.role not in PINNED_ROLES) for m in messages), initial=0.0)]
        self._questions = [i for i, role in enumerate(roles) if role == "user"]
        replies = [i for i in range(1, len(roles)) if roles[i] == "assistant" != roles[i - 1]]
        splits_call = _splits_a_call(messages)
        self._turn_starts = [i for i in self._questions if not splits_call[i]]
        self._step_starts = [i for i in replies if not splits_call[i]]
        self.request_ends = [*replies, len(messages)]
        self.preamble_tokens = self._pinned[next((i for i, r in enumerate(roles) if r not in PINNED_ROLES), 0)]

    def size(self, window: _Window, end: int) -> float:
        history = self._history
        question = 0 if window.question is None else history[window.question + 1] - history[window.question]
        return self._pinned[end] + question + history[end] - history[window.start]

    def turns(self, after: int, before: int) -> range:
        return range(bisect_right(self._turn_starts, after), bisect_left(self._turn_starts, before))

    def steps(self, after: int, before: int) -> range:
        return range(bisect_right(self._step_starts, after), bisect_left(self._step_starts, before))

    def from_turn(self, number: int) -> _Window:
        return _Window(self._turn_starts[number])

    def from_step(self, number: int) -> _Window:
        start = self._step_starts[number]
        asked = bisect_left(self._questions, start)
        return _Window(start, self._questions[asked - 1] if asked else None)


def _splits_a_call(messages: Sequence[Message]) -> list[int]:
    """For each index, how many tool results a cut just before it would part from their calls."""
    changes = [0] * (len(messages) + 1)
    made_at: dict[str, int] = {}
    for index, message in enumerate(messages):
        if message.answers in made_at:
            changes[made_at[message.answers] + 1] += 1
            changes[index + 1] -= 1
        made_at.update(dict.fromkeys(message.calls, index))
    return list(accumulate(changes))
