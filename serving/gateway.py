"""The first half of a request's way (authenticate, count, truncate), and the life of everything that it needs."""

import asyncio
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from typing import Any
from urllib.parse import parse_qs, quote

import aiohttp
import orjson

from serving import accounting, dialects, pricing
from serving.accounting import Accounting, Key, Refusal
from serving.client import Client
from serving.config import ANY_MODEL, GatewayConfig
from serving.counting.tokenizer import load_tokenizer
from serving.dialects import Dialect, Json
from serving.errors import ApiError, invalid
from serving.exchange import Exchange, Order, no_engine
from serving.intake import Intake, header_number, limits_for
from serving.models import Model
from serving.planning import Plan
from serving.policy.limits import UNBOUNDED
from serving.upstream import NeverSent, Upstream, log, returned_headers
from serving.video.parts import has_video, hides_video
from sweetspot import InputError, load_profile

# Planning a body of this size holds the loop for some tens of milliseconds at worst; a larger one goes to a thread.
_INLINE_BYTES = 32 * 1024
_PLANNING_THREADS = 4
_NO_VIDEO = "without video, which the gateway takes at /v1/chat/completions"
_FREE_ROUTES = ("/tokenize", "/detokenize", "/responses/input_tokens")


class Gateway:
    """Use it as an async context manager; entering raises `InputError` if the gateway cannot serve."""

    accounting: Accounting

    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.models: dict[str, Model] = {}
        self._upstreams: dict[str, Upstream] = {}
        self._intake = Intake(config)
        self._threads = ThreadPoolExecutor(_PLANNING_THREADS, "planning")
        self._cleanup = AsyncExitStack()
        self._draining = False

    async def __aenter__(self) -> "Gateway":
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            await self._start(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.abort_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                while self._intake.clients:  # noqa: ASYNC110 (an event would cost every request)
                    await asyncio.sleep(0.02)
        await self._cleanup.aclose()

    def drain(self) -> None:
        """Begin to shut down: send on what is held, and give what is running its grace."""
        self._draining = True
        for model in self.models.values():
            model.scheduler.drain()
        asyncio.get_running_loop().call_later(self.config.shutdown_grace_s, self.abort_all)

    def abort_all(self) -> None:
        for client in self._intake.clients:
            client.abort(ApiError(503, "shutting_down", "The gateway is shutting down. Try again."))

    def health(self) -> tuple[int, Json]:
        up = [upstream.healthy for upstream in self._upstreams.values()]
        status = "draining" if self._draining else "ok" if all(up) else "degraded" if any(up) else "unavailable"
        upstreams = {u.name: {"healthy": u.healthy, "in_flight": u.load.in_flight} for u in self._upstreams.values()}
        held = sum(model.scheduler.held for model in self.models.values())
        body = {"status": status, "upstreams": upstreams, "held": held, **self.accounting.status()}
        return 200 if status in ("ok", "degraded") else 503, body

    async def handle(self, client: Client, route: Callable[[Client, Key | None, bytes], Awaitable[None]]) -> None:
        """What every `/v1` route begins and ends with."""
        try:
            self._intake.admit(client)
            key = await self.accounting.authenticate(client.header(b"authorization"))
            with client:
                data = await self._intake.read(client)
            running = route(client, key, data)
            del data
            await running
        except Refusal as refusal:
            await refusal.response()(client.scope, _nothing_to_receive, client.send)
        except ApiError as error:
            if not client.answer_started:
                await client.refuse(error)
        except Exception as error:
            # The message of an exception may quote a prompt, so only its kind and place are logged.
            log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            if not client.answer_started:
                await client.refuse(ApiError(500, "internal_error", "The gateway failed. Its log says where."))
        finally:
            client.close()
            self._intake.dismiss(client)

    async def infer(self, dialect: Dialect, client: Client, key: Key | None, data: bytes) -> None:
        order = await self._prepare(dialect, client, key, data)
        del data
        await Exchange(client, order, self.accounting).run()

    async def quote(self, client: Client, key: Key | None, data: bytes) -> None:
        concurrency = None
        if asked := _query(client).get("concurrency"):
            with suppress(ValueError):
                concurrency = float(asked[-1])
            if concurrency is None or not 1 <= concurrency <= UNBOUNDED:
                raise invalid("concurrency", "a number, 1 or more")
        order = await self._prepare(None, client, key, data)
        corrections = [self.accounting.correction(replica.name) for replica in order.model.replicas]
        answer = pricing.quote(order.model, order.plan, concurrency, math.fsum(corrections) / len(corrections))
        await client.answer(200, orjson.dumps(answer))

    async def list_models(self, client: Client, key: Key | None, data: bytes) -> None:
        if list(self.models) == [ANY_MODEL]:
            return await self.relay(client, key, data)
        entries: dict[str, Json] = {}
        for name, model in self.models.items():
            own = {"object": "model", "created": 0, "owned_by": "sweetspot", **model.entry, "id": name}
            served = [entry for replica in model.replicas for entry in replica.served] if name == ANY_MODEL else [own]
            entries |= {entry["id"]: entry for entry in served}
        wanted = route_path(client).removeprefix("/v1/models")[1:]
        if wanted and wanted not in entries:
            raise self._unknown_model(wanted)
        return await client.answer(
            200, orjson.dumps(entries.get(wanted, {"object": "list", "data": [*entries.values()]}))
        )

    async def relay(self, client: Client, key: Key | None, data: bytes) -> None:
        """Any other `/v1` route, passed on unpriced."""
        path = route_path(client).removeprefix("/v1")
        # An engine or a proxy may decode the path once more, and reach a priced route or one outside /v1.
        if {".", ".."} & set(path.split("/")) or {"%", "\\", ";"} & set(path):
            raise ApiError(404, "unknown_route", "There is no such route.")
        if client.scope["method"] not in ("GET", "HEAD", "DELETE", "OPTIONS") and path not in _FREE_ROUTES:
            _refuse_budgeted(key, "This route is not priced")
        body: Json = {}
        if b"json" in client.headers.get(b"content-type", b"") and data.lstrip().startswith(b"{"):
            body = await self._compute(client, len(data), self._intake.parse, data)
            if await self._compute(client, len(data), hides_video, body):
                raise invalid("messages", _NO_VIDEO)
        name = body.get("model") or _query(client).get("model", [None])[-1]
        model = next(iter(self.models.values())) if name is None else self._model(name)
        if "model" in body and model.config.upstream_model not in (None, name):
            data = orjson.dumps(body | {"model": model.config.upstream_model})
        query = client.scope["query_string"].decode("latin-1")
        with client:
            response = await self._send_anywhere(
                client, model, quote(path, safe="/:@") + "?" * bool(query) + query, data
            )
            try:
                await client.start(response.status, returned_headers(response))
                async for piece in response.content.iter_any():
                    client.progressed = True
                    await client.send({"type": "http.response.body", "body": piece, "more_body": True})
            except aiohttp.ClientError:
                return  # the connection is closed with the body unfinished, which tells the client
            finally:
                response.close()
        await client.finish(b"")

    async def _send_anywhere(self, client: Client, model: Model, path: str, data: bytes) -> aiohttp.ClientResponse:
        for replica in sorted(model.replicas, key=lambda replica: not replica.healthy):
            try:
                return await replica.send(client, path, data)
            except NeverSent:
                continue
            except aiohttp.ClientError:
                raise ApiError(502, "upstream_disconnected", "The engine broke off before it answered.") from None
        raise no_engine(model, tried=True)

    async def _prepare(self, dialect: Dialect | None, client: Client, key: Key | None, data: bytes) -> Order:
        def read() -> Order | tuple[Model, Json]:
            body = self._intake.parse(data)
            route = dialect or _dialect_of(body)
            model = self._model(body.get("model"))
            if route is dialects.CHAT and has_video(body.get("messages")):
                return model, body
            if route is dialects.RESPONSES and has_video(body.get("input")):
                raise invalid("input", _NO_VIDEO)
            return ordered(model, route, body, model.planner.plan(route, body, limits_for(client, model.limits)))

        def ordered(model: Model, route: Dialect, body: Json, plan: Plan) -> Order:
            reserved = plan.input_tokens
            if key is not None and key.budget is not None and "tokens_estimated" in plan.warnings:
                reserved = max(reserved, model.planner.input_tokens(route, body | plan.changes, model.upper_bound))
            if route is dialects.RESPONSES:
                if body.get("background"):
                    _refuse_budgeted(key, "A background response cannot be priced")
                if body.get("previous_response_id") or body.get("conversation"):  # the engine holds the history
                    plan.warnings.append("history_not_counted")
                    if model.planner.context_tokens is None:
                        _refuse_budgeted(key, "The length of a stored history is unknown")
                    reserved = max(reserved, model.planner.context_tokens or 0)
            return Order(key, model, route, plan, data, body, _deadline_s(client, key, model, body), reserved)

        order: Order | tuple[Model, Json] = await self._compute(client, len(data), read)
        if isinstance(order, Order):
            return order
        model, body = order
        limits, max_kv_bytes = limits_for(client, model.limits), header_number(client, b"x-sweetspot-max-kv-bytes")
        with client:
            plan = await model.videos.plan(model.planner, body, limits, max_kv_bytes)
        order = await self._compute(client, len(data), ordered, model, dialects.CHAT, body, plan)
        assert isinstance(order, Order)
        return order

    async def _compute(self, client: Client, size_bytes: int, work: Callable[..., Any], *arguments: Any) -> Any:
        if size_bytes <= _INLINE_BYTES:
            return work(*arguments)
        with client:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def _model(self, name: Any) -> Model:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if not isinstance(name, str):
            raise invalid("model", "the name of a model")
        if model := self.models.get(name) or self.models.get(ANY_MODEL):
            return model
        raise self._unknown_model(name)

    def _unknown_model(self, name: str) -> ApiError:
        message = f"The model {name[:100]!r} does not exist. This gateway serves: {', '.join(self.models)}."
        return ApiError(404, "model_not_found", message, param="model")

    async def _start(self, cleanup: AsyncExitStack) -> None:
        models = self.config.models
        profiles = [load_profile(model.profile) for model in models]
        for config in (config for model in models for config in model.upstreams):
            if config.url not in self._upstreams:
                self._upstreams[config.url] = upstream = Upstream(config)
                cleanup.push_async_callback(upstream.close)
        tokenizers = {source: load_tokenizer(source) for source in {model.tokenizer for model in models} if source}
        await self._wait_for_engines()

        metered: list[accounting.Upstream] = []
        for settings, profile in zip(models, profiles, strict=True):
            replicas = [self._upstreams[config.url] for config in settings.upstreams]
            model = Model(settings, profile, tokenizers.get(settings.tokenizer or ""), replicas)
            self.models[settings.name] = model
            cleanup.push_async_callback(model.videos.close)
            metered += [accounting.Upstream(each.name, model.name, profile, each.config.meter) for each in replicas]
        self.accounting = Accounting(self.config.accounting, metered)
        await self.accounting.start()
        cleanup.push_async_callback(self.accounting.stop)
        for chore in (self._intake.enforce_timeouts(), *(upstream.watch() for upstream in self._upstreams.values())):
            cleanup.callback(asyncio.create_task(chore).cancel)

    async def _wait_for_engines(self) -> None:
        upstreams, give_up_at = list(self._upstreams.values()), time.monotonic() + self.config.startup_wait_s
        while True:
            await asyncio.gather(*(upstream.probe() for upstream in upstreams if not upstream.healthy))
            down = [upstream for upstream in upstreams if not upstream.healthy]
            if not down or time.monotonic() >= give_up_at:
                break
            await asyncio.sleep(0.2)
        if down == upstreams:
            raise InputError(
                f"Cannot reach the engine at {down[0].config.url}: {down[0].problem}. Start it or correct the URL; "
                "--wait-s gives a slow engine time to load."
            )
        for upstream in down:
            log.warning("Upstream %s is left out until it is healthy: %s.", upstream.name, upstream.problem)


def route_path(client: Client) -> str:
    """The path without doubled or trailing slashes, so that no spelling of a priced route goes unpriced."""
    return "/" + "/".join(filter(None, client.scope["path"].split("/")))


def _query(client: Client) -> dict[str, list[Any]]:
    return parse_qs(client.scope["query_string"].decode("latin-1"))


def _dialect_of(body: Json) -> Dialect:
    if "messages" not in body and "input" in body:
        return dialects.RESPONSES
    return dialects.COMPLETIONS if "messages" not in body and "prompt" in body else dialects.CHAT


def _deadline_s(client: Client, key: Key | None, model: Model, body: Json) -> float | None:
    """How long the request may be held: its own word first, then its key's."""
    asked, tier = header_number(client, b"x-sweetspot-deadline-s", allow_zero=True), body.get("service_tier")
    if asked is not None:
        return asked or None
    if key is not None and key.deadline_s is not None and tier in (None, "auto", "flex"):
        return key.deadline_s or None
    return model.config.scheduling.flex_deadline_s if tier == "flex" else None


def _refuse_budgeted(key: Key | None, reason: str) -> None:
    if key is not None and key.budget is not None:
        raise ApiError(403, "not_priced", f"{reason}, so a key with an energy budget may not use it.")


async def _nothing_to_receive() -> Json:
    return {"type": "http.disconnect"}
