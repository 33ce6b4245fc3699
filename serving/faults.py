"""Logging a fault when it starts and when it ends, however many requests meet it."""

import asyncio
import logging
from dataclasses import dataclass, field

from serving.errors import log

QUIET_S = 30.0


@dataclass(slots=True)
class Fault:
    """Use it from the event loop's thread. `ending` is what the log says when it is over."""

    ending: str
    level: int = logging.WARNING
    times: int = 0
    _timer: asyncio.TimerHandle | None = field(default=None, repr=False)

    def begin(self, message: str) -> None:
        """It lasts until `end`."""
        if not self.times:
            log.log(self.level, "%s", message)
        self.times += 1

    def occur(self, message: str) -> None:
        """For a fault that nothing shows to be over. It ends after a while without it."""
        self.begin(message)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(QUIET_S, self.end)

    def end(self) -> None:
        if self.times:
            log.warning("%s%s", self.ending, f" It happened {self.times:,} times." * bool(self._timer))
        self.times, self._timer = 0, None
