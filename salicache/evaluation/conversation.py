"""A prompt that a model has read, and what the model makes of its continuations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Conversation:
    """Continuations of one prompt. The cache is cut back only as far as one differs from the one before."""

    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        if hasattr(model.model, "rope_deltas"):  # Qwen-VL would shift a prompt without a video as it did the last one
            model.model.rope_deltas = None
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        self._model, self._cache_key = model, "cache" if "cache" in output else "past_key_values"
        self.cache = output[self._cache_key]
        self._fed: list[int] = []
        self._logits = [output.logits[0, -1]]  # after the prompt, and after each token that was fed

    def logits(self, tokens: Sequence[int]) -> list[Tensor]:
        """The logits after the prompt, and after each of these tokens."""
        shared = min(len(tokens), len(self._fed))
        shared = next((at for at in range(shared) if tokens[at] != self._fed[at]), shared)
        if shared < len(tokens):
            if shared < len(self._fed):
                self.cache.crop(shared - len(self._fed))
            ids = torch.tensor([tokens[shared:]], device=self._model.device)
            self._logits[shared + 1 :] = self._model(ids, use_cache=True, **{self._cache_key: self.cache}).logits[0]
            self._fed = list(tokens)
        return self._logits[: len(tokens) + 1]

    def greedy(self, asked: Sequence[int], most: int) -> list[int]:
        """The likeliest tokens after `asked`, one by one, up to the end of the answer."""
        ends, answer = self._model.generation_config.eos_token_id, list[int]()
        while len(answer) < most:
            answer.append(int(self.logits([*asked, *answer])[-1].argmax()))
            if answer[-1] in (ends if isinstance(ends, list) else [ends]):
                break
        return answer
