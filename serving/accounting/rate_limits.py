"""Keys' and teams' limits on requests a minute and in flight. Each gateway counts its own."""

import math
import time
from collections import Counter, defaultdict, deque

from serving.errors import busy
from serving.ledger.records import Rate

_MINUTE_S = 60


class RateLimiter:
    def __init__(self) -> None:
        self._in_flight: Counter[str] = Counter()
        self._arrivals_s: defaultdict[str, deque[float]] = defaultdict(deque)

    def enter(self, rates: tuple[Rate, ...]) -> None:
        """Count a request against these limits, or raise `ApiError` and count nothing."""
        now_s = time.monotonic()
        for holder, per_minute, most in rates:
            if most and self._in_flight[holder] >= most:
                raise busy(
                    "too_many_in_flight", f"The {holder} may have {most:,} requests in flight. Try again in 1 s."
                )
            arrivals_s = self._arrivals_s[holder]
            while arrivals_s and arrivals_s[0] <= now_s - _MINUTE_S:
                arrivals_s.popleft()
            if per_minute and len(arrivals_s) >= per_minute:
                wait_s = math.ceil(arrivals_s[-per_minute] + _MINUTE_S - now_s)
                message = f"The {holder} may send {per_minute:,} requests a minute. Try again in {wait_s} s."
                raise busy("rate_limit_exceeded", message, wait_s)
        for holder, per_minute, _ in rates:
            self._in_flight[holder] += 1
            if per_minute:
                self._arrivals_s[holder].append(now_s)

    def leave(self, rates: tuple[Rate, ...]) -> None:
        for rate in rates:
            self._in_flight[rate.holder] -= 1
