"""The options and the printing that the commands share."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from salicache.errors import InputError
from salicache.options import PRESETS, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
LONGEST_SIDE = 1344  # frames are shrunk to this as they are decoded; no supported model looks closer

_F = TypeVar("_F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[_F], _F]:
    def apply(function: _F) -> _F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_size(value)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


json_option = click.option("--json", "as_json", is_flag=True, help="Write one JSON object to standard output.")
keep_option = click.option(
    "--keep", type=float, help="Ceiling on the share of visual tokens.  [default: 0.25, or the preset's]"
)
preset_option = click.option("--preset", type=click.Choice(list(PRESETS)), help="A named set of options.")
overlay_option = click.option(
    "--overlay",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Draw what is kept as a contact sheet (.png, .jpg) or a video (.mp4, .webm, .gif).",
)
budget_options = together(
    click.option("--kv-budget", metavar="SIZE", callback=size, help="Ceiling on the whole cache, such as 64MiB."),
    click.option("--token-budget", type=click.IntRange(1), help="Ceiling on the whole cache, in tokens."),
)
model_options = together(
    click.option("--model", "model_name", default=DEFAULT_MODEL, metavar="HUB_ID", help="A Hub id or a folder."),
    click.option("--device", help="Such as cpu or cuda:0.  [default: a GPU if there is one]"),
    click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"),
)


def progress(message: str) -> None:
    click.echo(message, err=True)


def print_json(figures: Mapping[str, Any]) -> None:
    click.echo(json.dumps(figures, indent=2, allow_nan=False))


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.2f} MiB"


def print_savings(figures: Mapping[str, Any]) -> None:
    before, after = figures["kv_bytes_before"], figures["kv_bytes_after"]
    click.echo(f"  Visual tokens  {figures['tokens_before']:,} -> {figures['tokens_after']:,}")
    click.echo(
        f"  KV cache       {mebibytes(before)} at 16 bits -> {mebibytes(after)} as {figures['kv_dtype']}"
        f" ({before / after:.2f}x fewer bytes)"
    )
