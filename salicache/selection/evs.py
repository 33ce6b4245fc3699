"""A baseline in the style of Efficient Video Sampling: the first frame, then the tokens that changed the most."""

import torch
from torch import Tensor

from salicache.options import Options
from salicache.planning import Plan
from salicache.selection import Selection, highest


def select(features: Tensor, plan: Plan, options: Options) -> Selection:
    embeddings = features[..., : plan.hidden].float()
    change = 1 - torch.cosine_similarity(embeddings[1:], embeddings[:-1], dim=-1)
    # A golden-ratio sequence spreads the first frame's tokens out when the count cannot hold them all.
    first = 3 + torch.arange(features.shape[1], device=features.device) * 0.618034 % 1
    return highest(features, torch.cat([first[None], change]), plan.tokens_after)
