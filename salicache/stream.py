"""Endless video: a memory of fixed size, in which older moments are merged and thinned but never dropped."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salicache.budget import CacheSizer, TokenCounts
from salicache.chat import prepare_inputs
from salicache.errors import InputError
from salicache.families import adapter_for
from salicache.families.adapter import Adapter, PromptVideo
from salicache.geometry import Grid
from salicache.hook import Report, attached
from salicache.moments import Moment, pair_to_join
from salicache.options import Options, resolve_options
from salicache.planning import Plan, patch_weights
from salicache.prompt import Pruner
from salicache.selection.ranking import Selection
from salicache.signals import measure
from salicache.signals.arrays import shrink
from salicache.signals.change import CELLS
from salicache.signals.repeats import RepeatFilter
from salicache.video.images import as_rgb
from salicache.video.types import Frame, Video, resized

_ROOM_TO_ASK = 192  # tokens of a budget that are left for the chat template, a question and its answer
_FEWEST_TOKENS = 8  # a moment with fewer says too little to be worth its markers


class Stream:
    """A memory of endless video. Feed frames with `add` for as long as you like, and `ask` at any time.

    Give `kv_budget` or `token_budget`; other `changes` are fields of `Options`. At most `moments` stretches of video
    are held, short ones of the recent past and long ones of the distant past. A brief event that stands out keeps a
    moment of its own. A stream is for one thread at a time.
    """

    def __init__(
        self, model: Any, processor: Any, *, moments: int = 32, preset: str | Options | None = None, **changes: Any
    ) -> None:
        self.options = resolve_options(preset, **changes)
        if self.options.kv_budget is None and self.options.token_budget is None:
            raise InputError("A stream needs a size; give kv_budget (such as '64MiB') or token_budget.")
        if not isinstance(moments, int) or moments < 2:
            raise InputError(f"moments is {moments!r}; give a whole number, 2 or more.")
        self.report: Report | None = None  # of the last question
        self.frames_seen = self.frames_encoded = 0
        self._adapter, self._processor = adapter_for(model), processor
        self._adapter.check(self.options)
        geometry = self._adapter.geometry
        self._sizer = CacheSizer(
            geometry, self.options.within(geometry.context), model.dtype.itemsize, answer_tokens=_ROOM_TO_ASK
        )
        self._sizer.fit([self._counts(2, 1)])  # refuses a budget that is too small now, not hours later
        self._most_moments = moments
        self._moments: list[Moment] = []
        self._previous: Frame | None = None
        self._grids: tuple[Grid, ...] = ()
        self._repeats = RepeatFilter(self.options.skip_threshold)
        self._now_s = -math.inf
        self._centre = torch.zeros(())

    @property
    def timestamps_s(self) -> tuple[float, ...]:
        """When each moment that is held begins."""
        return tuple(moment.start_s for moment in self._moments)

    @property
    def kept_per_moment(self) -> tuple[int, ...]:
        return tuple(len(moment.cells) for moment in self._moments)

    @torch.no_grad()
    def add(self, frame: Any, timestamp_s: float) -> bool:
        """Take an RGB frame. Returns whether it was new enough to go through the vision tower."""
        if not (hasattr(timestamp_s, "__float__") and max(0.0, self._now_s) <= timestamp_s < math.inf):
            raise InputError(f"timestamp_s is {timestamp_s!r}; give {max(0.0, self._now_s):g} or later.")
        frame, last, geometry = as_rgb(frame), self._previous, self._adapter.geometry
        frame = frame if last is None else resized(frame, (last.shape[1], last.shape[0]))
        pair = np.stack([frame] if last is None else [last, frame])
        signals = measure(pair, geometry, [name for name, _ in self.options.signals])
        is_new = not np.isnan(self._repeats.novelty(signals)).any()
        if is_new:
            clip = self._clip(frame)
            features, self._grids = self._adapter.encode(clip, [0])[0], clip.grids
            weights = torch.from_numpy(patch_weights(signals, geometry, clip.grids, self.options)[-1])
            cells, picture = torch.arange(len(features), device=features.device), shrink(signals.colour[-1], CELLS)
            self._remember(Moment(timestamp_s, picture, cells, features, weights.to(features.device)))
        self._previous = pair[-1]
        self._now_s = timestamp_s
        self.frames_seen += 1
        return is_new

    def ask(self, question: str, *, max_new_tokens: int = 64, **generation: Any) -> str:
        """Answer from what is held, which stays as it is. `generation` goes to `model.generate`."""
        if self._previous is None:
            raise InputError("The stream has no frames yet; call add first.")
        model, (height, width) = self._adapter.model, self._previous.shape[:2]
        # The processor only has to lay the prompt out, so its frames are stand-ins that are never encoded.
        size, options = self._adapter.stand_in(width, height, self._grids)
        times_s = np.repeat(self.timestamps_s, self._adapter.geometry.frames_per_token).tolist()
        video = Video(np.zeros((len(times_s), *size[::-1], 3), np.uint8), tuple(times_s), width, height, self._now_s)
        inputs = prepare_inputs(model, self._processor, video, question, **options)
        with attached(_Recall(self._adapter, self.options, self._moments, self._centre)) as session:
            settings = {"do_sample": False, **generation, "return_dict_in_generate": False}
            sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, **settings)
        self.report = session.report
        return str(
            self._processor.decode(sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        ).strip()

    def _clip(self, frame: Frame) -> PromptVideo:
        video = Video(frame[None], (0.0,), frame.shape[1], frame.shape[0], 1.0)
        inputs = prepare_inputs(self._adapter.model, self._processor, video, "")
        return self._adapter.find(inputs["input_ids"].cpu().numpy(), 0, inputs)[0][0]

    def _counts(self, moments: int, tokens_each: int) -> TokenCounts:
        return TokenCounts(self._adapter.geometry.marker_tokens(moments), moments * tokens_each, moments)

    def _remember(self, moment: Moment) -> None:
        self.frames_encoded += 1
        tokens, hidden = len(moment.cells), self._adapter.geometry.hidden
        self._centre = self._centre + (moment.features.float().mean(0) - self._centre) / min(self.frames_encoded, 256)
        moments = [*self._moments, moment]
        count = len(moments)
        if count > 2 and (count > self._most_moments or not self._sizer.allows([self._counts(count, _FEWEST_TOKENS)])):
            count -= 1
        each = self._sizer.fit([self._counts(count, self.options.ceiling(tokens))])[0].visual // count
        if count < len(moments):
            at = pair_to_join(moments)
            moments[at : at + 2] = [
                moments[at].joined(moments[at + 1]).thinned(each, self._centre, hidden).spread(tokens)
            ]
        self._moments = [held.thinned(each, self._centre, hidden) for held in moments]


class _Recall(Pruner):
    """A pruner that gives a stream's held tokens, in place of planning and selecting."""

    def __init__(self, adapter: Adapter, options: Options, moments: list[Moment], centre: Tensor) -> None:
        super().__init__(adapter, options)
        self._moments, self._centre = moments, centre

    def plan(self, clip: PromptVideo) -> Plan:
        return Plan(tuple(len(moment.cells) for moment in self._moments), np.ones(clip.columns.shape, np.float32))

    def select(self, clip: PromptVideo, plan: Plan) -> Selection:
        hidden = self.adapter.geometry.hidden
        held = [(at, self._moments[at].thinned(plan.quotas[at], self._centre, hidden)) for at in plan.encoded_frames]
        parts = [(moment.cells + at * clip.columns.shape[1], moment.features, moment.weights) for at, moment in held]
        return Selection(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))
