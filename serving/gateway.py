"""The life of everything that the pipeline needs: its start, its health and its end."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from serving.accounting.facade import Accounting
from serving.api.dialects import Json
from serving.api.intake import Intake
from serving.config import GatewayConfig
from serving.engines.models import Model, Models
from serving.engines.replica import Replica
from serving.errors import log
from serving.pipeline import Pipeline
from serving.preparing.counting.tokenizer import load_tokenizer
from sweetspot import InputError, load_profile


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.models, self.accounting, self.intake = Models(), Accounting(config.accounting), Intake(config)
        self.pipeline = Pipeline(self.models, self.accounting, self.intake)
        self._replicas: dict[str, Replica] = {}
        self._draining = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Gateway"]:
        """Raises `InputError` if the gateway cannot serve."""
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.intake.threads.shutdown, wait=False, cancel_futures=True)
            await self._start(cleanup)
            cleanup.push_async_callback(self.intake.close)
            yield self

    def drain(self) -> None:
        """Begin to shut down: send on what is held, and give what is running its grace."""
        self._draining = True
        for model in self.models.values():
            model.scheduler.drain()
        asyncio.get_running_loop().call_later(self.config.shutdown_grace_s, self.intake.abort_all)

    def takes_requests(self, replica: Replica) -> bool:
        return any(model.takes_requests(replica) for model in self.models.values() if replica.name in model.replicas)

    def health(self) -> tuple[int, Json]:
        replicas, accounts = self._replicas.values(), self.accounting.metering.accounts
        upstreams = {
            replica.name: {
                "healthy": self.takes_requests(replica),
                "in_flight": accounts[replica.name].load.in_flight,
                **({"problem": problem} if (problem := replica.problem or replica.standing.problem) else {}),
            }
            for replica in replicas
        }
        sound, serving = not any("problem" in each for each in upstreams.values()), any(r.healthy for r in replicas)
        status = "draining" if self._draining else "ok" if sound else "degraded" if serving else "unavailable"
        held = sum(model.scheduler.held for model in self.models.values())
        body = {"status": status, "upstreams": upstreams, "held": held, **self.accounting.status()}
        return 200 if status in ("ok", "degraded") else 503, body

    async def _start(self, cleanup: AsyncExitStack) -> None:
        models = self.config.models
        profiles = [load_profile(model.profile) for model in models]
        for config in (config for model in models for config in model.upstreams):
            if config.label not in self._replicas:
                self._replicas[config.label] = replica = Replica(config)
                cleanup.push_async_callback(replica.close)
        tokenizers = {source: load_tokenizer(source) for source in {model.tokenizer for model in models} if source}
        await self._wait_for_engines()

        for settings, profile in zip(models, profiles, strict=True):
            replicas = [self._replicas[config.label] for config in settings.upstreams]
            model = Model(settings, profile, tokenizers.get(settings.tokenizer or ""), replicas)
            self.models[settings.name] = model
            cleanup.push_async_callback(model.videos.close)
            for replica in replicas:
                self.accounting.metering.add(replica.name, model.name, profile, replica.config.meter)
        await self.accounting.start()
        cleanup.push_async_callback(self.accounting.stop)
        for model in self.models.values():
            self.accounting.describe(model.name, model.replicas, model.profile, model.config.scheduling)
        for chore in (self.intake.enforce_timeouts(), *(replica.watch() for replica in self._replicas.values())):
            cleanup.callback(asyncio.create_task(chore).cancel)

    async def _wait_for_engines(self) -> None:
        replicas, give_up_at = list(self._replicas.values()), time.monotonic() + self.config.startup_wait_s
        while True:
            await asyncio.gather(*(replica.probe() for replica in replicas if not replica.healthy))
            down = [replica for replica in replicas if not replica.healthy]
            if not down or time.monotonic() >= give_up_at:
                break
            await asyncio.sleep(0.2)
        if down == replicas:
            raise InputError(
                f"Cannot reach the engine at {down[0].config.url}: {down[0].problem}. Start it or correct the URL; "
                "--wait-s gives a slow engine time to load."
            )
        for replica in down:
            log.warning("Upstream %s is left out until it is healthy: %s.", replica.name, replica.problem)
