"""The limits on what comes in: requests in flight, the bytes that they hold, and JSON depth."""

import asyncio
import gc
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any, TypeVar

import orjson

from serving.api.caller import Caller, Connection, Timeout
from serving.api.encodings import expander
from serving.config import GatewayConfig
from serving.errors import ApiError, busy
from serving.ledger.records import Key

# Planning a body of this size holds the loop for some tens of milliseconds at worst; a larger one goes to a thread.
_INLINE_BYTES = 32 * 1024
_PLANNING_THREADS = 4
_FREE_ANSWER_BYTES = 2**16  # no more than a connection's own buffers, so a full gateway still finishes its work

Result = TypeVar("Result")


class Intake:
    """Knows every request in flight and the bytes that they hold."""

    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.buffered_bytes = 0
        self.callers: set[Caller] = set()
        self.threads = ThreadPoolExecutor(_PLANNING_THREADS, "planning")

    async def enforce_timeouts(self) -> None:
        """Abort the requests that have stalled, and send keep-alives on the streams that wait."""
        while True:
            await asyncio.sleep(0.1)
            now_s = time.monotonic()
            for caller in list(self.callers):
                await caller.tick(now_s)

    def abort_all(self) -> None:
        for caller in self.callers:
            caller.abort(ApiError(503, "shutting_down", "The gateway is shutting down. Try again."))

    async def close(self) -> None:
        self.abort_all()
        give_up_at = time.monotonic() + 10
        while self.callers and time.monotonic() < give_up_at:  # noqa: ASYNC110 (an event would cost every request)
            await asyncio.sleep(0.02)

    def admit(self, caller: Caller, key: Key | None = None) -> None:
        caller.key_id = key.id if key else None
        if len(self.callers) >= self.config.max_in_flight and not self._evict_for(caller, lambda _: 1):
            raise busy("too_many_requests", f"The gateway has its {len(self.callers):,} requests in flight. Try again.")
        self.callers.add(caller)

    def dismiss(self, caller: Caller) -> None:
        self.callers.discard(caller)
        self.buffered_bytes -= caller.held_bytes
        caller.held_bytes = 0

    def _evict_for(self, needy: Caller, size: Callable[[Caller], int]) -> bool:
        """Evict a request that waits for its own client, if its key holds more than the needy one's."""
        awaited = [caller for caller in self.callers if caller.key_id != needy.key_id and caller.awaited]
        if not awaited:
            return False
        held: Counter[int | None] = Counter()
        for caller in self.callers | {needy}:
            held[caller.key_id] += size(caller)
        victim = max(awaited, key=lambda caller: (held[caller.key_id], size(caller)))
        if held[victim.key_id] < held[needy.key_id]:
            return False
        self.dismiss(victim)
        victim.evict(busy("too_many_requests", "The gateway is full, and this key holds the most of it. Try again."))
        return True

    async def read(self, caller: Connection, headers: dict[bytes, bytes]) -> bytes:
        """The body, expanded if it came compressed; `headers` then lose their content-encoding."""
        expand = expander(headers.pop(b"content-encoding")) if b"content-encoding" in headers else None
        declared = headers.get(b"content-length", b"")
        if declared.isdigit() and int(declared) > self.config.max_body_bytes:
            raise self._too_large()
        caller.wait_at_most(
            Timeout(self.config.body_timeout_s, 408, "request_timeout", "The body took more than {:g} s.")
        )
        pieces, more = [], True
        while more:
            piece, more = await caller.read_piece()
            pieces.append(piece)
            self._hold_body(caller, len(piece))
        data = b"".join(pieces)
        if expand is None or not data:
            return data
        self._hold(caller, -len(data))
        expanding, pieces, run = expand(data), [], asyncio.get_running_loop().run_in_executor
        while piece := await run(self.threads, next, expanding, b""):
            pieces.append(piece)
            self._hold_body(caller, len(piece))
        return b"".join(pieces)

    def hold_answer(self, caller: Caller, size_bytes: int) -> None:
        """Count this much of an answer, or of one event, as in memory. Raises `ApiError` if there is no room."""
        if size_bytes > (most := self.config.max_answer_bytes):
            raise ApiError(502, "answer_too_large", f"The engine's answer is over the limit of {most:,} bytes.")
        if size_bytes > max(caller.answer_bytes, _FREE_ANSWER_BYTES):
            more_bytes, caller.answer_bytes = size_bytes - caller.answer_bytes, size_bytes
            self._hold(caller, more_bytes)

    def _hold_body(self, caller: Caller, size_bytes: int) -> None:
        if caller.held_bytes + size_bytes > self.config.max_body_bytes:
            raise self._too_large()
        self._hold(caller, size_bytes)

    def _hold(self, caller: Caller, size_bytes: int) -> None:
        caller.held_bytes += size_bytes
        self.buffered_bytes += size_bytes
        while size_bytes > 0 and self.buffered_bytes > max(self.config.max_buffered_bytes, caller.held_bytes):
            if not self._evict_for(caller, attrgetter("held_bytes")):
                raise busy("too_many_bytes", "The gateway holds too many large requests. Try again.")

    async def compute(self, caller: Caller, data: bytes, work: Callable[[], Result]) -> Result:
        """Work on this body without holding up the other requests."""
        if len(data) <= _INLINE_BYTES:
            return work()
        with caller:
            return await asyncio.get_running_loop().run_in_executor(self.threads, work)

    def parse(self, data: bytes) -> dict[str, Any]:
        """The JSON object in a body."""
        most = self.config.max_json_depth
        try:
            body = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            if "depth" in error.msg or "recursion" in error.msg:
                raise _too_deep(most) from None
            message = f"The body is not JSON in UTF-8: {error.msg}, at {error.pos}."
            raise ApiError(400, "invalid_json", message) from None
        if not isinstance(body, dict):
            raise ApiError(400, "invalid_json", "The body must be a JSON object.")
        if _deeper_than(body, most):
            raise _too_deep(most)
        return body

    def _too_large(self) -> ApiError:
        return ApiError(413, "body_too_large", f"The body is over the limit of {self.config.max_body_bytes:,} bytes.")


def _deeper_than(body: dict[str, Any], most: int) -> bool:
    level: list[Any] = [body]
    for _ in range(most):
        if not (level := gc.get_referents(*level)):  # the items of its lists and objects, without a loop in Python
            return False
    return any(isinstance(each, dict | list) for each in level)


def _too_deep(most: int) -> ApiError:
    return ApiError(400, "json_too_deep", f"The body is nested more than {most} levels deep.")
