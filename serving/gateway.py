"""The life of everything that the pipeline needs: its start, its reloads, its health and its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from serving.accounting.service import Accounting
from serving.api.caller import Caller
from serving.api.dialects import Json
from serving.api.intake import Intake
from serving.config import GatewayConfig, reloaded
from serving.counting.tokenizer import Tokenizer, load_tokenizer
from serving.errors import log
from serving.faults import Fault
from serving.metering.registry import ServedModel
from serving.pipeline import Pipeline
from serving.scaling.service import Scaling
from serving.upstreams.discovery import Discovery
from serving.upstreams.models import Model, Models
from serving.upstreams.replica import Replica
from serving.video.service import Videos
from sweetspot import InputError, Profile, load_profile

_LOOPBACK = ("127.0.0.1:", "localhost:", "[::1]:")
_CHORE_S, _LOOK_UP_S = 0.1, 5.0
_NEW_REPLICA_S = 2.0  # how long a reload waits for one to answer


class Files(NamedTuple):
    """What a config names, by the names that it gives."""

    profiles: dict[str, Profile]
    tokenizers: dict[str, Tokenizer]


@dataclass
class Generation:
    """What one config set up. Once it is replaced, it lives on until the `callers` of that moment have gone."""

    models: dict[str, Model] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)
    served: list[ServedModel] = field(default_factory=list)
    callers: set[Caller] = field(default_factory=set)


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.models, self.accounting, self.intake = Models(), Accounting(config.accounting), Intake(config)
        self.pipeline = Pipeline(self.models, self.accounting, self.intake)
        self.scaling = Scaling(self.models, self.accounting)
        self.reload_failed = False
        self.on_drain: list[Callable[[], None]] = []
        self._files, self._discovery = Files({}, {}), Discovery()
        self._current = Generation()
        self._old: list[Generation] = []
        self._changing = asyncio.Lock()
        self._stale = Fault("The replicas are up to date again.")
        self._draining = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Gateway"]:
        """Start everything, and stop it when the block ends. Raises `InputError` if the gateway cannot serve."""
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.intake.threads.shutdown, wait=False, cancel_futures=True)
            cleanup.push_async_callback(lambda: _close([self._current, *self._old], []))
            files = self._load(self.config)
            await self._discovery.look_up(self.config)
            self._add_replicas(self._current, self.config)
            await self._wait_for_engines()
            first = await self._prepare(self.config, files, self._current)
            await self.accounting.start()
            cleanup.push_async_callback(self.accounting.stop)
            await self.accounting.open_meters(first.served)
            self._current = Generation()
            await self._switch(self.config, files, first)
            if self.config.accounting.identity and any(name.startswith(_LOOPBACK) for name in first.replicas):
                log.warning("Give each sidecar's upstream its own name, or the ledger takes their engines for one.")
            cleanup.push_async_callback(self._changing.acquire)  # so that a meter that is being stopped is flushed
            for chore in (self.intake.enforce_timeouts(), self._follow_engines(), self.scaling.run()):
                cleanup.callback(asyncio.create_task(chore).cancel)
            cleanup.push_async_callback(self.intake.close)
            yield self

    async def reload(self, read: Callable[[], GatewayConfig]) -> None:
        """Serve the config that `read` gives, and drop no request. If anything is wrong, nothing changes."""
        async with self._changing:
            try:
                config, fixed = reloaded(self.config, await asyncio.to_thread(read))
                files = await asyncio.to_thread(self._load, config)
                await self._discovery.look_up(config)
                await self._apply(config, files, strict=True)
            except Exception as error:
                self.reload_failed, unforeseen = True, not isinstance(error, InputError)
                log.error("The config was not reloaded, and the old one still runs. %s", error, exc_info=unforeseen)
                return
        self.reload_failed = False
        if fixed:
            log.warning("A change to %s needs a restart.", ", ".join(fixed))
        log.info("Reloaded the config. Serving %s on %s.", self.model_names, ", ".join(self.models.replicas))

    def drain(self) -> float:
        """Begin to shut down: send on what is held, and give what is running its grace, which is returned.

        A pace makes an answer take longer, so the time that it may add is added to any grace.
        """
        self._draining = True
        for listener in self.on_drain:
            listener()
        for model in self.models.values():
            model.scheduler.drain()
        paced_s = max(model.scheduler.router.paced_s() for model in self.models.values())
        grace_s = self.config.shutdown_grace_s and self.config.shutdown_grace_s + paced_s
        asyncio.get_running_loop().call_later(grace_s, self.intake.abort_all)
        return grace_s

    @property
    def model_names(self) -> str:
        return ", ".join(model.name if model.known else model.config.name for model in self.models.values())

    async def engine_metrics(self) -> bytes:
        """The `/metrics` of the engine in whose place the gateway stands, if it does."""
        replica = next(iter(self.models.replicas.values()), None)
        return await replica.metrics() if replica and self.config.engine_routes else b""

    def health(self) -> tuple[int, Json]:
        accounts, upstreams = self.accounting.metering.accounts, {}
        for name, replica in self.models.replicas.items():
            unlisted = [model.config.upstream_model for model in self.models.values() if name in model.unlisted]
            notes = {"problem": replica.problem or replica.breaker.problem, "unlisted_models": unlisted}
            state = {"healthy": self.models.takes_requests(replica), "in_flight": accounts[name].load.in_flight}
            upstreams[name] = state | {note: value for note, value in notes.items() if value}
        sound = all(each["healthy"] and "problem" not in each for each in upstreams.values())
        serving = any(each["healthy"] for each in upstreams.values())
        status = "draining" if self._draining else "ok" if sound else "degraded" if serving else "unavailable"
        held = sum(model.scheduler.held for model in self.models.values())
        body = {"status": status, "upstreams": upstreams, "held": held, **self.accounting.status()}
        return 200 if status in ("ok", "degraded") else 503, body

    def _load(self, config: GatewayConfig) -> Files:
        """Load the profiles and tokenizers that a config names. A tokenizer is slow to load, so it is kept."""
        sources, loaded = {model.tokenizer for model in config.models}, self._files.tokenizers
        profiles = {model.profile: load_profile(model.profile) for model in config.models}
        return Files(profiles, {source: loaded.get(source) or load_tokenizer(source) for source in sources if source})

    def _add_replicas(self, generation: Generation, config: GatewayConfig) -> None:
        for upstream in (upstream for model in config.models for upstream in model.upstreams):
            for each in self._discovery.replicas(upstream):
                if each.label not in generation.replicas:
                    old = self._current.replicas.get(each.label)
                    generation.replicas[each.label] = old if old and old.config == each else Replica(each, old)

    async def _prepare(self, config: GatewayConfig, files: Files, new: Generation) -> Generation:
        for settings in config.models:
            found = (each.label for upstream in settings.upstreams for each in self._discovery.replicas(upstream))
            replicas, profile = [new.replicas[name] for name in dict.fromkeys(found)], files.profiles[settings.profile]
            tokenizer, old = files.tokenizers.get(settings.tokenizer or ""), self.models.get(settings.name)
            model = new.models[settings.name] = await asyncio.to_thread(
                Model, settings, profile, tokenizer, replicas, old
            )
            new.served += [
                ServedModel(each.name, model.name, profile, each.config.meter, model.known) for each in replicas
            ]
        return new

    async def _apply(self, config: GatewayConfig, files: Files, *, strict: bool) -> None:
        """Set up a config's replicas and models, and switch to them.

        Unless `strict`, a meter that cannot be opened is tried again, and keeps no replica out.
        """
        new = Generation()
        try:
            self._add_replicas(new, config)
            added = [each for name, each in new.replicas.items() if each is not self._current.replicas.get(name)]
            if added:
                await asyncio.wait([replica.probe() for replica in added], timeout=_NEW_REPLICA_S)
            await self._prepare(config, files, new)
            await self.accounting.open_meters(new.served, strict=strict)
        except BaseException:
            self._old.append(new)  # to be closed, as far as nothing else uses it
            await self._clear_away()
            raise
        await self._switch(config, files, new)
        for replica in added:
            if not replica.healthy:
                log.warning("Upstream %s is left out until it is healthy: %s.", replica.name, replica.problem)

    async def _switch(self, config: GatewayConfig, files: Files, new: Generation) -> None:
        """Make the new generation the current one, in one step that no request can interrupt."""
        old, self._current = self._current, new
        old.callers = set(self.intake.callers)
        self._old.append(old)
        self.config, self.intake.config, self._files = config, config, files
        self.accounting.settings = config.accounting
        for name, model in old.models.items():
            model.detach(new.models.get(name))
        self.models.clear()
        self.models.update(new.models)
        for name, model in new.models.items():
            model.attach()
            if model.known and (name not in old.models or _setup(old.models[name]) != _setup(model)):
                self.accounting.describe(model.name, model.replicas, model.profile, model.config)
        await self.accounting.serve(new.served)

    async def _clear_away(self) -> None:
        """Close what only the generations with no caller left still use."""
        done = [each for each in self._old if each.callers.isdisjoint(self.intake.callers)]
        if done:
            self._old = [each for each in self._old if not any(each is other for other in done)]
            living = [self._current, *self._old]
            await self.accounting.keep_only([served for each in living for served in each.served])
            await _close(done, living)

    async def _follow_engines(self) -> None:
        look_up_at = time.monotonic() + _LOOK_UP_S
        while True:
            await asyncio.sleep(_CHORE_S)
            stale = not self._stale.times and any(not model.known and model.healthy for model in self.models.values())
            if time.monotonic() >= look_up_at:
                look_up_at = time.monotonic() + _LOOK_UP_S
                stale |= await self._discovery.look_up(self.config) or bool(self._stale.times)
            if self._old or stale:
                await asyncio.shield(self._catch_up(stale and not self._draining))

    async def _catch_up(self, stale: bool) -> None:
        async with self._changing:
            await self._clear_away()
            if stale:
                try:
                    await self._apply(self.config, self._files, strict=False)
                except Exception as error:
                    return self._stale.begin(f"Cannot follow a change in the replicas: {error}")
                self._stale.end()
                log.info("Serving %s on %s.", self.model_names, ", ".join(self.models.replicas))
        return None

    async def _wait_for_engines(self) -> None:
        replicas, needed = list(self._current.replicas.values()), self.config.wait_for_engines
        give_up_at = time.monotonic() + self.config.startup_wait_s * needed
        while True:
            probes = [replica.probe() for replica in replicas if not replica.healthy]
            await asyncio.wait(probes or [replicas[0].probe()], timeout=None if needed else _NEW_REPLICA_S)
            down = [replica for replica in replicas if not replica.healthy]
            if not down or time.monotonic() >= give_up_at:
                break
            await asyncio.sleep(0.2)
        if needed and down == replicas:
            raise InputError(
                f"Cannot reach the engine at {down[0].config.url}: {down[0].problem}. Start it or correct the URL; "
                "--wait-s gives a slow engine time to load, and --no-wait starts without it."
            )
        for replica in down:
            log.warning("Upstream %s is left out until it is healthy: %s.", replica.name, replica.problem)


def _setup(model: Model) -> tuple[object, ...]:
    return model.known, model.name, list(model.replicas), model.profile, model.config


async def _close(done: list[Generation], living: list[Generation]) -> None:
    def parts(generations: list[Generation]) -> set[Replica | Videos]:
        replicas = {replica for each in generations for replica in each.replicas.values()}
        return replicas | {model.videos for each in generations for model in each.models.values()}

    await asyncio.gather(*(part.close() for part in parts(done) - parts(living)))
