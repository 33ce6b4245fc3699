"""Usage, metrics and the dashboard over HTTP. An ordinary key sees what is its own; an admin key sees everything."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from serving.accounting.refusals import admin_only, metrics_only
from serving.api.dialects import MESSAGES
from serving.errors import ApiError
from serving.gateway import Gateway
from serving.ledger.records import TIMELINE_KEPT_S, Key
from serving.monitoring import pages
from serving.monitoring.metrics import scrape
from serving.monitoring.overview import overview
from serving.monitoring.savings_process import SavingsProcess
from sweetspot import InputError

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

Handler = Callable[[Gateway, Request, Key | None], Awaitable[Response]]


def build_router(gateway: Gateway) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def add(path: str, handler: Handler) -> None:
        async def guarded(request: Request) -> Response:
            headers, address = dict(request.scope["headers"]), request.client.host if request.client else "::"
            key = await gateway.accounting.identify(
                MESSAGES.authorizations(headers), headers, address, public=path == "/metrics"
            )
            if key and key.metrics_only and path != "/metrics":
                raise metrics_only()
            try:
                return await handler(gateway, request, key)
            except InputError as error:
                raise ApiError(400, "invalid_value", str(error)) from None

        router.add_api_route(path, guarded)

    savings = SavingsProcess()
    gateway.on_drain.append(savings.stop)
    add("/metrics", _metrics)
    add("/v1/energy/requests/{id}", _request)
    add("/v1/energy/usage", _usage)
    add("/v1/energy/overview", _overview)
    add("/v1/energy/savings", partial(_savings, savings))
    router.include_router(pages.router)
    return router


def _confined_to(key: Key | None) -> int | None:
    return None if key is None or key.admin or key.metrics_only else key.id


def _json(content: Any) -> Response:
    return Response(orjson.dumps(content), media_type="application/json", headers={"cache-control": "no-store"})


async def _metrics(gateway: Gateway, _: Request, key: Key | None) -> Response:
    return StreamingResponse(scrape(gateway, _confined_to(key), has_keys=key is not None), media_type=_PROMETHEUS_TEXT)


async def _request(gateway: Gateway, request: Request, key: Key | None) -> Response:
    from serving.ledger.request_queries import find_request

    ledger, name = gateway.accounting.ledger, request.path_params["id"]
    if re.fullmatch(r"\w{1,64}", name) and (row := await ledger.read(find_request, name, _confined_to(key))):
        return _json(row)
    raise ApiError(404, "request_not_found", "This key has no finished request with that id; see energy.request_id.")


async def _usage(gateway: Gateway, request: Request, key: Key | None) -> Response:
    from serving.ledger.reports import usage_json

    name, since, until = map(request.query_params.get, ("key", "since", "until"))
    if key is not None and not key.admin and name not in (None, key.name):
        raise admin_only("see another key's usage")
    key_id, accounting = _confined_to(key), gateway.accounting
    query = usage_json, accounting.settings.factors, key_id if name is None else name, since, until
    return _json(orjson.Fragment(await accounting.ledger.read(*query, everyone=key_id is None)))


async def _overview(gateway: Gateway, request: Request, key: Key | None) -> Response:
    span = request.query_params.get("span_s", "900")
    if not re.fullmatch(r"[0-9]{1,5}", span) or not 60 <= int(span) <= TIMELINE_KEPT_S:
        raise InputError(f"span_s is {span[:40]!r}; give whole seconds from 60 to {TIMELINE_KEPT_S}")
    return _json(await overview(gateway, key, int(span)))


async def _savings(process: SavingsProcess, gateway: Gateway, request: Request, key: Key | None) -> Response:
    from serving.ledger.scope import Scope

    if key is not None and not key.admin:
        raise admin_only("see the savings")
    since, until = map(request.query_params.get, ("since", "until"))
    Scope.of_days(since, until)
    return _json(await process.savings(gateway.accounting.ledger.location, since, until))
