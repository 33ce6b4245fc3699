"""Qwen2.5-VL: each video has its own grid, a token spans two frames, and positions have three axes (M-RoPE)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.families.adapter import Adapter, FixedEmbeddings, Ids, Picture, PromptVideo, flat, locate, take
from salicache.families.family import CLIP_PIXELS, Family, KnownModel, VllmSupport, text_shape
from salicache.geometry import Geometry, Grid

if TYPE_CHECKING:
    from torch import Tensor

_MOST_ELONGATED = 200  # the processors refuse more
_FRAME_TOKENS = 768  # the default of `max_video_tokens`
_KINDS = {"image": "pixel_values", "video": "pixel_values_videos"}  # in the order of their `mm_token_type_ids`


@dataclass(frozen=True)
class QwenGeometry(Geometry):
    """Qwen-VL's token layout, in which frames keep their shape. `image_size` and `pass_flops` are of one token."""

    merge: int = 2  # patches along a token's edge
    pixels: tuple[int, int] = field(default=(3136, 12845056), compare=False)  # the least and most, as released
    frame_tokens: int | None = field(default=None, compare=False)  # the most, where Qwen3-VL's processor caps them
    attention_flops: float = field(default=0.0, compare=False)  # for each pair of a frame's tokens

    def input_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        return self._within(width, height, *self.pixels)

    def _within(self, width: int, height: int, least: float, most: float) -> tuple[int, int]:
        if max(width, height) > _MOST_ELONGATED * min(width, height):
            raise InputError(f"Frames of {width}×{height} are too narrow for Qwen-VL; crop or pad them.")
        unit = self.image_size
        across, down = round(width / unit), round(height / unit)
        if across * down * unit**2 > most:
            shrink = math.sqrt(width * height / most)
            across, down = (max(1, math.floor(edge / shrink / unit)) for edge in (width, height))
        elif across * down * unit**2 < least:
            grow = math.sqrt(least / (width * height))
            across, down = (math.ceil(edge * grow / unit) for edge in (width, height))
        return across * unit, down * unit

    def grids(self, width: int, height: int, frames: int = 1) -> tuple[Grid, ...]:
        width, height = self.input_size(width, height, frames)
        return (Grid(height // self.image_size, width // self.image_size),)

    def positions(self, width: int, height: int, frames: int) -> int:
        """The fewest positions that an unpruned video spans; its time axis also advances by its seconds."""
        return max(self.input_size(width, height, frames)) // self.image_size + self.markers_per_video

    def tower_flops(self, tokens: int) -> float:
        return tokens * (self.pass_flops + tokens * self.attention_flops)

    def frames_of(self, patches: Tensor, grid: Grid) -> Tensor:
        """(frames, 3, h, w) from a processor's flattened patches."""
        merge, edge = self.merge, self.image_size // self.merge
        cells = patches.reshape(-1, grid.rows, grid.columns, merge, merge, 3, self.frames_per_token, edge, edge)
        return cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(
            -1, 3, grid.rows * merge * edge, grid.columns * merge * edge
        )


class QwenAdapter(Adapter):
    media_keys = (*_KINDS.values(), "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "mm_token_type_ids")
    has_position_axes = True
    geometry: QwenGeometry

    def stand_in(self, width: int, height: int, grids: Sequence[Grid]) -> tuple[tuple[int, int], dict[str, Any]]:
        unit = self.geometry.image_size
        return (grids[0].columns * unit, grids[0].rows * unit), {"do_resize": False}

    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        clips, fixed, merge = [], [], self.geometry.merge
        for (_, row, columns), (groups, high, wide), patches in self._new("video", ids, start, inputs):
            grid, extra = Grid(high // merge, wide // merge), {"patches": patches.unflatten(0, (groups, -1))}
            frames = self.geometry.frames_of(patches, grid)
            clips.append(PromptVideo(row, columns.reshape(groups, -1), frames, (grid,), extra))
        for (_, row, columns), shape, patches in self._new("image", ids, start, inputs):
            fixed.append(FixedEmbeddings(row, columns, self._features(patches, shape)))
        return clips, fixed

    def encode(self, clip: PromptVideo, frames: Sequence[int]) -> Tensor:
        grid, merge = clip.grids[0], self.geometry.merge
        patches = take(clip.extra["patches"], frames).flatten(0, 1)
        features = self._features(patches, [len(frames), grid.rows * merge, grid.columns * merge])
        return features.reshape(len(frames), grid.tokens, -1)

    def positions(self, ids: Ids, start: int, attended: NDArray[np.bool_], inputs: Mapping[str, Any]) -> Tensor:
        import torch

        new, media = torch.tensor(ids[:, start:]), {}
        kinds = torch.zeros_like(new)
        for type_id, kind in enumerate(_KINDS, 1):
            if numbers := [picture.number for picture, _, _ in self._new(kind, ids, start, inputs)]:
                kinds[new == getattr(self.model.config, f"{kind}_token_id")] = type_id
                media[f"{kind}_grid_thw"] = inputs[f"{kind}_grid_thw"].cpu()[numbers]
                if kind == "video" and inputs.get("second_per_grid_ts") is not None:
                    media["second_per_grid_ts"] = torch.as_tensor(inputs["second_per_grid_ts"]).cpu()[numbers]
        mask = torch.tensor(attended)
        mask[~mask.any(1), -1] = True  # the model cannot number an empty row
        found: Tensor = self.base.get_rope_index(new, mm_token_type_ids=kinds, attention_mask=mask, **media)[0]
        return found

    def _new(self, kind: str, ids: Ids, start: int, inputs: Mapping[str, Any]) -> list[tuple[Picture, Any, Tensor]]:
        """Each video or image that is not cached, with the shape of its grid of patches, and the patches."""
        patches, shapes = inputs.get(_KINDS[kind]), inputs.get(f"{kind}_grid_thw")
        if patches is None:
            return []
        if shapes is None or len(patches) != sum(map(math.prod, shapes := shapes.tolist())):
            raise InputError(f"Qwen-VL needs the {kind}_grid_thw of its pixels; pass its processor's output.")
        counts, token = list(map(math.prod, shapes)), getattr(self.model.config, f"{kind}_token_id")
        found, parts = locate(ids, start, token, [n // self.geometry.merge**2 for n in counts]), patches.split(counts)
        return [(picture, shapes[picture.number], parts[picture.number]) for picture in found]

    def _features(self, patches: Tensor, shape: list[int]) -> Tensor:
        import torch

        grid = torch.tensor([shape], device=self.model.device)
        output = self.base.get_video_features(self._to_tower(patches), grid, return_dict=True)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]  # Qwen3-VL has more than one
        return torch.cat(list(map(flat, levels)), -1)


def native_shape(config: Mapping[str, Any], mlp_matrices: int, wide_layers: int) -> dict[str, Any]:
    """The fields of `QwenGeometry` that a config gives. `wide_layers` of the tower attend to a whole frame."""
    vision = config["vision_config"]
    merge, width = vision.get("spatial_merge_size", 2), vision["hidden_size"]
    layer = 4 * width**2 + mlp_matrices * width * vision["intermediate_size"]
    merger = merge**2 * width * (merge**2 * width + vision["out_hidden_size"])
    mergers = 1 + len(vision.get("deepstack_visual_indexes") or ())
    return {
        **text_shape(config.get("text_config") or config),  # the first releases have it at the top
        "image_size": vision["patch_size"] * merge,
        "merge": merge,
        "frames_per_token": vision.get("temporal_patch_size", 2),
        "pass_flops": 2.0 * (merge**2 * vision["depth"] * layer + mergers * merger),
        "attention_flops": 4.0 * merge**4 * width * wide_layers,
    }


def with_processor(geometry: QwenGeometry, settings: Mapping[str, Any]) -> Geometry:
    least = settings.get("min_pixels") or settings["size"]["shortest_edge"]
    most = settings.get("max_pixels") or settings["size"]["longest_edge"]
    cap = int(settings.get("max_video_tokens") or _FRAME_TOKENS) if settings.get("cap_pixels_per_frame") else None
    return replace(geometry, pixels=(int(least), int(most)), frame_tokens=cap)


def _geometry(config: Mapping[str, Any]) -> Geometry:
    shape = native_shape(config, 3, len(config["vision_config"].get("fullatt_block_indexes", range(4))))
    return QwenGeometry("qwen2_5_vl", side=1, markers_per_video=2, **CLIP_PIXELS, **shape)


_TEXT = {"num_hidden_layers": 28, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 128000}
_VISION = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584, "patch_size": 14}
_7B = _geometry({"text_config": _TEXT, "vision_config": _VISION})
FAMILY = Family(
    "qwen2_5_vl",
    "Qwen2.5-VL",
    _geometry,
    QwenAdapter,
    (KnownModel("qwen2.5-vl-7b", "Qwen/Qwen2.5-VL-7B-Instruct", r"qwen2[._]5-vl-7b", _7B),),
    VllmSupport("Qwen2_5_VL", "SaliCacheQwen2_5_VL", "qwen2_vl", ("min_frames", "max_frames")),
    with_processor,
)
