"""The `/v1` routes that cost nothing, or whose cost the gateway cannot know."""

from contextlib import suppress
from urllib.parse import parse_qs, quote

import aiohttp
import orjson

from serving.accounting.refusals import refuse_budgeted
from serving.api.caller import Caller
from serving.api.dialects import CHAT, DIALECTS, Json
from serving.api.request import Request
from serving.config import ANY_MODEL
from serving.engines.models import Model
from serving.engines.replica import NeverSent, returned_headers
from serving.errors import ApiError, invalid
from serving.pipeline import Pipeline, energy
from serving.pipeline.orders import prepare
from serving.policy.limits import UNBOUNDED
from serving.preparing.video.parts import NO_VIDEO, hides_video

_FREE_ROUTES = ("/tokenize", "/detokenize", "/responses/input_tokens")


async def price(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    """A quote, for a body of any dialect."""
    concurrency, intake = None, pipeline.intake
    if asked := parse_qs(request.query).get("concurrency"):
        with suppress(ValueError):
            concurrency = float(asked[-1])
        if concurrency is None or not 1 <= concurrency <= UNBOUNDED:
            raise invalid("concurrency", "a number, 1 or more")
    fields = await intake.compute(caller, len(request.data), lambda: set(intake.parse(request.data)))
    dialect = next((dialect for dialect in DIALECTS.values() if dialect.prompt_field in fields), CHAT)
    order = await prepare(request._replace(dialect=dialect), caller, pipeline.models, intake, None)
    accounts = [pipeline.accounting.metering.accounts[name] for name in order.model.replicas]
    await caller.answer(200, orjson.dumps(energy.quote(order.model, order.plan, concurrency, accounts)))


async def list_models(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    if list(pipeline.models) == [ANY_MODEL]:
        return await relay(pipeline, request, caller)
    entries: dict[str, Json] = {}
    for name, model in pipeline.models.items():
        own = {"object": "model", "created": 0, "owned_by": "sweetspot", **model.entry, "id": name}
        served = [entry for each in model.replicas.values() for entry in each.served] if name == ANY_MODEL else [own]
        entries |= {entry["id"]: entry for entry in served}
    wanted = request.path.removeprefix("/models")[1:]
    if wanted and wanted not in entries:
        raise pipeline.models.unknown(wanted)
    return await caller.answer(200, orjson.dumps(entries.get(wanted, {"object": "list", "data": [*entries.values()]})))


async def relay(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    """Any other `/v1` route, passed on as it is."""
    path, data, models, intake = request.path, request.data, pipeline.models, pipeline.intake
    # An engine or a proxy may decode the path once more, and reach a priced route or one outside /v1.
    if {".", ".."} & set(path.split("/")) or {"%", "\\", ";"} & set(path):
        raise ApiError(404, "unknown_route", "There is no such route.")
    if request.method not in ("GET", "HEAD", "DELETE", "OPTIONS") and path not in _FREE_ROUTES:
        refuse_budgeted(request.key, "This route is not priced")
    body: Json = {}
    if b"json" in request.headers.get(b"content-type", b"") and data.lstrip().startswith(b"{"):
        body = await intake.compute(caller, len(data), lambda: intake.parse(data))
        if await intake.compute(caller, len(data), lambda: hides_video(body)):
            raise invalid("messages", NO_VIDEO)
    name = body.get("model") or [None, *parse_qs(request.query).get("model", ())][-1]
    model = next(iter(models.values())) if name is None else models.find(name)
    if "model" in body and model.config.upstream_model not in (None, name):
        request = request._replace(data=orjson.dumps(body | {"model": model.config.upstream_model}))
    with caller:
        response = await _send_anywhere(request, caller, model)
        try:
            await caller.start(response.status, returned_headers(response))
            async for piece in response.content.iter_any():
                caller.progressed = True
                await caller.send({"type": "http.response.body", "body": piece, "more_body": True})
        except aiohttp.ClientError:
            return  # the connection is closed with the body unfinished, which tells the client
        finally:
            response.close()
    await caller.finish(b"")


async def _send_anywhere(request: Request, caller: Caller, model: Model) -> aiohttp.ClientResponse:
    target = quote(request.path, safe="/:@") + "?" * bool(request.query) + request.query
    for replica in sorted(model.replicas.values(), key=lambda replica: not replica.healthy):
        try:
            return await replica.send(caller, request.method, target, request.headers, request.data)
        except NeverSent:
            continue
        except aiohttp.ClientError:
            raise ApiError(502, "upstream_disconnected", "The engine broke off before it answered.") from None
    raise model.unreachable(tried=True)
