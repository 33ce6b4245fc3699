"""LLaVA-OneVision: as LLaVA-NeXT-Video, with one newline after each video."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.families.adapter import FixedEmbeddings, Ids, PromptVideo
from salicache.families.family import Family, KnownModel, VllmSupport, square_shape
from salicache.families.llava_next_video import NextVideoAdapter
from salicache.geometry import Geometry

if TYPE_CHECKING:
    from torch import Tensor


class OneVisionAdapter(NextVideoAdapter):
    image_keys = ("batch_num_images", "vision_aspect_ratio")
    media_keys = (*NextVideoAdapter.media_keys, "image_sizes_videos", *image_keys)

    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        clips, stills = super().find(ids, start, inputs)
        newline = self.base.image_newline[None]
        return clips, stills + [FixedEmbeddings(clip.row, clip.columns[-1, -1:] + 1, newline) for clip in clips]

    def encode_changes(self, clip: PromptVideo, frames: Sequence[int], thumbnails: NDArray[np.float32]) -> Tensor:
        from salicache import partial_tower
        from salicache.tensors import ResizingChannelsLast

        layer, strategy = (clip.extra.get(key, getattr(self.model.config, key)) for key in self.option_keys)
        if not isinstance(layer, int) or strategy != "full":
            raise InputError("partial_tower needs one vision_feature_layer and all of its patches; leave it off.")
        tower = getattr(self.tower, "vision_model", self.tower)
        layers = tower.encoder.layers[: layer % (len(tower.encoder.layers) + 1)]
        patches = tower.embeddings(self._to_tower(clip.pixels, frames))
        features = partial_tower.run(layers, patches, thumbnails, self.base.multi_modal_projector)
        with ResizingChannelsLast():
            pooled: Tensor = self.base.apply_pooling(features)
        return pooled


def _geometry(config: Mapping[str, Any]) -> Geometry:
    shape = square_shape(config, lambda patches: math.ceil(patches / 2))
    return Geometry("llava_onevision", markers_per_video=1, pass_flops=667e9, pass_tokens=729, **shape)


_TEXT = {"num_hidden_layers": 28, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 32768}
_7B = _geometry({"text_config": _TEXT, "vision_config": {"image_size": 384, "patch_size": 14}})
_SMALL = replace(_7B, layers=24, kv_heads=2, head_dim=64)
FAMILY = Family(
    "llava_onevision",
    "LLaVA-OneVision",
    _geometry,
    OneVisionAdapter,
    (
        KnownModel("llava-onevision-7b", "llava-hf/llava-onevision-qwen2-7b-ov-hf", "llava-onevision-(qwen2-)?7b", _7B),
        KnownModel("llava-onevision-0.5b", "llava-hf/llava-onevision-qwen2-0.5b-ov-hf", r"onevision.*0\.5b", _SMALL),
    ),
    VllmSupport("LlavaOnevision", "SaliCacheLlavaOnevision"),
)
