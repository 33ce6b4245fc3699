"""A model's forecast from the ledger. It is made for fixed moments, so every gateway on that ledger has the same."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from serving.accounting.service import Accounting
from serving.errors import ApiError
from serving.upstreams.models import Model
from sweetspot.scheduling.capacity import Demand, demand_of, load_of
from sweetspot.scheduling.scaling import DAYS_REMEMBERED, MINUTE_S, MINUTES_REMEMBERED, forecast

if TYPE_CHECKING:
    from sqlalchemy import Connection

EVERY_S = MINUTE_S / 4
_WRITTEN_WITHIN_S = 1


class LedgerForecast:
    """One model's forecast. It reads the ledger off the event loop, and only when `follow` is called."""

    def __init__(self, accounting: Accounting) -> None:
        self.load: float | None = None
        """The load to be ready for, or None while the ledger cannot be read."""
        self.reading: asyncio.Task[None] | None = None
        self._accounting, self._as_of, self._hour = accounting, 0.0, 0
        self._totals: dict[int, list[float]] = {}

    def follow(self, model: Model) -> None:
        as_of = (time.time() - _WRITTEN_WITHIN_S) // EVERY_S * EVERY_S
        if self._accounting.status()["ledger"] != "ok" or model.profile.time is None:
            self.load, self._as_of = None, 0.0
        elif as_of != self._as_of and (self.reading is None or self.reading.done()):
            self._as_of, self.reading = as_of, asyncio.create_task(self._read(model, as_of))

    async def _read(self, model: Model, as_of: float) -> None:
        from serving.ledger.demand_queries import hourly_totals

        ledger = self._accounting.ledger
        if (hour := int(as_of // 3600)) != self._hour:
            self._hour = hour
            with suppress(ApiError):  # those of an hour ago do as well
                self._totals = await ledger.read(hourly_totals, model.name, hour, DAYS_REMEMBERED)
        try:
            self.load = await ledger.read(self._forecast, model, as_of)
        except ApiError:
            self.load = None

    def _forecast(self, connection: "Connection", model: Model, as_of: float) -> float:
        from serving.ledger.demand_queries import latest_demand

        cost, settings = model.profile.time, model.config.scheduling
        assert cost is not None
        load = partial(load_of, model.profile, settings, pace_s(model))
        latest, cached_share = latest_demand(connection, model.name, cost, as_of, MINUTES_REMEMBERED)
        hours = {}
        for hour, (requests, inputs, outputs) in self._totals.items():  # they do not count cached tokens
            mean: Demand = demand_of(cost, inputs / requests, outputs / requests, cached_share * inputs / requests)
            hours[hour] = load(mean, 3600 / requests)
        return forecast([load(each, MINUTE_S) for each in latest], hours, as_of, settings.start_up_s)


def pace_s(model: Model) -> float:
    return model.config.pace_ms / 1000 if model.paces else 0.0
