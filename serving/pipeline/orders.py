"""Preparing a request: its model, the terms that its headers, key and model set, and its plan."""

from dataclasses import dataclass

from serving.accounting.refusals import refuse_budgeted
from serving.api.caller import Caller
from serving.api.dialects import Json
from serving.api.intake import Intake
from serving.api.request import Ask, Request
from serving.engines.models import Model, Models
from serving.errors import invalid
from serving.policy.limits import Limits
from serving.preparing.planner import Plan
from serving.preparing.video.parts import NO_VIDEO, has_video

_LIMIT_HEADERS = (b"x-sweetspot-max-input-tokens", b"x-sweetspot-max-joules", b"x-sweetspot-max-joules-per-token")


@dataclass(slots=True)
class Order:
    """A request that has been counted and fitted to its limits."""

    request: Request
    body: Json
    model: Model
    plan: Plan
    deadline_s: float | None
    reserved_input_tokens: int


async def prepare(request: Request, caller: Caller, models: Models, intake: Intake, ask: Ask | None) -> Order:
    """Without `ask`, as for a quote, a strategy can generate nothing."""
    dialect, size_bytes = request.dialect, len(request.data)

    def read() -> tuple[Model, Json, Order | None]:
        body = intake.parse(request.data)
        model = models.find(body.get("model"))
        if not has_video(body.get(dialect.prompt_field)):
            return model, body, _order(request, body, model, model.planner.plan(dialect, body, _limits(request, model)))
        if not dialect.takes_video:
            raise invalid(dialect.prompt_field, NO_VIDEO)
        return model, body, None

    model, body, order = await intake.compute(caller, size_bytes, read)
    if order is None:
        limits, max_kv_bytes = _limits(request, model), request.number(b"x-sweetspot-max-kv-bytes")
        with caller:
            plan = await model.videos.plan(model.planner, body, limits, max_kv_bytes)
    elif ask and order.plan.revise:
        with caller:
            plan = await order.plan.revise(request, ask)
    else:
        return order
    return await intake.compute(caller, size_bytes, lambda: _order(request, body, model, plan))


def _order(request: Request, body: Json, model: Model, plan: Plan) -> Order:
    dialect, key, reserved = request.dialect, request.key, plan.input_tokens
    if key is not None and key.budget is not None and "tokens_estimated" in plan.warnings:
        counts = model.upper_bound.each(dialect.read(body | plan.changes))
        reserved = max(reserved, sum(count.tokens for count in counts))
    if reason := dialect.unpriced(body):
        refuse_budgeted(key, reason)
    if dialect.continues(body):
        plan.warnings.append("history_not_counted")
        if model.planner.context_tokens is None:
            refuse_budgeted(key, "The length of a stored history is unknown")
        reserved = max(reserved, model.planner.context_tokens or 0)
    return Order(request, body, model, plan, _deadline_s(request, model, body), reserved)


def _limits(request: Request, model: Model) -> Limits:
    """A model's limits, tightened by the request's headers."""
    if request.headers.keys().isdisjoint(_LIMIT_HEADERS):
        return model.limits
    return model.limits.tightened(Limits(*map(request.number, _LIMIT_HEADERS)))


def _deadline_s(request: Request, model: Model, body: Json) -> float | None:
    """How long the request may be held: its own word first, then its key's."""
    asked, tier, key = request.number(b"x-sweetspot-deadline-s", allow_zero=True), body.get("service_tier"), request.key
    if asked is not None:
        return asked or None
    if key is not None and key.deadline_s is not None and tier in (None, "auto", "flex"):
        return key.deadline_s or None
    return model.config.scheduling.flex_deadline_s if tier == "flex" else None
