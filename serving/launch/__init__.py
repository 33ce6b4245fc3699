"""Starting an engine, which is the embedded one or a vLLM with pacing, and describing it to the gateway."""

import json
import math
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import click

import serving
import sweetspot
from serving.config import ANY_MODEL, GatewayConfig
from serving.errors import log
from serving.launch.command_line import CommandLine
from serving.launch.hardware import find_gpus, has_low_idle
from serving.launch.profiles import choose_profile
from serving.vllm_plugin.paces import FACTS_PATH_VARIABLE, LOW_IDLE_VARIABLE, PACE_VARIABLE, UNREAD_PACE_VARIABLE
from sweetspot import InputError, load_profile
from sweetspot.engines import EMBEDDED_MODEL, RunningEngine, engine_command, free_port, launch, start
from sweetspot.engines.request import Launch
from sweetspot.engines.vllm import runnable
from sweetspot.http import get
from sweetspot.model.profile_file import save_profile

_ENGINE_KEY, _FACTS_PATH = "SWEETSPOT_ENGINE_KEY", f"/{secrets.token_hex(16)}"


@dataclass(frozen=True, slots=True)
class Launched:
    """Settings that follow from the engine. Those that the operator gave come first."""

    upstreams: list[dict[str, Any]]
    """One for each rank."""
    model: dict[str, Any]
    max_batch: int
    cors_origins: tuple[str, ...] = ()
    front_end: dict[str, Any] = field(default_factory=dict)
    """How else vLLM would have met its clients, as arguments of `create_app`."""

    def described_in(self, config: GatewayConfig) -> GatewayConfig:
        (model,) = config.models
        (upstream,), scheduling = model.upstreams, model.scheduling
        given = model.model_fields_set - {"profile", "tokenizer"}  # the engine was started with those two
        settings = {name: value for name, value in self.model.items() if name not in given}
        if "max_batch" not in scheduling.model_fields_set:
            settings["scheduling"] = scheduling.model_copy(update={"max_batch": self.max_batch})
        meter = {"meter": upstream.meter} if upstream.meter else {}
        settings["upstreams"] = tuple(upstream.model_copy(update=each | meter) for each in self.upstreams)
        origins = config.cors_origins if "cors_origins" in config.model_fields_set else self.cors_origins
        return config.model_copy(update={"models": (model.model_copy(update=settings),), "cors_origins": origins})


@contextmanager
def embedded(model_id: str | None, config: GatewayConfig) -> Iterator[Launched]:
    """Start `transformers serve`, for trying things out."""
    (model,), model_id = config.models, model_id or EMBEDDED_MODEL
    click.echo(f"Starting the embedded engine with {model_id}; this takes a minute or so.", err=True)
    with launch("transformers", model_id) as engine:
        settings = {
            "upstream_model": engine.model,
            "tokenizer": model.tokenizer or model_id,
            "prefix_cache": False,  # it reports no cache hits, so none can be charged for or planned on
            "profile_matches": None if load_profile(model.profile).engine == "transformers" else False,
        }
        yield Launched([{"url": engine.url, "name": "embedded"}], settings, model.scheduling.max_batch)


@contextmanager
def vllm(line: CommandLine, low_idle: bool, config: GatewayConfig) -> Iterator[Launched]:
    """Start vLLM, and wait until it is ready. If it dies, this process is sent SIGTERM and the block ends in error."""
    # The gateway names the paces of each request.
    environment = {PACE_VARIABLE: "0", UNREAD_PACE_VARIABLE: "0", LOW_IDLE_VARIABLE: "1" if low_idle else "0"}
    environment[FACTS_PATH_VARIABLE] = _FACTS_PATH
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as the meter numbers them
    if "VLLM_PLUGINS" in os.environ:
        environment["VLLM_PLUGINS"] = os.environ["VLLM_PLUGINS"] + ",sweetspot"
    with tempfile.TemporaryDirectory(prefix="sweetspot-launch-") as folder:
        request = Launch(line.model or "", free_port(), False, config.models[0].tokenizer, Path(folder), line.words)
        _install_plugin(request.modules)
        if line.model is None:
            command = runnable(line.words)
        else:
            name = ("--served-model-name", Path(line.model).stem) * Path(line.model).is_file()
            command, _ = engine_command("vllm", replace(request, arguments=name + line.words))
        command += line.private_flags(request.port)
        log.info("Starting vLLM, which takes a few minutes. Its log follows.")
        # A large model may download for hours.
        starting = start("vllm", command, request, environment=environment, log=sys.stderr.buffer, timeout_s=math.inf)
        with starting as engine, _watched(engine):
            yield _describe(engine, line, low_idle, config, request.scratch)


def _install_plugin(folder: Path) -> None:
    """Have a vLLM with this folder on its path load the plugin, even if it is in another Python environment."""
    (record := folder / "sweetspot_launch-0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: sweetspot-launch\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nsweetspot = serving.vllm_plugin:register\n")
    for package in (serving, sweetspot):
        (folder / package.__name__).symlink_to(package.__path__[0])


def _describe(
    engine: RunningEngine, line: CommandLine, low_idle: bool, config: GatewayConfig, scratch: Path
) -> Launched:
    (model,) = config.models
    facts = _facts(engine, next(iter(line.api_keys), None))
    log.info("vLLM is ready at %s", engine.url)
    ranks = [find_gpus(facts, rank) for rank in range(facts["ranks"])]
    if len(ranks) > 1 and model.upstreams[0].meter:
        raise InputError("With data parallelism, each rank's GPUs are metered apart. Leave out --meter.")
    if "profile" in model.model_fields_set:
        profile, matches = load_profile(model.profile), model.profile_matches
    else:
        profile, matches = choose_profile(facts, ranks[0], scratch)
    save_profile(replace(profile, low_idle=low_idle and has_low_idle(ranks[0])), scratch / "profile.json")
    if line.api_keys:
        os.environ[_ENGINE_KEY] = line.api_keys[0]
    name = f"vllm@{socket.gethostname()}:{config.port}"  # the same after a restart, for what was learned
    upstreams = [
        {"url": engine.url, "name": name, "meter": gpus and gpus.meter}
        | ({"api_key_env": _ENGINE_KEY} if line.api_keys else {})
        | ({"name": f"{name}/{rank}", "data_parallel_rank": rank} if len(ranks) > 1 else {})
        for rank, gpus in enumerate(ranks)
    ]
    settings = {
        "profile": str(scratch / "profile.json"),
        "profile_matches": matches,
        "tokenizer": facts["tokenizer"],
        "prefix_cache": facts["prefix_cache"],
    }
    if model.name != ANY_MODEL:
        settings["upstream_model"] = facts["name"]
    origins = facts["cors_origins"] if line.model is None else ()  # whose default differs between vLLM's versions
    return Launched(upstreams, settings, facts["max_batch"], tuple(origins), facts["front_end"])


def _facts(engine: RunningEngine, key: str | None) -> dict[str, Any]:
    """What the plugin says of the engine, once it is clear that the engine lets the gateway in."""
    try:
        get(engine.url + "/models", key)
        return dict(json.loads(get(engine.url.removesuffix("/v1") + _FACTS_PATH, key)))
    except HTTPError as error:
        if error.code in (401, 403):
            raise InputError(
                f"vLLM answers the gateway with {error.code}. Its --middleware is sent no client's credentials, so "
                "check those in front of the gateway, or use --api-key or `sweetspot keys`."
            ) from None
        if error.url.endswith(_FACTS_PATH):
            raise InputError("vLLM did not load SweetSpot's plugin. Do not choose its Rust front end.") from None
        raise InputError(f"vLLM answers /v1/models with {error.code}, and the gateway needs that route.") from None


@contextmanager
def _watched(engine: RunningEngine) -> Iterator[None]:
    """End the gateway when its engine ends, so that whatever supervises it starts both again."""
    serving_now = threading.Event()
    serving_now.set()

    def watch() -> None:
        engine.process.wait()
        if serving_now.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="engine-watch", daemon=True).start()
    try:
        yield
    finally:
        serving_now.clear()
    if engine.process.poll() is not None:
        raise click.ClickException(f"vLLM stopped while serving. It said: {engine.last_words()}")
