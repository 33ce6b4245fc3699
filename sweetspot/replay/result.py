"""What a replay gives: each request's times, and the energy of all the replicas."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweetspot.model.power import low_idle_drop_watts
from sweetspot.model.profile import Profile
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.energy import Predicted, Priced, predict_log
from sweetspot.replay.log import RequestLog
from sweetspot.tables.values import Floats

Row = dict[str, Any]
"""A row of `simulate` or `compare`: its figures, by their keys in the JSON."""

_LONG_WAIT_S = 60


@dataclass(frozen=True, kw_only=True)
class Result:
    """One replay. Arrays have an element for each request of `log`, and its times count from its arrival."""

    log: RequestLog
    deployment: Deployment
    priced: Priced
    """The joules and busy seconds, summed over the replicas."""
    span_s: float
    """The time from when an engine first had a request to the last token."""
    replica: NDArray[np.intp]
    concurrency: Floats
    held_s: Floats
    first_token_s: Floats | None
    """The times to the first tokens, or None if the times are the log's own."""
    latency_s: Floats
    reading_s: Floats | float = np.nan
    """The times until the unread tokens ended, for the requests whose pace changed then."""

    @property
    def first_word_s(self) -> Floats:
        """The simulated wait until a caller has something to read, which comes after the unread tokens."""
        assert self.first_token_s is not None
        unread_tokens = 0 if self.log.unread_tokens is None else self.log.unread_tokens
        return np.where(np.isnan(self.reading_s), self.first_token_s + unread_tokens * self.token_s, self.reading_s)

    @property
    def token_s(self) -> Floats:
        """The mean time between a request's tokens. An unknown wait for the first is spread over them."""
        waited_s = self.held_s if self.first_token_s is None else self.first_token_s
        return (self.latency_s - waited_s) / np.maximum(1, self.log.output_tokens)

    @property
    def energy_joules(self) -> float:
        """The requests' own joules, without idle."""
        return self.priced.energy_joules

    def joules(self, replica_s: float) -> dict[str, float | None]:
        """The replicas' own, idle and total joules, if they are on for `replica_s` between them."""
        return joules_with_idle(self.priced, self.deployment.profile, replica_s)

    def latencies(self) -> dict[str, float | None]:
        """The median and the 95th percentile of each kind of time."""
        return percentiles(first_token=self.first_token_s, token=self.token_s, latency=self.latency_s)

    @cached_property
    def predicted(self) -> Predicted:
        """The requests at the loads that they met, for their range and their warnings."""
        return predict_log(self.log, self.concurrency, self.deployment.profile)

    def warnings(self) -> list[str]:
        """The codes of whatever makes these figures doubtful."""
        log, profile, codes = self.log, self.deployment.profile, self.predicted.warnings
        simulated = self.first_token_s is not None
        # A simulated engine admits only what fits beside the rest, so only a request alone can be too large for it.
        if simulated and (log.input_tokens + log.output_tokens).max() <= (profile.kv_capacity_tokens or 0):
            codes = [code for code in codes if code != "exceeds_memory"]
        flags = {
            "idle_unknown": profile.idle_watts is None,
            "idle_derived": profile.idle_watts is not None and "idle_derived" in profile.warnings,
            "overloaded": self.first_token_s is not None and (self.first_token_s - self.held_s).max() > _LONG_WAIT_S,
        }
        return codes + log.warnings() + [code for code, raised in flags.items() if raised]


def joules_with_idle(priced: Priced, profile: Profile, replica_s: float) -> dict[str, float | None]:
    """The requests' own joules, idle and their total, under the names that every command gives them.

    Idle is linear in `replica_s`, even below the busy time, so that two replays differ as they would over equal spans.
    """
    idle = total = None
    if profile.idle_watts is not None:
        idle_s, drop_watts = round(replica_s - priced.busy_s, 6) + 0.0, low_idle_drop_watts(profile)
        idle = (profile.idle_watts - drop_watts) * idle_s + drop_watts * priced.lively_idle_s
        total = priced.energy_joules + idle
    return {"energy_joules": priced.energy_joules, "idle_joules": idle, "total_joules": total}


def percentiles(**times_s: Floats | None) -> dict[str, float | None]:
    """The median and the 95th percentile of each kind of time, under the names that every command gives them."""
    figures = {}
    for kind, each_s in times_s.items():
        unit, scale = ("ms", 1000) if kind == "token" else ("s", 1)
        for rank in (50, 95):
            figures[f"{kind}_p{rank}_{unit}"] = None if each_s is None else scale * float(np.percentile(each_s, rank))
    return figures
