"""One engine: its connections and its health."""

import asyncio
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from serving.api.caller import Caller, Timeout
from serving.api.events import parse_json
from serving.api.request import Request
from serving.config import UpstreamConfig
from serving.errors import log
from serving.faults import Fault
from serving.metering.engine_counts import EngineCounts, engine_counts
from serving.truncation.savings import CacheHits
from serving.upstreams.circuit_breaker import SILENCE_S, CircuitBreaker
from serving.upstreams.kinds import kind_of
from serving.upstreams.kinds.base import EngineKind
from serving.upstreams.transport import (
    NOT_FORWARDED,
    EngineResponse,
    OutOfSockets,
    describe,
    is_broken,
    is_failure,
    is_our_fault,
    read_whole,
)
from sweetspot import InputError
from sweetspot.pacing import PACE_HEADER, TOKENS_PER_STEP_HEADER, UNREAD_PACE_HEADER, Paces

_PROBE_TIMEOUT_S, _PROBE_BYTES = 10, 2**24
_METRICS_TIMEOUT_S = 4  # well within that of a scrape, which matters most when the engine hangs
_MOST_TOKENS_PER_STEP = 64.0
_RANK_HEADER = "x-data-parallel-rank"
_PROBE_WHILE_DOWN_S = 0.5
# Engines on uvicorn or cpp-httplib close an idle connection after 5 s. A request that met that close could not be
# sent again, since nothing says whether it was read.
_KEEP_ALIVE_S = 3
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})\.\d")  # not 0.1.dev1, which is a build of unknown age


class NotBegun(Exception):
    """The engine could not be reached, or was full, so the request may go elsewhere without being answered twice."""


class Replica:
    """One engine, made inside the serving loop. Its `name` is its id in the scheduler, the meters and the ledger."""

    def __init__(self, config: UpstreamConfig, previous: "Replica | None" = None) -> None:
        self.config, self.name = config, config.label
        self.kind: EngineKind = kind_of({})
        self.healthy = False
        self.paces, self.pacing_headers = False, list[tuple[bytes, bytes]]()
        """Whether the engine says that it runs the pacing plugin."""
        self.tokens_per_step: float | None = None
        """What a step has lately given each answer, as that plugin says."""
        self.problem = "not checked yet"
        self.served: list[dict[str, Any]] = []
        """The engine's own list of models."""
        self.version: tuple[int, ...] | None = None
        """The engine's major and minor version, if it states them."""
        self.cache_hits: CacheHits = CacheHits()
        self.tokens_per_s: float = 50.0
        """A moving mean, to price an answer that was abandoned before any of it was seen."""
        self.thinking_refused_s = -math.inf
        """When it last refused a budget for thinking."""
        if previous and previous.config.url == config.url:  # only its settings have changed
            self.tokens_per_s, self.cache_hits = previous.tokens_per_s, previous.cache_hits
            self.served, self.kind = previous.served, previous.kind
        self.on_health: list[Callable[[], None]] = []
        self._headers = [("accept-encoding", "identity")]
        if config.api_key_env is not None:
            key = os.environ.get(config.api_key_env, "").strip()
            if not key or not key.isprintable():
                raise InputError(
                    f"The variable that api_key_env names for {self.name} is not set. Export the key in it."
                )
            self._headers.append(("authorization", f"Bearer {key}"))
        self._dropped = NOT_FORWARDED
        if config.data_parallel_rank is not None:
            self._headers.append((_RANK_HEADER, str(config.data_parallel_rank)))
            self._dropped |= {_RANK_HEADER.encode()}
        self._base_url = str(URL(config.url))  # percent-encoded
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, connect=config.connect_timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            response_class=EngineResponse,
        )
        self._timeout = Timeout(config.read_timeout_s, 504, "upstream_timeout", "The answer stalled for {:g} s.")
        self._probing: asyncio.Task[None] | None = None
        self._failed_probes = 0
        self._absent: set[str] = set()  # the checks for which the engine has no route
        self._refusing = Fault(f"Upstream {self.name} accepts the gateway's key again.")
        self.breaker = CircuitBreaker(self.name, self._try, self._changed)
        self._watching = asyncio.create_task(self._watch())

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters that the engine has loaded."""
        return [entry["id"] for entry in self.served if entry.get("parent")]

    async def close(self) -> None:
        self._watching.cancel()
        self.breaker.close()
        if self._probing is not None:
            self._probing.cancel()
        await self._session.close()

    async def send(
        self,
        caller: Caller,
        request: Request,
        body: bytes,
        paces: Paces | None = None,
        silent_tokens: int = 0,
        *,
        lend_key: bool = True,
    ) -> aiohttp.ClientResponse:
        """Send a request once, with this body. The rests before `silent_tokens` do not count towards the read timeout.

        Unless the gateway is to `lend_key`, the engine gets the client's own credential in the place of the gateway's.
        """
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in request.headers.items()
            if name not in self._dropped and not name.startswith(b"x-sweetspot-")
        ]
        headers += [each for each in self._headers if lend_key or each[0] != "authorization"]
        if not lend_key and self.config.api_key_env and b"authorization" in request.headers:
            headers.append(("authorization", request.headers[b"authorization"].decode("latin-1")))
        timeout = self._timeout
        if paces is not None and self.paces:
            headers += [(PACE_HEADER, f"{paces.read_ms:g}"), (UNREAD_PACE_HEADER, f"{paces.unread_ms:g}")]
            timeout = timeout._replace(seconds=timeout.seconds + silent_tokens * max(paces) / 1000)
        target = quote(request.path, safe="/:@") + "?" * bool(request.query) + request.query
        caller.wait_at_most(timeout)
        try:
            response = await self._session.request(
                request.method,
                self._url(target, at_root=request.at_root or request.path in self.kind.root_paths),
                data=aiohttp.BytesPayload(body) if body else None,
                headers=headers,
                allow_redirects=False,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            caller.wait_at_most(None)
            if is_our_fault(error):
                raise OutOfSockets from None
            self._set_health(describe(error))
            raise NotBegun from None
        except aiohttp.ClientError:
            self.probe()
            raise
        if response.status >= 500 or response.status == 404:  # it may have lost a model
            self.probe()
        return response

    async def metrics(self) -> bytes:
        """The engine's own `/metrics`, or nothing if it gives none."""
        with suppress(TimeoutError, aiohttp.ClientError, OSError, ValueError):
            status, body, _ = await self._get(self._url("/metrics", at_root=True), _METRICS_TIMEOUT_S)
            return body if status == 200 else b""
        return b""

    async def counts(self) -> EngineCounts | None:
        return engine_counts(await self.metrics(), self.config.data_parallel_rank)

    def _url(self, path: str, *, at_root: bool = False) -> URL:
        """The URL of a percent-encoded path that follows `/v1`, or that is beside it."""
        return URL((self._base_url.removesuffix("/v1") if at_root else self._base_url) + path, encoded=True)

    def note_speed(self, output_tokens: float, duration_s: float) -> None:
        if output_tokens > 1 and duration_s > 0:
            self.tokens_per_s = 1 / (0.8 / self.tokens_per_s + 0.2 * duration_s / output_tokens)

    def probe(self) -> asyncio.Future[None]:
        """Check the engine now, or join the check that is under way."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        return asyncio.shield(self._probing)

    async def _watch(self) -> None:
        waited_s = 0.0
        while True:
            await asyncio.sleep(step_s := min(_PROBE_WHILE_DOWN_S, self.config.health_interval_s))
            waited_s += step_s
            self.breaker.check()
            if not self.healthy or waited_s >= self.config.health_interval_s:
                waited_s = 0.0
                self.probe()

    async def _probe(self) -> None:
        try:
            problem = await self._list_models() or await self._check_health()
        except TimeoutError:
            # An engine that is merely busy may be slow once.
            self._failed_probes += 1
            if self._failed_probes > 1 or not self.healthy:
                self._set_health("no answer in time")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if not is_our_fault(error):
                self._absent.clear()  # it may come back as another engine
                self._set_health(describe(error))
        else:
            self._failed_probes = 0
            self._set_health(problem)

    async def _list_models(self) -> str:
        status, body, headers = await self._get(self._url("/models"))
        self.paces, self.tokens_per_step = PACE_HEADER in headers, None
        names = PACE_HEADER, TOKENS_PER_STEP_HEADER
        self.pacing_headers = [(name.encode(), headers[name].encode()) for name in names if name in headers]
        if TOKENS_PER_STEP_HEADER in headers:
            self.tokens_per_step = min(_MOST_TOKENS_PER_STEP, max(1.0, float(headers[TOKENS_PER_STEP_HEADER])))
        if status in (401, 403):
            self._refusing.begin(f"Upstream {self.name} refuses the gateway ({status}). Check its api_key_env.")
        elif status == 200:
            self._refusing.end()
        with suppress(ValueError, KeyError, TypeError):
            before = self.served
            self.served = [each for each in orjson.loads(body)["data"] if isinstance(each["id"], str)]
            self.kind = kind_of(self.served[0] if self.served else {})
            if [each["id"] for each in before] != [each["id"] for each in self.served]:
                self._changed()
        return f"its list of models answered {status}" if is_broken(status) else ""

    async def _check_health(self) -> str:
        """Ask the engine's health routes, and say what is wrong, if anything."""
        if self.config.health_path is not None:
            status, _, _ = await self._get(URL(self.config.url).join(URL(self.config.health_path)))
            if status >= 300:
                return f"its health check answered {status}"
        elif self.kind.has_health and is_broken(status := (await self._get_if_there("/health"))[0]):
            return f"its health check answered {status}"
        if self.kind.states_version and (self.version is None or not self.healthy):
            stated = (parse_json((await self._get_if_there("/version"))[1]) or {}).get("version")
            self.version = (int(found[1]), int(found[2])) if (found := _VERSION.match(str(stated))) else None
        for state in self.kind.halts:
            if (parse_json((await self._get_if_there(f"/is_{state}"))[1]) or {}).get(f"is_{state}") is True:
                return f"it is {state}"
        return ""

    async def _get_if_there(self, path: str) -> tuple[int, bytes]:
        if path in self._absent:
            return 404, b""
        status, body, _ = await self._get(self._url(path, at_root=True))
        if status in (404, 405, 501):
            self._absent.add(path)
        return status, body

    async def _get(self, url: URL, timeout_s: float = _PROBE_TIMEOUT_S) -> tuple[int, bytes, Mapping[str, str]]:
        if self._session.closed:  # a reload has removed the replica since this reading was planned
            raise aiohttp.ClientConnectionError
        async with (
            asyncio.timeout(timeout_s),
            self._session.get(url, headers=self._headers, allow_redirects=False) as response,
        ):
            return response.status, await read_whole(response, _check_probe), response.headers

    async def _try(self, path: str, body: bytes) -> str:
        """Send a trial, and say what went wrong."""
        headers = [*self._headers, ("content-type", "application/json"), *[(PACE_HEADER, "0")] * self.paces]
        self.breaker.silent_since_s = self.breaker.silent_since_s or time.monotonic()
        try:
            async with (
                asyncio.timeout(min(SILENCE_S, self.config.read_timeout_s)),
                self._session.post(self._url(path), data=body, headers=headers, allow_redirects=False) as response,
            ):
                await read_whole(response, _check_probe)
        except TimeoutError:
            # One that answered others meanwhile only has a long queue.
            return "" if self.breaker.silent_since_s is None else "it does not answer requests"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return self.breaker.problem if is_our_fault(error) else "it breaks off its answers"
        return f"it answers requests with {response.status}" if is_failure(response.status) else ""

    def _set_health(self, problem: str) -> None:
        self.problem = problem
        if self.healthy == bool(problem):
            self.healthy = not problem
            if self.on_health:  # at the start, the caller reports
                log.warning("Upstream %s is %s.", self.name, f"left out: {problem}" if problem else "healthy again")
            self._changed()

    def _changed(self) -> None:
        for listener in self.on_health:
            listener()


def _check_probe(size_bytes: int) -> None:
    if size_bytes > _PROBE_BYTES:
        raise ValueError("too long")
