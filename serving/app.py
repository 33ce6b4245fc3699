"""The HTTP routes, and what every request for an engine begins and ends with."""

import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.accounting.refusals import metrics_only
from serving.api.caller import Caller, Connection
from serving.api.dialects import CHAT, DIALECTS, MESSAGES
from serving.api.request import Request
from serving.errors import ApiError
from serving.faults import Fault
from serving.gateway import Gateway
from serving.ledger.records import Rate
from serving.monitoring.routes import build_router
from serving.pipeline import Pipeline, handler, relay, unpriced
from serving.pipeline.isolation import isolated_headers

Route = Callable[[Pipeline, Request, Caller], Coroutine[None, None, None]]

_ALIASES = {"rerank": "v1/rerank", "v2/rerank": "v1/rerank", "score": "v1/score"}  # as vLLM has them
_PROBES = ("ping", "ready", "readyz")  # vLLM's other names for /health
_NOT_THE_ENGINES = ("", "v1", "health", "metrics", "dashboard")
_EXPOSED = ("x-sweetspot-request-id", "retry-after", "x-should-retry")


def create_app(gateway: Gateway, root_path: str | None = None, **cors: Any) -> ASGIApp:
    """The gateway's application. A wrapped vLLM supplies the prefix that a path may have, and the options for CORS.

    Requests for an engine go straight to it. FastAPI's routing and middleware, which would cost each streamed chunk
    two more calls, serve the gateway's own pages.
    """
    cors = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": _EXPOSED} | cors
    prefix = _parts(root_path or "")
    own = FastAPI(title="SweetSpot", openapi_url=None, root_path="".join(f"/{part}" for part in prefix))
    own.include_router(build_router(gateway))

    @own.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        status, body = gateway.health()
        return JSONResponse(body, status)

    @own.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> JSONResponse:
        return JSONResponse({"status": "ok"})

    @own.exception_handler(ApiError)
    @own.exception_handler(HTTPException)
    async def refused(_: object, error: ApiError | HTTPException) -> JSONResponse:
        if isinstance(error, HTTPException):
            unknown = "unknown_route", "There is no such route. The OpenAI routes are under /v1."
            code, message = unknown if error.status_code == 404 else ("invalid_request", f"{error.detail}.")
            error = ApiError(error.status_code, code, message, headers=error.headers or {})
        return JSONResponse(error.body(), error.status, error.headers)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        # Without doubled or trailing slashes or the prefix, so that no spelling of a priced route goes unpriced.
        parts = _parts(scope["path"])
        while prefix and parts[: len(prefix)] == prefix:
            del parts[: len(prefix)]
        path = "/".join(parts)
        version, _, path = (whole := _ALIASES.get(path, path)).partition("/")
        if version == "v1" and path and (run := _route_for(scope["method"], "/" + path)):
            return await _handle(gateway.pipeline, run, scope, "/" + path, Connection(scope, receive, send))
        if gateway.config.engine_routes and whole in _PROBES:
            scope = {**scope, "path": "/health", "method": "GET"}
        elif gateway.config.engine_routes and version not in _NOT_THE_ENGINES:
            connection = Connection(scope, receive, send)
            return await _handle(gateway.pipeline, relay.relay, scope, "/" + whole, connection, at_root=True)
        return await own(scope, receive, send)

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if b"origin" not in dict(scope["headers"]):  # only a browser's requests pay for the middleware
            return route(scope, receive, send)
        return CORSMiddleware(route, gateway.config.cors_origins, **cors)(scope, receive, send)

    return app


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _route_for(method: str, path: str) -> Route | None:
    if method == "POST" and path in DIALECTS:
        return handler.serve
    if path.startswith("/energy/"):
        return unpriced.price if (method, path) == ("POST", "/energy/quote") else None
    return unpriced.list_models if method == "GET" and (path + "/").startswith("/models/") else relay.relay


async def _handle(
    pipeline: Pipeline, route: Route, scope: Scope, path: str, connection: Connection, *, at_root: bool = False
) -> None:
    intake, headers = pipeline.intake, dict(scope["headers"])
    dialect = DIALECTS.get(path) or (MESSAGES if path.startswith("/messages/") or _anthropic(headers) else CHAT)
    accounting = pipeline.accounting
    rates: tuple[Rate, ...] = ()
    try:
        if headers.get(b"upgrade", b"").lower() == b"websocket":  # on 426, Codex falls back to HTTP at once
            raise ApiError(426, "websocket_not_supported", "The gateway has no WebSockets. Send the request over HTTP.")
        if route is handler.serve and b"origin" in headers:
            _refuse_foreign_page(headers, intake.config.cors_origins)
        address, public = (scope["client"] or ["::"])[0], at_root and path in relay.PUBLIC_ROUTES
        key = await accounting.identify(dialect.authorizations(headers), headers, address, public=public)
        try:
            if key and key.metrics_only:
                raise metrics_only()
            if key and key.rates:
                accounting.rates.enter(key.rates)
                rates = key.rates
            intake.admit(connection, key)
            with connection:
                data = await intake.read(connection, headers)
        except ApiError as refusal:
            accounting.refused(key, refusal)
            raise
        headers, query = isolated_headers(headers, key), scope["query_string"].decode("latin-1")
        request = Request(dialect, key, headers, data, path, scope["method"], query, at_root=at_root)
        running = route(pipeline, request, connection)
        del data, request
        await running
    except Exception as cause:
        error = cause if isinstance(cause, ApiError) else _internal(cause)
        # Its frames hold the body and the answer, in cycles that would wait long for the collector.
        traceback.clear_frames(cause.__traceback__)
        cause.__traceback__ = cause.__context__ = None
        if not connection.answer_started:
            await connection.refuse(error, dialect)
    finally:
        connection.close()
        intake.dismiss(connection)
        accounting.rates.leave(rates)


def _refuse_foreign_page(headers: dict[bytes, bytes], origins: tuple[str, ...]) -> None:
    """A browser asks before it sends JSON to another origin, but sends the same bytes as text unasked."""
    is_json = headers.get(b"content-type", b"").lower().startswith(b"application/json")
    if not is_json and {"*", headers[b"origin"].decode("latin-1")}.isdisjoint(origins):
        raise ApiError(403, "origin_not_allowed", "This page may not call the gateway. Add it with --cors-origin.")


def _anthropic(headers: dict[bytes, bytes]) -> bool:
    return b"anthropic-version" in headers or (b"x-api-key" in headers and b"authorization" not in headers)


def _internal(error: Exception) -> ApiError:
    # The message of an exception may quote a prompt, so only its kind and place are logged.
    kind, trace = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _bug(kind, trace).occur(f"{kind} in a request:\n{trace}")
    return ApiError(500, "internal_error", "The gateway failed. Its log says where.")


@lru_cache
def _bug(kind: str, trace: str) -> Fault:
    return Fault(f"Requests no longer meet that {kind}.", logging.ERROR)
