"""LLaVA 1.6 has no video input: neighbouring images of one size are the frames of a video."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from salicache.errors import InputError
from salicache.families.adapter import Adapter, FixedEmbeddings, Ids, PromptVideo, flat, locate, runs
from salicache.families.family import CLIP_PIXELS, CLIP_VISION, Family, KnownModel, square_shape
from salicache.geometry import Geometry, Grid

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_LABEL = 16  # tokens between two frames of a video, as in "Frame at 00:12:"
_TILINGS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))


class TiledGeometry(Geometry):
    """LLaVA 1.6's token layout: the whole frame, and then its tiles on the canvas that suits it best."""

    def grids(self, width: int, height: int, frames: int = 1) -> tuple[Grid, ...]:
        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[1] / width, canvas[0] / height)
            useful = min(int(width * scale) * int(height * scale), width * height)
            return useful, useful - canvas[0] * canvas[1]

        rows, columns = (edge // self.image_size * self.side for edge in max(self.tilings, key=merit))
        # The model cuts the letterbox off again, in whole rows or columns and equally from both sides.
        if width / height > columns / rows:
            rows -= (rows - int(round(height * columns / width, 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * rows / height, 7))) // 2 * 2
        return Grid(self.side, self.side), Grid(rows, columns, newline=True)


class LlavaNextAdapter(Adapter):
    media_keys = ("pixel_values", "image_sizes")
    frames_are_images = True

    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        pixels = inputs.get("pixel_values")
        if pixels is None:
            return [], []
        if pixels.ndim != 5 or inputs.get("image_sizes") is None:
            raise InputError("LLaVA 1.6 needs 5-dimensional pixel_values and image_sizes; pass its processor's output.")
        sizes = [(int(height), int(width)) for height, width in inputs["image_sizes"].tolist()]
        lengths = [self.geometry.tokens_per_frame(width, height) for height, width in sizes]
        images = locate(ids, start, self.model.config.image_token_id, lengths)
        alike = groupby(images, lambda image: sizes[image.number])
        groups = [run for _, of_one_size in alike for run in runs(of_one_size, _LONGEST_LABEL)]
        rows_with_video = {group[0].row for group in groups if len(group) > 1}
        clips, fixed = [], []
        for group in groups:
            numbers, (row, *_), columns = zip(*group, strict=True)
            tiles, (height, width) = pixels[numbers[0] : numbers[-1] + 1], sizes[numbers[0]]
            extra = {"tiles": tiles, "size": (height, width), "options": self._options(inputs)}
            clip = PromptVideo(row, np.stack(columns), tiles[:, 0], self.geometry.grids(width, height), extra)
            if len(group) == 1 and row in rows_with_video:  # a still image beside a video
                fixed.append(FixedEmbeddings(row, columns[0], self.encode(clip, [0])[0]))
            else:
                clips.append(clip)
        return clips, fixed

    def encode(self, clip: PromptVideo, frames: Sequence[int]) -> Tensor:
        tiles, sizes = self._to_tower(clip.extra["tiles"], frames), np.array([clip.extra["size"]] * len(frames))
        output = self.base.get_image_features(tiles, sizes, return_dict=True, **clip.extra["options"])
        return flat(output.pooler_output).reshape(len(frames), clip.columns.shape[1], -1)


def _geometry(config: Mapping[str, Any]) -> Geometry:
    tilings = tuple((int(height), int(width)) for height, width in config.get("image_grid_pinpoints") or _TILINGS)
    shape = square_shape(config, lambda patches: patches)
    shape |= {"pass_flops": 389e9, "pass_tokens": shape["side"] ** 2}
    return TiledGeometry("llava_next", tilings=tilings, **CLIP_PIXELS, **shape)


_VICUNA = _geometry({"text_config": {"max_position_embeddings": 4096}, "vision_config": CLIP_VISION})
_MISTRAL = replace(_VICUNA, kv_heads=8, context=32768)
FAMILY = Family(
    "llava_next",
    "LLaVA 1.6",
    _geometry,
    LlavaNextAdapter,
    (
        KnownModel("llava-1.6-vicuna-7b", "llava-hf/llava-v1.6-vicuna-7b-hf", r"llava-v?1\.6-vicuna-7b", _VICUNA),
        KnownModel("llava-1.6-mistral-7b", "llava-hf/llava-v1.6-mistral-7b-hf", r"llava-v?1\.6-mistral-7b", _MISTRAL),
    ),
)
