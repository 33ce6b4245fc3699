"""A source's power, load and meter totals over time, gathered in memory and sent to the ledger as they change."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from typing import Generic, TypeVar

from serving.ledger.records import MeterHour, TimelineStep

Totals = TypeVar("Totals", MeterHour, TimelineStep)


class Series(Generic[Totals]):
    """Totals for each step of the wall clock, which may jump. Nothing can be added more than `kept_s` in the past."""

    def __init__(self, kind: type[Totals], step_s: int, kept_s: float) -> None:
        self._step_s, self._kept_s = step_s, kept_s
        self._steps: defaultdict[int, Totals] = defaultdict(kind)
        self._changed: set[int] = set()
        self._sent_s: dict[int, float] = {}  # the oldest first

    def over(self, start_s: float, end_s: float) -> Iterator[tuple[Totals, float]]:
        """The steps that a span of monotonic time touches, each with its fraction of the span, for adding to."""
        now = time.time()
        offset, oldest = now - time.monotonic(), now - self._kept_s
        start_s, end_s = max(start_s + offset, oldest), max(end_s + offset, oldest)
        step = self._step_s
        for index in range(int(start_s // step), int(end_s // step) + 1):
            self._changed.add(index)
            inside_s = min(end_s, (index + 1) * step) - max(start_s, index * step)
            yield self._steps[index], inside_s / (end_s - start_s) if end_s > start_s else 1.0

    def changes(self) -> dict[int, tuple[float, ...]]:
        """The totals that changed since the last call, by step number."""
        now_s, changes = time.monotonic(), {index: astuple(self._steps[index]) for index in self._changed}
        self._changed.clear()
        for index in changes:
            self._sent_s.pop(index, None)
            self._sent_s[index] = now_s
        while self._sent_s and self._sent_s[index := next(iter(self._sent_s))] < now_s - self._kept_s - self._step_s:
            del self._sent_s[index], self._steps[index]
        return changes
