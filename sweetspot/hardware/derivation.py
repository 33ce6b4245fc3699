"""A profile from a model's config and a GPU's data sheet, with no measurement of its own.

Each kind of work takes a calibrated multiple of its time at the GPU's ceiling, and a calibrated multiple of the
energy that the GPU would draw in that time at its power limit.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sweetspot.cost import TERMS, Cost
from sweetspot.errors import InputError
from sweetspot.files import read_json
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.gpu import Gpu, load_gpu
from sweetspot.hardware.shape import ModelShape
from sweetspot.hardware.work import OperatingPoint, ideal_seconds
from sweetspot.profile import FittedRange, Profile

CALIBRATION_PATH = Path(__file__).with_name("calibration.json")

# Rules of thumb for what no measurement backs; they are added to the calibration's own held-out error.
_OTHER_GPU_ERROR, _OTHER_ARCHITECTURE_ERROR = 0.5, 0.3
_ALL_REDUCE_LATENCY_S, _ALL_REDUCE_POWER_SHARE = 10e-6, 0.3
_USABLE_MEMORY = 0.9
_LENGTHS = FittedRange((64, 4096), (16, 1024), (1, 128), (0, 4096))


@dataclass(frozen=True, slots=True)
class Calibration:
    """Factors by kind of work, for each measured GPU. Others take those of `reference`."""

    reference: str
    energy: dict[str, dict[str, float]]
    time: dict[str, dict[str, float]]
    idle_watts: dict[str, float | None]
    relative_error: float
    parameters: tuple[int, int]
    """The smallest and the largest model that it saw."""


def derive_profile(
    model: str | os.PathLike[str],
    gpu: str | os.PathLike[str],
    *,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    tensor_parallel: int = 1,
    at: OperatingPoint | None = None,
) -> Profile:
    """`model` is a config.json, its folder or a hub id; `gpu` is a name or a JSON file. Joules are all the GPUs'."""
    sheet = load_gpu(gpu)
    return derive(load_shape(model, weight_dtype, kv_dtype), sheet, load_calibration(), tensor_parallel, at)


def load_calibration() -> Calibration:
    fields = read_json(CALIBRATION_PATH)
    return Calibration(parameters=tuple(fields.pop("parameters")), **fields)


def derive(
    shape: ModelShape, gpu: Gpu, calibration: Calibration, tensor_parallel: int = 1, at: OperatingPoint | None = None
) -> Profile:
    if type(tensor_parallel) is not int or tensor_parallel < 1 or shape.heads % tensor_parallel:
        raise InputError(f"Tensor parallelism is {tensor_parallel!r}; it must divide the model's {shape.heads} heads.")
    at = at or OperatingPoint()
    key = gpu.key if gpu.key is not None and gpu.key in calibration.energy else calibration.reference
    kinds = ideal_seconds(shape, gpu, at, tensor_parallel)
    exchange = _all_reduce_seconds(shape, gpu, tensor_parallel)

    def total(factors: dict[str, float], exchange_factor: float, scale: float) -> Cost:
        parts = [(cost, unit_s * factors[kind]) for kind, (_, cost, unit_s) in kinds.items()]
        parts.append((exchange, exchange_factor * tensor_parallel))
        terms = {
            term: scale * sum(getattr(c, term) * factor for c, factor in parts) for term in (*TERMS, "expert_step")
        }
        return Cost(**terms, expert_share=shape.active_expert_share if shape.expert_parameters else 0.0)

    unmeasured = _unmeasured(shape, calibration, tensor_parallel)
    other_gpu = key != gpu.key
    borrows_idle = not other_gpu and calibration.idle_watts[key] is None
    idle_watts = gpu.idle_watts if other_gpu else calibration.idle_watts[calibration.reference if borrows_idle else key]
    codes = {
        "not_measured": True,
        "gpu_not_measured": other_gpu,
        "architecture_not_measured": bool(unmeasured),
        "idle_derived": borrows_idle,
    }
    unbacked = ", ".join([*([f"the GPU {gpu.name}"] if other_gpu else []), *unmeasured])
    short_name = re.sub(r"[^\w.-]+", "-", shape.name.rstrip("/").rpartition("/")[2].lower())
    return Profile(
        name=f"{short_name}@{f'{tensor_parallel}x' if tensor_parallel > 1 else ''}{gpu.key or gpu.name}-derived",
        source="derived",
        provenance=(
            f"Derived from the FLOPs and bytes of {shape.name} ({shape.parameters / 1e9:.3g} billion parameters) and "
            f"the data sheet of the {gpu.name}, with efficiencies calibrated on vLLM on the {key.upper()}."
            + (f" No measurement backs: {unbacked}." if unbacked else "")
        ),
        energy=total(calibration.energy[key], _ALL_REDUCE_POWER_SHARE, gpu.power_watts),
        time=total(_time_factors(calibration, key, other_gpu), 1, 1 / tensor_parallel),
        full_load=_LENGTHS.concurrency[1],
        fitted_range=_trusted_range(shape, at),
        relative_error=calibration.relative_error
        + _OTHER_GPU_ERROR * other_gpu
        + _OTHER_ARCHITECTURE_ERROR * len(unmeasured),
        idle_watts=idle_watts and idle_watts * tensor_parallel,
        base_watts=idle_watts and idle_watts * tensor_parallel,
        kv_capacity_tokens=kv_capacity_tokens(shape, gpu, tensor_parallel, sum(at)),
        model=shape.name,
        gpu=gpu.name,
        warnings=tuple(code for code, applies in codes.items() if applies),
    )


def kv_capacity_tokens(shape: ModelShape, gpu: Gpu, gpus: int = 1, length: float = 0) -> int:
    """The tokens that fit beside the weights, in requests of this length: a window keeps only its end."""
    free_bytes = _USABLE_MEMORY * gpu.memory_gb * 1e9 * gpus - shape.stored_bytes
    token_bytes = shape.kv_bytes_per_token * shape.attended_share(length, length + 1) * max(1, gpus / shape.kv_heads)
    return max(0, int(free_bytes / token_bytes))


def _time_factors(calibration: Calibration, key: str, other_gpu: bool) -> dict[str, float]:
    """On the measured GPUs some arithmetic hides behind the reading of weights, and so takes less time than its joules
    need at the power limit. A GPU with less arithmetic to spare cannot hide it, so none is assumed to."""
    time, energy = calibration.time[key], calibration.energy[key]
    return {kind: max(time[kind], energy[kind]) for kind in time} if other_gpu else time


def _all_reduce_seconds(shape: ModelShape, gpu: Gpu, gpus: int) -> Cost:
    """Two ring all-reduces a layer, of each token's 16-bit hidden state."""
    if gpus == 1:
        return Cost()
    token_s = 2 * shape.layers * 2 * shape.hidden * 2 * (gpus - 1) / gpus / (gpu.link_gb_s * 1e9 / 2)
    return Cost(input=token_s, output=token_s, step=2 * shape.layers * _ALL_REDUCE_LATENCY_S)


def _unmeasured(shape: ModelShape, calibration: Calibration, tensor_parallel: int) -> list[str]:
    smallest, largest = calibration.parameters
    features = {
        "mixture of experts": shape.expert_parameters > 0,
        "latent attention": shape.latent_attention,
        "data types other than 16 bits": (shape.weight_bytes, shape.kv_bytes) != (2, 2),
        "tensor parallelism": tensor_parallel > 1,
        "a model of this size": not smallest / 2 <= shape.parameters <= largest * 2,
    }
    return [name for name, present in features.items() if present]


def _trusted_range(shape: ModelShape, at: OperatingPoint) -> FittedRange:
    least, most = _LENGTHS.input_tokens
    if not shape.window_tokens or shape.window_tokens >= most:
        return _LENGTHS
    middle = min(max(at.input_tokens, least), most)
    return _LENGTHS._replace(input_tokens=(max(middle / 1.5, least), min(middle * 1.5, most)))
