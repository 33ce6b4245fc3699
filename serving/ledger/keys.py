"""Add, change and load API keys and their teams."""

import json
import re
import secrets
import time
import unicodedata
from itertools import chain, count
from typing import Any

from sqlalchemy import Connection, RowMapping, Table, func, insert, select, union, update
from sqlalchemy.exc import IntegrityError

from serving.ledger.database import Database
from serving.ledger.records import KEY_TRUNCATION, Key, Rate, digest
from serving.ledger.schema import keys, teams
from sweetspot.errors import InputError

_MAX_NAME_LENGTH = 200
_BLANK_GLYPHS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_RESTRICTIONS = ("revoked_at", "budget_joules", "requests_per_minute", "max_in_flight", "models", *KEY_TRUNCATION)
_REVISION = select(*(select(func.max(table.c.revision)).scalar_subquery() for table in (keys, teams)))


def check_names(name: str, team: str | None) -> None:
    """Refuse names that a new key cannot have. It needs no ledger, so a mistake leaves no new file behind."""
    _check_new_name("the key's name", name)
    if team is not None:
        _check_new_name("the team's name", team)


def add_key(database: Database, name: str, **columns: Any) -> str:
    """Store a new key and return its secret, which cannot be read again."""
    check_names(name, columns.get("team"))
    try:
        with database.writing(alone=True) as connection:
            return _insert_key(connection, name, _stored(columns))
    except IntegrityError as error:
        raise InputError(
            f"{database.label} already has a key named {name!r}; choose another name, "
            "or give that key a new secret with `sweetspot keys rotate`"
        ) from error


def add_caller(database: Database, team: str | None, caller: str) -> None:
    """Add a key whose secret nobody knows, unless the caller has one.

    It is named TEAM/CALLER or CALLER, with a number after that if another key has that name.
    """
    usual = caller if team is None else f"{team}/{caller}"
    check_names(usual, team)
    with database.writing(alone=True) as connection:
        for name in chain([usual], (f"{usual} ({number})" for number in count(2))):
            taken = connection.execute(select(keys).where(keys.c.name == name)).mappings().first()
            if taken is None:
                _insert_key(connection, name, {"team": team, "caller": caller})
                break
            if _caller_of(taken) == (team, caller):  # another gateway has just added it
                _change(connection, keys, name, {})
                break


def _insert_key(connection: Connection, name: str, columns: dict[str, Any]) -> str:
    secret, team = _new_secret(), columns.get("team")
    _add_team(connection, team)
    values = {"admin": False, **columns, "name": name, "first_team": team, "secret_sha256": digest(secret)}
    values |= {"created_at": time.time(), "revision": _revision(connection) + 1, "spent_joules": 0.0}
    connection.execute(insert(keys), values)
    return secret


def change_key(database: Database, name: str, **columns: Any) -> RowMapping:
    """Change some of a key's columns, and return its row. A budget's amount and period each stay unless given."""
    _check_name("the key's name", name)
    with database.writing(alone=True) as connection:
        _add_team(connection, columns.get("team"))
        if connection.scalar(select(keys.c.id).where(keys.c.name == name)) is None:
            raise InputError(f"{database.label} has no key named {name!r}; `sweetspot keys list` shows the names")
        return _change(connection, keys, name, _stored(columns))


def change_team(database: Database, name: str, **columns: Any) -> RowMapping:
    """Change some of a team's columns, and return its row. The team may be new."""
    with database.writing(alone=True) as connection:
        _add_team(connection, name)
        return _change(connection, teams, name, columns)


def _change(connection: Connection, table: Table, name: str, columns: dict[str, Any]) -> RowMapping:
    if columns.get("budget_joules") is not None:
        columns = {"budget_period": func.coalesce(table.c.budget_period, "total"), **columns}
    if columns.keys() & {"budget_joules", "budget_period"}:
        columns = {**columns, "window_start": None}
    connection.execute(update(table).where(table.c.name == name).values(revision=_revision(connection) + 1, **columns))
    row = connection.execute(select(table).where(table.c.name == name)).mappings().one()
    if row["budget_period"] and row["budget_joules"] is None:
        raise InputError(
            f"--per is {row['budget_period']}, but there is no budget; add --budget, such as --budget 20Wh"
        )
    return row


def _add_team(connection: Connection, name: str | None) -> None:
    """Add a team if it is new, in a transaction that runs alone."""
    if name is None:
        return
    _check_name("the team's name", name)
    if connection.scalar(select(teams.c.name).where(teams.c.name == name)) is None:
        _check_new_name("the team's name", name)
        connection.execute(insert(teams).values(name=name, revision=0, spent_joules=0))


def _stored(columns: dict[str, Any]) -> dict[str, Any]:
    return {**columns, "models": json.dumps(sorted(columns["models"]))} if columns.get("models") else columns


def revoke_key(database: Database, name: str) -> None:
    change_key(database, name, revoked_at=func.coalesce(keys.c.revoked_at, time.time()))


def rotate_key(database: Database, name: str) -> str:
    """Replace a key's secret, keeping its budget and history. A revoked key works again, with the new secret only."""
    secret = _new_secret()
    change_key(database, name, secret_sha256=digest(secret), revoked_at=None)
    return secret


def load_keys(connection: Connection, known_revision: int) -> tuple[int, dict[str, Key]]:
    """The keys' revision, which is 0 if there never was a key, and by their secrets' digests those changed since.

    If the revision is below the known one, as after a backup is restored, they are all the keys.
    """
    if (revision := _revision(connection)) == known_revision:
        return revision, {}
    since = known_revision if revision > known_revision else 0
    in_changed_teams = keys.c.team.in_(select(teams.c.name).where(teams.c.revision > since))
    changed = union(select(keys).where(keys.c.revision > since), select(keys).where(in_changed_teams))
    rows = connection.execute(changed).mappings().all()
    named = select(teams).where(teams.c.name == rows[0]["team"]) if len(rows) == 1 else select(teams)
    by_name = {row["name"]: row for row in connection.execute(named).mappings()}
    return revision, {row["secret_sha256"]: _key(row, by_name.get(row["team"])) for row in rows}


def _revision(connection: Connection) -> int:
    return max(int(each or 0) for each in connection.execute(_REVISION).one())


def _caller_of(row: RowMapping) -> tuple[str | None, str] | None:
    """The team and the name under which a trusted router's caller gets this key. None may have an operator's."""
    name, team = row["name"], row["first_team"]
    if row["admin"] or row["metrics_only"]:
        return None
    if row["caller"] is not None:
        return team, row["caller"]
    return (team, name.removeprefix(f"{team}/")) if team is not None and name.startswith(f"{team}/") else (None, name)


def _key(row: RowMapping, team: RowMapping | None) -> Key:
    holders = [("key", row), ("team", team)] if team else [("key", row)]
    rates = (Rate(f"{kind} {of['name']!r}", of["requests_per_minute"], of["max_in_flight"]) for kind, of in holders)
    return Key(
        **{name: row[name] for name in ("id", "name", "team", "admin", "deadline_s", "pace_ms", "unread_pace_ms")},
        truncation=tuple((name, row[name]) for name in KEY_TRUNCATION if row[name] is not None),
        budgeted=any(of["budget_joules"] is not None for _, of in holders),
        rates=tuple(rate for rate in rates if rate.requests_per_minute or rate.max_in_flight),
        models=row["models"] and frozenset(json.loads(row["models"])),
        metrics_only=bool(row["metrics_only"]),
        may_raise_priority=bool(row["may_raise_priority"]),
        revoked=row["revoked_at"] is not None,
        restricted=any(row[name] is not None for name in _RESTRICTIONS),
        caller=_caller_of(row),
    )


def _new_secret() -> str:
    return f"sk-ss-{secrets.token_urlsafe(32)}"


def _check_new_name(what: str, name: str) -> None:
    """Refuse a name with an invisible character, which would pass for another in a report."""
    _check_name(what, name)
    if not name.isprintable() or name.endswith(" ") or _BLANK_GLYPHS.search(name):
        raise InputError(f"{what} {name!a} holds an invisible character, or ends in a space; leave it out")


def _check_name(what: str, name: str) -> None:
    if not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise InputError(f"{what} is {name[:40]!r}; give it 1 to {_MAX_NAME_LENGTH} characters, not all blank")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"{what} {name!r} holds a control character or invalid text; use printable characters")
