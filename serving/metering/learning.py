"""One replica's learned profile, kept up to date and kept in the ledger."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict

from serving.ledger.records import Batch
from sweetspot import Profile
from sweetspot.fitting.window_store import WindowStore
from sweetspot.fitting.windows import Window
from sweetspot.model.speculation import speculating

logger = logging.getLogger("sweetspot.meter")

_REFIT_S = 10.0


class Learning:
    def __init__(self, upstream: str, model: str, start: Profile, half_life_s: float) -> None:
        self.upstream, self.model = upstream, model
        self.profile: Profile | None = None
        """None until there has been enough traffic."""
        self._start, self._half_life_s = start, half_life_s
        self._memory = WindowStore()
        self._news = False
        self._fitted_s = -math.inf

    def start_from(self, start: Profile) -> None:
        """The configured profile may have changed. What the meter showed still holds."""
        self._news |= start != self._start
        self._start = start

    def restore(self, windows: Mapping[int, Window]) -> None:
        self._memory, self._news = WindowStore(windows), bool(windows)

    def add(self, window: Window, batch: Batch) -> None:
        """Learn from a window at the next fit, and put it in the ledger's next batch."""
        window.ended_at += time.time() - time.monotonic()
        place, self._news = self._memory.keep(window), True
        batch.windows[self.upstream, place] = self.model, json.dumps(asdict(window))

    async def refit(self, tokens_per_step: float) -> None:
        """Fit the profile again if there are new windows, and the last fit is old enough."""
        if self._news and (self.profile is None or time.monotonic() - self._fitted_s >= _REFIT_S):
            self._news, self._fitted_s = False, time.monotonic()
            learned = await asyncio.to_thread(self._fit, list(self._memory), speculating(self._start, tokens_per_step))
            if learned and not self.profile:
                logger.info("Charges on %s now follow a profile learned from its meter.", self.upstream)
            self.profile = learned or self.profile

    def _fit(self, windows: list[Window], start: Profile) -> Profile | None:
        from sweetspot.fitting.learner import learn  # SciPy, which a gateway with no meter never loads

        try:
            return learn(windows, start, self._half_life_s)
        except (ArithmeticError, ValueError, RuntimeError) as error:
            logger.warning("The profile of %s could not be refitted, and stays as it was: %s", self.upstream, error)
            return None
