"""Whoever waits for an answer: a client's connection, or the gateway itself."""

import asyncio
from collections.abc import Awaitable, Iterable
from types import TracebackType
from typing import Any, NamedTuple, Self

import orjson
from starlette.types import Message, Receive, Scope, Send

from serving.api.connection_limits import ClientProtocol
from serving.api.dialects import Dialect
from serving.errors import ApiError

Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")
KEEP_ALIVE_S = 14.0  # so that a busy gateway still sends one every 15 s
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SLICE_BYTES = 2**17


class Timeout(NamedTuple):
    """A timeout and the error that it gives; `message` has a place for the seconds."""

    seconds: float
    status: int
    code: str
    message: str


class Caller:
    """Whoever waits for an answer.

    Inside `with caller:`, a timeout or `abort` interrupts any wait with an `ApiError`. The answer goes to `send` as
    ASGI messages.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.answer_started = False
        self.answer_headers: Headers = []
        """Added to whatever is answered."""
        self.key_id: int | None = None
        self.held_bytes = self.answer_bytes = 0
        self.progressed = True
        self.streams: Dialect | None = None
        """The dialect of the stream that the client waits for, which gets keep-alives."""
        self._head_sent, self._wrote, self._wrote_s = False, True, 0.0
        self._task: asyncio.Task[Any] | None = None
        self._reason: ApiError | None = None
        self._timeout: Timeout | None = None
        self._progressed_s = 0.0

    def __enter__(self) -> Self:
        if self._reason is not None:
            raise self._reason
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        task, self._task, self._timeout = self._task, None, None
        if self._reason is not None and task is not None and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._reason from None

    def abort(self, reason: ApiError) -> None:
        if self._reason is None:
            self._reason = reason
            if self._task is not None:
                self._task.cancel()

    @property
    def awaited(self) -> bool:
        """Whether the request waits for its own client, to send the body or to read the answer."""
        return False

    def evict(self, reason: ApiError) -> None:
        self.abort(reason)

    def wait_at_most(self, timeout: Timeout | None) -> None:
        """Abort if this long passes without `progressed` being set."""
        self._timeout, self.progressed = timeout, True

    async def tick(self, now_s: float) -> None:
        """Abort the request if its timeout has passed, and send a keep-alive if its stream has long been silent.

        Polling all callers is cheaper than a timer for each read. This never waits, since there is room to write.
        """
        if self.progressed:
            self.progressed, self._progressed_s = False, now_s
        elif self._timeout is not None and now_s - self._progressed_s >= self._timeout.seconds:
            seconds, status, code, message = self._timeout
            self.abort(ApiError(status, code, message.format(seconds), outcome="timeout"))
        if self._wrote:
            self._wrote, self._wrote_s = False, now_s
        elif self.streams is not None and now_s - self._wrote_s >= KEEP_ALIVE_S and not self.awaited:
            await self._send_head(200, _STREAM_HEADERS)
            await self.write(self.streams.keep_alive)

    @property
    def kept_alive(self) -> bool:
        """Whether keep-alives have begun a stream whose answer has not begun."""
        return self._head_sent and not self.answer_started

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.answer_started = True
        await self._send_head(status, headers)

    def write(self, data: bytes) -> Awaitable[None]:
        """Send a piece of the answer, which puts off the next keep-alive."""
        self._wrote = True
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, data: bytes) -> None:
        """End the answer, in slices, so that a request whose answer is not read stays within the limits."""
        self.streams, last = None, max(0, len(data) - 1) // _SLICE_BYTES * _SLICE_BYTES
        for start in range(0, last, _SLICE_BYTES):
            await self.write(data[start : start + _SLICE_BYTES])
        await self._send({"type": "http.response.body", "body": data[last:]})

    async def answer(self, status: int, body: bytes, headers: Iterable[tuple[bytes, bytes]] = (JSON_TYPE,)) -> None:
        self.streams = None
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.finish(body)

    async def refuse(self, error: ApiError, dialect: Dialect) -> None:
        """Answer with an error: by its status, or as an event if keep-alives have begun a stream."""
        if self.kept_alive:
            return await self.finish(dialect.error_event(error))
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        return await self.answer(error.status, orjson.dumps(dialect.error(error)), [JSON_TYPE, *headers])

    async def _send_head(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        if not self._head_sent:
            self._head_sent, headers = True, [*headers, *self.answer_headers]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})


class Collector(Caller):
    """Keeps the answer in memory."""

    def __init__(self) -> None:
        super().__init__(self._keep)
        self.status, self.body = 0, b""

    async def _keep(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")


class Connection(Caller):
    """A client, spoken to in plain ASGI so that its leaving is noticed at once."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(send)
        link: ClientProtocol = scope["state"]["link"]
        self._link, self._receive, self._head_only = link, receive, scope["method"] == "HEAD"
        self._reading = False
        link.on_lost = self._lose
        if link.lost:
            self._lose()

    @property
    def awaited(self) -> bool:
        return self._reading or self._link.flow.write_paused

    def evict(self, reason: ApiError) -> None:
        if self._reading:
            self.abort(reason)
        else:
            self._link.output.abort()

    def close(self) -> None:
        if self._reason is not None:  # its frames refer to this, and hold the request's bytes
            self._reason.__traceback__ = self._reason.__context__ = None
        if self._link.on_lost == self._lose:
            self._link.on_lost = None

    async def read_piece(self) -> tuple[bytes, bool]:
        """The next piece of the body, and whether more follows."""
        self._reading = True
        message = await self._receive()
        self._reading = False
        if message["type"] == "http.disconnect":
            raise left()
        self._link.flow.resume_reading()  # or the client's leaving would go unseen
        return message.get("body", b""), message.get("more_body", False)

    async def answer(self, status: int, body: bytes, headers: Iterable[tuple[bytes, bytes]] = (JSON_TYPE,)) -> None:
        if not self._head_only:
            self._link.output.join_next_two()
        await super().answer(status, body, headers)

    def _lose(self) -> None:
        self.abort(left())


def left() -> ApiError:
    return ApiError(499, "client_closed_request", "The client closed the connection.", outcome="disconnect")
