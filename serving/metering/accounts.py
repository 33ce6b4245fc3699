"""What is known of each replica's energy, under the replica's name."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from serving.config import AccountingSettings
from serving.ledger.records import Row
from serving.metering.correction import Correction
from serving.metering.load import Load
from serving.metering.sources import Source
from sweetspot import Profile


@dataclass(slots=True)
class Account:
    """One replica's. `profiles` is by the models that it serves."""

    name: str
    source: Source
    load: Load
    correction: Correction
    profiles: dict[str, Profile] = field(default_factory=dict)


class Metering:
    """`on_metered` gets each request's final share of a meter."""

    def __init__(self, settings: AccountingSettings, on_metered: Callable[[Row, float], None]) -> None:
        self.accounts: dict[str, Account] = {}
        self.sources: list[Source] = []
        self._settings, self._on_metered = settings, on_metered
        self._owners: dict[str, str] = {}

    def add(self, replica: str, model: str, profile: Profile, meter: str | None = None) -> None:
        """Note that a replica serves a model. Replicas with the same meter share a source, which is charged once."""
        if replica not in self.accounts:
            source = next((each for each in self.sources if meter is not None and each.meter == meter), None)
            if source is None:
                self.sources.append(source := Source(meter, profile.idle_watts, self._learn))
            load = source.loads[replica] = Load()
            self.accounts[replica] = Account(replica, source, load, Correction(self._settings.correction_half_life_s))
        self.accounts[replica].profiles[model] = profile

    async def start(self) -> None:
        """Open the meters that are not open yet. Raises `InputError` for one that is set up wrongly."""
        for source in self.sources:
            await source.start(self._settings.meter_interval_s, self._owners)

    def _learn(self, row: Row, joules: float) -> None:
        if row.upstream is not None:
            self.accounts[row.upstream].correction.learn(row.profile_joules, joules, row.duration_s, time.monotonic())
        self._on_metered(row, joules)
