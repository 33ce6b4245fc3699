"""Stage 2, from features: which tokens stay, and what they hold.

A selector is a module of this package with `select(features, plan, options) -> Selection`, in which `features` are
those of the plan's encoded frames and the indices count those frames only.
"""

import importlib
import pkgutil
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from salicache.errors import InputError
from salicache.options import Options, resolve_options
from salicache.planning import Plan
from salicache.tensors import upload, without_autocast


@dataclass(frozen=True, eq=False)
class Selection:
    """The kept tokens in their original order, on the device of the features."""

    indices: Tensor  # (kept,): frame × tokens a frame + token, ascending
    features: Tensor  # (kept, hidden)
    importance: Tensor  # (kept,): a packed cache gives the highest the most bits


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
        selection: Selection = selector(options.selector).select(features, plan, options)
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


def selector(name: str) -> Any:
    if name not in _SELECTORS:
        raise InputError(f"The selector {name!r} is unknown; choose from {', '.join(_SELECTORS)}.")
    return importlib.import_module(f"{__name__}.{name}")


def highest(features: Tensor, scores: Tensor, count: int) -> Selection:
    """The tokens with the highest (frames, tokens a frame) scores, unchanged."""
    indices = scores.flatten().argsort(descending=True, stable=True)[:count].sort().values
    return Selection(indices, features.flatten(0, 1)[indices], scores.flatten()[indices].float())


def ranks(scores: Tensor) -> Tensor:
    """Along the last axis: 0 for the highest score, and the earlier of equals first."""
    return scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)


_SELECTORS = [module.name for module in pkgutil.iter_modules(__path__)]
