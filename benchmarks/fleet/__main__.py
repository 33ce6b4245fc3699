"""Run `python -m benchmarks.fleet --help`."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from benchmarks.pacing_proof.load import PERIOD_S, one_period
from sweetspot import load_profile
from sweetspot.footprint import Factors
from sweetspot.model.power import with_low_idle
from sweetspot.pacing import Paces
from sweetspot.replay import policies
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.fleet import FleetSimulator
from sweetspot.replay.log import RequestLog, read_request_log
from sweetspot.replay.rates import Rates, rates_of, read_rates
from sweetspot.replay.steady import SteadyReplica
from sweetspot.replay.verdict import policy_rows

PROFILE, REPLICAS, PACE_MS, PEAK_PER_S = "llama-3.1-8b@h200-vllm", 16, 25, 16 * 15
DEPLOYMENT = Deployment(with_low_idle(load_profile(PROFILE)), REPLICAS)
_PERIODS = 90  # of the measured arrivals, so that the first and the last hardly count
_COMPARED = ("kwh", "gpu_hours", "latency_p50_s", "token_p50_ms", "late_share")
_FILE = click.Path(exists=True, path_type=Path)


def scaled_rates(path, peak_per_s=PEAK_PER_S):
    rates = read_rates(path)
    return replace(rates, per_s=rates.per_s * peak_per_s / rates.per_s.max())


def show(figures):
    click.echo(json.dumps(figures, indent=1))


@click.group(context_settings={"show_default": True})
def main():
    """RATES is a file of rates, which is scaled to a peak, and LENGTHS is a request log. Each command prints JSON."""


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("rates", type=_FILE)
@click.argument("lengths", type=_FILE)
@click.argument("model", nargs=-1)
@click.option("--peak-per-s", default=PEAK_PER_S)
def fortnight(rates, lengths, model, peak_per_s):
    """Run and time `sweetspot simulate`. MODEL is its flags for another model than Llama-3.1-8B on an H200."""
    per_s = scaled_rates(rates, peak_per_s).per_s
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        rows = np.column_stack([60 * np.arange(len(per_s)), per_s])
        np.savetxt(file.name, rows, "%.4f", ",", header="start_s,requests_per_s", comments="")
        line = [file.name, "--lengths", lengths, *(model or ("--profile", PROFILE)), "--replicas", REPLICAS]
        line += ["--pace-ms", PACE_MS, "--low-idle", "--autoscale", "--start-up-s", 300, "--json"]
        began_s = time.monotonic()
        result = json.loads(subprocess.check_output([sys.executable, "-m", "sweetspot", "simulate", *map(str, line)]))
    del result["hours"]
    show({"peak_per_s": peak_per_s, "took_s": time.monotonic() - began_s, **result})


@main.command()
@click.argument("rates", type=_FILE)
@click.argument("lengths", type=_FILE)
@click.option("--hours", default=3, help="How many to draw at random.")
def shortcut(rates, lengths, hours):
    """Compare the figures from rates with a replay of every request, a line for each hour and policy."""
    random, log = np.random.default_rng(0), read_request_log(lengths)
    paces, by_hour = Paces(PACE_MS), scaled_rates(rates).per_s.reshape(-1, 60)
    *_, paced, packed = policies.fixed(DEPLOYMENT, [paces], balance=False)
    chosen = policies.stock(DEPLOYMENT), paced, packed, *policies.scaled(DEPLOYMENT, paces)
    for hour in random.choice(len(by_hour), hours, replace=False).tolist():
        minutes = np.repeat(np.arange(60), random.poisson(60 * by_hour[hour]))
        start_s = np.sort(60 * (minutes + random.random(len(minutes))))
        every = replace(log.select(random.integers(len(log), size=len(start_s))), start_s=start_s, end_s=None)
        both = [FleetSimulator(each, Rates(by_hour[hour], 3600), exact=each is every) for each in (log, every)]
        rows = (policy_rows([(each, one.run(each)) for each in chosen], Factors(), None) for one in both)
        for quick, exact in zip(*rows, strict=True):
            pairs = {name: {"from_rates": quick[name], "replayed": exact[name]} for name in _COMPARED}
            click.echo(json.dumps({"hour": hour, "requests": len(every), "policy": quick["policy"], **pairs}))


@main.command()
@click.argument("results", type=_FILE, nargs=-1)
def windows(results):
    """Compare the simulated watts of one replica with a GPU's. RESULTS are those of `benchmarks.pacing_proof`."""
    show({path.name: measured_and_simulated(path) for path in results})


def measured_and_simulated(path):
    """Each plain run, stock or paced, of a file whose name begins with its profile's."""
    profile, found = load_profile(re.match(r".*-vllm", path.name)[0]), []
    for name, run in json.loads(path.read_text())["runs"].items():
        if not (plain := re.fullmatch(r"(?:stock|(\d+) ms) (\S+)/s", name)):
            continue
        pace_ms, per_s = map(float, plain.groups("0"))
        policy = policies.Policy(name, Deployment(with_low_idle(profile) if pace_ms else profile, pace_ms=pace_ms))
        start_s, inputs, outputs = np.tile(np.array(one_period(per_s), float).T, _PERIODS)
        start_s += PERIOD_S * np.arange(_PERIODS).repeat(len(start_s) // _PERIODS)
        log = RequestLog(inputs, outputs, np.zeros(len(inputs)), start_s)
        watts, token_ms = {"measured": run["watts"]}, {"measured_mean": run["token_ms"]}
        for method, exact in (("replayed", True), ("from_rates", False)):
            simulator = FleetSimulator(log, rates_of(log, policy.deployment.time), exact=exact)
            [row] = policy_rows([(policy, simulator.run(policy))], Factors(), None)
            watts[method], token_ms[method] = row["total_joules"] / row["span_s"], row["token_p50_ms"]
        found.append({"requests_per_s": per_s, "pace_ms": pace_ms, "watts": watts, "token_ms": token_ms})
    return found


@main.command()
@click.argument("lengths", type=_FILE)
@click.argument("rates", type=_FILE, nargs=-1)
def forecasts(lengths, rates):
    """Compare forecasts on the second week of each fortnight, and of a made-up office's."""
    from benchmarks.fleet.forecasts import compare, office

    replica = SteadyReplica(read_request_log(lengths), replace(DEPLOYMENT, pace_ms=PACE_MS), 1)
    fortnights = {path.stem: scaled_rates(path) for path in rates} | {"office": office(PEAK_PER_S)}
    show({name: compare(each, replica, REPLICAS) for name, each in fortnights.items()})


@main.command()
@click.argument("rates", type=_FILE)
@click.option("--central", is_flag=True, help="Put two central gateways in front of the pods.")
@click.option("--day", "number", default=8, help="Which of the file's days to play.")
@click.option("--seconds", default=480)
def day(rates, central, number, seconds):
    """Play a day through real gateways, PostgreSQL and Prometheus, with replicas that come and go."""
    from benchmarks.fleet.day import play

    per_s = read_rates(rates).per_s.reshape(-1, 1440)[number]
    show(asyncio.run(play(per_s / per_s.max(), seconds, central)))


if __name__ == "__main__":
    main()
