"""The one count of what is in flight on a replica."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple


class LoadMark(NamedTuple):
    """Marks the start of a request's time on an engine."""

    sequences: int
    prompts: int
    time_s: float
    shared_s: float


class Load:
    """The load on one replica. `in_flight` counts answers, of which one of the `requests` may ask for several."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.in_flight = self.requests = 0
        self.prompts_entered = self.prompts_left = 0
        """Totals of what an engine counts as its requests: each answer, or each prompt that has none."""
        self.elsewhere = 0.0
        """The answers that other gateways have on the same engine, as far as that is known."""
        self.counted_elsewhere: float | None = None
        """The same by the engine's own counts, which are believed first."""
        self.counted_s = math.inf
        """Up to when the engine's own counts have been compared with these, if it has any."""
        self.engines = 1.0
        """Over how many engines the answers are spread. It is above 1 if the replica is really a load balancer."""
        self._clock = clock
        self._time_s = self._request_s = 0.0
        self._shared_s = 0.0  # the integral of 1 / in_flight over time

    def enter(self, sequences: int, prompts: int = 1) -> LoadMark:
        self._advance()
        self.in_flight += sequences
        self.requests += 1
        self.prompts_entered += (prompts := max(prompts, sequences))
        return LoadMark(sequences, prompts, self._time_s, self._shared_s)

    def leave(self, mark: LoadMark) -> tuple[float, float]:
        """The seconds since the mark, and the harmonic mean of the load in them, which sets the share of each step."""
        self._advance()
        duration_s, shared_s = self._time_s - mark.time_s, self._shared_s - mark.shared_s
        concurrency = duration_s / shared_s if shared_s > 0 else self.in_flight
        self.in_flight -= mark.sequences
        self.requests -= 1
        self.prompts_left += mark.prompts
        return duration_s, max(1.0, round(concurrency, 2))

    def take_request_s(self) -> float:
        """The time that requests have spent here since the last call."""
        self._advance()
        request_s, self._request_s = self._request_s, 0.0
        return request_s

    def _advance(self) -> None:
        now = self._clock()
        self._request_s += self.requests * (now - self._time_s)
        elsewhere = self.elsewhere if self.counted_elsewhere is None else self.counted_elsewhere
        sharing = max(1.0, (self.in_flight + elsewhere) / self.engines)
        self._shared_s = self._shared_s + (now - self._time_s) / sharing if self.in_flight else 0.0
        self._time_s = now
