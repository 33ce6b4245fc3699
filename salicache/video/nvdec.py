"""Decoding on an NVIDIA GPU with PyNvVideoCodec.

That library never sees the file. PyAV reads the packets, under the same confinement and limits as for the CPU, and
whatever NVDEC cannot do exactly is left to the CPU.
"""

import importlib.util
import logging
import re
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import av
import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.signals.arrays import table
from salicache.video.container import OpenVideo, PacketIndex
from salicache.video.rgb import RgbConverter, turns
from salicache.video.types import Scaling, Video

if TYPE_CHECKING:
    import torch

# PyNvVideoCodec's name for each, and the start of a picture that needs no earlier one (IDR, or IRAP in HEVC).
_CODECS = {"h264": ("H264", rb"\0\0\x01[\x25\x45\x65]"), "hevc": ("HEVC", rb"\0\0\x01[\x20-\x2b]")}
_SHORTEST_SIDE, _MOST_PIXELS = 144, 4096 * 2176
# These three bound the GPU's memory. A 4K session with the most reference frames that H.264 allows takes about 300 MB.
_SESSIONS, _PIXELS_AT_ONCE, _MOST_OUTPUT_BYTES = 3, 1 << 23, 256 << 20
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}  # of red and blue, by AVColorSpace: BT.709 and BT.2020
_BT601, _FULL_RANGE = (0.299, 0.114), 2

_log = logging.getLogger("salicache")
_turns, _lock = threading.Semaphore(_SESSIONS), threading.Lock()
_idle: list[tuple[Hashable, Any, Any]] = []  # what a session decodes, the session, and its CUDA stream


class _UnsuitedError(Exception):
    """Why the CPU has to decode this video."""


@cache
def library() -> Any:
    """PyNvVideoCodec, or None if it or a GPU is missing."""
    if not all(map(importlib.util.find_spec, ("PyNvVideoCodec", "torch"))):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    try:
        return importlib.import_module("PyNvVideoCodec")
    except (ImportError, RuntimeError) as error:
        _log.warning("NVDEC cannot be used, so videos are decoded on the CPU: %s", str(error).splitlines()[0])
        return None


def suits(index: PacketIndex) -> bool:
    return index.timed and index.codec in _CODECS and library() is not None


@contextmanager
def or_cpu(name: str) -> Iterator[None]:
    """Logs why NVDEC did not decode a video, and lets the caller go on to the CPU."""
    try:
        yield
    except InputError:
        raise
    except _UnsuitedError as reason:
        _log.info("%s is left to the CPU: %s.", name, reason)
    except Exception as error:  # the library's own exceptions have no common base
        _log.warning("NVDEC failed on %s, so the CPU decodes it: %s", name, error)


def collect(
    file: OpenVideo, index: PacketIndex, targets: NDArray[Any], needed: NDArray[Any], scaling: Scaling, on_gpu: bool
) -> Video:
    """The frames at the times `targets`, from the packets that are `needed`. They stay a tensor if `on_gpu`."""
    import torch
    from torch.utils.dlpack import from_dlpack

    packets = _annex_b(file, index, needed)
    first = next(packets)
    picture = RgbConverter(file, first, scaling)
    file.limits.check_memory(file.name, len(targets), *picture.size)
    if first.format.name not in ("yuv420p", "yuvj420p") or first.interlaced_frame or picture.is_mirrored:
        raise _UnsuitedError("it is not progressive 8-bit 4:2:0, or it is mirrored")
    if min(first.width, first.height) < _SHORTEST_SIDE or first.width * first.height > _MOST_PIXELS:
        raise _UnsuitedError("its frames are too small or too large")
    shape = (len(targets), *picture.size[::-1], 3)
    stays = on_gpu or np.prod(shape) <= _MOST_OUTPUT_BYTES
    kind = index.codec, first.width, first.height, file.stream.codec_context.extradata
    with _session(kind, index.codec) as (decoder, device):
        pixels = torch.empty(shape, dtype=torch.uint8, device=device if stays else "cpu")
        at_once = min(len(targets), max(1, _PIXELS_AT_ONCE // (first.width * first.height)))
        surfaces = torch.empty((at_once, first.height * 3 // 2, first.width), dtype=torch.uint8, device=device)
        for number, frame in enumerate(_wanted(decoder, packets, index, targets)):
            slot = number % at_once
            surfaces[slot] = from_dlpack(frame)  # the decoder writes over it next
            if slot == at_once - 1 or number == len(targets) - 1:
                pixels[number - slot : number + 1] = _rgb(surfaces[: slot + 1], first, picture.size)
        frames = pixels if on_gpu else pixels.cpu().numpy()
    stamps = tuple(round(max(time_s, 0.0), 6) for time_s in targets.tolist())
    return Video(frames, stamps, picture.width, picture.height, round(index.end_s, 6), "nvdec", int(needed.sum()))


def _annex_b(file: OpenVideo, index: PacketIndex, needed: NDArray[np.bool_]) -> Iterator[Any]:
    """First one frame from the CPU, which tells what the stream is like; then (packet's number, its bytes)."""
    codec, starts = file.stream.codec_context, needed & np.diff(needed, prepend=False)
    codec.thread_count = 1
    rewriter = av.BitStreamFilterContext(f"{index.codec}_mp4toannexb", file.stream)
    for number, packet in zip(range(np.flatnonzero(needed)[-1] + 1), file.packets(file.stream), strict=False):
        if not needed[number]:
            continue
        if number == needed.argmax():
            if not (frames := [*codec.decode(packet), *codec.decode(None)]):
                raise _UnsuitedError("its first keyframe gives no picture")
            yield frames[0]
        data = b"".join(map(bytes, rewriter.filter(packet)))
        if starts[number] and not re.search(_CODECS[index.codec][1], data):
            raise _UnsuitedError("its keyframes depend on earlier frames")
        yield number, data


def _wanted(
    decoder: Any, packets: Iterator[tuple[int, bytes]], index: PacketIndex, targets: NDArray[np.float64]
) -> Iterator[Any]:
    nvc, order = library(), np.unique(index.times_s)
    stamps = np.searchsorted(order, index.times_s) + 1  # the library takes 0 for no time
    due = (np.searchsorted(order, targets) + 1).tolist()[::-1]

    def decoded(packet: Any) -> Iterator[Any]:
        # Frames before this one are not copied out, each of which would wait for the GPU's other processes.
        decoder.SetSeekPTS(due[-1] if due else len(order) + 1)
        for frame in decoder.Decode(packet):
            if due and frame.getPTS() == due[-1]:
                due.pop()
                yield frame

    last = None
    for number, data in packets:
        if last not in (None, number - 1):
            yield from decoded(nvc.PacketData())  # an empty packet ends a stretch
        packet, buffer, last = nvc.PacketData(), np.frombuffer(data, np.uint8), number
        packet.bsl_data, packet.bsl, packet.pts = buffer.ctypes.data, len(data), int(stamps[number])
        yield from decoded(packet)
    yield from decoded(nvc.PacketData())
    if due:
        raise _UnsuitedError(f"NVDEC gave {len(targets) - len(due)} of its {len(targets)} frames")


@contextmanager
def _session(kind: Hashable, codec: str) -> Iterator[tuple[Any, "torch.device"]]:
    """A decoder, with its stream as torch's. One that ends well is kept for the next video of its kind."""
    import torch

    with _turns:
        with _lock:
            session = next((each for each in _idle if each[0] == kind), _idle[0] if _idle else None)
            if session:
                _idle.remove(session)
        decoder, stream = session[1:] if session else (None, torch.cuda.Stream())
        if session is None or session[0] != kind:
            session = decoder = None  # frees the old one first
            nvc = library()
            decoder = nvc.CreateDecoder(
                gpuid=stream.device.index,
                codec=getattr(nvc.cudaVideoCodec, _CODECS[codec][0]),
                cudacontext=0,
                cudastream=stream.cuda_stream,
                usedevicememory=True,
            )
        with torch.cuda.stream(stream), torch.no_grad():
            yield decoder, stream.device
        stream.synchronize()
        with _lock:
            _idle.append((kind, decoder, stream))


def _rgb(surfaces: "torch.Tensor", like: Any, size: tuple[int, int]) -> "torch.Tensor":
    """From NV12, (frames, 1.5 × height, width), to upright (frames, *size, 3). Scales first, as FFmpeg does."""
    import torch

    width, height = size[::-1] if turns(like) % 2 else size

    def scaled(planes: torch.Tensor) -> torch.Tensor:
        down, across = table(planes, "area", planes.shape[-2], height), table(planes, "area", planes.shape[-1], width)
        result: torch.Tensor = down @ (planes.float() @ across.T)
        return result

    luma = scaled(surfaces[:, : like.height])
    blue, red = scaled(surfaces[:, like.height :].unflatten(2, (-1, 2)).permute(3, 0, 1, 2)) - 128
    if like.color_range != _FULL_RANGE:
        luma, blue, red = (luma - 16) * (255 / 219), blue * (255 / 224), red * (255 / 224)
    red_weight, blue_weight = _LUMA_WEIGHTS.get(like.colorspace, _BT601)
    red, blue = red * (2 - 2 * red_weight), blue * (2 - 2 * blue_weight)
    green = (red * red_weight + blue * blue_weight) / (red_weight + blue_weight - 1)
    pixels = (torch.stack([red, green, blue], -1) + luma[..., None]).round_().clamp_(0, 255).to(torch.uint8)
    return pixels.rot90(turns(like), (1, 2))
