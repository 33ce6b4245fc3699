"""This process's own totals. A request only adds to plain numbers; the metrics are built from them when scraped."""

from bisect import bisect_left
from collections import Counter, defaultdict

from serving.errors import ApiError
from serving.ledger.records import Key, Row, Totals

DURATIONS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)


class Tally:
    def __init__(self) -> None:
        self.keys: dict[int, Key | None] = {}
        self.totals: defaultdict[tuple[int, str], Totals] = defaultdict(Totals)
        self.outcomes: Counter[tuple[int, str, str]] = Counter()
        self.durations: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(DURATIONS_S) + 1))
        self.duration_s: defaultdict[str, float] = defaultdict(float)
        self.refusals: Counter[str] = Counter()

    def settled(self, row: Row, key: Key | None) -> None:
        self.keys[row.key_id] = key
        self.totals[row.key_id, row.model].add(row)
        self.outcomes[row.key_id, row.model, row.outcome] += 1
        self.durations[row.model][bisect_left(DURATIONS_S, row.duration_s)] += 1
        self.duration_s[row.model] += row.duration_s

    def refused(self, refusal: ApiError) -> ApiError:
        self.refusals[refusal.code] += 1
        return refusal
