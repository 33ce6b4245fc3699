"""A vision tower that recomputes only the patches whose pixels changed, after DyLLM (arXiv 2603.08026).

Every other patch takes the keys, values and output of the last frame in which it was computed. Each layer runs once,
on the computed patches of all frames together.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salicache.tensors import upload

_CHANGE = 0.035  # of full scale, in a patch's mean absolute difference
_MOST_SHARE = 0.5  # a frame in which more has changed is encoded whole
_REFRESH = 4  # so is one frame in this many, since a patch's features also depend on the rest of its frame


def changed_patches(thumbnails: NDArray[np.float32], side: int) -> NDArray[np.bool_]:
    """(frames, side²): what to compute, from (frames, 3, size, size). A patch is compared with its last computation."""
    computed = np.ones((len(thumbnails), side, side), bool)
    reference, size, since_whole = thumbnails[0], thumbnails.shape[-1], 0
    patch_of = np.arange(size) * side // size
    for frame, now in enumerate(thumbnails[1:], 1):
        difference = cv2.resize(np.abs(now - reference).max(0), (side, side), interpolation=cv2.INTER_AREA)
        changed = cv2.dilate((difference > _CHANGE).astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        changed.flat[difference.argmax()] = True  # the plan found something new here
        since_whole += 1
        if since_whole < _REFRESH and changed.mean() <= _MOST_SHARE:
            computed[frame], reference = changed, np.where(changed[patch_of][:, patch_of], now, reference)
        else:
            reference, since_whole = now, 0
    return computed.reshape(len(thumbnails), -1)


def run(
    layers: Sequence[Any], patches: Tensor, thumbnails: NDArray[np.float32], head: Callable[[Tensor], Tensor]
) -> Tensor:
    """SigLIP's `layers`, then a `head` that takes each patch alone, on (frames, patches, hidden) embeddings."""
    frames, count, _ = patches.shape
    computed = changed_patches(thumbnails, math.isqrt(count))
    whole = computed.all(1)
    # The rows that are computed: all of the whole frames', then the changed patches of the others.
    order = np.argsort(~whole, kind="stable")
    places = (order[:, None] * count + np.arange(count))[computed[order]]
    row_of = np.zeros(frames * count, np.int64)
    row_of[places] = np.arange(len(places))
    latest = np.maximum.accumulate(np.arange(frames)[:, None] * computed)
    sources = row_of[latest * count + np.arange(count)]  # (frames, patches): the row that stands for each
    # Queries are padded to the longest partial frame's by repeating a row.
    split, lengths = int(whole.sum()) * count, computed[~whole].sum(1)
    slots = np.arange(lengths.max(initial=0))
    padded = split + (np.cumsum(lengths) - lengths)[:, None] + np.minimum(slots, lengths[:, None] - 1)
    indices = (places, sources, sources[~whole], padded, np.flatnonzero(slots < lengths[:, None]))
    taken, everything, context, queries, real = (upload(each, patches.device) for each in indices)

    hidden = patches.flatten(0, 1)[taken]
    for layer in layers:
        attention, normed = layer.self_attn, layer.layer_norm1(hidden)
        query, key, value = (project(normed) for project in (attention.q_proj, attention.k_proj, attention.v_proj))
        mixed = _attend(attention, *(each[:split].unflatten(0, (-1, count)) for each in (query, key, value)))
        if len(lengths):
            partly = _attend(attention, _rows(query, queries), _rows(key, context), _rows(value, context))
            mixed = torch.cat([mixed, _rows(partly, real)])
        hidden = hidden + attention.out_proj(mixed)
        hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
    return _rows(head(hidden), everything)


def _rows(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.index_select(0, indices.flatten()).view(*indices.shape, -1)


def _attend(attention: Any, *states: Tensor) -> Tensor:
    """From queries, keys and values as (frames, length, hidden) to (frames × length, hidden)."""
    query, key, value = (each.unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for each in states)
    mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=attention.scale)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)
