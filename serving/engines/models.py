"""A model that the gateway serves: its replicas, its profile and its planner."""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from serving.api.dialects import CHAT, Dialect
from serving.config import ANY_MODEL, ModelConfig
from serving.engines.kinds import kind_of
from serving.engines.replica import Replica
from serving.errors import ApiError, invalid, log
from serving.ledger.records import PROFILE_MISMATCH, PROFILE_UNVERIFIED, Key
from serving.preparing.counting.counter import Counter
from serving.preparing.counting.tokenizer import ESTIMATE, UPPER_BOUND, Tokenizer, load_tokenizer
from serving.preparing.planner import Planner
from serving.preparing.video.service import Videos
from serving.scheduling import Scheduler
from sweetspot import InputError, Profile

_QUANTIZED = re.compile(r"(?<![a-z])((nv|mx)?fp[48]|int[48]|w[48]a\d+|[48]-?bit|awq|gptq|i?q\d_)", re.IGNORECASE)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class Model:
    """Made once its replicas have been probed, since it learns from what they say they serve."""

    def __init__(self, config: ModelConfig, profile: Profile, tokenizer: Tokenizer | None, replicas: list[Replica]):
        self.config, self.profile = config, profile
        self.replicas = {replica.name: replica for replica in replicas}
        self.limits = config.truncation.limits
        self.scheduler = Scheduler(profile, config.scheduling)
        self.name = config.name if config.name != ANY_MODEL else self.entry.get("id", "default")[:200]
        self._counter = Counter(tokenizer or self._served_tokenizer() or ESTIMATE, config.media_tokens)
        self.upper_bound = Counter(UPPER_BOUND, config.media_tokens)
        self.videos = Videos(config.video, self.entry)
        self.profile_warning: str | None = None
        """The code that every figure for this model carries."""
        self.planner: Planner
        self._dialect: Dialect = CHAT
        self._proven = False
        self._refresh()
        for replica in replicas:
            replica.on_health.append(self._refresh)
        if self.profile_warning:
            log.warning(
                "Profile %s is not known to describe the engine behind %s, so every figure will carry %s. "
                "`sweetspot measure` makes a profile that does.",
                *(profile.name, self.name, self.profile_warning),
            )
        if self.limits.any and not self._counter.exact:
            log.warning("No tokenizer was found for %s, so its limits use estimates. Give --tokenizer.", self.name)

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
        """With the key's own limits and strategy in the place of the model's."""
        if key is None or not key.truncation:
            return self.planner
        return replace(self.planner, settings=self.config.truncation.model_copy(update=dict(key.truncation)))

    async def probe(self) -> None:
        await asyncio.gather(*(replica.probe() for replica in self.replicas.values()))

    def note_route(self, dialect: Dialect, *, worked: bool) -> None:
        """Trials go by a route that has worked, so that a client cannot choose one on which every engine fails."""
        if worked or not self._proven:
            self._dialect, self._proven = dialect, worked

    def trial(self) -> tuple[str, bytes] | None:
        if len(self.replicas) < 2:
            return None
        name = self.config.upstream_model or self.name
        return self._dialect.path, orjson.dumps({"model": name, **self._dialect.smallest})

    def takes_requests(self, replica: Replica) -> bool:
        """One that fails on requests still gets them if there is no better one."""
        sound = (each.healthy and not each.standing.problem for each in self.replicas.values())
        return replica.healthy and not (replica.standing.problem and any(sound))

    def unreachable(self, *, tried: bool) -> ApiError:
        message = f"No engine for the model {self.name!r} can be reached. Try again."
        return ApiError(502 if tried else 503, "upstream_unavailable", message, headers={"retry-after": "1"})

    def _entry_of(self, *replicas: Replica) -> dict[str, Any]:
        wanted = self.config.upstream_model or self.config.name
        entries = [entry for replica in replicas for entry in replica.served]
        return next((entry for entry in entries if entry["id"] == wanted), entries[0] if entries else {})

    def _refresh(self) -> None:
        config, entry = self.config, self.entry
        avoided = {name: each.standing.avoids for name, each in self.replicas.items() if each.standing.troubled}
        self.scheduler.set_replicas({name: replica.healthy for name, replica in self.replicas.items()}, avoided)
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
                    return load_tokenizer(source, download=self.limits.any)
        return None


class Models(dict[str, Model]):
    """By the names in the config."""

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
