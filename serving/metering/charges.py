"""What a request is charged: for a quote, a reservation and its answer. A meter may amend it later."""

from dataclasses import dataclass, field
from typing import NamedTuple

from serving.metering.correction import Correction, bounded
from serving.metering.gpu_group import GpuGroup
from serving.metering.load import Load
from serving.pricing import Pricing, Usage
from sweetspot import Profile
from sweetspot.model.power import extra_joules
from sweetspot.model.speculation import speculating

_NEW_WEIGHT = 0.2


class Charge(NamedTuple):
    profile_joules: float
    """By the configured profile alone."""
    joules: float
    """By all that the meter has shown: the learned profile, or else the configured one times the correction."""


@dataclass(slots=True)
class ReplicaEnergy:
    """The load on one replica, and what prices its requests. `profiles` is by the models that it serves."""

    name: str
    gpus: GpuGroup
    load: Load
    correction: Correction
    profiles: dict[str, Profile] = field(default_factory=dict)
    tokens_per_step: float = 1.0
    _slowness: float = 1.0  # the real seconds of recent unpaced requests, over those that the profile predicts

    @property
    def learned(self) -> Profile | None:
        return self.gpus.learning.profile if self.gpus.learning else None

    def profile(self, model: str) -> Profile:
        """The configured profile, for as many tokens a step as the engine gives."""
        return speculating(self.profiles[model], self.tokens_per_step)

    def charge(
        self,
        model: str,
        pricing: Pricing,
        usage: Usage,
        engine_s: float | None = None,
        *,
        paced: bool = False,
        reserved_joules: float | None = None,
    ) -> Charge:
        """Price a request's tokens and, if it ran to its end in `engine_s`, the base power of its real seconds.

        Those seconds never take the charge past the reservation, so that a stall cannot break a budget.
        """
        profile, learned = self.profile(model), self.learned

        def priced(real_s: float | None) -> Charge:
            joules = _joules(profile, pricing, usage, real_s)
            if learned is None:
                return Charge(joules, joules * self.correction.factor)
            return Charge(joules, bounded(_joules(learned, pricing, usage, None if paced else real_s), joules))

        if engine_s is None or pricing.extra_joules:  # the tower's joules hold its seconds already
            return priced(None)
        timed = priced(self._working_s(profile, pricing, usage, engine_s, paced))
        if reserved_joules is None or timed.joules <= reserved_joules:
            return timed
        return timed._replace(joules=min(timed.joules, max(reserved_joules, priced(None).joules)))

    def _working_s(self, profile: Profile, pricing: Pricing, usage: Usage, engine_s: float, paced: bool) -> float:
        """A request's share of the GPU's time. A paced one mostly rests, so it gets that of full speed."""
        real_s = engine_s * max(1, pricing.sequences) / usage.concurrency
        if predicted_s := _seconds(profile, pricing, usage):
            if paced:
                return min(real_s, predicted_s * min(1.0, self._slowness))
            self._slowness += (real_s / predicted_s - self._slowness) * (1 if self._slowness == 1 else _NEW_WEIGHT)
        return real_s


def _seconds(profile: Profile, pricing: Pricing, usage: Usage) -> float:
    return pricing._replace(cost=profile.time, extra_joules=0.0).of(usage) if profile.time else 0.0


def _joules(profile: Profile, pricing: Pricing, usage: Usage, real_s: float | None) -> float:
    joules = pricing._replace(cost=profile.energy).of(usage)
    if real_s is None or profile.base_watts is None:
        return joules
    return max(0.0, joules + extra_joules(profile, real_s - _seconds(profile, pricing, usage)))
