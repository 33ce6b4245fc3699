"""Add, change, list and load API keys."""

import math
import secrets
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, func, insert, select, update
from sqlalchemy.exc import IntegrityError

from serving.ledger.budgets import Budget, iso_time
from serving.ledger.database import Database
from serving.ledger.gateways import held_span, may_be_cut_off
from serving.ledger.records import KEY_TRUNCATION, PROFILE_WARNINGS, Key, digest
from serving.ledger.schema import keys, reservations, usage
from sweetspot.errors import InputError

_MAX_NAME_LENGTH = 200


def check_key(name: str, team: str | None, deadline_s: float | None) -> None:
    """Refuse what a key cannot have. It needs no ledger, so a mistake leaves no new file behind."""
    _check_name("the key's name", name)
    if team is not None:
        _check_name("the team's name", team)
    if deadline_s is not None and not (math.isfinite(deadline_s) and deadline_s >= 0):
        raise InputError(f"--deadline-s is {deadline_s:g}; give a finite number of seconds, 0 or more")


def add_key(database: Database, name: str, *, budget: Budget | None = None, **columns: Any) -> str:
    """Store a new key and return its secret, which cannot be read again."""
    check_key(name, columns.get("team"), columns.get("deadline_s"))
    secret = _new_secret()
    values = {"admin": False, **columns, **budget_columns(budget), "name": name, "secret_sha256": digest(secret)}
    try:
        with database.writing() as connection:
            connection.execute(insert(keys).values(**values, created_at=time.time(), revision=1, spent_joules=0.0))
    except IntegrityError as error:
        raise InputError(
            f"{database.label} already has a key named {name!r}; choose another name, "
            "or give that key a new secret with `sweetspot keys rotate`"
        ) from error
    return secret


def budget_columns(budget: Budget | None) -> dict[str, Any]:
    return {"budget_joules": budget and budget.joules, "budget_period": budget and budget.period, "window_start": None}


def change_key(database: Database, name: str, **columns: Any) -> None:
    check_key(name, None, columns.get("deadline_s"))
    with database.writing() as connection:
        statement = update(keys).where(keys.c.name == name).values(revision=keys.c.revision + 1, **columns)
        if not connection.execute(statement).rowcount:
            raise InputError(f"{database.label} has no key named {name!r}; `sweetspot keys list` shows the names")


def revoke_key(database: Database, name: str) -> None:
    change_key(database, name, revoked_at=func.coalesce(keys.c.revoked_at, time.time()))


def rotate_key(database: Database, name: str) -> str:
    """Replace a key's secret, keeping its budget and history. A revoked key works again, with the new secret only."""
    secret = _new_secret()
    change_key(database, name, secret_sha256=digest(secret), revoked_at=None)
    return secret


def load_keys(connection: Connection, known_revision: int | None) -> tuple[int, dict[str, Key] | None]:
    """The keys' revision (0 if there never was a key) and, if it is news, the valid keys by their secrets' digests."""
    revision = int(connection.scalar(select(func.sum(keys.c.revision))) or 0)
    if revision == known_revision:
        return revision, None
    return revision, {
        row["secret_sha256"]: Key(
            *(row["id"], row["name"], row["team"], row["admin"], _budget(row), row["deadline_s"], row["pace_ms"]),
            truncation=tuple((name, row[name]) for name in KEY_TRUNCATION if row[name] is not None),
        )
        for row in connection.execute(select(keys).where(keys.c.revoked_at.is_(None))).mappings()
    }


def list_keys(
    connection: Connection, now: float, key_id: int | None = None, *, budgets_only: bool = False
) -> list[dict[str, Any]]:
    """Each key with the state of its budget.

    For a key with no budget, `spent_joules` is all that it ever drew, which takes a pass over the whole history.
    Callers that poll ask for `budgets_only`: the valid keys that have one.
    """
    query = select(keys).order_by(keys.c.name)
    if budgets_only:
        query = query.where(keys.c.budget_joules.is_not(None), keys.c.revoked_at.is_(None))
    rows = connection.execute(query if key_id is None else query.where(keys.c.id == key_id)).mappings().all()
    reserved = reserved_by_key(connection, now)
    totals = _sums_within(connection, usage.c.estimated_joules + usage.c.metered_joules)
    listing = []
    for row in rows:
        budget = _budget(row)
        start, reset = budget.window(now) if budget else (0.0, None)
        spent = row["spent_joules"] if row["window_start"] == start else totals(_hours(row, now)).get(row["id"], 0.0)
        held = reserved.get(row["id"], 0.0)
        listing.append(
            {
                **{name: row[name] for name in ("name", "team", "admin", "deadline_s", "pace_ms", *KEY_TRUNCATION)},
                "created_at": iso_time(row["created_at"]),
                "revoked_at": iso_time(row["revoked_at"]),
                "budget_joules": row["budget_joules"],
                "budget_period": row["budget_period"],
                "spent_joules": spent,
                "reserved_joules": held,
                "remaining_joules": budget and max(0.0, budget.joules - spent - held),
                "resets_at": iso_time(reset),
            }
        )
    return listing


def reserved_by_key(connection: Connection, now: float) -> dict[int, float]:
    holder, expiry = (reservations.c.key_id, reservations.c.gateway), reservations.c.expires_at
    query = select(*holder, func.max(expiry), func.sum(reservations.c.joules)).group_by(*holder)
    query = query.where(expiry.between(*held_span(now, remote=connection.dialect.name != "sqlite")))
    reserved: defaultdict[int, float] = defaultdict(float)
    for key_id, gateway, expires_at, joules in connection.execute(query):
        reserved[key_id] += joules * (expires_at > now or may_be_cut_off(gateway))
    return reserved


def spending_warnings(connection: Connection, now: float) -> dict[str, list[str]]:
    """By key's name, the profile's warnings on the requests that its `spent_joules` covers."""
    counts = {code: _sums_within(connection, usage.c[f"{code}_requests"]) for code in PROFILE_WARNINGS}
    warnings = {}
    for row in connection.execute(select(keys)).mappings().all():
        warnings[row["name"]] = [code for code in PROFILE_WARNINGS if counts[code](_hours(row, now)).get(row["id"])]
    return warnings


def _sums_within(connection: Connection, value: ColumnElement[Any]) -> Callable[[tuple[int, int]], dict[int, float]]:
    """Each key's sum over some hours. Keys mostly share a few periods, so each is asked for once."""

    def sums(hours: tuple[int, int]) -> dict[int, float]:
        within = usage.c.day >= hours[0] // 24, usage.c.hour >= hours[0], usage.c.hour < hours[1]
        query = select(usage.c.key_id, func.sum(value)).where(*within).group_by(usage.c.key_id)
        return {row[0]: row[1] for row in connection.execute(query)}

    return cache(sums)


def _budget(row: RowMapping) -> Budget | None:
    return None if row["budget_joules"] is None else Budget(row["budget_joules"], row["budget_period"])


def _hours(row: RowMapping, now: float) -> tuple[int, int]:
    return (_budget(row) or Budget(0)).hours(now)


def _new_secret() -> str:
    return f"sk-ss-{secrets.token_urlsafe(32)}"


def _check_name(what: str, name: str) -> None:
    if not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise InputError(f"{what} is {name[:40]!r}; give it 1 to {_MAX_NAME_LENGTH} characters, not all blank")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"{what} {name!r} holds a control character or invalid text; use printable characters")
