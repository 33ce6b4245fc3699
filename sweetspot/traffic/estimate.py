"""The energy of a request log on one GPU."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sweetspot.errors import InputError
from sweetspot.prediction import predict
from sweetspot.profile import Profile, Source
from sweetspot.tables.values import Floats
from sweetspot.traffic.batching import DEFAULT_MAX_BATCH, SimulatedEngine, Timeline
from sweetspot.traffic.log import RequestLog
from sweetspot.traffic.pricing import Served, idle_joules, price

_LONG_WAIT_S = 60
# A rule of thumb: a log that would keep the profile's GPU busy this many times as long is of several, or a faster one.
_TOO_BUSY = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """`energy_joules` is the requests' own; `idle_joules` is for gaps and a pace's rests, or None if unknown."""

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


def estimate(
    log: RequestLog,
    profile: Profile,
    concurrency: float | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    pace_ms: float = 0,
) -> Estimate:
    """Price each request at the load that its times show or imply, unless `concurrency` sets one."""
    method: Literal["overlap", "simulated", "assumed"]
    served, overloaded = None, False
    if concurrency is not None or log.start_s is None:
        method = "assumed"
    elif log.end_s is not None:
        method, served = "overlap", from_overlap(log, profile, paced=pace_ms > 0)
        overloaded = served.in_flight_s - served.rest_s - served.stalled_s > _TOO_BUSY * _span_s(served) > 0
    else:
        method, (served, overloaded) = "simulated", _from_arrivals(log, log.start_s, profile, max_batch, pace_ms)
    loads = served.concurrency if served else np.full(len(log), concurrency or profile.full_load)
    each = predict(
        log.input_tokens, log.output_tokens, concurrency=loads, cached_tokens=log.cached_tokens, profile=profile
    )
    joules = predicted = float(each.energy_joules.sum())
    idle = span_s = None
    if served:
        priced, span_s = price(log, profile, served), _span_s(served)
        joules, idle = priced.energy_joules, idle_joules(profile, priced, span_s)
    flags = {
        "load_assumed": method == "assumed" and concurrency is None,
        "idle_unknown": idle is None,
        "idle_derived": idle is not None and "idle_derived" in profile.warnings,
        "overloaded": overloaded,
    }
    steps, scale = float((log.output_tokens / loads).sum()), joules / predicted if predicted else 1.0
    return Estimate(
        requests=len(log),
        energy_joules=joules,
        low_joules=float(each.low_joules.sum()) * scale,
        high_joules=float(each.high_joules.sum()) * scale,
        idle_joules=idle,
        total_joules=None if idle is None else joules + idle,
        span_s=span_s,
        input_tokens=int(log.input_tokens.sum()),
        output_tokens=int(log.output_tokens.sum()),
        mean_concurrency=float(log.output_tokens.sum() / steps if steps else loads.mean()),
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


def from_overlap(log: RequestLog, profile: Profile, paced: bool = False) -> Served:
    """Each request's concurrency is the harmonic mean, over its life, of the requests in flight."""
    start_s, end_s = log.start_s, log.end_s
    assert start_s is not None and end_s is not None
    moments, index = np.unique(np.concatenate([start_s, end_s]), return_inverse=True)
    starts, ends = index[: len(start_s)], index[len(start_s) :]
    in_flight = np.cumsum(np.bincount(starts, minlength=len(moments)) - np.bincount(ends, minlength=len(moments)))
    gaps_s = np.diff(moments, append=moments[-1])
    shared_s = np.concatenate([[0], np.cumsum(gaps_s / np.maximum(in_flight, 1))])
    own_s = shared_s[ends] - shared_s[starts]
    concurrency = _tidy(np.divide(end_s - start_s, own_s, out=in_flight[starts] + 1.0, where=own_s > 0))
    in_flight_s, extra_s = float(gaps_s[in_flight > 0].sum()), 0.0
    if profile.time is not None:
        working_s = profile.time.request(log.input_tokens, log.output_tokens, concurrency, log.cached_tokens)  # type: ignore[arg-type]
        extra_s = in_flight_s - float(np.sum(working_s))
    rest_s = max(0.0, extra_s) if paced else 0.0
    return Served(concurrency, start_s, end_s, in_flight_s, rest_s, extra_s - rest_s)


def _from_arrivals(
    log: RequestLog, start_s: Floats, profile: Profile, max_batch: int, pace_ms: float
) -> tuple[Served, bool]:
    """Also says whether the engine was overloaded."""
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
        engine.add(now_s, number, inputs, outputs, cached, pace_ms / 1000)
    engine.advance(math.inf)
    shares = np.array(timeline.step_share)
    concurrency = np.divide(log.output_tokens, shares, out=np.ones(len(log)), where=shares > 0)
    served = Served(_tidy(concurrency), start_s, np.array(timeline.end_s), engine.busy_s + engine.rest_s, engine.rest_s)
    return served, float((np.array(timeline.first_token_s) - start_s).max()) > _LONG_WAIT_S


def _span_s(served: Served) -> float:
    return float(served.end_s.max() - served.start_s.min())


def _tidy(concurrency: Floats) -> Floats:
    """Without the rounding error of long sums, which would put 1 just below 1."""
    return np.maximum(1.0, np.round(concurrency, 6))
