"""`pruning`: attaches to a stock transformers model, and always comes off.

`generate` and the caller go on seeing the whole prompt. Only the language model gets the short one, with each token's
original position where the context allows, so stopping criteria, streamers, labels and the returned sequences behave as
they do without us.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from salicache.budget import CacheSizer
from salicache.cache import CacheLayout, adopt, kv_bytes, kv_dtype, layout_of
from salicache.errors import InputError
from salicache.families import adapter_for
from salicache.generation import GenerateCall, has_pictures, take_generation
from salicache.options import Options, resolve_options
from salicache.planning import Plan
from salicache.positions import close_gaps
from salicache.prompt import Prompts, PrunedPrompts, Pruner, shorten

_MARK = "_salicache_session"
_SPARE_CONTEXT = 16  # closer positions leave at least one part in this many of the context for what follows


@dataclass(frozen=True)
class Report:
    """One prefill. Token counts are of the videos; bytes are of the whole cache, and "before" is at 16 bits."""

    tokens_before: int
    tokens_after: int
    kv_bytes_before: int
    kv_bytes_after: int | None  # None where the call kept no cache
    kv_dtype: str | None
    plans: tuple[Plan, ...]
    kept: tuple[Tensor, ...]  # of each video, as `Selection.indices`
    positions: int  # how much of the model's context the conversation spans, at most


@contextmanager
def pruning(
    model: Any, keep: float | None = None, *, preset: str | Options | None = None, **changes: Any
) -> Iterator["Session"]:
    """Prune the videos of every `model.generate(...)` and `model(...)` inside the block.

    `changes` are fields of `Options`, such as `kv_budget="64MiB"`. The session's `report` describes the last prefill.
    """
    with attached(Pruner(adapter_for(model), resolve_options(preset, keep=keep, **changes))) as session:
        yield session


@contextmanager
def attached(pruner: Pruner, context: int | None = None) -> Iterator["Session"]:
    """`pruning` with a given pruner. `context` replaces the model's, as the positions that a prompt may span."""
    adapter = pruner.adapter
    if hasattr(adapter.base, _MARK):
        raise InputError("This model is already inside salicache.pruning; leave that block before starting another.")
    session = Session(pruner, context or adapter.geometry.context)
    generate, forward = adapter.model.generate, adapter.base.forward
    with (
        patch.object(adapter.base, _MARK, session, create=True),
        patch.object(adapter.model, "generate", wraps(generate)(partial(session._generate, generate))),
        patch.object(adapter.base, "forward", wraps(forward)(partial(session._forward, forward))),
        adapter.language_model.register_forward_pre_hook(session._extend, with_kwargs=True),
        adapter.language_model.rotary_emb.register_forward_pre_hook(session._rotate, with_kwargs=True),
    ):
        yield session


class _Call(threading.local):
    generation: GenerateCall | None = None
    positions: Tensor | None = None
    extras: dict[str, Any] | None = None  # for the language model


class Session:
    """What `pruning` yields: the `options` in force, and the `report` of the last prefill that held a video."""

    def __init__(self, pruner: Pruner, context: int) -> None:
        self.options, self._context = pruner.options, context
        self.report: Report | None = None
        self._pruner, self._adapter, self._call = pruner, pruner.adapter, _Call()
        parameters = inspect.signature(type(self._adapter.base).forward).parameters
        self._positional = list(parameters)[2:]  # after self and input_ids
        self._cache_key = "cache" if "cache" in parameters else "past_key_values"  # renamed after transformers 5.17

    def _generate(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._call.generation = take_generation(self._adapter, args, kwargs)
        try:
            return stock(*args, **kwargs)
        finally:
            self._call.generation = None

    def _extend(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | self._call.extras) if self._call.extras else None

    def _rotate(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives only the rotary embedding the true positions, since FlashAttention reads gaps as packed sequences."""
        if self._call.positions is None:
            return None
        positions = self._call.positions.to(args[0].device)
        return ((args[0], positions, *args[2:]), kwargs) if args[1:] else (args, {**kwargs, "position_ids": positions})

    def _forward(self, stock: Callable[..., Any], /, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        kwargs |= zip(self._positional, args, strict=False)
        generation, cache = self._call.generation, kwargs.get(self._cache_key)
        layout = layout_of(cache)
        if generation and generation.started and layout:
            assert input_ids is not None and cache is not None
            positions = self._positions(kwargs, input_ids, cache.get_seq_length() + layout.dropped, layout)
            mask = _extended(_history(layout, cache), None, input_ids.shape[1])
            return self._run(stock, layout, positions, {**kwargs, "input_ids": input_ids, "attention_mask": mask})

        media = {**kwargs, **(generation.media if generation else {})}
        if not (has_pictures(media) or layout or self.options.kv_budget or self.options.token_budget):
            return stock(input_ids=input_ids, **kwargs)
        mask = kwargs.get("attention_mask")
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise InputError("Pruning needs input_ids, not inputs_embeds; pass the processor's output.")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise InputError("Pruning needs a (batch, length) attention_mask, and cache_implementation left unset.")
        return self._prefill(stock, input_ids, kwargs, media)

    def _prefill(self, stock: Callable[..., Any], ids: Tensor, kwargs: dict[str, Any], media: dict[str, Any]) -> Any:
        generation, adapter = self._call.generation, self._adapter
        cache, layout = self._cache(kwargs, len(ids))
        held = 0 if cache is None else cache.get_seq_length()
        seen = held + layout.dropped
        if generation and generation.repeats_history and held:  # generate cut the history off at the cache's length
            ids = ids[:, layout.dropped :]
            if generation.ids.shape[1] <= seen:
                raise InputError(f"The cache has seen {seen} tokens; pass the whole chat, with something new after it.")
        copies = len(ids) // len(generation.ids) if generation else 1
        prompts, axes = self._prompts(ids[::copies], kwargs.get("attention_mask"), copies, media, seen if held else 0)

        ids = ids.to(adapter.model.device)
        embeddings = adapter.embed(ids)
        packed = bool(held and cache.layers[0].blocks)
        answer_tokens = generation.answer_tokens if generation else 0
        answer_tokens += self.options.reserve_tokens if prompts.clips else 0  # later turns spend the reserve
        element_bytes = 2 if packed else embeddings.element_size()
        sizes = (kv_bytes(cache), held * len(ids)) if held else (0, 0)
        sizer = CacheSizer(adapter.geometry, self.options, element_bytes, copies, answer_tokens, *sizes)
        span = seen + (ids.shape[1] if axes is None else int(axes.max()) + 1)  # at most, and known on the host
        axes = None if axes is None else axes.to(ids.device).repeat_interleave(copies, 1)
        positions = self._positions(kwargs, ids, seen, layout, axes).to(embeddings.device)
        short = shorten(self._pruner, prompts, embeddings, sizer)
        columns = short.columns.clamp(min=0)
        kept, extras = adapter.split(short.embeddings, ids.gather(1, columns).masked_fill(short.columns < 0, -1))

        history = _history(layout, cache)
        if history is None and held and (short.mask is not None or short.stored_mask is not None):
            history = torch.ones((len(ids), held), dtype=torch.bool, device=embeddings.device)
        inputs = {key: value for key, value in kwargs.items() if key not in adapter.media_keys}
        inputs |= {"inputs_embeds": kept, self._cache_key: cache, "return_dict": True}
        inputs["attention_mask"] = _extended(history, short.mask, short.columns.shape[1])
        layout.packing = short.packing
        placed, closed = positions.gather(-1, columns.expand(*positions.shape[:-1], -1)), None
        limit = self._context - max(answer_tokens, self._context // _SPARE_CONTEXT)
        if short.plans and self._context and span > limit:
            placed, closed = close_gaps(placed, short.columns >= 0, limit + layout.closed_gaps)
            span = int((placed - layout.closed_gaps).max()) + 1
        output = self._run(stock, layout, placed, inputs, extras)
        if closed is not None:
            layout.closed_gaps = layout.closed_gaps + closed

        if cache is not None:
            stored = cache.get_seq_length()
            layout.dropped = seen + ids.shape[1] - stored
            layout.mask = _extended(history, short.stored_mask, stored - held)
            layout.floor = stored - short.trailing_text if short.plans else layout.floor
            if axes is not None:
                layout.rope_deltas = positions.amax((0, 2))[:, None] + 1 - seen - ids.shape[1]
                adapter.base.rope_deltas = layout.rope_deltas[::copies]  # for a cache that goes on outside the block
        if short.plans:
            self.report = self._report(short, cache, len(ids) * (seen + ids.shape[1]), span)
        if generation:
            generation.started = True
        else:
            output.last_hidden_state = _restored(output.last_hidden_state, short.columns, ids.shape[1])
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _cache(self, kwargs: dict[str, Any], rows: int) -> tuple[Any, CacheLayout]:
        cache, wanted, mask = kwargs.get(self._cache_key), kwargs.get("use_cache"), kwargs.get("attention_mask")
        if cache is None and not (self._adapter.language_model.config.use_cache if wanted is None else wanted):
            return None, CacheLayout()
        cache = DynamicCache() if cache is None else cache
        foreign = layout_of(cache) is None
        layout = adopt(cache, self._adapter.geometry.layers)
        if foreign and mask is not None and not mask[:, : cache.get_seq_length()].all():
            layout.mask = mask[:, : cache.get_seq_length()].bool()
        deltas = getattr(self._adapter.base, "rope_deltas", None)
        if foreign and deltas is not None and cache.get_seq_length():
            padding = 0 if layout.mask is None else (~layout.mask).sum(1, keepdim=True)
            layout.rope_deltas = deltas.repeat_interleave(rows // len(deltas), 0) - padding
        return cache, layout

    def _prompts(
        self, ids: Tensor, mask: Tensor | None, copies: int, media: dict[str, Any], seen: int
    ) -> tuple[Prompts, Tensor | None]:
        """The batch's new prompts, and their positions if the model has several position axes."""
        generation, new = self._call.generation, ids.cpu().numpy()
        attended = np.ones(new.shape, bool) if mask is None else mask[::copies, -new.shape[1] :].bool().cpu().numpy()
        whole = bool(generation and generation.repeats_history and seen)
        start = seen if whole else 0
        chat = generation.ids.cpu().numpy() if generation and whole else new
        clips, fixed = self._adapter.find(chat, start, media)
        if fixed and not clips and not seen:
            warnings.warn("salicache found no video in this prompt; still images are not pruned.", stacklevel=2)
        axes = self._adapter.positions(chat, start, attended, media) if self._adapter.has_position_axes else None
        return Prompts(new, attended, clips, fixed), axes

    def _positions(
        self, kwargs: dict[str, Any], ids: Tensor, seen: int, layout: CacheLayout, axes: Tensor | None = None
    ) -> Tensor:
        """The tokens' positions in the unpruned conversation: (batch, length), or (axes, batch, length)."""
        generation, (rows, length) = self._call.generation, ids.shape
        given: Tensor | None = kwargs.get("position_ids")
        steps = torch.arange(length, device=ids.device)
        if not self._adapter.has_position_axes:
            return (seen + steps if given is None else given[:, -length:]).expand(rows, -1)
        if given is None or (generation and not generation.has_positions):  # generate was not shown the grids
            given = (steps if axes is None else axes) + seen + (0 if layout.rope_deltas is None else layout.rope_deltas)
        return (given[-3:] if given.ndim == 3 else given)[..., -length:].expand(3, rows, -1)

    def _run(
        self,
        stock: Callable[..., Any],
        layout: CacheLayout,
        positions: Tensor,
        inputs: dict[str, Any],
        extras: dict[str, Any] | None = None,
    ) -> Any:
        plain = None
        if self._adapter.has_position_axes:  # or the model would work them out from another call's rope_deltas
            held = cache.get_seq_length() if (cache := inputs.get(self._cache_key)) is not None else 0
            plain = torch.arange(held, held + positions.shape[-1], device=positions.device).expand_as(positions[0])
        self._call.positions, self._call.extras, layout.active = positions - layout.closed_gaps, extras, True
        try:
            return stock(**{**inputs, "position_ids": plain})
        finally:
            self._call.positions, self._call.extras, layout.active, layout.packing = None, None, False, ()

    def _report(self, short: PrunedPrompts, cache: Any, unpruned_tokens: int, positions: int) -> Report:
        return Report(
            tokens_before=sum(plan.tokens_before for plan in short.plans),
            tokens_after=sum(plan.tokens_after for plan in short.plans),
            kv_bytes_before=unpruned_tokens * self._adapter.geometry.kv_bytes_per_token,
            kv_bytes_after=None if cache is None else kv_bytes(cache),
            kv_dtype=None if cache is None else kv_dtype(cache),
            plans=tuple(short.plans),
            kept=tuple(short.kept),
            positions=positions,
        )


def _history(layout: CacheLayout, cache: Any) -> Tensor | None:
    """The mask of all that the cache holds."""
    if layout.mask is None:
        return None
    held = cache.get_seq_length()
    return _extended(layout.mask[:, :held], None, max(0, held - layout.mask.shape[1]))


def _extended(history: Tensor | None, mask: Tensor | None, length: int) -> Tensor | None:
    if history is None:
        return mask
    return torch.cat([history, history.new_ones((len(history), length)) if mask is None else mask], 1)


def _restored(hidden: Tensor, columns: Tensor, length: int) -> Tensor:
    """Line the outputs up with input_ids again: a dropped token gets the output of the kept one before it."""
    wanted = torch.arange(length, device=columns.device).repeat(len(columns), 1)
    index = (torch.searchsorted(columns, wanted, right=True) - 1).clamp(min=0).to(hidden.device)
    return hidden.gather(1, index[..., None].expand(-1, -1, hidden.shape[-1]))
