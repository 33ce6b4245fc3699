"""The figures of `sweetspot estimate`: a log's energy and latency, at the load that its times show or imply."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sweetspot.errors import InputError
from sweetspot.model.profile import Profile, Source
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.energy import Served, predict_log, price, shares
from sweetspot.replay.log import RequestLog
from sweetspot.replay.result import Result, percentiles
from sweetspot.replay.run import paces_of, replay, tidy_load
from sweetspot.tables.values import Floats

# A rule of thumb: a log that would keep the profile's GPU busy this many times as long is of several, or a faster one.
_TOO_BUSY = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """`energy_joules` is the requests' own; `idle_joules` is for gaps and a pace's rests, or None if unknown.

    Latencies are the log's own where `load` is "overlap".
    """

    requests: int
    energy_joules: float
    low_joules: float
    high_joules: float
    idle_joules: float | None
    total_joules: float | None
    span_s: float | None
    input_tokens: int
    output_tokens: int
    mean_concurrency: float
    first_token_p50_s: float | None
    first_token_p95_s: float | None
    token_p50_ms: float | None
    token_p95_ms: float | None
    latency_p50_s: float | None
    latency_p95_s: float | None
    load: Literal["overlap", "simulated", "assumed"]
    replicas: int
    profile: str
    source: Source
    gpus_to_fit: int | None
    warnings: list[str]


def estimate(log: RequestLog, deployment: Deployment, concurrency: float | None = None, span_s: float = 0) -> Estimate:
    """Price each request at `concurrency`, or else at the load of the log's own times, or else by a replay.

    The replicas idle until `span_s` if they are done sooner.
    """
    profile = deployment.profile
    pace_ms = _mean_pace_ms(log, deployment)
    figures: dict[str, Any]
    if concurrency is not None or log.start_s is None:
        if deployment.replicas > 1:
            raise InputError("--replicas shares out a log's arrivals. Give a log with times, and no --concurrency.")
        loads = np.full(len(log), concurrency or profile.full_load)
        each = predict_log(log, loads, profile)
        warnings = each.warnings + log.warnings() + ["load_assumed"] * (concurrency is None) + ["idle_unknown"]
        figures = dict.fromkeys(("idle_joules", "total_joules", "span_s")) | _steady_times(log, profile, loads, pace_ms)
        figures |= {"energy_joules": each.energy_joules, "load": "assumed", "warnings": warnings}
    else:
        recorded = log.end_s is not None and deployment.replicas == 1
        result, too_busy = _as_recorded(log, deployment, pace_ms > 0) if recorded else (replay(log, deployment), False)
        loads, each, span_s = result.concurrency, result.predicted, max(span_s, result.span_s)
        figures = {**result.joules(deployment.replicas * span_s), **result.latencies(), "span_s": span_s}
        figures["load"] = "overlap" if recorded else "simulated"
        figures["warnings"] = result.warnings() + ["overloaded"] * too_busy
    predicted, steps = each.energy_joules, float((log.output_tokens / loads).sum())
    scale = figures["energy_joules"] / predicted if predicted else 1.0
    return Estimate(
        requests=len(log),
        low_joules=each.low_joules * scale,
        high_joules=each.high_joules * scale,
        input_tokens=int(log.input_tokens.sum()),
        output_tokens=int(log.output_tokens.sum()),
        mean_concurrency=float(log.output_tokens.sum() / steps if steps else loads.mean()),
        replicas=deployment.replicas,
        profile=profile.name,
        source=profile.source,
        gpus_to_fit=profile.gpus_to_fit,
        **figures,
    )


def _mean_pace_ms(log: RequestLog, deployment: Deployment) -> float:
    pace_s, unread, unread_pace_s = paces_of(log, deployment)
    paced_s = np.einsum("i,i", pace_s, log.output_tokens - unread) + np.einsum("i,i", unread_pace_s, unread)
    return 1000 * float(paced_s / max(1, log.output_tokens.sum()))


def _as_recorded(log: RequestLog, deployment: Deployment, paced: bool) -> tuple[Result, bool]:
    """The log's own times on one replica, and whether that replica could not have kept up with them."""
    assert log.start_s is not None and log.end_s is not None
    held_s = np.zeros(len(log)) if log.held_s is None else log.held_s
    served = _from_overlap(log, log.start_s + held_s, log.end_s, deployment.profile, paced)
    result = Result(
        log=log,
        deployment=deployment,
        priced=price(log, deployment.profile, served),
        span_s=float(log.end_s.max() - served.start_s.min()),
        replica=np.zeros(len(log), np.intp),
        concurrency=served.concurrency,
        held_s=held_s,
        first_token_s=None,
        latency_s=log.end_s - log.start_s,
    )
    return result, served.in_flight_s - served.rest_s - served.stalled_s > _TOO_BUSY * result.span_s > 0


def _from_overlap(log: RequestLog, start_s: Floats, end_s: Floats, profile: Profile, paced: bool) -> Served:
    """Each request's concurrency is the harmonic mean, over its life, of the requests in flight."""
    moments, index = np.unique(np.concatenate([start_s, end_s]), return_inverse=True)
    starts, ends = index[: len(start_s)], index[len(start_s) :]
    in_flight = np.cumsum(np.bincount(starts, minlength=len(moments)) - np.bincount(ends, minlength=len(moments)))
    gaps_s = np.diff(moments, append=moments[-1])
    batch: Any = np.maximum(in_flight, 1)
    # A mixture's steps slow down a great deal as the batch grows, so its requests' lives are counted in steps.
    experts = profile.time if profile.time and profile.time.expert_step else None
    steps = gaps_s / experts.step_at(batch) if experts else gaps_s

    def lifelong(each_gap: Floats) -> Floats:
        sums = np.concatenate([[0], np.cumsum(each_gap)])
        return np.asarray(sums[ends] - sums[starts])

    life, own = lifelong(steps), lifelong(steps / batch)
    concurrency = tidy_load(np.divide(life, own, out=in_flight[starts] + 1.0, where=own > 0))
    served = Served(concurrency, start_s, end_s, float(gaps_s[in_flight > 0].sum()))
    if experts and life.all():
        reads = log.output_tokens * lifelong(steps * experts.experts_read(batch) / batch) / life
        served = served._replace(expert_reads=float(reads.sum()))
    extra_s = 0.0 if profile.time is None else served.in_flight_s - float(shares(profile.time, log, served).sum())
    rest_s = max(0.0, extra_s) if paced else 0.0
    return served._replace(rest_s=rest_s, stalled_s=extra_s - rest_s)


def _steady_times(log: RequestLog, profile: Profile, loads: Floats, pace_ms: float) -> dict[str, float | None]:
    """The latencies among that many other requests of the log's mean kind. The first token's is unknown."""
    outputs = log.output_tokens.sum()
    if profile.time is None or not outputs:
        return percentiles(first_token=None, token=None, latency=None)
    each_s = profile.time.request(log.input_tokens, log.output_tokens, loads, log.cached_tokens)  # type: ignore[arg-type]
    token_s = max(float(np.sum(each_s * loads) / outputs), pace_ms / 1000)
    return percentiles(first_token=None, token=np.array([token_s]), latency=log.output_tokens * token_s)
