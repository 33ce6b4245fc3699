"""Pruning subclasses of vLLM's LLaVA video models, whose frames have a fixed size and whose positions have one axis."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from salicache.errors import InputError
from salicache.vllm import base, pruning
from salicache.vllm.base import FIELDS, PIXELS, VideoItems, videos_in
from salicache.vllm.settings import VideoBudget

_RELIED_ON: dict[str, list[Any]] = {
    "ProcessingInfo": [
        ("get_num_video_tokens", "image_width", "image_height", "num_frames"),
        ("get_num_frames_with_most_features", "seq_len", ("num_videos", "mm_counts")),
    ],
    "DummyInputsBuilder": [("_get_dummy_videos", "num_videos")],
    "ForConditionalGeneration": [
        ("_process_video_pixels",),
        ("_video_pixels_to_features", "vision_tower", "pixel_values"),
    ],
}


class _LlavaInfo:
    def get_mm_max_tokens_per_item(self: Any, seq_len: int, mm_counts: Mapping[str, int]) -> dict[str, int]:
        """Stock vLLM's largest item sizes. It would otherwise size its encoder cache from one pruned dummy video."""
        by_count = "num_videos" in inspect.signature(self.get_num_frames_with_most_features).parameters  # 0.35
        frames = self.get_num_frames_with_most_features(seq_len, mm_counts.get("video", 0) if by_count else mm_counts)
        width, height = self.get_image_size_with_most_features()
        most = {"video": self.get_num_video_tokens(image_width=width, image_height=height, num_frames=frames)}
        if "image" in self.get_supported_mm_limits():
            most["image"] = self.get_max_image_tokens()
        return most


class _LlavaDummyInputs:
    def _get_dummy_videos(self, *, num_videos: int, **stock: Any) -> list[Any]:
        """A flickering video: of vLLM's blank one, the memory profile would encode a single frame."""
        video = np.zeros((pruning.TOWER_FRAMES, 64, 64, 3), np.uint8)
        video[::2] = 255
        return [video] * num_videos


class _LlavaProcessor(base.ProcessorMixin):
    def _as_bytes(self, videos: Any) -> Any:
        views = [pruning.interleaved(frames) for frames in videos.get_all()]
        return None if any(view is None for view in views) else VideoItems(views)

    def _plan(self, outputs: Any, budget: VideoBudget, as_bytes: Any) -> list[tuple[torch.Tensor, ...]]:
        geometry, videos, normalised = self._salicache.geometry, outputs[PIXELS], not self._model_normalises
        for pixels in videos:  # in the worker, a wrong size would stop the engine
            if tuple(pixels.shape[1:]) != (3, geometry.image_size, geometry.image_size):
                raise InputError(f"The processed frames are {tuple(pixels.shape[1:])}; leave their size to the model.")
        levels = None if as_bytes is None else self._levels
        return [pruning.plan(each, geometry, budget, normalised=normalised, levels=levels) for each in videos]


class _LlavaModel(base.ModelMixin):
    def _parse_and_validate_video_input(self, **kwargs: Any) -> list[pruning.PlannedVideo] | None:
        videos = videos_in(kwargs, FIELDS)
        return None if videos is None else [pruning.PlannedVideo(*video) for video in videos]

    def _process_video_pixels(self: Any, videos: list[pruning.PlannedVideo]) -> list[torch.Tensor]:
        tower = partial(self._video_pixels_to_features, self.vision_tower)
        device, options = next(self.multi_modal_projector.parameters()).device, self._salicache.budget.options
        kept = [pruning.embed(video, tower, device, options) for video in videos]
        if self._salicache.geometry.markers_per_video:
            return [torch.cat([tokens, self.image_newline[None]]) for tokens in kept]
        return kept


pruning_model = partial(base.pruning_model, (_LlavaInfo, _LlavaDummyInputs, _LlavaProcessor, _LlavaModel), _RELIED_ON)
