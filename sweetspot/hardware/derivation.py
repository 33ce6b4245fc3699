"""A profile from a model's config and a GPU's data sheet, with no measurement of its own.

Each kind of work takes a calibrated multiple of its time at the GPU's ceiling, and a calibrated multiple of the
energy that the GPU would draw in that time at its power limit. The base power for the whole time comes on top.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from sweetspot.hardware.gpu import Gpu, load_gpu
from sweetspot.hardware.layout import Layout, splits_that_fit
from sweetspot.hardware.shape import ModelShape
from sweetspot.hardware.work import USUAL_LENGTHS, OperatingPoint, count_work, link_seconds
from sweetspot.model.cost import Cost, weighted_sum
from sweetspot.model.profile import FittedRange, Profile

CALIBRATION_PATH = Path(__file__).with_name("calibration.json")

# Rules of thumb for what no measurement backs; they are added to the calibration's own held-out error.
_OTHER_GPU_ERROR, _OTHER_ARCHITECTURE_ERROR = 0.5, 0.3
_SLOWEST_NVLINK_GB_S = 600
_LENGTHS = FittedRange((64, 8192), (16, 10_000), (1, 256), (0, 4096))
_FULL_LOAD = 128


@dataclass(frozen=True, slots=True)
class GpuEfficiency:
    """One GPU's multiples of the ideal energy (`work`) and seconds (`time`), by kind of work, and its idle power."""

    work: dict[str, float]
    time: dict[str, float]
    idle_watts: float | None
    low_idle_watts: float | None


@dataclass(frozen=True, slots=True)
class Calibration:
    """The factors of each measured GPU, and what the runs behind them cover."""

    base_share: float
    """Idle power over the power limit, on average over the GPUs where it was measured."""
    relative_error: float
    active_parameters: list[int]
    """Those of the smallest and the largest model among the runs."""
    features: list[str]
    """The `features` of all the runs."""
    gpus: dict[str, GpuEfficiency]


def load_calibration() -> Calibration:
    """The shipped calibration, which `make profiles` writes."""
    fields = json.loads(CALIBRATION_PATH.read_bytes())
    return Calibration(gpus={key: GpuEfficiency(**each) for key, each in fields.pop("gpus").items()}, **fields)


def derive(layout: Layout, at: OperatingPoint = USUAL_LENGTHS, calibration: Calibration | None = None) -> Profile:
    """Derive a profile, by default with the shipped calibration. Its joules are those of all its GPUs."""
    shape, gpu, gpus, calibration = layout.shape, layout.gpu, layout.gpus, calibration or load_calibration()
    other_gpu = gpu.key not in calibration.gpus
    calibrated_on = _nearest_measured(calibration, gpu) if other_gpu else str(gpu.key)
    factors = calibration.gpus[calibrated_on]
    factors = _borrowed(factors, gpu, calibration.base_share) if other_gpu else factors
    kinds = count_work(layout, at)

    def total(factors: dict[str, float], scale: float) -> Cost:
        return weighted_sum((cost, scale * unit_s * factors[kind]) for kind, (_, cost, unit_s) in kinds.items())

    idle_watts = gpus * (factors.idle_watts or round(calibration.base_share * gpu.power_watts, 1))
    time = weighted_sum([(total(factors.time, 1 / gpus), 1), (link_seconds(layout), 1)])
    work = total(factors.work, gpu.power_watts)
    unmeasured = _unmeasured(layout, calibration)
    capacity = layout.kv_capacity_tokens(sum(at))
    codes = {
        "weights_do_not_fit": not capacity,
        "not_measured": True,
        "gpu_not_measured": other_gpu,
        "architecture_not_measured": bool(unmeasured),
        "idle_derived": factors.idle_watts is None,
    }
    unbacked = ", ".join([*([f"the GPU {gpu.name}"] if other_gpu else []), *unmeasured])
    short_name = re.sub(r"[^\w.-]+", "-", shape.name.rstrip("/").rpartition("/")[2].lower())
    return Profile(
        name=f"{short_name}@{f'{gpus}x' if gpus > 1 else ''}{gpu.key or gpu.name}-derived",
        source="derived",
        provenance=(
            f"Derived from the FLOPs and bytes of {shape.name} ({shape.parameters / 1e9:,.1f} billion parameters, "
            f"{shape.stored_bytes / 1e9:,.1f} GB) and the data sheet of the {gpu.name}, with efficiencies calibrated "
            f"on vLLM on the {calibrated_on.upper()}." + (f" No measurement backs: {unbacked}." if unbacked else "")
        ),
        energy=weighted_sum([(work, 1), (time, idle_watts)]),
        time=time,
        full_load=_FULL_LOAD,
        fitted_range=_trusted_range(shape, at),
        relative_error=calibration.relative_error
        + _OTHER_GPU_ERROR * other_gpu
        + _OTHER_ARCHITECTURE_ERROR * len(unmeasured),
        idle_watts=idle_watts,
        base_watts=idle_watts,
        low_idle_watts=factors.low_idle_watts and factors.low_idle_watts * gpus,
        kv_capacity_tokens=capacity,
        context_tokens=shape.context_tokens,
        gpus_to_fit=None if capacity else min(splits_that_fit(shape, gpu), default=None),
        model=shape.name,
        gpu=gpu.name,
        gpu_count=gpus,
        warnings=tuple(code for code, applies in codes.items() if applies),
    )


def features(layout: Layout) -> set[str]:
    """In words, what sets a deployment apart from a dense 16-bit transformer on one GPU."""
    several = {
        "tensor parallelism": layout.tensor > 1,
        "data parallelism": layout.data > 1,
        "GPUs without NVLink": layout.gpus > 1 and layout.gpu.link_gb_s < _SLOWEST_NVLINK_GB_S,
        "more than one server": layout.gpus > 8,
        "8-bit experts on one GPU": "8-bit experts" in layout.shape.traits and layout.gpus == 1,
    }
    return {*layout.shape.traits, *(name for name, present in several.items() if present)}


def _unmeasured(layout: Layout, calibration: Calibration) -> list[str]:
    smallest, largest = calibration.active_parameters
    other_size = not smallest / 2 <= layout.shape.active_parameters <= largest * 2
    return sorted(features(layout) - set(calibration.features)) + ["a model of this size"] * other_size


def _nearest_measured(calibration: Calibration, gpu: Gpu) -> str:
    """The measured GPU that is nearest in memory bandwidth, which is what bounds most of a request."""
    return min(calibration.gpus, key=lambda key: abs(load_gpu(key).bandwidth_gb_s - gpu.bandwidth_gb_s))


def _borrowed(measured: GpuEfficiency, gpu: Gpu, base_share: float) -> GpuEfficiency:
    """A measured GPU's factors, made fit for a GPU with no runs.

    On the measured one, some arithmetic hides behind the reading of weights, and so takes less time than its joules
    need at the power limit. A GPU with less arithmetic to spare cannot hide it, so none is assumed to. The kernels
    that pad experts are written for the measured GPUs, so no padding is assumed either.
    """
    work, time = (each | {"expert_padding": 0.0} for each in (measured.work, measured.time))
    time = {kind: max(time[kind], work[kind] / (1 - base_share)) for kind in work}
    return GpuEfficiency(work, time, idle_watts=gpu.idle_watts, low_idle_watts=None)


def _trusted_range(shape: ModelShape, at: OperatingPoint) -> FittedRange:
    """The lengths for which terms derived near `at` hold, since a window bends the cost curve."""
    least, most = _LENGTHS.input_tokens
    window = shape.window_tokens
    if window >= most:
        return _LENGTHS
    middle = min(max(at.input_tokens, least), most)
    if 1.5 * middle + at.output_tokens <= window:
        return _LENGTHS._replace(input_tokens=(least, window))
    return _LENGTHS._replace(input_tokens=(max(middle / 1.5, least), min(middle * 1.5, most)))
