"""Small things that every use of torch here needs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from salicache.errors import InputError


def usable_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise InputError(f"The device {device!r} is not available; give cpu, or a GPU such as cuda:0.") from None


def upload(values: Any, device: torch.device) -> Tensor:
    """Copies values to a device without waiting for its queued work, which would leave a GPU idle afterwards."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    to_gpu = device.type == "cuda" and tensor.is_cpu
    return tensor.pin_memory().to(device, non_blocking=True) if to_gpu else tensor.to(device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context that turns off the caller's autocast, which would round similarities and flow too coarsely."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


class ResizingChannelsLast(TorchFunctionMode):
    """A mode in which this thread's `interpolate` gets its images with the channels last.

    With the channels first, CUDA starts one thread for each output pixel, and that thread walks every channel of every
    image. LLaVA-OneVision pools its frames so: 196 threads for 3,584 channels of each frame.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.interpolate and args[0].ndim == 4:
            args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
        return func(*args, **(kwargs or {}))
