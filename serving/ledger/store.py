"""Write a batch in one transaction.

Every request passes through here, so the statements are plain SQL, and run on the driver's own cursor.
A transaction locks keys, then teams, then totals, each in the order of their primary keys,
which keeps gateways that share a PostgreSQL ledger from deadlocking.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

from sqlalchemy import PoolProxiedConnection

from serving.ledger import schema
from serving.ledger.balances import reserved_by, spent_by
from serving.ledger.budgets import Balance, Budget, Claim, Denial, Grant, admit_to_all
from serving.ledger.database import Database, insert_sql, marked, upsert_sql
from serving.ledger.records import TIMELINE_KEPT_S, Amendment, Batch, Row, Stored, Totals
from serving.ledger.totals import Cell, rows_to_add

_IDS_A_QUERY = 200
_CLOCK_SKEW_S = 120
_totals_in_order = attrgetter(*(column.name for column in schema.usage.c if not column.primary_key))
_INSERT_ROW = insert_sql(schema.requests, Row._fields)
_AMEND = f"UPDATE {schema.requests} SET metered_joules = ? WHERE id = ? AND metered_joules IS NULL"
_PUT_RESPONSE = (  # its first owner keeps it
    f"{insert_sql(schema.responses, Stored._fields)} ON CONFLICT (id) DO UPDATE SET upstream = excluded.upstream, "
    f"tokens = excluded.tokens WHERE {schema.responses}.key_id = excluded.key_id AND excluded.upstream IS NOT NULL"
)
_RELEASE = f"DELETE FROM {schema.reservations} WHERE key_id = ? AND id = ?"
_PAYERS = {"key_id": (schema.keys.name, "id"), "team": (schema.teams.name, "name")}
"""A key and a team keep their budgets in the same way: each in a table, under this column."""


class Store:
    """One gateway's connection for writing. Use it from one thread at a time."""

    def __init__(self, database: Database, gateway: str, reservation_ttl_s: float) -> None:
        self._database = database
        self._gateway = gateway
        self._ttl_s = reservation_ttl_s
        self._file = database.path
        self._inode = self._file and self._file.stat().st_ino
        self._marked = partial(marked, database.engine.dialect)
        self._connection: PoolProxiedConnection | None = None
        self._cursor: Any = None
        self._in_doubt = False

    def commit(self, batch: Batch) -> list[Grant | Denial]:
        """Write the batch and decide its claims, in order.

        After a failure nobody knows whether the commit happened, so the next call first looks for its rows.
        Offering a failed batch again therefore writes each row once.
        """
        try:
            if self._file and self._file.stat().st_ino != self._inode:
                raise OSError("the ledger's file was replaced; restart the gateway")
            if self._connection is None:
                self._connection = self._database.engine.raw_connection()
                self._cursor = self._connection.cursor()
            self._cursor.execute(self._database.begin_writing)
            decisions = self._write(batch, time.time())
            self._cursor.connection.commit()
        except Exception:
            self._in_doubt = True
            self.close()
            raise
        self._in_doubt = False
        return decisions

    def close(self) -> None:
        if self._connection is not None:
            with suppress(Exception):
                self._cursor.close()
                self._cursor.connection.rollback()
            self._connection.invalidate()
            self._connection = self._cursor = None

    def _write(self, batch: Batch, now: float) -> list[Grant | Denial]:
        rows, amendments = self._unwritten(batch) if self._in_doubt else (batch.rows, batch.amendments)
        changes: defaultdict[tuple[Cell, int], Totals] = defaultdict(Totals)
        for row in rows:
            changes[_cell(row)].add(row)
        for row, joules in amendments:
            changes[_cell(row)].amend(row, joules)
        releases = batch.releases + [(row.key_id, row.id) for row in rows if row.reserved_joules is not None]
        if self._in_doubt:
            releases += [(claim.key_id, claim.id) for claim in batch.claims]

        if not self._file:
            paying = [*rows, *(row for row, _ in amendments), *batch.claims]
            for payer, (table, column) in _PAYERS.items():
                named = sorted({(whose,) for each in paying if (whose := getattr(each, payer))})
                self._many(f"SELECT 1 FROM {table} WHERE {column} = ? FOR UPDATE", named)
        self._many(_INSERT_ROW, rows)
        self._many(_AMEND, [(joules, row.id) for row, joules in amendments])
        if amendments and self._cursor.rowcount != len(amendments):
            raise LookupError("a row to amend is missing or already metered")  # the retry leaves it out
        self._add_up(changes)
        self._many(_RELEASE, releases)
        self._many(_PUT_RESPONSE, batch.responses)
        if batch.heartbeat or self._in_doubt:
            renewal = f"UPDATE {schema.reservations} SET expires_at = ? WHERE gateway = ?"
            self._run(renewal, now + self._ttl_s, self._gateway)
        for series, latest in ((schema.meters, batch.meters), (schema.timeline, batch.timeline)):
            steps = [(at, self._gateway, source, *values) for (at, source), values in latest.items()]
            self._many(upsert_sql(series), steps)
        self._many(upsert_sql(schema.meter_replicas), sorted(batch.meter_replicas))
        self._many(upsert_sql(schema.windows), [key + values for key, values in batch.windows.items()])
        self._many(upsert_sql(schema.setups), [(*key, fields) for key, fields in batch.setups.items()])
        self._many(upsert_sql(schema.refusals, add=True), [(*each, n) for each, n in sorted(batch.refusals.items())])
        if batch.heartbeat:
            self._run(f"DELETE FROM {schema.timeline} WHERE start < ?", int(now) - TIMELINE_KEPT_S)
        return self._decide(batch.claims, now) if batch.claims else []

    def _add_up(self, changes: dict[tuple[Cell, int], Totals]) -> None:
        """Add to the totals, and to what each key and team has spent of its budget."""
        sums = [(cell, hour, _totals_in_order(change)) for (cell, hour), change in changes.items()]
        hourly = sorted((day, key, model, hour, *each) for (day, key, _, model, _), hour, each in sums)
        self._many(upsert_sql(schema.usage, add=True), hourly)
        self._many(upsert_sql(schema.totals, add=True), rows_to_add((cell, each) for cell, _, each in sums))
        charges = [(cell, hour * 3600, t.estimated_joules + t.metered_joules) for (cell, hour), t in changes.items()]
        for place, (table, column) in enumerate(_PAYERS.values(), start=1):
            charge = f"UPDATE {table} SET spent_joules = spent_joules + ? WHERE {column} = ? AND window_start <= ?"
            self._many(charge, [(joules, cell[place], at) for cell, at, joules in charges if cell[place]])

    def _run(self, statement: str, *parameters: object) -> Any:
        return self._cursor.execute(self._marked(statement), parameters)

    def _many(self, statement: str, parameters: Sequence[Sequence[object]]) -> None:
        if len(parameters) == 1:
            self._cursor.execute(self._marked(statement), parameters[0])
        elif parameters:
            self._cursor.executemany(self._marked(statement), parameters)

    def _unwritten(self, batch: Batch) -> tuple[list[Row], list[Amendment]]:
        ids = [row.id for row in batch.rows] + [amendment.row.id for amendment in batch.amendments]
        metered: dict[str, float | None] = {}
        for first in range(0, len(ids), _IDS_A_QUERY):
            some = ids[first : first + _IDS_A_QUERY]
            query = f"SELECT id, metered_joules FROM {schema.requests} WHERE id IN ({', '.join('?' * len(some))})"
            metered.update(self._run(query, *some))
        rows = [row for row in batch.rows if row.id not in metered]
        amendable = {row.id for row in rows} | {row_id for row_id, joules in metered.items() if joules is None}
        return rows, [amendment for amendment in batch.amendments if amendment.row.id in amendable]

    def _decide(self, claims: list[Claim], now: float) -> list[Grant | Denial]:
        balance_of = cache(partial(self._balance, now))
        decisions: list[Grant | Denial] = []
        granted = []
        for claim in claims:
            balances = (balance_of(payer, whose) for payer in _PAYERS if (whose := getattr(claim, payer)))
            decisions.append(decision := admit_to_all(claim, list(filter(None, balances)), now))
            if isinstance(decision, Grant):
                granted.append((claim.key_id, claim.id, self._gateway, decision.joules, now + self._ttl_s))
        self._many(upsert_sql(schema.reservations), granted)
        return decisions

    def _balance(self, now: float, payer: str, whose: Any) -> Balance | None:
        """The balance of a key's id or a team's name; None if it has no budget."""
        table, column = _PAYERS[payer]
        query = f"SELECT budget_joules, budget_period, window_start, spent_joules FROM {table} WHERE {column} = ?"
        joules, period, window_start, spent = self._run(query, whose).fetchone() or (0.0, "total", 0, 0)
        if joules is None:
            return None
        budget = Budget(joules, period)
        start, _ = budget.window(now)
        # A window that starts later than this was opened by a clock that had jumped.
        if window_start is None or not start <= window_start <= now + _CLOCK_SKEW_S:
            window_start, spent = start, spent_by(self._run, payer, (whose,), now, period).get(whose, 0.0)
            self._run(f"UPDATE {table} SET window_start = ?, spent_joules = ? WHERE {column} = ?", start, spent, whose)
        reserved = reserved_by(self._run, payer, (whose,), now, remote=not self._file, ttl_s=self._ttl_s)[whose]
        # A gateway whose clock runs a little ahead may have opened the next window already.
        return Balance(budget, spent, reserved, max(now, window_start), whose if payer == "team" else None)


def _cell(row: Row) -> tuple[Cell, int]:
    """Where a row is added up, and its hour."""
    hour = int(row.started_at // 3600)
    return (hour // 24, row.key_id, row.team or "", row.model, row.upstream or ""), hour
