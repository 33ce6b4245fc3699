"""This process's own totals. A request only adds to plain numbers; the metrics are built from them when scraped."""

from bisect import bisect_left
from collections import Counter, defaultdict

from serving.ledger.records import Key, Row, Totals

DURATIONS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)
Labels = tuple[int, str, str | None]
"""A key's id, a model, and the key's team at the time."""


class Histogram:
    def __init__(self, bounds_s: tuple[float, ...] = DURATIONS_S) -> None:
        self.bounds_s, self.counts, self.sum_s = bounds_s, [0] * (len(bounds_s) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.sum_s += seconds


class Counters:
    def __init__(self) -> None:
        self.key_names: dict[int, str | None] = {}
        self.totals: defaultdict[Labels, Totals] = defaultdict(Totals)
        self.outcomes: Counter[tuple[Labels, str]] = Counter()
        self.durations: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.holds: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.first_tokens: defaultdict[str, Histogram] = defaultdict(lambda: Histogram((0.01, 0.025, *DURATIONS_S)))
        self.refusals: Counter[str] = Counter()

    def settled(self, row: Row, key: Key | None) -> None:
        self.key_names[row.key_id] = key.name if key else None
        self.totals[labels := (row.key_id, row.model, row.team)].add(row)
        self.outcomes[labels, row.outcome] += 1
        self.durations[row.model].add(row.duration_s)
        if row.deadline_s and row.held_s is not None:
            self.holds[row.model].add(row.held_s)
