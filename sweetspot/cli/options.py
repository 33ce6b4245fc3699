"""Options that several commands share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sweetspot.errors import InputError
from sweetspot.model.power import with_low_idle
from sweetspot.model.prediction import MAX_TOKENS
from sweetspot.model.profile import DEFAULT_PROFILE, Profile
from sweetspot.model.profile_file import load_profile
from sweetspot.pacing import MAX_PACE_MS

if TYPE_CHECKING:
    from sweetspot.hardware.layout import Layout

Command = Callable[..., None]

_PARALLELISM = ("tensor_parallel", "data_parallel", "expert_parallel")
_CHOICE = ("profile", "model", "gpu", "weight_dtype", "kv_dtype", *_PARALLELISM, "idle_watts", "low_idle")


def picture(text: str) -> Path:
    """An option's type for a picture's path, which is checked before any long work."""
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw to {text}: its name must end in .png, .svg or .pdf")
    return Path(text)


class _Tokens(click.IntRange):
    name = "number of tokens"


class Number(click.FloatRange):
    """A range of numbers that also refuses NaN, which is neither below nor above it."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if number != number:
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class ListOf(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases of click
    """An option's type for a list of values between commas."""

    name = "A,B,..."

    def __init__(self, item: "click.ParamType[Any]") -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self._item.convert(item.strip(), param, ctx) for item in value.split(",")]


TOKENS = _Tokens(0, MAX_TOKENS)
PACE_MS = Number(0, MAX_PACE_MS)
_gpus_option = partial(click.option, type=click.IntRange(1, 1024), metavar="N")

input_option = click.option("--in", "input_tokens", type=TOKENS, metavar="N", required=True, help="Input tokens.")
cached_option = click.option(
    "--cached", "cached_tokens", type=TOKENS, metavar="N", default=0, help="Input tokens in the prefix cache."
)
concurrency_option = click.option(
    "--concurrency",
    type=Number(1, MAX_TOKENS),
    metavar="B",
    help="Requests in flight.  [default: the profile's full load]",
)
pace_option = click.option(
    "--pace-ms", type=PACE_MS, metavar="MS", default=0.0, help="Between tokens; 0 is full speed."
)
_profile_option = click.option(
    "--profile", metavar="NAME_OR_FILE", help=f"See `sweetspot profiles`.  [default: {DEFAULT_PROFILE}]"
)


def combined(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several options as one decorator."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


precision_options = combined(
    click.option("--weight-dtype", metavar="TYPE", help="Such as bf16, fp8 or int4.  [default: the config's]"),
    click.option("--kv-dtype", metavar="TYPE", help="Such as bf16 or fp8.  [default: the config's]"),
    _gpus_option("--tensor-parallel", "--tensor-parallel-size", "-tp", help="GPUs that share the model."),
)
idle_options = combined(
    click.option("--idle-watts", type=Number(0, 1e6), metavar="W", help="Idle power, of each GPU or of a --profile."),
    click.option("--low-idle", is_flag=True, help="The engine runs with low idle power."),
)
factor_options = combined(
    click.option("--pue", type=float, help="Facility energy over IT energy; scales cost and CO2e.  [default: 1]"),
    click.option("--grid-gco2e-per-kwh", type=float, help="The grid's carbon intensity. Without it CO2e is unknown."),
    click.option("--price-per-kwh", type=float, help="In your currency. Without it cost is unknown."),
)
hardware_options = combined(
    click.option("--model", metavar="ID_OR_CONFIG", help="A hub id, a config.json, or a folder that holds one."),
    click.option("--gpu", metavar="NAME_OR_FILE", help="Such as h100, a name from nvidia-smi, or a JSON file."),
    precision_options,
    _gpus_option("--data-parallel", "--data-parallel-size", "-dp", help="Ranks that share a mixture's experts."),
    click.option("--expert-parallel", "--enable-expert-parallel", is_flag=True, help="Each GPU holds whole experts."),
)
choice_options = combined(_profile_option, hardware_options, idle_options)
"""The arguments of `chosen_profile`."""


def with_idle(profile: Profile, idle_watts: float | None, low_idle: bool) -> Profile:
    """Apply `--idle-watts` and `--low-idle`. With both, the watts are those of low idle."""
    if idle_watts is not None and low_idle and profile.idle_watts is not None:
        profile = replace(profile, low_idle_watts=idle_watts)
    elif idle_watts is not None:
        warnings = tuple(code for code in profile.warnings if code != "idle_derived")
        return replace(profile, idle_watts=idle_watts, warnings=warnings)
    return with_low_idle(profile) if low_idle else profile


def profile_options(command: Command) -> Command:
    """Add `--profile`, or `--model` with `--gpu`, and the idle power; the command receives the resulting `profile`."""

    @choice_options
    @wraps(command)
    def with_profile(**arguments: Any) -> None:
        choice = {name: arguments.pop(name) for name in _CHOICE}
        if "log" in arguments:
            lengths = arguments["log"].typical_lengths()
        else:
            lengths = arguments.get("input_tokens"), arguments.get("output_tokens")
        command(profile=chosen_profile(lengths, **choice), **arguments)

    return with_profile


def chosen_profile(
    lengths: tuple[float | None, float | None],
    profile: str | None,
    idle_watts: float | None,
    low_idle: bool,
    **hardware: Any,
) -> Profile:
    """Load or derive the profile that the options name. A derived one is most exact near these `lengths`."""
    if all(value in (None, False) for value in hardware.values()):
        return with_idle(load_profile(DEFAULT_PROFILE if profile is None else profile), idle_watts, low_idle)
    if profile is not None:
        raise InputError("Give either --profile, or --model with --gpu, not both.")
    from sweetspot.hardware.derivation import derive
    from sweetspot.hardware.work import OperatingPoint

    layout = chosen_layout(**hardware)
    at = OperatingPoint(**{name: each for name, each in zip(OperatingPoint._fields, lengths, strict=True) if each})
    return with_idle(derive(layout, at), idle_watts and idle_watts * layout.gpus, low_idle)


def chosen_layout(model: str | None, gpu: str | None, **options: Any) -> "Layout":
    """The model and the GPUs that `hardware_options` name."""
    if model is None or gpu is None:
        raise InputError("Give both --model and --gpu, as in: --model config.json --gpu h100.")
    from sweetspot.hardware.layout import load_layout

    return load_layout(model, gpu, **{name: value for name, value in options.items() if value is not None})
