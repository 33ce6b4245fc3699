"""A ledger's totals, whole and in groups."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import orjson
from sqlalchemy import Connection, func, select

from serving.ledger.aggregates import Aggregate, meter_cells, request_cells, shared_idle_cells
from serving.ledger.balances import list_keys, list_teams
from serving.ledger.budgets import iso_time
from serving.ledger.records import PROFILE_WARNINGS
from serving.ledger.schema import keys, meters, refusals, reservations
from serving.ledger.scope import BOUNDARY, Scope, key_id_of
from serving.ledger.totals import SUMS
from sweetspot.footprint import Factors

DIMENSIONS = ("key", "team", "model", "day")
"""Those of a report that names none."""
ALL_DIMENSIONS = (*DIMENSIONS, "month", "upstream")

Figures = dict[str, Any]

_KINDS = {name: column.type.python_type for name, column in SUMS.items()}


def report(
    connection: Connection,
    scope: Scope,
    factors: Factors,
    groupings: Sequence[Sequence[str]],
    now: float,
    *,
    share_idle: bool = False,
) -> Figures:
    """The totals in scope. A grouping has its requests under a name such as `by_team`, and its meters' other joules
    under `idle_by_team` and `unseen_by_team`.
    """
    idle = meter_cells(connection, scope, "idle_joules") if scope.is_everyone or share_idle else []

    def figures(sums: Sequence[Any]) -> Figures:
        return _figures(sums, factors)

    def idle_by(grouping: Sequence[str]) -> list[Aggregate]:
        return shared_idle_cells(connection, scope, idle, grouping) if share_idle and idle else idle

    (total,) = _group(request_cells(connection, scope, ()), (), figures) or [figures([0] * len(SUMS))]
    own_idle = idle if scope.is_everyone else idle_by(())
    idle_joules = sum(cell.sums[0] for cell in own_idle) if own_idle else None
    meter = _meter(connection, scope) if scope.is_everyone else None
    unseen_joules = meter["unseen_joules"] if meter else None
    total_joules = None if idle_joules is None else total["energy_joules"] + idle_joules + (unseen_joules or 0.0)
    lost = select(func.count(), func.coalesce(func.sum(reservations.c.joules), 0.0))
    lost = lost.where(reservations.c.expires_at <= min(now, scope.until), reservations.c.expires_at >= scope.since)
    lost_requests, lost_joules = connection.execute(lost.where(scope.owns(reservations.c.key_id))).one()
    result = {
        **total,
        "idle_joules": idle_joules,
        "unseen_joules": unseen_joules,
        "total_joules": total_joules,
        "idle": None if idle_joules is None else factors.footprint(idle_joules),
        "idle_is_shared": share_idle,
        "total": None if total_joules is None else factors.footprint(total_joules),
        "meter": meter,
        "refusals": _refusals(connection, scope),
        "expired_reservations": lost_requests,
        "expired_reservation_joules": lost_joules,
        "since": iso_time(scope.since or None),
        "until": None if scope.until > now + 1e9 else iso_time(scope.until),
        "boundary": BOUNDARY,
        **asdict(factors),
    }
    unseen = meter_cells(connection, scope, "unseen_joules") if unseen_joules else []
    for grouping in groupings:
        name = "_".join(grouping)
        result[f"by_{name}"] = _group(request_cells(connection, scope, grouping), grouping, figures)
        for kind, cells in (("idle", idle_by(grouping)), ("unseen", unseen)):
            result[f"{kind}_by_{name}"] = _group(cells, grouping, lambda sums: factors.footprint(*sums))
    return result


def usage_json(
    connection: Connection, factors: Factors, key: int | str | None, since: str | None, until: str | None
) -> bytes:
    """The body of `/v1/energy/usage`, for a key's id or name, or for everyone."""
    key_id, now = key_id_of(connection, key) if isinstance(key, str) else key, time.time()
    figures = report(connection, Scope.of_days(since, until, key_id), factors, [[by] for by in DIMENSIONS], now)
    teams = list_teams(connection, now, key_id, budgets_only=True)
    return orjson.dumps(figures | {"keys": list_keys(connection, now, key_id), "teams": teams})


def drift(connection: Connection, scope: Scope) -> list[Figures]:
    """For each upstream, how far the meter was above the profile, and above the estimates that the answers stated."""
    sums = ("metered_joules", "metered_profile_joules", "metered_corrected_joules")
    cells = sorted(request_cells(connection, scope, ["upstream"], sums), key=lambda cell: cell.labels["upstream"] or "")
    return [
        {**labels, "against_profile": metered / profile - 1, "against_estimates": metered / stated - 1}
        for labels, (metered, profile, stated) in cells
        if profile and stated
    ]


def _group(cells: list[Aggregate], by: Sequence[str], figures: Callable[[Sequence[Any]], Figures]) -> list[Figures]:
    groups: defaultdict[tuple[str | None, ...], list[Sequence[Any]]] = defaultdict(list)
    for labels, sums in cells:
        groups[tuple(labels[dimension] for dimension in by)].append(sums)
    rows = [dict(zip(by, labels, strict=True)) | figures(_added(group)) for labels, group in groups.items()]
    return sorted(rows, key=lambda row: (row.get("day") or row.get("month", ""), -row["energy_joules"]))


def _added(group: list[Sequence[Any]]) -> Sequence[Any]:
    return group[0] if len(group) == 1 else [sum(column) for column in zip(*group, strict=True)]


def _figures(sums: Sequence[Any], factors: Factors) -> Figures:
    figures = {name: kind(value) for (name, kind), value in zip(_KINDS.items(), sums, strict=True)}
    # Amendments subtract, which can leave a rounding error where nothing should be left.
    if figures["metered_requests"] == figures["requests"]:
        figures["estimated_joules"] = 0.0
    figures["excess_joules"] = max(0.0, round(figures["excess_joules"], 6))
    footprint = factors.footprint(figures["estimated_joules"] + figures["metered_joules"])
    warnings = [code for code in PROFILE_WARNINGS if figures[f"{code}_requests"]]
    return {"requests": figures["requests"], **footprint, **figures, "warnings": warnings}


def _meter(connection: Connection, scope: Scope) -> dict[str, float] | None:
    sums = (func.sum(column).label(column.name) for column in meters.c if not column.primary_key)
    totals = connection.execute(select(*sums).where(scope.within(meters.c.hour, 3600))).mappings().one()
    return {str(name): value for name, value in totals.items()} if totals["metered_s"] else None


def _refusals(connection: Connection, scope: Scope) -> list[Figures]:
    labels = (keys.c.name.label("key"), keys.c.team, refusals.c.code, refusals.c.shadow)
    count = func.sum(refusals.c.requests).cast(refusals.c.requests.type).label("requests")
    query = select(*labels, count).select_from(refusals).outerjoin(keys, keys.c.id == refusals.c.key_id)
    query = query.where(scope.within(refusals.c.hour, 3600), scope.owns(refusals.c.key_id)).group_by(*labels)
    return [
        {str(name): value for name, value in row.items()}
        for row in connection.execute(query.order_by(count.desc())).mappings()
    ]
