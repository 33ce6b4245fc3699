"""What a request asks of the hardware, in the terms of `Cost`: each kind of work is a `Cost` of its own."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sweetspot.cost import Cost
from sweetspot.hardware.gpu import Gpu
from sweetspot.hardware.shape import ModelShape

Bound = Literal["memory", "compute", "latency"]

# vLLM prepares a step on the host while the GPU runs the last one, so a GPU that is quicker waits for the rest.
# Both are round figures from the H200's runs: a step of the 1B shape, and the 8B's share of the bandwidth.
_HOST_STEP_S, _BANDWIDTH_REACHED = 2.5e-3, 2 / 3


class OperatingPoint(NamedTuple):
    """A sliding window bends the curve, so for a model with one the terms are exact only near these lengths."""

    input_tokens: float = 1024
    output_tokens: float = 256


@dataclass(frozen=True, slots=True)
class Work:
    """FLOPs and bytes, summed over all the GPUs that share the model."""

    weight_bytes: Cost
    kv_bytes: Cost
    prefill_flops: Cost
    decode_flops: Cost
    attention_flops: Cost


def count_work(shape: ModelShape, at: OperatingPoint, tensor_parallel: int = 1) -> Work:
    i, o = at
    # GPUs that outnumber the KV heads each keep and read a copy.
    kv = shape.kv_bytes_per_token * shape.attended_share(i, i + o) * max(1, tensor_parallel / shape.kv_heads)
    return Work(
        weight_bytes=Cost(
            step=shape.dense_parameters * shape.weight_bytes + shape.head_parameters * max(2, shape.weight_bytes),
            expert_step=shape.expert_parameters * shape.weight_bytes,
            expert_share=shape.active_expert_share,
        ),
        kv_bytes=Cost(input_output=kv, output_squared=kv / 2),
        prefill_flops=Cost(input=2 * shape.active_parameters),
        decode_flops=Cost(output=2 * (shape.active_parameters + shape.head_parameters)),
        attention_flops=Cost(input_squared=shape.pair_flops / 2 * shape.attended_share(0, i)),
    )


def ideal_seconds(
    shape: ModelShape, gpu: Gpu, at: OperatingPoint, tensor_parallel: int = 1
) -> dict[str, tuple[Bound, Cost, float]]:
    """For each kind of work: what bounds it, its amount, and the GPU-seconds that one unit takes at the ceiling.

    Kinds bound by latency have no ceiling; their unit is one occurrence, or one second, on each GPU.
    """
    work = count_work(shape, at, tensor_parallel)
    byte_s, flop_s = 1 / (gpu.bandwidth_gb_s * 1e9), 1 / gpu.flops_per_s(shape.compute_bytes)
    reading_s = work.weight_bytes.step_at(1) * byte_s / _BANDWIDTH_REACHED / tensor_parallel
    return {
        "weights": ("memory", work.weight_bytes, byte_s),
        "kv_cache": ("memory", work.kv_bytes, byte_s),
        "prefill": ("compute", work.prefill_flops, flop_s),
        "decode": ("compute", work.decode_flops, flop_s),
        "attention": ("compute", work.attention_flops, 1 / gpu.flops_per_s(max(2, shape.compute_bytes))),
        "waiting": ("latency", Cost(step=max(0, _HOST_STEP_S - reading_s)), tensor_parallel),
        "prompt_tokens": ("latency", Cost(input=1, cached=1), tensor_parallel),
        "requests": ("latency", Cost(fixed=1), tensor_parallel),
    }
