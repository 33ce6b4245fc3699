"""Logging a fault when it starts and when it ends, however many requests meet it."""

import asyncio
import logging
from dataclasses import dataclass, field

from serving.errors import log

QUIET_S = 30.0


@dataclass(slots=True)
class Fault:
    """A fault that is logged once, with `ending` when it is over. Use it from the event loop's thread."""

    ending: str
    level: int = logging.WARNING
    times: int = 0
    _timer: asyncio.TimerHandle | None = field(default=None, repr=False)

    def begin(self, message: str) -> None:
        """Log the message, unless the fault has begun already. It lasts until `end` or `subside`."""
        if self._timer:
            self._timer.cancel()
        if not self.times:
            log.log(self.level, "%s", message)
        self.times, self._timer = self.times + 1, None

    def subside(self) -> None:
        """End it once it has stayed away for a while."""
        if self.times and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(QUIET_S, self.end)

    def occur(self, message: str) -> None:
        """Begin a fault that nothing shows to be over, and end it once it has stayed away for a while."""
        self.begin(message)
        self.subside()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.times:
            count = f" It happened {self.times:,} times." if self._timer and self.times > 1 else ""
            log.log(min(self.level, logging.WARNING), "%s%s", self.ending, count)
        self.times, self._timer = 0, None
