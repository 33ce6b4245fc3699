"""The `/v1` routes that the gateway answers itself, at no cost: quotes and the list of models."""

from contextlib import suppress
from urllib.parse import parse_qs

import orjson

from serving.accounting.refusals import refuse_model
from serving.api.caller import JSON_TYPE, Caller
from serving.api.dialects import CHAT, DIALECTS, Dialect, Json
from serving.api.request import Request
from serving.config import ANY_MODEL
from serving.errors import invalid
from serving.limits import UNBOUNDED
from serving.pipeline import Pipeline, energy
from serving.pipeline.planning import prepare
from serving.pipeline.relay import relay


async def price(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    """A quote, for a body of any dialect."""
    concurrency, intake = None, pipeline.intake
    if asked := parse_qs(request.query).get("concurrency"):
        with suppress(ValueError):
            concurrency = float(asked[-1])
        if concurrency is None or not 1 <= concurrency <= UNBOUNDED:
            raise invalid("concurrency", "a number, 1 or more")
    dialect = await intake.compute(caller, request.data, lambda: _dialect(request, intake.parse(request.data)))
    _, model, plan = await prepare(pipeline, request._replace(dialect=dialect), caller, quote=True)
    accounts = [pipeline.accounting.metering.accounts[name] for name in model.replicas]
    await caller.answer(200, orjson.dumps(energy.quote(model, plan, concurrency, accounts)))


def _dialect(request: Request, body: Json) -> Dialect:
    if route := parse_qs(request.query).get("route"):
        if route[-1].removeprefix("/v1") not in DIALECTS:
            raise invalid("route", "one of " + ", ".join(f"/v1{path}" for path in DIALECTS))
        return DIALECTS[route[-1].removeprefix("/v1")]
    found = next((dialect for dialect in DIALECTS.values() if dialect.recognises(body)), CHAT)
    return request.dialect if found is CHAT else found


async def list_models(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    allowed = request.key.models if request.key else None
    if list(pipeline.models) == [ANY_MODEL] and allowed is None and not pipeline.models[ANY_MODEL].adapters:
        return await relay(pipeline, request, caller)
    entries: dict[str, Json] = {}
    for name, model in pipeline.models.items():
        own = {"object": "model", "created": 0, "owned_by": "sweetspot", **model.entry, "id": name}
        served = [entry for each in model.replicas.values() for entry in each.served] if name == ANY_MODEL else [own]
        entries |= {entry["id"]: entry for entry in served if allowed is None or entry["id"] in allowed}
    wanted = request.path.removeprefix("/models")[1:]
    if wanted and wanted not in entries:
        refuse_model(request.key, wanted)
        raise pipeline.models.unknown(wanted)
    body = orjson.dumps(entries.get(wanted, {"object": "list", "data": [*entries.values()]}))
    pacing = next((each.pacing_headers for each in pipeline.models.replicas.values() if each.paces), ())
    return await caller.answer(200, body, [JSON_TYPE, *pacing])  # for a central gateway in front of this one
