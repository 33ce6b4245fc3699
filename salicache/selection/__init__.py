"""Stage 2, from features: which tokens stay, and what they hold."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from salicache.errors import InputError
from salicache.options import Options, resolve_options
from salicache.planning import Plan
from salicache.selection import coverage, ranking
from salicache.selection.ranking import Selection
from salicache.tensors import upload, without_autocast

# It gets the features of the plan's encoded frames, and its indices count those frames only.
Selector = Callable[[Tensor, Plan, Options], Selection]


def _by(scores: Callable[[Tensor, Plan], Tensor]) -> Selector:
    return lambda features, plan, _: ranking.highest(features, scores(features, plan), plan.tokens_after)


SELECTORS: dict[str, Selector] = {
    "coverage": coverage.select,
    "topk": _by(ranking.topk),
    "random": _by(ranking.random),
    "frames": _by(ranking.whole_frames),
    "evs": _by(ranking.evs),
    "vidcom2": _by(ranking.vidcom2),
}


def select_tokens(features: Tensor, plan: Plan, options: str | Options | None = None, **changes: Any) -> Selection:
    """Reduce (frames, tokens a frame, hidden), of the plan's encoded frames or of all, to `plan.tokens_after` tokens.

    Nothing here waits for the device.
    """
    options = resolve_options(options, **changes)
    encoded, (frames, tokens) = plan.encoded_frames, plan.weights.shape
    if features.ndim != 3 or features.shape[1] != tokens or len(features) not in (len(encoded), frames):
        raise InputError(
            f"The features have shape {tuple(features.shape)}, but the plan needs ({len(encoded)}, {tokens}, hidden); "
            "plan for the model that encodes the frames."
        )
    if len(features) != len(encoded):
        features = features[upload(encoded, features.device)]
    with without_autocast(features.device):
        selection = selector(options.selector)(features, plan, options)
    if len(encoded) == frames:
        return selection
    places = (np.array(encoded)[:, None] * tokens + np.arange(tokens)).ravel()
    selection = replace(selection, indices=upload(places, features.device)[selection.indices])
    return _shared_with_last(selection, encoded[-1], frames, tokens) if plan.shares_end(options) else selection


def _shared_with_last(selection: Selection, frame: int, frames: int, tokens: int) -> Selection:
    """Every other token of a frame that stands for the video's end moves to the end, where attention is highest."""
    moves = (selection.indices >= frame * tokens) & (selection.indices % 2 == 1)
    indices, order = (selection.indices + moves * ((frames - 1 - frame) * tokens)).sort()
    return Selection(indices, selection.features[order], selection.importance[order])


def selector(name: str) -> Selector:
    if not isinstance(name, str) or name not in SELECTORS:
        raise InputError(f"The selector {name!r} is unknown; choose from {', '.join(SELECTORS)}.")
    return SELECTORS[name]
