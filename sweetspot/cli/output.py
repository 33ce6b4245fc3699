"""What the commands share in printing. Rich is imported only for a table or a progress bar."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from sweetspot.model.profile import Profile
from sweetspot.model.uncertainty import WARNINGS
from sweetspot.quantities import energy_unit

Step = TypeVar("Step")

json_option = click.option("--json", "as_json", is_flag=True, help="Write one JSON object to standard output.")
_MOST_FOLDED_ROWS = 200  # rich fits a table to the terminal, but takes seconds for thousands of rows


def print_json(figures: Mapping[str, Any]) -> None:
    """Write one strict JSON object."""
    click.echo(json.dumps(figures, indent=2, allow_nan=False))


def warn(message: str) -> None:
    """Write a warning to standard error."""
    click.echo(f"Warning: {message}", err=True)


def print_warnings(codes: Iterable[str], profile: Profile | None = None) -> None:
    """Explain each warning code on standard error, with the figures of the profile that raised it."""
    texts = {code: WARNINGS.get(code, "See the provenance of the profile.") for code in codes}
    if profile and "weights_do_not_fit" in texts:
        texts.pop("exceeds_memory", None)
        count = profile.gpus_to_fit
        texts["weights_do_not_fit"] += (
            f" They would fit on {count} GPUs ({profile.gpu}): give --tensor-parallel {count} alone. That is the"
            " least; the KV cache of a heavy load may need more, which `sweetspot compare` works out."
            if count
            else " No split among such GPUs holds them. Choose a GPU with more memory, or a smaller --weight-dtype."
        )
    if profile and "exceeds_context" in texts:
        texts["exceeds_context"] += f" The context is {profile.context_tokens:,} tokens, input and output together."
    for code, text in texts.items():
        warn(f"{text} [{code}]")


def print_unfit(profile: Profile) -> None:
    """Head the figures of a set-up that cannot run."""
    if "weights_do_not_fit" in profile.warnings:
        needed = f"need {profile.gpus_to_fit} GPUs in tensor parallel" if profile.gpus_to_fit else "need a larger GPU"
        click.echo(f"This cannot run: the weights do not fit, and {needed}. If the memory sufficed:")


def simulating(steps: Sequence[Step]) -> Iterable[Step]:
    """Go through the steps of a simulation, with a progress bar on a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(steps, "Simulating", console=console, transient=True, disable=not console.is_terminal)


def percentiles(median: float | None, tail: float | None, unit: str = "") -> str:
    """Write a median and a 95th percentile with their unit."""
    return "unknown" if median is None else f"{figure(median)} / {figure(tail, unit)}"


def figure(value: float | None, unit: str = "") -> str:
    """Write a number with three significant digits, or more before the point; an unknown value says so."""
    if value is None:
        return "unknown"
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f} {unit}".rstrip()


def energy_figures(largest_joules: float) -> Callable[[float | None], str]:
    """A function that writes joules in the one unit that suits a table whose amounts reach this size."""
    unit, unit_joules = energy_unit(largest_joules)
    return lambda joules: figure(joules and joules / unit_joules, unit)


def energy_rows(figures: Mapping[str, Any], energy: Callable[[float | None], str]) -> list[tuple[str, str]]:
    """The requests' own energy, idle and their total, as every command heads them."""
    labels = {"energy_joules": "requests' energy", "idle_joules": "idle", "total_joules": "total"}
    return [(label, energy(figures[name])) for name, label in labels.items()]


def print_rows(rows: Iterable[Sequence[str]], align: str = "<<", indent: str = "  ") -> None:
    """Print rows such as labels and their values in columns, each aligned left (<) or right (>). It needs no Rich."""
    rows = list(rows)
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    line = indent + "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=True))
    click.echo("\n".join(line.format(*row).rstrip() for row in rows))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print a table whose cells are plain text, never markup. Columns after `text_columns` are aligned right."""
    rows = list(rows)
    if len(rows) > _MOST_FOLDED_ROWS:
        print_rows([columns, *rows], ("<" * text_columns).ljust(len(columns), ">"), indent="")
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)
