"""Bringing the running totals up to date with requests that a SweetSpot without those totals wrote."""

import re
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, case, func, insert, literal, select, union_all

from serving.ledger.database import marked, upsert_sql
from serving.ledger.records import PROFILE_WARNINGS
from serving.ledger.schema import charged_joules, keys, meter_replicas, meters, requests, totals, usage
from serving.ledger.totals import BY_KEY, BY_TEAM, BY_UPSTREAM, FINEST, LABELS, SUMS, Level, month_of, rows_to_add


def count_all(connection: Connection) -> None:
    """Fill the totals of a ledger that has had none, and list which replicas each of its meters counted."""
    connection.execute(insert(totals).from_select(totals.c.keys(), _of_requests()))
    days = connection.scalars(select(totals.c.day).where(totals.c.level == FINEST.number).distinct()).all()
    for month in {month_of(day) for day in days}:
        for level in (BY_TEAM, BY_UPSTREAM, BY_KEY):
            connection.execute(insert(totals).from_select(totals.c.keys(), _rolled_up(level, month)))
    count_missing(connection, 0)
    for source in connection.scalars(select(meters.c.source).distinct()).all():
        names = set(re.sub(r" \(\d+\)$", "", source).split("+"))  # a source is such as "a+b", or "a (2)"
        connection.execute(insert(meter_replicas), [{"source": source, "upstream": name} for name in names])


def are_missing(connection: Connection, first_day: int) -> bool:
    """Whether the hourly totals, which every release writes, have requests from that day on that the others lack."""
    hourly, daily = (
        connection.scalar(select(func.sum(table.c.requests + table.c.unserved_requests)).where(*conditions))
        for table, *conditions in (
            (usage, usage.c.day >= first_day),
            (totals, totals.c.day >= first_day, totals.c.level == BY_TEAM.number),
        )
    )
    return (hourly or 0) > (daily or 0)


def count_missing(connection: Connection, first_day: int) -> None:
    """Add those requests, with no upstream. Their own rows were deleted, or were written after the ledger's upgrade."""
    if not are_missing(connection, first_day):
        return
    cell = ("day", "key_id", "model")
    both = union_all(
        select(*usage.c[(*cell, *SUMS)]).where(usage.c.day >= first_day),
        select(*totals.c[cell], *(-column for column in SUMS.values())).where(
            totals.c.level == FINEST.number, totals.c.day >= first_day
        ),
    ).subquery()
    sums = (func.sum(both.c[name]).cast(column.type) for name, column in SUMS.items())
    query = select(*both.c[cell], *sums).group_by(*both.c[cell])
    query = query.having(func.sum(both.c.requests + both.c.unserved_requests) > 0)
    teams = dict(connection.execute(select(keys.c.id, keys.c.first_team)).all())
    found = connection.execute(query)
    changes = (((day, key_id, teams.get(key_id) or "", model, ""), rest) for day, key_id, model, *rest in found)
    if rows := rows_to_add(changes):
        connection.exec_driver_sql(marked(connection.dialect, upsert_sql(totals, add=True)), rows)


def _rolled_up(level: Level, month: int) -> Select[Any]:
    kept = [*(() if level.monthly else [totals.c.day]), *totals.c[level.labels]]
    labels = (totals.c[name] if name in level.labels else literal(none) for name, none in LABELS.items())
    day = literal(month) if level.monthly else totals.c.day
    query = select(literal(level.number), day, *labels, *map(func.sum, SUMS.values())).group_by(*kept)
    return query.where(totals.c.level == FINEST.number, totals.c.day >= month, totals.c.day < month_of(month + 31))


def _of_requests() -> Select[Any]:
    """The finest level, with the same sums as `Totals` keeps; a test compares the two."""
    row = requests.c
    served, metered, cut = row.concurrency.is_not(None), row.metered_joules.is_not(None), row.saved_joules.is_not(None)
    excess = charged_joules - row.reserved_joules
    terms: dict[str, tuple[ColumnElement[bool], Any]] = {
        "requests": (served, 1),
        "unserved_requests": (~served, 1),
        "metered_requests": (metered, 1),
        "input_tokens": (served, row.input_tokens),
        "output_tokens": (served, row.output_tokens),
        "estimated_joules": (served & ~metered, row.corrected_joules),
        "metered_joules": (metered, row.metered_joules),
        "metered_profile_joules": (metered, row.profile_joules),
        "metered_corrected_joules": (metered, row.corrected_joules),
        "excess_joules": (served & (excess > 0), excess),
        "truncated_requests": (served & cut & ~row.shadow, 1),
        "saved_joules": (served & cut & ~row.shadow, row.saved_joules),
        "shadow_requests": (served & cut & row.shadow, 1),
        "shadow_saved_joules": (served & cut & row.shadow, row.saved_joules),
        **{f"{code}_requests": (served & (row.profile_warning == code), 1) for code in PROFILE_WARNINGS},
    }
    day = func.floor(row.started_at / 86400).cast(totals.c.day.type).label("day")
    team, upstream = func.coalesce(keys.c.first_team, ""), func.coalesce(row.upstream, "")
    sums = (func.sum(case(terms[name], else_=0)) for name in SUMS)
    query = select(literal(FINEST.number), day, row.key_id, team, row.model, upstream, *sums)
    query = query.select_from(requests).outerjoin(keys, keys.c.id == row.key_id)
    return query.group_by("day", row.key_id, keys.c.first_team, row.model, row.upstream)
