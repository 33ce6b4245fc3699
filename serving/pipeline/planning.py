"""Planning a request: its model, its fit to the limits, and the terms that its headers, key and model set."""

from serving.accounting.refusals import admin_only, refuse_budgeted, refuse_model
from serving.accounting.stored_responses import StoredResponses
from serving.api.caller import JSON_TYPE, Caller
from serving.api.dialects import Json
from serving.api.request import LIMIT_HEADERS, Request
from serving.errors import ApiError, invalid
from serving.ledger.records import Key, Stored
from serving.limits import RequestLimits
from serving.pipeline import Pipeline
from serving.truncation.planner import RequestPlan, cannot_count
from serving.upstreams.models import Model, Models
from serving.video.parts import NO_VIDEO, has_video, hides_video, may_hold_video
from sweetspot.pacing import MAX_PACE_MS, PACE_HEADER, UNREAD_PACE_HEADER, Paces

_BYTES_A_SPARE_TOKEN = 5  # the most that a count without a tokenizer takes for one
_INSTRUCTION_TOKENS = 128


async def prepare(
    pipeline: Pipeline, request: Request, caller: Caller, *, quote: bool = False
) -> tuple[Request, Model, RequestPlan]:
    """Parse a request, find its model, and fit it to its limits. Raises `ApiError` if it cannot be served."""
    dialect, key, intake = request.dialect, request.key, pipeline.intake
    rough = not quote and not (key and key.budgeted)  # quotes and reservations need exact counts

    def read() -> tuple[Request, Model, RequestPlan | None]:
        """All that needs no waiting. The plan is None until a video has been decoded, or a stored history found."""
        body = intake.parse(request.data)
        parsed = request._replace(body=body, headers=request.headers | dict([JSON_TYPE]))
        if body.get("stream") and dialect.keep_alive and not quote:
            caller.streams = dialect
        # The operator chose the model that writes summaries.
        model = permitted(key if request.summarizes is None else None, pipeline.models, body.get("model"))
        if may_hold_video(request.data):
            if dialect.takes_video and has_video(body.get(dialect.prompt_field)):
                return parsed, model, None
            if hides_video(body):
                raise invalid(dialect.prompt_field, NO_VIDEO)
        return parsed, model, None if dialect.continues(body) else _planned(parsed, model, rough)

    request, model, plan = await intake.compute(caller, request.data, read)
    if plan is None and dialect.takes_video:
        limits, max_kv_bytes = _limits(request, model), request.number(b"x-sweetspot-max-kv-bytes")
        with caller:
            pruned = await model.videos.plan(model.planner_for(key), request.body, limits, max_kv_bytes)
        pruned.summarizer = None  # its messages are no longer the request's own
        plan = await intake.compute(caller, request.data, lambda: _with_terms(request, model, pruned, None))
    elif plan is None:
        with caller:
            history = await continued(request, pipeline.stored)
        plan = await intake.compute(caller, request.data, lambda: _planned(request, model, rough, history))
    return request, model, plan


def permitted(key: Key | None, models: Models, name: object) -> Model:
    """The model that a request names. A key is not told of models that it may not use."""
    if name is not None:
        refuse_model(key, name)
    model = models.find(name)
    if name is None:
        refuse_model(key, model.name)
    return model


async def continued(request: Request, stored: StoredResponses) -> Stored | None:
    """The stored response that a request continues, which must be its key's own."""
    body, key = request.body, request.key
    if body.get("conversation") and key is not None and not key.admin:
        raise admin_only("use a conversation, since the gateway does not know whose it is")
    return await stored.find(body["previous_response_id"], key) if body.get("previous_response_id") else None


def _planned(request: Request, model: Model, rough: bool, history: Stored | None = None) -> RequestPlan:
    planner, limits = model.planner_for(request.key), _limits(request, model)
    plan = planner.plan(request.dialect, request.body, limits, _tokens(history), rough=rough)
    return _with_terms(request, model, plan, history)


def _with_terms(request: Request, model: Model, plan: RequestPlan, history: Stored | None) -> RequestPlan:
    """Complete a plan with what the request's headers, key and model set."""
    dialect, key, body, reserved = request.dialect, request.key, request.body, plan.input_tokens + plan.spare_tokens
    if request.summarizes is not None:
        if plan.truncation:  # a summary of what was left would pass for the whole
            raise ApiError(400, "context_length_exceeded", "What it was to summarize is over the limits.")
        plan.conversation = request.summarizes
    if key is not None and key.budgeted:
        if name := dialect.uncountable(body):
            raise cannot_count(name)
        if "tokens_estimated" in plan.warnings:
            counts = model.upper_bound.each(dialect.prompts(body | plan.changes, _tokens(history)))
            reserved = max(reserved, sum(count.tokens for count in counts) + _BYTES_A_SPARE_TOKEN * plan.spare_tokens)
    if reason := dialect.unpriced(body):
        refuse_budgeted(key, reason)
    if dialect.continues(body) and (history is None or history.tokens is None or body.get("conversation")):
        plan.warnings.append("history_not_counted")
        if model.planner.context_tokens is None:
            refuse_budgeted(key, "The length of a stored history is unknown")
        reserved = max(reserved, model.planner.context_tokens or 0)
    if plan.pricing.choices:  # holding and pacing make requests share decode steps, and an embedding has none
        plan.deadline_s = _deadline_s(request, model)
        paces, plan.is_read = paces_of(request, model), bool(body.get("stream")) and not _is_structured(body)
        plan.paces = paces if plan.is_read else paces.unread()
    holder = history.upstream if history else None
    plan.replicas = [holder] if holder and holder in model.replicas else model.with_adapter(body.get("model"))
    plan.reserved_input_tokens = reserved
    return plan


def _tokens(history: Stored | None) -> int:
    return (history.tokens or 0) if history else 0


def _limits(request: Request, model: Model) -> RequestLimits:
    """The key's limits or else the model's, tightened by the request's headers."""
    limits = model.planner_for(request.key).settings.limits
    if not request.headers.keys().isdisjoint(LIMIT_HEADERS):
        limits = limits.tightened(RequestLimits(*map(request.number, LIMIT_HEADERS)))
    if request.summarizes is not None and limits.max_input_tokens:  # the instruction may follow a full prompt
        return limits._replace(max_input_tokens=limits.max_input_tokens + _INSTRUCTION_TOKENS)
    return limits


def _deadline_s(request: Request, model: Model) -> float | None:
    """How long the request may be held: its own word first, then its key's."""
    tier, key = request.body.get("service_tier"), request.key
    if (asked := request.number(b"x-sweetspot-deadline-s", allow_zero=True)) is not None:
        return asked or None
    if key is not None and key.deadline_s is not None and tier in (None, "auto", "flex"):
        return key.deadline_s or None
    return model.config.scheduling.flex_deadline_s if tier == "flex" else None


def paces_of(request: Request, model: Model) -> Paces:
    """The headers' paces, or else the key's, or else the model's."""
    key, config = request.key, model.config
    usual = Paces(
        config.pace_ms if key is None or key.pace_ms is None else key.pace_ms,
        config.unread_pace_ms if key is None or key.unread_pace_ms is None else key.unread_pace_ms,
    )
    return usual.overridden(_asked_ms(request, PACE_HEADER), _asked_ms(request, UNREAD_PACE_HEADER))


def _asked_ms(request: Request, header: str) -> float | None:
    asked = request.number(header.encode(), allow_zero=True)
    if asked is not None and asked > MAX_PACE_MS:
        raise invalid(header, f"at most {MAX_PACE_MS}")
    return asked


def _is_structured(body: Json) -> bool:
    """Whether the whole answer must follow a schema or a grammar, in any dialect."""
    nested = (each.get("format") for name in ("text", "output_config") if isinstance(each := body.get(name), dict))
    kinds = [each.get("type") for each in (body.get("response_format"), *nested) if isinstance(each, dict)]
    return "json_schema" in kinds or "json_object" in kinds or bool(body.get("structured_outputs"))
