"""The limits that keys and teams share, as options and as cells of a table."""

import math
from collections.abc import Mapping
from typing import Any

import click

from serving.ledger.budgets import PERIODS, Budget
from serving.ledger.records import KEY_TRUNCATION
from sweetspot.cli.options import combined
from sweetspot.cli.output import figure
from sweetspot.errors import InputError
from sweetspot.quantities import parse_joules

REMOVALS = {
    "no_budget": ("budget_joules", "budget_period", "budget_unit"),
    **{f"no_{name}": (name,) for name in ("requests_per_minute", "max_in_flight", "team")},
    "no_deadline": ("deadline_s",),
    "no_pace": ("pace_ms",),
    "no_unread_pace": ("unread_pace_ms",),
    "no_truncation": KEY_TRUNCATION,
    "all_models": ("models",),
}
"""The columns that each flag empties."""
LIMIT_COLUMNS = ("budget", "spent", "reserved", "resets", "rate")

_COUNT = click.IntRange(1, 10**9)
_UNITS = ("kJ", "MJ", "kWh", "MWh", "Wh", "J")


limit_options = combined(
    click.option("--budget", metavar="AMOUNT", help="The budget with its unit: 500J, 20Wh, 1.5kWh."),
    click.option("--budget-joules", type=float, help="The budget in joules."),
    click.option("--per", type=click.Choice(PERIODS), help="Its period, in UTC.  [default: as it was, or total]"),
    click.option("--requests-per-minute", type=_COUNT, metavar="N", help="In any 60 s, at each gateway."),
    click.option("--max-in-flight", type=_COUNT, metavar="N", help="Requests at once, at each gateway."),
)
_REMOVABLE = ("budget", "requests-per-minute", "max-in-flight")
removal_options = combined(*(click.option(f"--no-{n}", is_flag=True, help="Remove that limit.") for n in _REMOVABLE))


def changes(budget: str | None, per: str | None, **options: Any) -> dict[str, Any]:
    """The columns that a command's options set or empty. Any other option has the name of its column."""
    columns = {name: value for name, value in options.items() if name not in REMOVALS and value not in (None, ())}
    if budget is not None and "budget_joules" in columns:
        raise InputError("both --budget and --budget-joules are given; give one")
    if budget is not None or "budget_joules" in columns:
        columns["budget_joules"] = Budget(options["budget_joules"] if budget is None else parse_joules(budget)).joules
        columns["budget_unit"] = next(unit for unit in _UNITS if (budget or "J").strip().lower().endswith(unit.lower()))
    if per:
        columns["budget_period"] = per
    for name, value in columns.items():
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise InputError(f"--{name.replace('_', '-')} is {value:g}; give a finite number, 0 or more")
    for flag in filter(options.get, REMOVALS):
        if flag != "no_truncation" and columns.keys() & REMOVALS[flag]:  # that one goes with the settings to keep
            raise InputError(f"a limit is both set and removed; drop --{flag.replace('_', '-')}")
        columns = dict.fromkeys(REMOVALS[flag]) | columns
    if not columns:
        raise InputError("there is nothing to change; give a limit, such as --budget, or its --no- form")
    return columns


def budget_text(row: Mapping[Any, Any]) -> str:
    if row["budget_joules"] is None:
        return "none"
    unit, budget = row["budget_unit"] or "J", Budget(row["budget_joules"], row["budget_period"])
    return str(budget) if unit == "J" else f"{budget.joules / parse_joules(f'1{unit}'):.12g} {unit} = {budget}"


def limit_cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    rates = ((row["requests_per_minute"], "a minute"), (row["max_in_flight"], "at once"))
    return (
        budget_text(row),
        ("* " if row.get("warnings") else "") + figure(row["spent_joules"], "J"),
        "" if row["budget_joules"] is None else figure(row["reserved_joules"], "J"),
        row["resets_at"] or "",
        ", ".join(f"{count:,} {unit}" for count, unit in rates if count),
    )
