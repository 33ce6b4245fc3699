"""The plugin's two steps for Qwen-VL, whose kept tokens keep their M-RoPE positions. Plain tensors; needs no vLLM.

vLLM numbers a prompt before the tower has run, when it is not yet known which tokens stay. So every token of a video is
given the position at which the video begins, and its embedding carries its offsets from there in a few more channels.
The text after the video is numbered as if nothing had been pruned.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salicache.errors import BudgetError
from salicache.geometry import Geometry, Grid
from salicache.markers import skipped_markers
from salicache.options import Options
from salicache.planning import plan_video
from salicache.selection import select_tokens
from salicache.tensors import upload
from salicache.vllm.pruning import PlannedVideo, packed
from salicache.vllm.settings import VideoBudget

AXES, _DIGITS, _DIGIT_BITS = 3, 3, 8  # bfloat16 holds whole numbers up to 256
CHANNELS = AXES * _DIGITS
_TOWER_TOKENS = 8192  # at a time
_VISUAL, _DROPPED = -1, -2


class VideoPlacement(NamedTuple):
    """A video's unpruned placeholder."""

    tokens: Tensor  # (columns,): a marker's id, `_VISUAL`, or `_DROPPED` for a skipped frame's marker
    offsets: Tensor  # (columns, AXES)

    @property
    def markers(self) -> int:
        return int((self.tokens >= 0).sum())

    @property
    def span(self) -> int:
        return int(self.offsets.max()) + 1


def plan(
    patches: Tensor,
    grid: Grid,
    placeholder: Sequence[int],
    video_token: int,
    time_step: float,
    geometry: Geometry,
    budget: VideoBudget,
    frames: Any,
    levels: Tensor | None,
) -> tuple[PlannedVideo, VideoPlacement]:
    """Plans a video from a processor's patches, their frames, and the tokens that stock vLLM would put in its place."""
    result = plan_video(frames, geometry, budget.options, max_tokens=budget.max_tokens, grids=[grid])
    tokens = np.where(np.equal(placeholder, video_token), _VISUAL, placeholder)
    offsets = _offsets(tokens == _VISUAL, grid, time_step)
    columns = np.flatnonzero(tokens == _VISUAL).reshape(-1, grid.tokens)

    def markers() -> NDArray[np.bool_]:
        return np.asarray(
            (tokens >= 0) & ~skipped_markers(len(tokens), columns, result.labelled_frames(budget.options))
        )

    # Fewer tokens may leave frames without any, and so without labels.
    while (most := budget.max_with_labels) and (surplus := result.tokens_after + int(markers().sum()) - most) > 0:
        if result.tokens_after == 1:
            message = f"kv_budget holds {most} tokens, and this video needs {most + surplus} with its labels."
            raise BudgetError(message, most + surplus, "tokens")
        result = result.limited(max(result.tokens_after - surplus, result.tokens_after // 2))
    tokens[(tokens >= 0) & ~markers()] = _DROPPED
    planned = packed(patches.unflatten(0, (len(columns), -1)), result, levels)
    return planned, VideoPlacement(torch.from_numpy(tokens).int(), torch.from_numpy(offsets).int())


def _offsets(visual: NDArray[np.bool_], grid: Grid, time_step: float) -> NDArray[np.int64]:
    """Each token's M-RoPE offset. Text counts up on every axis, and resumes past each run of visual tokens."""
    parts, start = [], 0
    for run in np.split(visual, np.flatnonzero(np.diff(visual)) + 1):
        if run[0]:
            cells = np.indices((len(run) // grid.tokens, grid.rows, grid.columns)).reshape(AXES, -1).T
            parts.append(start + (cells * [time_step, 1, 1]).astype(np.int64))
        else:
            parts.append(start + np.arange(len(run))[:, None].repeat(AXES, 1))
        start = parts[-1].max() + 1
    return np.concatenate(parts)


def embed(
    video: PlannedVideo,
    placed: VideoPlacement,
    tower: Callable[[Tensor], Tensor],
    embed_ids: Callable[[Tensor], Tensor],
    device: torch.device,
    options: Options,
    hidden: int | None,
) -> Tensor:
    """The kept tokens and markers in order, with their offsets. `tower` maps (groups, patches, numbers) to tokens."""
    result, each = video.plan(hidden), video.weights.shape[1]
    features = video.features(tower, max(1, _TOWER_TOKENS // each), device).unflatten(0, (-1, each))
    tokens = placed.tokens.numpy()
    columns = upload(np.flatnonzero(tokens == _VISUAL), device)
    if result.tokens_after == result.tokens_before:
        kept = features.flatten(0, 1)
    else:
        selection = select_tokens(features, result, options)
        kept, columns = selection.features, columns[selection.indices]
    if placed.markers:
        markers = embed_ids(upload(tokens[tokens >= 0], device))
        kept = torch.cat([kept, torch.nn.functional.pad(markers, (0, kept.shape[1] - markers.shape[1]))])
        columns, order = torch.cat([columns, upload(np.flatnonzero(tokens >= 0), device)]).sort()
        kept = kept[order]
    offsets = upload(placed.offsets, device)[columns]
    digits = [(offsets >> (_DIGIT_BITS * place)) % 2**_DIGIT_BITS for place in range(_DIGITS)]
    return torch.cat([kept, *(digit.to(kept.dtype) for digit in digits)], 1)


def offsets_of(embeddings: Iterable[Tensor]) -> Tensor:
    """The M-RoPE offsets (tokens, AXES) that embeddings carry in their last channels."""
    digits = torch.cat([each[:, -CHANNELS:] for each in embeddings]).long().split(AXES, 1)
    return torch.stack([digit << (_DIGIT_BITS * place) for place, digit in enumerate(digits)]).sum(0)


def with_videos(positions: Tensor, videos: Iterable[tuple[int, int, int]]) -> Tensor:
    """Positions from (AXES, tokens) that number videos as text, and each video's first column, length and `span`."""
    positions = positions.clone()
    for start, length, span in videos:
        positions[:, start : start + length] = positions[:, start : start + 1].clone()
        positions[:, start + length :] += span - length
    return positions
