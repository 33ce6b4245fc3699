"""Group commits: the event loop gathers a batch while a thread writes the one before it."""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import orjson

from serving.ledger.budgets import Claim, Denial, Grant
from serving.ledger.database import describe
from serving.ledger.records import Batch, Row
from serving.ledger.store import Store
from serving.ledger.threads import WAITS

logger = logging.getLogger("sweetspot.ledger")

_RETRY_S = 0.5
_RETRIED_ROWS_PER_S = 20_000


@dataclass(slots=True)
class _Round:
    """A batch, the requests that wait for it and, once it is committed, the decisions by their claims' ids."""

    batch: Batch = field(default_factory=Batch)
    waiters: list[asyncio.Future[bool]] = field(default_factory=list)
    decisions: dict[str, Grant | Denial] = field(default_factory=dict)

    def wake(self, *, committed: bool) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(committed)


class Writer:
    """Writes to the ledger for one event loop. What cannot be written is kept and offered again until it is."""

    def __init__(self, store: Store, timeout_s: float) -> None:
        self.available = True
        self.failures = 0
        self._store = store
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self._next = _Round()
        self._current: _Round | None = None
        self._busy = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None  # for the current batch's timeout, or the next one's retry
        self._queue: SimpleQueue[Batch | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="ledger", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        """Settled requests that are not in the ledger yet."""
        return len(self._next.batch.rows) + (len(self._current.batch.rows) if self._current else 0)

    def write(self, row: Row) -> None:
        if self._closed:
            _log_unwritten(Batch(rows=[row]))
        self.pending().rows.append(row)

    def committed(self) -> asyncio.Future[bool]:
        """Whether what has just been added to the pending batch was committed before the ledger timed out or failed."""
        self.pending()
        committed = self._loop.create_future()
        if self.available:
            self._next.waiters.append(committed)
        else:
            committed.set_result(False)
        return committed

    async def reserve(self, claim: Claim) -> Grant | Denial | None:
        """The ledger's decision on a claim, or None if it cannot be asked."""
        if not self.available:
            return None
        self.pending().claims.append(claim)
        its_round, decision = self._next, None
        try:
            if await self.committed():
                decision = its_round.decisions[claim.id]
        finally:
            if its_round is self._next:
                its_round.batch.claims.remove(claim)
            elif decision is None:  # it may be granted all the same
                self.pending().releases.append((claim.key_id, claim.id))
        return decision

    def pending(self) -> Batch:
        """The next batch, to add to before the loop's next turn. It is sent as soon as the thread is free."""
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._send)
        return self._next.batch

    async def close(self) -> None:
        """Write what is left. Whatever the ledger does not take within its timeout goes to the log."""
        if self._current is None and not self.available:
            self._send()
        deadline = self._loop.time() + self._timeout_s + _RETRY_S
        while self._busy and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self._closed, self._busy, self.available = True, True, False
        for waiting in filter(None, (self._current, self._next)):
            waiting.wake(committed=False)
            _log_unwritten(waiting.batch)
        self._queue.put(None)
        await asyncio.to_thread(self._thread.join, 1.0)

    def _send(self) -> None:
        if self._closed:
            return
        self._current, self._next = self._next, _Round()
        self._wait(WAITS)
        self._queue.put(self._current.batch)

    def _set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer

    def _work(self) -> None:
        while (batch := self._queue.get()) is not None:
            try:
                try:
                    report = partial(self._committed, self._store.commit(batch))
                except Exception:  # often only the connection has gone stale
                    report = partial(self._committed, self._store.commit(batch))
            except Exception as error:
                report = partial(self._failed, describe(error))
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(report)
        self._store.close()

    def _committed(self, decisions: list[Grant | Denial]) -> None:
        done, self._current = self._current, None
        if done is None or self._closed:
            return
        if not self.available:
            self.available = True
            logger.warning("The ledger is writable again.")
        done.decisions = {claim.id: decision for claim, decision in zip(done.batch.claims, decisions, strict=True)}
        done.wake(committed=True)
        if self._next.batch or self._next.waiters:
            self._send()
        else:
            self._busy = False

    def _failed(self, reason: str) -> None:
        if self._current is None or self._closed:
            return
        self._mark_unavailable(reason)
        unwritten = self._current.batch
        unwritten.extend(self._next.batch)
        unwritten.claims.clear()
        self._current, self._next = None, _Round(unwritten)
        # A long backlog makes each attempt dear, so it is offered less often.
        self._set_timer(self._loop.call_later(_RETRY_S + self.backlog / _RETRIED_ROWS_PER_S, self._send))

    def _wait(self, waits_left: int) -> None:
        if self._current and waits_left:
            self._set_timer(self._loop.call_later(self._timeout_s / WAITS, self._wait, waits_left - 1))
        elif self._current and self.available:
            self._mark_unavailable(f"no answer in {self._timeout_s:g} s")

    def _mark_unavailable(self, reason: str) -> None:
        self.failures += 1
        if self.available:
            self.available = False
            logger.error("Cannot write to the ledger (%s). Keys with a budget get 503; rows wait in memory.", reason)
        for waiting in filter(None, (self._current, self._next)):
            waiting.wake(committed=False)


def _log_unwritten(batch: Batch) -> None:
    for row in batch.rows:
        logger.error("Not in the ledger: %s", orjson.dumps(row._asdict()).decode())
    for row, joules in batch.amendments:
        logger.error("Not in the ledger: %s", orjson.dumps({"id": row.id, "metered_joules": joules}).decode())
