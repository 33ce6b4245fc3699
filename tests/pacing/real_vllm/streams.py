"""Timing what a real server streams. The paces are far above a step's time, so checks hold on a busy machine too."""

import json
import statistics
import sys
import time
from pathlib import Path

VLLM = str(Path(sys.executable).with_name("vllm"))
PACE_MS = 300
WORDS = " one two three four five six"


def arrivals(caller, path, body, headers=None):
    """Each event of a stream, with its time."""
    began_s, connection = time.monotonic(), caller.open("POST", path, {"model": "tiny", "stream": True} | body, headers)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return [(time.monotonic() - began_s, json.loads(line[5:])) for line in response if line.startswith(b"data: {")]


def gap_ms(events):
    """The time an event among the last ten, as a Theil-Sen slope. A late event bends two gaps, but not the schedule."""
    times_s = [at_s for at_s, _ in events[-10:]]
    assert len(times_s) == 10
    return 1000 * statistics.median((times_s[b] - times_s[a]) / (b - a) for b in range(10) for a in range(b))


def completion(tokens, prompt=WORDS, **more):
    return {"model": "tiny", "prompt": prompt, "max_tokens": tokens, **more}


def paced(pace_ms):
    return {"x-sweetspot-pace-ms": str(pace_ms)}


def metric(caller, name):
    lines = caller.get("/metrics").data.decode().splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]
