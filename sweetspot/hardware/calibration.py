"""Fitting the derivation's factors to measured profiles, and testing them on a model that was left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sweetspot.cost import Cost
from sweetspot.fitting.regression import Floats, relative_error, solve_relative
from sweetspot.hardware.derivation import Calibration, derive
from sweetspot.hardware.gpu import Gpu
from sweetspot.hardware.shape import ModelShape
from sweetspot.hardware.work import OperatingPoint, ideal_seconds
from sweetspot.profile import Profile

_UNTESTED_ERROR = 0.5  # a rule of thumb, for when there is no second model to leave out


@dataclass(frozen=True, slots=True)
class Measured:
    shape: ModelShape
    gpu: Gpu
    profile: Profile


def calibrate(measured: Sequence[Measured]) -> Calibration:
    """The range comes from leaving each model out in turn."""
    if len({each.shape.name for each in measured}) == 1:
        return replace(_fit(measured), relative_error=_UNTESTED_ERROR)
    ratios = np.concatenate(list(left_out_ratios(measured).values()))
    return replace(_fit(measured), relative_error=relative_error(ratios))


def left_out_ratios(measured: Sequence[Measured]) -> dict[str, Floats]:
    """By profile: derived over measured joules for each cell, from a calibration that never saw that model."""
    ratios = {}
    for held in measured:
        calibration = _fit([each for each in measured if each.shape.name != held.shape.name])
        ratios[held.profile.name] = np.array(
            [
                derive(held.shape, held.gpu, calibration, at=OperatingPoint(*cell[:2])).energy.request(*cell) / joules
                for *cell, joules in held.profile.observations
            ]
        )
    return ratios


def _fit(measured: Sequence[Measured]) -> Calibration:
    """The GPU with the most cells sets every factor. Another GPU only rescales them, by what bounds the work."""
    reference = Counter(str(each.gpu.key) for each in measured for _ in each.profile.observations).most_common(1)[0][0]
    by_gpu = {key: [each for each in measured if each.gpu.key == key] for key in {str(m.gpu.key) for m in measured}}
    kinds = ideal_seconds(measured[0].shape, measured[0].gpu, OperatingPoint())
    factors: dict[str, dict[str, dict[str, float]]] = {"energy": {}, "time": {}}
    for resource, table in factors.items():
        base = solve_relative(_relative_work(by_gpu[reference], resource))
        # Two groups are all that one model can tell apart; latency goes with the memory-bound steps.
        computes = np.array([bound == "compute" for bound, _, _ in kinds.values()])
        groups = np.column_stack([base * computes, base * ~computes])
        for key in sorted(by_gpu):
            own = base if key == reference else groups @ solve_relative(_relative_work(by_gpu[key], resource) @ groups)
            table[key] = dict(zip(kinds, own.tolist(), strict=True))
    sizes = [each.shape.parameters for each in measured]
    return Calibration(
        reference=reference,
        energy=factors["energy"],
        time=factors["time"],
        idle_watts={key: _idle_watts([each.profile for each in by_gpu[key]]) for key in sorted(by_gpu)},
        relative_error=0.0,
        parameters=(min(sizes), max(sizes)),
    )


def _idle_watts(profiles: Sequence[Profile]) -> float | None:
    """The mean of those that were measured, not borrowed."""
    watts = [each.idle_watts for each in profiles if each.idle_watts and "idle_derived" not in each.warnings]
    return round(float(np.mean(watts)), 1) if watts else None


def _relative_work(measured: Sequence[Measured], resource: str) -> Floats:
    """[cells, kinds]: each kind's ideal joules or seconds, over what the cell really took."""
    rows = []
    for each in measured:
        for *cell, joules in each.profile.observations:
            time = each.profile.time or Cost()
            taken = joules / each.gpu.power_watts if resource == "energy" else time.request(*cell)
            kinds = ideal_seconds(each.shape, each.gpu, OperatingPoint(*cell[:2]))
            rows.append([cost.request(*cell) * unit_s / taken for _, cost, unit_s in kinds.values()])
    return np.array(rows)
