"""Video back ends for vLLM that take the frames it would take, with salicache's decoder, limits and refusals."""

import inspect
from functools import partial
from typing import Any, ClassVar

import numpy as np
from vllm import envs
from vllm.logger import init_logger
from vllm.multimodal import video as stock

from salicache.errors import InputError
from salicache.families import FAMILIES
from salicache.geometry import Geometry
from salicache.vllm.plugin import CPU_BACKEND, NVDEC_BACKEND

_WORTH_SCALING = 2  # times the model's pixels; smaller frames are left to its processor, as in stock vLLM
_log = init_logger("vllm.salicache")


class VideoBackend:
    geometry: ClassVar[Geometry | None] = None  # vLLM tells a back end nothing of the model, so the processor does
    scales: ClassVar[bool] = False
    nvdec: ClassVar[bool] = False

    @classmethod
    def load_bytes(cls, data: bytes, num_frames: int = -1, **options: Any) -> tuple[Any, dict[str, Any]]:
        from salicache.video.decoding import VideoFile
        from salicache.video.types import Limits, TimeRange, on_clock

        family = FAMILIES[cls.geometry.family].vllm if cls.geometry else None
        sampler = stock.VIDEO_LOADER_REGISTRY.load(family.sampler if family else "opencv")
        if options.get("backend") or options.get("frame_recovery"):  # a request for one of vLLM's own decoders
            return sampler.load_bytes(data, num_frames=num_frames, **options)  # type: ignore[no-any-return]
        defaults = inspect.signature(sampler.load_bytes).parameters
        fps, longest_s = (options.pop(name, defaults[name].default) for name in ("fps", "max_duration"))
        max_pixels = min(filter(None, (Limits.max_pixels, envs.VLLM_MAX_IMAGE_PIXELS)))
        file = VideoFile(bytes(data), Limits(max_duration_s=None, max_pixels=max_pixels), TimeRange(), cls.nvdec)
        source = stock.VideoSourceMetadata(len(file.shown_s), file.index.fps, len(file.shown_s) / file.index.fps)
        target = stock.VideoTargetMetadata(num_frames, fps, longest_s)
        try:
            numbers = sampler.compute_frames_index_to_sample(source, target, **options)
        except (ArithmeticError, TypeError) as error:
            raise InputError(f"No frames can be sampled from the video with these options ({error}).") from None
        if not numbers:
            raise InputError("No frames can be sampled from the video with these options.")
        chosen = sorted(set(numbers))
        video = file.read(chosen, partial(cls._size, frames=len(chosen)))
        _log.info_once("A video was decoded by %s.", video.decoder)
        places = np.minimum(np.searchsorted(chosen, numbers), len(video.frames) - 1)
        frames = video.frames if len(places) == len(video.frames) else video.frames[places]
        metadata = sampler.create_hf_metadata(source=source, valid_frame_indices=numbers, video_backend=CPU_BACKEND)
        if noted_s := file.index.noted_s:
            metadata |= on_clock([noted_s[number] for number in numbers]) | {"do_sample_frames": False}
        return frames, metadata

    @classmethod
    def _size(cls, width: int, height: int, frames: int) -> tuple[int, int]:
        if cls.geometry is None or not cls.scales:
            return width, height
        wide, high = cls.geometry.input_size(width, height, frames)
        return (wide, high) if width * height >= _WORTH_SCALING * wide * high else (width, height)


class NvdecBackend(VideoBackend):
    nvdec = True


def register() -> None:
    stock.VIDEO_LOADER_REGISTRY.register(CPU_BACKEND)(VideoBackend)
    # vLLM then takes each API server's CUDA context and decoder out of the memory that the KV cache may use.
    stock.VIDEO_LOADER_REGISTRY.register(NVDEC_BACKEND, requires_gpu=True)(NvdecBackend)
