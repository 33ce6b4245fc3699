"""One replica under steady traffic, replayed at several rates. A fleet is then looked up minute by minute."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sweetspot.replay.deployment import Deployment
from sweetspot.replay.log import RequestLog
from sweetspot.replay.run import replay
from sweetspot.replay.sizing import is_late, waited_s
from sweetspot.scheduling.capacity import Capacity, Demand, demand_of
from sweetspot.tables.values import Floats

_SHARES_OF_SATURATION = np.array([0.003, 0.01, 0.025, 0.05, 0.1, 0.17, 0.27, 0.4, 0.55, 0.68, 0.78, 0.86, 0.93, 1])
_FEWEST_REQUESTS, _MORE_AT_SATURATION = 1000, 5000  # a full batch takes longer to build up and to run down
_RANKS = np.arange(0.25, 100, 0.5)


class SteadyReplica:
    """A replica that gets one in every `turns` of random arrivals, with the lengths of a log."""

    def __init__(self, lengths: RequestLog, deployment: Deployment, turns: int) -> None:
        self._lengths, self._turns = lengths, turns
        self.deployment = replace(deployment, replicas=1, gateway=False)
        demands = demand_of(deployment.time, lengths.input_tokens, lengths.output_tokens, lengths.cached_tokens)
        self._by_cost, mean = np.argsort(demands.own_s), Demand(*(float(each.mean()) for each in demands))
        self.pace_s = (deployment.pace_ms or 0) / 1000
        self.capacity = Capacity(deployment.profile, deployment.scheduling, self.pace_s, mean)
        self.full_per_s: float = self.capacity.tokens_per_s / mean.output_tokens
        """The rate at which the replica's load is 1."""
        untimed = deployment.scheduling.model_copy(update={"target_token_ms": np.inf})
        self.most_per_s: float = Capacity(deployment.profile, untimed, 0, mean).tokens_per_s / mean.output_tokens
        """The rate beyond which a queue grows."""
        self._rates = self.most_per_s * _SHARES_OF_SATURATION
        self.warnings: list[str] = []

    def at(self, name: str, per_s: Any) -> Any:
        """One of the replayed figures, interpolated at any rates."""
        at_rest = 0.0 if name in ("watts", "busy", "lively", "in_flight") else self._table[name][0]
        return np.interp(per_s, [0, *self._rates], [at_rest, *self._table[name]])

    def is_late(self, per_s: Floats | float, queued_s: Floats | float, target_token_ms: float) -> Any:
        """Whether the replica misses the latency targets at these rates, if requests have first queued so long."""
        return is_late(self.at("token_s", per_s), self.at("waited_s", per_s) + queued_s, target_token_ms)

    def taken(self, offered_per_s: Floats) -> Any:
        """The rate that packing leaves on the replica, by Erlang's loss formula: what meets a full batch goes on."""
        offered, full = self.full_per_s * np.geomspace(0.01, 100, 200), np.ones(200)
        for batch in range(1, int(self.capacity.batch) + 1):
            ending_per_s = (
                self.full_per_s * self.capacity.tokens_per_s_at(batch, self.pace_s) / self.capacity.tokens_per_s
            )
            full = offered * full / (offered * full + ending_per_s)
        return np.interp(offered_per_s, np.append(0, offered), np.append(0, offered * (1 - full)))

    @property
    def at_limit_per_s(self) -> float:
        """The rate whose times a packed replica shows at most, since it is spared the bursts."""
        return float(np.interp(self.capacity.limit_s, np.maximum.accumulate(self._table["token_s"]), self._rates))

    def times_s(self, per_s: Floats, random: np.random.Generator) -> Floats:
        """The time to the first token and word, between tokens and to the last, of one random request at each rate."""
        place, rank = (
            np.interp(per_s, self._rates, range(len(self._rates))),
            random.integers(len(_RANKS), size=len(per_s)),
        )
        below, above = (self._table["times_s"][each(place).astype(int), rank] for each in (np.floor, np.ceil))
        return np.asarray((below + (above - below) * (place % 1)[:, None]).T)

    @cached_property
    def _table(self) -> dict[str, Floats]:
        rows = [self._replayed(share) for share in _SHARES_OF_SATURATION]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _replayed(self, share: float) -> dict[str, Any]:
        count, random = int(_FEWEST_REQUESTS + _MORE_AT_SATURATION * share), np.random.default_rng(0)
        # Evenly from the cheapest to the dearest, so that a small sample has the log's own mean.
        chosen = self._by_cost[((np.arange(count) + 0.5) * len(self._lengths) / count).astype(int)]
        span_s, gaps = count / (share * self.most_per_s), random.gamma(self._turns, size=count)
        log = replace(self._lengths.select(random.permutation(chosen)), start_s=np.cumsum(gaps) * span_s / gaps.sum())
        result = replay(log, self.deployment)
        self.warnings += [code for code in result.warnings() if code != "overloaded"] if share < 0.6 else []
        times_s = np.array([result.first_token_s, result.first_word_s, result.token_s, result.latency_s])
        on_s = max(span_s, result.priced.busy_s)  # the last answers end after the arrivals
        return {
            "watts": result.priced.energy_joules / on_s,
            "busy": result.priced.busy_s / on_s,
            "lively": result.priced.lively_idle_s / on_s,
            "in_flight": result.latency_s.sum() / span_s,
            "token_s": np.median(result.token_s),
            "waited_s": np.percentile(waited_s(result), 95),
            "times_s": np.percentile(times_s, _RANKS, axis=1),
        }
