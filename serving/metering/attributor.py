"""Follow one meter and the requests on its GPUs, and say when each request's share is final. No I/O and no clock."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from serving.ledger.records import Row
from serving.limits import UNBOUNDED
from serving.metering.attribution import COUNTER_LAG_S, ExpectedWork, covered_s, split
from serving.metering.unseen import UnseenWork
from serving.pricing import Usage
from sweetspot import Profile, predict
from sweetspot.fitting.windows import FinishedRequest, Window, WindowBuilder

# A request's weight is known only when it ends, so an interval waits for the requests in it, but no longer than this.
# After that, those still running are weighed as if they wrote at the speed of the recent ones.
PATIENCE_S = 10.0
STUCK_S = 120.0  # an idle GPU draws power too; dcgm-exporter refreshes every 30 s by default
_STALE_S = 1.0  # how much older than the reading before it a counter's value may have been

# For a profile with no times: a prompt token takes this fraction of an output token's time.
_PROMPT_TOKEN_TIME = 1 / 200
_LEAST_DUTY = 0.01  # stands in for the duty that such a profile cannot give
_FIRST_TOKENS_PER_S = 50.0
_SPEED_SMOOTHING = 0.1
_IDLE_MEMORY_S = 60.0
_BUSY = 0.9  # of an interval


@dataclass(slots=True, eq=False)
class MeterShare:
    """One request's share of a meter, which grows until the meter has seen the request end."""

    profile: Profile
    input_tokens: int
    start_s: float
    extra_joules: float = 0.0
    writes: bool = True  # an embedding only reads
    pace_s: float = 0.0
    first_token_s: float | None = None
    work: ExpectedWork | None = None
    row: Row | None = None
    joules: float = 0.0
    whole: bool = True  # the meter saw all of it
    correction: float = 1.0
    """What the meter has lately shown for each joule that `profile` expects."""
    doubt: float = 1.0
    """The top of the profile's range for this request, over its prediction."""
    teaches: bool = True
    """False if its joules say nothing of the profile: it failed, or work that is not priced ran beside it."""


class Interval(NamedTuple):
    """The time between two readings. Its energy is None if the meter failed or was reset."""

    start_s: float
    end_s: float
    energy_joules: float | None


class Attributed(NamedTuple):
    """An interval's idle energy, and the shares that it made final."""

    interval: Interval
    idle_joules: float
    final: list[MeterShare]
    others_joules: float = 0.0
    """The part of other gateways' requests."""
    unseen_joules: float = 0.0
    """The part of work that no gateway priced."""


class Attributor:
    """Divides a meter's joules among requests. `idle_watts` serves until the meter has shown the GPUs idle."""

    def __init__(
        self, idle_watts: float | None, now_s: float, energy_joules: float | None, unseen: UnseenWork | None = None
    ) -> None:
        self.idle_watts, self._unseen = idle_watts, unseen or UnseenWork(idle_watts)
        self.most_watts = math.inf
        """More than the GPUs can draw."""
        self.slow_s = math.inf
        """Over a longer interval than this, the meter cannot tell a burst's energy from the idle time around it."""
        self.others_s: Callable[[float, float], float | None] = lambda start_s, end_s: 0.0
        """The seconds of other gateways' requests in an interval. None makes its energy unknown."""
        self.problem = ""
        """Why the latest interval has no energy, if the counter was read."""
        self._idle_joules = self._idle_s = 0.0
        self._tokens_per_s = _FIRST_TOKENS_PER_S
        self._shares: dict[MeterShare, None] = {}  # in the order of their starts
        self._intervals: deque[Interval] = deque()
        self._last_s = now_s
        self._last_joules = energy_joules
        self._stuck = self._was_busy = self._was_at_rest = False
        self._windows = WindowBuilder()
        self._windows.metered(now_s, None)

    def begin(self, share: MeterShare) -> None:
        self._shares[share] = None

    def end(self, share: MeterShare, now_s: float, row: Row, prompts: int = 1, sequences: int = 1) -> None:
        share.row = row
        prompt, output, cached = Usage(row.input_tokens, row.output_tokens, row.cached_tokens).each(prompts, sequences)
        share.work = work = _work(share, now_s, prompt, output, cached, prompts, sequences, row.concurrency or 1)
        times = share.start_s, work.first_token_s, now_s
        share.teaches &= row.outcome != "error"  # its tokens are a guess
        share.doubt = _doubt(share.profile, prompt, output, cached, row.concurrency or 1)
        described = share.teaches and not share.extra_joules
        self._windows.ended(
            FinishedRequest(*times, prompt, output, cached, prompts, sequences, share.pace_s > 0, described)
        )
        if output > 1 and now_s > work.first_token_s and not share.pace_s:
            self._tokens_per_s += _SPEED_SMOOTHING * (output / (now_s - work.first_token_s) - self._tokens_per_s)

    def abandon(self, share: MeterShare, now_s: float) -> None:
        """End a share on which the engine did no work."""
        share.work = ExpectedWork(now_s, now_s, now_s, 0.0, 0.0, 0.0)

    def read(self, time_s: float, energy_joules: float | None, *, alone: bool = True) -> Interval | None:
        """Take a reading of the counter, or None for a failure. Returns the interval that it closes, if any.

        Nothing is learned from it unless this gateway is `alone` on the GPUs.
        """
        last = self._last_joules
        if energy_joules is not None and energy_joules == last:
            # The counter has not been refreshed; the energy of this time is still to come.
            self._stuck = self._stuck or time_s - self._last_s >= STUCK_S
            if not self._stuck:
                return None
        drawn = None
        if energy_joules is not None and last is not None and energy_joules > last and not self._stuck:
            drawn = energy_joules - last
        self.problem = "Its counter stands still or went back."
        if drawn is not None and drawn > self.most_watts * (time_s - self._last_s + _STALE_S):
            self.problem = f"It showed {drawn:,.0f} J in {time_s - self._last_s:.1f} s, which its GPUs cannot draw."
            drawn = None
        self._stuck = self._stuck and energy_joules == last
        interval = Interval(self._last_s, time_s, drawn)
        self._last_s, self._last_joules = time_s, energy_joules
        self._intervals.append(interval)
        self._windows.metered(time_s, drawn if alone and time_s - interval.start_s <= self.slow_s else None)
        return interval

    def attribute(
        self, now_s: float, patience_s: float = PATIENCE_S, known_s: float = math.inf
    ) -> Iterator[Attributed]:
        """Split every interval that need not wait any longer. What others did on the GPUs is known up to `known_s`."""
        until_s = max(min(self._running_since_s(), known_s), now_s - patience_s)
        while self._intervals and self._intervals[0].end_s <= until_s:
            yield self._attribute(self._intervals.popleft(), now_s)

    def complete_windows(self) -> list[Window]:
        """The new windows to learn from: those whose requests have all ended, and whose joules are shared out."""
        unshared_s = self._intervals[0].start_s if self._intervals else math.inf
        return list(self._windows.complete(min(self._running_since_s(), unshared_s)))

    def _running_since_s(self) -> float:
        return next((share.start_s for share in self._shares if share.work is None), math.inf)

    def remaining(self) -> list[MeterShare]:
        """Give up on the shares that no reading will complete."""
        shares, self._shares = list(self._shares), {}
        for share in shares:
            share.whole = False
        return shares

    def _attribute(self, interval: Interval, now_s: float) -> Attributed:
        start_s, end_s, energy_joules = interval
        shares = list(takewhile(lambda share: share.start_s < end_s, self._shares))
        idle_joules = others_joules = unseen_joules = 0.0
        if energy_joules is None or (others_s := self.others_s(start_s, end_s)) is None:
            interval = interval._replace(energy_joules=None)
            for share in shares:
                share.whole = False
        else:
            work = [share.work or self._work_so_far(share, now_s, len(shares)) for share in shares]
            parts, idle_joules, expected = split(energy_joules, start_s, end_s, work, self.idle_watts)
            spans = [(max(each.start_s, start_s), min(each.end_s, end_s)) for each in work]
            if others_s > 0:
                idle_joules = min(idle_joules, (self.idle_watts or math.inf) * (end_s - start_s))
                idle_joules *= max(0.0, 1 - others_s / (end_s - start_s))
                own_s = sum(max(0.0, until - since) for since, until in spans)
                scale = (energy_joules - idle_joules) * own_s / (own_s + others_s) / (sum(parts) or 1.0)
                parts = [part * scale for part in parts]
                others_joules = energy_joules - idle_joules - sum(parts)
            else:
                self._look_for_unseen_work(interval, shares, work, expected, idle_joules)
            if self._unseen.during(start_s, end_s):
                # Each request pays what it would have without that work, and the GPUs idle as they did before.
                parts = [min(p, e * share.correction) for p, e, share in zip(parts, expected, shares, strict=True)]
                idle_joules = min(idle_joules, (self.idle_watts or 0.0) * (end_s - start_s))
                unseen_joules = energy_joules - idle_joules - others_joules - sum(parts)
                self._windows.spoil(start_s, end_s)
                for share in shares:
                    share.teaches = False
            elif not shares and not others_s and end_s > start_s:
                self._saw_idle(end_s - start_s, energy_joules)
            # A slow counter's value is also up to an interval old, so the one before must have been as busy.
            slow = end_s - start_s > self.slow_s
            was_busy, self._was_busy = self._was_busy, not slow or covered_s(spans) >= _BUSY * (end_s - start_s)
            for share, part in zip(shares, parts, strict=True):
                share.joules += part
                share.whole &= not slow or (was_busy and self._was_busy)
        final = [share for share in shares if share.work and share.work.end_s + COUNTER_LAG_S <= end_s]
        for share in final:
            del self._shares[share]
        self._was_at_rest = not shares
        return Attributed(interval, idle_joules, final, others_joules, unseen_joules)

    def _look_for_unseen_work(
        self,
        interval: Interval,
        shares: list[MeterShare],
        work: list[ExpectedWork],
        expected: Sequence[float],
        idle_joules: float,
    ) -> None:
        start_s, end_s, joules = interval
        assert joules is not None
        if end_s - start_s > self.slow_s:
            return
        rows = [share.row for share in shares if share.row and share.row.outcome == "ok"]
        if not shares and self._was_at_rest:
            self._unseen.saw_rest(start_s, end_s, joules)
        elif shares and len(rows) == len(shares):
            most = even = [each * s.correction * s.doubt for each, s in zip(expected, shares, strict=True)]
            if len({row.pace_ms for row in rows} | {row.unread_pace_ms for row in rows if row.unread_tokens}) > 1:
                # The work comes in bursts, at the quickest pace, so this interval may have had no rest at all.
                most = [each / (phases.duty or _LEAST_DUTY) for each, phases in zip(even, work, strict=True)]
            self._unseen.saw_work(start_s, end_s, joules, sum(even) + idle_joules, sum(most) + idle_joules)

    def _saw_idle(self, duration_s: float, joules: float) -> None:
        kept = math.exp(-duration_s / _IDLE_MEMORY_S)
        self._idle_joules = self._idle_joules * kept + joules
        self._idle_s = self._idle_s * kept + duration_s
        self.idle_watts = self._idle_joules / self._idle_s

    def _work_so_far(self, share: MeterShare, now_s: float, load: int) -> ExpectedWork:
        decoding_s = now_s - (share.start_s if share.first_token_s is None else share.first_token_s)
        tokens_per_s = min(self._tokens_per_s, 1 / share.pace_s) if share.pace_s else self._tokens_per_s
        return _work(share, now_s, share.input_tokens, tokens_per_s * decoding_s * share.writes, 0, 1, 1, load)


def _doubt(profile: Profile, prompt: float, output: float, cached: float, load: float) -> float:
    prompt, output, cached = (min(tokens, UNBOUNDED) for tokens in (prompt, output, cached))
    one = predict(prompt, output, concurrency=min(load, UNBOUNDED), cached_tokens=cached, profile=profile)
    return one.high_joules / one.energy_joules if one.energy_joules else 1.0


def _work(
    share: MeterShare, end_s: float, prompt: float, output: float, cached: float, prompts: int, n: int, load: float
) -> ExpectedWork:
    times, duty = share.profile.time, 1.0
    if share.pace_s and end_s > share.start_s:
        duty = min(1.0, times.request(prompt, output, load, cached) * load / (end_s - share.start_s)) if times else 0.0
    first_token_s = share.first_token_s
    if first_token_s is None:
        prefill = times.prefill(prompt, cached) if times else (prompt - cached) * _PROMPT_TOKEN_TIME
        decode = times.decode(prompt, output, 1) if times else output
        decode = max(decode, output * share.pace_s)
        first_token_s = share.start_s + (end_s - share.start_s) * (prefill / (prefill + decode) if decode else 1.0)
    energy = share.profile.energy
    shared = energy.decode(prompt, output, math.inf)
    steps = energy.decode(prompt, output, 1) - shared
    reading = prompts * energy.prefill(prompt, cached) + share.extra_joules
    return ExpectedWork(share.start_s, first_token_s, end_s, reading, n * shared, n * steps, duty)
