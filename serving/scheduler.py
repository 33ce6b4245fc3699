"""Holding and packing in the gateway: the dispatcher, driven by the event loop's clock."""

import asyncio
import math
import time

from sweetspot import Profile
from sweetspot.scheduling.dispatcher import Dispatcher
from sweetspot.scheduling.placement import Placement
from sweetspot.scheduling.settings import SchedulingSettings


class RequestScheduler:
    """Decides when one model's requests are sent, and to which replica. Call it only from the event loop's thread."""

    def __init__(self, profile: Profile, settings: SchedulingSettings) -> None:
        self._dispatcher = Dispatcher(profile, settings)
        self.router = self._dispatcher.router
        self._waiting: dict[Placement, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_s = math.inf
        self._draining = False

    @property
    def held(self) -> int:
        return len(self._waiting)

    async def acquire(self, placement: Placement) -> str | None:
        """Wait while the request is held, and return its replica's name, or None if none can take it."""
        may_hold = not (self._draining or placement.exclude)
        leaving = self._dispatcher.submit(placement, time.monotonic(), may_hold)
        self._wake(leaving)
        if placement not in leaving:
            await self._hold(placement)
        return None if placement.replica is None else str(placement.replica)

    def release(self, placement: Placement, output_tokens: float | None = None) -> None:
        """Free an acquired place. Give the answer's length if it ran to its end. Later calls do nothing."""
        if placement.replica is not None:
            self._dispatcher.finish(placement, time.monotonic(), output_tokens)
            placement.replica = None

    def drain(self) -> None:
        """Release the queue, and hold nothing from now on."""
        self._draining = True
        self._release_all()

    async def _hold(self, placement: Placement) -> None:
        self._waiting[placement] = asyncio.get_running_loop().create_future()
        try:
            await self._waiting[placement]
        except asyncio.CancelledError:
            if self._waiting.pop(placement, None) is None:  # released in the same moment
                self.release(placement)
            else:
                self._dispatcher.drop(placement)
                self._wake([])
            raise

    def _release_all(self) -> None:
        self._wake(self._dispatcher.release_all(time.monotonic()))

    def _wake(self, placements: list[Placement]) -> None:
        for placement in placements:
            if (future := self._waiting.pop(placement, None)) is not None and not future.done():
                future.set_result(None)
        if (due_s := self._dispatcher.due_s) != self._timer_due_s:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due_s = None, due_s
            if due_s < math.inf:
                self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._release_all)
