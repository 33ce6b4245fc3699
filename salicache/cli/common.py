"""The options and the printing that the commands share."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from salicache.errors import InputError
from salicache.families import FAMILIES, model_geometry
from salicache.geometry import Geometry
from salicache.options import PRESETS, Options, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

_F = TypeVar("_F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[_F], _F]:
    def apply(function: _F) -> _F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def checked_geometry(model_name: str, options: Options) -> Geometry:
    """The model's geometry. Refuses an unsupported model or option before the weights are fetched."""
    geometry = model_geometry(model_name)
    FAMILIES[geometry.family].adapter.check(options)
    return geometry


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
partial_tower_option = click.option(
    "--partial-tower", is_flag=True, default=None, help="Recompute only the changed patches in the vision tower."
)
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


def frame_figures(video: Any, counts: Sequence[int], span: int) -> dict[str, Any]:
    """What `prune` and `ask` say of the frames. `counts` are of each group of `span` frames that share their tokens."""
    sizes = [min(span, len(video.frames) - start) for start in range(0, len(video.frames), span)]
    kept = [(count + size - 1 - at) // size for count, size in zip(counts, sizes, strict=True) for at in range(size)]
    return {"frames": len(kept), "timestamps_s": video.timestamps_s, "kept_per_frame": kept, "decoder": video.decoder}


def warn_of_context(positions: int, context: int) -> list[str]:
    if not 0 < context < positions:
        return []
    progress(
        f"Warning: the pruned prompt needs {positions:,} positions, which is past the model's context of {context:,}; "
        "use --frames auto, fewer --frames or a lower --keep."
    )
    return ["past_context"]


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.2f} MiB"


def print_savings(figures: Mapping[str, Any]) -> None:
    before, after = figures["kv_bytes_before"], figures["kv_bytes_after"]
    click.echo(f"  Visual tokens  {figures['tokens_before']:,} -> {figures['tokens_after']:,}")
    click.echo(
        f"  KV cache       {mebibytes(before)} at 16 bits -> {mebibytes(after)} as {figures['kv_dtype']}"
        f" ({before / after:.2f}x fewer bytes)"
    )
