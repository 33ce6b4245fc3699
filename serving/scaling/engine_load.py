"""Following an engine's own counts. They show the requests that came another way, and show up a load balancer."""

import asyncio
import math
import time

from serving.faults import Fault
from serving.metering.charges import ReplicaEnergy
from serving.metering.engine_counts import EngineCounts
from serving.upstreams.replica import Replica

READ_EVERY_S = 1.0
_LAG_S = 0.3  # within which an engine counts a request that has been sent, and forgets one that has ended
_ABSENT_S = 10.0  # after which an engine that gave no counts is asked again
_TOO_FEW = 0.7  # of the requests that an engine must have had
_SURE, _SUREST = 3, 6  # readings with too few, less those with enough
_KEPT_A_READING = 0.8


class EngineLoad:
    """Keeps a replica's `Load` in step with what its engine counts, and tells its meter of requests that it missed."""

    def __init__(self, replica: Replica, account: ReplicaEnergy) -> None:
        self.replica, self.load, self._gpus = replica, account.load, account.gpus
        self.counts: EngineCounts | None = None
        self.reading: asyncio.Task[None] | None = None
        self._absent_s, self._doubts = -math.inf, 0
        self._ours = self._theirs = 0.0
        self._left_before = 0  # the requests that had ended before the last reading
        self._split = Fault(f"Upstream {replica.name} counts all of its requests again.")

    def follow(self, *, wanted: bool) -> None:
        """Begin another reading. An engine with no meter and no counts so far is asked only if they are `wanted`."""
        wanted = wanted or self._gpus.meter is not None
        due = self.counts or (wanted and self.replica.healthy and time.monotonic() > self._absent_s + _ABSENT_S)
        if due and (self.reading is None or self.reading.done()):
            self.reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        load = self.load
        entered, left = load.prompts_entered, load.prompts_left
        await asyncio.sleep(_LAG_S)
        asked_s, before = time.monotonic(), self.counts
        self.counts = counts = await self.replica.counts()
        if counts is None:
            load.counted_elsewhere, load.engines, load.counted_s = None, 1.0, math.inf
            self._absent_s = -math.inf if before else time.monotonic()
            return
        finished, gone = (max(0.0, counts.finished - before.finished), self._left_before) if before else (0.0, left)
        # Other gateways on the ledger tell of their own requests, through the meter's lease.
        if counts.in_flight + finished > load.prompts_entered - gone and self._gpus.meter and self._gpus.lease.alone:
            self._gpus.unseen.note(min(load.counted_s, asked_s), time.monotonic() + READ_EVERY_S)
        load.counted_s, self._left_before = asked_s, left
        ours = load.prompts_entered - load.prompts_left
        load.counted_elsewhere = counts.in_flight - ours if counts.in_flight > load.prompts_entered - left else 0.0
        if (surely := entered - load.prompts_left) >= 2:
            self._doubts = min(_SUREST, max(0, self._doubts + (1 if counts.in_flight <= _TOO_FEW * surely else -1)))
            self._ours = self._ours * _KEPT_A_READING + ours
            self._theirs = self._theirs * _KEPT_A_READING + counts.in_flight
        balanced = self._doubts >= _SURE and self._theirs > 0
        load.engines = counts.engines * (max(1.0, self._ours / self._theirs) if balanced else 1.0)
        if load.engines > 1:
            self._split.begin(
                f"Upstream {self.replica.name} is not one engine: by its own counts, about {load.engines:.0f} share "
                "its requests. List each as an upstream, or use resolve or data_parallel_rank."
            )
        else:
            self._split.end()
