"""Fitting the derivation's factors to measured runs, and testing them on a model that was left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sweetspot.fitting.environment import Environment
from sweetspot.fitting.regression import Floats, relative_error, solve_relative
from sweetspot.fitting.runs import Run
from sweetspot.hardware.derivation import Calibration, Factors, derive
from sweetspot.hardware.gpu import Gpu
from sweetspot.hardware.shape import ModelShape
from sweetspot.hardware.work import OperatingPoint, ideal_seconds


@dataclass(frozen=True)
class Measured:
    """The runs of one model on one GPU. All have durations."""

    name: str
    shape: ModelShape
    gpu: Gpu
    runs: Sequence[Run]
    environment: Environment

    @cached_property
    def ideal_s(self) -> Floats:
        """[runs, kinds]: the seconds that each kind of work would take at the GPU's ceiling."""
        rows = []
        for run in self.runs:
            kinds = ideal_seconds(self.shape, self.gpu, OperatingPoint(*run.cell[:2]))
            rows.append([cost.request(*run.cell) * unit_s * run.requests for _, cost, unit_s in kinds.values()])
        return np.array(rows)

    def derived_ratios(self, calibration: Calibration) -> Floats:
        """[2, runs]: derived over measured, for the joules and for the seconds."""
        rows = []
        for run in self.runs:
            profile = derive(self.shape, self.gpu, calibration, at=OperatingPoint(*run.cell[:2]))
            assert profile.time and run.duration_s
            joules, seconds = (cost.request(*run.cell) * run.requests for cost in (profile.energy, profile.time))
            rows.append([joules / run.energy_joules, seconds / run.duration_s])
        return np.array(rows).T


def calibrate(measured: Sequence[Measured]) -> Calibration:
    """The range comes from leaving each model out in turn."""
    ratios = np.concatenate([of_joules for of_joules, _ in left_out_ratios(measured).values()])
    return replace(_fit(measured), relative_error=relative_error(ratios))


def left_out_ratios(measured: Sequence[Measured]) -> dict[str, Floats]:
    """By name: `derived_ratios` from a calibration that never saw that model."""
    return {
        held.name: held.derived_ratios(_fit([each for each in measured if each.shape.name != held.shape.name]))
        for held in measured
    }


def _fit(measured: Sequence[Measured]) -> Calibration:
    """The GPU with the most runs sets every factor. Another GPU only rescales them, by what bounds the work."""
    reference = Counter(str(each.gpu.key) for each in measured for _ in each.runs).most_common(1)[0][0]
    by_gpu = {key: [each for each in measured if each.gpu.key == key] for key in {str(m.gpu.key) for m in measured}}
    kinds = ideal_seconds(measured[0].shape, measured[0].gpu, OperatingPoint())
    base_watts = _mean([each.environment.idle_watts for each in by_gpu[reference]])
    assert base_watts is not None
    base_share = base_watts / by_gpu[reference][0].gpu.power_watts
    general = [solve_relative(*problem) for problem in _problems(by_gpu[reference], base_share)]
    # Two groups are all that one model can tell apart; latency goes with the memory-bound steps.
    computes = np.array([bound == "compute" for bound, _, _ in kinds.values()])

    def factors(key: str) -> Factors:
        tables = []
        for own, (relative, wanted) in zip(general, _problems(by_gpu[key], base_share), strict=True):
            if key != reference:
                groups = np.column_stack([own * computes, own * ~computes])
                own = groups @ solve_relative(relative @ groups, wanted)
            tables.append(dict(zip(kinds, own.tolist(), strict=True)))
        return Factors(
            work=tables[0],
            time=tables[1],
            idle_watts=_mean([each.environment.idle_watts for each in by_gpu[key]]),
            low_idle_watts=_mean([each.environment.low_idle_watts for each in by_gpu[key]]),
            traits=sorted({trait for each in by_gpu[key] for trait in each.shape.traits}),
        )

    sizes = [round(each.shape.active_parameters) for each in measured]
    return Calibration(
        base_share=base_share,
        relative_error=0.0,
        active_parameters=[min(sizes), max(sizes)],
        gpus={key: factors(key) for key in sorted(by_gpu)},
    )


def _mean(watts: Sequence[float | None]) -> float | None:
    known = [each for each in watts if each is not None]
    return round(float(np.mean(known)), 1) if known else None


def _problems(measured: Sequence[Measured], base_share: float) -> list[tuple[Floats, Floats]]:
    """The arguments of `solve_relative`, for the work and for the time."""
    ideal_s = np.vstack([each.ideal_s for each in measured])
    at_limit_s = np.array([run.energy_joules / each.gpu.power_watts for each in measured for run in each.runs])
    taken_s = np.array([run.duration_s for each in measured for run in each.runs])
    return [
        (ideal_s / at_limit_s[:, None], 1 - base_share * taken_s / at_limit_s),
        (ideal_s / taken_s[:, None], np.ones(len(taken_s))),
    ]
