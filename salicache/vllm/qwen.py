"""Pruning subclasses of vLLM's Qwen-VL models. `mrope` says how their tokens keep their positions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salicache.errors import InputError
from salicache.families import model_geometry
from salicache.geometry import Grid
from salicache.vllm import base, mrope, pruning
from salicache.vllm.base import FIELDS, PIXELS, videos_in
from salicache.vllm.mrope import AXES, CHANNELS, VideoPlacement
from salicache.vllm.settings import VideoBudget

_PLACED = ("salicache_tokens", "salicache_offsets")  # the fields of VideoPlacement
_MOST_GROUPS = 384  # that vLLM samples
_RELIED_ON: dict[str, list[Any]] = {
    "ForConditionalGeneration": [
        ("_process_video_input", "video_input"),
        ("_process_image_input", "image_input"),
        ("embed_input_ids", "multimodal_embeddings", "is_multimodal"),
        ("get_mrope_input_positions", "input_tokens", "mm_features"),
        ("forward", "input_ids", "positions"),
    ]
}


def _placed(item: Any) -> VideoPlacement:
    return VideoPlacement(*(item[name].data[0] for name in _PLACED))


def _frames(video: Any) -> Any:
    return video[0] if isinstance(video, tuple) else video


class _QwenInfo:
    def get_mm_max_tokens_per_item(self: Any, seq_len: int, mm_counts: Mapping[str, int]) -> dict[str, int]:
        """The largest item sizes, with a video's markers, which pass through the encoder's cache too."""
        stock: Any = super()
        most = dict(stock.get_mm_max_tokens_per_item(seq_len, mm_counts))
        most["video"] += model_geometry(self.get_hf_config()).markers_per_frame * _MOST_GROUPS
        return most


class _QwenDummyInputs:
    """The video for vLLM's memory profile: one pair of the largest frames, the most that the tower takes at a time."""


class _QwenProcessor(base.ProcessorMixin):
    _fields = (*FIELDS, *_PLACED)

    def _as_bytes(self, videos: Any) -> Any:
        return videos if all(pruning.interleaved(_frames(each)) is not None for each in videos.get_all()) else None

    def _plan(self, outputs: Any, budget: VideoBudget, as_bytes: Any) -> list[tuple[Tensor, ...]]:
        geometry: Any = self._salicache.geometry
        config, shapes, merge = self.info.get_hf_config(), outputs["video_grid_thw"].tolist(), geometry.merge
        if outputs[PIXELS].shape[1] * merge**2 != 3 * geometry.frames_per_token * geometry.image_size**2:
            raise InputError("The processed patches do not fit the model; leave their size to it.")
        planned: list[tuple[Tensor, ...]] = []
        for number, patches in enumerate(outputs[PIXELS].split(np.prod(shapes, 1).tolist())):
            groups, high, wide = shapes[number]
            grid, time_step = Grid(high // merge, wide // merge), 1.0
            if "timestamps" in outputs:
                placeholder = self._labelled([grid.tokens] * groups, outputs["timestamps"][number])
            else:
                placeholder = [config.video_token_id] * (groups * grid.tokens)
                seconds = float(outputs["second_per_grid_ts"][number]) if "second_per_grid_ts" in outputs else 1.0
                time_step = seconds * config.vision_config.tokens_per_second
            # Putting patches together again takes longer than the plan, so it reads the frames that they were cut from.
            frames = None if as_bytes is None else _frames(as_bytes.get(number))
            if frames is None or len(frames) != groups * geometry.frames_per_token:
                frames = geometry.frames_of(patches, grid)
                if patches.dtype == torch.uint8 or self._model_normalises:
                    frames = frames.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
            plan = partial(mrope.plan, patches, grid, placeholder, config.video_token_id, time_step)
            video, placed = plan(geometry, budget, frames, None if as_bytes is None else self._levels)
            planned.append((*video, *placed))
        return planned

    def _labelled(self: Any, counts: list[int], times_s: Any) -> list[int]:
        config = self.info.get_hf_config()
        ids = {
            f"{name}_token_id": getattr(config, f"{name}_token_id") for name in ("vision_start", "vision_end", "video")
        }
        details = self.get_video_repl(
            tokens_per_frame=counts, timestamps=times_s, tokenizer=self.info.get_tokenizer(), **ids
        )
        return list(details.full)

    def _markers(self, item: Any) -> int:
        return _placed(item).markers


class _QwenModel(base.ModelMixin):
    def _start_pruning(self, vllm_config: Any, family: str) -> None:
        speculation = getattr(vllm_config.speculative_config, "method", "ngram")
        for refused, what in (
            (vllm_config.model_config.multimodal_config.is_multimodal_pruning_enabled(), "--video-pruning-rate"),
            (vllm_config.parallel_config.pipeline_parallel_size > 1, "pipeline parallelism"),
            (getattr(vllm_config.parallel_config, "use_ubatching", False), "microbatches"),
            (getattr(vllm_config.compilation_config, "cudagraph_mm_encoder", False), "cudagraph_mm_encoder"),
            (not str(speculation).startswith(("ngram", "suffix")), "a draft model"),
        ):
            if refused:
                raise InputError(f"salicache cannot prune Qwen-VL with {what}; turn that off.")
        super()._start_pruning(vllm_config, family)
        self._offsets = torch.zeros(vllm_config.scheduler_config.max_num_batched_tokens, AXES, dtype=torch.long)

    def _parse_and_validate_video_input(self, **kwargs: Any) -> list[list[Tensor]] | None:
        if (videos := videos_in(kwargs, _QwenProcessor._fields)) is None:
            return None
        return [[*video, shape] for video, shape in zip(videos, kwargs["video_grid_thw"], strict=True)]

    def _process_video_input(self: Any, video_input: list[list[Tensor]]) -> list[Tensor]:
        stock: Any = super()

        def tower(shape: list[int], patches: Tensor) -> Tensor:
            grid = torch.tensor([[len(patches), *shape[1:]]], device="cpu")
            inputs = {"type": PIXELS, PIXELS: patches.flatten(0, 1), "video_grid_thw": grid}
            features: Tensor = stock._process_video_input(inputs)[0]
            return features

        rest = self.language_model.embed_input_ids, self._offsets.device, self._salicache.budget.options
        return [
            mrope.embed(
                pruning.PlannedVideo(*video[: len(FIELDS)]),
                VideoPlacement(*video[len(FIELDS) :]),
                partial(tower, shape.tolist()),
                *rest,
                self._salicache.geometry.hidden,
            )
            for *video, shape in video_input
        ]

    def _process_image_input(self, image_input: Any) -> tuple[Tensor, ...]:
        stock: Any = super()
        return tuple(torch.nn.functional.pad(each, (0, CHANNELS)) for each in stock._process_image_input(image_input))

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        stock: Any = super()
        others = [each for each in mm_features if each.modality != "video"]
        videos = [(each.mm_position, _placed(each.data)) for each in mm_features if each.modality == "video"]
        as_text = stock.get_mrope_input_positions(input_tokens, others)[0]
        positions = mrope.with_videos(as_text, [(at.offset, at.length, placed.span) for at, placed in videos])
        return positions, int(positions.max()) + 1 - len(input_tokens)

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Any:
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            self._offsets[: len(input_ids)][is_multimodal] = mrope.offsets_of(multimodal_embeddings)
            multimodal_embeddings = [each[:, :-CHANNELS] for each in multimodal_embeddings]
        stock: Any = super()
        return stock.embed_input_ids(input_ids, multimodal_embeddings, is_multimodal=is_multimodal)

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs the model with the true positions, written in place since a CUDA graph reads a fixed address."""
        offsets = self._offsets[: positions.shape[-1]]
        positions += offsets.T
        offsets.zero_()
        stock: Any = super()
        return stock.forward(input_ids, positions, *args, **kwargs)


pruning_model = partial(base.pruning_model, (_QwenInfo, _QwenDummyInputs, _QwenProcessor, _QwenModel), _RELIED_ON)
