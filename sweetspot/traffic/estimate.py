"""The energy of a request log on one GPU."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from sweetspot.errors import InputError
from sweetspot.prediction import predict
from sweetspot.profile import Profile, Source
from sweetspot.tables.values import Floats
from sweetspot.traffic.batching import DEFAULT_MAX_BATCH, SimulatedEngine, Timeline
from sweetspot.traffic.log import RequestLog

_LONG_WAIT_S = 60
# A rule of thumb: a log that would keep the profile's GPU busy this many times as long is of several, or a faster one.
_TOO_BUSY = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """`energy_joules` is the requests' own; `idle_joules` is for the gaps between them, or None if unknown."""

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
    load: Literal["overlap", "simulated", "assumed"]
    profile: str
    source: Source
    warnings: list[str]


class _Load(NamedTuple):
    concurrency: Floats
    span_s: float | None = None
    idle_s: float | None = None
    overloaded: bool = False


def estimate(
    log: RequestLog, profile: Profile, concurrency: float | None = None, max_batch: int = DEFAULT_MAX_BATCH
) -> Estimate:
    """Price each request at the load that its times show or imply, unless `concurrency` sets one."""
    method: Literal["overlap", "simulated", "assumed"]
    if concurrency is not None or log.start_s is None:
        method, load = "assumed", _Load(np.full(len(log), profile.full_load if concurrency is None else concurrency))
    elif log.end_s is not None:
        method, load = "overlap", _from_overlap(log.start_s, log.end_s)
    else:
        method, load = "simulated", _from_arrivals(log, log.start_s, profile, max_batch)
    each = predict(
        log.input_tokens,
        log.output_tokens,
        concurrency=load.concurrency,
        cached_tokens=log.cached_tokens,
        profile=profile,
    )
    joules = float(each.energy_joules.sum())
    idle = None if load.idle_s is None or profile.idle_watts is None else load.idle_s * profile.idle_watts
    too_busy = False
    if method == "overlap" and each.latency_s is not None and load.span_s:
        too_busy = float((each.latency_s / load.concurrency).sum()) > _TOO_BUSY * load.span_s
    flags = {
        "load_assumed": method == "assumed" and concurrency is None,
        "idle_unknown": idle is None,
        "idle_derived": idle is not None and "idle_derived" in profile.warnings,
        "overloaded": load.overloaded or too_busy,
    }
    steps = float((log.output_tokens / load.concurrency).sum())
    return Estimate(
        requests=len(log),
        energy_joules=joules,
        low_joules=float(each.low_joules.sum()),
        high_joules=float(each.high_joules.sum()),
        idle_joules=idle,
        total_joules=None if idle is None else joules + idle,
        span_s=load.span_s,
        input_tokens=int(log.input_tokens.sum()),
        output_tokens=int(log.output_tokens.sum()),
        mean_concurrency=float(log.output_tokens.sum() / steps if steps else load.concurrency.mean()),
        load=method,
        profile=profile.name,
        source=profile.source,
        warnings=each.warnings + log.warnings() + [code for code, raised in flags.items() if raised],
    )


def with_input_limit(log: RequestLog, max_input_tokens: int) -> RequestLog:
    """The log with long prompts cut. A cut prompt starts differently, so it is taken to miss the prefix cache."""
    cut = log.input_tokens > max_input_tokens
    return replace(
        log,
        input_tokens=np.minimum(log.input_tokens, max_input_tokens),
        cached_tokens=np.where(cut, 0, log.cached_tokens),
    )


def _from_overlap(start_s: Floats, end_s: Floats) -> _Load:
    """Each request's concurrency is the harmonic mean, over its life, of the requests in flight."""
    moments, index = np.unique(np.concatenate([start_s, end_s]), return_inverse=True)
    starts, ends = index[: len(start_s)], index[len(start_s) :]
    in_flight = np.cumsum(np.bincount(starts, minlength=len(moments)) - np.bincount(ends, minlength=len(moments)))
    gaps_s = np.diff(moments, append=moments[-1])
    shared_s = np.concatenate([[0], np.cumsum(gaps_s / np.maximum(in_flight, 1))])
    own_s = shared_s[ends] - shared_s[starts]
    concurrency = np.divide(end_s - start_s, own_s, out=in_flight[starts] + 1.0, where=own_s > 0)
    return _Load(_tidy(concurrency), float(moments[-1] - moments[0]), float(gaps_s[in_flight == 0].sum()))


def _from_arrivals(log: RequestLog, start_s: Floats, profile: Profile, max_batch: int) -> _Load:
    if profile.time is None:
        raise InputError(
            f"The profile {profile.name} has no times, so it cannot simulate the load from arrivals. "
            "Add end times to the log, give --concurrency, or fit the profile to runs with duration_s."
        )
    timeline = Timeline(len(log))
    engine = SimulatedEngine(profile.time, timeline, max_batch, profile.kv_capacity_tokens)
    order = np.argsort(start_s, kind="stable")
    columns = (start_s[order], order, log.input_tokens[order], log.output_tokens[order], log.cached_tokens[order])
    for now_s, number, inputs, outputs, cached in zip(*(column.tolist() for column in columns), strict=True):
        engine.advance(now_s)
        engine.add(now_s, number, inputs, outputs, cached)
    engine.advance(math.inf)
    shares = np.array(timeline.step_share)
    concurrency = np.divide(log.output_tokens, shares, out=np.ones(len(log)), where=shares > 0)
    span_s = max(timeline.end_s) - float(start_s.min())
    overloaded = float((np.array(timeline.first_token_s) - start_s).max()) > _LONG_WAIT_S
    return _Load(_tidy(concurrency), span_s, max(0.0, span_s - engine.busy_s), overloaded)


def _tidy(concurrency: Floats) -> Floats:
    """Without the rounding error of long sums, which would put 1 just below 1."""
    return np.maximum(1.0, np.round(concurrency, 6))
