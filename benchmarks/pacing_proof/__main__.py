"""Run `python -m benchmarks.pacing_proof --help`."""

import asyncio
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import click
import numpy as np

from benchmarks.pacing_proof.engines import command_line
from benchmarks.pacing_proof.gateways import serving
from benchmarks.pacing_proof.load import Load, Traffic
from sweetspot.engines import start
from sweetspot.files import write_text
from sweetspot.http import get
from sweetspot.meters import open_meter
from sweetspot.sweep.recorder import Recorder

_ENGINE_ARGS = "--max-model-len 16384 --gpu-memory-utilization 0.2"
_PACE_MS = 25
# The traffic of each engine. Stock vLLM gets each kind of it once, with no paces.
_RUNS = {
    "eagle": [Traffic(1), Traffic(1, long_answers=True), Traffic(5)],
    "plain": [
        *(Traffic(1), Traffic(1, 50), Traffic(5), Traffic(5, 50), Traffic(0.2)),
        *(Traffic(1, thinking=True), Traffic(1, thinking=True, unread_pace_ms=10)),
    ],
}
_BASELINE_RUNS = (Traffic(1), Traffic(5, 50))
_FLEET_RATES = (2, 8, 13)
_SATURATING_CLIENTS, _SATURATED_PACE_MS = 384, 100
_SATURATED_S = 18, 30  # the first prompts all come at once, and the lengths then repeat about every 15 s
_WRONG_PROFILE = "llama-3.2-1b@h100-trtllm"
# clients at once, and for how many seconds
_TAUGHT, _LATER = [(1, 7), (24, 5), (0, 3), (4, 7), (64, 3), (2, 6)], [(12, 6), (3, 4), (40, 4)]


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="JSON; saved after each run.")
@click.option("--tokenizer", help="Any with a chat template.")
@click.option("--plain-args", default=f"{_ENGINE_ARGS} --max-num-seqs 256 --kv-cache-memory-bytes 25G")
@click.option("--eagle-args", default=f"{_ENGINE_ARGS} --max-num-seqs 96 --kv-cache-memory-bytes 10G")
@click.option("--engine", "engines", type=click.Choice(list(_RUNS)), multiple=True, help="[default: both]")
@click.option("--learning", is_flag=True, help="Also put a gateway with a wrong profile in front of stock vLLM.")
@click.option(
    "--baseline", type=click.Path(exists=True, path_type=Path), help="Another version's checkout, to compare."
)
@click.option("--meter", help="[default: the GPU, by NVML]")
@click.option("--shrink", default=1, help="Divide the lengths and the times by this, for a rehearsal on a CPU.")
def main(output, engines, learning, baseline, **options):
    """Measure vLLM under `sweetspot serve`, and then the same command lines alone.

    MODEL is a config.json, which gets random weights. The engines share the GPU, and are measured one at a time.
    """
    with open_meter(options["meter"] or "nvml") as meter, Recorder(meter) as recorder:
        proof = Proof(recorder, output, engines or list(_RUNS), **options)
        asyncio.run(proof.wrapped(baseline))
        asyncio.run(proof.stock(learning))


class Proof:
    def __init__(self, recorder, output, engines, model, tokenizer, plain_args, eagle_args, meter, shrink):
        self.recorder, self.output, self.model, self.tokenizer = recorder, output, model, tokenizer
        self.meter, self.shrink = meter, shrink
        self.engine_args = {kind: {"plain": plain_args, "eagle": eagle_args}[kind] for kind in engines}
        self.results = {"date": datetime.now(UTC).date().isoformat(), "model": model.stem}
        self.results |= {"engine_args": self.engine_args, **recorder.meter.describe()}

    async def wrapped(self, checkout):
        """Low idle needs every process on the GPU to have it, so no stock engine may be running."""
        with ExitStack() as stack:
            gateways = {}
            for kind in self.engine_args:
                options = ("--pace-ms", str(_PACE_MS), *("--meter", self.meter) * bool(self.meter))
                words, _ = self._line(kind, stack)
                gateways[kind] = stack.enter_context(
                    serving(self.output.with_suffix(f".{kind}"), *options, "--", *words)
                )
            ready = (asyncio.to_thread(gateway.wait) for gateway in gateways.values())
            baseline, *_ = await asyncio.gather(self._baseline(checkout, stack), *ready)
            loads = {kind: await self._warm(gateway.url) for kind, gateway in gateways.items()}
            for kind, load in loads.items():
                for traffic in _RUNS[kind] + [Traffic(rate) for rate in _FLEET_RATES if kind == "plain"]:
                    name = traffic.name(f"{traffic.pace_ms or _PACE_MS} ms", kind)
                    self._keep(name, await load.periodic(traffic, _PACE_MS))
                    if baseline and kind == "plain" and traffic in _BASELINE_RUNS:
                        self._keep(name, await baseline.periodic(traffic, _PACE_MS), "baseline")
                if kind == "plain":
                    self._keep("paced saturated", await self._saturated(load, _SATURATED_PACE_MS))
                self._keep(f"{kind} ledger", self._ledger(gateways[kind]))

    async def stock(self, learning):
        with ExitStack() as stack:
            starting = []
            for kind in self.engine_args:
                engine = start("vllm", *self._line(kind, stack), log=sys.stderr.buffer, timeout_s=1800)
                starting.append(asyncio.to_thread(stack.enter_context, engine))
            loads = [await self._warm(engine.url) for engine in await asyncio.gather(*starting)]
            for kind, load in zip(self.engine_args, loads, strict=True):
                version = json.loads(get(load.url.removesuffix("/v1") + "/version"))["version"]
                self.results["engine_version"] = version
                for traffic in dict.fromkeys(each.unpaced() for each in _RUNS[kind]):
                    self._keep(traffic.name("stock", kind), await load.periodic(traffic))
                if kind == "plain":
                    self._keep("stock saturated", await self._saturated(load, None))
                if kind == "plain" and learning:
                    await self._learning(load.url)

    async def _baseline(self, checkout, stack):
        """The plain engine with another version's pacer, and no gateway."""
        if not checkout:
            return None
        words, request = self._line("baseline", stack)
        for package in ("sweetspot", "serving"):
            (request.modules / package).symlink_to(checkout.resolve() / package)
        environment = {"SWEETSPOT_PACE_MS": str(_PACE_MS), "CUDA_DISABLE_PERF_BOOST": "1"}
        engine = start("vllm", words, request, environment=environment, log=sys.stderr.buffer, timeout_s=1800)
        return await self._warm((await asyncio.to_thread(stack.enter_context, engine)).url)

    def _line(self, kind, stack):
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine_args = self.engine_args["plain" if kind == "baseline" else kind]
        return command_line(kind, self.model, self.tokenizer, engine_args, scratch)

    async def _warm(self, url):
        load = Load(url, self.recorder, self.shrink)
        for clients in (48, 3):  # kernels are compiled on their first use
            await load.clients(max(1, clients // self.shrink), 0, settling_s=0, window_s=2)
        return load

    async def _saturated(self, load, pace_ms):
        return await load.clients(_SATURATING_CLIENTS // self.shrink, pace_ms, *_SATURATED_S, counted=True)

    def _ledger(self, gateway):
        """Stop a gateway, and compare what it booked with the GPU's counter."""
        gateway.stop()
        report, counted = gateway.figures("report"), self._joules(gateway.ready_s, gateway.stopping_s)
        ledger = {key: report[key] for key in ("requests", "metered_requests", "energy_joules", "idle_joules", "meter")}
        booked = (
            ledger["energy_joules"] + ledger["idle_joules"] + ledger["meter"]["unseen_joules"]
        )  # the other engine's
        return ledger | {"counter_joules": counted, "over_counter": booked / counted}

    async def _learning(self, engine_url):
        options = ("--upstream", engine_url, "--meter", self.meter or "nvml", "--profile", _WRONG_PROFILE)
        with serving(self.output.with_suffix(".learning"), *options) as gateway:
            load, marks = Load(gateway.wait().url, self.recorder, self.shrink), []
            for phase in (_TAUGHT, _LATER):
                marks.append((time.monotonic(), time.time()))
                for number, (clients, seconds) in enumerate(phase, 10 * len(marks)):
                    await load.batch(-(-clients // self.shrink), seconds, skip=13 * number)
            ended_s = time.monotonic()
            await asyncio.sleep(1)
        (began_s, _), (later_s, later_at) = marks
        rows = gateway.figures("report", "--requests")["rows"]
        later = [row for row in rows if datetime.fromisoformat(row["started_at"]).timestamp() >= later_at - 0.001]
        sums = {key: sum(row[key] for row in later) for key in ("profile_joules", "corrected_joules")}
        result = {"start": _WRONG_PROFILE, "taught_s": later_s - began_s, "later_requests": len(later), **sums}
        result["counter_joules"] = self._joules(later_s, ended_s + 0.05)
        self._keep("learning", result | {"fit": gateway.figures("fit")})

    def _joules(self, start_s, end_s):
        return float(np.diff(np.interp([start_s, end_s], *np.array(self.recorder.ticks[:]).T))[0])

    def _keep(self, name, result, part="runs"):
        self.results.setdefault(part, {})[name] = result
        write_text(self.output, json.dumps(self.results) + "\n")
        click.echo(
            f"{part}, {name}: { ({key: value for key, value in result.items() if not isinstance(value, list)}) }"
        )


if __name__ == "__main__":
    main()
