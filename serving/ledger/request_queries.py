"""Single requests and stored responses, as reports and the gateway's routes show them."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, RowMapping, Select, func, select

from serving.ledger.records import Stored
from serving.ledger.schema import charged_joules, keys, requests, responses
from serving.ledger.scope import Scope

REQUEST_FIELDS = (
    *("id", "started_at", "duration_s", "key", "team", "model", "upstream", "profile", "outcome"),
    *("input_tokens", "cached_tokens", "output_tokens", "concurrency", "energy_joules", "method"),
    *("profile_joules", "corrected_joules", "metered_joules", "reserved_joules", "excess_joules"),
    *("tokens_before", "tokens_after", "saved_joules", "shadow", "warnings", "pace_ms", "held_s"),
    *("unread_pace_ms", "unread_tokens", "tokens_per_step", "error_status"),
)


def find_request(connection: Connection, request_id: str, key_id: int | None) -> dict[str, Any] | None:
    row = connection.execute(_select(Scope(key_id=key_id)).where(requests.c.id == request_id)).mappings().first()
    return None if row is None else _request(row)


def find_response(connection: Connection, response_id: str) -> Stored | None:
    found = connection.execute(responses.select().where(responses.c.id == response_id)).first()
    return None if found is None else Stored(*found)


def each_request(connection: Connection, scope: Scope) -> Iterator[dict[str, Any]]:
    """Every request in scope, oldest first, without holding them all in memory."""
    query = _select(scope).order_by(requests.c.id).execution_options(yield_per=2000)
    return map(_request, connection.execute(query).mappings())


def _select(scope: Scope) -> Select[Any]:
    team = func.nullif(func.coalesce(requests.c.team, keys.c.first_team), "").label("its_team")
    query = select(requests, charged_joules, keys.c.name, team).outerjoin(keys, keys.c.id == requests.c.key_id)
    query = query.where(scope.has_requests(), replace(scope, team=None).owns(requests.c.key_id))
    return query if scope.team is None else query.where(team == scope.team)


def _request(row: RowMapping) -> dict[str, Any]:
    joules, metered, reserved = row["energy_joules"], row["metered_joules"], row["reserved_joules"]
    fields = {
        **row,
        "started_at": datetime.fromtimestamp(row["started_at"], UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
        "key": row["name"],
        "team": row["its_team"],
        "method": "estimated" if metered is None else "metered",
        "excess_joules": None if reserved is None else max(0.0, joules - reserved),
        "warnings": [row["profile_warning"]] if row["profile_warning"] else [],
    }
    return {name: fields[name] for name in REQUEST_FIELDS}
