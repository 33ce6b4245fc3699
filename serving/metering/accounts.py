"""What is known of each replica's energy, under the replica's name."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from serving.config import AccountingSettings
from serving.ledger.records import Row
from serving.metering.correction import Correction, bounded
from serving.metering.learning import Learning
from serving.metering.load import Load
from serving.metering.sources import Source
from serving.metering.tenancy import Renew
from serving.policy.pricing import Pricing, Usage
from sweetspot import Profile
from sweetspot.power import extra_joules

_NEW_WEIGHT = 0.2


@dataclass(slots=True)
class Account:
    """One replica's. `profiles` is by the models that it serves."""

    name: str
    source: Source
    load: Load
    correction: Correction
    profiles: dict[str, Profile] = field(default_factory=dict)
    _slowness: float = 1.0  # the real seconds of recent unpaced requests, over those that the profile predicts

    @property
    def learned(self) -> Profile | None:
        return self.source.learning.profile if self.source.learning else None

    def expected_joules(self, pricing: Pricing, usage: Usage) -> float:
        """By all that the meter has shown: the learned profile, or else the configured one times the correction."""
        if learned := self.learned:
            return bounded(pricing._replace(cost=learned.energy).of(usage), pricing.of(usage))
        return pricing.of(usage) * self.correction.factor

    def ended_joules(
        self, model: str, pricing: Pricing, usage: Usage, engine_s: float, paced: bool
    ) -> tuple[float, float]:
        """By the configured profile, and by all that the meter has shown, with base power for the real seconds.

        A paced request's real seconds are mostly rests, so it gets those that it would have taken at full speed.
        """
        profile, learned = self.profiles[model], self.learned
        real_s = engine_s * max(1, pricing.sequences) / usage.concurrency
        if profile.time and (predicted_s := _seconds(profile, pricing, usage)):
            if paced:
                real_s = min(real_s, predicted_s * min(1.0, self._slowness))
            else:
                self._slowness += (real_s / predicted_s - self._slowness) * (1 if self._slowness == 1 else _NEW_WEIGHT)
        joules = _timed_joules(profile, pricing, usage, real_s)
        if learned is None:
            return joules, joules * self.correction.factor
        return joules, bounded(_timed_joules(learned, pricing, usage, None if paced else real_s), joules)


def _seconds(profile: Profile, pricing: Pricing, usage: Usage) -> float:
    return pricing._replace(cost=profile.time, extra_joules=0.0).of(usage) if profile.time else 0.0


def _timed_joules(profile: Profile, pricing: Pricing, usage: Usage, real_s: float | None) -> float:
    joules = pricing._replace(cost=profile.energy).of(usage)
    if real_s is None or profile.base_watts is None:
        return joules
    return max(0.0, joules + extra_joules(profile, real_s - _seconds(profile, pricing, usage)))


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

    async def start(self, renew: Renew | None) -> None:
        """Open the meters that are not open yet. Raises `InputError` for one that is set up wrongly."""
        for source in self.sources:
            await source.start(self._settings.meter_interval_s, self._owners, renew)

    def begin_learning(self) -> list[Learning]:
        """For each meter that counts one model on one replica. Several models' work cannot be told apart."""
        begun = []
        for source in self.sources:
            served = [(name, *each) for name in source.loads for each in self.accounts[name].profiles.items()]
            if source.meter is None or len(served) != 1:
                source.learning = None
            elif source.learning is None:
                source.learning = Learning(*served[0], self._settings.correction_half_life_s)
                begun.append(source.learning)
        return begun

    async def refit(self) -> None:
        for source in list(self.sources):
            if source.learning:
                await source.learning.refit()

    def _learn(self, row: Row, joules: float, charge: float) -> None:
        if row.upstream is not None:
            self.accounts[row.upstream].correction.learn(row.profile_joules, joules, row.duration_s, time.monotonic())
        self._on_metered(row, charge)
