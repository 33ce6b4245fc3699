"""What a report adds up: the totals of requests under some labels, and the meters' idle and unseen joules."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, lru_cache
from operator import add
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from serving.ledger.database import run_sql
from serving.ledger.deployments import models_by_upstream
from serving.ledger.schema import keys, meter_replicas, meters, totals
from serving.ledger.scope import EPOCH, LAST_DAY, Scope
from serving.ledger.totals import CHARGED, FINEST, SUMS, Level, days_of, level_for, month_of

_WHO = ("key", "team", "model")
_METERED, _CHARGED = range(len(_WEIGHTS := ("metered_joules", CHARGED)))

Labels = dict[str, str | None]
_Use = tuple[str | None, str | None]
"""An upstream and a model."""


class Aggregate(NamedTuple):
    labels: Labels
    sums: Sequence[Any]
    """In the order of `SUMS`; for a meter, its joules alone."""


def request_cells(
    connection: Connection, scope: Scope, by: Collection[str], values: Sequence[str] = tuple(SUMS)
) -> list[Aggregate]:
    """The sums of the `values` for each combination of the labels `by`. One combination may come several times."""
    labels = [name for name in (*_WHO, "upstream") if name in by]
    columns = ["key_id" if name == "key" else name for name in labels]
    only = {name: value for name, value in (("key_id", scope.key_id), ("team", scope.team)) if value is not None}
    dated = ["day"] * ("day" in by or "month" in by)
    found: list[Any] = []
    for level, first, end in _spans(level_for([*columns, *only, *({"day"} & set(by))]), *scope.days):
        days = f"day IN ({days_of(level, first, end)})" if only else f"day >= {first} AND day < {end}"
        where = " AND ".join([f"level = {level.number}", days, *(f"{name} = ?" for name in only)])
        grouped = f" GROUP BY {', '.join(dated + columns)}" if dated or columns else " HAVING count(*) > 0"
        selected = ", ".join([*dated, *columns, *(f"CAST(sum({value}) AS {_kind(value)})" for value in values)])
        found += run_sql(connection, f"SELECT {selected} FROM {totals.name} WHERE {where}{grouped}", *only.values())
    its_key = Scope(key_id=scope.key_id).owns(keys.c.id)
    names = dict(connection.execute(select(keys.c.id, keys.c.name).where(its_key)).all()) if "key" in by else {}
    cells, width = [], len(dated) + len(labels)
    for row in found:
        named = {label: value or None for label, value in zip(labels, row[len(dated) : width], strict=True)}
        if "key" in by:
            named["key"] = names.get(named["key"])
        cells.append(Aggregate(named | _dated(row[0]) if dated else named, row[width:]))
    return cells


def meter_cells(connection: Connection, scope: Scope, joules: str) -> list[Aggregate]:
    """One column of the meters, for each day and meter. Their upstream is the meter's name, and they are nobody's."""
    day = (meters.c.hour // 24).label("day")
    query = select(day, meters.c.source, func.sum(meters.c[joules])).where(scope.within(meters.c.hour, 3600))
    found = connection.execute(query.group_by("day", meters.c.source).having(func.sum(meters.c.metered_s) > 0))
    nobody = dict.fromkeys(_WHO)
    return [Aggregate({**nobody, "upstream": source, **_dated(day)}, [total]) for day, source, total in found]


def shared_idle_cells(
    connection: Connection, scope: Scope, idle: list[Aggregate], by: Collection[str]
) -> list[Aggregate]:
    """Give each meter's `idle` to those who used its GPUs in that month, in proportion to their metered joules.

    GPUs that nobody used, such as a packed fleet's spares, stood by for all the users of their models, or else for
    everyone. The idle of a month with no use at all stays unlabelled, and is in no key's or team's scope.
    """
    used: defaultdict[Any, dict[_Use, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    everyone = replace(scope, key_id=None, team=None)
    for labels, sums in request_cells(connection, everyone, ("month", "upstream", "model"), _WEIGHTS):
        joules = used[labels["month"]][labels["upstream"], labels["model"]]
        joules[:] = map(add, joules, sums)
    users = defaultdict(list)
    for cell in request_cells(connection, scope, {"month", "upstream", "model", *set(by) - {"day"}}, _WEIGHTS):
        users[cell.labels["month"], cell.labels["upstream"], cell.labels["model"]].append(cell)
    replicas, configured = replicas_by_source(connection), models_by_upstream(connection)

    @cache
    def bearers(month: str, source: str) -> tuple[list[_Use], int, float]:
        """The uses that bear a meter's idle, which of their joules they are weighed by, and the sum of those."""
        names, uses = replicas[source] or {source}, used[month]
        models = {model for name in names for model in configured[name]}
        for weight, found in (
            (_METERED, [use for use in uses if use[0] in names]),
            (_CHARGED, [use for use in uses if use[1] in models or use[0] in names]),
            (_CHARGED, list(uses)),
        ):
            if (whole := sum(uses[use][weight] for use in found)) > 0:
                return found, weight, whole
        return [], _CHARGED, 0.0

    cells, rates = [], defaultdict[Any, float](float)  # the idle joules that each joule of a use bears
    for cell in idle:
        month, source, day = (cell.labels[name] for name in ("month", "upstream", "day"))
        found, weight, whole = bearers(month, source)
        cells += [cell] * (scope.is_everyone and not found)
        for upstream, model in found:
            shown = source if "upstream" in by and weight == _CHARGED else upstream
            rates[month, upstream, model, weight, shown, day if "day" in by else None] += cell.sums[0] / whole
    for (month, upstream, model, weight, shown, day), rate in rates.items():
        sharing = (user for user in users[month, upstream, model] if user.sums[weight] > 0)
        cells += [
            Aggregate(labels | {"upstream": shown, "day": day}, [rate * sums[weight]]) for labels, sums in sharing
        ]
    return cells


def replicas_by_source(connection: Connection) -> defaultdict[str, set[str]]:
    """The replicas on the GPUs of each source in `meters` and `timeline`."""
    replicas = defaultdict[str, set[str]](set)
    for source, upstream in connection.execute(select(meter_replicas)):
        replicas[source].add(upstream)
    return replicas


def _kind(value: str) -> str:
    """The SQL type of a value's sum. Left to itself, PostgreSQL adds integers up as decimals."""
    return "DOUBLE PRECISION" if value.endswith("joules") else "BIGINT"


def _spans(level: Level, first: int, end: int) -> Iterator[tuple[Level, int, int]]:
    """Where to read these days. A monthly level gives the whole months among them, and the finest gives the rest."""
    if not level.monthly:
        yield level, first, end
        return
    months_from = min(end, first if month_of(first) == first else month_of(month_of(first) + 31))
    months_to = max(months_from, end if end == LAST_DAY else month_of(end))
    spans = (FINEST, first, months_from), (level, months_from, months_to), (FINEST, months_to, end)
    yield from (span for span in spans if span[1] < span[2])


@lru_cache(1024)
def _dated(day: int) -> Labels:
    text = str(EPOCH + timedelta(day))
    return {"day": text, "month": text[:7]}
