"""The settings that would have saved more on the same traffic."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from serving.savings.replays import Scene
from serving.savings.traffic import BLOCK, Sample
from serving.simulation.replay import Policy, replay
from sweetspot.tables.values import Floats

_SEARCHED_REQUESTS = 10_000
_PACES_MS, _DEADLINES_S, _TARGETS_MS = (50, 35, 25, 15), (20, 10, 5, 2), (50, 25, 15)
_LEAST_LIMIT = 4096
_WORTH_SAYING = 0.02  # of the energy
_OVERLOADED_S = 1.0  # added to the first token by anything but holding


class Traffic(NamedTuple):
    """A scene, and how many of the real joules each of its own stands for."""

    scene: Scene
    weight: float


class Change(NamedTuple):
    """`scenes` are the traffic with the setting changed."""

    setting: str
    how: str
    scenes: list[Scene]
    holds: bool = False


@dataclass(frozen=True, slots=True)
class Suggestion:
    """Each is against the present settings, so two of them together save less than their sum."""

    model: str
    setting: str
    how: str
    saved_joules: float
    saved_share: float
    added_first_token_p95_s: float
    added_latency_p50_s: float
    added_latency_p95_s: float


class _Outcome(NamedTuple):
    joules: float
    first_token_s: Floats
    latency_s: Floats


class Search:
    """One model's. Each family of changes is tried from its boldest, until one is within the bound on waiting."""

    def __init__(self, model: str, traffic: Sequence[Traffic], max_added_s: float) -> None:
        self.found: list[Suggestion] = []
        self._model, self._max_added_s = model, max_added_s
        stride = math.ceil(sum(len(each.scene.sample) for each in traffic) / _SEARCHED_REQUESTS)
        self._scenes, self._weights = zip(*(_thinned(each, stride) for each in traffic), strict=True)

    def steps(self) -> Iterator[None]:
        """Yields after each replay. Every family gets its first try before any gets a second."""
        now = self._run(self._scenes)
        families = [each(self._scenes) for each in (_paces, _low_idle, _limits, _replicas, _deadlines, _targets)]
        while families:
            family = families.pop(0)
            if change := next(family, None):
                yield
                if not self._try(change, now):
                    families.append(family)

    def _try(self, change: Change, now: _Outcome) -> bool:
        """Whether its family is done."""
        then = self._run(change.scenes)
        first_s = _added(now.first_token_s, then.first_token_s, 95)
        median_s, tail_s = (_added(now.latency_s, then.latency_s, percent) for percent in (50, 95))
        if tail_s > self._max_added_s or (first_s > _OVERLOADED_S and not change.holds):
            return False
        if (saved := now.joules - then.joules) > _WORTH_SAYING * now.joules > 0:
            costs = first_s, median_s, tail_s
            self.found.append(Suggestion(self._model, change.setting, change.how, saved, saved / now.joules, *costs))
        return True

    def _run(self, scenes: Sequence[Scene]) -> _Outcome:
        """Through the gateway's own dispatcher, since a change of settings also changes what it decides."""
        joules, runs = 0.0, []
        for scene, weight in zip(scenes, self._weights, strict=True):
            deadline_s = scene.sample["deadline_s"]
            direct = scene.replicas == 1 and not deadline_s.any()
            policy = Policy("tried", scene.settings, deadline_s, direct, scene.sample["pace_ms"])
            runs.append(run := replay(scene.log(), scene.profile, scene.replicas, policy))
            joules += weight * scene.total(run)
        return _Outcome(joules, *np.concatenate([(run.first_token_s, run.latency_s) for run in runs], axis=1))


def suggest(searches: Sequence[Search], budget_s: float) -> tuple[list[Suggestion], bool]:
    """The best first, and whether the time was enough to try everything."""
    until_s, steps = time.monotonic() + budget_s, [search.steps() for search in searches]
    while steps and time.monotonic() < until_s:
        steps = [each for each in steps if time.monotonic() >= until_s or next(each, False) is None]
    found = [each for search in searches for each in search.found]
    return sorted(found, key=lambda each: -each.saved_joules), not steps


def _added(before_s: Floats, after_s: Floats, percent: float) -> float:
    return float(np.percentile(after_s, percent) - np.percentile(before_s, percent))


def _thinned(traffic: Traffic, stride: int) -> Traffic:
    scene = traffic.scene
    sample = scene.sample[np.arange(len(scene.sample)) // BLOCK % stride == 0]
    share = len(sample) / len(scene.sample)
    return Traffic(replace(scene, sample=sample, span_s=scene.span_s * share), traffic.weight / share)


def _with(scene: Scene, **columns: Floats) -> Scene:
    sample: Sample = scene.sample.copy()
    for name, values in columns.items():
        sample[name] = values
    return replace(scene, sample=sample)


def _paces(scenes: Sequence[Scene]) -> Iterator[Change]:
    for pace_ms in _PACES_MS:
        slower = [_paced(scene, pace_ms) for scene in scenes]
        how = "Set it on the model. The engine needs the pacing scheduler, which `serve --launch vllm` starts."
        yield Change(f"pace_ms: {pace_ms}", f"{how} A key's or a header's own pace would override it.", slower)


def _paced(scene: Scene, pace_ms: float) -> Scene:
    sample = scene.sample
    follows = (sample["pace_ms"] == scene.pace_ms) & (sample["output_tokens"] > 0)
    return _with(scene, pace_ms=np.where(follows, max(pace_ms, scene.pace_ms), sample["pace_ms"]))


def _deadlines(scenes: Sequence[Scene]) -> Iterator[Change]:
    for deadline_s in _DEADLINES_S:
        # An embedding is never held.
        held = [
            _with(s, deadline_s=np.maximum(s.sample["deadline_s"], deadline_s * (s.sample["output_tokens"] > 0)))
            for s in scenes
        ]
        how = "Give it to `keys update` for every key whose callers can wait. The figure is for all of them."
        yield Change(f"--deadline-s {deadline_s}", how, held, holds=True)


def _low_idle(scenes: Sequence[Scene]) -> Iterator[Change]:
    if any(scene.profile.low_idle_watts and not scene.profile.low_idle for scene in scenes):
        how = "Set it in the engine's environment, as `serve --launch vllm` does. The engine must have its GPUs alone."
        lowered = [replace(scene, profile=replace(scene.profile, low_idle=True)) for scene in scenes]
        yield Change("CUDA_DISABLE_PERF_BOOST=1", how, lowered)


def _limits(scenes: Sequence[Scene]) -> Iterator[Change]:
    """One limit: about half the length of the prompt that the median input token belongs to."""
    lengths = np.sort(np.concatenate([scene.sample["input_tokens"] for scene in scenes]))
    typical = lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)]
    if typical >= 2 * _LEAST_LIMIT:
        limit = 2 ** int(math.log2(typical / 2))
        how = (
            f"Set it under the model's `truncation`, first with `shadow: true`. It cuts {np.mean(lengths > limit):.0%}"
        )
        yield Change(f"max_input_tokens: {limit}", f"{how} of the prompts.", [_cut(scene, limit) for scene in scenes])


def _cut(scene: Scene, limit: int) -> Scene:
    """A cut chat grows from half the limit to the whole, and is then read again: so each new token is read twice."""
    inputs, cached = scene.sample["input_tokens"], scene.sample["cached_tokens"]
    over, size = inputs > limit, 0.75 * limit
    hits = np.maximum(0, size - 2 * (inputs - cached))
    return _with(scene, input_tokens=np.where(over, size, inputs), cached_tokens=np.where(over, hits, cached))


def _replicas(scenes: Sequence[Scene]) -> Iterator[Change]:
    if len(scenes) == 1 and (count := scenes[0].replicas) > 1:
        for fewer in sorted({max(1, count // 4), count // 2, 3 * count // 4, count - 1}):
            how = f"Leave {fewer} of the {count} in `upstreams`, and switch the others' GPUs off."
            yield Change(f"replicas: {fewer}", how, [replace(scenes[0], replicas=fewer)])


def _targets(scenes: Sequence[Scene]) -> Iterator[Change]:
    for target_ms in _TARGETS_MS if any(scene.replicas > 1 for scene in scenes) else ():
        packed = [replace(s, settings=s.settings.model_copy(update={"target_token_ms": target_ms})) for s in scenes]
        yield Change(f"target_token_ms: {target_ms}", "Set it under the model's `scheduling`.", packed)
