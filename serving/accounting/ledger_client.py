"""A running gateway's use of its ledger. A gateway with no ledger never imports this, nor any database library."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from multiprocessing.connection import Connection
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from serving.accounting.keyring import Keyring
from serving.accounting.refusals import ledger_unavailable
from serving.config import AccountingSettings
from serving.errors import log
from serving.faults import Fault
from serving.ledger import leases, retention
from serving.ledger.database import connect, describe, unusable
from serving.ledger.gateways import new_id
from serving.ledger.opening import opened
from serving.ledger.records import Batch, Lease, LeaseHolder
from serving.ledger.store import Store
from serving.ledger.threads import Threads
from serving.ledger.writer import Writer

MANY_KEYS = 200
"""With more, building and encoding every key's rows would hold up the streams even from a thread."""
_WORKERS, _NICENESS = 2, 5

Result = TypeVar("Result")


class LedgerClient:
    """Writes to the ledger, reads it and keeps it tidy, all off the event loop."""

    def __init__(self, settings: AccountingSettings, keep_days: Callable[[], int | None]) -> None:
        """Open the ledger. Raises `InputError` if it cannot be read and written."""
        self.location, self._timeout_s = str(settings.ledger), settings.ledger_timeout_s
        with ExitStack() as cleanup:
            self._database = database = cleanup.enter_context(
                opened(self.location, create=True, upgrade=True, timeout_s=self._timeout_s, fsync=settings.fsync)
            )
            # Threads of their own, so that slow work holds up neither the keys, a key's own queries nor the leases.
            for_keys, self._readers, self._reporters, self._renewer = (
                cleanup.enter_context(closing(Threads(count))) for count in (2, 2, _WORKERS, 1)
            )
            self.keyring, store = Keyring(database, for_keys), Store(database, new_id(), settings.reservation_ttl_s)
            try:
                store.commit(Batch(heartbeat=True))  # a ledger that is read-only shows now
            except Exception as error:
                raise unusable(database, error) from error
            self._cleanup = cleanup.pop_all()
        self.writer = Writer(store, self._timeout_s)
        self._unreadable = Fault("The ledger can be read again.")
        self._processes: ProcessPoolExecutor | None = None
        chores = self._beat(settings.reservation_ttl_s / 4), retention.tidy_hourly(database, keep_days)
        self._chores = [asyncio.create_task(chore) for chore in chores]
        if (count := self.keyring.count) is None and not (settings.needs_keys or settings.shared_keys):
            log.warning("The ledger %s has no keys, so anyone may use this gateway.", database.label)
        else:
            log.info("The ledger %s has %d valid key%s.", database.label, count or 0, "s" * (count != 1))

    async def close(self) -> None:
        """Write all that is left."""
        for chore in self._chores:
            chore.cancel()
        await self.writer.close()
        self._cleanup.close()

    async def read(self, query: Callable[..., Result], *arguments: object, everyone: bool = False) -> Result:
        """The result of `query(connection, *arguments)`. Raises `ApiError` if that fails or takes too long.

        A query that covers `everyone` may run in another process, so it must be one that can be pickled.
        """
        try:
            if everyone and (self.keyring.count or 0) > MANY_KEYS:
                self._processes = self._processes or self._start_processes()
                job = self._processes.submit(_read, self.location, self._timeout_s, query, *arguments)
                running = asyncio.wrap_future(job)
            else:
                threads = self._reporters if everyone else self._readers
                running = threads.run(self._database.read, query, *arguments)
            result = await asyncio.wait_for(running, 2 * self._timeout_s)
        except BrokenExecutor:
            self._processes = None
            raise ledger_unavailable("the process that reads it has ended") from None
        except (SQLAlchemyError, TimeoutError) as error:
            self._unreadable.begin(f"Cannot read the ledger: {describe(error)}")
            raise ledger_unavailable("it cannot be read") from error
        self._unreadable.end()
        return result

    async def renew(self, applicant: LeaseHolder) -> Lease | None:
        """Renew the lease on a meter. None if the ledger cannot be reached, which the writer reports."""
        running = self._renewer.run(leases.renew, self._database, applicant)
        try:
            return await asyncio.wait_for(running, self._timeout_s)
        except (SQLAlchemyError, TimeoutError):
            return None

    def _start_processes(self) -> ProcessPoolExecutor:
        theirs, _ours = map(self._cleanup.enter_context, multiprocessing.Pipe(duplex=False))
        return ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("spawn"), _begin_work, (theirs,))

    async def _beat(self, every_s: float) -> None:
        """Keep this gateway's reservations from expiring."""
        while True:
            await asyncio.sleep(every_s)
            self.writer.pending().heartbeat = True


def _begin_work(pipe: Connection) -> None:
    """Give way to the gateway, leave Ctrl-C to it, and end when its end of the `pipe` closes, even in a query."""
    os.nice(_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        pipe.poll(None)
        os._exit(0)

    threading.Thread(target=follow, daemon=True).start()


_connected = cache(connect)


def _read(location: str, timeout_s: float, query: Callable[..., Result], *arguments: object) -> Result:
    return _connected(location, timeout_s=timeout_s).read(query, *arguments)
