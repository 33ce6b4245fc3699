"""`sweetspot keys`."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from serving.ledger import keys
from serving.ledger.budgets import PERIODS, Budget
from serving.ledger.database import opened
from serving.ledger.records import KEY_CACHE_S, KEY_TRUNCATION
from sweetspot.cli.options import PACE_MS
from sweetspot.cli.output import figure, json_option, print_json, print_table
from sweetspot.cli.truncation_options import truncation_options
from sweetspot.errors import InputError
from sweetspot.quantities import parse_joules

Command = TypeVar("Command", bound=Callable[..., Any])

ledger_option = click.option(
    "--ledger",
    required=True,
    envvar="SWEETSPOT_LEDGER",
    show_envvar=True,
    metavar="FILE_OR_URL",
    help="A SQLite file or a postgresql:// URL.",
)


def _limit_options(function: Command) -> Command:
    for option in (
        click.option("--pace-ms", type=PACE_MS, help="The time between tokens that is good enough; 0 is full speed."),
        click.option("--deadline-s", type=float, help="How long the key's requests may be held, by default."),
        click.option("--per", type=click.Choice(PERIODS), help="The budget's period, in UTC.  [default: total]"),
        click.option("--budget-joules", type=float, help="The budget in joules."),
        click.option("--budget", "amount", metavar="AMOUNT", help="The budget with its unit: 500J, 20Wh, 1.5kWh."),
    ):
        function = option(function)
    return function


@click.group("keys")
def command() -> None:
    """Add, list and revoke API keys and their budgets. Once a key exists, every /v1 route needs one."""


@command.command()
@click.argument("name")
@click.option("--team", help="The team that reports charge.")
@click.option("--admin", is_flag=True, help="Let it see every key's usage and metrics.")
@_limit_options
@truncation_options
@ledger_option
@json_option
def add(
    name: str,
    team: str | None,
    admin: bool,
    deadline_s: float | None,
    pace_ms: float | None,
    ledger: str,
    as_json: bool,
    **limit: Any,
) -> None:
    """Make a key and print its secret, which is shown only this once."""
    truncation = _truncation(limit)
    budget = _budget(**limit)
    keys.check_key(name, team, deadline_s)
    details: dict[str, Any] = {"team": team, "admin": admin, "deadline_s": deadline_s, "pace_ms": pace_ms}
    details |= truncation
    with opened(ledger, create=True) as database:
        secret = keys.add_key(database, name, budget=budget, **details)
    details |= {"budget_joules": budget and budget.joules, "budget_period": budget and budget.period}
    _finish(
        f"Added {name!r}, with {f'a budget of {budget}' if budget else 'no budget'}.", as_json, name, secret, **details
    )


@command.command("list")
@ledger_option
@json_option
def list_(ledger: str, as_json: bool) -> None:
    """List the keys, and what is left of their budgets."""
    with opened(ledger) as database, database.reading() as connection:
        now = time.time()
        listing, warnings = keys.list_keys(connection, now), keys.spending_warnings(connection, now)
    listing = [key | {"warnings": warnings[key["name"]]} for key in listing]
    if as_json:
        print_json({"keys": listing})
    elif not listing:
        click.echo("The ledger has no keys, so its gateways ask for none.")
    else:
        columns = ("name", "team", "status", "budget", "spent", "reserved", "resets", "deadline", "pace", "truncation")
        print_table(columns, map(_cells, listing), text_columns=3)
        if codes := sorted({code for key in listing for code in key["warnings"]}):
            click.echo(f"\n* Has requests with {' or '.join(codes)}: the profile may not describe the engine.")


@command.command()
@click.argument("name")
@_limit_options
@truncation_options
@click.option("--no-budget", is_flag=True, help="Remove the budget.")
@click.option("--no-deadline", is_flag=True, help="Remove the default deadline.")
@click.option("--no-pace", is_flag=True, help="Remove the pace, so that the model's applies.")
@click.option("--no-truncation", is_flag=True, help="Remove the limits and the strategy, so that the model's apply.")
@ledger_option
@json_option
def update(
    name: str,
    deadline_s: float | None,
    pace_ms: float | None,
    no_budget: bool,
    no_deadline: bool,
    no_pace: bool,
    no_truncation: bool,
    ledger: str,
    as_json: bool,
    **limit: Any,
) -> None:
    """Replace a key's budget, deadline, pace or truncation. What it has spent in the period still counts."""
    truncation = {setting: value for setting, value in _truncation(limit).items() if value is not None}
    budget = _budget(**limit)
    if (budget and no_budget) or (deadline_s is not None and no_deadline) or (pace_ms is not None and no_pace):
        raise InputError("a limit is both set and removed; drop --no-budget, --no-deadline or --no-pace")
    changes = keys.budget_columns(budget) if budget or no_budget else {}
    if deadline_s is not None or no_deadline:
        changes["deadline_s"] = deadline_s
    if pace_ms is not None or no_pace:
        changes["pace_ms"] = pace_ms
    changes |= (dict.fromkeys(KEY_TRUNCATION) if no_truncation else {}) | truncation
    if not changes:
        raise InputError("there is nothing to change; give a setting such as --budget, or its --no- form")
    with opened(ledger) as database:
        keys.change_key(database, name, **changes)
    _finish(f"Updated {name!r}{f': its budget is {budget}' if budget else ''}.", as_json, name)


@command.command()
@click.argument("name")
@ledger_option
@json_option
def rotate(name: str, ledger: str, as_json: bool) -> None:
    """Give a key, even a revoked one, a new secret. Its budget and history stay."""
    with opened(ledger) as database:
        secret = keys.rotate_key(database, name)
    _finish(f"The old secret of {name!r} no longer works.", as_json, name, secret)


@command.command()
@click.argument("name")
@ledger_option
@json_option
def revoke(name: str, ledger: str, as_json: bool) -> None:
    """Stop a key from working. Its history stays."""
    with opened(ledger) as database:
        keys.revoke_key(database, name)
    _finish(f"Revoked {name!r}.", as_json, name, revoked=True)


def _truncation(options: dict[str, Any]) -> dict[str, Any]:
    """Take its settings out of the options."""
    settings = {setting: options.pop(setting) for setting in KEY_TRUNCATION}
    for setting, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{setting.replace('_', '-')} is {value}; give a finite number")
    return settings


def _budget(amount: str | None, budget_joules: float | None, per: str | None) -> Budget | None:
    if amount is not None and budget_joules is not None:
        raise InputError("both --budget and --budget-joules are given; give one")
    joules = budget_joules if amount is None else parse_joules(amount)
    if joules is None and per is not None:
        raise InputError(f"--per is {per}, but there is no budget; add --budget, such as --budget 20Wh")
    return None if joules is None else Budget(joules, per or "total")


def _finish(message: str, as_json: bool, name: str, secret: str | None = None, **details: Any) -> None:
    time.sleep(KEY_CACHE_S)  # so that the change holds on every gateway by the time it is reported
    if as_json:
        print_json({**({"key": secret} if secret else {}), "name": name, **details})
        return
    click.echo(f"{message} Its secret is shown only this once:" if secret else message, err=True)
    if secret:
        click.echo(secret)


def _cells(key: dict[str, Any]) -> tuple[str, ...]:
    budgeted = key["budget_joules"] is not None
    return (
        key["name"],
        key["team"] or "",
        "revoked" if key["revoked_at"] else "admin" if key["admin"] else "active",
        str(Budget(key["budget_joules"], key["budget_period"])) if budgeted else "none",
        ("* " if key["warnings"] else "") + figure(key["spent_joules"], "J"),
        figure(key["reserved_joules"], "J") if budgeted else "",
        key["resets_at"] or "",
        "" if key["deadline_s"] is None else f"{key['deadline_s']:g} s",
        "" if key["pace_ms"] is None else f"{key['pace_ms']:g} ms",
        ", ".join(f"{setting} {key[setting]}" for setting in KEY_TRUNCATION if key[setting] is not None),
    )
