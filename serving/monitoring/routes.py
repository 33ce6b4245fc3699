"""Usage, metrics and the dashboard over HTTP. An ordinary key sees what is its own; an admin key sees everything."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from serving.accounting.facade import Accounting
from serving.accounting.refusals import admin_only, metrics_only
from serving.errors import ApiError
from serving.ledger.records import TIMELINE_KEPT_S, Key
from serving.monitoring.metrics import Scrape
from sweetspot import InputError, Profile

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_ASSETS = {"dashboard.js": "text/javascript", "charts.js": "text/javascript", "dashboard.css": "text/css"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

Handler = Callable[[Accounting, Request, Key | None], Awaitable[Response]]


def build_router(accounting: Accounting) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def add(path: str, handler: Handler) -> None:
        async def guarded(request: Request) -> Response:
            key = await accounting.authenticate(request.headers.get("authorization"))
            if key and key.metrics_only and handler is not _metrics:
                raise metrics_only()
            try:
                return await handler(accounting, request, key)
            except InputError as error:
                raise ApiError(400, "invalid_value", str(error)) from None

        router.add_api_route(path, guarded)

    add("/metrics", _metrics)
    add("/v1/energy/requests/{id}", _request)
    add("/v1/energy/usage", _usage)
    add("/v1/energy/overview", _overview)
    router.add_api_route("/dashboard", lambda: _file("index.html", "text/html"))
    router.add_api_route("/dashboard/{name}", _asset)
    return router


def _confined_to(key: Key | None) -> int | None:
    return None if key is None or key.admin or key.metrics_only else key.id


def _json(content: Any) -> Response:
    return Response(orjson.dumps(content), media_type="application/json", headers={"cache-control": "no-store"})


async def _metrics(accounting: Accounting, _: Request, key: Key | None) -> Response:
    key_id = _confined_to(key)
    budgets = []
    if key is not None and accounting.status()["ledger"] == "ok":
        with suppress(ApiError):  # a scrape matters most while the ledger is down
            budgets = await accounting.read(lambda views: views.budgets(key_id))
    return Response(generate_latest(Scrape(accounting, key_id, budgets)), media_type=_PROMETHEUS_TEXT)


async def _request(accounting: Accounting, request: Request, key: Key | None) -> Response:
    if row := await accounting.read(lambda views: views.request(_confined_to(key), request.path_params["id"])):
        return _json(row)
    raise ApiError(404, "request_not_found", "This key has no finished request with that id; see energy.request_id.")


async def _usage(accounting: Accounting, request: Request, key: Key | None) -> Response:
    name, since, until = map(request.query_params.get, ("key", "since", "until"))
    if key is not None and not key.admin and name not in (None, key.name):
        raise admin_only("see another key's usage")
    return _json(await accounting.read(lambda views: views.usage(_confined_to(key), name, since, until)))


async def _overview(accounting: Accounting, request: Request, key: Key | None) -> Response:
    span = request.query_params.get("span_s", "900")
    if not re.fullmatch(r"[0-9]{1,5}", span) or not 60 <= int(span) <= TIMELINE_KEPT_S:
        raise InputError(f"span_s is {span[:40]!r}; give whole seconds from 60 to {TIMELINE_KEPT_S}")
    key_id = _confined_to(key)
    status, accounts = accounting.status(), accounting.metering.accounts
    profiles = {name: profile for account in accounts.values() for name, profile in account.profiles.items()}
    upstreams = [
        {
            "name": name,
            "profile": ", ".join(dict.fromkeys(profile.name for profile in account.profiles.values())),
            "in_flight": account.load.requests,
            "meter": status["meters"].get(name),
            "drift": account.correction.drift,
        }
        for name, account in accounts.items()
    ]
    return _json(
        {
            **await accounting.read(lambda views: views.overview(key_id, int(span))),
            "viewer": key and {"name": key.name, "admin": key.admin},
            "ledger": status["ledger"],
            "upstreams": upstreams if key_id is None else None,
            "models": [
                {"model": model, "profile": profile.name, **_efficiency_map(profile)}
                for model, profile in profiles.items()
            ],
        }
    )


def _efficiency_map(profile: Profile) -> dict[str, Any]:
    """Joules per output token at full load, for lengths from 2**2 to 2**15, and the sweet spot of each input length."""
    lengths = [2 ** (half / 2) for half in range(4, 31)]
    cost = profile.energy
    return {
        "lengths": lengths,
        "joules_per_token": [[round(cost.request(i, o, profile.full_load) / o, 5) for o in lengths] for i in lengths],
        "fitted": [profile.fitted_range.input_tokens, profile.fitted_range.output_tokens],
        "sweet_spot": [cost.sweet_spot(i) for i in lengths],  # infinity becomes null
    }


def _file(name: str, media_type: str) -> Response:
    content = files("serving.monitoring").joinpath("dashboard", name).read_bytes()
    return Response(content, media_type=media_type, headers=_PAGE_HEADERS)


def _asset(name: str) -> Response:
    if name not in _ASSETS:
        raise ApiError(404, "not_found", "The dashboard has no such file.")
    return _file(name, _ASSETS[name])
