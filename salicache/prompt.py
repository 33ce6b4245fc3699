"""Shortening a batch of prompts: the three stages, within the budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salicache.budget import CacheSizer, TokenCounts, tiers
from salicache.families.adapter import Adapter, FixedEmbeddings, Ids, PromptVideo
from salicache.markers import repeated_markers, skipped_markers
from salicache.options import Options
from salicache.planning import Plan, apportion, plan_video
from salicache.selection import select_tokens, selector
from salicache.selection.ranking import Selection, ranks
from salicache.tensors import upload

# Packing sorts a row's tokens by these, highest first. Visual tokens lie between 0 and 1.
_FIRST, _TEXT, _FORGOTTEN = 3.0, 2.0, -1.0
_TOWER_FRAMES = 16  # at a time: the tower keeps every layer's output, which is the peak of memory
_PARTIAL_TOWER_FRAMES = 32  # this one does not


class Pruner:
    """Plans and selects the tokens of one video at a time."""

    def __init__(self, adapter: Adapter, options: Options) -> None:
        selector(options.selector)
        adapter.check(options)
        self.adapter = adapter
        self.options = options

    def plan(self, clip: PromptVideo) -> Plan:
        pixels = clip.pixels.to(self.adapter.model.device)
        return plan_video(pixels, self.adapter.geometry, self.options, grids=clip.grids)

    def select(self, clip: PromptVideo, plan: Plan) -> Selection:
        frames, parts = plan.encoded_frames, []
        step = _TOWER_FRAMES if plan.thumbnails is None else _PARTIAL_TOWER_FRAMES
        for some in (frames[at : at + step] for at in range(0, len(frames), step)):
            if plan.thumbnails is None:
                parts.append(self.adapter.encode(clip, some))
            else:
                parts.append(self.adapter.encode_changes(clip, some, plan.thumbnails[list(some)]))
        return select_tokens(torch.cat(parts) if parts[1:] else parts[0], plan, self.options)


@dataclass(frozen=True, eq=False)
class Prompts:
    """The new columns of a batch."""

    ids: Ids  # (batch, length)
    attended: NDArray[np.bool_]
    clips: Sequence[PromptVideo]
    fixed: Sequence[FixedEmbeddings]


@dataclass(frozen=True, eq=False)
class PrunedPrompts:
    """A batch of prompts after pruning. Rows are padded on the left, and repeated for beams."""

    embeddings: Tensor  # (batch, short, hidden)
    columns: Tensor  # (batch, short): where each token was; -1 for padding
    mask: Tensor | None  # (batch, short); None if there is no padding
    packing: Sequence[tuple[int, Tensor]]
    stored_mask: Tensor | None  # of the columns in the order that the cache will hold them
    trailing_text: int  # columns at the end that hold no video in any row
    plans: Sequence[Plan]
    kept: Sequence[Tensor]  # of each clip: its selection's indices


def shorten(pruner: Pruner, prompts: Prompts, embeddings: Tensor, sizer: CacheSizer) -> PrunedPrompts:
    """Prunes a batch of prompts. `embeddings` are the unpruned ones, `sizer.copies` rows each, and are overwritten."""
    options, device, copies = sizer.options, embeddings.device, sizer.copies
    text = prompts.attended.copy()
    forgotten, plans = np.zeros_like(text), [pruner.plan(clip) for clip in prompts.clips]
    for clip, plan in zip(prompts.clips, plans, strict=True):
        labelled = plan.labelled_frames(options) if sizer.geometry.markers_per_frame else range(len(clip.columns))
        text[clip.row, clip.columns] = False
        text[clip.row] &= ~skipped_markers(text.shape[1], clip.columns, labelled)
        if options.bits and options.drop_repeated_markers:
            forgotten[clip.row] |= repeated_markers(prompts.ids[clip.row], clip.columns, labelled) & text[clip.row]
    rows = _fit_plans(plans, prompts.clips, (text & ~forgotten).sum(1), sizer)

    # From here on nothing waits for the device, so the language model is queued while the tower still runs.
    priority = np.where(text & ~forgotten, _TEXT, _FORGOTTEN).astype(np.float32)
    priority[np.arange(len(text)), text.argmax(1)] = _FIRST
    priorities = upload(priority, device)
    by_prompt = embeddings.unflatten(0, (-1, copies))
    for fixed in prompts.fixed:
        by_prompt[fixed.row, :, upload(fixed.columns, device)] = fixed.features.to(embeddings)
    kept = [[upload(np.flatnonzero(row), device)] for row in text]
    chosen = []
    for clip, plan in zip(prompts.clips, plans, strict=True):
        selection = pruner.select(clip, plan)
        chosen.append(selection.indices)
        places = upload(clip.columns.ravel(), device)[selection.indices.to(device)]
        by_prompt[clip.row, :, places] = selection.features.to(embeddings)
        kept[clip.row].append(places)
        if options.bits:
            priorities[clip.row, places] = 1 - ranks(selection.importance).float().to(device) / len(places)

    lengths = [sum(map(len, parts)) for parts in kept]
    columns = torch.full((len(kept), max(lengths)), -1, device=device)
    for target, parts, length in zip(columns, kept, lengths, strict=True):
        target[len(target) - length :] = torch.cat(parts).sort().values
    columns, priorities = (tensor.repeat_interleave(copies, 0) for tensor in (columns, priorities))
    mask = columns >= 0 if min(lengths) < max(lengths) else None
    short = embeddings.gather(1, columns.clamp(min=0)[..., None].expand(-1, -1, embeddings.shape[-1]))

    ends = [int(text[clip.row, clip.columns[-1, -1] :].sum()) for clip in prompts.clips]
    if not (options.bits and plans):
        return PrunedPrompts(short, columns, mask, (), mask, min(ends, default=max(lengths)), plans, chosen)
    priorities = priorities.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, _FORGOTTEN)
    return PrunedPrompts(short, columns, mask, *_packing(priorities, rows, options), 0, plans, chosen)


def _fit_plans(plans: list[Plan], clips: Sequence[PromptVideo], text: Ids, sizer: CacheSizer) -> list[TokenCounts]:
    """Limits the plans in place to what the budget allows, and returns each row's counts."""
    owners, wanted = np.array([clip.row for clip in clips]), np.array([plan.tokens_after for plan in plans], int)
    members = [np.flatnonzero(owners == row) for row in range(len(text))]
    rows = [TokenCounts(int(count), int(wanted[own].sum()), len(own)) for count, own in zip(text, members, strict=True)]
    rows = sizer.fit(rows)
    for own, row in zip(members, rows, strict=True):
        beyond_one = wanted[own] - 1
        for index, extra in zip(own, apportion(row.visual - row.videos, beyond_one, beyond_one), strict=True):
            plans[index] = plans[index].limited(1 + extra)
    return rows


def _packing(
    priorities: Tensor, rows: list[TokenCounts], options: Options
) -> tuple[list[tuple[int, Tensor]], Tensor | None]:
    widths, sizes = zip(*tiers(rows, options), strict=True)
    order = priorities.argsort(dim=1, descending=True, stable=True)[:, : sum(sizes)]
    parts = [part.sort().values for part in order.split(sizes, 1)]  # neighbours have like keys, and share a range
    mask = None
    if len({row.text + row.visual for row in rows}) > 1:
        mask = priorities.gather(1, torch.cat(parts, 1)) > _FORGOTTEN
        # Filler repeats a real token, so that it cannot widen its group's range.
        real = mask.split(sizes, 1)
        parts = [torch.where(ok, part, part[:, -1:]) for ok, part in zip(real, parts, strict=True)]
    return list(zip(widths, parts, strict=True)), mask
