"""LLaVA-NeXT-Video: a video is one run of placeholders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from salicache.families.adapter import Adapter, FixedEmbeddings, Ids, PromptVideo, flat, locate
from salicache.families.family import CLIP_PIXELS, CLIP_VISION, Family, KnownModel, VllmSupport, square_shape
from salicache.geometry import Geometry, Grid

if TYPE_CHECKING:
    from torch import Tensor


class NextVideoAdapter(Adapter):
    media_keys: tuple[str, ...] = ("pixel_values", "image_sizes", "pixel_values_videos")
    image_keys: tuple[str, ...] = ()  # what else the features of a still image depend on

    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        clips, stills, config = [], [], self.model.config
        if (videos := inputs.get("pixel_values_videos")) is not None:
            grid = Grid(self.geometry.side, self.geometry.side)
            lengths = [len(video) * grid.tokens + self.geometry.markers_per_video for video in videos]
            for number, row, columns in locate(ids, start, config.video_token_id, lengths):
                columns = columns[: len(videos[number]) * grid.tokens].reshape(-1, grid.tokens)
                clips.append(PromptVideo(row, columns, videos[number], (grid,), self._options(inputs)))
        if inputs.get("pixel_values") is not None:
            pixels, options = self._to_tower(inputs["pixel_values"]), self._options(inputs, *self.image_keys)
            images = self.base.get_image_features(pixels, inputs["image_sizes"], return_dict=True, **options)
            found = locate(ids, start, config.image_token_id, list(map(len, images.pooler_output)))
            stills = [FixedEmbeddings(row, columns, images.pooler_output[number]) for number, row, columns in found]
        return clips, stills

    def encode(self, clip: PromptVideo, frames: Sequence[int]) -> Tensor:
        from salicache.tensors import ResizingChannelsLast

        pixels = self._to_tower(clip.pixels, frames)[None]
        with ResizingChannelsLast():
            features = flat(self.base.get_video_features(pixels, return_dict=True, **clip.extra).pooler_output)
        tokens = clip.columns.shape[1]
        return features[: len(frames) * tokens].reshape(len(frames), tokens, -1)  # without a closing newline, if any


def _geometry(config: Mapping[str, Any]) -> Geometry:
    shape = square_shape(config, lambda patches: patches // config.get("spatial_pool_stride", 2))
    return Geometry("llava_next_video", centre_crop=True, pass_flops=371e9, pass_tokens=576, **CLIP_PIXELS, **shape)


_7B = _geometry({"text_config": {"max_position_embeddings": 10240}, "vision_config": CLIP_VISION})
FAMILY = Family(
    "llava_next_video",
    "LLaVA-NeXT-Video",
    _geometry,
    NextVideoAdapter,
    (KnownModel("llava-next-video-7b", "llava-hf/LLaVA-NeXT-Video-7B-hf", "llava-next-video-7b", _7B),),
    VllmSupport("LlavaNextVideo", "SaliCacheLlavaNextVideo"),
)
