"""What bounds each phase of a request, and how close to that ceiling it runs."""

from dataclasses import dataclass

from sweetspot.hardware.layout import Layout
from sweetspot.hardware.work import OperatingPoint, count_work
from sweetspot.model.cost import Cost


@dataclass(frozen=True, slots=True, kw_only=True)
class Phase:
    """Prefill, or decoding at one load. FLOPs and bytes are one request's share of the phase."""

    phase: str
    concurrency: float
    flops: float
    bytes: float
    flops_per_byte: float
    bound: str
    ceiling_tflops: float
    achieved_tflops: float
    share_of_ceiling: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Roofline:
    """The ceilings of all the GPUs together, and where each phase lies under them."""

    peak_tflops: float
    bandwidth_gb_s: float
    ridge_flops_per_byte: float
    phases: list[Phase]


def roofline(layout: Layout, at: OperatingPoint, loads: list[float], time: Cost) -> Roofline:
    """Place one prefill, and decoding at each of the loads, on the roofline. `time` gives their seconds."""
    shape, gpu = layout.shape, layout.gpu
    peak, bandwidth = layout.gpus * gpu.flops_per_s(shape.compute_bytes), layout.gpus * gpu.bandwidth_gb_s * 1e9

    def phase(name: str, concurrency: float, flops: float, moved: float, seconds: float) -> Phase:
        ceiling = min(peak, bandwidth * flops / moved)
        return Phase(
            phase=name,
            concurrency=concurrency,
            flops=flops,
            bytes=moved,
            flops_per_byte=flops / moved,
            bound="compute" if ceiling == peak else "memory",
            ceiling_tflops=ceiling / 1e12,
            achieved_tflops=flops / seconds / 1e12,
            share_of_ceiling=flops / seconds / ceiling,
        )

    i, o = at
    work = {kind: each.amount for kind, each in count_work(layout, at).items()}
    flops = work["prefill"].prefill(i) + work["attention"].prefill(i)
    # A prompt by itself also pays for reading the weights once, however short it is.
    seconds = max(time.prefill(i), time.step_at(i))
    moved = work["weights"].step_at(i) + shape.request_bytes(i)
    phases = [phase("prefill", 1, flops, moved, seconds)]
    for b in loads:
        flops = work["decode"].decode(i, o, b) + (i + o / 2) * o * shape.pair_flops(i, i + o)
        moved = work["weights"].step_share(b) * o + work["kv_cache"].decode(i, o, b)
        phases.append(phase("decode", b, flops, moved, time.decode(i, o, b) - time.wave / b))
    return Roofline(
        peak_tflops=peak / 1e12, bandwidth_gb_s=bandwidth / 1e9, ridge_flops_per_byte=peak / bandwidth, phases=phases
    )
