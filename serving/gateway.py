"""The life of everything that the pipeline needs: its start, its reloads, its health and its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from serving.accounting.service import Accounting
from serving.api.caller import Caller
from serving.api.dialects import Json
from serving.api.intake import Intake
from serving.config import GatewayConfig, ModelConfig, reloaded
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


@dataclass(eq=False)
class Generation:
    """What one config set up. Once it is replaced, it lives on until the `callers` of that moment have gone."""

    config: GatewayConfig
    profiles: dict[str, Profile] = field(default_factory=dict)
    tokenizers: dict[str | None, Tokenizer] = field(default_factory=dict)
    """The files that the config names, by the names that it gives."""
    models: dict[str, Model] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)
    callers: set[Caller] = field(default_factory=set)

    @property
    def served(self) -> list[ServedModel]:
        return [
            ServedModel(replica.name, model.name, model.profile, replica.config.meter, model.known)
            for model in self.models.values()
            for replica in model.replicas.values()
        ]


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.models, self.accounting, self.intake = Models(), Accounting(config.accounting), Intake(config)
        self.pipeline = Pipeline(self.models, self.accounting, self.intake)
        self.scaling = Scaling(self.models, self.accounting)
        self.reload_failed = False
        self.on_drain: list[Callable[[], None]] = []
        self._current, self._discovery = Generation(config), Discovery()
        self._old: list[Generation] = []
        self._changing = asyncio.Lock()
        self._stale = Fault("The replicas are up to date again.")
        self._draining = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start everything, and stop it when the block ends. Raises `InputError` if the gateway cannot serve."""
        await self._changing.acquire()  # a reload waits for the start
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.intake.threads.shutdown, wait=False, cancel_futures=True)
            cleanup.push_async_callback(lambda: _close([self._current, *self._old], []))
            await self._start(cleanup)
            cleanup.push_async_callback(self._changing.acquire)  # so that a meter that is being stopped is flushed
            for chore in (self.intake.enforce_timeouts(), self._follow_engines(), self.scaling.run()):
                cleanup.callback(asyncio.create_task(chore).cancel)
            cleanup.push_async_callback(self.intake.close)
            self._changing.release()
            yield

    async def reload(self, read: Callable[[], GatewayConfig]) -> None:
        """Serve the config that `read` gives, and drop no request. If anything is wrong, nothing changes."""
        async with self._changing:
            try:
                config, fixed = reloaded(self.config, await asyncio.to_thread(read))
                new = await asyncio.to_thread(self._load, config)
                await self._discovery.look_up(config)
                await self._apply(new, strict=True)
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

    async def _start(self, cleanup: AsyncExitStack) -> None:
        self._old.append(first := self._load(self.config))  # to be closed if it never serves
        await self._discovery.look_up(self.config)
        if self.config.wait_for_engines:
            await self._wait_for_engines(first)
        await self._build(first)  # before the ledger is made or upgraded, since the config may prove wrong
        await self.accounting.start()
        cleanup.push_async_callback(self.accounting.stop)
        await self._switch(first, strict=True)
        if self.config.accounting.identity and any(name.startswith(_LOOPBACK) for name in first.replicas):
            log.warning("Give each sidecar's upstream its own name, or the ledger takes their engines for one.")

    def _load(self, config: GatewayConfig) -> Generation:
        """Begin a generation with the files that its config names. A tokenizer that is in use is not loaded again."""
        profiles = {model.profile: load_profile(model.profile) for model in config.models}
        sources, in_use = filter(None, {model.tokenizer for model in config.models}), self._current.tokenizers
        return Generation(config, profiles, {each: in_use.get(each) or load_tokenizer(each) for each in sources})

    def _replicas_of(self, settings: ModelConfig, generation: Generation) -> list[Replica]:
        """A model's replicas, which are added to the generation. Those whose settings have not changed are kept."""
        found = {each.label: each for upstream in settings.upstreams for each in self._discovery.replicas(upstream)}
        for name, each in found.items():
            if name not in generation.replicas:
                old = self._current.replicas.get(name)
                generation.replicas[name] = old if old and old.config == each else Replica(each, old)
        return [generation.replicas[name] for name in found]

    async def _apply(self, new: Generation, *, strict: bool) -> None:
        try:
            await self._build(new)
            await self._switch(new, strict=strict)
        except BaseException:
            self._old.append(new)  # to be closed, as far as nothing else uses it
            await self._clear_away()
            raise

    async def _build(self, new: Generation) -> None:
        """Set up a generation's replicas and models. Nothing that serves is changed."""
        replicas = [self._replicas_of(settings, new) for settings in new.config.models]
        if probes := [replica.probe() for replica in self._added(new) if not replica.healthy]:
            await asyncio.wait(probes, timeout=_NEW_REPLICA_S)
        for settings, its_replicas in zip(new.config.models, replicas, strict=True):
            profile, tokenizer = new.profiles[settings.profile], new.tokenizers.get(settings.tokenizer)
            new.models[settings.name] = await asyncio.to_thread(
                Model, settings, profile, tokenizer, its_replicas, self.models.get(settings.name)
            )

    def _added(self, new: Generation) -> list[Replica]:
        return [each for name, each in new.replicas.items() if each is not self._current.replicas.get(name)]

    async def _switch(self, new: Generation, *, strict: bool) -> None:
        """Open a generation's meters, and then make it the current one in a step that no request can interrupt.

        Unless `strict`, a meter that cannot be opened is tried again, and keeps no replica out.
        """
        await self.accounting.metering.open_meters(new.served, strict=strict)
        for replica in self._added(new):
            if not replica.healthy:
                log.warning("Upstream %s is left out until it is healthy: %s.", replica.name, replica.problem)
        old, self._current = self._current, new
        old.callers = set(self.intake.callers)
        self._old.append(old)
        self.config, self.intake.config, self.accounting.settings = new.config, new.config, new.config.accounting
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
            self._old = [each for each in self._old if each not in done]
            living = [self._current, *self._old]
            await self.accounting.metering.keep_only([served for each in living for served in each.served])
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
            if not stale:
                return
            try:
                await self._apply(replace(self._current, models={}, replicas={}), strict=False)
            except Exception as error:
                self._stale.begin(f"Cannot follow a change in the replicas: {error}")
            else:
                self._stale.end()
                log.info("Serving %s on %s.", self.model_names, ", ".join(self.models.replicas))

    async def _wait_for_engines(self, first: Generation) -> None:
        """Wait until all of them are healthy, or else until the time is up and one is."""
        replicas = [each for model in self.config.models for each in self._replicas_of(model, first)]
        give_up_at = time.monotonic() + self.config.startup_wait_s
        while True:
            await asyncio.gather(*(replica.probe() for replica in replicas if not replica.healthy))
            if all(replica.healthy for replica in replicas) or time.monotonic() >= give_up_at:
                break
            await asyncio.sleep(0.2)
        if not any(replica.healthy for replica in replicas):
            raise InputError(
                f"Cannot reach the engine at {replicas[0].config.url}: {replicas[0].problem}. Start it or correct the "
                "URL; --wait-s gives a slow engine time to load, and --no-wait starts without it."
            )


def _setup(model: Model) -> tuple[object, ...]:
    return model.known, model.name, list(model.replicas), model.profile, model.config


async def _close(done: list[Generation], living: list[Generation]) -> None:
    def parts(generations: list[Generation]) -> set[Replica | Videos]:
        replicas = {replica for each in generations for replica in each.replicas.values()}
        return replicas | {model.videos for each in generations for model in each.models.values()}

    await asyncio.gather(*(part.close() for part in parts(done) - parts(living)))
