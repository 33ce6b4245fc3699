"""The plugin's two steps, as plain tensors: plan in vLLM's front end, then encode and select in its worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from salicache.errors import InputError
from salicache.geometry import Geometry
from salicache.options import Options
from salicache.planning import Plan, plan_video
from salicache.selection import select_tokens
from salicache.tensors import upload
from salicache.vllm.settings import VideoBudget

# vLLM bounds a step by tokens, which says little about frames once they are pruned. So the pixels wait on the host,
# and the device sees this many at a time.
TOWER_FRAMES = 32

AS_BYTES = {"do_rescale": False, "do_normalize": False}
"""Stops a processor after resizing. Making floats is most of its work, and they take twice the room."""


class PlannedVideo(NamedTuple):
    """One video on its way to the worker. Skipped frames are not sent."""

    pixels: Tensor  # bytes as (encoded frames, h, w, 3), or floats as (encoded frames, 3, h, w); or patches
    kept: Tensor  # (frames,)
    weights: Tensor  # (frames, tokens a frame)
    levels: Tensor  # (3, 256): what the tower takes for each byte; empty if it takes the pixels as they are

    def plan(self, hidden: int | None = None) -> Plan:
        return Plan(tuple(self.kept.tolist()), self.weights.float().cpu().numpy(), hidden=hidden)

    def features(self, tower: Callable[[Tensor], Tensor], at_once: int, device: torch.device) -> Tensor:
        """The tower's output for the pixels, of which the device sees `at_once` frames at a time."""
        parts = [tower(self._for_tower(upload(some, device))) for some in self.pixels.split(at_once)]
        return torch.cat(parts) if parts[1:] else parts[0]

    def _for_tower(self, pixels: Tensor) -> Tensor:
        if pixels.dtype != torch.uint8:
            return pixels
        are_frames = pixels.ndim == 4
        pixels = pixels.permute(0, 3, 1, 2).contiguous() if are_frames else pixels
        if not len(self.levels):
            return pixels
        channels = pixels.flatten(2) if are_frames else pixels.flatten(0, 1).unflatten(1, (3, -1))
        levels = upload(self.levels, pixels.device).expand(len(channels), -1, -1)
        return levels.gather(2, channels.long()).view_as(pixels)


def interleaved(frames: Any) -> Tensor | None:
    """8-bit (frames, h, w, 3) seen as (frames, 3, h, w), which a processor need not reorder; None for another video."""
    if not isinstance(frames, np.ndarray) or frames.dtype != np.uint8 or frames.shape[3:] != (3,):
        return None
    if not frames.size:  # vLLM would answer 500, as if the server were at fault
        raise InputError("vLLM could decode no frame of the video; encode it again as H.264 in MP4.")
    return torch.from_numpy(np.ascontiguousarray(frames)).permute(0, 3, 1, 2)


def pixel_levels(video_processor: Any, dtype: torch.dtype) -> Tensor:
    """What the processor makes of each byte in each channel, so that a look-up gives its very numbers."""
    ramp, it = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(1, 3, 1, 1), video_processor
    steps = it.do_rescale, it.rescale_factor, it.do_normalize, tuple(it.image_mean), tuple(it.image_std)
    levels: Tensor = it.rescale_and_normalize(ramp, *steps).reshape(3, 256).to(dtype)
    return levels


def plan(
    pixels: Tensor, geometry: Geometry, budget: VideoBudget, *, normalised: bool = True, levels: Tensor | None = None
) -> PlannedVideo:
    """Plans a video from a processor's (frames, 3, h, w), which run from 0 to 255 unless they are `normalised`."""
    if pixels.dtype == torch.uint8:
        frames = pixels = pixels.permute(0, 2, 3, 1).contiguous()
    else:
        frames = pixels if normalised else pixels.to(torch.uint8).permute(0, 2, 3, 1)
    result = plan_video(frames, geometry, budget.options, max_tokens=budget.max_tokens)
    return packed(pixels, result, levels)


def packed(pixels: Tensor, result: Plan, levels: Tensor | None) -> PlannedVideo:
    encoded = list(result.encoded_frames)
    return PlannedVideo(
        pixels if len(encoded) == len(pixels) else pixels.index_select(0, torch.tensor(encoded, device=pixels.device)),
        torch.tensor(result.quotas, dtype=torch.int32),
        torch.from_numpy(result.weights),
        torch.empty(0) if levels is None else levels,
    )


def embed(video: PlannedVideo, tower: Callable[[Tensor], Tensor], device: torch.device, options: Options) -> Tensor:
    """The kept tokens, (tokens, hidden). `tower` maps pixels to (frames, tokens a frame, hidden)."""
    features, result = video.features(tower, TOWER_FRAMES, device), video.plan()
    if result.tokens_after == features.shape[0] * features.shape[1]:
        return features.flatten(0, 1)
    selection = select_tokens(features, result, options)
    if not result.shares_end(options):
        return selection.features
    return selection.features[result.origins(selection.indices).argsort()]  # vLLM has no gaps in positions
