"""`sweetspot roofline`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from sweetspot.cli.options import ListOf, Number, chosen_layout, hardware_options, picture
from sweetspot.cli.output import figure, json_option, print_json, print_table, print_warnings, warn
from sweetspot.errors import InputError
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.roofline import roofline
from sweetspot.hardware.work import OperatingPoint
from sweetspot.model.prediction import MAX_TOKENS, predict
from sweetspot.model.profile_file import load_profile


@click.command("roofline")
@hardware_options
@click.option("--in", "input_tokens", type=click.IntRange(1, MAX_TOKENS), metavar="N", default=1024)
@click.option("--out", "output_tokens", type=click.IntRange(1, MAX_TOKENS), metavar="N", default=256)
@click.option("--concurrency", "loads", type=ListOf(Number(1, MAX_TOKENS)), default="1,8,32,128")
@click.option("--profile", metavar="NAME_OR_FILE", help="Take the times from this profile of the same model and GPU.")
@click.option("--plot", type=picture, help="Draw the roofline to a PNG, SVG or PDF.")
@json_option
def command(
    input_tokens: int,
    output_tokens: int,
    loads: list[float],
    profile: str | None,
    plot: Path | None,
    as_json: bool,
    **hardware: Any,
) -> None:
    """Show each phase's operational intensity, what bounds it, and how far it is from the ceiling."""
    layout, at = chosen_layout(**hardware), OperatingPoint(input_tokens, output_tokens)
    shape, sheet = layout.shape, layout.gpu
    timing = load_profile(profile) if profile else derive(layout, at)
    if timing.time is None:
        raise InputError(f"The profile {timing.name} has no times. Leave out --profile to derive them.")
    result = roofline(layout, at, loads, timing.time)
    if profile:
        described = f"{timing.name} describes {timing.model or 'an unnamed model'} on {timing.gpu or 'an unnamed GPU'}"
        most = timing.fitted_range.concurrency[1]
        if any(phase.share_of_ceiling > 1 for phase in result.phases if phase.concurrency <= most):
            raise InputError(
                f"{described}, and is faster than {shape.name} can be on the {sheet.name}. Choose another."
            )
        if timing.model != shape.name or sheet.name.split()[0] not in (timing.gpu or "").split():
            warn(f"{described}. Its times hold only if that is {shape.name} on the {sheet.name}.")
    source = "measured" if timing.source == "measured" else "derived"
    count = f"{layout.gpus} × " if layout.gpus > 1 else ""
    title = f"{shape.name} on {count}{sheet.name}, {input_tokens:,} in and {output_tokens:,} out"
    warnings = predict(input_tokens, output_tokens, concurrency=loads, profile=timing).warnings
    print_warnings(warnings, timing)
    if plot:
        from sweetspot.charts import draw_roofline

        draw_roofline(result, f"{title} ({source})", plot)
    if as_json:
        print_json(asdict(result) | {"profile": timing.name, "source": source, "warnings": warnings})
        return
    ceilings = f"{figure(result.peak_tflops, 'TFLOP/s')} and {figure(result.bandwidth_gb_s, 'GB/s')}"
    click.echo(
        f"{title}\nCeilings (published): {ceilings}; they meet at {figure(result.ridge_flops_per_byte)} FLOPs a byte.\n"
    )
    print_table(
        ["phase", "bound by", "in flight", "FLOPs a byte", "ceiling TFLOP/s", f"TFLOP/s ({source})", "of the ceiling"],
        (
            [
                p.phase,
                p.bound,
                f"{p.concurrency:g}",
                *map(figure, (p.flops_per_byte, p.ceiling_tflops, p.achieved_tflops)),
                f"{p.share_of_ceiling:.0%}",
            ]
            for p in result.phases
        ),
        text_columns=2,
    )
