"""Keeping a reasoning model from spending the whole of the gateway's output cap on thought.

vLLM refuses a budget for thinking unless it has a reasoning parser, and no route says whether it has. So the budget is
offered, and a refused request is sent again without it. vLLM refuses before it does any work: with a 400, with an error
inside a stream, or by breaking off a Responses stream that has just begun.
"""

import time

import aiohttp

from serving.api.dialects import Dialect, Json
from serving.api.events import texts_in
from serving.api.request import Request
from serving.truncation.planner import RequestPlan
from serving.upstreams.models import Model
from serving.upstreams.replica import Replica

REFUSAL = b"thinking_token_budget"
_HEAD_BYTES = 2**20  # a Responses stream begins by repeating the request's tools and instructions
_OFFER_AGAIN_S = 600  # the engine may have been started anew


def may_bound(replica: Replica) -> bool:
    return replica.kind.bounds_thinking and time.monotonic() > replica.thinking_refused_s + _OFFER_AGAIN_S


def too_old(model: Model, replica: Replica, dialect: Dialect) -> bool:
    """Whether the replica's version of vLLM ignores a budget for thinking on this route. If so, that is logged."""
    version, since = replica.version, dialect.vllm_bounds_thinking_since
    if version is None or version >= since:
        return False
    runs, needed = (".".join(map(str, each)) for each in (version, since))
    model.warn_once(
        f"Upstream {replica.name} runs vLLM {runs}, which cannot bound thinking on /v1{dialect.path}, so a capped "
        f"answer may be all thought. That needs vLLM {needed}."
    )
    return True


def thinking_fields(request: Request, model: Model, plan: RequestPlan, *, offer: bool) -> Json:
    """The fields that bound thinking: to none for a summary, or to leave room under a cap that the gateway has set.

    The answer keeps `answer_tokens`, within a quarter to a half of the cap.
    """
    if request.summarizes is not None:
        return request.dialect.thinking_bounded(request.body, 0, offer=offer)
    if (cap := plan.output_cap) is None or not (plan.output_limited and plan.pricing.choices):
        return {}
    answer_tokens = max(cap // 4, min(model.config.truncation.answer_tokens, (cap + 1) // 2))
    return request.dialect.thinking_bounded(request.body, cap - answer_tokens, offer=offer)


async def head_unless_refused(response: aiohttp.ClientResponse) -> bytes | None:
    """What a stream sent up to its first token; None if the engine refused the budget for thinking."""
    head = b""
    try:
        while len(head) < _HEAD_BYTES and (data := await response.content.readany()):
            head += data
            if any(texts_in(head)):
                return head
    except aiohttp.ClientPayloadError:
        if head and b"response.created" not in head:
            raise
        return None
    return None if b'"error"' in head and REFUSAL in head else head
