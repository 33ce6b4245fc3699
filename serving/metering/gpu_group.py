"""A group of GPUs: those of the replicas that share a meter, or of one replica that has none."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable

from serving.faults import Fault
from serving.ledger.records import TIMELINE_STEP_S, Batch, MeterHour, TimelineStep
from serving.metering.attributor import PATIENCE_S, Attributor, Interval, MeterShare
from serving.metering.history import Series
from serving.metering.learning import Learning
from serving.metering.load import Load
from serving.metering.meter_lease import MeterLease, Renew
from serving.metering.poller import Poller
from serving.metering.unseen import UnseenWork

SLOW_S = 3.0
_RENEW_S = 0.5


class GpuGroup:
    """Counts the load on some GPUs and, given a meter, shares out their energy.

    `on_metered` gets each request's final share, and what it is charged of that.
    """

    def __init__(
        self, label: str, meter: str | None, idle_watts: float | None, on_metered: Callable[[MeterShare, float], None]
    ) -> None:
        self.meter, self._idle_watts = meter, idle_watts
        self.label = label  # in the ledger, where it must not change or be used again
        self.loads: dict[str, Load] = {}
        """By the name of each replica on these GPUs."""
        self._recorded: set[str] = set()  # the replicas that the ledger knows to be on these GPUs
        self.totals = MeterHour()
        self.watts: float | None = None
        self._failure = Fault(f"The meter of {label} works again.")
        self.refresh_s: float | None = None
        """The time between the counter's last two values."""
        self._interval_s = 0.0
        self._slow = Fault("A slow meter refreshes often enough again.")
        self.attributor: Attributor | None = None
        self.unseen = UnseenWork(idle_watts)
        self._in_other_use = Fault("GPUs that did work which the gateway does not price no longer do.")
        self.learning: Learning | None = None
        self._on_metered = on_metered
        self._timeline = Series(TimelineStep, TIMELINE_STEP_S, kept_s=3600)
        self._hours = Series(MeterHour, 3600, kept_s=400 * 86400)
        self._ticked_s = self._heard_s = time.monotonic()
        self._recent: deque[tuple[float, float]] = deque(maxlen=8)
        self._poller: Poller | None = None
        self.lease = MeterLease(None)
        self._renewing: asyncio.Task[None] | None = None
        self._guest = Fault("This gateway now owns a meter that another had.", logging.INFO)

    @property
    def name(self) -> str:
        return "+".join(self.loads) or self.label

    @property
    def devices(self) -> tuple[str, ...]:
        return self._poller.devices if self._poller else ()

    @property
    def healthy(self) -> bool:
        return not self._failure.times

    @property
    def busy(self) -> bool:
        return any(load.requests for load in self.loads.values())

    def spread(self, estimated_joules: float, start_s: float, end_s: float) -> None:
        for step, part in self._timeline.over(start_s, end_s):
            step.estimated_joules += estimated_joules * part

    def tick(self, pending: Callable[[], Batch]) -> None:
        """Treat a meter that hangs as one that failed, and put what has changed in the ledger's next batch."""
        if self._renewing and time.monotonic() - self._heard_s > self._interval_s + PATIENCE_S:
            self._take(time.monotonic(), None, "It does not answer.")  # or requests would pile up behind it
        self._count_load()
        for window in self.attributor.complete_windows() if self.attributor else ():
            if self.learning:
                self.learning.add(window, pending())
        steps, hours = self._timeline.changes(), self._hours.changes()
        if steps or hours:
            batch = pending()
            batch.timeline.update({(index * TIMELINE_STEP_S, self.label): step for index, step in steps.items()})
            batch.meter_replicas |= {(self.label, name) for name in self.loads.keys() - self._recorded}
            self._recorded |= self.loads.keys()
            batch.meters.update({(hour, self.label): totals for hour, totals in hours.items()})

    async def start(self, interval_s: float, owners: dict[str, str], renew: Renew | None, *, strict: bool) -> None:
        """Open the meter, if there is one, wait for its first reading, and tell the other gateways."""
        if self.meter is not None and self._poller is None:
            self._interval_s, self.lease = interval_s, MeterLease(renew)
            self._poller = Poller(self.meter, self.name, owners, self._take)
            await self._poller.start(interval_s, strict=strict)
            await self._renew()
            self._renewing = asyncio.create_task(self._keep_renewing())

    async def stop(self, pending: Callable[[], Batch]) -> None:
        """Take a last reading, share out all that is left, hand the meter over, and record the rest."""
        if self._poller and self.attributor and self._renewing:
            await self._poller.stop()
            self._renewing.cancel()
            self._renewing, read_s = None, time.monotonic()
            for _ in range(5):  # until the others have said what they did up to that reading
                if not await self._renew() or not self.lease.owner or self.lease.known_s >= read_s:
                    break
                await asyncio.sleep(_RENEW_S / 2)
            self._share_out(self.attributor, patience_s=-math.inf)
            self._amend(self.attributor.remaining())
            await self.lease.renew(self._poller.devices, leaving=True)
        self.tick(pending)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_S)
            await self._renew()

    async def _renew(self) -> bool:
        assert self._poller is not None
        self._count_load()
        if not await self.lease.renew(self._poller.devices):
            return False
        if overlap := self.lease.overlap:
            self.lease.overlap = None
            for hour, part in self._hours.over(*overlap):
                hour.unmetered_s -= (overlap[1] - overlap[0]) * part
        for load in self.loads.values():
            load.elsewhere = self.lease.others_load / len(self.loads)
        if self.lease.owner:
            self._guest.end()
        else:
            self._guest.begin(f"Another gateway owns the meter of {self.name}, so requests here stay estimated.")
        return True

    def _count_load(self) -> None:
        now_s, request_s = time.monotonic(), sum(load.take_request_s() for load in self.loads.values())
        for step, part in self._timeline.over(self._ticked_s, now_s) if request_s else ():
            step.request_s += request_s * part
        # If another gateway owns the meter, it must leave out what is relayed here too.
        self.lease.mark(now_s, request_s + self.unseen.relaying * (now_s - self._ticked_s))
        self._ticked_s = now_s

    def _take(self, time_s: float, energy_joules: float | None, problem: str | None) -> None:
        self._heard_s = time.monotonic()
        self._count_load()
        if self.attributor is None:
            self.attributor = Attributor(self._idle_watts, time_s, energy_joules, self.unseen)
            self.attributor.others_s, self.lease.accounted_s = self.lease.others_s, time_s
        elif interval := self._read(self.attributor, time_s, energy_joules):
            if interval.energy_joules is None:
                problem = problem or self.attributor.problem
            else:
                self._note_power(interval.start_s, interval.end_s, interval.energy_joules)
            self._share_out(self.attributor, PATIENCE_S)
        if problem:
            self._failure.begin(f"The meter of {self.name} failed, so its requests stay estimated. {problem}")
            self.watts = None

    def _read(self, attributor: Attributor, time_s: float, energy_joules: float | None) -> Interval | None:
        assert self._poller is not None
        attributor.most_watts, self.unseen.gpu_count = self._poller.most_watts, self._poller.gpu_count
        attributor.slow_s = self._interval_s + SLOW_S
        interval = attributor.read(time_s, energy_joules, alone=self.lease.alone)
        if interval and interval.energy_joules is not None:
            self.refresh_s = interval.end_s - interval.start_s
            if self.refresh_s <= attributor.slow_s:
                self._slow.subside()
            else:
                self._slow.begin(
                    f"The meter of {self.name} took {self.refresh_s:.0f} s to refresh, which is too slow to tell "
                    "bursts from idle time. Requests stay estimated unless the GPUs are busy throughout. "
                    "Start dcgm-exporter with --collect-interval 1000."
                )
        return interval

    def _note_power(self, start_s: float, end_s: float, joules: float) -> None:
        self._failure.end()
        for step, part in self._timeline.over(start_s, end_s) if self.lease.owner else ():
            step.metered_s += (end_s - start_s) * part
            step.meter_joules += joules * part
        # One interval holds two or three of the counter's steps, which is too coarse to show.
        self._recent.append((end_s - start_s, joules))
        seconds, joules = map(sum, zip(*self._recent, strict=True))
        self.watts = joules / seconds if seconds > 0 else None

    def _share_out(self, attributor: Attributor, patience_s: float) -> None:
        lease = self.lease
        known_s = min([lease.known_s, *(load.counted_s for load in self.loads.values())])
        for each in attributor.attribute(time.monotonic(), patience_s, known_s):
            start_s, end_s, joules = each.interval
            if lease.owns(start_s, end_s):
                if lease.accounted_s is not None and lease.accounted_s < start_s:  # no gateway metered that time
                    self._book(lease.accounted_s, start_s, unmetered_s=start_s - lease.accounted_s)
                lease.accounted_s = end_s
                if joules is None:
                    self._book(start_s, end_s, unmetered_s=end_s - start_s)
                else:
                    parts = {"idle_joules": each.idle_joules, "withheld_joules": each.others_joules}
                    self._book(start_s, end_s, metered_s=end_s - start_s, meter_joules=joules, **parts)
            if each.unseen_joules > 0:
                self._book(start_s, end_s, unseen_joules=each.unseen_joules)
                self._in_other_use.occur(
                    f"The GPUs of {self.name} do work that the gateway does not price, such as a relayed route, "
                    "requests sent straight to the engine, or another process. It is reported as unseen."
                )
            self._amend(each.final)

    def _book(self, start_s: float, end_s: float, **amounts: float) -> None:
        for totals, part in [(self.totals, 1.0), *self._hours.over(start_s, end_s)]:
            for name, amount in amounts.items():
                setattr(totals, name, getattr(totals, name) + amount * part)

    def _amend(self, shares: list[MeterShare]) -> None:
        for share in shares:
            if share.whole and share.row:
                # The meter cannot tell a rest from a step. In doubt, a key must not pay for having accepted rests.
                charge = min(share.joules, share.row.corrected_joules) if share.pace_s else share.joules
                self._on_metered(share, charge)
                if charge < share.joules and share.work:
                    self._book(share.start_s, share.work.end_s, idle_joules=share.joules - charge)
            elif share.joules:
                self._book(share.start_s, share.start_s, withheld_joules=share.joules)
