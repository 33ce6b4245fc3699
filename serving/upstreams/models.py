"""A model that the gateway serves: its replicas, its profile and its planner."""

import asyncio
import re
from collections.abc import Collection, MutableMapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from serving.config import ANY_MODEL, ModelConfig
from serving.counting.counter import Counter
from serving.counting.tokenizer import ESTIMATE, UPPER_BOUND, Tokenizer, load_tokenizer
from serving.errors import ApiError, invalid, log
from serving.ledger.records import PROFILE_MISMATCH, PROFILE_UNVERIFIED, Key
from serving.scheduler import RequestScheduler
from serving.truncation.planner import Planner
from serving.upstreams.circuit_breaker import Trial
from serving.upstreams.kinds import kind_of
from serving.upstreams.replica import Replica
from serving.video.service import Videos
from sweetspot import InputError, Profile

_QUANTIZED = re.compile(r"(?<![a-z])((nv|mx)?fp[48]|int[48]|w[48]a\d+|[48]-?bit|awq|gptq|i?q\d_)", re.IGNORECASE)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_LONGEST_ANSWER_TOKENS = 32_768


class Model:
    """A model that the gateway serves.

    Made once its replicas have been probed, since it learns from what they say they serve. A reload that changes
    anything of it makes a new one, which takes what still holds from the `previous`. Making one may be slow, and
    changes nothing until `attach`.
    """

    def __init__(
        self,
        config: ModelConfig,
        profile: Profile,
        tokenizer: Tokenizer | None,
        replicas: list[Replica],
        previous: "Model | None" = None,
    ) -> None:
        self.config, self.profile = config, profile
        self.replicas = {replica.name: replica for replica in replicas}
        self.known = any(replica.healthy or replica.served for replica in replicas)
        """Until an engine has answered, its name and its tokenizer are unknown, and it serves nothing."""
        self.name: str = config.name if config.name != ANY_MODEL else self.entry.get("id", "default")[:200]
        self._names = self.known, self.name, self.entry.get("id"), self.entry.get("root")
        previous = previous if previous and previous._names == self._names else None

        def kept(*settings: str) -> "Model | None":
            same = previous and all(getattr(previous.config, name) == getattr(config, name) for name in settings)
            return previous if same else None

        self.scheduler: RequestScheduler = (
            old.scheduler
            if (old := kept("scheduling")) and old.profile == profile
            else RequestScheduler(profile, config.scheduling)
        )
        self._counter: Counter = (
            old._counter
            if (old := kept("tokenizer", "media_tokens")) and old._counter.exact
            else Counter(tokenizer or self._served_tokenizer() or ESTIMATE, config.media_tokens)
        )
        self.upper_bound = Counter(UPPER_BOUND, config.media_tokens)
        self.videos: Videos = old.videos if (old := kept("video")) else Videos(config.video, self.entry)
        self.profile_warning: str | None = None
        """The code that every figure for this model carries."""
        self.unlisted: list[str] = []
        """The replicas that list their models, and not the `upstream_model`."""
        self.planner: Planner
        self.adapters: dict[str, list[str]] = {}
        """By each LoRA adapter's name, the replicas that have it."""
        self.trial: Trial = replace(previous.trial if previous else Trial(), model=config.upstream_model or self.name)
        self._said: set[str] = previous._said if previous else set()
        self.routed: MutableMapping[str, Replica] = previous.routed if previous else WeakValueDictionary()
        """The replicas by the names that the scheduler gives. A held request may get one of a later config."""

    def attach(self) -> None:
        """Begin to serve."""
        self.routed.update(self.replicas)
        self._refresh()
        for replica in self.replicas.values():
            replica.on_health.append(self._refresh)
        if self.known and self.profile_warning:
            self.warn_once(
                f"Profile {self.profile.name} is not known to describe the engine behind {self.name}, so every figure "
                f"will carry {self.profile_warning}. `sweetspot measure` makes a profile that does."
            )
        if self.known and self.config.truncation.limits.any and not self._counter.exact:
            self.warn_once(f"No tokenizer was found for {self.name}, so its limits use estimates. Give --tokenizer.")

    def detach(self, successor: "Model | None") -> None:
        """Stop serving. Requests in flight go on, and held ones stay held if the successor has the same queue."""
        for replica in self.replicas.values():
            replica.on_health.remove(self._refresh)
        if successor is None or successor.scheduler is not self.scheduler:
            self.scheduler.drain()

    @property
    def healthy(self) -> bool:
        return any(replica.healthy for replica in self.replicas.values())

    @property
    def paces(self) -> bool:
        return any(replica.paces for replica in self.replicas.values())

    @property
    def entry(self) -> dict[str, Any]:
        """What an engine's `/v1/models` says of this model; empty if none says anything."""
        return self._entry_of(*self.replicas.values())

    def planner_for(self, key: Key | None) -> Planner:
        """The planner, with the key's own limits and strategy in the place of the model's."""
        if key is None or not key.truncation:
            return self.planner
        settings = self.config.truncation.model_copy(update=dict(key.truncation))
        if settings.limits.any and not self._counter.exact:
            self.warn_once(f"No tokenizer was found for {self.name}, so its limits use estimates. Give --tokenizer.")
        return replace(self.planner, settings=settings)

    def with_adapter(self, name: object) -> list[str] | None:
        """The replicas that have the LoRA adapter that a request's `model` stands for; None if it is no known one."""
        return self.adapters.get(self.config.upstream_model or (name if isinstance(name, str) else self.name))

    async def probe(self) -> None:
        await asyncio.gather(*(replica.probe() for replica in self.replicas.values()))

    def has_another(self, among: Collection[str] | None, tried: Collection[str]) -> bool:
        """Whether a healthy replica is left to try, `among` these or else among all."""
        return any(
            each.healthy and name not in tried and (not among or name in among) for name, each in self.replicas.items()
        )

    def takes_requests(self, replica: Replica) -> bool:
        """Whether a replica gets requests. One that fails on them still does if there is no better one."""
        sound = (each.healthy and not each.breaker.problem for each in self.replicas.values())
        return self.known and replica.healthy and not (replica.breaker.problem and any(sound))

    def silent_tokens(self, body: dict[str, Any], output_cap: int | None = None) -> int:
        """How many tokens the engine may generate for this request before it sends any."""
        return 1 if body.get("stream") else output_cap or self.planner.context_tokens or _LONGEST_ANSWER_TOKENS

    def unreachable(self, *, tried: bool) -> ApiError:
        message = f"No engine for the model {self.name!r} can be reached. Try again."
        return ApiError(502 if tried else 503, "upstream_unavailable", message, headers={"retry-after": "1"})

    def warn_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)

    def _entry_of(self, *replicas: Replica) -> dict[str, Any]:
        wanted = self.config.upstream_model or self.config.name
        entries = [entry for replica in replicas for entry in replica.served]
        return next((entry for entry in entries if entry["id"] == wanted), entries[0] if entries else {})

    def _refresh(self) -> None:
        config, entry = self.config, self.entry
        wanted, replicas = config.upstream_model, self.replicas.items()
        listed = {name: [entry["id"] for entry in each.served] for name, each in replicas if wanted and each.served}
        self.unlisted = [name for name, ids in listed.items() if wanted not in ids]
        for name in self.unlisted:
            self.warn_once(
                f"Upstream {name} does not list the upstream_model {wanted!r}. It lists {listed[name][:10]}."
            )
        adapters: dict[str, list[str]] = {}
        for name, replica in replicas:
            for adapter in replica.adapters:
                adapters.setdefault(adapter, []).append(name)
        self.adapters = adapters
        router = self.scheduler.router
        router.avoided = {name: each.breaker.avoids for name, each in replicas if each.breaker.troubled}
        router.avoided |= dict.fromkeys(self.unlisted if len(self.unlisted) < len(replicas) else (), lambda _: True)
        router.set_replicas(name for name, each in replicas if self.known and each.healthy)
        kind = kind_of(entry)
        stated = kind.context_tokens(entry)
        context = config.context_tokens or (stated if type(stated) is int and stated > 0 else None)
        self.planner = Planner(
            self.profile, self._counter, config.truncation, config.prefix_cache, context, kind.completion_tokens
        )
        verdicts = {describes(self.profile, self._entry_of(each)) for each in self.replicas.values() if each.served}
        found = False if False in verdicts else True if verdicts == {True} else None
        matches = found if config.profile_matches is None else config.profile_matches
        self.profile_warning = None if matches else PROFILE_UNVERIFIED if matches is None else PROFILE_MISMATCH

    def _served_tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the model that the engine names. It is downloaded only if a limit needs it."""
        for source in dict.fromkeys(map(self.entry.get, ("root", "id"))):
            if isinstance(source, str) and (source.startswith("/") or _HUB_ID.fullmatch(source)):
                with suppress(InputError):
                    return load_tokenizer(source, download=self.config.truncation.limits.any)
        return None


class Models(dict[str, Model]):
    """The gateway's models, by their names in the config."""

    def takes_requests(self, replica: Replica) -> bool:
        return any(model.takes_requests(replica) for model in self.values() if replica.name in model.replicas)

    @property
    def replicas(self) -> dict[str, Replica]:
        return {name: replica for model in self.values() for name, replica in model.replicas.items()}

    def find(self, name: Any) -> Model:
        """The one that serves a request's `model`."""
        if name is None and len(self) == 1:
            return next(iter(self.values()))
        if not isinstance(name, str):
            raise invalid("model", "the name of a model")
        if model := self.get(name) or self.get(ANY_MODEL):
            return model
        raise self.unknown(name)

    def unknown(self, name: str) -> ApiError:
        message = f"The model {name[:100]!r} does not exist. This gateway serves: {', '.join(self)}."
        return ApiError(404, "model_not_found", message, param="model")


def describes(profile: Profile, entry: dict[str, Any]) -> bool | None:
    """Whether a profile is for the model and engine in an entry of `/v1/models`; None if nothing says."""
    engine = kind_of(entry).name
    if engine and profile.engine and engine != profile.engine:
        return False
    if not entry or not profile.model:
        return None
    wanted = _plain(profile.model.rstrip("/").rpartition("/")[2])
    names = [str(entry.get(name)) for name in ("id", "root")]
    if any(map(_QUANTIZED.search, names)) and not _QUANTIZED.search(profile.model):
        return False  # smaller weights make every step cheaper
    return any(wanted in _plain(name) for name in names) or (False if kind_of(entry).names_its_model(entry) else None)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]|instruct", "", name.lower())
