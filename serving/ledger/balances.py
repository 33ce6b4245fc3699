"""What keys and teams have spent and reserved of their budgets, for admitting a request and for listing them.

A `payer` is the column `key_id` or `team`. Its sums are by that column's values, or for the one value in `only`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, RowMapping, Select, func, select

from serving.ledger.budgets import Budget, iso_time
from serving.ledger.database import run_sql
from serving.ledger.gateways import has_ended
from serving.ledger.records import KEY_TRUNCATION, PROFILE_WARNINGS
from serving.ledger.schema import keys, reservations, teams, totals, usage
from serving.ledger.scope import Scope
from serving.ledger.totals import CHARGED, days_of, level_for

_CUT_OFF_S = 3600
_LIMITS = ("budget_joules", "budget_period", "budget_unit", "requests_per_minute", "max_in_flight")
_SETTINGS = ("name", "team", "admin", "deadline_s", "pace_ms", "unread_pace_ms", *KEY_TRUNCATION)

Only = tuple[int | str, ...]
Run = Callable[..., Iterable[Any]]
"""Gives the rows of a statement, with the further arguments in the place of each `?`."""


def spent_by(run: Run, payer: str, only: Only, now: float, period: str, value: str = CHARGED) -> dict[Any, float]:
    """The joules, or another `value` of the totals, in the present period of a budget."""
    start, end = Budget(0, period).window(now)
    first_day, end_day = Scope(start, end or math.inf).days
    if period == "hour":  # the hourly totals name no team, so a key that has just moved brings its hour along
        source, where = _with_payer(usage.name, payer), f"day = {first_day} AND hour = {int(start // 3600)}"
    else:
        level = level_for([payer, period] if period == "day" else [payer])
        source, where = totals.name, f"level = {level.number} AND day IN ({days_of(level, first_day, end_day)})"
        where += " AND key_id = 0" * (payer == "team")
    where += f" AND {payer} = ?" * len(only)
    return dict(run(f"SELECT {payer}, sum({value}) FROM {source} WHERE {where} GROUP BY {payer}", *only))


def reserved_by(run: Run, payer: str, only: Only, now: float, *, remote: bool, ttl_s: float = 0) -> dict[Any, float]:
    """The joules that are held for requests in flight. An expiry far ahead comes from a clock that had jumped.

    To the others, a gateway that is cut off from a `remote` database looks like one that has died, but it goes on
    spending what it reserved. So its reservations are held for long, unless its process is known to have ended.
    """
    query = (
        f"SELECT {payer}, gateway, max(expires_at), sum(joules) FROM {_with_payer(reservations.name, payer)} "
        f"WHERE expires_at BETWEEN ? AND ?{f' AND {payer} = ?' * len(only)} GROUP BY {payer}, gateway"
    )
    reserved = defaultdict[Any, float](float)
    for whose, gateway, expires_at, joules in run(query, now - _CUT_OFF_S * remote, now + ttl_s + _CUT_OFF_S, *only):
        if expires_at > now or ("@" in gateway and not has_ended(gateway)):  # ids from schema 0002 name no machine
            reserved[whose] += joules
    return reserved


def list_keys(
    connection: Connection, now: float, key_id: int | None = None, *, budgets_only: bool = False
) -> list[dict[str, Any]]:
    """Each key with the state of its budget. For a key with no budget, `spent_joules` is all that it ever drew.

    With `budgets_only`, the valid keys that have one.
    """
    query = select(keys, keys.c.id.label("key_id")).where(Scope(key_id=key_id).owns(keys.c.id))
    if budgets_only:
        query = query.where(keys.c.budget_joules.is_not(None), keys.c.revoked_at.is_(None))
    return [
        {
            **{name: row[name] for name in _SETTINGS},
            **{name: bool(row[name]) for name in ("metrics_only", "may_raise_priority")},
            "models": row["models"] and json.loads(row["models"]),
            "created_at": iso_time(row["created_at"]),
            "revoked_at": iso_time(row["revoked_at"]),
            **balance,
        }
        for row, balance in _balances(connection, query, "key_id", now)
    ]


def list_teams(
    connection: Connection, now: float, key_id: int | None = None, *, budgets_only: bool = False
) -> list[dict[str, Any]]:
    """As `list_keys`, for each team or for one key's. `keys` is how many valid keys it has."""
    members = select(func.count()).where(keys.c.team == teams.c.name, keys.c.revoked_at.is_(None))
    query = select(teams, teams.c.name.label("team"), members.scalar_subquery().label("members"))
    if budgets_only:
        query = query.where(teams.c.budget_joules.is_not(None))
    if key_id is not None:
        query = query.where(teams.c.name.in_(select(keys.c.team).where(keys.c.id == key_id).correlate(None)))
    found = _balances(connection, query, "team", now)
    return [{"name": row["name"], "keys": row["members"], **balance} for row, balance in found]


def spending_warnings(connection: Connection, now: float) -> dict[str, list[str]]:
    """The profile's warnings on the requests that each key's `spent_joules` covers, by the key's name."""
    counts = cache(partial(spent_by, partial(run_sql, connection), "key_id", (), now))
    return {
        name: [code for code in PROFILE_WARNINGS if counts(period or "total", f"{code}_requests").get(key_id)]
        for key_id, name, period in connection.execute(select(*keys.c["id", "name", "budget_period"])).all()
    }


def _balances(
    connection: Connection, query: Select[Any], payer: str, now: float
) -> Iterator[tuple[RowMapping, dict[str, Any]]]:
    """Each key or team that a query finds, in the order of their names, with its limits and its balance."""
    if not (rows := connection.execute(query.order_by("name")).mappings().all()):
        return
    run, only = partial(run_sql, connection), (rows[0][payer],) if len(rows) == 1 else ()
    reserved = reserved_by(run, payer, only, now, remote=connection.dialect.name != "sqlite")
    spending = cache(partial(spent_by, run, payer, only, now))
    for row in rows:
        budget = None if row["budget_joules"] is None else Budget(row["budget_joules"], row["budget_period"])
        start, reset = budget.window(now) if budget else (0.0, None)
        spent, held = row["spent_joules"], reserved.get(row[payer], 0.0)
        if row["window_start"] != start:
            spent = spending(row["budget_period"] or "total").get(row[payer], 0.0)
        balance = {
            "spent_joules": spent,
            "reserved_joules": held,
            "remaining_joules": budget and max(0.0, budget.joules - spent - held),
            "resets_at": iso_time(reset),
        }
        yield row, {name: row[name] for name in _LIMITS} | balance


def _with_payer(table: str, payer: str) -> str:
    return f"{table} JOIN {keys.name} ON {keys.name}.id = key_id" if payer == "team" else table
