"""Selectors that only score tokens, so that the highest stay unchanged: the paper's filter, and the baselines.

Each takes the features of a plan's encoded frames, and gives (frames, tokens a frame).
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from salicache.planning import Plan
from salicache.tensors import upload

_VIDCOM2_TEMPERATURE = 0.01


@dataclass(frozen=True, eq=False)
class Selection:
    """The kept tokens in their original order, on the device of the features."""

    indices: Tensor  # (kept,): frame × tokens a frame + token, ascending
    features: Tensor  # (kept, hidden)
    importance: Tensor  # (kept,): a packed cache gives the highest the most bits


def highest(features: Tensor, scores: Tensor, count: int) -> Selection:
    """The tokens with the highest (frames, tokens a frame) scores, unchanged."""
    indices = scores.flatten().argsort(descending=True, stable=True)[:count].sort().values
    return Selection(indices, features.flatten(0, 1)[indices], scores.flatten()[indices].float())


def ranks(scores: Tensor) -> Tensor:
    """Along the last axis: 0 for the highest score, and the earlier of equals first."""
    return scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)


def topk(features: Tensor, plan: Plan) -> Tensor:
    """The paper's spatial filter: in each frame, the patches with the highest weights."""
    encoded = list(plan.encoded_frames)
    weights = upload(plan.weights[encoded], features.device)
    return weights * (ranks(weights) < upload(np.array(plan.quotas)[encoded, None], features.device))


def random(features: Tensor, plan: Plan) -> Tensor:
    """Tokens drawn evenly from the whole video. The draw is seeded by the plan, so it repeats."""
    generator = np.random.default_rng(zlib.crc32(plan.weights.round(2).tobytes()))
    return upload(generator.random(features.shape[:2], np.float32), features.device)


def whole_frames(features: Tensor, plan: Plan) -> Tensor:
    """Whole frames, evenly spaced. What is left of the count is spread over one more frame."""
    frames, tokens = features.shape[:2]
    whole, rest = divmod(plan.tokens_after, tokens)
    chosen = _spaced(whole + bool(rest), frames)
    scores = np.zeros((frames, tokens), np.float32)
    scores[chosen[:whole]] = 1
    scores[chosen[-1], _spaced(rest, tokens)] = 1
    return upload(scores, features.device)


def _spaced(count: int, total: int) -> list[int]:
    return [(2 * step + 1) * total // (2 * count) for step in range(count)]


def evs(features: Tensor, plan: Plan) -> Tensor:
    """In the style of Efficient Video Sampling: the first frame, then the tokens that changed the most."""
    embeddings = features[..., : plan.hidden].float()
    change = 1 - torch.cosine_similarity(embeddings[1:], embeddings[:-1], dim=-1)
    # A golden-ratio sequence spreads the first frame's tokens out when the count cannot hold them all.
    first = 3 + torch.arange(features.shape[1], device=features.device) * 0.618034 % 1
    return torch.cat([first[None], change])


def vidcom2(features: Tensor, plan: Plan) -> Tensor:
    """VidCom2, as the paper "Video Compression Commander" (Liu, Wang, Ma and Zhang, 2025) defines it.

    A frame that is unlike the video's mean gets a larger share, and keeps the tokens least like that mean and its own.
    """
    embeddings = features[..., : plan.hidden].float()
    in_video = -torch.cosine_similarity(embeddings, embeddings.mean((0, 1), keepdim=True), dim=-1)
    in_frame = -torch.cosine_similarity(embeddings, embeddings.mean(1, keepdim=True), dim=-1)
    shares = 1 + (in_video.mean(1, keepdim=True) / _VIDCOM2_TEMPERATURE).softmax(0) - 1 / len(features)
    # The highest of these quotients give each frame its share of the count, rounded (Webster's method).
    return shares / (ranks(in_video + in_frame) + 0.5)
