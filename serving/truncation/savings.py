"""What truncation and video pruning saved on one request, once the engine has said how much it had cached."""

from typing import Any

from serving.pricing import Usage
from serving.truncation.planner import RequestPlan

_KEPT = 0.7  # of the earlier requests' weight, with each new one


class CacheHits:
    """The share of the expected cache hits that one engine has lately granted."""

    def __init__(self) -> None:
        self._expected = self._granted = 0.0

    def saw(self, expected_tokens: float, cached_tokens: int | None) -> None:
        if expected_tokens and cached_tokens is not None:
            self._expected = _KEPT * self._expected + expected_tokens
            self._granted = _KEPT * self._granted + min(cached_tokens, expected_tokens)

    def borne_out(self, sent: RequestPlan, other: RequestPlan, cached_tokens: int | None) -> tuple[int, int]:
        """The real hits of the prompt that was sent, and those that the other one would have had."""
        if cached_tokens is None:
            return sent.cached_tokens, other.cached_tokens
        cached = min(cached_tokens, sent.input_tokens)
        likely = other.cached_tokens * (self._granted / self._expected if self._expected else 1.0)
        # An engine that knew more than was expected had seen this request before, and would have known the other too.
        surplus = max(0.0, cached - sent.cached_tokens) / max(1.0, sent.input_tokens - sent.cached_tokens)
        return cached, round(likely + surplus * (other.input_tokens - likely))


def encoded_share(plan: RequestPlan, usage: Usage) -> float:
    """The share of the videos that passed through the vision tower, and were not in the prefix cache."""
    if not (plan.video and plan.video["tokens_after"] and usage.cached_tokens):
        return 1.0
    return min(1.0, (usage.input_tokens - usage.cached_tokens) / int(plan.video["tokens_after"]))


def settle_savings(plan: RequestPlan, usage: Usage, hits: CacheHits, encoded: float) -> dict[str, Any]:
    """Correct the plan's figures by what the engine did, and return the row's fields."""
    hits.saw(plan.cached_tokens, usage.cached_tokens)
    facts: dict[str, Any] = {}
    if video := plan.video:
        video["tower_joules"] *= encoded
        video["tower_joules_before"] *= encoded
        facts["tower_joules"] = video["tower_joules"]
        facts["pruned_tokens"] = video["tokens_before"] - video["tokens_after"]
        facts["pruned_tower_joules"] = video["tower_joules_before"] - video["tower_joules"]
    cutter = plan.shadow if isinstance(plan.shadow, RequestPlan) else plan
    if (cut := cutter.truncation) is None:
        return facts
    if uncut := cutter.uncut:
        if cutter is plan:
            cached_after, cached_before = hits.borne_out(cutter, uncut, usage.cached_tokens)
        else:
            cached_before, cached_after = hits.borne_out(uncut, cutter, usage.cached_tokens)
        before = uncut.pricing.of(usage._replace(input_tokens=uncut.input_tokens, cached_tokens=cached_before))
        after = cutter.pricing.of(usage._replace(input_tokens=cutter.input_tokens, cached_tokens=cached_after))
        summary_joules = plan.summary["energy_joules"] if plan.summary else 0
        cutter.truncation = cut = cut._replace(saved_joules=before - after - summary_joules)
        facts["cached_before"] = cached_before
    facts |= {name: getattr(cut, name) for name in ("tokens_before", "tokens_after", "saved_joules")}
    return facts | {"shadow": cutter is not plan}
