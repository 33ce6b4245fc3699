"""How one model is spread over GPUs, and what then fits in their memory."""

import os
from dataclasses import dataclass

from sweetspot.errors import InputError
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.gpu import Gpu, load_gpu
from sweetspot.hardware.shape import ModelShape

_USABLE_MEMORY = 0.9
_MOST_TOKENS = 10**12  # for a model with no cache at all


@dataclass(frozen=True, slots=True)
class Layout:
    """One replica of a model on one kind of GPU, in vLLM's terms.

    Each of `data` ranks has its own requests and its own copy of the dense layers, split over `tensor` GPUs.
    A mixture's experts are spread over all the GPUs.
    """

    shape: ModelShape
    gpu: Gpu
    tensor: int = 1
    data: int = 1

    def __post_init__(self) -> None:
        shape = self.shape
        if shape.heads % self.tensor:
            raise InputError(f"Tensor parallelism is {self.tensor}; it must divide the model's {shape.heads} heads.")
        if self.data > 1 and not shape.experts.bytes:
            raise InputError(
                f"{shape.name} has no experts, so its data-parallel ranks are independent replicas. Leave out "
                f"--data-parallel to describe one, and give `estimate` or `simulate` --replicas {self.data}."
            )

    @property
    def gpus(self) -> int:
        return self.tensor * self.data

    def kv_capacity_tokens(self, length: float = 1) -> int:
        """The tokens that fit beside the weights, in requests of this length.

        The length matters where a window keeps only a request's end, or each request has a recurrent state.
        """
        shape = self.shape
        weight_bytes = shape.experts.bytes + self.data * (shape.stored_bytes - shape.experts.bytes)
        free_bytes = _USABLE_MEMORY * self.gpu.memory_gb * 1e9 * self.gpus - weight_bytes
        token_bytes = shape.request_bytes(max(length, 1), self.tensor) / max(length, 1)
        return 0 if free_bytes <= 0 else int(free_bytes / token_bytes) if token_bytes else _MOST_TOKENS


def load_layout(
    model: str | os.PathLike[str],
    gpu: str | os.PathLike[str],
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    tensor_parallel: int = 1,
    data_parallel: int = 1,
    expert_parallel: bool = False,
) -> Layout:
    """The layout of a config.json, its folder or a hub id, on a named GPU or one in a JSON file.

    A GPU reads the same bytes whether it holds whole experts or a slice of each, and no measurement tells the two
    apart, so `expert_parallel` is only checked.
    """
    sheet, shape = load_gpu(gpu), load_shape(model, weight_dtype, kv_dtype)
    if expert_parallel and not shape.experts.bytes:
        raise InputError(f"{shape.name} has no experts. Leave out --enable-expert-parallel.")
    return Layout(shape, sheet, tensor_parallel, data_parallel)


def splits_that_fit(shape: ModelShape, gpu: Gpu, length: float = 1) -> list[int]:
    """The numbers of GPUs, from the fewest, that can share the weights and one request of this length.

    They are the powers of two as far as those divide the model's heads, and then the other divisors.
    """
    even = shape.heads & -shape.heads
    splits = (n for n in range(1, min(shape.heads, 1024) + 1) if shape.heads % n == 0 and (even % n == 0 or n > even))
    return [n for n in splits if Layout(shape, gpu, n).kv_capacity_tokens(length) >= length]
