"""SmolVLM2: each frame is a run of image placeholders, after a timestamp in plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.families.adapter import Adapter, FixedEmbeddings, Ids, Picture, PromptVideo, flat, locate, runs, take
from salicache.families.family import Family, KnownModel, square_shape
from salicache.geometry import Geometry, Grid

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_LABEL = 28  # tokens between two frames of a video; a new video opens with a longer sentence


class SmolVLMAdapter(Adapter):
    media_keys = ("pixel_values", "pixel_attention_mask")

    def stand_in(self, width: int, height: int, grids: Sequence[Grid]) -> tuple[tuple[int, int], dict[str, Any]]:
        return (8, 8), {"size": {"longest_edge": self.geometry.image_size}}

    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        if inputs.get("pixel_values") is None:
            return [], []
        pixels = inputs["pixel_values"].flatten(0, 1)
        masks = None if inputs.get("pixel_attention_mask") is None else inputs["pixel_attention_mask"].flatten(0, 1)
        real = np.flatnonzero(pixels.flatten(1).any(1).bool().cpu().numpy())  # the processor pads with zero images
        if not len(real):
            raise InputError("pixel_values holds only padding; pass the output of the model's own processor.")
        grid, token = Grid(self.geometry.side, self.geometry.side), self.model.config.image_token_id
        images = locate(ids, start, token, [grid.tokens] * len(real))

        def clip(run: list[Picture]) -> PromptVideo:
            numbers, columns = [int(real[image.number]) for image in run], np.stack([image.columns for image in run])
            extra = {"masks": None if masks is None else take(masks, numbers)}
            return PromptVideo(run[0].row, columns, take(pixels, numbers), (grid,), extra)

        starts = [_frame_starts(row, np.flatnonzero(row == token)[:: grid.tokens]) - start for row in ids]
        frames = [image for image in images if image.columns[0] in starts[image.row]]
        stills = [image for image in images if image.columns[0] not in starts[image.row]]
        features = list(self.encode(clip(stills), range(len(stills)))) if stills else []
        fixed = [FixedEmbeddings(image.row, image.columns, each) for image, each in zip(stills, features, strict=True)]
        return [clip(run) for run in runs(frames, _LONGEST_LABEL)], fixed

    def encode(self, clip: PromptVideo, frames: Sequence[int]) -> Tensor:
        pixels, masks = self._to_tower(clip.pixels, frames), clip.extra["masks"]
        masks = None if masks is None else take(masks, frames).to(pixels.device)[None]
        output = self.base.get_image_features(pixels[None], masks, return_dict=True)
        return flat(output.pooler_output).reshape(len(frames), clip.columns.shape[1], -1)

    def encode_changes(self, clip: PromptVideo, frames: Sequence[int], thumbnails: NDArray[np.float32]) -> Tensor:
        from salicache import partial_tower

        if clip.extra["masks"] is not None and not clip.extra["masks"].all():
            return self.encode(clip, frames)
        pixels, tower = self._to_tower(clip.pixels, frames), self.tower
        everywhere = pixels.new_ones((len(pixels), *(edge // tower.patch_size for edge in pixels.shape[2:]))).bool()
        patches = tower.embeddings(pixel_values=pixels, patch_attention_mask=everywhere)
        features: Tensor = self.base.connector(
            partial_tower.run(tower.encoder.layers, patches, thumbnails, tower.post_layernorm)
        )
        return features


def _frame_starts(ids: Ids, starts: Ids) -> Ids:
    """Of the columns where one prompt's pictures start, those of video frames and not of tiles, without a tokenizer.

    A frame follows "MM:SS:" and two markers, so the same colon stands 3 and 6 tokens before it. With no timestamps
    at all, several pictures that open with the same marker are whole ones, and are taken for frames.
    """
    stamped = (starts >= 8) & (ids[np.maximum(starts - 3, 0)] == ids[np.maximum(starts - 6, 0)])
    stamped &= ids[np.maximum(starts - 3, 0)] != ids[np.maximum(starts - 4, 0)]  # not padding, nor placeholders
    are_whole = len(starts) > 1 and len(set(ids[starts - 1])) == 1
    return starts if are_whole and not stamped.any() else starts[stamped]


def _geometry(config: Mapping[str, Any]) -> Geometry:
    shape = square_shape(config, lambda patches: patches // config.get("scale_factor", 2))
    shape |= {"pass_flops": 215e9, "pass_tokens": shape["side"] ** 2}
    return Geometry("smolvlm", markers_per_frame=13, row_end_weight=1.8, **shape)


_TEXT = {"num_hidden_layers": 30, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 8192}
_256M = _geometry({"text_config": _TEXT, "vision_config": {"image_size": 512, "patch_size": 16}, "scale_factor": 4})
FAMILY = Family(
    "smolvlm",
    "SmolVLM2",
    _geometry,
    SmolVLMAdapter,
    (KnownModel("smolvlm2-256m", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "smolvlm2-256m", _256M),),
)
