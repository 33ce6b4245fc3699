"""How well truncation keeps the prefix cache, and how often `extract` keeps the answer. Run from the checkout:

python -m benchmarks.truncation
"""

import json
import os
from typing import Any

from serving.api.dialects import CHAT
from serving.config import TruncationConfig
from serving.policy.extract import extract
from serving.preparing.counting.counter import Counter
from serving.preparing.counting.template import ChatTemplate
from serving.preparing.counting.tokenizer import Tokenizer, load_tokenizer
from serving.preparing.planner import Planner
from sweetspot import DEFAULT_PROFILE, load_profile
from tests.gateway import handbook
from tests.gateway.chats import conversation

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, ANSWER_TOKENS = 60, 190


def prefix_reuse(tokenizer: Tokenizer, **truncation: Any) -> dict[str, float]:
    """Replay one chat. Shares are over the requests from the first cut on; joules are predicted, over all."""
    assert tokenizer.chat_template is not None
    template, profile = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens), load_profile(DEFAULT_PROFILE)
    settings = TruncationConfig(**truncation)
    planner = Planner(profile, Counter(tokenizer, 0), settings)
    previous, sent, reused, joules, cutting = "", 0, 0, 0.0, False
    for turn in range(1, TURNS + 1):
        body = {"messages": conversation(turn), "max_tokens": ANSWER_TOKENS}
        plan = planner.plan(CHAT, body, settings.limits)
        prompt = template.render((body | plan.changes)["messages"], {}) or ""
        cached = min(plan.input_tokens, tokenizer.count(os.path.commonprefix([previous, prompt])))  # noqa: RUF071
        joules += profile.energy.request(plan.input_tokens, ANSWER_TOKENS, profile.full_load, cached)
        cutting = cutting or plan.truncation is not None
        if cutting or not settings.limits.any:
            sent, reused = sent + plan.input_tokens, reused + cached
        previous = prompt
    return {"prefix_share": reused / sent, "predicted_joules": joules}


def answers_kept(counter: Counter, shuffles: int) -> dict[str, float]:
    """The share of questions whose passage is whole in a quarter of the document."""
    kept = dict.fromkeys(("extract", "extract, question inside", "head", "tail", "head and tail"), 0)
    cases = list(handbook.cases(shuffles))
    for document, question, passage in cases:
        tokens, chars = counter.text(document) / 4, len(document) // 4
        shortened = (
            extract(document, question, tokens, counter.text),
            extract(f"{document}\n\n{question}", None, tokens, counter.text),
            document[:chars],
            document[-chars:],
            document[: chars // 2] + document[-chars // 2 :],
        )
        for method, text in zip(kept, shortened, strict=True):
            kept[method] += passage in text
    return {method: count / len(cases) for method, count in kept.items()}


def main() -> None:
    tokenizer = load_tokenizer(TOKENIZER)
    policies: dict[str, dict[str, Any]] = {
        "no limit": {},
        "8,192 tokens": {"max_input_tokens": 8192},
        "8,192 tokens, oldest turn dropped each time": {"max_input_tokens": 8192, "keep": 1},
        "70 J a request": {"max_joules": 70},
    }
    results = {
        "prefix_reuse": {name: prefix_reuse(tokenizer, **policy) for name, policy in policies.items()},
        "answers_kept": answers_kept(Counter(tokenizer, 0), shuffles=10),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
