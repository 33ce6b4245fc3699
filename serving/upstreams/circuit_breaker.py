"""Leaving out a replica that fails or hangs on real requests, though its health checks pass.

A replica that fails at once looks idle, and so would draw all the traffic. But a request can also fail through its
client's fault. So failures only raise a doubt, which the gateway settles with a trial: a request of its own for one
token. If that fails too, the replica is left out until a later one passes.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

import orjson

from serving.api.dialects import CHAT, Dialect
from serving.faults import Fault

SILENCE_S = 10.0
FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 30.0
_FAILURES_TO_DOUBT, _FAILURES_TO_SHUN = 2, 4
_SHUN_S = 10.0
_BETWEEN_TRIALS_S = 1.0
_FORGIVEN_S = 60.0


@dataclass
class Trial:
    """A model's smallest request. It stays on a route that has worked, so a client cannot choose one that fails."""

    model: str = ""
    dialect: Dialect = CHAT
    proven: bool = False

    def follow(self, dialect: Dialect, *, worked: bool) -> None:
        if worked or not self.proven:
            self.dialect, self.proven = dialect, worked

    def request(self) -> tuple[str, bytes]:
        return self.dialect.path, orjson.dumps({"model": self.model, **self.dialect.smallest})


class CircuitBreaker:
    """Judges one replica by its answers.

    `run` sends a trial and gives what went wrong, if anything. `changed` is called when `avoids` may have.
    """

    def __init__(self, name: str, run: Callable[[str, bytes], Awaitable[str]], changed: Callable[[], None]) -> None:
        self.problem = ""
        """Why it is left out."""
        self.failures = self.ejections = 0
        self.silent_since_s: float | None = None
        """Since when a request has waited with nothing heard from the engine. Set it to None on hearing anything."""
        self._name, self._run, self._changed = name, run, changed
        self._fault = Fault(f"Upstream {name} answers requests again.")
        self._trial: Trial | None = None
        self._streak: dict[Hashable, int] = {}  # each key's failures since the last success
        self._shunned_until_s: dict[Hashable, float] = {}
        self._judging: asyncio.Task[None] | None = None
        self._judged_s, self._backoff_s = -math.inf, FIRST_BACKOFF_S
        self._ejected_s = -math.inf

    @property
    def troubled(self) -> bool:
        return bool(self._judging or self._shunned_until_s)

    def avoids(self, key: Hashable) -> bool:
        """Whether this key's requests should go to another replica, if there is one."""
        return self._judging is not None or key in self._shunned_until_s

    def asked(self, trial: Trial, *, alone: bool) -> None:
        """Note a request. Silence is often only a long answer, and is not held against a replica that is `alone`."""
        self._trial = trial
        if self.silent_since_s is None and not alone:
            self.silent_since_s = time.monotonic()

    def succeeded(self) -> None:
        self.silent_since_s = None
        self._streak.clear()

    def failed(self, key: Hashable) -> None:
        self.failures += 1
        self.missed(key)
        if sum(self._streak.values()) >= _FAILURES_TO_DOUBT:
            self._doubt()

    def missed(self, key: Hashable) -> None:
        """Count a failure against this key alone. It suits one that a trial could not judge, such as a 404."""
        self._streak[key] = self._streak.get(key, 0) + 1
        if self._streak[key] >= _FAILURES_TO_SHUN and not self._judging:
            # Whoever is at fault, this key loses nothing by going elsewhere.
            self._shunned_until_s[key] = time.monotonic() + _SHUN_S
            self._changed()

    def check(self) -> None:
        """Doubt a silent replica, and forget old shunning. Call it about twice a second."""
        now_s = time.monotonic()
        if self.silent_since_s is not None and now_s - self.silent_since_s >= SILENCE_S:
            self._doubt()
        if self._shunned_until_s:
            self._shunned_until_s = {key: until for key, until in self._shunned_until_s.items() if until > now_s}
            self._changed()

    def close(self) -> None:
        if self._judging:
            self._judging.cancel()

    def _doubt(self) -> None:
        if not self._judging and time.monotonic() - self._judged_s >= _BETWEEN_TRIALS_S:
            self._judging = asyncio.create_task(self._judge())
            self._changed()

    async def _judge(self) -> None:
        if time.monotonic() - self._ejected_s > _FORGIVEN_S:
            self._backoff_s = FIRST_BACKOFF_S
        while self._trial and (problem := await self._run(*self._trial.request())):
            self.ejections += not self.problem
            self.problem = problem
            self._fault.begin(f"Upstream {self._name} is left out, if its model has another, since {problem}.")
            await asyncio.sleep(self._backoff_s)
            self._ejected_s, self._backoff_s = time.monotonic(), min(2 * self._backoff_s, _LONGEST_BACKOFF_S)
        if self.problem:
            self._streak.clear()
            self._shunned_until_s.clear()
        else:
            self._judged_s = time.monotonic()
        self._judging, self.problem, self.silent_since_s = None, "", None
        self._fault.end()
        self._changed()
