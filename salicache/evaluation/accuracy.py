"""Asking a model several questions about one video, with each method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salicache.chat import prepare_inputs
from salicache.evaluation.conversation import Conversation
from salicache.evaluation.methods import Evaluation, Trial
from salicache.evaluation.questions import Question
from salicache.geometry import Grid
from salicache.video import Video

_BY_COLUMN = ("input_ids", "attention_mask", "mm_token_type_ids")


class AccuracyEval(Evaluation):
    """Questions about one video. Each method takes the video in once, and gives its `replies` from that cache."""

    def __init__(
        self, model: Any, processor: Any, video: Video, questions: Sequence[Question], max_new_tokens: int = 16
    ) -> None:
        super().__init__(model, processor, max_new_tokens)
        self._questions = questions
        inputs = prepare_inputs(model, processor, video, "")
        end = self._end(inputs["input_ids"])
        self._opening = {key: value[:, :end] if key in _BY_COLUMN else value for key, value in inputs.items()}
        # What follows the video is the same for any video, so a tiny one stands in for it.
        (width, height), quick = self._adapter.stand_in(32, 32, [Grid(1, 1)])
        tiny = Video(np.zeros((2, height, width, 3), np.uint8), (0.0, 1.0), width, height, 2.0)
        self._prompts = [prepare_inputs(model, processor, tiny, q.question, **quick)["input_ids"] for q in questions]
        self._blind_prompts = [prepare_inputs(model, processor, None, q.question)["input_ids"] for q in questions]

    def _trial(self, blind: bool) -> Trial:
        prompts, replies = self._blind_prompts if blind else self._prompts, []
        conversation = Conversation(self._model, {"input_ids": prompts[0][:, :1]} if blind else self._opening)
        for question, ids in zip(self._questions, prompts, strict=True):
            asked = ids[0, self._end(ids) :].tolist()
            if question.choices:
                replies.append(self._likeliest(conversation, asked, question.choices))
            else:
                replies.append(self._text(conversation.greedy(asked, self._max_new_tokens)))
        return {"replies": replies}

    def _end(self, ids: Tensor) -> int:
        """The column after a prompt's last visual token, or after its first token if it has none."""
        return int(np.flatnonzero(np.isin(ids[0].cpu().numpy(), self._adapter.visual_token_ids)).max(initial=0)) + 1

    def _likeliest(self, conversation: Conversation, asked: list[int], choices: Sequence[str]) -> str:
        """The likeliest choice, as written or with a capital. Each is followed only until it parts from the others."""
        tokenizer = self._processor.tokenizer
        space = "" if tokenizer.decode(asked[-1:])[-1:].isspace() else " "
        spellings = {
            (choice, tuple(tokenizer.encode(space + text, add_special_tokens=False)))
            for choice in choices
            for text in (choice, choice[0].upper() + choice[1:])
        }
        chances = dict.fromkeys(choices, 0.0)
        for choice, tokens in sorted(spellings):
            others = [other for name, other in spellings if name != choice]
            length = next((n for n in range(1, len(tokens)) if all(o[:n] != tokens[:n] for o in others)), len(tokens))
            # "1" is the answer only if it does not go on to be "12".
            onward = list({o[length] for o in others if len(o) > length and o[:length] == tokens})
            logits = conversation.logits([*asked, *tokens[: length - 1 + bool(onward)]])[len(asked) :]
            steps = torch.stack(logits).double().softmax(-1)
            chances[choice] += float(steps[range(length), tokens[:length]].prod() * (1 - steps[-1, onward].sum()))
        return max(chances, key=chances.__getitem__)
