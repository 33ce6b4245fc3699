"""The running totals from which reports and budgets are read, so that neither has to read the requests.

Each request is added at four levels of detail, in the transaction that writes it. A query reads the smallest level
that has the labels which it needs. Totals are never deleted, so pruning requests changes no report.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from functools import lru_cache
from operator import add
from typing import Any, NamedTuple

from serving.ledger.schema import totals
from serving.ledger.scope import EPOCH

SUMS = {str(column.name): column for column in totals.c if not column.primary_key}
CHARGED = "estimated_joules + metered_joules"
LABELS = {"key_id": 0, "team": "", "model": "", "upstream": ""}
"""Each with the value that stands for none, and that it has on the levels without it."""


class Level(NamedTuple):
    """One level of detail. The `day` of a `monthly` one is the first of its month."""

    number: int
    labels: tuple[str, ...]
    monthly: bool = False


BY_TEAM, BY_UPSTREAM, BY_KEY, FINEST = LEVELS = (
    Level(1, ("team", "model")),
    Level(2, ("team", "model", "upstream"), monthly=True),
    Level(3, ("key_id", "team", "model"), monthly=True),
    Level(4, tuple(LABELS)),
)

Cell = tuple[int, int, str, str, str]
"""A day, and the `LABELS`."""


def level_for(labels: Collection[str]) -> Level:
    """The smallest level that has these labels, among which may be `day`."""
    needed = set(labels) - {"day", "month"}
    return next(each for each in LEVELS if needed <= set(each.labels) and not (each.monthly and "day" in labels))


@lru_cache(1024)
def month_of(day: int) -> int:
    """The first day of the month that holds this day."""
    return day - (EPOCH + timedelta(day)).day + 1


def rows_to_add(changes: Iterable[tuple[Cell, Sequence[Any]]]) -> list[tuple[Any, ...]]:
    """What to add to each level for these changes to the `SUMS`, in the order in which to lock the rows."""
    rows: dict[tuple[Any, ...], Sequence[Any]] = {}
    for (day, key_id, team, model, upstream), sums in changes:
        for place in (
            (BY_TEAM.number, day, 0, team, model, ""),
            (BY_UPSTREAM.number, month_of(day), 0, team, model, upstream),
            (BY_KEY.number, month_of(day), key_id, team, model, ""),
            (FINEST.number, day, key_id, team, model, upstream),
        ):
            rows[place] = [*map(add, rows[place], sums)] if place in rows else sums
    return [(*place, *sums) for place, sums in sorted(rows.items())]


def days_of(level: Level, first: int, end: int) -> str:
    """SQL for the days that a level has rows for, from `first` to before `end`, found with one look-up each.

    The table is ordered by day, so this is what lets a query for one key or team skip all the others' rows.
    """
    following = f"SELECT min(day) FROM {totals.name} WHERE level = {level.number} AND day"
    return (
        f"WITH RECURSIVE days(at) AS (SELECT ({following} >= {first}) "
        f"UNION ALL SELECT ({following} > at) FROM days WHERE at < {end}) SELECT at FROM days WHERE at < {end}"
    )
