"""A policy's energy, replica-hours and latency over some traffic: by a replay of every request, or from its rates."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweetspot.replay.autoscalers import Schedule, schedule
from sweetspot.replay.deployment import MAX_REPLICAS, Deployment
from sweetspot.replay.energy import Priced
from sweetspot.replay.log import RequestLog
from sweetspot.replay.policies import Policy
from sweetspot.replay.rates import Rates
from sweetspot.replay.result import percentiles
from sweetspot.replay.run import arrival_times, replay
from sweetspot.replay.sizing import default_target_ms, fewest_replicas, late_share
from sweetspot.replay.steady import SteadyReplica
from sweetspot.tables.values import Floats

_SAMPLED_REQUESTS = 20_000
_BURSTS = (0, 0.15), (2.5, 1)  # loads, and how many times the mean rate a burst then has
_HOUR_S = 3600


class FleetRun(NamedTuple):
    """What a policy did with the traffic."""

    priced: Priced
    on: Floats
    """The replicas that held a GPU in each window of the rates."""
    end_s: float
    """When the last answer ended."""
    figures: dict[str, float | None]
    warnings: list[str]


class FleetSimulator:
    """Runs policies on every one of a log's `arrivals` if `exact`, and otherwise on rates with the log's lengths."""

    def __init__(self, log: RequestLog, rates: Rates, *, exact: bool) -> None:
        self.log, self.rates, self.exact = log, rates, exact
        self._steady = cache(lambda deployment, turns: SteadyReplica(log, deployment, turns))

    def replica(self, deployment: Deployment, turns: int = 1) -> SteadyReplica:
        return self._steady(replace(deployment, replicas=1, gateway=False), turns)

    def run(self, policy: Policy) -> FleetRun:
        deployment = policy.deployment
        in_turn = not (deployment.gateway or policy.autoscaler)
        replica = self.replica(deployment, deployment.replicas if in_turn else 1)
        plan = schedule(self.rates, replica, deployment.replicas, policy.autoscaler and policy.autoscaler(replica))
        return self._replayed(policy, plan) if self.exact else self._looked_up(deployment, replica, plan)

    def replicas_by_hour(self, deployment: Deployment) -> list[dict[str, int | None]]:
        """For each hour that has traffic, the fewest replicas that meet the target, or None."""
        times_s = arrival_times(self.log) if self.exact else np.arange(len(self.rates.per_s)) * self.rates.window_s
        hours, found = (times_s // _HOUR_S).astype(np.int64), []
        for rows in np.split(np.arange(len(hours)), np.flatnonzero(np.diff(hours)) + 1):
            requests, replicas = self._sized(deployment, rows)
            found += [{"hour": int(hours[rows[0]]), "requests": requests, "replicas": replicas}] * bool(requests)
        return found

    def _sized(self, deployment: Deployment, rows: NDArray[np.intp]) -> tuple[int, int | None]:
        """The requests in some rows of the log, or else of the rates, and the fewest replicas that serve them."""
        if self.exact:
            return len(rows), fewest_replicas(self.log.select(rows), deployment, target_ms(deployment))
        replica, per_s = self.replica(deployment), self.rates.per_s[rows]
        each_per_s = per_s.max() / np.arange(1, MAX_REPLICAS + 1)
        enough = (each_per_s < replica.most_per_s) & ~replica.is_late(each_per_s, 0, target_ms(deployment))
        return round(per_s.sum() * self.rates.window_s), int(enough.argmax()) + 1 if enough.any() else None

    def _replayed(self, policy: Policy, plan: Schedule) -> FleetRun:
        start_s, window_s, turns = arrival_times(self.log), self.rates.window_s, None
        if policy.autoscaler:
            ready = plan.ready[np.minimum(start_s // window_s, len(plan.ready) - 1).astype(np.intp)]
            turns = np.arange(len(start_s)) % ready.astype(np.intp)
        result = replay(replace(self.log, deadline_s=policy.deadline_s), policy.deployment, turns)
        figures = {
            "late_share": late_share(result, target_ms(policy.deployment), window_s),
            "replicas_used": len(np.unique(result.replica)),
            "held_max_s": float(result.held_s.max()),
            **result.latencies(),
            **percentiles(first_word=result.first_word_s),
        }
        return FleetRun(result.priced, plan.on, float((start_s + result.latency_s).max()), figures, result.warnings())

    def _looked_up(self, deployment: Deployment, replica: SteadyReplica, plan: Schedule) -> FleetRun:
        """A fleet's figures if each window is steady traffic. Packing fills replicas in order, until all are full."""
        rates, random = self.rates, np.random.default_rng(0)
        left_per_s, even_per_s, totals, used = plan.served_per_s, plan.served_per_s / plan.ready, np.zeros(3), 0
        windows = random.choice(len(left_per_s), _SAMPLED_REQUESTS, p=rates.per_s / rates.per_s.sum())
        places, met_per_s = random.random(len(windows)) * left_per_s[windows], even_per_s[windows]
        while used < plan.ready.max() and left_per_s.sum() * rates.window_s > 0.5:
            per_s = left_per_s / np.maximum(1, plan.ready - used)
            per_s = np.maximum(per_s, replica.taken(left_per_s)) if deployment.gateway else per_s
            # A trickle that spills over comes in bursts, which share their steps.
            bursts = np.where(used and deployment.gateway, np.interp(per_s / replica.full_per_s, *_BURSTS), 1)
            for column, name in enumerate(("watts", "busy", "lively")):
                totals[column] += (replica.at(name, per_s * bursts) / bursts).sum() * rates.window_s
            met_per_s = np.where(places < left_per_s[windows], per_s[windows], met_per_s)
            left_per_s, used = np.maximum(0, left_per_s - per_s), used + 1

        queued_s = np.maximum(plan.queued, np.append(0, plan.queued[:-1])) / (plan.ready * replica.most_per_s)
        late = replica.is_late(even_per_s, queued_s, target_ms(deployment))
        met_per_s = np.minimum(met_per_s, np.maximum(even_per_s[windows], replica.at_limit_per_s))
        (first_s, word_s, token_s, latency_s), waited_s = replica.times_s(met_per_s, random), queued_s[windows]
        figures = {
            "late_share": float(np.average(late, weights=rates.per_s)),
            "replicas_used": used,
            "held_max_s": 0.0,
            **percentiles(first_token=first_s + waited_s, token=token_s, latency=latency_s + waited_s),
            **percentiles(first_word=word_s + waited_s),
        }
        warnings = replica.warnings + ["overloaded"] * bool(plan.queued[-1] or np.mean(plan.queued > 0) > 0.1)
        return FleetRun(Priced(*totals.tolist()), plan.on, rates.span_s, figures, warnings)


def target_ms(deployment: Deployment) -> float:
    """The median time a token above which a window is late. Whoever sets a slower pace has accepted that."""
    pace_ms = max(deployment.pace_ms or 0, deployment.unread_pace_ms or 0)
    given_ms = deployment.scheduling.target_token_ms
    return default_target_ms(pace_ms) if given_ms is None or given_ms < pace_ms else given_ms
