"""The second half of a priced request's way: reserve, schedule, forward, settle."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import orjson

from serving.accounting import Accounting, Cut, Key, Outcome, Ticket, Usage
from serving.client import Client
from serving.dialects import Dialect, Json
from serving.errors import ApiError
from serving.models import Model
from serving.planning import Plan
from serving.pricing import energy_object, read_usage
from serving.scheduling import Job, NoReplica, Slot
from serving.streams import ChunkStream, ResponseStream, generated_texts, parse_json
from serving.upstream import NeverSent, Stay, Upstream, returned_headers

_FAREWELL_S, _SLOW_READER_S = 5, 600
_COUNTED_CHARS = 16_000
_ESTIMATE_MARGIN = 1.5  # by how much a prompt may exceed a count made without its tokenizer


@dataclass(slots=True)
class Order:
    """A request that has been authenticated, counted and truncated."""

    key: Key | None
    model: Model
    dialect: Dialect
    plan: Plan
    data: bytes
    body: Json
    """Both are dropped once sent, since a stream lives long."""
    deadline_s: float | None
    reserved_input_tokens: int


class Exchange:
    """Runs one order. Whatever happens, its ticket is settled and its slot released, once."""

    _ticket: Ticket

    def __init__(self, client: Client, order: Order, accounting: Accounting) -> None:
        self._client, self._order, self._accounting = client, order, accounting
        self._cap = order.plan.output_cap
        options = order.body.get("stream_options")
        self._wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self._visit: tuple[Slot, Upstream, Stay] | None = None
        self._held_s = 0.0
        self._response: aiohttp.ClientResponse | None = None
        self._stream: ChunkStream | None = None
        self._counted: Json = {}

    async def run(self) -> None:
        with self._client:
            await self._reserve()
        try:
            await self._serve()
        finally:
            self._leave(None)
            self._ticket.settle("error", None)

    async def _serve(self) -> None:
        client, stream = self._client, None
        try:
            with client:
                response = self._response = await self._forward()
                if response.status == 200 and response.content_type == "text/event-stream":
                    stream = await self._relay(response)
                else:
                    data = await response.read()
        except (ApiError, aiohttp.ClientError) as cause:
            error = cause if isinstance(cause, ApiError) else _broke_off()
            if self._visit is None:
                self._ticket.settle(error.outcome, None)
                raise
            await self._fail(error)
            return
        if stream is None:
            await self._answer(response, data)
        elif stream.failed or not stream.complete:
            await self._fail(_broke_off())
        else:
            energy = await self._settle("ok", stream.usage)
            await self._finish(stream.ending(energy, self._counted), _SLOW_READER_S)

    async def _reserve(self) -> None:
        order, plan = self._order, self._order.plan
        cutter = plan.shadow if isinstance(plan.shadow, Plan) else plan
        cut = cutter.truncation
        context = order.model.planner.context_tokens
        self._ticket = await self._accounting.reserve(
            order.key,
            order.model.name,
            input_tokens=order.reserved_input_tokens,
            max_output_tokens=self._cap,
            client_capped=order.dialect.output_cap(order.body) is not None,
            sequences=plan.sequences,
            prompts=plan.pricing.prompts,
            extra_joules=plan.pricing.extra_joules,
            cut=cut and Cut(cut.tokens_before, cut.tokens_after, cut.saved_joules, shadow=cutter is not plan),
        )
        self._client.answer_headers.append((b"x-sweetspot-request-id", self._ticket.id.encode()))
        reserved = self._ticket.max_output_tokens
        if reserved is not None and reserved != self._cap:
            # vLLM refuses a cap that reaches past the context.
            prompt_tokens = min(order.reserved_input_tokens, int(plan.input_tokens * _ESTIMATE_MARGIN))
            room = reserved if context is None else context - prompt_tokens // plan.pricing.prompts
            plan.output_cap = self._cap = min(reserved, room) if room > 0 else reserved
            plan.output_limited = True

    def _payload(self) -> bytes:
        """The client's own bytes, unless something must change."""
        order, plan = self._order, self._order.plan
        body, changes = order.body, plan.changes
        if self._cap is not None and (plan.cap_binds or self._ticket.max_output_tokens is not None):
            changes |= order.dialect.capped(body, self._cap)
        if order.model.config.upstream_model not in (None, body.get("model")):
            changes["model"] = order.model.config.upstream_model
        if body.get("stream") and not self._wants_usage and not order.dialect.named_events:
            options = body.get("stream_options")
            changes["stream_options"] = {**(options if isinstance(options, dict) else {}), "include_usage": True}
        flex = body.get("service_tier") == "flex"
        if flex:  # the gateway acts on it, and TensorRT-LLM refuses fields that it does not know
            del body["service_tier"]
        payload = orjson.dumps(body | changes) if changes or flex else order.data
        order.data, order.body, plan.changes = b"", {}, {}
        return payload

    async def _forward(self) -> aiohttp.ClientResponse:
        order, plan, model = self._order, self._order.plan, self._order.model
        payload = self._payload()
        self._client.headers[b"content-type"] = b"application/json"
        if not model.healthy:
            await model.probe()
        unreachable: frozenset[int] = frozenset()
        while True:
            job = Job(
                key=order.key and order.key.id,
                input_tokens=plan.input_tokens,
                output_tokens=self._cap,
                cached_tokens=plan.cached_tokens,
                deadline_s=order.deadline_s,
                conversation=plan.conversation,
                prompts=plan.pricing.prompts,
                choices=plan.pricing.choices,
            )
            try:
                slot = await model.scheduler.acquire(job, exclude=unreachable)
            except NoReplica:
                raise no_engine(model, tried=bool(unreachable)) from None
            upstream = model.replicas[slot.replica]
            self._held_s += slot.held_s
            self._visit = (slot, upstream, upstream.load.enter(plan.sequences))
            self._ticket.dispatched(upstream.name)
            try:
                return await upstream.send(self._client, order.dialect.path, payload)
            except NeverSent:
                self._leave(None)
                unreachable |= {slot.replica}

    async def _relay(self, response: aiohttp.ClientResponse) -> ChunkStream:
        kind = ResponseStream if self._order.dialect.named_events else ChunkStream
        stream = self._stream = kind(self._wants_usage, self._order.plan.sequences)
        client, read = self._client, response.content.readany
        await client.start(200, [*returned_headers(response), (b"x-accel-buffering", b"no")])
        send, feed = client.send, stream.feed
        data = await read()
        self._ticket.first_token()
        while data:
            client.progressed = True
            if events := feed(data):
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if stream.done:
                # Reading to the end keeps the connection for the next request, but is not worth waiting for.
                if not response.content.is_eof():
                    with suppress(TimeoutError, aiohttp.ClientError):
                        async with asyncio.timeout(0.05):
                            await read()
                return stream
            data = await read()
        if events := stream.end_of_input():
            await send({"type": "http.response.body", "body": events, "more_body": True})
        return stream

    async def _answer(self, response: aiohttp.ClientResponse, data: bytes) -> None:
        if not 200 <= response.status < 300:
            self._leave(None)
            self._ticket.settle("error", None)
            await self._ticket.written()
        elif (answer := parse_json(data)) is None:
            await self._fail(ApiError(502, "upstream_invalid", "The engine's answer is not a JSON object."))
            return
        else:
            energy = await self._settle("ok", answer.get("usage"), answer)
            if answer and "energy" not in answer and data.rstrip().endswith(b"}"):
                data = b'%s,"energy":%s}' % (data.rstrip()[:-1], orjson.dumps(energy))  # the rest stays byte for byte
            else:
                data = json.dumps({**answer, "energy": energy}).encode()
        await self._client.answer(response.status, data, returned_headers(response))

    async def _fail(self, error: ApiError) -> None:
        """End a request that reached an engine, and charge what the engine is known or likely to have done."""
        stream = self._stream
        energy = await self._settle(error.outcome, stream and stream.usage)
        if stream is None:
            raise error
        if error.outcome != "disconnect":
            await self._finish(stream.failure(energy, None if stream.failed else error), _FAREWELL_S)

    async def _finish(self, data: bytes, within_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):  # a client that has stopped reading must not keep its place
                await self._client.finish(data)

    async def _settle(self, outcome: Outcome, reported: object, answer: Json | None = None) -> Json:
        assert self._visit is not None
        plan, model, upstream = self._order.plan, self._order.model, self._visit[1]
        usage = read_usage(reported)
        finished = usage.output_tokens // plan.sequences if usage and outcome == "ok" else None
        duration_s, concurrency = self._leave(finished)
        warnings = []
        if usage is not None:
            usage = usage._replace(concurrency=concurrency)
            upstream.note_speed(usage.output_tokens / plan.sequences, duration_s)
        else:
            written = self._written_tokens(answer, duration_s * upstream.tokens_per_s)
            usage = Usage(plan.input_tokens, written, 0, concurrency)
            total = plan.input_tokens + written
            self._counted = {"prompt_tokens": plan.input_tokens, "completion_tokens": written, "total_tokens": total}
            warnings.append("usage_estimated")
        if warnings or plan.truncation or plan.output_limited or plan.video or plan.shadow:
            warnings += plan.warnings
        # A video that the prefix cache held did not pass through the tower.
        video_tokens = plan.video["tokens_after"] if plan.video and usage.cached_tokens else 0
        encoded = min(1.0, (usage.input_tokens - usage.cached_tokens) / video_tokens) if video_tokens else 1.0
        receipt = self._ticket.settle(outcome, usage, encoded, model.profile_warning)
        if outcome != "disconnect" and not await self._ticket.written():
            warnings.append("ledger_unavailable")
        energy = energy_object(model, plan, usage, receipt.energy_joules, receipt.correction)
        if plan.video:
            energy["video"]["tower_joules"] *= encoded
        energy["warnings"] += warnings
        energy["request_id"], energy["held_s"] = self._ticket.id, round(self._held_s, 3)
        return energy

    def _written_tokens(self, answer: Json | None, by_the_clock: float) -> int:
        """The output of a request whose engine reported none."""
        plan = self._order.plan
        if self._stream is not None:
            text, times = self._stream.written()
        elif answer is not None:
            text, times = "".join(generated_texts(answer.get("choices") or answer.get("output"))), 1
        else:
            return int(min(by_the_clock, by_the_clock if self._cap is None else self._cap)) * plan.sequences
        sample_tokens = self._order.model.planner.counter.text(text[:_COUNTED_CHARS].encode(errors="replace").decode())
        return round(sample_tokens * times * max(1, len(text) / _COUNTED_CHARS))

    def _leave(self, output_tokens: int | None) -> tuple[float, float]:
        """Stop the engine's work, if it is still at it. Gives the seconds spent there and the load seen."""
        if self._response is not None:
            self._response.close()  # a connection whose answer was read to the end is already back in the pool
            self._response = None
        if self._visit is None:
            return 0.0, 1.0
        (slot, upstream, stay), self._visit = self._visit, None
        slot.release(output_tokens)
        return upstream.load.leave(stay)


def no_engine(model: Model, *, tried: bool) -> ApiError:
    message = f"No engine for the model {model.name!r} can be reached. Try again."
    return ApiError(502 if tried else 503, "upstream_unavailable", message, headers={"retry-after": "1"})


def _broke_off() -> ApiError:
    return ApiError(502, "upstream_disconnected", "The engine broke off before its answer was complete.")
