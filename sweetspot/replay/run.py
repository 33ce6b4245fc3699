"""The replay: a log's arrivals go to simulated engines, in turn or through the gateway's own dispatcher."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sweetspot.errors import InputError
from sweetspot.model.profile import Profile
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.energy import PART_REQUESTS, Priced, Served, price
from sweetspot.replay.engine import SimulatedEngine, Timeline
from sweetspot.replay.log import RequestLog
from sweetspot.replay.result import Result
from sweetspot.scheduling.dispatcher import Dispatcher
from sweetspot.scheduling.placement import Placement
from sweetspot.tables.values import Floats


def arrivals(log: RequestLog) -> RequestLog:
    """The log in the order of its arrivals, without what the serving that it recorded did to them."""
    unserved = replace(log, end_s=None, held_s=None, pace_s=None, unread_pace_s=None)
    return unserved.select(np.argsort(arrival_times(log), kind="stable"))


def arrival_times(log: RequestLog) -> Floats:
    if log.start_s is None:
        raise InputError("The log has no arrival times. Add a column start_s, or give --rate.")
    return log.start_s


def replay(log: RequestLog, deployment: Deployment, replica: NDArray[np.intp] | None = None) -> Result:
    """Simulate the serving of every request.

    The gateway holds a request for up to the log's `deadline_s`. Without the gateway, a request waits for the log's
    `held_s`, and then goes to its `replica`, or else to the next in turn.
    """
    start_s, profile, timeline = arrival_times(log), deployment.profile, Timeline(len(log))
    # Weights that do not fit are warned of. The figures are then those of a GPU with enough memory.
    limits = deployment.scheduling.max_batch, profile.kv_capacity_tokens or None
    engines = [SimulatedEngine(deployment.time, timeline, *limits) for _ in range(deployment.replicas)]
    columns = log.input_tokens, log.output_tokens, log.cached_tokens, *paces_of(log, deployment)
    if deployment.gateway:
        gateway = _SimulatedGateway(engines, deployment, np.column_stack(columns).tolist())
        held_s, replica = gateway.serve(start_s, log.deadline_s)
        sent_s = start_s + held_s
    else:
        held_s, sent_s = (np.zeros(len(log)), start_s) if log.held_s is None else (log.held_s, start_s + log.held_s)
        replica = _serve_directly(engines, sent_s, columns, replica)

    # These arrays are changed in place, since a copy takes hundreds of megabytes for a long log.
    first_token_s, end_s, concurrency = map(
        np.frombuffer, (timeline.first_token_s, timeline.end_s, timeline.step_share)
    )
    tidy_load(np.divide(log.output_tokens, concurrency, out=concurrency, where=concurrency > 0))
    priced = [
        part
        for index, engine in enumerate(engines)
        for part in _priced(log, np.flatnonzero(replica == index), engine, profile, (concurrency, sent_s, end_s))
    ]
    span_s = float(end_s.max() - sent_s.min())
    return Result(
        log=log,
        deployment=deployment,
        priced=Priced(*np.sum(priced, axis=0).tolist()),
        span_s=span_s,
        replica=replica,
        concurrency=concurrency,
        held_s=held_s,
        first_token_s=np.subtract(first_token_s, start_s, out=first_token_s),
        latency_s=np.subtract(end_s, start_s, out=end_s),
        reading_s=np.frombuffer(timeline.reading_s) - start_s if timeline.reading_s else np.nan,
    )


def paces_of(log: RequestLog, deployment: Deployment) -> tuple[Floats, Floats, Floats]:
    """Each request's pace in seconds, its unread tokens, and their pace."""

    def column(logged: Floats | None, set_ms: float | None = None) -> Floats:
        return logged if set_ms is None and logged is not None else np.broadcast_to((set_ms or 0) / 1000, len(log))

    unread_pace_s = column(log.unread_pace_s, deployment.unread_pace_ms)
    return column(log.pace_s, deployment.pace_ms), column(log.unread_tokens), unread_pace_s


def tidy_load(concurrency: Floats) -> Floats:
    """Rid the loads, in place, of the rounding error of long sums, which would put 1 just below 1."""
    return np.maximum(1.0, np.round(concurrency, 6, out=concurrency), out=concurrency)


def _serve_directly(
    engines: list[SimulatedEngine], sent_s: Floats, columns: Sequence[Floats], replica: NDArray[np.intp] | None
) -> NDArray[np.intp]:
    """Run every request on its `replica`, or else on the next in turn, and return each one's replica."""
    order = np.argsort(sent_s, kind="stable")
    if replica is None:
        replica = np.zeros(len(order), np.intp)
        for index in range(1, len(engines)):
            replica[order[index :: len(engines)]] = index
    for rows in np.array_split(order, math.ceil(len(order) / PART_REQUESTS)):
        values = (each[rows].tolist() for each in (sent_s, replica, *columns))
        for row, now_s, index, *request in zip(rows.tolist(), *values, strict=True):
            engine = engines[index]
            engine.advance(now_s)
            engine.add(now_s, row, *request)
            engine.shorten_queue()
    for engine in engines:
        engine.advance(math.inf)
    return replica


def _priced(
    log: RequestLog, rows: NDArray[np.intp], engine: SimulatedEngine, profile: Profile, served: Sequence[Floats]
) -> Iterator[Priced]:
    """Price one engine's requests in parts. `served` is the whole log's loads, starts and ends.

    The engine's seconds and expert reads are priced linearly, so each part takes an even share. With low idle, the
    clocks depend on all the requests at once, so there is one part.
    """
    count = min(len(rows), 1) if profile.low_idle else math.ceil(len(rows) / PART_REQUESTS)
    for part in np.array_split(rows, count) if count else ():
        concurrency, start_s, end_s = (each[part] for each in served)
        seconds = (engine.busy_s + engine.rest_s) / count, engine.rest_s / count, 0.0
        yield price(
            log.select(part), profile, Served(concurrency, start_s, end_s, *seconds, engine.expert_reads / count)
        )


class _SimulatedGateway:
    """The dispatcher's event loop: arrivals, the queue's deadline, and each engine's next ending."""

    def __init__(self, engines: list[SimulatedEngine], deployment: Deployment, requests: list[list[float]]) -> None:
        self._engines, self._requests, self._known_lengths = engines, requests, deployment.known_lengths
        self._dispatcher = Dispatcher(deployment.profile, deployment.scheduling)
        self._dispatcher.router.set_replicas(range(len(engines)))
        self._held_s, self._replica = [0.0] * len(requests), [0] * len(requests)
        self._held: dict[Placement, int] = {}
        self._running: dict[int, Placement] = {}
        self._endings: list[tuple[float, int]] = []
        self._next_end_s = [math.inf] * len(engines)

    def serve(self, start_s: Floats, deadline_s: Floats | None) -> tuple[Floats, NDArray[np.intp]]:
        """Run every request to its end. Returns how long each was held, and its replica."""
        starts_s = start_s.tolist()
        deadlines_s = [0.0] * len(start_s) if deadline_s is None else deadline_s.tolist()
        for row in np.argsort(start_s, kind="stable").tolist():
            self._run_until(now_s := starts_s[row])
            inputs, outputs, cached, pace_s, unread, unread_pace_s = self._requests[row]
            placement = Placement(
                input_tokens=inputs,
                output_tokens=outputs if self._known_lengths else None,
                cached_tokens=cached,
                deadline_s=deadlines_s[row],
                pace_s=pace_s if unread < outputs else unread_pace_s,
            )
            self._held[placement] = row
            self._send(self._dispatcher.submit(placement, now_s), now_s)
        self._run_until(math.inf)
        return np.array(self._held_s), np.array(self._replica)

    def _run_until(self, until_s: float) -> None:
        while True:
            end_s, due_s = self._endings[0][0] if self._endings else math.inf, self._dispatcher.due_s
            if min(end_s, due_s) > until_s or min(end_s, due_s) == math.inf:
                return
            if due_s < end_s:
                self._send(self._dispatcher.release_all(due_s), due_s)
                continue
            replica = heapq.heappop(self._endings)[1]
            if end_s == self._next_end_s[replica]:  # or else an arrival has moved it since
                self._advance(replica, end_s)
                self._expect_ending(replica)

    def _send(self, placements: list[Placement], now_s: float) -> None:
        for placement in placements:
            row, replica = self._held.pop(placement), placement.replica
            assert isinstance(replica, int)
            self._running[row], self._held_s[row], self._replica[row] = placement, placement.held_s, replica
            self._advance(replica, now_s)
            self._engines[replica].add(now_s, row, *self._requests[row])
            self._expect_ending(replica)

    def _advance(self, replica: int, now_s: float) -> None:
        for row in self._engines[replica].advance(now_s):
            self._dispatcher.finish(self._running.pop(row), now_s, self._requests[row][1])

    def _expect_ending(self, replica: int) -> None:
        self._next_end_s[replica] = end_s = self._engines[replica].next_event_s()
        if end_s < math.inf:
            heapq.heappush(self._endings, (end_s, replica))
