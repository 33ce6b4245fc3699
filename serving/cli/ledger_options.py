"""The options that name a ledger, a period of it, and what turns its joules into cost and CO2e."""

from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from serving.config import AccountingSettings
from serving.config_file import load_config
from sweetspot.cli.options import Command, combined, factor_options
from sweetspot.cli.output import json_option
from sweetspot.errors import InputError
from sweetspot.footprint import Factors

FACTORS = ("pue", "grid_gco2e_per_kwh", "price_per_kwh")
_ledger_option = partial(
    click.option,
    "--ledger",
    metavar="FILE_OR_URL",
    envvar="SWEETSPOT_LEDGER",
    show_envvar=True,
    help="A SQLite file or a postgresql:// URL.",
)
ledger_and_json = combined(_ledger_option(required=True), json_option)
_options = combined(
    _ledger_option(),
    click.option("--config", type=click.Path(path_type=Path), help="The gateway's config, for its ledger and factors."),
    click.option("--since", metavar="YYYY-MM-DD", help="The first day, in UTC."),
    click.option("--until", metavar="YYYY-MM-DD", help="The last day, in UTC."),
    factor_options,
)


def factors_of(settings: AccountingSettings, given: dict[str, float | None]) -> Factors:
    """The factors that flags have `given`, or else the config's."""
    return Factors(**{name: getattr(settings, name) if each is None else each for name, each in given.items()})


def ledger_and_factors(command: Command) -> Command:
    """Give a command `ledger`, `since`, `until` and `factors`. Flags override the config."""

    @_options
    @wraps(command)
    def with_factors(ledger: str | None, config: Path | None, **arguments: Any) -> None:
        settings = load_config(config).accounting if config else AccountingSettings()
        factors = factors_of(settings, {name: arguments.pop(name) for name in FACTORS})
        if not (ledger := ledger or settings.ledger):
            raise InputError("Give --ledger, or a --config that names one.")
        command(ledger=ledger, factors=factors, **arguments)

    return with_factors
