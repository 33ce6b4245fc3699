"""The two other processes of the gateway benchmark: a mock engine, and the barest relay that FastAPI and aiohttp allow.

python -m benchmarks.gateway_peers engine PORT
python -m benchmarks.gateway_peers relay PORT UPSTREAM_URL
"""

import asyncio
import base64
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson

HEAD = {"id": "chatcmpl-951c865ccb8c1bab", "object": "chat.completion.chunk", "created": 1798174211, "model": "mock"}
VECTOR = base64.b64encode(bytes(4 * 1024)).decode()  # 1,024 floats, as the openai client asks for them


def _event(**fields: Any) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(HEAD | fields)


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))


def _answer(route: str, body: dict[str, Any], tokens: int) -> dict[str, Any]:
    text, used = " word" * tokens, {"input_tokens": 100, "output_tokens": tokens}
    if route == "messages":
        return {"id": "msg_1", "type": "message", "content": [{"type": "text", "text": text}], "usage": used}
    if route == "responses":
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
        return {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "output": output, "usage": used}
    usage = {"prompt_tokens": 100, "completion_tokens": tokens, "total_tokens": 100 + tokens}
    if route == "embeddings":
        return {"data": [{"index": n, "embedding": VECTOR} for n in range(len(body["input"]))], "usage": usage}
    if route in ("rerank", "score"):
        echoed = [{"document": {"text": each}} if route == "rerank" else {} for each in body["documents"]]
        return {"results": [{"index": n, "score": 0.5, **each} for n, each in enumerate(echoed)], "usage": usage}
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    return HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage}


def _stream(route: str, body: dict[str, Any], tokens: int) -> tuple[bytes, list[bytes], bytes]:
    """Its opening, the events that it repeats, and its ending. LiteLLM ends a stream whose chunks are all alike."""
    words, answer = [f" word{n}" for n in range(7)], _answer(route, body, 0)
    if route == "messages":
        deltas = [_named("content_block_delta", index=0, delta={"type": "text_delta", "text": word}) for word in words]
        ending = _named("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": tokens})
        return _named("message_start", message=answer), deltas, ending + _named("message_stop")
    if route == "responses":
        deltas = [_named("response.output_text.delta", item_id=answer["id"], delta=word) for word in words]
        return _named("response.created", response=answer), deltas, _named("response.completed", response=answer)
    choice = {"index": 0, "logprobs": None, "finish_reason": None}
    ending = _event(choices=[choice | {"delta": {}, "finish_reason": "length"}])
    if body.get("stream_options"):
        ending += _event(choices=[], usage=answer["usage"] | {"completion_tokens": tokens})
    return b"", [_event(choices=[choice | {"delta": {"content": w}}]) for w in words], ending + b"data: [DONE]\n\n"


def engine(port: int) -> None:
    """Answers at once. A stream has `max_tokens` chunks shaped like vLLM's, `seed` milliseconds apart."""
    import uvloop
    from aiohttp import web

    abandoned_at = [0.0]

    async def generate(request: web.Request) -> web.StreamResponse:
        route, body = request.match_info["route"], orjson.loads(await request.read())
        tokens = body.get("max_tokens") or body.get("max_output_tokens", 0)
        if not body.get("stream"):
            return web.Response(body=orjson.dumps(_answer(route, body, tokens)), content_type="application/json")
        opening, chunks, ending = _stream(route, body, tokens)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        try:
            for number in range(tokens):
                await response.write(opening * (number == 0) + chunks[number % len(chunks)])
                await asyncio.sleep(body.get("seed", 0) / 1000)
        except asyncio.CancelledError:
            abandoned_at[0] = time.time()
            raise
        await response.write_eof(ending)
        return response

    async def about(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "mock"}], "abandoned_at": abandoned_at[0]})

    app = web.Application(client_max_size=2**26)
    app.add_routes([web.post("/v1/{route:.+}", generate), web.get("/v1/models", about)])
    options: dict[str, Any] = {"access_log": None, "handler_cancellation": True, "backlog": 4096, "print": None}
    web.run_app(app, host="127.0.0.1", port=port, loop=uvloop.new_event_loop(), **options)


def relay(port: int, upstream: str) -> None:
    """Passes bytes on. It parses nothing, counts nothing and records nothing."""
    import aiohttp
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.responses import StreamingResponse

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app.state.session:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/v1/{route:path}")
    async def pass_on(request: Request) -> Response:
        headers = {"content-type": "application/json"}
        answer = await app.state.session.post(
            f"{upstream}/{request.path_params['route']}", data=await request.body(), headers=headers
        )
        if answer.content_type == "text/event-stream":
            return StreamingResponse(answer.content.iter_any(), media_type=answer.content_type)
        return Response(await answer.read(), answer.status, media_type=answer.content_type)

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", log_level="error", access_log=False, backlog=4096)


if __name__ == "__main__":
    engine(int(sys.argv[2])) if sys.argv[1] == "engine" else relay(int(sys.argv[2]), sys.argv[3])
