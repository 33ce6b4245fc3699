"""The pace as an HTTP header, which serves every route alike and lets a gateway see that the engine paces."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import ContextVar
from typing import Any

from serving.vllm_plugin import hooks
from serving.vllm_plugin.paces import server_pace_ms
from sweetspot.errors import InputError
from sweetspot.pacing import PACE_HEADER, checked_pace_ms

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

MIDDLEWARE_NAME = "serving.vllm_plugin.PaceHeader"
FACTS_PATH = "/sweetspot/engine"

_HEADER = PACE_HEADER.encode()
_pace_ms: ContextVar[float | None] = ContextVar("pace_ms", default=None)


class PaceHeader:
    """ASGI middleware for vLLM's `--middleware`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._announcement = app, (_HEADER, f"{server_pace_ms():g}".encode())
        hooks.pace_generations(_pace_ms.get)

    async def __call__(self, scope: Message, receive: object, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == FACTS_PATH:
            return await _answer(200, hooks.facts(scope["app"]), send)
        given = dict(scope["headers"]).get(_HEADER)
        try:
            _pace_ms.set(None if given is None else checked_pace_ms(given.decode("latin-1"), PACE_HEADER))
        except InputError as error:
            refusal = {"message": str(error), "type": "BadRequestError", "param": PACE_HEADER, "code": 400}
            return await _answer(400, {"error": refusal}, send)

        async def announcing(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), self._announcement]
            await send(message)

        announce = scope["method"] == "GET" and hooks.is_paced(scope["app"])
        return await self._app(scope, receive, announcing if announce else send)


async def _answer(status: int, body: object, send: Send) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(body, default=str).encode()})
