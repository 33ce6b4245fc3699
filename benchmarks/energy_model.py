"""The energy model's commands, each beside a baseline: python benchmarks/energy_model.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sweetspot import predict

MODELS = Path(__file__).parents[1] / "measurements/models"
SWEETSPOT = Path(sys.executable).with_name("sweetspot")
PROFILE = ["--profile", "llama-3.1-8b@h200-vllm", "--json"]
READ_ROWS = "import csv, sys; sum(1 for _ in csv.reader(open(sys.argv[1])))"
# A new process starts with its parent's peak memory, so a small one goes in between.
REPORT_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def cost(*line: object) -> tuple[float, float, float]:
    """CPU seconds, wall seconds and peak MiB."""
    started = time.monotonic()
    cpu_s, peak = map(float, subprocess.check_output([sys.executable, "-c", REPORT_USAGE, *map(str, line)]).split())
    return cpu_s, time.monotonic() - started, peak


def show(label: str, *line: object) -> None:
    print("{:<48} {:6.2f} s CPU {:6.2f} s wall {:6.0f} MiB".format(label, *cost(*line)))


def write_log(path: Path, rows: int, per_second: float, form: str) -> Path:
    """Seeded lengths, about as long as those of chat traffic."""
    random = np.random.default_rng(0)
    start_s = np.cumsum(random.exponential(1 / per_second, rows))
    columns = {"input_tokens": random.lognormal(6.7, 0.8, rows).astype(int) + 1}
    columns["output_tokens"] = random.lognormal(5.1, 0.8, rows).astype(int) + 1
    if form == "dates":
        columns["TIMESTAMP"] = np.datetime64("2024-01-01") + (start_s * 1e6).astype("timedelta64[us]")
    else:
        columns |= {"start_s": start_s.round(4), "end_s": (start_s + columns["output_tokens"] / 150).round(4)}
    lines = map(",".join, zip(*(column.astype(str).tolist() for column in columns.values()), strict=True))
    path.write_text("\n".join([",".join(columns), *lines]))
    return path


def write_runs(path: Path, rows: int) -> Path:
    """Seeded runs, nearly all of different cells, as a shipped profile predicts them with 2% of noise."""
    random = np.random.default_rng(0)
    i, o, b = random.integers(1, [4000, 1000, 64], (rows, 3)).T
    p = predict(i, o, concurrency=b, profile=PROFILE[1])
    joules, seconds = random.normal(1, 0.02, (2, rows)) * [p.energy_joules * b, p.latency_s]
    header = "input_tokens,output_tokens,concurrency,requests,energy_joules,duration_s"
    np.savetxt(path, np.column_stack([i, o, b, b, joules, seconds]), "%.6g", ",", header=header, comments="")
    return path


def main() -> None:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    pairs = [
        (cost(sys.executable, "-c", "pass")[0], cost(SWEETSPOT, "predict", "--in", 512, "--out", 256)[0])
        for _ in range(21)
    ]
    bare_s, predict_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"predict {1000 * predict_s:.0f} ms CPU, python -c pass {1000 * bare_s:.0f} ms: {predict_s / bare_s:.1f}×")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        show(
            "baseline: only splitting a million rows",
            sys.executable,
            "-c",
            READ_ROWS,
            write_log(path, 10**6, 5, "spans"),
        )
        show("estimate, a million rows with start and end", SWEETSPOT, "estimate", path, *PROFILE)
        show("estimate, a million dated arrivals", SWEETSPOT, "estimate", write_log(path, 10**6, 5, "dates"), *PROFILE)
        write_log(path, 36_000, 10, "dates")
        for replicas in (1, 8, 1000):
            line = (SWEETSPOT, "simulate", path, "--replicas", replicas, *PROFILE)
            show(f"simulate, an hour at 10 a second, {replicas} replicas", *line)
        models = [
            MODELS / f"{name}.json" for name in ("llama-3.2-1b", "gemma-2-9b", "qwen3.5-style-9b", "qwen3-30b-a3b")
        ]
        line = (SWEETSPOT, "compare", path, "--model", *models, "--gpu", "a100", "h200", "l40s")
        show("compare, the same hour, twelve pairs", *line)
        for rows in (4500, 45_000):
            show(f"fit, {rows:,} runs", SWEETSPOT, "fit", write_runs(path, rows))


if __name__ == "__main__":
    main()
