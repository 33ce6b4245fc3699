"""The gateway's settings. Their docstrings are the text of docs/configuration.md, which `make docs` writes."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

import salicache
from serving.limits import STRATEGIES, UNBOUNDED, RequestLimits
from sweetspot import DEFAULT_PROFILE, InputError
from sweetspot.footprint import Factors
from sweetspot.pacing import MAX_PACE_MS
from sweetspot.scheduling.settings import SchedulingSettings

ANY_MODEL = "*"
ADDRESS = "{address}"


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _bytes(value: Any) -> Any:
    return salicache.parse_size(value) if isinstance(value, str) else _not_a_flag(value)


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+/?", text.lower()):
        raise ValueError("give a page's scheme, host and any port, such as https://chat.example, or * for any")
    return text.lower().removesuffix("/")


def _host(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", text.lower()):
        raise ValueError("give a host's name alone, with a port if it is not the scheme's, such as videos.example:8443")
    return text.lower()


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, le=UNBOUNDED)]
Size = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
PaceMs = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=MAX_PACE_MS)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Header = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(str.lower)]
Bytes = Annotated[int, BeforeValidator(_bytes), Field(ge=1, le=2**60)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class UpstreamConfig(Settings):
    """One replica of a model. A plain URL stands for one with the defaults."""

    url: str
    """The base URL of one engine, and not of a load balancer. `/v1` is added if it has no path."""
    name: Name | None = None
    """Its name in the log and the ledger, by default its host and port. Engines on one ledger need different names."""
    api_key_env: Name | None = None
    """The environment variable that holds the engine's key."""
    meter: Annotated[str | None, AfterValidator(lambda spec: spec or None)] = None
    """Its GPUs' [energy meter](metering.md)."""
    data_parallel_rank: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)] | None = None
    """The rank of a data-parallel vLLM that it is. Ranks may share a URL."""
    resolve: bool = False
    """Take [each address of the host](operating.md#replicas) as a replica."""
    connect_timeout_s: Positive = 5
    """After this, the request goes to another replica."""
    read_timeout_s: Positive = 600
    """The longest silence: until a whole answer, or between the chunks of a stream."""
    health_path: Annotated[str, Field(pattern="^/")] | None = None
    """A path that must answer 2xx, in the place of `/health`."""
    health_interval_s: Positive = 5
    """The time between checks. A replica that is down is checked twice a second."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
            raise ValueError("give the engine's base URL, such as http://127.0.0.1:8000/v1")
        if parts.username is not None:
            raise ValueError("keep credentials out of the URL, and name a variable that holds the key in api_key_env")
        return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"

    @model_validator(mode="after")
    def _resolvable(self) -> Self:
        if self.resolve and not self.url.startswith("http://"):
            raise ValueError("resolve needs an http:// URL, since a certificate would not name each address")
        if self.meter and self.resolve != (ADDRESS in self.meter):
            raise ValueError(f"with resolve, and only then, the meter names each replica's host as {ADDRESS}")
        return self

    @property
    def label(self) -> str:
        return self.name or self.engine.partition("://")[2].replace("/v1#", "#").removesuffix("/v1")

    @property
    def engine(self) -> str:
        """The engine's URL, with the rank if several engines share that."""
        return self.url if self.data_parallel_rank is None else f"{self.url}#{self.data_parallel_rank}"


class TruncationConfig(Settings):
    """A model's [limits](truncation.md). A key can have its own three limits, `strategy` and `keep_first`."""

    max_input_tokens: Count | None = None
    """The longest prompt."""
    max_joules: Positive | None = None
    """The most that a request may be predicted to cost."""
    max_joules_per_token: Positive | None = None
    """The same, for each output token."""
    plan_concurrency: Annotated[Positive, Field(ge=1, le=UNBOUNDED)] | None = None
    """The load at which limits and quotes are priced, by default the profile's full load."""
    strategy: Literal[*STRATEGIES] = "turns"  # type: ignore[valid-type]
    """`turns`, `extract`, `mask` or `summarize`."""
    keep_first: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, le=UNBOUNDED)] | None = None
    """How many opening messages always stay, in the place of an agent's first request."""
    keep: Annotated[Positive, Field(le=1)] = 0.5
    """The share of the room for history that a cut leaves filled. At 1, every turn misses the prefix cache."""
    answer_tokens: Count = 256
    """The output that a cut and thinking leave room for, and that a quote assumes."""
    shadow: bool = False
    """Report what the limits would do, and do none of it."""
    summary_model: Name | None = None
    """Another model in this file, to write the summaries."""
    summary_tokens: Count = 512
    """The longest summary."""
    summary_timeout_s: Positive = 20
    """How long a request waits for a summary."""
    summary_repay_turns: Positive = 20
    """A summary is written only if the cut repays it within this many turns."""

    @property
    def limits(self) -> RequestLimits:
        return RequestLimits(self.max_input_tokens, self.max_joules, self.max_joules_per_token)


class VideoSettings(Settings):
    """Pricing and pruning [video](video.md)."""

    model: Annotated[str, Field(min_length=1)] | None = None
    """A [known name](video.md#models), a hub id or a folder. By default it is the engine's."""
    pruning: Literal["frames", "plugin"] = "frames"
    """`plugin` sends a token budget to the vLLM plugin. `frames` sends any engine the frames that are no repeats."""
    send_as: Literal["video", "images"] | None = None
    """For `frames`: `video` or `images`, by default as the model takes them."""
    frames: Annotated[Count, Field(le=1024)] = 32
    """How many frames to sample."""
    sample: Literal["even", "change"] = "even"
    """`even`, or `change`, which may need a longer `timeout_s`."""
    keep: Annotated[Positive, Field(le=1)] | None = None
    """A ceiling on the share of tokens, by default 0.25 for `plugin`."""
    max_kv_bytes: Bytes | None = None
    """A ceiling for a request's videos at 16 bits. `x-sweetspot-max-kv-bytes` can lower it."""
    frame_tokens: Count | None = None
    """For `frames`: one frame's tokens, by default the model's."""
    frame_joules: Positive | None = None
    """The vision tower's joules for one frame, by default estimated."""
    engine_decoder: Literal["cpu", "nvdec"] = "cpu"
    """`nvdec` prices a shorter wait for decoding."""
    hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = ()
    """The hosts that URLs may name. Otherwise only `data:` URLs are read."""
    max_videos: Count = 4
    """The most videos in a request."""
    max_bytes: Bytes = 24 * 2**20
    """The largest file."""
    max_pixels: Count = 3840 * 2160
    """The largest frame."""
    max_duration_s: Positive = 3600
    """The longest video."""
    max_memory_bytes: Bytes = 2 * 2**30
    """The memory of each decoding process."""
    timeout_s: Positive = 30
    """How long decoding may take."""
    workers: Annotated[Count, Field(le=256)] = 2
    """How many processes decode."""
    max_waiting: Count = 64
    """The queue for them, beyond which a request gets 429."""


class IdentitySettings(Settings):
    """[Callers named by your router](accounting.md#callers-named-by-a-router). Give `addresses`, `secret` or both."""

    header: Header
    """The header with the caller's name. The router must overwrite any that a client sends."""
    team_header: Header | None = None
    """The header with the caller's team."""
    addresses: tuple[pydantic.IPvAnyNetwork, ...] = ()
    """The router's addresses or networks. `X-Forwarded-For` is not read."""
    secret: str | None = Field(default=None, repr=False)
    """At least 16 characters, which the router sends as its API key or in `x-sweetspot-secret`."""
    default: Name | None = None
    """The name for a trusted request that names nobody and has no key. Without it, that gets 401."""
    max_keys: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)] = 10_000
    """No key is made while the ledger has this many valid ones."""

    @model_validator(mode="after")
    def _trusts_someone(self) -> Self:
        if not self.addresses and self.secret is None:
            raise ValueError("give the addresses or the secret of your gateway, or anyone could claim any name")
        if self.secret is not None and len(self.secret) < 16:
            raise ValueError("the secret needs at least 16 characters")
        return self


class AccountingSettings(Settings):
    """The [ledger, keys and budgets](accounting.md)."""

    ledger: str | None = Field(default=None, repr=False)  # a URL may hold a password
    """A SQLite file or a `postgresql://` URL. Without one there are no keys, and nothing is stored."""
    keep_days: Count | None = None
    """[Prune](operating.md#the-ledger) requests that are older than this, every hour."""
    require_keys: bool = False
    """Ask for a key even while the ledger has none."""
    allow_anonymous: bool = False
    """Listen beyond loopback with a ledger that has no key."""
    shared_keys: tuple[Annotated[str, Field(min_length=1)], ...] = Field(default=(), repr=False)
    """Keys that need no ledger and have no limits, like vLLM's `--api-key`."""
    identity: IdentitySettings | None = None
    ledger_timeout_s: float = Field(default=5.0, ge=0.1, le=600)
    """How long a request waits for the ledger before that counts as down."""
    fsync: bool = False
    """Flush each SQLite commit to the disk, which slows each request."""
    max_backlog: int = Field(default=100_000, ge=1)
    """How many rows may wait in memory for a ledger that is down."""
    reservation_ttl_s: float = Field(default=30.0, ge=1)
    """How long a reservation outlives a gateway that is known to have ended."""
    default_output_tokens: int = Field(default=2048, ge=1)
    """The output cap of a budgeted request that gives none."""
    meter_interval_s: float = Field(default=0.25, ge=0.05, le=60)
    """The time between a meter's readings."""
    correction_half_life_s: float = Field(default=300.0, gt=0)
    """How fast what is learned from a meter is forgotten."""
    pue: float = Field(default=1.0, ge=1)
    """Facility energy over IT energy, which scales cost and CO2e."""
    grid_gco2e_per_kwh: float | None = Field(default=None, ge=0)
    """The grid's carbon intensity. Without it, CO2e is unknown."""
    price_per_kwh: float | None = Field(default=None, ge=0)
    """The price in your currency. Without it, cost is unknown."""

    @property
    def factors(self) -> Factors:
        return Factors(self.pue, self.grid_gco2e_per_kwh, self.price_per_kwh)

    @property
    def needs_keys(self) -> bool:
        return self.require_keys or self.identity is not None

    @model_validator(mode="after")
    def _has_a_ledger(self) -> Self:
        if self.needs_keys and self.ledger is None:
            raise ValueError(
                f"{'identity' if self.identity else 'require_keys'} needs a ledger to hold the keys; give --ledger"
            )
        return self


class ModelConfig(Settings):
    """A model that clients can ask for. Several may list one upstream, and then share its meter but not its queue."""

    name: Name = ANY_MODEL
    """What clients put in `model`. `*` takes every name that no other model has."""
    upstreams: Annotated[tuple[UpstreamConfig, ...], Field(min_length=1)]
    upstream_model: Name | None = None
    """The name to send to the engine, by default the client's."""
    profile: str = DEFAULT_PROFILE
    """A shipped [profile](model.md), or a file."""
    profile_matches: bool | None = None
    """`true` vouches for the profile where the engine serves under an alias."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """A hub id, or a folder with `tokenizer.json`. By default it is [found out](truncation.md#counting)."""
    context_tokens: Count | None = None
    """The context length, which vLLM and llama-server state themselves."""
    media_tokens: Count = 1024
    """What one image, audio clip or file counts as before the engine has seen it."""
    prefix_cache: bool = True
    """Whether the engine caches prefixes. Limits in joules count on it."""
    share_prefix_cache: bool = False
    """Let all teams use [one prefix cache](accounting.md#what-a-key-may-do)."""
    pace_ms: PaceMs = 0
    """The [time between streamed tokens](pacing.md) that is good enough. 0 is full speed."""
    unread_pace_ms: PaceMs = 0
    """The pace of thinking, tool calls, structured output and answers that are not streamed."""
    truncation: TruncationConfig = TruncationConfig()
    scheduling: SchedulingSettings = SchedulingSettings()
    video: VideoSettings | None = None


class TlsSettings(Settings):
    """Serving HTTPS. The files are loaded again when they change."""

    certfile: str
    """A PEM certificate."""
    keyfile: str | None = None
    """Its key, if the certificate's file does not hold it."""
    ca_certs: str | None = None
    """The authorities that sign clients' certificates."""
    cert_reqs: Literal[0, 1, 2] = 0
    """Whether a client's certificate is ignored (0), optional (1) or required (2)."""
    ciphers: str | None = None
    """The cipher suites for TLS 1.2, as OpenSSL lists them."""


class GatewayConfig(Settings):
    """The whole config file."""

    version: Literal[1] = 1
    """The file's format."""
    host: Name = "127.0.0.1"
    """Where to listen."""
    port: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, le=65535)] = 8080
    """0 takes a free port, which the log names."""
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    """The web pages that may call the gateway from a browser, or `*` for any."""
    tls: TlsSettings | None = None
    engine_routes: bool = False
    """Also serve the engine's routes outside `/v1`, and its metrics. A wrapped command turns it on."""
    max_body_bytes: Size = 32 * 2**20
    """A larger body, once expanded, gets 413."""
    max_answer_bytes: Size = 64 * 2**20
    """A larger answer, or event of a stream, gets 502."""
    max_buffered_bytes: Size = 2**30
    """The most that all bodies and answers in flight may take, beyond which requests get 429."""
    max_json_depth: Annotated[Count, Field(ge=8, le=200)] = 64
    """Deeper nesting gets 400."""
    max_in_flight: Count = 4096
    """The most requests being read, held or answered, beyond which they get 429."""
    head_timeout_s: Positive = 10
    """How long a request's headers may take."""
    body_timeout_s: Positive = 60
    """How long its body may take."""
    send_timeout_s: Positive = 60
    """How long a client may read nothing of its answer."""
    startup_wait_s: Annotated[float, Field(ge=0)] = 3
    """How long to wait for the engines. If none answers, the gateway exits."""
    wait_for_engines: bool = True
    """With `false`, it starts at once, and is not ready until an engine is."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or [`json`](metrics.md#logs)."""
    shutdown_grace_s: Annotated[float, Field(ge=0)] = 25
    """How long requests may run on after SIGTERM or SIGINT. Unless it is 0, paced answers get their rests on top."""
    accounting: AccountingSettings = AccountingSettings()
    models: Annotated[tuple[ModelConfig, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = [model.name for model in self.models]
        seen: dict[str, UpstreamConfig] = {}
        for model in self.models:
            if names.count(model.name) > 1:
                raise ValueError(f"two models are named {model.name!r}; give each its own name")
            if model.truncation.summary_model not in (None, *names) and ANY_MODEL not in names:
                raise ValueError(f"the summary_model of {model.name!r} must be one of: {', '.join(names)}")
            if len({upstream.engine for upstream in model.upstreams}) < len(model.upstreams):
                raise ValueError(f"model {model.name!r} lists an upstream twice; remove one")
            for upstream in model.upstreams:
                for identity in (upstream.engine, upstream.label):
                    if seen.setdefault(identity, upstream) != upstream:
                        raise ValueError(f"upstream {identity!r} is described in two ways; make them the same")
        return self


_FIXED = ("host", "port", "tls", "log_format")
_FIXED_IN_ACCOUNTING = (
    "ledger",
    "ledger_timeout_s",
    "fsync",
    "reservation_ttl_s",
    "meter_interval_s",
    "correction_half_life_s",
)


def reloaded(old: GatewayConfig, new: GatewayConfig) -> tuple[GatewayConfig, list[str]]:
    """The new config with the old values of the settings that need a restart, and which of those have changed."""

    def changed(before: Settings, after: Settings, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(before, name) for name in names if getattr(before, name) != getattr(after, name)}

    own, accounting = changed(old, new, _FIXED), changed(old.accounting, new.accounting, _FIXED_IN_ACCOUNTING)
    if old.accounting.ledger is None and new.accounting.needs_keys:
        raise InputError("Keys need the ledger, and opening one needs a restart.")
    config = new.model_copy(update=own | {"accounting": new.accounting.model_copy(update=accounting)})
    return config, [*own, *(f"accounting.{name}" for name in accounting)]
