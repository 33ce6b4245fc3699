"""Qwen3-VL: as Qwen2.5-VL, with a time before each pair of frames, and deepstack features for its first layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from salicache.families.family import Family, KnownModel, VllmSupport
from salicache.families.qwen2_5_vl import QwenAdapter, QwenGeometry, native_shape, with_processor
from salicache.geometry import Geometry

if TYPE_CHECKING:
    from torch import Tensor

_LABEL_TOKENS = 8  # of "<0.0 seconds>" and the markers around a pair; each further digit is one more
_PIXELS = (4096, 25165824)  # of a whole video, as released


class Qwen3Geometry(QwenGeometry):
    """Qwen3-VL's token layout. Its limits on pixels are for all frames together, so more frames make a coarser grid."""

    def input_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        if (shorter := min(width, height)) < self.image_size:
            width, height = (int(edge * (self.image_size / shorter)) for edge in (width, height))
        frames = self.groups(frames) * self.frames_per_token
        most = min(self.pixels[1] / frames, (self.frame_tokens or self.pixels[1]) * self.image_size**2)
        return self._within(width, height, self.pixels[0] / frames, most)

    def marker_tokens(self, frames: int, times_s: Sequence[float] = ()) -> int:
        return super().marker_tokens(frames) + sum(len(f"{time_s:.1f}") - len("0.0") for time_s in times_s)

    def positions(self, width: int, height: int, frames: int) -> int:
        groups = self.groups(frames)
        return groups * (max(self.input_size(width, height, frames)) // self.image_size) + self.marker_tokens(groups)


class Qwen3Adapter(QwenAdapter):
    """Qwen3-VL's adapter. A token's deepstack features follow its embedding in one vector, and are merged with it."""

    def embed(self, ids: Tensor) -> Tensor:
        import torch

        embeddings = super().embed(ids)
        levels = len(self.model.config.vision_config.deepstack_visual_indexes)
        return torch.nn.functional.pad(embeddings, (0, levels * embeddings.shape[-1]))

    def split(self, embeddings: Tensor, ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        own, *levels = embeddings.split(self.model.config.text_config.hidden_size, -1)
        visual = (ids == self.model.config.image_token_id) | (ids == self.model.config.video_token_id)
        at = visual.nonzero(as_tuple=True)
        return own.contiguous(), {"visual_pos_masks": visual, "deepstack_visual_embeds": [each[at] for each in levels]}


def _geometry(config: Mapping[str, Any]) -> Geometry:
    vision = config["vision_config"]
    shape = native_shape(config, 2, vision["depth"])
    shape |= {"markers_per_frame": _LABEL_TOKENS, "markers_per_video": 2}
    return Qwen3Geometry("qwen3_vl", side=1, hidden=vision["out_hidden_size"], pixels=_PIXELS, **shape)


_TEXT = {"num_hidden_layers": 36, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144}
_VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096, "patch_size": 16}
_8B = _geometry({"text_config": _TEXT, "vision_config": _VISION | {"deepstack_visual_indexes": [8, 16, 24]}})
FAMILY = Family(
    "qwen3_vl",
    "Qwen3-VL",
    _geometry,
    Qwen3Adapter,
    (KnownModel("qwen3-vl-8b", "Qwen/Qwen3-VL-8B-Instruct", "qwen3-vl-8b", _8B),),
    VllmSupport("Qwen3VL", "SaliCacheQwen3VL", "qwen3_vl", ("min_frames", "max_frames")),
    with_processor,
)
