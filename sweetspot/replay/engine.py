"""One engine with continuous batching, on a simulated clock, timed by a profile's terms."""

import heapq
import math
from array import array
from collections import deque

from sweetspot.model.cost import Cost
from sweetspot.pacing import CROWDED, LONGEST_PAUSE_S, MOST_MADE_UP_S
from sweetspot.scheduling.settings import DEFAULT_MAX_BATCH

_LONG_QUEUE = 1000
_NO_LEAD_S = 1e-3


class Timeline:
    """When each request, by its number, got its first and its last token, and the steps that it paid for."""

    def __init__(self, requests: int) -> None:
        self.first_token_s = array("d", [math.nan]) * requests
        self.end_s = array("d", [math.nan]) * requests
        self.step_share = array("d", [0.0]) * requests
        self.reading_s = array("d")
        """When each request passed from its unread pace to another. It takes no memory until one does."""


class Readers:
    """The running requests that have a pace, and how far ahead of their readers they are."""

    def __init__(self) -> None:
        self.count = 0
        # For each pace, each request's reader would catch up with step 0 at this time.
        self._origins_s: dict[float, dict[int, float]] = {}

    def add(self, number: int, pace_s: float, step: float, now_s: float) -> None:
        if pace_s:
            self._origins_s.setdefault(pace_s, {})[number] = now_s - step * pace_s
            self.count += 1

    def remove(self, number: int, pace_s: float) -> None:
        if pace_s:
            del self._origins_s[pace_s][number]
            if not self._origins_s[pace_s]:
                del self._origins_s[pace_s]
            self.count -= 1

    def gap(self, step: float, now_s: float, step_s: float) -> tuple[float, float]:
        """The time between steps that keeps every reader in text, and for how many steps.

        That is until a lead is used up or, with steps of `step_s` and no rests, until a delay is made up.
        """
        gap_s, leads = math.inf, []
        for pace_s, origins_s in self._origins_s.items():
            lead_s = min(origins_s.values()) + step * pace_s - now_s
            if lead_s < -_NO_LEAD_S:
                if pace_s <= step_s:
                    return 0.0, math.inf
                if lead_s < -MOST_MADE_UP_S:
                    lead_s, least_s = -MOST_MADE_UP_S, now_s - MOST_MADE_UP_S - step * pace_s
                    origins_s.update({number: least_s for number, each in origins_s.items() if each < least_s})
                return 0.0, lead_s / (step_s - pace_s)
            gap_s = min(gap_s, max(pace_s, LONGEST_PAUSE_S) if lead_s > _NO_LEAD_S else pace_s)
            leads.append((pace_s, lead_s))
        return gap_s, min((lead_s / (gap_s - pace_s) for pace_s, lead_s in leads if pace_s < gap_s), default=math.inf)


class SimulatedEngine:
    """An engine whose every step gives each running request a token, and in which a new prompt holds the steps up.

    Steps are treated as a continuous quantity, so the clock jumps from event to event rather than step by step.
    A request's unread tokens come first, as thinking does.
    """

    def __init__(
        self, time: Cost, timeline: Timeline, max_batch: int = DEFAULT_MAX_BATCH, kv_tokens: float | None = None
    ) -> None:
        self.busy_s = self.rest_s = 0.0
        self.expert_reads = 0.0
        """How many times over the steps have read all the experts."""
        self._time, self._timeline, self._max_batch = time, timeline, max_batch
        self._kv_tokens, self._used_tokens = math.inf if kv_tokens is None else kv_tokens, 0.0
        self._now_s = -math.inf
        self._steps = 0.0
        self._share = 0.0  # the sum, over the steps so far, of 1 / batch size
        self._slope_s = 0.0  # what the running requests add to the next step, from the derivative of Cost.decode
        self._step_s = [time.step]  # by batch size, as far as the batch has grown
        self._token_s = time.output - time.step * time.included_step_share
        # The step at which a request ends or its unread tokens do, its number, its slope at its end, its tokens, its
        # pace until that step, and how many tokens follow at what pace.
        self._running: list[tuple[float, int, float, float, float, float, float]] = []
        self._waiting: deque[tuple[int, float, float, float, float, float, float]] = deque()
        self._readers = Readers()
        self._first_token_step = 0.0  # the step that gives the latest arrival its first token
        self._joined, self._joined_at_step = 0, 0.0  # the running requests that no step has served yet

    def add(
        self,
        now_s: float,
        number: int,
        input_tokens: float,
        output_tokens: float,
        cached: float,
        pace_s: float = 0,
        unread_tokens: float = 0,
        unread_pace_s: float = 0,
    ) -> None:
        """Take a new request. Advance to `now_s` first."""
        if self._now_s < now_s:
            self._now_s = now_s
        self._waiting.append((number, input_tokens, output_tokens, cached, pace_s, unread_tokens, unread_pace_s))
        self._admit()

    def shorten_queue(self) -> None:
        """Run on while thousands of requests wait. Later arrivals only queue behind them, so no time changes."""
        while len(self._waiting) > 2 * self._max_batch + _LONG_QUEUE:
            self.advance(max(self._now_s, self.next_event_s()))

    def next_event_s(self) -> float:
        """When a request next ends or the rests next begin, if none arrives."""
        return self._stretch()[2] if self._running else math.inf

    def advance(self, until_s: float) -> list[int]:
        """Run to `until_s`, and return the numbers of the requests that ended."""
        ended = []
        running = self._running
        while running and until_s >= self._now_s:
            last_step, gap_s, end_s = self._stretch()
            size = len(running)
            first_s, growth_s = self._step_s[size] + self._slope_s, self._time.output_squared * size
            whole = end_s <= until_s
            span_s = (end_s if whole else until_s) - self._now_s
            steps = last_step - self._steps
            if not whole:
                steps = 2 * span_s / (first_s + math.sqrt(first_s * first_s + 4 * growth_s * span_s))
                steps = min(steps, span_s / gap_s) if gap_s else steps
            rest_s = max(0.0, span_s - steps * (first_s + growth_s * steps)) if gap_s else 0.0
            self._share += steps / size
            if self._time.expert_share:
                self.expert_reads += steps * self._time.experts_read(size)
            self._slope_s += 2 * growth_s * steps
            self.busy_s += span_s - rest_s
            self.rest_s += rest_s
            if not whole:
                self._now_s, self._steps = until_s, self._steps + steps
                break
            self._now_s, self._steps = end_s, last_step
            if last_step == running[0][0]:
                if running[0][5]:
                    self._begin_reading()
                else:
                    ended.append(self._finish())
        return ended

    def _stretch(self) -> tuple[float, float, float]:
        """Up to which step nothing changes, how far apart the steps are kept until then, and when that is."""
        last_step, size, gap_s = self._running[0][0], len(self._running), 0.0
        if self._readers.count == size:
            kv_used = self._used_tokens / self._kv_tokens if self._kv_tokens else 1.0
            if self._steps < self._first_token_step:
                last_step = min(last_step, self._first_token_step)
            elif not self._waiting and max(size / self._max_batch, kv_used) < CROWDED:
                gap_s, steps = self._readers.gap(self._steps, self._now_s, self._step_s[size] + self._slope_s)
                last_step = min(last_step, self._steps + steps)
        steps = last_step - self._steps
        mean_s = self._step_s[size] + self._slope_s + self._time.output_squared * size * steps
        return last_step, gap_s, self._now_s + steps * (gap_s if gap_s > mean_s else mean_s)

    def _begin_reading(self) -> None:
        step, number, slope_s, tokens, unread_pace_s, read_tokens, pace_s = self._running[0]
        heapq.heapreplace(self._running, (step + read_tokens, number, slope_s, tokens, pace_s, 0, 0))
        self._readers.remove(number, unread_pace_s)
        self._readers.add(number, pace_s, step, self._now_s)
        timeline = self._timeline
        timeline.reading_s = timeline.reading_s or array("d", [math.nan]) * len(timeline.end_s)
        timeline.reading_s[number] = self._now_s

    def _finish(self) -> int:
        _, number, slope_s, tokens, pace_s, _, _ = heapq.heappop(self._running)
        self._slope_s = self._slope_s - slope_s if self._running else 0.0
        self._used_tokens -= tokens
        self._joined = 0
        self._readers.remove(number, pace_s)
        self._timeline.end_s[number] = self._now_s
        self._timeline.step_share[number] += self._share
        if self._waiting:
            self._admit()
        return number

    def _admit(self) -> None:
        time, running, waiting = self._time, self._running, self._waiting
        while waiting and len(running) < self._max_batch:
            number, input_tokens, output_tokens, cached_tokens, pace_s, unread_tokens, unread_pace_s = waiting[0]
            tokens = input_tokens + output_tokens
            if running and tokens > self._kv_tokens - self._used_tokens:
                return
            waiting.popleft()
            self._used_tokens += tokens
            steps, first_pace_s = output_tokens, pace_s
            if unread_tokens and unread_pace_s != pace_s:
                steps, first_pace_s = min(unread_tokens, output_tokens), unread_pace_s
            if first_pace_s:
                # An arrival cuts the rest short, on average by half.
                self._first_token_step = max(self._first_token_step, self._steps + (0.5 if running else 1))
            # Requests that join together pay for one wave, in proportion to their part of the batch.
            joined, size = self._joined if self._steps == self._joined_at_step else 0, len(running)
            self._joined, self._joined_at_step = joined + 1, self._steps
            wave_share = (joined + 1) / (size + 1) - (joined / size if size else 0)
            prefill_s = time.prefill(input_tokens, cached_tokens) + time.wave * wave_share
            self._now_s += prefill_s
            self.busy_s += prefill_s
            self._timeline.first_token_s[number] = self._now_s
            self._timeline.step_share[number] = -self._share
            slope_s = self._token_s + time.input_output * input_tokens
            self._slope_s += slope_s
            last_slope_s = slope_s + 2 * time.output_squared * output_tokens
            phases = first_pace_s, output_tokens - steps, pace_s
            heapq.heappush(running, (self._steps + steps, number, last_slope_s, tokens, *phases))
            self._readers.add(number, first_pace_s, self._first_token_step, self._now_s)
            if len(running) == len(self._step_s):
                self._step_s.append(time.step_at(len(running)))
