"""Run `python -m benchmarks.agent_proof --help`."""

import asyncio
import json
import secrets
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import click
import numpy as np

from benchmarks.agent_proof.sessions import read_sessions
from benchmarks.energy_proof.arm import SETTLING_S
from benchmarks.energy_proof.spans import compare_arms
from benchmarks.energy_proof.workloads import send
from benchmarks.pacing_proof.gateways import serving
from serving.truncation.strategies import STRATEGIES
from sweetspot.files import write_text
from sweetspot.http import get
from sweetspot.meters import open_meter
from sweetspot.sweep.recorder import Recorder

# Agents, and the steps of their stretch. With 48 GB of KV cache, three uncut agents fit in it and four do not.
_LOADS = {"fitting": (3, range(1, 7)), "overflowing": (4, range(7, 8))}
_RUNS = [
    *(("fitting", strategy) for strategy in ("turns", "mask", "summarize")),
    ("overflowing", "mask"),
    *((load, "uncut") for load in _LOADS),
    ("fitting", "extract"),
]


@click.command(context_settings={"show_default": True})
@click.argument("url")
@click.option("--trace", type=click.Path(exists=True, path_type=Path), required=True, help="The agents' sessions.")
@click.option("--tokenizer", required=True, help="One for which each of the made-up words is a token, as SmolLM2's.")
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="JSON; saved after each run.")
@click.option("--profile", default="llama-3.1-8b@h200-vllm")
@click.option("--meter", default="nvml")
@click.option("--limit", default=32_768)
@click.option("--time-budget-s", default=600.0, help="A run that is still going then is dropped.")
def main(url, trace, tokenizer, output, profile, meter, limit, time_budget_s):
    """Replay stretches of agents' sessions, uncut and with each strategy. URL is a running vLLM's, ending in /v1."""
    until_s = time.monotonic() + time_budget_s
    sessions = read_sessions(trace, max(steps[-1] for _, steps in _LOADS.values()))
    if len(sessions) < (most := max(agents for agents, _ in _LOADS.values())):
        raise click.UsageError(f"{trace} has {len(sessions)} sessions with a stretch to replay; it needs {most}.")
    served = json.loads(get(f"{url}/models"))["data"][0]["id"]
    model = {"upstreams": [url], "upstream_model": served, "profile": profile, "tokenizer": tokenizer}
    models = [
        model | {"name": name, "truncation": {"max_input_tokens": limit, "strategy": name}} for name in STRATEGIES
    ]
    with tempfile.TemporaryDirectory() as folder, open_meter(meter) as opened, Recorder(opened) as recorder:
        (config := Path(folder, "config.json")).write_text(json.dumps({"models": [model | {"name": "uncut"}, *models]}))
        results = {"date": datetime.now(UTC).date().isoformat(), "model": Path(served).name, "limit": limit}
        results |= {"engine_version": json.loads(get(url.removesuffix("/v1") + "/version"))["version"]}
        with serving(Path(folder, "gateway"), "--config", config) as gateway:
            proof = Proof(recorder, sessions, results | opened.describe(), output)
            asyncio.run(proof.run(gateway, until_s))


class Proof:
    def __init__(self, recorder, sessions, results, output):
        self.recorder, self.sessions, self.results, self.output = recorder, sessions, results, output
        self.seed = secrets.token_hex()  # no run may find another's chats in the prefix cache

    async def run(self, gateway, until_s):
        await asyncio.sleep(SETTLING_S)
        self.results["idle_watts"] = await self.recorder.watts(2)
        connector = aiohttp.TCPConnector(keepalive_timeout=2)
        async with aiohttp.ClientSession(gateway.wait().url.removesuffix("/v1"), connector=connector) as client:
            for load, strategy in _RUNS:
                try:
                    async with asyncio.timeout(until_s - time.monotonic()):
                        self._keep(load, strategy, await self._replay(client, strategy, *_LOADS[load]))
                except (TimeoutError, RuntimeError) as error:
                    click.echo(f"{load}, {strategy}: dropped: {error!r}")

    async def _replay(self, client, strategy, agents, steps):
        """Each agent asks again as soon as it has its answer. The request before the stretch only fills the cache."""
        # The uncut agents go on from one load to the next, which saves reading their prompts again.
        seed = f"{self.seed} {strategy} {agents * (strategy != 'uncut')}"
        requests = [
            [session.request(step, seed) | {"model": strategy} for step in (steps[0] - 1, *steps)]
            for session in self.sessions[:agents]
        ]

        async def agent(bodies):
            return [await send(client, "/v1/chat/completions", body) for body in bodies]

        await asyncio.gather(*(agent([bodies[0] | {"max_tokens": 1}]) for bodies in requests))
        await asyncio.sleep(SETTLING_S / 2)
        start_s = time.monotonic()
        answers = await asyncio.gather(*(agent(bodies[1:]) for bodies in requests))
        done_s = time.monotonic()
        await self.recorder.tick_after(end_s := done_s + SETTLING_S / 2)
        at_start, at_done, at_end = np.interp([start_s, done_s, end_s], *np.array(self.recorder.ticks[:]).T).tolist()
        flat = [answer for each in answers for answer in each]
        return {
            "span_s": end_s - start_s,
            "span_joules": at_end - at_start,
            "own_s": done_s - start_s,
            "own_joules": at_done - at_start,
            "latency_p50_s": float(np.median([answer["latency_s"] for answer in flat])),
            **{name: sum(a[name] for a in flat) for name in ("input_tokens", "cached_tokens", "output_tokens")},
            "summaries": sum(not answer["energy"].get("summary", {"reused": True})["reused"] for answer in flat),
            "warnings": Counter(code for answer in flat for code in answer["energy"]["warnings"]),
            "sessions": dict(zip((session.name for session in self.sessions), answers, strict=False)),
        }

    def _keep(self, load, strategy, run):
        results = self.results.setdefault(load, {"agents": _LOADS[load][0], "runs": {}})
        runs = results["runs"]
        runs[strategy] = run
        if "uncut" in runs:
            joules = compare_arms(runs, "uncut", self.results["idle_watts"])["span_joules"]
            results["equal_span_joules"] = joules
            results["ratio_to_uncut"] = {name: joules[name] / joules["uncut"] for name in runs}
        write_text(self.output, json.dumps(self.results) + "\n")
        shown = f"{run['own_s']:.1f} s, {run['own_joules']:,.0f} J, {run['summaries']} summaries"
        click.echo(f"{load}, {strategy}: {shown} {results.get('ratio_to_uncut', '')}")


if __name__ == "__main__":
    main()
