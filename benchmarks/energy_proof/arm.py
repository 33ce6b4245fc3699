"""One arm of a comparison: a new gateway and ledger, a workload, and the counter beside them."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from sweetspot.http import get
from sweetspot.sweep.recorder import Recorder

Workload = Callable[[aiohttp.ClientSession], Awaitable[list[dict[str, float]]]]

_SWEETSPOT = [sys.executable, "-m", "sweetspot"]
_LEARNING_S = 15
SETTLING_S = 1.0  # the counter lags, and power falls for a while after load


async def run_arm(recorder: Recorder, model: dict[str, Any], workload: Workload, span_s: float = 0) -> dict[str, Any]:
    """Run the workload, then stay idle until `span_s` has passed. `model` is an entry of the gateway's config."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        config, ledger = Path(folder, "gateway.json"), str(Path(folder, "ledger.db"))
        config.write_text(json.dumps({"port": port, "accounting": {"ledger": ledger}, "models": [model]}))
        gateway = await asyncio.create_subprocess_exec(*_SWEETSPOT, "serve", "--config", config)
        try:
            await _ready(gateway, f"http://127.0.0.1:{port}/health")
            start_s = time.monotonic()
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            ) as session:
                timings = await workload(session)
            done_s = time.monotonic()
            span_s = max(span_s, done_s - start_s + SETTLING_S)
            end_s = start_s + span_s
            await asyncio.sleep(end_s - done_s)
        finally:
            with suppress(ProcessLookupError):
                gateway.terminate()
            await gateway.wait()
        await recorder.tick_after(end_s)
        totals, rows = await asyncio.gather(_report(ledger), _report(ledger, "--requests"))

    times, joules = np.array(recorder.ticks[:]).T
    at_start, at_done, at_end = np.interp([start_s, done_s, end_s], times, joules).tolist()
    latency_s = [timing["latency_s"] for timing in timings]
    ledger_joules = totals["energy_joules"] + totals["idle_joules"]
    seconds = np.arange(0, span_s)
    return {
        "profile": Path(model["profile"]).name,
        "requests": len(timings),
        "span_s": span_s,
        "span_joules": at_end - at_start,
        "own_s": done_s - start_s,
        "own_joules": at_done - at_start,
        "latency_p50_s": float(np.median(latency_s)),
        "latency_p95_s": float(np.percentile(latency_s, 95)),
        "held_max_s": max(timing["held_s"] for timing in timings),
        "input_tokens": sum(timing["input_tokens"] for timing in timings),
        "output_tokens": sum(timing["output_tokens"] for timing in timings),
        "cached_tokens": sum(timing["cached_tokens"] for timing in timings),
        "ledger_joules": ledger_joules,
        "ledger_over_counter": ledger_joules / (at_end - at_start),
        "ledger": {key: totals[key] for key in ("requests", "energy_joules", "idle_joules", "metered_joules", "meter")},
        "after_learning": _after_learning(rows["rows"]),
        "latencies_s": np.round(latency_s, 3).tolist(),
        "counter_joules_each_second": np.round(np.interp(start_s + seconds, times, joules) - at_start, 1).tolist(),
    }


def _after_learning(rows: list[dict[str, Any]]) -> dict[str, float]:
    """The two estimates and the meter's share, summed over the requests that began after the first 15 s."""
    starts = np.array([row["started_at"].removesuffix("Z").removesuffix("+00:00") for row in rows], "datetime64[ms]")
    later = (starts - starts.min()) > np.timedelta64(_LEARNING_S, "s")
    rows = [row for row, keep in zip(rows, later, strict=True) if keep and row["metered_joules"] is not None]
    return {key: sum(row[key] for row in rows) for key in ("profile_joules", "corrected_joules", "metered_joules")}


async def _ready(gateway: asyncio.subprocess.Process, url: str) -> None:
    while gateway.returncode is None:
        with suppress(OSError):
            get(url)
            return
        await asyncio.sleep(0.02)
    raise RuntimeError("The gateway did not start.")


async def _report(ledger: str, *options: str) -> dict[str, Any]:
    line = [*_SWEETSPOT, "report", "--ledger", ledger, "--json", *options]
    report: dict[str, Any] = json.loads(await asyncio.to_thread(subprocess.check_output, line))
    return report
