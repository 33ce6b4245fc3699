"""Keeping the load of every replica, and the replicas that every model needs, up to date."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from serving.accounting.service import Accounting
from serving.scaling.engine_load import READ_EVERY_S, EngineLoad
from serving.scaling.ledger_forecast import LedgerForecast, pace_s
from serving.upstreams.models import Model, Models
from sweetspot.scheduling.capacity import Capacity
from sweetspot.scheduling.scaling import MINUTE_S, MINUTES_REMEMBERED, forecast, replicas_needed

_SCRAPE_WAITS_S = 1.0


class Scaling:
    """The source of `sweetspot_load` and `sweetspot_replicas_needed`. Call it from the event loop's thread."""

    def __init__(self, models: Models, accounting: Accounting) -> None:
        self._models, self._accounting = models, accounting
        self._engines: dict[str, EngineLoad] = {}
        self._forecasts = defaultdict[str, LedgerForecast](lambda: LedgerForecast(accounting))
        # For each model, its highest load in each of the latest minutes, newest first.
        self._peaks = defaultdict[str, deque[float]](lambda: deque([0.0], MINUTES_REMEMBERED))

    async def run(self) -> None:
        """Follow the engines until cancelled."""
        was_busy, minute = False, time.monotonic() // MINUTE_S
        try:
            while True:
                busy = any(account.load.requests for account in self._accounting.metering.accounts.values())
                self._follow_engines(wanted=busy and was_busy)
                was_busy, before, minute = busy, minute, time.monotonic() // MINUTE_S
                for peaks in self._peaks.values() if minute != before else ():
                    peaks.appendleft(0.0)
                for model in self._models.values():
                    self._note_load(model)
                await asyncio.sleep(READ_EVERY_S)
        finally:
            for task in self._readings(*self._engines.values(), *self._forecasts.values()):
                task.cancel()

    async def refresh(self) -> None:
        """Read the ledger and any new engines before a scrape. What does not come quickly is left for the next."""
        self._follow_engines(wanted=True, only_new=True)
        for model in self._models.values():
            if model.known:
                self._forecasts[model.name].follow(model)
        new = (engine for engine in self._engines.values() if engine.counts is None)
        if readings := self._readings(*new, *self._forecasts.values()):
            await asyncio.wait(readings, timeout=_SCRAPE_WAITS_S)

    def loads(self, model: Model) -> Iterator[tuple[str, float]]:
        """Each replica's load, where that is known: the pacing plugin's, or else the profile's."""
        router, capacity = model.scheduler.router, None
        if model.profile.time:
            capacity = Capacity(model.profile, model.config.scheduling, pace_s(model), router.typical)
        for name in model.replicas:
            if (engine := self._engines.get(name)) is None:
                continue
            load, own_pace_s = engine.load, router.pace_s(name)
            if engine.counts and engine.counts.load is not None:
                yield name, engine.counts.load * load.engines
            elif capacity:
                batch = (load.prompts_entered - load.prompts_left + (load.counted_elsewhere or 0)) / load.engines
                each = capacity.load_of_batch(batch, pace_s(model) if own_pace_s is None else own_pace_s)
                yield name, load.engines * each

    def needed(self, model: Model) -> int | None:
        """The replicas that a model needs, if its load is known. With no ledger, only this gateway's traffic counts."""
        if not model.known or not self._note_load(model):
            return None
        peaks, expected = list(self._peaks[model.name]), self._forecasts[model.name].load
        expected = forecast(peaks, {}, 0, 0) if expected is None else expected
        return replicas_needed(expected, peaks, model.config.scheduling)

    def _note_load(self, model: Model) -> bool:
        """Tell the router of others' requests, and remember the load. Returns whether that is known."""
        loads = {name: self._engines[name].load for name in model.replicas if name in self._engines}
        model.scheduler.router.elsewhere = {name: n for name, load in loads.items() if (n := load.counted_elsewhere)}
        shares, peaks = dict(self.loads(model)), self._peaks[model.name]
        peaks[0] = max(peaks[0], sum(shares.values()))
        return bool(shares)

    def _follow_engines(self, *, wanted: bool, only_new: bool = False) -> None:
        before, accounts, self._engines = self._engines, self._accounting.metering.accounts, {}
        for name, replica in self._models.replicas.items():
            known = name in before and before[name].load is accounts[name].load
            engine = self._engines[name] = before.pop(name) if known else EngineLoad(replica, accounts[name])
            engine.replica = replica
            if not (only_new and engine.counts):
                engine.follow(wanted=wanted)
        for engine in before.values():
            engine.load.counted_s = math.inf
        for task in self._readings(*before.values()):
            task.cancel()

    @staticmethod
    def _readings(*readers: EngineLoad | LedgerForecast) -> list[asyncio.Task[None]]:
        return [each.reading for each in readers if each.reading and not each.reading.done()]
