"""Noticing GPU work that the gateway does not price, so that nobody is charged for it and nothing is learned from it.

There are four signs of it. The gateway relays a request that it cannot price. The engine counts more requests than the
gateway has sent it. The GPUs draw far more than idle power with nothing in flight. Or they suddenly draw far more
than a profile that has been right so far expects. No I/O and no clock.
"""

import math
from collections import deque

from serving.metering.attribution import COUNTER_LAG_S

_MOST_IDLE_WATTS_A_GPU = 150
"""What a GPU is taken to idle at, at most, until its profile says more. It may be in use when it is first seen."""
_ABOVE_IDLE = 1.5
_USUAL, _JUMP = 1.3, 1.75  # the meter's joules over those that the profile expects
_MEMORY_S, _EVIDENCE_S = 1.0, 0.5
_TRUST_MEMORY_S, _TRUST_EVIDENCE_S = 30.0, 3.0


class UnseenWork:
    """Says in which of a meter's intervals the GPUs did unpriced work. It is told of each interval in turn."""

    def __init__(self, profile_idle_watts: float | None) -> None:
        self.gpu_count = math.inf
        self._profile_idle_watts, self._least_watts = profile_idle_watts or 0.0, math.inf
        self._relayed_since_s: dict[object, float] = {}
        self._spans: deque[tuple[float, float]] = deque(maxlen=10_000)
        self._joules = self._expected_joules = self._seen_s = 0.0
        self._excess_joules = 0.0  # beyond the usual, over long enough for bursts and lulls to even out
        self._worked_s = 0.0
        self._suspected = False
        self._trusted = False  # the profile has lately agreed with the meter
        self._stopped = False  # what was suspected had stopped when the GPUs were last at rest

    @property
    def relaying(self) -> int:
        """How many unpriced requests the gateway has on the GPUs."""
        return len(self._relayed_since_s)

    def begin_relaying(self, request: object, now_s: float) -> None:
        self._relayed_since_s[request] = now_s

    def end_relaying(self, request: object, now_s: float) -> None:
        self.note(self._relayed_since_s.pop(request), now_s)

    def note(self, start_s: float, end_s: float) -> None:
        """Note that there was unpriced work between these times."""
        self._spans.append((start_s, end_s + COUNTER_LAG_S))

    def during(self, start_s: float, end_s: float) -> bool:
        return self._suspected or self._noted(start_s, end_s)

    def saw_rest(self, start_s: float, end_s: float, joules: float) -> None:
        """Take an interval in which the gateway had nothing in flight, as in the one before."""
        if self._noted(start_s, end_s):
            return
        # A counter that moves in steps can put a step too many, or too few, into a short interval.
        self._least_watts = min(self._least_watts, joules / max(end_s - start_s - COUNTER_LAG_S, COUNTER_LAG_S / 2))
        idle_watts = max(self._profile_idle_watts, min(self._least_watts, _MOST_IDLE_WATTS_A_GPU * self.gpu_count))
        in_use = joules > _ABOVE_IDLE * idle_watts * (end_s - start_s + COUNTER_LAG_S)
        self._suspected, self._stopped = in_use, not in_use and (self._suspected or self._stopped)
        self._joules = self._expected_joules = self._seen_s = 0.0

    def saw_work(self, start_s: float, end_s: float, joules: float, even_joules: float, most_joules: float) -> None:
        """Take an interval with requests in it, and the top of the profile's range: for even work, and for a burst."""
        if self._noted(start_s, end_s):
            return
        kept = math.exp(-(end_s - start_s) / _MEMORY_S)
        self._joules = self._joules * kept + joules
        self._expected_joules = self._expected_joules * kept + most_joules
        self._seen_s = self._seen_s * kept + end_s - start_s
        self._worked_s += end_s - start_s
        self._excess_joules *= math.exp(-(end_s - start_s) / _TRUST_MEMORY_S)
        if not self._suspected or most_joules > even_joules:  # what is plainly another's says nothing of the profile
            self._excess_joules += joules - _USUAL * even_joules
        if self._seen_s < _EVIDENCE_S:
            return
        if self._joules < _USUAL * self._expected_joules:
            self._trusted = self._excess_joules < 0 and self._worked_s >= _TRUST_EVIDENCE_S
            self._suspected = self._stopped = False
        elif self._trusted and self._joules > _JUMP * self._expected_joules:
            # Power that comes and goes with the requests is theirs, and then it is the profile that is wrong.
            self._trusted = self._suspected = not self._stopped

    def _noted(self, start_s: float, end_s: float) -> bool:
        while self._spans and self._spans[0][1] < start_s:
            self._spans.popleft()
        relaying = any(since_s < end_s for since_s in self._relayed_since_s.values())
        return relaying or any(since_s < end_s and start_s < until_s for since_s, until_s in self._spans)
