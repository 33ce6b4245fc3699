"""`sweetspot savings` for the dashboard. It runs as a process of its own, since it would hold up the event loop."""

import asyncio
import os
import sys
import time
from typing import Any

import orjson

from serving.api.caller import Collector
from serving.errors import ApiError, log

_NICENESS = 15
_REST = 20  # a result is kept this many times as long as it took, which bounds the CPU that a dashboard can use
_KEPT_PERIODS = 16


class SavingsProcess:
    def __init__(self) -> None:
        self._one_at_a_time, self._caller = asyncio.Lock(), Collector()
        self._results: dict[tuple[str, ...], tuple[float, dict[str, Any]]] = {}

    def stop(self) -> None:
        """End the process and start no other, so that an open dashboard does not hold up a shutdown."""
        self._caller.abort(ApiError(503, "shutting_down", "The gateway is shutting down. Try again."))

    async def savings(self, ledger: str, since: str | None, until: str | None) -> dict[str, Any]:
        period = tuple(f"--{name}={day}" for name, day in (("since", since), ("until", until)) if day)
        async with self._one_at_a_time:
            if period not in self._results or self._results[period][0] < time.monotonic():
                began_s = time.monotonic()
                with self._caller:
                    figures = await _run(ledger, period)
                self._results = dict(list(self._results.items())[-_KEPT_PERIODS:])
                self._results[period] = began_s + _REST * (time.monotonic() - began_s), figures
            return self._results[period][1]


async def _run(ledger: str, period: tuple[str, ...]) -> dict[str, Any]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sweetspot", "savings", "--json", *period),
        env=os.environ | {"SWEETSPOT_LEDGER": ledger},  # not an argument, since it may hold a password
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        output, said = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    lines = said.decode(errors="replace").splitlines()
    if process.returncode:
        log.warning("`sweetspot savings` failed: %s", lines[-1:])
        raise ApiError(503, "savings_unavailable", "The savings could not be worked out. The gateway's log says why.")
    notes = [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: ")]
    return {**orjson.loads(output), "notes": notes, "at": time.time()}
