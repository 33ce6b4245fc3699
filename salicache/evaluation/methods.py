"""The methods that are compared, and running each on one video with one run of the vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from salicache.families import adapter_for
from salicache.families.adapter import Adapter, PromptVideo
from salicache.hook import attached
from salicache.loading import at_most_16_bits
from salicache.options import Options
from salicache.planning import Plan
from salicache.prompt import Pruner
from salicache.selection import select_tokens
from salicache.selection.ranking import Selection

Trial = dict[str, Any]  # the figures of one method on one video
UNPRUNED: dict[str, Options | None] = {"unpruned": Options(keep=1.0)}
BASELINES = ("random", "frames", "evs", "vidcom2")
RENUMBERED = "no-positions"  # the kept tokens are numbered consecutively, as in vLLM or in a context that they fill


def methods(
    options: Options, ablate: bool = False, presets: Mapping[str, Options] | None = None
) -> dict[str, Options | None]:
    """What to compare, by name; None is the question with no video. `salicache` comes first and sets the count."""
    chosen: dict[str, Options | None] = {"salicache": options}
    chosen |= {name: replace(options, selector=name, skip_threshold=0.0, partial_tower=False) for name in BASELINES}
    chosen["blind"] = None
    if ablate:
        for signal, _ in options.signals:
            chosen[f"no-{signal}"] = _without(options, signal)
        chosen |= {
            "no-novelty": replace(options, novelty=0.0),
            "no-flow": replace(_without(options, "motion", "change"), novelty=0.0, skip_threshold=0.0),
            "no-merging": replace(options, merge=False),
            "no-prior": replace(options, attention_prior=False),
            RENUMBERED: replace(options, drop_repeated_markers=False),
        }
    return chosen | {f"preset:{name}": preset for name, preset in (presets or {}).items()}


def _without(options: Options, *signals: str) -> Options:
    return replace(options, signals=tuple(each for each in options.signals if each[0] not in signals))


class Evaluation(ABC):
    """One video, for which every method runs through the same hook as `pruning`."""

    def __init__(self, model: Any, processor: Any, max_new_tokens: int) -> None:
        self._model, self._processor, self._adapter = model, processor, adapter_for(model)
        self._max_new_tokens = max_new_tokens
        self._features: dict[int, Tensor] = {}  # the vision tower's output by frame

    @torch.no_grad()
    def run(self, chosen: Mapping[str, Options | None]) -> dict[str, Trial]:
        """Each method's trial. The count of `salicache` is a ceiling for the methods after it, presets aside."""
        trials: dict[str, Trial] = {}
        for name, options in chosen.items():
            ceiling = None if name.startswith("preset:") else trials.get("salicache", {}).get("visual_tokens")
            stored = at_most_16_bits(options or Options(), self._model)
            pruner = _CachingPruner(self._adapter, stored, self._features, ceiling)
            with attached(pruner, 1 if name == RENUMBERED else None) as session:
                trials[name] = self._trial(blind=options is None)
            trials[name]["visual_tokens"] = session.report.tokens_after if session.report else 0
        return trials

    @abstractmethod
    def _trial(self, blind: bool) -> Trial:
        """Asks the model, which is being pruned, with the video or without."""

    def _text(self, tokens: list[int]) -> str:
        return str(self._processor.decode(tokens, skip_special_tokens=True)).strip()


class _CachingPruner(Pruner):
    """Encodes each frame once for all methods, and can hold a method to another's count."""

    def __init__(self, adapter: Adapter, options: Options, frames: dict[int, Tensor], tokens: int | None) -> None:
        super().__init__(adapter, options)
        self._frames, self._tokens = frames, tokens

    def plan(self, clip: PromptVideo) -> Plan:
        plan = super().plan(clip)
        if self.options.selector in BASELINES and self._tokens:  # these choose among all frames, however few are kept
            return _Unplaced(plan.limited(self._tokens).quotas, plan.weights, plan.grids, plan.hidden)
        return plan.limited(self._tokens or plan.tokens_after)

    def select(self, clip: PromptVideo, plan: Plan) -> Selection:
        if self.options.partial_tower:
            return super().select(clip, plan)
        for frame in plan.encoded_frames:
            if frame not in self._frames:
                self._frames[frame] = self.adapter.encode(clip, [frame])[0]
        return select_tokens(torch.stack([self._frames[frame] for frame in plan.encoded_frames]), plan, self.options)


class _Unplaced(Plan):
    @property
    def encoded_frames(self) -> tuple[int, ...]:
        return tuple(range(len(self.quotas)))
