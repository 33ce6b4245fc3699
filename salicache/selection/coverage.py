"""Weighted coverage by elimination, batched over windows of frames.

Each round drops the tokens that are cheapest to lose: those of little importance that lie close to a more important
token still in play. A dropped token's weight passes to its nearest survivor, which makes that one dearer to drop.
A fixed number of rounds replaces greedy facility location's one step for each kept token.

The frames of a window pool their quotas. Holding each to its own spends tokens on what another frame already shows.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salicache.options import Options
from salicache.planning import Plan
from salicache.selection.ranking import Selection, highest, ranks
from salicache.tensors import upload

_ROUNDS = 6
_WINDOW_FRAMES, _WINDOW_TOKENS = 8, 4800
_PAIRS_AT_ONCE = 1 << 24  # bounds memory on long videos
_NORM_POWER, _CROWD_POWER, _LENGTH_POWER = 1.7, 0.7, 1.5
_RARE, _RAREST = 1.5, 4.0  # a token's distance from the other frames, in means of its window
_RARITY_GAIN, _NOISE = 2.0, 0.05  # frames that repeat each other still differ by about this cosine distance
_FAR = 4.0  # beyond any distance between two tokens
_NEVER = 1e4  # the gap of the most important token, which therefore stays
_WHOLE = 2.0**23  # a window's weights are whole numbers with this sum, which float32 adds exactly in any order


def select(features: Tensor, plan: Plan, options: Options) -> Selection:
    frames, tokens, _ = features.shape
    encoded = list(plan.encoded_frames)
    quotas = np.array(plan.quotas)[encoded]
    weights = upload(plan.weights[encoded], features.device)
    centre = features.mean((0, 1), dtype=torch.float32)
    if plan.tokens_after == frames * tokens:
        eights = zip(features[..., : plan.hidden].split(8), weights.split(8), strict=True)
        scores = [importance(some - centre[: plan.hidden], theirs)[0] for some, theirs in eights]
        return highest(features, torch.cat(scores), plan.tokens_after)

    windows = -(-frames // max(1, min(_WINDOW_FRAMES, _WINDOW_TOKENS // tokens)))
    length, longer = divmod(frames, windows)
    parts, start = [], 0
    for size, count in ((length + 1, longer), (length, windows - longer)):
        at_once = max(1, _PAIRS_AT_ONCE // (size * tokens) ** 2)
        for done in range(0, count, at_once):
            span = slice(start, start + size * min(at_once, count - done))
            batch = features[span].unflatten(0, (-1, size)), weights[span].unflatten(0, (-1, size))
            part = cover(*batch, quotas[span].reshape(-1, size).sum(1), centre, options.merge, hidden=plan.hidden)
            parts.append((part.indices + start * tokens, part.features, part.importance))
            start = span.stop
    return Selection(*(torch.cat(tensors) if parts[1:] else tensors[0] for tensors in zip(*parts, strict=True)))


def importance(centred: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For (..., tokens a frame, hidden): each token's importance, direction and distance from the centre.

    Attention goes to tokens that are far from the video's mean and unlike the rest of their frame.
    """
    centred = centred.detach()
    norms = centred.norm(dim=-1).clamp(min=1e-6)
    directions = (centred / norms[..., None]).to(torch.float16 if centred.is_cuda else torch.float32)
    crowd = (directions @ directions.mT).clamp_(min=0).pow_(3).sum(-1, dtype=torch.float32).clamp_(min=1)
    return weights * norms**_NORM_POWER * crowd**-_CROWD_POWER, directions, norms


def cover(
    features: Tensor,
    weights: Tensor,
    counts: NDArray[np.int_],
    centre: Tensor,
    merge: bool,
    lengthen: bool = True,
    hidden: int | None = None,
) -> Selection:
    """Keep `counts` (windows,) of `features` (windows, frames, tokens a frame, hidden).

    Without `lengthen`, a merged token is no longer than its members, so it can be merged any number of times.
    Only the first `hidden` numbers of a token are compared; the rest are merged in the same proportions.
    """
    centred = features[..., :hidden] - centre[:hidden]
    scores, directions, norms = (tensor.flatten(1, 2) for tensor in importance(centred, weights))
    cosines = directions @ directions.mT  # (windows, n, n)
    penalty, nearest = _eliminate(cosines, _whole(scores * _rarity(cosines, features.shape[1])), counts)

    kept = penalty.argsort(dim=1, stable=True)[:, : counts.max()]  # (windows, most), survivors first
    window, slot = upload(np.nonzero(np.arange(counts.max()) < counts[:, None]), features.device)
    indices = torch.add(kept[window, slot], window, alpha=scores.shape[1])
    if not merge:
        return Selection(indices, features.flatten(0, 2)[indices], scores.flatten()[indices])

    members = (nearest[:, None] == kept[..., None]) * _whole(scores)[:, None]
    members = members / members.sum(-1, keepdim=True).clamp_(min=1)
    # In the features' own type: on a GPU, float32 would leave the tensor cores out.
    means = (members.to(features.dtype) @ features.flatten(1, 2))[window, slot] - centre
    lengths = (members @ norms[..., None])[window, slot]
    # A mean is shorter than its members, and has to draw the attention of them all.
    shrunk = (means[..., :hidden].norm(dim=-1, keepdim=True) / lengths).clamp_(min=0.5)
    merged = means * shrunk ** -(_LENGTH_POWER if lengthen else 1) + centre
    return Selection(indices, merged.to(features.dtype), scores.flatten()[indices])


def _rarity(cosines: Tensor, frames: int) -> Tensor:
    """1 for most tokens, and more for those unlike anything in the window's other frames: a brief event's."""
    best = cosines.unflatten(2, (frames, -1)).amax(-1)  # (windows, n, frames)
    best.unflatten(1, (frames, -1)).diagonal(dim1=1, dim2=3).fill_(-1)
    distance: Tensor = 1 - best.amax(-1).float()
    relative = distance / (distance.mean(1, keepdim=True) + _NOISE)
    return (relative.clamp_(_RARE, _RAREST) - _RARE) * _RARITY_GAIN + 1


def _whole(scores: Tensor) -> Tensor:
    return (scores / scores.sum(1, keepdim=True) * _WHOLE).ceil_().clamp_(min=1)


def _eliminate(cosines: Tensor, weight: Tensor, counts: NDArray[np.int_]) -> tuple[Tensor, Tensor]:
    """For each token: 0 if it survives, or else _FAR; and its nearest survivor.

    On a GPU the time goes on launching kernels, so a round is as few operations as it can be.
    """
    size = weight.shape[1]
    # From each token to every other, and to the more important ones only.
    distances = (1 - cosines).clamp_(min=1e-3).sqrt_().repeat(2, 1, 1, 1)
    distances[0].diagonal(dim1=1, dim2=2).zero_()
    order = ranks(weight)
    distances[1].masked_fill_(order[:, None, :] >= order[:, :, None], _NEVER)

    steps = np.arange(1, _ROUNDS + 1)[:, None] / _ROUNDS
    survivors = np.rint(size * (counts / size) ** steps)[..., None]  # (rounds, windows, 1)
    by_rank = upload(np.float32(_FAR) * (np.arange(size) >= survivors), weight.device).to(distances.dtype)
    cost, nothing, penalty = distances[1].amin(-1) * weight, torch.zeros_like(weight), torch.empty_like(by_rank[0])
    for step, penalties in enumerate(by_rank, 1):
        penalty.scatter_(1, cost.argsort(dim=1, descending=True, stable=True), penalties)
        # A token that is out stays out of every later minimum, so its penalty may add up.
        (_, gap), (nearest, _) = distances.add_(penalty[:, None]).min(-1)
        if step < _ROUNDS:
            cost = gap * nothing.scatter_add(1, nearest, weight)  # 0 for those that are out
    return penalty, nearest
