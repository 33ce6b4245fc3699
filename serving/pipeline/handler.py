"""Serving a priced request: reserve, schedule, forward, settle."""

import asyncio
import json
import time
from contextlib import suppress
from functools import partial

import aiohttp
import orjson

from serving.accounting.reservation import Reservation
from serving.api.answers import AnswerWatch
from serving.api.caller import Caller, Collector, left
from serving.api.dialects import Json
from serving.api.engine_errors import engine_error
from serving.api.events import EventStream, parse_json
from serving.api.output_cap import CapWatch
from serving.api.request import Request
from serving.errors import ApiError, Outcome, Overflow
from serving.metering.charges import ReplicaEnergy
from serving.pipeline import Pipeline
from serving.pipeline.energy import energy_object
from serving.pipeline.estimates import likely_cached, read_share, text_tokens, worked_before
from serving.pipeline.isolation import isolated
from serving.pipeline.planning import prepare
from serving.pipeline.thinking import REFUSAL, head_unless_refused, may_bound, thinking_fields, too_old
from serving.pricing import Usage
from serving.truncation.planner import RequestPlan
from serving.truncation.savings import encoded_share, settle_savings
from serving.upstreams.models import Model
from serving.upstreams.replica import NotBegun, Replica
from serving.upstreams.transport import FULL, OutOfSockets, is_failure, read_whole, returned_headers
from serving.vllm_plugin.streams import PARSED_ROUTES, TextEvents
from sweetspot.pacing import FULL_SPEED
from sweetspot.scheduling.placement import Placement

_FAREWELL_S, _SLOW_READER_S = 5, 600
_ESTIMATE_MARGIN = 1.5  # by how much a prompt may exceed a count made without its tokenizer


async def serve(pipeline: Pipeline, request: Request, caller: Caller) -> None:
    """Serve a request, and settle its reservation exactly once. Raises `ApiError` unless an answer has begun."""
    try:
        handler = Handler(pipeline, caller, *await prepare(pipeline, request, caller))
        with caller:
            await handler.reserve()
    except ApiError as refusal:
        pipeline.accounting.refused(request.key, refusal)
        raise
    del request  # a stream lives long, and need not keep its prompt
    try:
        with caller:
            await handler.forward()
        await handler.settle()
    except (ApiError, aiohttp.ClientError) as error:
        await handler.fail(error if isinstance(error, ApiError) else _broke_off())
    finally:
        handler.close()


async def _ask(pipeline: Pipeline, request: Request) -> Json:
    """Serve a request of the gateway's own, not streamed. If this is cancelled, the work so far is charged."""
    caller = Collector()
    pipeline.intake.admit(caller)
    running = asyncio.create_task(serve(pipeline, request, caller))
    running.add_done_callback(lambda _: pipeline.intake.dismiss(caller))
    try:
        await asyncio.shield(running)
    finally:
        caller.abort(left())
    if caller.status != 200:
        raise ApiError(caller.status, "upstream_error", f"The engine answered {caller.status}.")
    return parse_json(caller.body) or {}


class Handler:
    """Takes one planned request through accounting, the scheduler and an engine."""

    _reservation: Reservation
    _replica: Replica
    _account: ReplicaEnergy

    def __init__(self, pipeline: Pipeline, caller: Caller, request: Request, model: Model, plan: RequestPlan) -> None:
        self._pipeline, self._caller, self._request, self._model, self._plan = pipeline, caller, request, model, plan
        self._dialect, self._key_id = request.dialect, request.key.id if request.key else None
        self._stores = self._dialect.stores(request.body)
        self._placement: Placement | None = None  # while the request has a place on `_replica`
        self._response: aiohttp.ClientResponse | None = None
        self._stream: EventStream | None = None
        self._data = b""  # of an answer that is not a stream
        self._cap_tokens: int | None = None  # that the engine is told, for all the answers together
        self._watch: AnswerWatch | None = None  # under a cap that the gateway has set
        self._texts = TextEvents(hides_thinking=request.body.get("include_reasoning") is False)
        self._budget_refused = False  # the one for thinking

    async def reserve(self) -> None:
        """Hold the request's worst case against its budgets, and lower its output cap to what they allow."""
        request, plan, model, accounting = self._request, self._plan, self._model, self._pipeline.accounting
        tokens, capped = plan.reserved_input_tokens, self._dialect.output_cap(request.body) is not None
        if (key := request.key) and self._stores and request.body.get("request_id") is not None:
            await self._pipeline.stored.claim(request.body["request_id"], key)
        self._reservation = reservation = await accounting.reserve(
            key, model.name, plan.pricing, tokens, plan.output_cap, client_capped=capped
        )
        deadline_s = plan.deadline_s and min(plan.deadline_s, model.config.scheduling.max_deadline_s)
        reservation.facts.update(deadline_s=deadline_s, held_s=0.0, is_summary=request.summarizes is not None)
        if isinstance(plan.shadow, ApiError):
            accounting.refused(key, plan.shadow, shadow=True)
        self._caller.answer_headers.append((b"x-sweetspot-request-id", reservation.id.encode()))
        reserved, context = reservation.max_output_tokens, model.planner.context_tokens
        plan.cap_binds |= reserved is not None
        if reserved is not None and reserved != plan.output_cap:
            # vLLM refuses a cap that reaches past the context.
            prompt_tokens = min(tokens, int(plan.input_tokens * _ESTIMATE_MARGIN))
            room = reserved if context is None else context - prompt_tokens // plan.pricing.prompts
            plan.output_cap, plan.output_limited = min(reserved, room) if room > 0 else reserved, True
        if plan.output_cap is not None and (capped or plan.cap_binds):
            self._cap_tokens = plan.output_cap * plan.pricing.sequences
        if plan.output_limited and plan.pricing.choices:
            self._watch = AnswerWatch()

    async def forward(self) -> None:
        """Offer the request to one replica after another, and read the answer or pass its events on."""
        pipeline, tried = self._pipeline, list[str]()
        if self._plan.summarizer:  # only now, so that a summary cannot take the request's own budget
            await pipeline.summaries.add_to(self._request, self._model, self._plan, partial(_ask, pipeline))
        if not self._model.healthy:
            await self._model.probe()
        while True:
            await self._schedule(tried)
            try:
                return await self._send(tried)
            except NotBegun:
                self._leave(None)
                tried.append(self._replica.name)

    async def settle(self) -> None:
        """Charge for an answer that the engine has ended, and end it for the caller. Raises `ApiError` if it is bad."""
        caller, stream, response, data, self._data = self._caller, self._stream, self._response, self._data, b""
        if stream and caller.answer_started:
            return await self._settle_stream(stream)
        assert response is not None
        if not 200 <= response.status < 300:
            await self._settle_error(response.status, data)
            error = engine_error(response.status, data)
            if caller.kept_alive or (self._dialect.rewords_overflow and isinstance(error, Overflow)):
                raise error
        elif caller.kept_alive:
            raise ApiError(502, "upstream_invalid", "The engine's answer is not a stream.")
        elif response.content_type == "application/octet-stream" and not self._plan.pricing.choices:
            await self._charge("ok", None, {})  # embeddings as bare bytes have no place for the energy
        elif (answer := self._dialect.answer(data)) is None:
            raise ApiError(502, "upstream_invalid", "The engine's answer is not a JSON object.")
        else:
            energy = await self._charge("ok", answer.get("usage"), answer)
            if answer and "energy" not in answer and (data := data.rstrip()).endswith(b"}"):
                data = b'%s,"energy":%s}' % (data[:-1], orjson.dumps(energy))  # the rest stays byte for byte
            else:
                data = json.dumps({**answer, "energy": energy}).encode()
        answer = None  # a slow reader should hold only the bytes
        return await caller.answer(response.status, data, returned_headers(response))

    async def fail(self, error: ApiError) -> None:
        """End a request early, and charge what an engine is known or likely to have done."""
        stream = self._stream
        self._reservation.facts["error_status"] = error.status
        if self._placement is None or isinstance(error, OutOfSockets):
            self._reservation.settle(error.outcome, None)
            raise error
        if error.status in (502, 504):
            self._blame_replica()
        energy = await self._charge(error.outcome, stream and stream.usage)
        if stream is None or not self._caller.answer_started:
            raise error
        if error.outcome != "disconnect":
            await self._finish(stream.failure(energy, None if stream.failed else error), _FAREWELL_S)

    def close(self) -> None:
        """Give back whatever is still held, at no charge."""
        self._leave(None)
        self._reservation.settle("error", None)

    async def _schedule(self, tried: list[str]) -> None:
        """Wait while the request is held, and choose among the replicas that have not been tried."""
        plan, model = self._plan, self._model
        placement = Placement(
            key=self._key_id,
            input_tokens=plan.input_tokens,
            output_tokens=plan.output_cap,
            cached_tokens=plan.cached_tokens,
            deadline_s=plan.deadline_s,
            conversation=plan.conversation,
            prompts=plan.pricing.prompts,
            choices=plan.pricing.choices,
            pace_s=plan.paces.read_ms / 1000 if plan.paces.read_ms and model.paces else 0.0,
            exclude=tried,
            only=plan.replicas,
        )
        if (name := await model.scheduler.acquire(placement)) is None:
            raise model.unreachable(tried=bool(tried))
        self._placement, self._replica = placement, model.replicas.get(name) or model.routed[name]
        self._reservation.facts["held_s"] += placement.held_s

    async def _send(self, tried: list[str]) -> None:
        """Send the request to its replica, and take the answer. Raises `NotBegun` if another must be tried."""
        request, plan, model, replica = self._request, self._plan, self._model, self._replica
        replica.breaker.asked(model.trial, alone=len(model.replicas) == 1)
        self._account = account = self._pipeline.accounting.metering.accounts[replica.name]
        self._reservation.dispatched(account, plan.paces if replica.paces else FULL_SPEED, replica.tokens_per_step)
        running_count = plan.cap_binds and replica.kind.keeps_caps
        self._stream, changes = self._dialect.stream(request.body, plan.pricing, running_count=running_count)
        thinking = thinking_fields(request, model, plan, offer=may_bound(replica) and not self._budget_refused)
        offered = thinking and not thinking_fields(request, model, plan, offer=False)
        silent_tokens = model.silent_tokens(request.body, plan.output_cap)
        self._response = response = await replica.send(
            self._caller, request, self._payload(changes | thinking), plan.paces, silent_tokens
        )
        del request  # so that `_relay` can free the prompt
        if response.status in FULL and model.has_another(plan.replicas, {replica.name, *tried}):
            replica.breaker.silent_since_s = None
            raise NotBegun
        if not self._stream or response.status != 200 or response.content_type != "text/event-stream":
            self._data = await read_whole(response, partial(self._pipeline.intake.hold_answer, self._caller))
            if not (offered and response.status >= 400 and REFUSAL in self._data):
                return None
        elif (head := await head_unless_refused(response) if offered else b"") is not None:
            return await self._relay(response, self._stream, head)
        response.close()
        self._budget_refused = True
        return await self._send(tried)

    def _payload(self, changes: Json) -> bytes:
        """The client's own bytes, unless the plan, these `changes`, its key or the kind of engine change anything."""
        request, plan, config, kind = self._request, self._plan, self._model.config, self._replica.kind
        body, changes = request.body, plan.changes | changes
        if plan.output_cap is not None and plan.cap_binds:
            changes |= self._dialect.capped(body, plan.output_cap)
        if config.upstream_model not in (None, body.get("model")):
            changes["model"] = config.upstream_model
        sent = body | changes if changes else body
        if body.get("service_tier") == "flex":  # the gateway has acted on it
            sent = {field: value for field, value in sent.items() if field != "service_tier"}
        sent = kind.adapt(isolated(sent, request, config, kind))
        return request.data if sent is body else orjson.dumps(sent)

    async def _relay(self, response: aiohttp.ClientResponse, stream: EventStream, head: bytes) -> None:
        """Pass a stream's events on, of which `head` has been read already."""
        caller, plan, replica, read = self._caller, self._plan, self._replica, response.content.readany
        overrun = None
        if self._cap_tokens is not None and plan.cap_binds:
            echoed = plan.exact_input_tokens() * plan.pricing.choices if self._request.body.get("echo") else 0
            overrun = CapWatch(self._cap_tokens + echoed, guess=not replica.kind.keeps_caps)
        # A stream lives long, and need not keep its prompt.
        self._request, plan.changes = self._request._replace(data=b"", body={}), {}
        await caller.start(200, [*returned_headers(response), (b"x-accel-buffering", b"no")])
        data, watch = head or await read(), self._watch
        unnoted, parsed = self._stores, self._dialect.path in PARSED_ROUTES
        self._pipeline.accounting.counters.first_tokens[self._model.name].add(self._reservation.first_token())
        while data:
            caller.progressed, replica.breaker.silent_since_s = True, None
            if events := stream.feed(data):
                if unnoted and stream.answer_id is not None:
                    # Before the client has the id, since it may at once ask another gateway to cancel the response.
                    unnoted = False
                    self._note(stream.answer_id, None)
                    await self._pipeline.accounting.written()
                if overrun and overrun.after(events, stream.usage) and not stream.done:
                    raise ApiError(502, "output_cap_exceeded", "The engine wrote far past the output cap.")
                if watch and not watch.answered:
                    watch.see_events(events)
                if parsed:
                    self._texts.see(events)
                await caller.write(events)
            else:
                self._pipeline.intake.hold_answer(caller, len(stream.partial))
            if stream.done:
                # Reading to the end keeps the connection for the next request, but is not worth waiting for.
                if not response.content.is_eof():
                    with suppress(TimeoutError, aiohttp.ClientError):
                        async with asyncio.timeout(0.05):
                            await read()
                return
            data = await read()
        if events := stream.end_of_input():
            await caller.write(events)

    async def _settle_stream(self, stream: EventStream) -> None:
        if stream.failed and not (stream.usage or stream.written()[0]):  # it is an error answer under status 200
            await self._finish(stream.failure(await self._settle_error(*stream.error()), None), _FAREWELL_S)
        elif stream.failed or not stream.complete:
            raise _broke_off()
        else:
            await self._finish(stream.ending(await self._charge("ok", stream.usage)), _SLOW_READER_S)

    async def _settle_error(self, status: int, data: bytes) -> Json:
        """Charge for what an engine did before its error, and give the `energy` object. A refusal is free."""
        breaker, reservation = self._replica.breaker, self._reservation
        reservation.facts["error_status"] = status
        if is_failure(status):
            self._blame_replica()
        else:
            breaker.silent_since_s = None
            if status == 404:  # it may lack a model or a route that the others have
                breaker.missed(self._key_id)
        usage = (parse_json(data) or {}).get("usage")
        if self._dialect.usage(usage) or worked_before(status, data, reservation.engine_s):
            return await self._charge("error", usage)
        self.close()
        await self._pipeline.accounting.written()
        return {"energy_joules": 0.0, "request_id": reservation.id}

    def _blame_replica(self) -> None:
        self._model.trial.follow(self._dialect, worked=False)
        self._replica.breaker.failed(self._key_id)

    def _note(self, answer_id: object, usage: Usage | None) -> None:
        tokens = usage.input_tokens + usage.output_tokens if usage else None
        self._pipeline.stored.note(answer_id, self._request.key, self._replica.name, tokens)

    async def _finish(self, data: bytes, within_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):  # a client that has stopped reading must not keep its place
                await self._caller.finish(data)

    async def _charge(self, outcome: Outcome, reported: object, answer: Json | None = None) -> Json:
        """Settle the reservation, and give the answer's `energy` object."""
        plan, model, reservation, replica = self._plan, self._model, self._reservation, self._replica
        counted, sequences, facts = self._dialect.usage(reported), plan.pricing.sequences, reservation.facts
        paces = reservation.paces or FULL_SPEED
        if outcome == "ok":
            model.trial.follow(self._dialect, worked=True)
            replica.breaker.succeeded()
            if self._budget_refused:  # so the fault was not the request's own
                replica.thinking_refused_s = time.monotonic()
        if self._stores:  # it goes in the same transaction as the row
            self._note(answer.get("id") if answer else self._stream and self._stream.answer_id, counted)
        self._leave(counted.output_tokens // sequences if counted and sequences and outcome == "ok" else None)
        usage = counted or self._estimated(outcome, answer, paces.read_ms)
        if counted and counted.cached_tokens is None and outcome != "ok":  # a running count says nothing of the cache
            usage = usage._replace(cached_tokens=likely_cached(model.profile, plan, *usage[:2], reservation.engine_s))
        if counted and not any(paces):
            replica.note_speed(usage.output_tokens / max(1, sequences), reservation.engine_s)
        if self._stream and not counted:  # its client may have asked for the usage
            read, written, *_ = usage
            self._stream.usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        encoded = encoded_share(plan, usage)
        facts |= settle_savings(plan, usage, replica.cache_hits, encoded) | {"profile_warning": model.profile_warning}
        reported = self._stream and self._stream.usage
        unread = self._texts.unread_tokens(usage.output_tokens, replica.tokens_per_step or 1, reported)
        reservation.unread_tokens = unread if plan.is_read else usage.output_tokens
        row = reservation.settle(outcome, usage, encoded)
        unwritten = outcome != "disconnect" and not await self._pipeline.accounting.written()
        usage = usage._replace(concurrency=row.concurrency or 1.0)
        uncorrected_joules = row.profile_joules if self._account.gpus.meter else None
        energy = energy_object(model, plan, usage, row.corrected_joules, uncorrected_joules, self._account.learned)
        if not counted or plan.truncation or plan.output_limited or plan.video or plan.shadow:
            energy["warnings"] += plan.warnings
        warnings = {
            "usage_estimated": not counted,
            "cached_unknown": counted and usage.cached_tokens is None and sequences and model.config.prefix_cache,
            "thinking_unbounded": self._watch and too_old(model, replica, self._dialect),
            "answer_empty": outcome == "ok" and self._only_thought(usage, answer),
            "ledger_unavailable": unwritten,
            "cut_lost_cache": (facts.get("saved_joules") or 0) < 0,
            "pace_ignored": plan.paces != paces,
            "upstream_not_one_engine": self._account.load.engines > 1,
            "deadline_capped": facts["deadline_s"] != plan.deadline_s,
        }
        energy["warnings"] += [code for code, applies in warnings.items() if applies]
        energy["pace_ms"], energy["unread_pace_ms"], energy["deadline_s"] = *paces, facts["deadline_s"] or 0
        energy["request_id"], energy["held_s"] = reservation.id, round(facts["held_s"], 3)
        return energy

    def _only_thought(self, usage: Usage, answer: Json | None) -> bool:
        """Whether the model spent the whole of a cap that the gateway set on thinking."""
        if self._watch is None or usage.output_tokens < (self._cap_tokens or 0):
            return False
        if answer:
            self._watch.see(answer)
        return not self._watch.answered

    def _estimated(self, outcome: Outcome, answer: Json | None, pace_ms: float) -> Usage:
        """The usage of a request whose engine reported none at its end. No estimate is above the cap."""
        plan, stream, profile, engine_s = self._plan, self._stream, self._model.profile, self._reservation.engine_s
        counter, opening = self._model.planner.counter, self._dialect.usage(stream and stream.opening_usage)
        read, cached = (opening.input_tokens, opening.cached_tokens) if opening else (plan.exact_input_tokens(), None)
        if answer is not None:
            written = seen = text_tokens(counter, self._dialect.written(answer))
        elif stream is not None and self._caller.answer_started:
            written = seen = text_tokens(counter, *stream.written())
        else:
            token_s = max(1 / self._replica.tokens_per_s, pace_ms / 1000)
            written, seen = int(engine_s / token_s) * plan.pricing.sequences, 0
            if outcome == "error":  # it may have failed while it read the prompt
                read = round(read * read_share(profile, read, engine_s))
        written = written if self._cap_tokens is None else min(written, self._cap_tokens)
        if cached is None and outcome != "ok":
            cached = likely_cached(profile, plan, read, min(seen, written), engine_s)
        return Usage(read, written, cached)

    def _leave(self, output_tokens: int | None) -> None:
        """Stop the engine's work, if it is still at it. Give the answer's length if it ran to its end."""
        if self._response is not None:
            self._response.close()  # a connection whose answer was read to the end is already back in the pool
        if self._placement is not None:
            self._model.scheduler.release(self._placement, output_tokens)
        self._placement = None


def _broke_off() -> ApiError:
    return ApiError(502, "upstream_disconnected", "The engine broke off before its answer was complete.")
