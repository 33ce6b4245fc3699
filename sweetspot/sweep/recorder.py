"""Following a meter in the background, and the energy of a window of time."""

import asyncio
import bisect
import statistics
import threading
import time
from itertools import pairwise
from typing import Self

from sweetspot.meters import Meter, MeterError, Reading

_FASTEST_POLL_S = 0.005
_SILENT_FOR_S = 90.0  # three of a DCGM exporter's default intervals
_TICKS_FOR_PERIOD = 5


class Recorder:
    """Polls a meter and keeps the readings at which its counter moved, since only they say when energy was drawn."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.ticks: list[Reading] = []
        """Another thread appends to this, so copy it before making an array of it."""
        self._failure: tuple[float, MeterError] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="energy-recorder", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    async def tick_after(self, time_s: float) -> Reading:
        """Wait for the counter's first update after a time on the `time.monotonic` clock."""
        while (index := bisect.bisect(self.ticks, time_s, key=lambda tick: tick.time_s)) == len(self.ticks):
            if time.monotonic() > time_s + _SILENT_FOR_S:
                self._raise_failure_since(time_s)
                raise MeterError(f"The meter's counter has not moved for {_SILENT_FOR_S:g} s.")
            await asyncio.sleep(_FASTEST_POLL_S)
        return self.ticks[index]

    async def period_s(self) -> float:
        """The time between the counter's updates."""
        while len(self.ticks) < _TICKS_FOR_PERIOD:
            await self.tick_after(time.monotonic())
        return statistics.median(b.time_s - a.time_s for a, b in pairwise(self.ticks[-50:]))

    async def energy_joules(self, before: Reading, start_s: float, end_s: float, idle_watts: float) -> float:
        """The energy from `start_s` to `end_s`, when the GPU idles from the update `before` and after the end.

        Interpolating across an update in which the load starts or stops would always come out low. So this reads
        from update to update, one beyond the end in case the counter lags, and takes off the idle margins.
        """
        after = await self.tick_after((await self.tick_after(end_s)).time_s)
        self._raise_failure_since(before.time_s)
        margins_s = (start_s - before.time_s) + (after.time_s - end_s)
        return after.energy_joules - before.energy_joules - idle_watts * margins_s

    async def watts(self, duration_s: float) -> float:
        """The mean power over the next `duration_s` or a little more."""
        first = await self.tick_after(time.monotonic())
        await asyncio.sleep(duration_s)
        last = await self.tick_after(first.time_s + duration_s)
        self._raise_failure_since(first.time_s)
        return (last.energy_joules - first.energy_joules) / (last.time_s - first.time_s)

    def _raise_failure_since(self, time_s: float) -> None:
        if self._failure and self._failure[0] >= time_s:
            raise self._failure[1]

    def _poll(self) -> None:
        last: Reading | None = None
        pause_s = _FASTEST_POLL_S
        while not self._stopping.wait(pause_s):
            try:
                reading = self.meter.read()
            except MeterError as error:
                self._failure, pause_s = (time.monotonic(), error), 0.1
                continue
            if last and reading.energy_joules > last.energy_joules:
                self.ticks.append(reading)
            gap_s = self.ticks[-1].time_s - self.ticks[-2].time_s if len(self.ticks) > 1 else 0
            last, pause_s = reading, min(0.25, max(_FASTEST_POLL_S, gap_s / 50))
