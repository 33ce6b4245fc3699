"""Marking a model's answers."""

import pytest
import torch

import salicache
from salicache.evaluation.accuracy import AccuracyEval
from salicache.evaluation.questions import Question
from tests.video import clips, models


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("3", "3.5 metres", False),
        ("-5", "5", False),
        ("3", "3.", True),
        ("红色", "红色的车", True),
        ("red", "A red van", True),
        ("red", "reddish", False),
    ],
)
def test_a_free_reply_must_begin_with_the_answer(answer, reply, right):
    assert Question("a.mp4", "what", answer).accepts(reply) is right


@pytest.mark.parametrize(("second", "reply"), [("2", "12"), (".", "1")])
def test_a_choice_may_begin_with_another(second, reply):
    model, processor = models.build("qwen3_vl")
    one, then = processor.tokenizer.convert_tokens_to_ids(["1", second])

    def forced(module, args, output):
        if args:
            output.logits = 20.0 * torch.eye(output.logits.shape[-1])[torch.where(args[0] == one, then, one)]
        return output

    question = Question("a.mp4", "what", "12", ("12", "1", "5"))
    exam = AccuracyEval(model, processor, salicache.read_video(clips.busy(4)), [question])
    with model.register_forward_hook(forced):
        assert exam.run({"unpruned": salicache.Options(keep=1.0)})["unpruned"]["replies"] == [reply]
