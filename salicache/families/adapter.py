"""What an adapter provides: where a prompt's videos are, and their features. torch is imported only on use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from salicache.errors import InputError
from salicache.geometry import Geometry, Grid
from salicache.options import Options

if TYPE_CHECKING:
    from torch import Tensor

Ids = NDArray[np.int64]


class Picture(NamedTuple):
    """Where the tokens of one image or video are in a batch of prompts."""

    number: int  # among the pictures of its kind that the processor gave
    row: int
    columns: Ids  # counted from the first that is not cached


@dataclass(frozen=True, eq=False)
class PromptVideo:
    """A video in a prompt."""

    row: int
    columns: Ids  # (frames, tokens a frame): where its placeholders are
    pixels: Tensor  # (frames × frames a token, 3, h, w): the model's view of each whole frame
    grids: tuple[Grid, ...]
    extra: Mapping[str, Any] = field(default_factory=dict)  # what else `encode` needs


@dataclass(frozen=True, eq=False)
class FixedEmbeddings:
    """Embeddings that are never pruned: still images and separators."""

    row: int
    columns: Ids
    features: Tensor  # (tokens, hidden)


class Adapter(ABC):
    """Reads a stock processor's output through the stock model's own feature methods."""

    media_keys: tuple[str, ...]  # the processor's outputs that carry pictures
    option_keys = ("vision_feature_layer", "vision_feature_select_strategy")
    frames_are_images = False
    has_position_axes = False  # M-RoPE: time, row and column

    def __init__(self, model: Any, geometry: Geometry) -> None:
        self.model = model
        self.base = model.model
        self.language_model, self.tower = self.base.get_decoder(), self.base.get_encoder("image")
        self.geometry = geometry

    @property
    def visual_token_ids(self) -> list[int]:
        names = ("image_token_id", "video_token_id")
        return [token for name in names if (token := getattr(self.model.config, name, None)) is not None]

    def stand_in(self, width: int, height: int, grids: Sequence[Grid]) -> tuple[tuple[int, int], dict[str, Any]]:
        """The least size of frame, and the processor's options, that lay a prompt out as such frames do."""
        return ((width, height) if self.frames_are_images else (8, 8)), {}

    def embed(self, ids: Tensor) -> Tensor:
        """The embeddings of token ids, as wide as the features that `encode` gives."""
        embeddings: Tensor = self.model.get_input_embeddings()(ids)
        return embeddings

    def split(self, embeddings: Tensor, ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The language model's `inputs_embeds`, and its further arguments."""
        return embeddings, {}

    def positions(self, ids: Ids, start: int, attended: NDArray[np.bool_], inputs: Mapping[str, Any]) -> Tensor:
        """M-RoPE positions (axes, batch, length) of the columns from `start` on, counted from 0 there."""
        raise NotImplementedError

    @abstractmethod
    def find(self, ids: Ids, start: int, inputs: Mapping[str, Any]) -> tuple[list[PromptVideo], list[FixedEmbeddings]]:
        """The pictures of a (batch, length) prompt whose first `start` columns are already cached."""

    @abstractmethod
    def encode(self, clip: PromptVideo, frames: Sequence[int]) -> Tensor:
        """The vision tower's features for these frames: (frames, tokens a frame, hidden)."""

    def encode_changes(self, clip: PromptVideo, frames: Sequence[int], thumbnails: NDArray[np.float32]) -> Tensor:
        """The features of `encode`, computed from only the patches that changed; see `salicache.partial_tower`."""
        raise NotImplementedError

    @classmethod
    def check(cls, options: Options) -> None:
        if options.partial_tower and cls.encode_changes is Adapter.encode_changes:
            raise InputError("partial_tower works with LLaVA-OneVision and SmolVLM2 only; leave it off for this model.")

    def _options(self, inputs: Mapping[str, Any], *more: str) -> dict[str, Any]:
        return {key: inputs[key] for key in (*self.option_keys, *more) if inputs.get(key) is not None}

    def _to_tower(self, pixels: Tensor, frames: Sequence[int] | None = None) -> Tensor:
        return (pixels if frames is None else take(pixels, frames)).to(self.model.device, self.model.dtype)


def take(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    import torch

    return tensor if len(indices) == len(tensor) else torch.stack([tensor[index] for index in indices])


def flat(parts: Tensor | Sequence[Tensor]) -> Tensor:
    """(tokens, hidden) from a feature method's output, whose nesting differs between transformers releases."""
    import torch

    return parts.flatten(0, -2) if isinstance(parts, torch.Tensor) else torch.cat([p.flatten(0, -2) for p in parts])


def locate(ids: Ids, start: int, token: int, lengths: Sequence[int]) -> list[Picture]:
    """Finds the placeholders of pictures with these numbers of tokens, and gives those from column `start` on.

    A follow-up may bring all of the chat's pictures, or only the new ones.
    """
    rows, columns = np.nonzero(ids == token)
    if len(rows) != sum(lengths):
        rows, columns = rows[columns >= start], columns[columns >= start]
    if len(rows) != sum(lengths):
        raise InputError(
            f"The prompt has {len(rows)} placeholders for {sum(lengths)} visual tokens; "
            "pass the output of the model's own processor, untruncated."
        )
    spans, columns = enumerate(pairwise(accumulate(lengths, initial=0))), columns - start
    return [Picture(at, int(rows[low]), columns[low:high]) for at, (low, high) in spans if columns[low] >= 0]


def runs(images: Iterable[Picture], longest_label: int) -> list[list[Picture]]:
    """Groups the images that follow one another in a row, with at most this many tokens between two."""
    groups: list[list[Picture]] = []
    for image in images:
        last = groups[-1][-1] if groups else None
        follows = last and (last.number + 1, last.row) == (image.number, image.row)
        if last and follows and image.columns[0] - last.columns[-1] <= longest_label + 1:
            groups[-1].append(image)
        else:
            groups.append([image])
    return groups
