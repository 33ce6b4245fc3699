"""A source's power, load and meter totals over time, gathered in memory and sent to the ledger as they change."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from typing import Generic, TypeVar

from serving.ledger.records import MeterHour, TimelineStep

_KEPT_S = 3600

Totals = TypeVar("Totals", MeterHour, TimelineStep)


class Series(Generic[Totals]):
    """Totals for each step of the wall clock."""

    def __init__(self, kind: type[Totals], step_s: int) -> None:
        self._step_s = step_s
        self._steps: defaultdict[int, Totals] = defaultdict(kind)
        self._changed: set[int] = set()
        self._oldest_s = 0.0

    def over(self, start_s: float, end_s: float) -> Iterator[tuple[Totals, float]]:
        """The steps that a span of monotonic time touches, each with its fraction of the span, for adding to."""
        offset = time.time() - time.monotonic()
        start_s, end_s = max(start_s + offset, self._oldest_s), max(end_s + offset, self._oldest_s)
        step = self._step_s
        for index in range(int(start_s // step), int(end_s // step) + 1):
            self._changed.add(index)
            inside_s = min(end_s, (index + 1) * step) - max(start_s, index * step)
            yield self._steps[index], inside_s / (end_s - start_s) if end_s > start_s else 1.0

    def changes(self) -> dict[int, tuple[float, ...]]:
        """The totals that changed since the last call, by step number. Steps that ended an hour ago are closed."""
        changes = {index: astuple(self._steps[index]) for index in self._changed}
        self._changed.clear()
        self._oldest_s = max(self._oldest_s, time.time() - _KEPT_S)
        for index in [index for index in self._steps if (index + 1) * self._step_s < self._oldest_s]:
            del self._steps[index]
        return changes
