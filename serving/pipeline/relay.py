"""The other routes, whose cost the gateway cannot know: who may use them, and passing them on as they are."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from urllib.parse import parse_qs

import aiohttp
import orjson

from serving.accounting.refusals import admin_only, refuse_budgeted, refuse_model
from serving.api.caller import Caller
from serving.api.dialects import Json
from serving.api.request import Request
from serving.errors import ApiError, invalid
from serving.ledger.records import Stored
from serving.pipeline import Pipeline
from serving.pipeline.isolation import isolated
from serving.pipeline.planning import continued, paces_of, permitted
from serving.upstreams.models import Model
from serving.upstreams.replica import NotBegun, Replica
from serving.upstreams.transport import returned_headers
from serving.video.parts import NO_VIDEO, hides_video

PUBLIC_ROUTES = ("/tokenize", "/detokenize", "/tokenizer_info", "/version", "/load", "/docs", "/openapi.json")
"""Those beside `/v1` for which vLLM asks no key, and which neither use the GPU nor change anything."""
_READING = ("GET", "HEAD", "OPTIONS")
_FREE_ROUTES = ("/tokenize", "/detokenize", "/responses/input_tokens", "/messages/count_tokens")
_ADAPTER_ROUTES = ("/load_lora_adapter", "/unload_lora_adapter")
_OBJECT = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*\{")  # also after a BOM or in UTF-16, as Python's servers read it
_NOT_AN_ID = ("input_tokens", "render", "compact")  # after /responses/
_ADMINISTERING = re.compile(
    r"(?<![a-z])(lora|adapter|fault|admin|control|config|weight|checkpoint|cache|profile|scale|rpc|slots|(un|re)?load"
    r"|sleep|wake|pause|resume|reset|abort|shutdown|restart|update|release|flush|server_info|health_generate)"
)
# Engines show these to anyone, and the gateway does not know whose each is.
_SHARED_STORES = re.compile(r"/(files|uploads|batches|messages/batches|conversations|vector_stores)(/|$)|/responses$")
_SHARED_TO_READ = re.compile(r"/(chat/completions|videos|containers)(/|$)")


async def relay(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    path, data, models, intake = request.path, request.data, pipeline.models, pipeline.intake
    # An engine or a proxy may decode the path once more, and reach a priced route or one outside /v1.
    if {".", ".."} & set(path.split("/")) or {"%", "\\", ";"} & set(path):
        raise ApiError(404, "unknown_route", "There is no such route.")
    with caller:
        stored = await _admit(pipeline, request)
    body: Json = {}
    is_json = b"json" in request.headers.get(b"content-type", b"json").lower() and _OBJECT.match(data)
    if is_json or (data and path.startswith("/responses/")):
        body = await intake.compute(caller, data, lambda: intake.parse(data))
        if await intake.compute(caller, data, lambda: hides_video(body)):
            raise invalid("messages", NO_VIDEO)
    request = request._replace(body=body)
    with caller:
        stored = await continued(request, pipeline.stored) or stored
    name = body.get("model") or [None, *parse_qs(request.query).get("model", ())][-1]
    holders = [model for model in models.values() if stored and stored.upstream in model.replicas]
    model = next(iter(holders or models.values())) if name is None else permitted(request.key, models, name)
    if data and not body:  # it may name any model that the engine has
        refuse_model(request.key, None)
    elif name is None and stored is None and not (request.at_root and not data):
        refuse_model(request.key, model.name)
    holder = model.replicas.get(stored.upstream or "") if stored else None
    replicas = [holder] if holder else [model.replicas[each] for each in model.with_adapter(name) or model.replicas]
    with caller, ExitStack() as unpriced_work:
        if path in _ADAPTER_ROUTES and request.method == "POST":
            response = await _change_adapter(request, caller, model)
        else:
            response = await _send(request, caller, model, replicas, partial(_as_unseen, pipeline, unpriced_work))
        try:
            await caller.start(response.status, returned_headers(response))
            async for piece in response.content.iter_any():
                caller.progressed = True
                await caller.write(piece)
        except aiohttp.ClientError:
            return  # the connection is closed with the body unfinished, which tells the client
        finally:
            response.close()
    await caller.finish(b"")


async def _admit(pipeline: Pipeline, request: Request) -> Stored | None:
    """Refuse what this key may not do. Gives the stored response that the route is about, if that is known."""
    key, method, path = request.key, request.method, request.path.lower()
    _, first, name, action, *_ = [*request.path.split("/"), "", ""]
    if first.lower() == "responses" and name and not (method == "POST" and name in _NOT_AN_ID and not action):
        stored = await pipeline.stored.find(name, key)
        if method == "POST" and action != "cancel":
            refuse_budgeted(key, "This route is not priced")
        return stored
    if key is not None and not key.admin:
        if _administers(request):
            raise admin_only("use a route that administers an engine")
        if _SHARED_STORES.match(path) or (method == "GET" and _SHARED_TO_READ.match(path)):
            raise admin_only("use a route whose contents all keys would share")
    if _may_use_the_gpu(request) and not _administers(request):
        refuse_budgeted(key, "This route is not priced")
    return None


def _administers(request: Request) -> bool:
    method, path = request.method, request.path.lower()
    if path.startswith("/responses/"):  # each belongs to the key that made it
        return False
    if path == "/models" or path.startswith("/models/"):
        return method not in _READING
    harmless = request.at_root and path in PUBLIC_ROUTES
    return method not in (*_READING, "POST") or (_ADMINISTERING.search(path) is not None and not harmless)


def _may_use_the_gpu(request: Request) -> bool:
    return request.method == "POST" and request.path.lower() not in _FREE_ROUTES


def _as_unseen(pipeline: Pipeline, until: ExitStack, replica: Replica) -> None:
    """Tell a replica's meter that its GPUs do work which nobody is charged for, until the stack closes."""
    unseen, token = pipeline.accounting.metering.accounts[replica.name].gpus.unseen, object()
    unseen.begin_relaying(token, time.monotonic())
    until.callback(lambda: unseen.end_relaying(token, time.monotonic()))


async def _change_adapter(request: Request, caller: Caller, model: Model) -> aiohttp.ClientResponse:
    """Load or unload a LoRA adapter on every replica that needs it. Gives the first failure, or else a success."""
    await model.probe()
    body, loading, replicas = request.body, request.path == _ADAPTER_ROUTES[0], [*model.replicas.values()]
    needed = [r for r in replicas if (body.get("lora_name") in r.adapters) != loading or body.get("load_inplace")]
    sending = (_send(request, caller, model, [each], None) for each in needed or replicas[:1])
    outcomes = await asyncio.gather(*sending, return_exceptions=True)
    answers = sorted((each for each in outcomes if isinstance(each, aiohttp.ClientResponse)), key=lambda each: each.ok)
    errors = [each for each in outcomes if isinstance(each, BaseException)]
    for answer in answers[not errors :]:
        answer.close()
    await model.probe()
    if errors:
        raise errors[0]
    return answers[0]


async def _send(
    request: Request, caller: Caller, model: Model, replicas: list[Replica], on_work: Callable[[Replica], None] | None
) -> aiohttp.ClientResponse:
    """Send the request to the first of the replicas that can be reached."""
    body, name = request.body, model.config.upstream_model
    works, administers = _may_use_the_gpu(request), _administers(request)
    lend_key = not administers or request.key is not None  # a key that has come this far is an admin's
    paces = paces_of(request, model) if works and not administers else None
    for replica in sorted(replicas, key=lambda replica: not model.takes_requests(replica)):
        sent = body | {"model": name} if "model" in body and name not in (None, body["model"]) else body
        if body and works and not administers:
            sent = isolated(sent, request, model.config, replica.kind)
        data = request.data if sent is body else orjson.dumps(sent)
        if works and on_work:
            on_work(replica)
        try:
            return await replica.send(caller, request, data, paces, model.silent_tokens(body), lend_key=lend_key)
        except NotBegun:
            continue
        except aiohttp.ClientError:
            raise ApiError(502, "upstream_disconnected", "The engine broke off before it answered.") from None
    raise model.unreachable(tried=True)
