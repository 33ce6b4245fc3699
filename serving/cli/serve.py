"""`sweetspot serve`."""

import logging
import signal
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from serving.cli.truncation_options import truncation_options
from sweetspot.cli.options import PACE_MS
from sweetspot.errors import InputError
from sweetspot.model.profile import DEFAULT_PROFILE
from sweetspot.model.profile_file import load_profile

if TYPE_CHECKING:
    from serving.config import GatewayConfig
    from serving.launch.command_line import CommandLine

_NOT_STARTED_YET = "http://127.0.0.1:1/v1"


@click.command()
@click.argument("engine_command", nargs=-1, metavar="[-- vllm serve MODEL [ITS FLAGS]]")
@click.option(
    "--upstream",
    multiple=True,
    metavar="URL",
    help="An engine's base URL, ending in /v1; repeat it for replicas.  [default: start the embedded engine]",
)
@click.option("--upstream-key-env", metavar="VARIABLE", help="The environment variable that holds the engine's key.")
@click.option("--launch", type=click.Choice(["vllm"]), help="Another way to write `-- vllm serve`, with --model.")
@click.option(
    "--model",
    metavar="ID_OR_FOLDER",
    help="The model to launch, or the embedded engine's.  [default there: SmolLM2-135M-Instruct]",
)
@click.option("--engine-args", metavar='"..."', help="More arguments for the launched engine.")
@click.option("--no-low-idle", is_flag=True, default=None, help="Let the launched engine keep top clocks while idle.")
@click.option("--pace-ms", type=PACE_MS, metavar="MS", help="The time between streamed tokens that is good enough.")
@click.option(
    "--unread-pace-ms",
    type=PACE_MS,
    metavar="MS",
    help="The pace of thinking, tool calls, structured output and answers that are not streamed.  [default: 0]",
)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="A YAML or JSON file; flags override it, and SIGHUP reads it again.",
)
@click.option("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="[default: 8080]")
@click.option("--cors-origin", "cors_origins", multiple=True, metavar="URL", help="A web page that may call it.")
@click.option("--wait-s", type=click.FloatRange(0), metavar="S", help="How long to wait for the engines.  [default: 3]")
@click.option("--no-wait", is_flag=True, default=None, help="Start even if no engine is up; /health says when one is.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]")
@click.option("--profile", metavar="NAME_OR_FILE", help=f"See `sweetspot profiles`.  [default: {DEFAULT_PROFILE}]")
@click.option("--tokenizer", metavar="ID_OR_FOLDER", help="[default: that of the model which the engine names]")
@truncation_options
@click.option(
    "--plan-concurrency",
    type=click.FloatRange(1),
    metavar="B",
    help="The load at which limits are priced.  [default: the profile's full load]",
)
@click.option("--video-model", metavar="NAME", help="Price and prune video parts as for this video model.")
@click.option(
    "--video-pruning",
    type=click.Choice(["frames", "plugin"]),
    help="Whether the gateway drops frames, or the engine's Sali-Cache plugin prunes.",
)
@click.option("--shadow", is_flag=True, default=None, help="Record what would be cut, and cut nothing.")
@click.option(
    "--ledger",
    metavar="FILE_OR_URL",
    envvar="SWEETSPOT_LEDGER",
    show_envvar=True,
    help="A SQLite file or a postgresql:// URL, for keys and usage.",
)
@click.option("--share-prefix-cache", is_flag=True, default=None, help="Let all teams use one prefix cache.")
@click.option(
    "--allow-anonymous", is_flag=True, default=None, help="Listen beyond loopback with a ledger that has no key."
)
@click.option("--require-keys", is_flag=True, default=None, help="Ask for a key even while the ledger has none.")
@click.option("--meter", multiple=True, metavar="SPEC", help="Such as nvml; one for each --upstream, in their order.")
def command(**flags: Any) -> None:
    """Run the OpenAI-compatible gateway. Every answer says what it cost in joules.

    After --, give the command with which you run vLLM. It is started with pacing and a meter, and the gateway takes its
    host, port and API key.
    """
    # Before the slow imports.
    signal.signal(signal.SIGHUP, lambda *_: logging.getLogger("sweetspot").warning("SIGHUP is ignored while starting."))
    from serving import launch
    from serving.logs import log_to_stderr
    from serving.server import claim_port, run

    flags = {name: value for name, value in flags.items() if value not in (None, ())}
    line = _engine_line(flags)
    config = _configured(flags, line)
    log_to_stderr(config.log_format)
    # While starting; the server has handlers of its own.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), claim_port(config.host, config.port) as listener, ExitStack() as stack:
        engine = None
        if line is not None:
            engine = stack.enter_context(launch.vllm(line, "no_low_idle" not in flags, config))
        elif _wants_embedded(flags):
            engine = stack.enter_context(launch.embedded(flags.get("model"), config))
        with_engine = engine.described_in if engine else lambda config: config
        front_end = engine.front_end if engine else {}
        run(with_engine(config), listener, lambda: with_engine(_configured(flags, line)), **front_end)


def _wants_embedded(flags: dict[str, Any]) -> bool:
    return flags.keys().isdisjoint(("upstream", "config", "launch", "engine_command"))


def _refuse(flags: dict[str, Any], reason: str, *names: str) -> None:
    if stray := next((name for name in names if name in flags), None):
        raise InputError(reason.format("--" + stray.replace("_", "-"), **flags))


def _engine_line(flags: dict[str, Any]) -> "CommandLine | None":
    """The engine that the flags ask to start, if they do."""
    from serving.launch.command_line import CommandLine

    if "engine_command" not in flags and "launch" not in flags:
        _refuse(flags, "{} needs --launch vllm, or a command after --.", "engine_args", "no_low_idle")
        return None
    _refuse(flags, "An engine that is started here takes no {}.", "upstream", "upstream_key_env")
    if "engine_command" in flags:
        _refuse(flags, "{} clashes with the command after --, which says it all.", "launch", "model", "engine_args")
        return CommandLine.wrapped(flags["engine_command"])
    if "model" not in flags:
        raise InputError("--launch needs --model.")
    return CommandLine.launched(flags["model"], flags.get("engine_args", ""))


def _configured(flags: dict[str, Any], line: "CommandLine | None") -> "GatewayConfig":
    """The file as it is now, under the flags."""
    from serving.config_file import read_config, validate

    fields = read_config(flags["config"]) if "config" in flags else {}
    if line is not None:
        fields = _for_launch(fields, flags, line)
    elif "model" in flags and not _wants_embedded(flags):
        raise InputError("--model is for the embedded engine or --launch. Leave it out, or --upstream and --config.")
    elif "models" in fields:
        clash = "{} clashes with the models in {config}. Set it there."
        _refuse(flags, clash, "upstream", "meter", "upstream_key_env")
    elif "upstream" in flags or _wants_embedded(flags):
        fields["models"] = [{"upstreams": _upstreams(flags)}]
    config = validate(_with_flags(fields, flags), str(flags.get("config", "the options")))
    for model in config.models:
        load_profile(model.profile)
    _refuse_open_gateway(config)
    return config


def _refuse_open_gateway(config: "GatewayConfig") -> None:
    """A mistyped ledger would be made anew with no keys, and would open the gateway to the whole network."""
    accounting = config.accounting
    if accounting.ledger is None or accounting.needs_keys or accounting.shared_keys or accounting.allow_anonymous:
        return
    from serving.ledger.opening import has_keys

    if not _is_loopback(config.host) and not has_keys(accounting.ledger, accounting.ledger_timeout_s):
        raise InputError(
            f"The ledger has no key, or does not exist, so anyone who can reach {config.host} could use this gateway. "
            "Check --ledger, and add a key with `sweetspot keys add`. To start without one, give --require-keys, which "
            "refuses everyone until then, or --allow-anonymous."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _for_launch(fields: dict[str, Any], flags: dict[str, Any], line: "CommandLine") -> dict[str, Any]:
    """The config, over what vLLM's own settings say, with a place in its one model for the engine that is to come."""
    from serving.vllm_plugin.paces import server_paces

    models, accounting = fields.get("models") or [{}], fields.get("accounting") or {}
    if not isinstance(models, list) or len(models) > 1 or not isinstance(models[0], dict) or "upstreams" in models[0]:
        raise InputError(f"With an engine to start, {flags['config']} may list one model, which has no upstreams.")
    if isinstance(accounting, dict):
        accounting = {"shared_keys": line.api_keys} | accounting
    upstream = {"url": _NOT_STARTED_YET, "meter": flags.get("meter", [None])[-1]}
    paces = dict(zip(("pace_ms", "unread_pace_ms"), server_paces(), strict=True))
    model = paces | models[0] | {"upstreams": [upstream]}
    return line.gateway_settings() | fields | {"accounting": accounting, "models": [model]}


def _upstreams(flags: dict[str, Any]) -> list[dict[str, Any]]:
    urls, key = flags.get("upstream", [_NOT_STARTED_YET]), flags.get("upstream_key_env")
    meters = flags.get("meter", [None] * len(urls))
    if len(meters) != len(urls):
        raise InputError(f"There are {len(meters)} --meter and {len(urls)} --upstream. Give one meter for each.")
    return [{"url": url, "meter": meter, "api_key_env": key} for url, meter in zip(urls, meters, strict=True)]


def _with_flags(fields: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Set each setting that has a flag of its name. A section that is no mapping is left for `validate` to report."""
    from serving.config import AccountingSettings, GatewayConfig, ModelConfig, TruncationConfig

    def override(section: Any, names: Iterable[str], prefix: str = "") -> Any:
        given = {name: flags[prefix + name] for name in names if prefix + name in flags}
        return (section or {}) | given if isinstance(section, dict | None) else section

    for model in fields["models"] if isinstance(fields.get("models"), list) else ():
        if isinstance(model, dict):
            model |= override({}, ModelConfig.model_fields)
            model["truncation"] = override(model.get("truncation"), TruncationConfig.model_fields)
            if "video_model" in flags or "video_pruning" in flags:
                model["video"] = override(model.get("video"), ("model", "pruning"), "video_")
    fields["accounting"] = override(fields.get("accounting"), AccountingSettings.model_fields)
    if "no_wait" in flags:
        fields["wait_for_engines"] = False
    if "wait_s" in flags:
        fields["startup_wait_s"] = flags["wait_s"]
    return dict(override(fields, GatewayConfig.model_fields))
