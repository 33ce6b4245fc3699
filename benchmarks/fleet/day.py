"""A compressed day. This process stands in for the clients, their router, the engines and Kubernetes.

A pod is a real gateway in front of a simulated engine, which is made small so that two cores can fill several.
"""

import asyncio
import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web

from benchmarks.fleet.hurried import SERVICE
from examples.simulated_engine import SimulatedEngine
from sweetspot import load_profile
from sweetspot.model.cost import weighted_sum
from sweetspot.model.profile_file import save_profile
from tests.accounting.books import add_key, rows
from tests.accounting.programs import Cluster, free_port, postgres_folder
from tests.accounting.test_deploy import SCALING_QUERY

_MODEL, _PACE_MS, _TOKENS, _BATCH, _PEAK_PER_S, _MOST = "meta-llama/Llama-3.1-8B-Instruct", 50, 40, 4, 12, 8
_STABLE_S, _PRE_STOP_S = 5, 7  # a central gateway looks its pods up every 5 s
_MEASURED = load_profile("llama-3.1-8b@h200-vllm")
PROFILE = replace(_MEASURED, model=_MODEL, time=weighted_sum([(_MEASURED.time, 8)]))


class Fleet:
    def __init__(self, folder, ledger, session, central):
        self.folder, self.ledger, self.session, self.central = folder, ledger, session, central
        self.port, self.ready, self.pods, self.fronts = free_port(), set(), {}, []
        self.stopped_while_answering, self.removed = 0, 0
        save_profile(PROFILE, folder / "profile.json")

    async def gateway(self, stack, host, upstream, ledger):
        model = {"profile": str(self.folder / "profile.json"), "pace_ms": _PACE_MS, "upstreams": [upstream]}
        config = {"host": host, "port": self.port, "engine_routes": "resolve" not in upstream}
        config |= {"models": [model | {"scheduling": {"max_batch": _BATCH}}], "accounting": {"ledger": ledger}}
        (path := self.folder / f"{host}.json").write_text(json.dumps(config))
        line = sys.executable, "-m", "benchmarks.fleet.hurried", "serve", "--config", path
        process = await self.start(stack, line, env=os.environ | {"PODS": str(self.folder / "pods")})
        while not await self.get(f"http://{host}:{self.port}/health"):
            assert process.returncode is None, (self.folder / "log").read_text()
            await asyncio.sleep(0.2)

    async def start(self, stack, line, **options):
        with (self.folder / "log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(*line, stderr=log, **options)
        stack.push_async_callback(process.wait)
        stack.callback(process.terminate)
        return process

    async def get(self, url, **options):
        with suppress(aiohttp.ClientError):
            async with self.session.get(url, **options) as answer:
                return answer.status == 200 and await answer.json()
        return None

    async def pod(self, number, stop):
        engine, host, port = SimulatedEngine(PROFILE), f"127.0.0.{10 + number}", free_port()
        async with AsyncExitStack() as stack:
            await (runner := web.AppRunner(engine.app)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", port).start()
            stack.callback(asyncio.create_task(engine.run()).cancel)
            upstream = {"url": f"http://127.0.0.1:{port}/v1", "name": f"llama-{number}"}
            await self.gateway(stack, host, upstream, None if self.central else self.ledger)
            self.publish(self.ready | {host})
            await stop.wait()
            self.publish(self.ready - {host})
            await asyncio.sleep(_PRE_STOP_S if self.central else 0.3)
            self.stopped_while_answering += bool(engine.running)

    def publish(self, ready):
        self.ready, targets = ready, [f"{host}:{self.port}" for host in self.fronts or ready]
        for name, text in (("pods", " ".join(ready)), ("targets.json", json.dumps([{"targets": targets}]))):
            (self.folder / "new").write_text(text)
            (self.folder / "new").replace(self.folder / name)

    def scale(self, count):
        """As a StatefulSet does: a pod that is ending is replaced only once it has gone."""
        for number in range(_MOST):
            task, stop = self.pods.get(number, (None, None))
            if task and task.done():
                task.result()
            if number < count and (task is None or task.done()):
                self.pods[number] = asyncio.create_task(self.pod(number, stop := asyncio.Event())), stop
            elif number >= count and stop and not stop.is_set():
                self.removed += bool(count)
                stop.set()

    async def close(self):
        self.scale(0)
        await asyncio.gather(*(task for task, _ in self.pods.values()))

    async def ask(self, number, key):
        """Whether the whole answer came. There is no second try."""
        hosts, body = self.fronts or sorted(self.ready), {"model": _MODEL, "stream": True, "max_tokens": _TOKENS}
        body["messages"] = [{"role": "user", "content": f"{number} " + "the " * 20}]
        url = f"http://{hosts[number % len(hosts)]}:{self.port}/v1/chat/completions"
        with suppress(aiohttp.ClientError):
            async with self.session.post(url, json=body, headers={"authorization": f"Bearer {key}"}) as answer:
                data = await answer.read()
                return data.count(b" word") == _TOKENS and data.endswith(b"[DONE]\n\n")
        return False


async def play(shares, seconds, central):
    """`shares` are the day's rates over its peak. Arrivals are evenly spaced, since a real minute holds thousands."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((cluster := Cluster(postgres_folder())).remove)
        key, scraper = add_key(ledger := cluster.new_database()), add_key(ledger, "prometheus", metrics_only=True)
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        )
        stack.push_async_callback((fleet := Fleet(folder, ledger, session, central)).close)
        fleet.scale(2)
        while len(fleet.ready) < 2:
            fleet.scale(2)
            await asyncio.sleep(0.2)
        for host in ("127.0.0.2", "127.0.0.3") if central else ():
            await fleet.gateway(stack, host, {"url": f"http://{SERVICE}:{fleet.port}/v1", "resolve": True}, ledger)
            fleet.fronts.append(host)
        fleet.publish(fleet.ready)
        job = {"job_name": "sweetspot", "scrape_interval": "2s", "authorization": {"credentials": scraper}}
        job["file_sd_configs"] = [{"files": ["targets.json"], "refresh_interval": "1s"}]
        (folder / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
        address = f"127.0.0.1:{free_port()}"
        flags = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
        await fleet.start(stack, ("prometheus", *flags, f"--web.listen-address={address}", "--query.lookback-delta=6s"))

        history, wishes = [], deque([2], _STABLE_S)

        async def autoscale():
            for second in itertools.count():
                await asyncio.sleep(began_s + second - time.monotonic())
                answer = await fleet.get(f"http://{address}/api/v1/query", params={"query": SCALING_QUERY})
                wishes.extend(
                    math.ceil(float(each["value"][1])) for each in (answer["data"]["result"] if answer else ())
                )
                fleet.scale(min(_MOST, max(wishes)))
                history.append(len(fleet.ready))

        arrived = np.append(0, np.cumsum(shares)) * _PEAK_PER_S * seconds / len(shares)
        began_s, asked = time.monotonic(), []
        scaling = asyncio.create_task(autoscale())
        for number, at_s in enumerate(
            np.interp(np.arange(arrived[-1]), arrived, np.linspace(0, seconds, len(arrived)))
        ):
            await asyncio.sleep(began_s + at_s - time.monotonic())
            asked.append(asyncio.create_task(fleet.ask(number, key)))
        whole = sum(await asyncio.gather(*asked))
        assert scaling.cancel(), scaling.result()
        recorded = Counter(row["upstream"] for row in rows(ledger) if row["outcome"] == "ok")
        hourly = [np.array_split(each, 24) for each in (shares, history)]
        return {
            "requests": len(asked),
            "whole_answers": whole,
            "ledger_rows": recorded.total(),
            "pods_removed": fleet.removed,
            "stopped_while_answering": fleet.stopped_while_answering,
            "requests_by_replica": dict(sorted(recorded.items())),
            "hourly_share_of_peak": [round(float(each.mean()), 2) for each in hourly[0]],
            "hourly_replicas": [round(float(each.mean()), 1) for each in hourly[1]],
        }
