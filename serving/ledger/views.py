"""What the gateway's own routes read from the ledger."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, func, select

from serving.ledger.keys import list_keys
from serving.ledger.records import TIMELINE_STEP_S, Stored, id_prefix
from serving.ledger.reports import DIMENSIONS, report
from serving.ledger.schema import requests, responses, timeline
from serving.ledger.scope import Factors, Scope, key_id_of
from serving.ledger.single import find_request

_POINTS = 180
_RECENT_REQUESTS = 400
_SEARCHED_REQUESTS = 50_000


@dataclass(frozen=True, slots=True)
class Views:
    """Queries of one moment. A `key_id` confines each to what is that key's own."""

    connection: Connection
    factors: Factors
    now: float = field(default_factory=time.time)

    def budgets(self, key_id: int | None) -> list[dict[str, Any]]:
        return list_keys(self.connection, self.now, key_id, budgets_only=True)

    def request(self, key_id: int | None, request_id: str) -> dict[str, Any] | None:
        return find_request(self.connection, request_id, key_id) if re.fullmatch(r"\w{1,64}", request_id) else None

    def response(self, response_id: str) -> Stored | None:
        found = self.connection.execute(responses.select().where(responses.c.id == response_id)).first()
        return None if found is None else Stored(*found)

    def usage(self, key_id: int | None, name: str | None, since: str | None, until: str | None) -> dict[str, Any]:
        scope = Scope.of_days(since, until, key_id if name is None else key_id_of(self.connection, name))
        figures = report(self.connection, scope, self.factors, [[by] for by in DIMENSIONS], self.now)
        return {**figures, "keys": list_keys(self.connection, self.now, scope.key_id)}

    def overview(self, key_id: int | None, span_s: int) -> dict[str, Any]:
        """Today's totals (UTC), the budgets, and the last `span_s` of traffic."""
        today = Scope(since=self.now // 86400 * 86400, key_id=key_id)
        return {
            "now": self.now,
            "span_s": span_s,
            "today": report(self.connection, today, self.factors, [["key", "team"], ["model"]], self.now),
            "budgets": self.budgets(key_id),
            "timeline": _timeline(self.connection, span_s, self.now) if key_id is None else None,
            "recent": _recent(self.connection, key_id, self.now - span_s),
        }


def _timeline(connection: Connection, span_s: int, now: float) -> list[dict[str, float | None]]:
    """Mean power and load over all gateways. `metered_watts` is None where no meter was read."""
    step_s = max(1, round(span_s / _POINTS / TIMELINE_STEP_S)) * TIMELINE_STEP_S
    last = int(now - 1) // step_s  # still filling
    first = last - span_s // step_s
    index = (timeline.c.start // step_s).label("point")
    sums = (func.sum(column) for column in timeline.c if not column.primary_key)
    query = select(index, *sums).where(timeline.c.start >= first * step_s, timeline.c.start < last * step_s)
    request_s: defaultdict[int, float] = defaultdict(float)
    estimated_joules: defaultdict[int, float] = defaultdict(float)
    watts: dict[int, float] = {}
    for at, load_s, estimated, metered_s, metered in connection.execute(query.group_by("point", timeline.c.source)):
        request_s[at] += load_s
        estimated_joules[at] += estimated
        if metered_s:
            # Gateways on different machines may use one name for their upstreams; their seconds then overlap.
            watts[at] = watts.get(at, 0.0) + metered / min(metered_s, step_s)
    return [
        {
            "time": at * step_s,
            "in_flight": request_s[at] / step_s,
            "estimated_watts": estimated_joules[at] / step_s,
            "metered_watts": watts.get(at),
        }
        for at in range(first, last)
    ]


def _recent(connection: Connection, key_id: int | None, since: float) -> list[dict[str, Any]]:
    joules = func.coalesce(requests.c.metered_joules, requests.c.corrected_joules).label("energy_joules")
    latest = (
        select(*requests.c["id", "key_id", "model", "input_tokens", "output_tokens", "shadow", "tokens_before"], joules)
        .where(requests.c.id >= id_prefix(since))
        .order_by(requests.c.id.desc())
        .limit(_SEARCHED_REQUESTS if key_id is not None else 2 * _RECENT_REQUESTS)
        .subquery()
    )
    query = select(latest).where(latest.c.output_tokens > 0).order_by(latest.c.id.desc()).limit(_RECENT_REQUESTS)
    if key_id is not None:
        query = query.where(latest.c.key_id == key_id)
    return [
        {
            **{name: row[name] for name in ("model", "input_tokens", "output_tokens", "energy_joules")},
            "truncated": row["tokens_before"] is not None and not row["shadow"],
        }
        for row in connection.execute(query).mappings()
    ]
