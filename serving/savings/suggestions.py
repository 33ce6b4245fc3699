"""The settings that would have saved more on the same traffic."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from serving.savings.scenario import Scenario
from serving.savings.traffic import BLOCK, Sample
from sweetspot.replay.run import replay
from sweetspot.replay.truncation import with_input_limit
from sweetspot.tables.values import Floats

_SEARCHED_REQUESTS = 10_000
_PACES_MS, _DEADLINES_S, _TARGETS_MS = (50, 35, 25, 15), (20, 10, 5, 2), (50, 25, 15)
_UNREAD_PACES_MS = (25, 15, 10)
_LEAST_LIMIT = 4096
_HOW_TO_PACE = (
    "Set it on the model. The engine needs the pacing plugin, which `sweetspot serve -- vllm serve` loads. "
    "A key's or a header's own pace would override it."
)
_WORTH_SAYING = 0.02  # of the energy
_OVERLOADED_S = 1.0  # added to the first token by anything but holding


class Change(NamedTuple):
    """A setting to try, and the traffic with that setting changed."""

    setting: str
    how: str
    scenarios: list[Scenario]
    holds: bool = False


@dataclass(frozen=True, slots=True)
class Suggestion:
    """A change and what it saves against the present settings. Two of them together save less than their sum."""

    model: str
    setting: str
    how: str
    saved_joules: float
    saved_share: float
    added_first_token_p95_s: float
    added_first_word_p95_s: float
    added_latency_p50_s: float
    added_latency_p95_s: float


class _Totals(NamedTuple):
    joules: float
    first_token_s: Floats
    first_word_s: Floats
    latency_s: Floats


def suggest(
    traffic: Mapping[str, Sequence[Scenario]], max_added_s: float, budget_s: float
) -> tuple[list[Suggestion], bool]:
    """The suggestions for each model's traffic, best first, and whether the time was enough to try everything.

    Each family of changes is tried boldest first, until one is within the bound on waiting. The families take turns.
    """
    until_s, found, present = time.monotonic() + budget_s, list[Suggestion](), dict[str, _Totals]()
    thinned = {model: _thinned(scenarios) for model, scenarios in traffic.items()}
    kinds = _paces, _unread_paces, _low_idle, _limits, _replicas, _deadlines, _targets
    families = deque((model, kind(scenarios)) for kind in kinds for model, scenarios in thinned.items())
    while families and time.monotonic() < until_s:
        model, family = families.popleft()
        if (change := next(family, None)) is None:
            continue
        now = present[model] = present.get(model) or _replayed(thinned[model])
        then = _replayed(change.scenarios)
        first_s, saved = _added(now.first_token_s, then.first_token_s, 95), now.joules - then.joules
        median_s, tail_s = (_added(now.latency_s, then.latency_s, percent) for percent in (50, 95))
        if tail_s > max_added_s or (first_s > _OVERLOADED_S and not change.holds):
            families.append((model, family))
        elif saved > _WORTH_SAYING * now.joules > 0:
            added_s = first_s, _added(now.first_word_s, then.first_word_s, 95), median_s, tail_s
            found.append(Suggestion(model, change.setting, change.how, saved, saved / now.joules, *added_s))
    return sorted(found, key=lambda each: -each.saved_joules), not families


def _replayed(scenarios: Sequence[Scenario]) -> _Totals:
    """Replay traffic through the gateway's own dispatcher, since a change of settings changes what it decides."""
    joules, times = 0.0, []
    for scenario in scenarios:
        decides = scenario.deployment.replicas > 1 or bool(scenario.sample["deadline_s"].any())
        result = replay(replace(scenario.log(), held_s=None), replace(scenario.deployment, gateway=decides))
        joules += scenario.weight * scenario.total_joules(result)
        assert result.first_token_s is not None
        times.append((result.first_token_s, result.first_word_s, result.latency_s))
    return _Totals(joules, *np.concatenate(times, axis=1))


def _added(before_s: Floats, after_s: Floats, percent: float) -> float:
    return float(np.percentile(after_s, percent) - np.percentile(before_s, percent))


def _thinned(scenarios: Sequence[Scenario]) -> list[Scenario]:
    """A model's traffic with few enough requests to be replayed many times."""
    stride, thinned = math.ceil(sum(len(each.sample) for each in scenarios) / _SEARCHED_REQUESTS), []
    for each in scenarios:
        sample = each.sample[np.arange(len(each.sample)) // BLOCK % stride == 0]
        share = len(sample) / len(each.sample)
        thinned.append(replace(each, sample=sample, span_s=each.span_s * share, weight=each.weight / share))
    return thinned


def _with(scenario: Scenario, **columns: Floats) -> Scenario:
    sample: Sample = scenario.sample.copy()
    for name, values in columns.items():
        sample[name] = values
    return replace(scenario, sample=sample)


def _paces(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    for pace_ms in _PACES_MS:
        slower = [_paced(each, "pace_ms", each.paces.read_ms, pace_ms) for each in scenarios]
        yield Change(f"pace_ms: {pace_ms}", _HOW_TO_PACE, slower)


def _unread_paces(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    for pace_ms in _UNREAD_PACES_MS if any(each.sample["unread_tokens"].any() for each in scenarios) else ():
        slower = [_paced(each, "unread_pace_ms", each.paces.unread_ms, pace_ms) for each in scenarios]
        how = "Thinking, tool calls and answers that are not streamed then take longer."
        yield Change(f"unread_pace_ms: {pace_ms}", f"{how} {_HOW_TO_PACE}", slower)


def _paced(scenario: Scenario, column: str, models_ms: float, pace_ms: float) -> Scenario:
    """The scenario in which the requests that had the model's pace have another, if that is slower."""
    recorded_ms = scenario.sample[column]
    follows = (recorded_ms == models_ms) & (scenario.sample["output_tokens"] > 0)
    return _with(scenario, **{column: np.where(follows, max(pace_ms, models_ms), recorded_ms)})


def _deadlines(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    for deadline_s in _DEADLINES_S:
        # An embedding is never held.
        held = [
            _with(s, deadline_s=np.maximum(s.sample["deadline_s"], deadline_s * (s.sample["output_tokens"] > 0)))
            for s in scenarios
        ]
        how = "Give it to `keys update` for every key whose callers can wait. The figure is for all of them."
        yield Change(f"--deadline-s {deadline_s}", how, held, holds=True)


def _low_idle(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    if any(scenario.profile.low_idle_watts and not scenario.profile.low_idle for scenario in scenarios):
        how = "Set it in the engine's environment, as a wrapped command does. The engine must have its GPUs alone."
        lowered = [scenario.on(profile=replace(scenario.profile, low_idle=True)) for scenario in scenarios]
        yield Change("CUDA_DISABLE_PERF_BOOST=1", how, lowered)


def _limits(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    """One limit on prompts, at about half the length of the prompt that the median input token belongs to."""
    lengths = np.sort(np.concatenate([scenario.sample["input_tokens"] for scenario in scenarios]))
    typical = lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)]
    if typical >= 2 * _LEAST_LIMIT:
        limit = 2 ** int(math.log2(typical / 2))
        share = np.mean(lengths > limit)
        how = f"Set it under the model's `truncation`, first with `shadow: true`. It cuts {share:.0%} of the prompts."
        yield Change(f"max_input_tokens: {limit}", how, [_cut(scenario, limit) for scenario in scenarios])


def _cut(scenario: Scenario, limit: int) -> Scenario:
    log = with_input_limit(scenario.log(), limit)
    return _with(scenario, input_tokens=log.input_tokens, cached_tokens=log.cached_tokens)


def _replicas(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    count = sum(each.deployment.replicas for each in scenarios)
    for fewer in sorted({count // 4, count // 2, 3 * count // 4, count - 1, 1} - {0, count}):
        how = f"Keep {fewer} of the {count} replicas, and switch the others' GPUs off."
        smaller = [_busier(each, count / fewer) for each in scenarios]
        yield Change(f"replicas: {fewer}", how, smaller if len(scenarios) > 1 else [scenarios[0].on(replicas=fewer)])


def _busier(scenario: Scenario, times: float) -> Scenario:
    """A sidecar's part of a smaller fleet: its requests come so many times as often, for that much less time."""
    return replace(_with(scenario, gap_s=scenario.sample["gap_s"] / times), span_s=scenario.span_s / times)


def _targets(scenarios: Sequence[Scenario]) -> Iterator[Change]:
    for target_ms in _TARGETS_MS if any(scenario.deployment.replicas > 1 for scenario in scenarios) else ():
        packed = [replace(each, deployment=each.deployment.with_target(target_ms)) for each in scenarios]
        yield Change(f"target_token_ms: {target_ms}", "Set it under the model's `scheduling`.", packed)
