"""`salicache serve`: `vllm serve` with the plugin turned on."""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from salicache.errors import InputError, UnsupportedModelError
from salicache.families import FAMILIES, model_geometry
from salicache.vllm.plugin import CPU_BACKEND, NVDEC_BACKEND
from salicache.vllm.settings import KEY, PluginSettings

_TRUST_FLAG = "--trust-request-mm-kwargs"
_BACKEND_VARIABLE = "VLLM_VIDEO_LOADER_BACKEND"


@click.command("serve", short_help="Serve a model in vLLM.", context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.option("--keep", type=float, help="Ceiling on the share of each video's tokens.  [default: 0.25]")
@click.option("--max-video-tokens", "max_tokens", type=click.IntRange(1), help="Ceiling on each video's tokens.")
@click.option("--kv-budget", metavar="SIZE", help="Ceiling on each video's KV cache, such as 64MiB.")
@click.option("--per-request", is_flag=True, default=None, help="Let a request set its own budget.")
@click.option(
    "--decoder",
    type=click.Choice(["auto", "cpu", "vllm"]),
    default="auto",
    help="salicache's decoder, with NVDEC where that can be used or on the CPU alone; or vLLM's own.",
)
@click.option("--dry-run", is_flag=True, help="Print the vLLM command and stop.")
@click.argument("vllm_arguments", nargs=-1, type=click.UNPROCESSED)
def command(model: str, decoder: str, dry_run: bool, vllm_arguments: tuple[str, ...], **given: Any) -> None:
    """Serve a LLaVA or Qwen-VL video MODEL in vLLM, with pruning. Other options go to `vllm serve`."""
    if model.startswith("-"):
        raise InputError(f"The model is {model!r}; give the model first, and vLLM's options after it.")
    settings = {name: value for name, value in given.items() if value is not None}
    arguments = serve_arguments(model, settings, vllm_arguments, decoder)
    if given["per_request"] and _has_trust_flag():
        arguments.append(_TRUST_FLAG)
    if dry_run:
        click.echo(shlex.join(["vllm", *arguments]))
        return
    _check_installation()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments])


def serve_arguments(model: str, settings: dict[str, Any], vllm_arguments: Sequence[str], decoder: str) -> list[str]:
    """The arguments of `vllm serve`. It keeps only the last of a repeated option, so ours join the user's."""
    geometry = model_geometry(model)
    family = FAMILIES[geometry.family]
    if family.vllm is None:
        runs = ", ".join(each.title for each in FAMILIES.values() if each.vllm)
        raise UnsupportedModelError(f"{model!r} is a {family.title} model; the vLLM plugin runs {runs}.")
    overrides, others = _taken("--hf-overrides", vllm_arguments)
    if dotted := next((each for each in others if each.replace("_", "-").startswith("--hf-overrides.")), None):
        raise InputError(f"{dotted} cannot be merged with the plugin's; give --hf-overrides one JSON object.")
    earlier = overrides.get(KEY, {})
    overrides[KEY] = earlier | settings if isinstance(earlier, dict) else earlier
    PluginSettings(overrides[KEY], geometry)  # refuses now what vLLM would take a minute to refuse
    overrides["architectures"] = [family.vllm.architecture]
    return ["serve", model, *_with_decoder(others, decoder), "--hf-overrides", json.dumps(overrides)]


def _with_decoder(arguments: list[str], decoder: str) -> list[str]:
    """Adds our video back end to vLLM's options, unless the user chose one in any of vLLM's ways."""
    media, others = _taken("--media-io-kwargs", arguments)
    video = media.setdefault("video", {})
    elsewhere = any(each.replace("_", "-").startswith(("--media-io-kwargs.", "--config")) for each in others)
    chosen = not isinstance(video, dict) or video.keys() & {"video_backend", "backend"} or os.getenv(_BACKEND_VARIABLE)
    if decoder == "vllm" or elsewhere or chosen or not importlib.util.find_spec("av"):
        return arguments
    from salicache.video import nvdec

    video["video_backend"] = NVDEC_BACKEND if decoder == "auto" and nvdec.library() else CPU_BACKEND
    return [*others, "--media-io-kwargs", json.dumps(media)]


def _taken(flag: str, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The JSON objects given for a flag, merged, and the other arguments."""
    merged: dict[str, Any] = {}
    others, rest = [], iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name.replace("_", "-") == flag:
            merged |= _json_object(flag, value if equals else next(rest, ""))
        else:
            others.append(argument)
    return merged, others


def _json_object(flag: str, text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"{flag} is {text!r:.80}; give a JSON object.")


def _has_trust_flag() -> bool:
    """Whether vLLM has the flag without which newer versions refuse a request's `mm_processor_kwargs`."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        return True
    field = _TRUST_FLAG.strip("-").replace("-", "_").encode()
    return any(field in path.read_bytes() for path in Path(spec.origin).parent.glob("entrypoints/**/cli_args.py"))


def _check_installation() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(name="vllm")
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name=KEY):
        raise InputError('vLLM cannot find the plugin; in a clone of SweetSpot, run: pip install ".[vllm]"')
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and KEY not in allowed.split(","):
        raise InputError(f"VLLM_PLUGINS is {allowed!r}, which turns the plugin off; add {KEY} to it.")
