"""Deleting old requests. Their totals stay, so no report, bill or budget changes."""

import asyncio
import threading
import time
from collections.abc import Callable

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select, tuple_
from sqlalchemy.exc import SQLAlchemyError

from serving.errors import log
from serving.ledger.database import Database, describe
from serving.ledger.records import id_prefix
from serving.ledger.recount import are_missing, count_missing
from serving.ledger.schema import requests, responses, totals, usage
from serving.ledger.threads import Threads
from serving.ledger.totals import BY_TEAM

_ROWS_AT_ONCE = 1000  # which holds the ledger's lock for some milliseconds
_LEAST_HOURLY_DAYS = 60  # forecasts read the hourly totals of the latest weeks


async def tidy_hourly(database: Database, keep_days: Callable[[], int | None]) -> None:
    """A gateway's chore: prune the ledger if a retention is set, and keep its totals whole."""
    stopped, thread = threading.Event(), Threads(1)
    try:
        while True:
            try:
                await thread.run(catch_up, database, int(time.time() // 86400) - 1)
                if (days := keep_days()) is not None:
                    await thread.run(prune, database, days, time.time(), stopped.is_set)
            except SQLAlchemyError as error:
                log.warning("Cannot tidy the ledger, and will try again in an hour: %s", describe(error))
            await asyncio.sleep(3600)
    finally:
        stopped.set()
        thread.close()


def prune(database: Database, keep_days: int, now: float, stopping: Callable[[], bool] = lambda: False) -> int:
    """Delete the requests and stored responses from before the latest `keep_days` whole days. Returns the requests."""
    today = int(now // 86400)
    before = max(0, today - keep_days) * 86400
    catch_up(database, 0)
    old = (requests.c.id < id_prefix(before + 86400)) & (requests.c.started_at < before)
    deleted = _delete(database, requests, old, stopping)
    _delete(database, responses, responses.c.created_at < before, stopping)
    _delete(database, usage, usage.c.day < min(before // 86400, today - _LEAST_HOURLY_DAYS), stopping)
    return deleted


def catch_up(database: Database, first_day: int) -> None:
    """Count the requests from that day on that an older gateway wrote while the ledger was being upgraded."""
    oldest = database.read(lambda connection: connection.scalar(select(func.min(usage.c.day))))
    first_day = max(first_day, oldest or 0)
    if database.read(lambda connection: are_missing(connection, first_day)):
        with database.writing(alone=True) as connection:
            count_missing(connection, first_day)


def kept_since(connection: Connection) -> float | None:
    """The start of the first day whose requests the ledger still has, if earlier ones were deleted."""
    first_at = connection.scalar(select(requests.c.started_at).order_by(requests.c.id).limit(1))
    days = select(func.min(totals.c.day), func.max(totals.c.day)).where(totals.c.level == BY_TEAM.number)
    first_day, last_day = connection.execute(days).one()
    if first_day is None:
        return None
    kept_day = last_day + 1 if first_at is None else int(first_at // 86400)
    return kept_day * 86400.0 if kept_day > first_day else None


def _delete(database: Database, table: Table, old: ColumnElement[bool], stopping: Callable[[], bool]) -> int:
    """Delete old rows in small transactions, with a rest after each, so that gateways can go on writing."""
    key, deleted, onward = tuple_(*table.primary_key), 0, old
    finding = select(*table.primary_key).order_by(*table.primary_key).limit(_ROWS_AT_ONCE)
    while not stopping() and (found := database.read(lambda c: c.execute(finding.where(onward)).all())):  # noqa: B023
        began_s, first, last = time.monotonic(), tuple(found[0]), tuple(found[-1])
        with database.writing() as connection:
            deleted += connection.execute(delete(table).where(old, key >= first, key <= last)).rowcount
        onward = old & (key > last)
        time.sleep(2 * (time.monotonic() - began_s))
    return deleted
