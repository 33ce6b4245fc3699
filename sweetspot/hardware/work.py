"""What a request asks of the hardware, in the terms of `Cost`: each kind of work is a `Cost` of its own."""

import math
from typing import Literal, NamedTuple

from sweetspot.hardware.layout import Layout
from sweetspot.model.cost import Cost

Bound = Literal["memory", "compute", "latency"]

# vLLM prepares a step on the host while the GPU runs the last one, so a GPU that is quicker waits for the rest.
# Both are round figures from the H200's runs: a step of the 1B shape, and the 8B's share of the bandwidth.
_HOST_STEP_S, _BANDWIDTH_REACHED = 2.5e-3, 2 / 3
_PREFILL_CHUNK_TOKENS = 8192  # vLLM's default on large GPUs
_TILE_ROWS = 128  # vLLM's kernels for 8-bit experts pad each expert's tokens to a multiple of this


class OperatingPoint(NamedTuple):
    """The lengths near which derived terms are exact, for a model whose window or sparse attention bends the curve."""

    input_tokens: float = 1024
    output_tokens: float = 256


USUAL_LENGTHS = OperatingPoint()


class Work(NamedTuple):
    """One kind of work, summed over all the GPUs that share the model."""

    bound: Bound
    amount: Cost
    unit_s: float
    """The GPU-seconds that one unit, such as a byte or a FLOP, takes at the ceiling."""


def count_work(layout: Layout, at: OperatingPoint) -> dict[str, Work]:
    """Each kind of work that a request needs, near the lengths `at`.

    Kinds bound by latency have no ceiling; their unit is one occurrence, or one second, on each GPU that waits for it.
    """
    shape, gpu, gpus = layout.shape, layout.gpu, layout.gpus
    (i, o), layers, experts = at, shape.layers, shape.experts
    weight_bytes = Cost(
        step=layout.data * (shape.dense.bytes + shape.head.bytes),
        expert_step=experts.bytes,
        expert_share=shape.active_expert_share if experts.bytes else 0.0,
        # A prompt has enough tokens to reach nearly every expert, in each of its chunks.
        wave=experts.bytes * (1 - shape.active_expert_share),
        input=experts.bytes / _PREFILL_CHUNK_TOKENS,
    )
    # A recurrent state is read and written for every token.
    kv = shape.kv_read_bytes(i, i + o, layout.tensor)
    kv_bytes = Cost(input_output=kv, output_squared=kv / 2, output=2 * shape.state_bytes)
    byte_s, flop_s = 1 / (gpu.bandwidth_gb_s * 1e9), 1 / gpu.flops_per_s(shape.compute_bytes)
    plain_flop_s = 1 / gpu.flops_per_s(max(2, shape.compute_bytes))
    reading_s = weight_bytes.step_at(1) * byte_s / _BANDWIDTH_REACHED / gpus
    layer_bytes, logit_bytes = 2 * layers * shape.hidden, 4 * shape.head.parameters / shape.hidden
    # Routing, recurrence and scaling to 8 bits each add small kernels to a layer, which the host must launch.
    busy_layers = layers * bool(experts.bytes or shape.state_bytes or shape.compute_bytes < 2)
    # An expert gets few of a step's tokens, so its matrices are multiplied far less efficiently than a dense layer's.
    expert_flops = Cost(output=2 * experts.parameters * shape.active_expert_share)
    # On several GPUs, each step was seen to multiply a whole tile for every 8-bit expert.
    padded = experts.parameters * (gpus > 1 and experts.multiplied_bytes < 1.5 * experts.parameters)
    # Without 4-bit arithmetic, a GPU widens each weight of an expert that it reads.
    widened = experts.parameters * (experts.bytes < experts.multiplied_bytes and not gpu.tflops_4bit)
    unpacking = Cost(expert_step=widened, expert_share=weight_bytes.expert_share)
    return {
        "weights": Work("memory", weight_bytes, byte_s),
        "kv_cache": Work("memory", kv_bytes, byte_s),
        "activations": Work("memory", Cost(input=layer_bytes, output=layer_bytes), byte_s),
        "sampling": Work("memory", Cost(output=logit_bytes), byte_s * layout.tensor),
        "prefill": Work("compute", Cost(input=2 * shape.active_parameters), flop_s),
        "decode": Work("compute", Cost(output=2 * (shape.active_parameters + shape.head.parameters)), flop_s),
        "attention": Work("compute", Cost(input_squared=shape.pair_flops(0, i) / 2), plain_flop_s),
        "expert_decode": Work("compute", expert_flops, plain_flop_s),
        "expert_padding": Work("compute", Cost(step=2 * _TILE_ROWS * padded), 1 / gpu.flops_per_s(1)),
        "expert_unpacking": Work("compute", unpacking, plain_flop_s),
        "host_steps": Work("latency", Cost(step=max(0, _HOST_STEP_S - reading_s)), gpus),
        "host_prompt_tokens": Work("latency", Cost(input=1, cached=1), layout.tensor),
        "host_requests": Work("latency", Cost(fixed=1), layout.tensor),
        "host_waves": Work("latency", Cost(wave=1), gpus),
        "kernels_a_step": Work("latency", Cost(step=layers), gpus),
        "small_kernels_a_step": Work("latency", Cost(step=busy_layers), gpus),
        "small_kernels_a_wave": Work("latency", Cost(wave=busy_layers), gpus),
        "exchanges": Work("latency", Cost(step=layers * math.log2(gpus)), gpus),
    }


def link_seconds(layout: Layout) -> Cost:
    """The time on the links between GPUs: two ring all-reduces a layer, of each token's 16-bit hidden state."""
    shape, gpu, gpus = layout.shape, layout.gpu, layout.gpus
    token_s = 2 * shape.layers * 2 * shape.hidden * 2 * (gpus - 1) / gpus / (gpu.link_gb_s * 1e9 / 2)
    return Cost(input=token_s, output=token_s)
