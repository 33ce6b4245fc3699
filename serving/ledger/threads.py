"""Threads for a gateway's queries."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

WAITS = 10
"""A timeout is this many short waits, so that a pause of the process uses up one and is not taken for an outage."""

Result = TypeVar("Result")


class Threads:
    """Unlike a `ThreadPoolExecutor`, these let the process end while a frozen database keeps them waiting."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        for _ in range(count):
            Thread(target=self._work, name="ledger", daemon=True).start()

    def run(self, job: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, partial(job, *arguments)))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del future, job  # a report can be large
