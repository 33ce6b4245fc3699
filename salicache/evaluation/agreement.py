"""How close a pruned model stays to the unpruned one's own answer."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import torch
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU

from salicache.cache import kv_bytes
from salicache.chat import prepare_inputs
from salicache.evaluation.conversation import Conversation
from salicache.evaluation.methods import Evaluation, Trial
from salicache.video import Video


class AgreementEval(Evaluation):
    """One question about one video. Run `UNPRUNED` first: each method is fed its answer, and then writes its own."""

    writes_answers = True  # which is the slow part

    def __init__(self, model: Any, processor: Any, video: Video, question: str, max_new_tokens: int) -> None:
        super().__init__(model, processor, max_new_tokens)
        self._inputs = prepare_inputs(model, processor, video, question)
        self._blind_inputs = prepare_inputs(model, processor, None, question)
        self._reference: tuple[list[int], torch.Tensor] | None = None  # the first trial's answer and log-probabilities

    def _trial(self, blind: bool) -> Trial:
        conversation = Conversation(self._model, self._blind_inputs if blind else self._inputs)
        # With no video the cache is the stock one, which is counted at 16 bits like the others.
        plain_bytes = conversation.cache.get_seq_length() * self._adapter.geometry.kv_bytes_per_token
        size = plain_bytes if blind else kv_bytes(conversation.cache)
        forced = self._reference[0] if self._reference else conversation.greedy([], self._max_new_tokens)
        ours = torch.stack(conversation.logits(forced[:-1])).float().log_softmax(-1).cpu()
        self._reference = self._reference or (forced, ours)
        theirs = self._reference[1]
        return {
            "steps": len(theirs),
            "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
            "mean_kl": max(0.0, float((theirs.exp() * (theirs - ours)).sum(-1).mean())),
            "kv_bytes": size,
            "answer": self._text(conversation.greedy([], self._max_new_tokens)) if self.writes_answers else None,
        }


def score_method(clips: Sequence[Trial], references: Sequence[Trial]) -> dict[str, Any]:
    """A method's scores as means over clips, each with the same weight. BLEU is of the corpus, from 0 to 100."""
    agreements = [clip["top1_agreement"] for clip in clips]
    figures = {
        "top1_agreement": fmean(agreements),
        "top1_standard_error": stdev(agreements) / len(clips) ** 0.5 if len(clips) > 1 else None,
        **{key: fmean(clip[key] for clip in clips) for key in ("mean_kl", "visual_tokens", "kv_bytes")},
        "times_fewer_bytes": sum(clip["kv_bytes"] for clip in references) / sum(clip["kv_bytes"] for clip in clips),
    }
    answers, wanted = [clip["answer"] for clip in clips], [clip["answer"] for clip in references]
    if None in answers:
        return figures | dict.fromkeys(("exact_match", "bleu", "rouge_l"))
    pairs, rouge = list(zip(wanted, answers, strict=True)), RougeScorer(["rougeL"])
    return figures | {
        "exact_match": fmean(target == answer for target, answer in pairs),
        "bleu": min(100.0, BLEU(effective_order=True).corpus_score(answers, [wanted]).score),
        "rouge_l": fmean(rouge.score(*pair)["rougeL"].fmeasure for pair in pairs),
    }
