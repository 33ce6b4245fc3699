"""What the ledger holds of the last minutes and hours, for the dashboard."""

from collections import defaultdict, deque
from typing import Any

import orjson
from sqlalchemy import Connection, bindparam, func, select, text

from serving.ledger.aggregates import replicas_by_source
from serving.ledger.balances import list_keys, list_teams
from serving.ledger.records import TIMELINE_STEP_S, id_prefix
from serving.ledger.schema import charged_joules, keys, refusals, requests, timeline, totals, usage
from serving.ledger.scope import LAST_DAY
from serving.ledger.totals import BY_KEY, days_of

_POINTS = 180
_RECENT_REQUESTS, _SEARCHED_REQUESTS, _SEARCHED_HOURS = 400, 20_000, 3
_LATEST_REQUESTS, _LATEST_S = 20, 300
_FAILING_REQUESTS, _FAILING_S = 3, 60
_POWER_STEPS, _POWER_AGE_S = 2, 45  # dcgm-exporter refreshes every 30 s by default
_OVER_BUDGET = ("energy_budget_exceeded", "energy_budget_reserved")

_COLUMNS = ("started_at", "duration_s", "model", "outcome", "error_status", "input_tokens", "output_tokens", "shadow")
_NEWEST = select(*requests.c[(*_COLUMNS, "tokens_before")], charged_joules).order_by(requests.c.id.desc())
_IN_AN_HOUR = select(requests.c.id).where(requests.c.id >= bindparam("first"), requests.c.id < bindparam("end"))
_SEARCHED_FROM = _IN_AN_HOUR.order_by(requests.c.id.desc()).offset(_SEARCHED_REQUESTS).limit(1).correlate(None)
_OF_A_KEY = _NEWEST.where(
    requests.c.id >= func.coalesce(_SEARCHED_FROM.scalar_subquery(), bindparam("first")),
    requests.c.id < bindparam("end"),
    requests.c.key_id == bindparam("key_id"),
).limit(_RECENT_REQUESTS)
_LATEST_HOURS = text(
    f"WITH RECURSIVE month_days(at, remaining) AS (SELECT max(day), 30 FROM {totals.name} "
    f"WHERE level = {BY_KEY.number} AND day IN ({days_of(BY_KEY, 0, LAST_DAY)}) AND key_id = :key_id "
    "UNION ALL SELECT at + 1, remaining - 1 FROM month_days WHERE remaining > 0) "
    f"SELECT DISTINCT hour FROM {usage.name} WHERE day IN (SELECT at FROM month_days) AND key_id = :key_id "
    f"ORDER BY hour DESC LIMIT {_SEARCHED_HOURS}"
)
"""The last hours in which a key had requests, within the last month in which it had any."""


def lately(connection: Connection, key_id: int | None, span_s: int, now: float) -> dict[str, Any]:
    """The dashboard's figures of this moment, with a timeline of `span_s`. A `key_id` confines them to that key's."""
    recent = _recent(connection, key_id)
    shown = ("model", "input_tokens", "output_tokens", "energy_joules")
    return {
        "is_empty": connection.scalar(select(totals.c.level).limit(1)) is None,
        "latest": _latest(recent, now),
        "budgets": orjson.dumps(_budgets(connection, key_id, now)),  # here, since they can be many
        "timeline": _timeline(connection, span_s, now) if key_id is None else None,
        "watts": _watts(connection, now) if key_id is None else None,
        "replicas": dict(replicas_by_source(connection)) if key_id is None else None,
        "recent": [
            {name: row[name] for name in shown} | {"truncated": row["tokens_before"] is not None and not row["shadow"]}
            for row in recent
            if row["output_tokens"]
        ],
    }


def _latest(recent: list[Any], now: float) -> dict[str, Any]:
    """How many of the latest requests the gateway or an engine failed, and whether they are failing still."""

    def ended_at(row: Any) -> float:
        return float(row["started_at"] + row["duration_s"])

    def failed(row: Any) -> bool:
        status = row["error_status"] or 500  # an engine's 401 and 403 are about the gateway's own key
        return row["outcome"] in ("error", "timeout") and (status >= 500 or status in (401, 403))

    latest = sorted((row for row in recent if ended_at(row) >= now - _LATEST_S), key=ended_at)[-_LATEST_REQUESTS:]
    last = [row for row in latest if row["outcome"] == "ok" or failed(row)][-_FAILING_REQUESTS:]
    failing = sum(map(failed, last)) == _FAILING_REQUESTS and ended_at(last[-1]) >= now - _FAILING_S
    return {"requests": len(latest), "failed": sum(map(failed, latest)), "failing": failing}


def _budgets(connection: Connection, key_id: int | None, now: float) -> list[dict[str, Any]]:
    """The keys' budgets, then the teams', which have no `name`. A refusal counts against the key's emptier budget."""
    of_keys: dict[str, Any] = {
        each["name"]: each | {"refused_requests": 0} for each in list_keys(connection, now, key_id, budgets_only=True)
    }
    of_teams: dict[str, Any] = {
        each["name"]: each | {"name": None, "team": each["name"], "refused_requests": 0}
        for each in list_teams(connection, now, key_id, budgets_only=True)
    }
    query = select(keys.c.name, keys.c.team, refusals.c.requests).join(keys, keys.c.id == refusals.c.key_id)
    query = query.where(refusals.c.hour == int(now // 3600), refusals.c.code.in_(_OVER_BUDGET))
    for name, team, count in connection.execute(query if key_id is None else query.where(keys.c.id == key_id)):
        if own := [each for each in (of_keys.get(name), of_teams.get(team)) if each]:
            min(own, key=lambda each: each["remaining_joules"])["refused_requests"] += count
    return [*of_keys.values(), *of_teams.values()]


def _watts(connection: Connection, now: float) -> dict[str, float | None]:
    """The present power of each source that any gateway has reported on; None if no meter was read."""
    query = select(timeline.c.source, timeline.c.metered_s, timeline.c.meter_joules)
    query = query.where(timeline.c.start >= now - _POWER_AGE_S).order_by(timeline.c.start)
    steps = defaultdict[str, deque[Any]](lambda: deque(maxlen=_POWER_STEPS))
    for step in connection.execute(query):
        steps[step.source].extend([step] if step.metered_s > 0 else [])
    return {
        source: sum(step.meter_joules for step in latest) / sum(step.metered_s for step in latest) if latest else None
        for source, latest in steps.items()
    }


def _timeline(connection: Connection, span_s: int, now: float) -> list[dict[str, float | None]]:
    """Mean power and load over all gateways. `metered_watts` is None where no meter was read."""
    step_s = max(1, round(span_s / _POINTS / TIMELINE_STEP_S)) * TIMELINE_STEP_S
    last = int(now - 1) // step_s  # still filling
    first = last - span_s // step_s
    index = (timeline.c.start // step_s).label("point")
    sums = (func.sum(column) for column in timeline.c if not column.primary_key)
    query = select(index, *sums).where(timeline.c.start >= first * step_s, timeline.c.start < last * step_s)
    quiet: dict[str, Any] = {"in_flight": 0.0, "estimated_watts": 0.0, "metered_watts": None}
    points = [{"time": at * step_s, **quiet} for at in range(first, last)]
    for at, load_s, estimated, metered_s, metered in connection.execute(query.group_by("point", timeline.c.source)):
        point = points[at - first]
        point["in_flight"] += load_s / step_s
        point["estimated_watts"] += estimated / step_s
        if metered_s:
            # Gateways on different machines may use one name for their upstreams; their seconds then overlap.
            point["metered_watts"] = (point["metered_watts"] or 0.0) + metered / min(metered_s, step_s)
    return points


def _recent(connection: Connection, key_id: int | None) -> list[Any]:
    """The latest requests, however old, newest first. Nothing finds one key's but the hours in which it had any."""
    if key_id is None:
        return list(connection.execute(_NEWEST.limit(_RECENT_REQUESTS)).mappings())
    found: list[Any] = []
    for hour in connection.scalars(_LATEST_HOURS, {"key_id": key_id}).all():
        if len(found) < _RECENT_REQUESTS:
            ids = {"first": id_prefix(hour * 3600), "end": id_prefix((hour + 1) * 3600)}
            found += connection.execute(_OF_A_KEY, {"key_id": key_id, **ids}).mappings()
    return found[:_RECENT_REQUESTS]
