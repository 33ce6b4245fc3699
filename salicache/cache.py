"""The layers of a pruned KV cache, which live in a stock `DynamicCache`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from salicache.errors import InputError
from salicache.packing import PackedBlock, pack, to_16_bits, unpack


@dataclass(eq=False)
class CacheLayout:
    """How a cache relates to the unpruned conversation. All of its layers share one."""

    dropped: int = 0  # columns of the conversation that the cache does not hold
    mask: Tensor | None = None  # (batch, the first columns); later columns, and all if None, are attended
    rope_deltas: Tensor | None = None  # (batch, 1), with M-RoPE: the next token's position less its column
    closed_gaps: Tensor | int = 0  # (batch, 1): the positions that were left out, so that a video fits the context
    floor: int = 0  # the cache cannot be cropped to less
    active: bool = False  # inside a call that knows all this
    packing: Sequence[tuple[int, Tensor]] = ()  # during a prefill: bits, and the (batch, tokens) columns that get them


class PrunedLayer(DynamicLayer):
    """One layer of a pruned cache: packed blocks, then plain `keys` and `values`.

    Blocks are not in the order of the prompt. Attention does not mind, since keys already carry their positions.
    """

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.layout = layout
        self.blocks: list[PackedBlock] = []
        self.owns_layout = False  # true of the first layer, so that the shared layout is changed once

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layout = self.layout
        if not layout.active and (layout.dropped or layout.mask is not None):
            raise InputError("This cache holds a pruned video; continue from it inside salicache.pruning(model).")
        if not (self.blocks or layout.packing):
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        new = torch.stack([key_states, value_states])
        states = self._with_history(new) if self.get_seq_length() else new
        if layout.packing:
            self._pack(new)
        else:
            new = to_16_bits(new)
            self.keys, self.values = (torch.cat([old, more], -2) for old, more in zip(self._plain(), new, strict=True))
        return states[0], states[1]

    def get_seq_length(self) -> int:
        return sum(block.tokens for block in self.blocks) + super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        """Shortens the layer. A negative number is how many tokens to remove; a positive one is the length to keep."""
        length = self.get_seq_length()
        surplus = -tokens_to_remove if tokens_to_remove <= 0 else length - tokens_to_remove
        if surplus <= 0:
            return
        if length - surplus < self.layout.floor:
            raise InputError(
                f"A pruned cache cannot be cropped to under {self.layout.floor} tokens; "
                "to ask several questions from one point, use copy.deepcopy(cache)."
            )
        self.keys, self.values = (states[..., :-surplus, :] for states in self._plain())

    def reset(self) -> None:
        self.keys = self.values = self.layout.mask = self.layout.rope_deltas = None
        self.is_initialized, self.blocks, self.layout.dropped, self.layout.floor = False, [], 0, 0
        self.layout.closed_gaps = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_rows(lambda tensor, axis: tensor.index_select(axis, beam_idx.to(tensor.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_rows(lambda tensor, axis: tensor.repeat_interleave(repeats, axis))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_rows(lambda tensor, axis: tensor[:, indices] if axis else tensor[indices])

    def _change_rows(self, change: Callable[[Tensor, int], Tensor]) -> None:
        if not self.get_seq_length():
            return
        self.keys, self.values = (change(states, 0) for states in self._plain())
        self.blocks = [block.map(lambda tensor: change(tensor, 1)) for block in self.blocks]
        for name in ("mask", "rope_deltas", "closed_gaps") if self.owns_layout else ():
            if isinstance(by_row := getattr(self.layout, name), Tensor):
                setattr(self.layout, name, change(by_row, 0))

    def _plain(self) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        return self.keys, self.values

    def _with_history(self, new: Tensor) -> Tensor:
        """Full-width states for this layer's attention, which are freed before the next layer's are made."""
        held = self.get_seq_length()
        states = new.new_empty((*new.shape[:3], held + new.shape[3], new.shape[4]))
        start = 0
        for block in self.blocks:
            unpack(block, states[..., start : start + block.tokens, :])
            start += block.tokens
        if start < held:
            states[0, ..., start:held, :], states[1, ..., start:held, :] = self._plain()
        states[..., held:, :] = new
        return states

    def _pack(self, new: Tensor) -> None:
        if super().get_seq_length():
            earlier = torch.stack(self._plain())
            self.blocks.append(PackedBlock(16, earlier.shape[3], earlier))
        for bits, columns in self.layout.packing:
            index = columns.to(new.device)[None, :, None, :, None].expand(2, -1, new.shape[2], -1, new.shape[4])
            self.blocks.append(pack(new.gather(3, index), bits))
        empty = to_16_bits(new[0, ..., :0, :])
        self.keys, self.values = empty.new_empty(empty.shape), empty.new_empty(empty.shape)


def layout_of(cache: Any) -> CacheLayout | None:
    layers = getattr(cache, "layers", None)
    return layers[0].layout if layers and isinstance(layers[0], PrunedLayer) else None


def adopt(cache: Any, layers: int) -> CacheLayout:
    """Give a stock cache pruned layers, in place, keeping what it holds."""
    if (layout := layout_of(cache)) is not None:
        return layout
    earlier: list[Any] = getattr(cache, "layers", [])
    if not isinstance(cache, DynamicCache) or cache.offloading or any(map(_has_slid, earlier)):
        raise InputError(
            f"Pruning needs a plain DynamicCache, not this {type(cache).__name__}; leave cache_implementation unset."
        )
    layout = CacheLayout()
    pruned: list[Any] = [PrunedLayer(layout) for _ in range(layers)]
    for old, new in zip(earlier, pruned, strict=False):
        if old.get_seq_length():
            new.update(old.keys, old.values)
    pruned[0].owns_layout = True
    cache.layers, cache.layer_class_to_replicate = pruned, None
    return layout


def _has_slid(layer: Any) -> bool:
    return bool(layer.get_seq_length() and layer.get_seq_length() != layer.keys.shape[-2])


def kv_bytes(cache: Any) -> int:
    """The bytes of a cache's own tensors, ranges included. It takes stock caches too."""
    total = 0
    for layer in cache.layers:
        packed = [tensor for block in getattr(layer, "blocks", ()) for tensor in block.tensors]
        total += sum(tensor.nbytes for tensor in (layer.keys, layer.values, *packed) if tensor is not None)
    return total


def kv_dtype(cache: Any) -> str:
    """The types that a cache holds, widest first, as in "bfloat16" or "float16+int8+int4"."""
    layer = cache.layers[0]
    widths = sorted({block.bits for block in getattr(layer, "blocks", ())} - {16}, reverse=True)
    return "+".join([str(layer.keys.dtype).removeprefix("torch."), *(f"int{bits}" for bits in widths)])
