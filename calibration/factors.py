"""Fitting the derivation's factors to measured runs, and testing them on a model that was left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np

from sweetspot.fitting.environment import Environment
from sweetspot.fitting.regression import COVERAGE, solve_relative
from sweetspot.fitting.runs import Run
from sweetspot.hardware.derivation import Calibration, GpuEfficiency, derive, features
from sweetspot.hardware.layout import Layout
from sweetspot.hardware.work import Bound, OperatingPoint, count_work, link_seconds
from sweetspot.tables.values import Floats

_ROUNDS = 8
_HUBER = 0.05  # beyond this relative error, a run's pull on the factors stops growing
_LIKENESS = 0.3  # the weight, in runs, of the belief that a GPU is like the others
_CROWD, _CROWD_WEIGHT = 128, 0.6  # beyond this many requests, a run says as much about its host as about its GPU


class Ratios(NamedTuple):
    """For each run, the derived figure over the measured one, and the derived profile's relative error."""

    joules: Floats
    seconds: Floats
    relative_error: Floats


@dataclass(frozen=True)
class Measured:
    """The runs of one model on one kind and number of GPUs. Every run has a duration."""

    name: str
    layout: Layout
    runs: Sequence[Run]
    environment: Environment

    @property
    def model(self) -> str:
        """The model's name, which its FP8 checkpoint shares, so that the two are left out together."""
        return self.name.partition("@")[0].removesuffix("-fp8")

    @cached_property
    def ideal_s(self) -> Floats:
        """[runs, kinds]: the GPU-seconds that each kind of work would take at the GPU's ceiling."""
        rows = []
        for run in self.runs:
            kinds = count_work(self.layout, OperatingPoint(*run.cell[:2]))
            rows.append([cost.request(*run.cell) * unit_s * run.requests for _, cost, unit_s in kinds.values()])
        return np.array(rows)

    @cached_property
    def totals(self) -> Floats:
        """[4, runs]: GPU-seconds in all, GPU-seconds on the links, joules over the power limit, and the load."""
        gpus, link = self.layout.gpus, link_seconds(self.layout)
        rows = [(r.duration_s, link.request(*r.cell) * r.requests, r.energy_joules, r.cell[2]) for r in self.runs]
        return np.asarray(np.array(rows) * [gpus, gpus, 1 / self.layout.gpu.power_watts, 1]).T

    def derived_ratios(self, calibration: Calibration) -> Ratios:
        """Compare each run with the profile that `calibration` derives for it."""
        rows = []
        for run in self.runs:
            profile = derive(self.layout, OperatingPoint(*run.cell[:2]), calibration)
            assert profile.time and run.duration_s
            joules, seconds = (cost.request(*run.cell) * run.requests for cost in (profile.energy, profile.time))
            rows.append([joules / run.energy_joules, seconds / run.duration_s, profile.relative_error])
        return Ratios(*np.array(rows).T)


def calibrate(measured: Sequence[Measured]) -> Calibration:
    """Fit the factors to all the runs, and size the range to hold 90% of a left-out model's with trained weights."""
    left_out = left_out_ratios(measured)
    trained = [left_out[each.name] for each in measured if not each.environment.random_weights]
    misses = np.concatenate([np.maximum(each.joules, 1 / each.joules) - 1 - each.relative_error for each in trained])
    return replace(_fit(measured), relative_error=float(np.quantile(misses, COVERAGE)))


def left_out_ratios(measured: Sequence[Measured]) -> dict[str, Ratios]:
    """By name, the ratios from a calibration that never saw that model, on any GPU or in any data type.

    Their `relative_error` is only what the rules of thumb add for features that the other models lack.
    """
    without = {m: _fit([each for each in measured if each.model != m]) for m in {each.model for each in measured}}
    return {each.name: each.derived_ratios(without[each.model]) for each in measured}


def _fit(measured: Sequence[Measured]) -> Calibration:
    """Fit the seconds first, then the work that the base power for those seconds leaves of the joules."""
    sheets = {
        str(each.layout.gpu.key): each.layout.gpu
        for each in sorted(measured, key=lambda each: str(each.layout.gpu.key))
    }
    idle, low_idle = (
        {key: _mean([getattr(m.environment, name) for m in measured if m.layout.gpu.key == key]) for key in sheets}
        for name in ("idle_watts", "low_idle_watts")
    )
    shares = {key: watts / sheets[key].power_watts for key, watts in idle.items() if watts}
    base_share = float(np.mean(list(shares.values())))

    kinds = count_work(measured[0].layout, OperatingPoint())
    bounds = np.array([[bound == each for each in get_args(Bound)] for bound, _, _ in kinds.values()], dtype=float)
    keys = [str(each.layout.gpu.key) for each in measured for _ in each.runs]
    ideal_s = np.vstack([each.ideal_s for each in measured])
    taken_s, link_s, at_limit_s, loads = np.hstack([each.totals for each in measured])
    weights = np.where(loads > _CROWD, _CROWD_WEIGHT, 1)

    time = _solve(ideal_s / taken_s[:, None], 1 - link_s / taken_s, weights, keys, bounds)
    derived_s = link_s + (ideal_s * [time[key] for key in keys]).sum(axis=1)
    base_s = derived_s * [shares.get(key, base_share) for key in keys]
    work = _solve(ideal_s / at_limit_s[:, None], 1 - base_s / at_limit_s, weights, keys, bounds)

    def by_kind(factors: Floats) -> dict[str, float]:
        return dict(zip(kinds, factors.tolist(), strict=True))

    sizes = [round(each.layout.shape.active_parameters) for each in measured]
    return Calibration(
        base_share=base_share,
        relative_error=0.0,
        active_parameters=[min(sizes), max(sizes)],
        features=sorted({name for each in measured for name in features(each.layout)}),
        gpus={key: GpuEfficiency(by_kind(work[key]), by_kind(time[key]), idle[key], low_idle[key]) for key in sheets},
    )


def _solve(relative: Floats, wanted: Floats, weights: Floats, keys: list[str], bounds: Floats) -> dict[str, Floats]:
    """For each GPU, the factors that bring its rows of `relative @ factors` nearest to `wanted`.

    All GPUs share one factor for each kind of work, and each GPU rescales the kinds that have the same bound together.
    The two are fitted in turn.
    """
    scales, trust, likeness = {key: np.ones(len(bounds)) for key in keys}, weights, np.full(bounds.shape[1], _LIKENESS)
    for _ in range(_ROUNDS):
        shared = solve_relative(relative * [scales[key] for key in keys] * trust[:, None], wanted * trust)
        by_bound = (relative * shared * trust[:, None]) @ bounds
        for key in scales:
            own = np.array(keys) == key
            rows = np.vstack([by_bound[own], np.diag(likeness)])
            scales[key] = bounds @ solve_relative(rows, np.concatenate([(wanted * trust)[own], likeness]))
        errors = np.abs(relative * [scales[key] for key in keys] @ shared - wanted)
        trust = weights / np.sqrt(np.maximum(errors / _HUBER, 1))
    return {key: shared * scale for key, scale in scales.items()}


def _mean(watts: Sequence[float | None]) -> float | None:
    known = [each for each in watts if each is not None]
    return round(float(np.mean(known)), 1) if known else None
