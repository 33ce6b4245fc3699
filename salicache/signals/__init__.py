"""Signals from pixels, on the CPU (NumPy and OpenCV) or batched on the device of a torch tensor."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.geometry import Geometry
from salicache.signals import appearance, detail, flow, saliency
from salicache.signals.arrays import Array, shrink, table
from salicache.signals.flow import CELLS, SIZE, FrameAnalysis, analyse

# A signal maps a FrameAnalysis to (frames, CELLS, CELLS), 0 or more. Beside it: the level under which it is only noise.
SIGNALS: dict[str, tuple[Callable[[FrameAnalysis], Array], float]] = {
    "motion": (flow.motion, 0.002),
    "change": (flow.change, 0.004),
    "saliency": (saliency.saliency, 0.01),
    "appearance": (appearance.appearance, 0.1),
}
DETAIL = "detail"  # one more signal, which is measured on the host, in larger pictures
_WIDEST_STEP = 5  # between the pixels of those pictures, in pixels of the model's input
# Detail is not compared where this share of the thumbnail has changed by this much, since the frame is new anyway.
_BUSY_SHARE, _BUSY_DRIFT = 0.05, 0.04
_CPU_CHUNK, _DEVICE_CHUNK = 16, 128  # frames at a time, which bounds memory


@dataclass(frozen=True, eq=False)
class Signals:
    """What `FrameAnalysis` describes, on the host, with the maps that were asked for."""

    camera: NDArray[np.float32]
    cut: NDArray[np.bool_]
    drift: NDArray[np.float32]
    colour: NDArray[np.float32]
    maps: dict[str, NDArray[np.float32]]
    pictures: NDArray[np.uint8]  # (frames, height, width): grey, for `detail.changes`
    detail: NDArray[np.float32]  # (frames, CELLS, CELLS): `detail.changes` since the frame before


def measure(pixels: Any, geometry: Geometry, names: Sequence[str]) -> Signals:
    """Measures 8-bit RGB frames (frames, h, w, 3), or a processor's normalised output (frames, 3, h, w)."""
    for name in names:
        if name not in (*SIGNALS, DETAIL):
            raise InputError(f"The signal {name!r} is unknown; choose from {', '.join([*SIGNALS, DETAIL])}.")
    on_device = not isinstance(pixels, np.ndarray) and pixels.device.type != "cpu"
    found = frame_arrays(pixels, geometry, [name for name in names if name != DETAIL], on_device)
    camera, cut, drift, colour, pictures = map(found.pop, ("camera", "cut", "drift", "colour", "pictures"))
    if not all(np.isfinite(each).all() for each in (camera, drift, colour, *found.values())):
        raise InputError("The frames hold NaN or infinity; give finite pixel values.")
    steps = np.zeros((len(pixels), CELLS, CELLS), np.float32)
    is_busy = np.abs(drift - drift.mean((2, 3), keepdims=True)).max(1) > _BUSY_DRIFT
    for frame in np.flatnonzero(is_busy.mean((1, 2)) < _BUSY_SHARE)[1:]:
        steps[frame] = detail.changes(pictures[frame - 1], pictures[frame], camera[frame])
    return Signals(camera, cut, drift, colour, found | {DETAIL: detail.small_changes(steps)}, pictures, steps)


def frame_arrays(pixels: Any, geometry: Geometry, names: Sequence[str], on_device: bool) -> dict[str, Array]:
    """The arrays of `Signals` and the named maps, on the host, measured a chunk of frames at a time.

    On a CPU it uses as many cores as OpenCV may. A server's threads share the cores already, so each works alone.
    """
    cores = max(1, cv2.getNumThreads()) if threading.current_thread() is threading.main_thread() else 1
    step = _DEVICE_CHUNK if on_device else min(_CPU_CHUNK, max(4, -(-len(pixels) // cores)))
    size, starts = _picture_size(pixels, geometry), range(0, len(pixels), step)

    def chunk(start: int) -> dict[str, Array]:
        frames = pixels[max(start - 1, 0) : start + step]  # each is compared with the one before
        if on_device:
            found = _analysed_in_torch(frames, geometry, size, names)
        else:
            frames = frames if isinstance(frames, np.ndarray) else frames.detach().float().numpy()
            found = _analysed(*_scaled(frames, geometry, size), names)
        return {name: array[min(start, 1) :] for name, array in found.items()}

    if on_device or cores == 1 or len(starts) == 1:
        parts = [chunk(start) for start in starts]
    else:
        with ThreadPoolExecutor(cores) as pool:
            parts = list(pool.map(chunk, starts))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _analysed(thumbnails: Array, pictures: Array, names: Sequence[str]) -> dict[str, Array]:
    scene = analyse(thumbnails)
    found = {"camera": scene.camera, "cut": scene.cut, "drift": scene.drift, "colour": thumbnails, "pictures": pictures}
    return found | {name: SIGNALS[name][0](scene) for name in names}


def _analysed_in_torch(frames: Any, geometry: Geometry, size: tuple[int, int], names: Sequence[str]) -> dict[str, Any]:
    import torch

    from salicache.tensors import without_autocast

    with torch.no_grad(), without_autocast(frames.device):
        frames = frames.float()
        grey = _denormalised(frames, geometry).mean(1, keepdim=True)
        grey = torch.nn.functional.interpolate(grey, size[::-1], mode="bilinear")[:, 0] * 255
        found = _analysed(_denormalised(shrink(frames, SIZE), geometry), grey.round().clamp(0, 255).byte(), names)
        return {name: tensor.cpu().numpy() for name, tensor in found.items()}


def _denormalised(small: Array, geometry: Geometry) -> Array:
    return small * table(small, "channels", *geometry.pixel_std) + table(small, "channels", *geometry.pixel_mean)


def _picture_size(pixels: Any, geometry: Geometry) -> tuple[int, int]:
    """The width and height at which detail is compared. It grows for a model that takes very large frames."""
    height, width = pixels.shape[1:3] if pixels.shape[-1] == 3 else pixels.shape[2:]
    seen = map(min, geometry.input_size(width, height, len(pixels)), (width, height))
    wide, high = (detail.SIDE * -(-side // (detail.SIDE * _WIDEST_STEP)) for side in seen)
    return wide, high


def _scaled(frames: NDArray[Any], geometry: Geometry, size: tuple[int, int]) -> tuple[Array, Array]:
    """Colour thumbnails (frames, 3, SIZE, SIZE) from 0 to 1, and grey pictures of `size` in bytes."""
    pictures = np.empty((len(frames), *size[::-1]), np.uint8)
    if frames.dtype != np.uint8:
        frames = np.ascontiguousarray(frames, np.float32)
        gains, offset = np.array(geometry.pixel_std, np.float32) * (255 / 3), 255 * float(np.mean(geometry.pixel_mean))
        for frame, picture in zip(frames, pictures, strict=True):
            grey = (gains @ frame.reshape(3, -1)).reshape(frame.shape[1:])
            cv2.resize(cv2.convertScaleAbs(grey, beta=offset), size, picture)
        planes = frames.reshape(-1, *frames.shape[-2:])
        small = np.stack([cv2.resize(plane, (SIZE, SIZE), interpolation=cv2.INTER_AREA) for plane in planes])
        return _denormalised(small.reshape(-1, 3, SIZE, SIZE), geometry), pictures
    left, top, right, bottom = geometry.view(frames.shape[2], frames.shape[1])
    small = np.empty((len(frames), SIZE, SIZE, 3), np.uint8)
    for frame, thumbnail, picture in zip(frames, small, pictures, strict=True):
        # Sampling a finer grid and averaging that costs the same for any frame size, unlike a true area filter.
        sampled = cv2.resize(frame[top:bottom, left:right], size)
        cv2.resize(sampled, (SIZE, SIZE), thumbnail, interpolation=cv2.INTER_AREA)
        cv2.cvtColor(sampled, cv2.COLOR_RGB2GRAY, picture)
    return np.ascontiguousarray(small.transpose(0, 3, 1, 2), np.float32) / 255, pictures
