"""`sweetspot keys`."""

import time
from itertools import chain
from typing import Any

import click

from serving.cli.ledger_options import ledger_and_json
from serving.cli.limit_options import (
    LIMIT_COLUMNS,
    REMOVALS,
    budget_text,
    changes,
    limit_cells,
    limit_options,
    removal_options,
)
from serving.cli.truncation_options import truncation_options
from serving.ledger import balances, keys
from serving.ledger.opening import opened
from serving.ledger.records import KEY_CACHE_S, KEY_TRUNCATION
from sweetspot.cli.options import PACE_MS, combined
from sweetspot.cli.output import print_json, print_table, warn
from sweetspot.errors import InputError
from sweetspot.scheduling.settings import SchedulingSettings

CAPS_ANSWERS = (
    "A budget also caps answers: a request with no max_tokens gets at most 2,048 tokens (default_output_tokens), "
    "and fewer as the budget runs out."
)


_key_options = combined(
    limit_options,
    click.option("--deadline-s", type=float, help="How long the key's requests may be held, by default."),
    click.option(
        "--pace-ms", type=PACE_MS, help="The time between streamed tokens that is good enough; 0 is full speed."
    ),
    click.option("--unread-pace-ms", type=PACE_MS, help="The pace of tokens that nobody reads as they come."),
    click.option("--model", "models", multiple=True, metavar="NAME", help="A model that it may use.  [default: all]"),
    click.option(
        "--may-raise-priority/--no-raise-priority",
        default=None,
        help="Whether its requests may ask the engine to put them before others.  [default: no]",
    ),
    truncation_options,
)


@click.group("keys")
def command() -> None:
    """Add, list and revoke API keys and their budgets. Once a key exists, every /v1 route needs one."""


@command.command()
@click.argument("name")
@click.option("--team", help="The team that reports charge, and whose limits also apply.")
@click.option("--admin", is_flag=True, help="Let it see every key's usage and metrics.")
@click.option("--metrics-only", is_flag=True, help="Let it read all of /metrics, and do nothing else.")
@_key_options
@ledger_and_json
def add(name: str, ledger: str, as_json: bool, **options: Any) -> None:
    """Make a key and print its secret, which is shown only this once."""
    columns = dict.fromkeys(chain(*REMOVALS.values())) | {"may_raise_priority": False} | changes(**options)
    if columns["budget_joules"] is not None:
        columns["budget_period"] = options["per"] or "total"
    elif options["per"]:
        raise InputError(f"--per is {options['per']}, but there is no budget; add --budget, such as --budget 20Wh")
    if options["admin"] and options["metrics_only"]:
        raise InputError("both --admin and --metrics-only are given; give one")
    keys.check_names(name, options["team"])
    with opened(ledger, create=True) as database:
        secret = keys.add_key(database, name, **columns)
    _warn_of_deadline(options["deadline_s"])
    budget = "no budget." if columns["budget_joules"] is None else f"a budget of {budget_text(columns)}. {CAPS_ANSWERS}"
    finish(f"Added {name!r}, with {budget}", as_json, name, secret, **columns)


@command.command("list")
@ledger_and_json
def list_(ledger: str, as_json: bool) -> None:
    """List the keys, and what is left of their budgets."""
    with opened(ledger) as database, database.reading() as connection:
        now = time.time()
        listing, warnings = balances.list_keys(connection, now), balances.spending_warnings(connection, now)
    listing = [key | {"warnings": warnings[key["name"]]} for key in listing]
    if as_json:
        print_json({"keys": listing})
    elif not listing:
        click.echo("The ledger has no keys, so its gateways ask for none.")
    else:
        columns = ("name", "team", "status", *LIMIT_COLUMNS, "deadline", "pace", "unread pace", "models", "truncation")
        rows = list(map(_cells, listing))
        used = [index for index in range(len(columns)) if index < 3 or any(row[index] for row in rows)]
        print_table([columns[i] for i in used], ([row[i] for i in used] for row in rows), text_columns=3)
        if codes := sorted({code for key in listing for code in key["warnings"]}):
            click.echo(f"\n* Has requests with {' or '.join(codes)}: the profile may not describe the engine.")


@command.command()
@click.argument("name")
@click.option("--team", help="Move it to this team. What it has drawn so far stays with the old one.")
@_key_options
@removal_options
@click.option("--no-team", is_flag=True, help="Take it out of its team.")
@click.option("--no-deadline", is_flag=True, help="Remove the default deadline.")
@click.option("--no-pace", is_flag=True, help="Remove the pace, so that the model's applies.")
@click.option("--no-unread-pace", is_flag=True, help="Remove the unread pace, so that the model's applies.")
@click.option("--no-truncation", is_flag=True, help="Remove the limits and the strategy, so that the model's apply.")
@click.option("--all-models", is_flag=True, help="Let it use every model.")
@ledger_and_json
def update(name: str, ledger: str, as_json: bool, **options: Any) -> None:
    """Change the limits that you name, and keep the rest. What it has spent in the period still counts."""
    columns = changes(**options)
    with opened(ledger, writes=True) as database:
        row = keys.change_key(database, name, **columns)
    _warn_of_deadline(options["deadline_s"])
    finish(f"Updated {name!r}. Its budget is {budget_text(row)}.", as_json, name)


@command.command()
@click.argument("name")
@ledger_and_json
def rotate(name: str, ledger: str, as_json: bool) -> None:
    """Give a key, even a revoked one, a new secret. Its budget and history stay."""
    with opened(ledger, writes=True) as database:
        secret = keys.rotate_key(database, name)
    finish(f"The old secret of {name!r} no longer works.", as_json, name, secret)


@command.command()
@click.argument("name")
@ledger_and_json
def revoke(name: str, ledger: str, as_json: bool) -> None:
    """Stop a key from working. Its history stays."""
    with opened(ledger, writes=True) as database:
        keys.revoke_key(database, name)
    finish(f"Revoked {name!r}.", as_json, name, revoked=True)


def finish(message: str, as_json: bool, name: str, secret: str | None = None, **details: Any) -> None:
    time.sleep(KEY_CACHE_S)  # so that the change holds on every gateway by the time it is reported
    if as_json:
        print_json({**({"key": secret} if secret else {}), "name": name, **details})
        return
    click.echo(f"{message} Its secret is shown only this once:" if secret else message, err=True)
    if secret:
        click.echo(secret)


def _cells(key: dict[str, Any]) -> tuple[str, ...]:
    flags = {"revoked": key["revoked_at"], "admin": key["admin"], "metrics": key["metrics_only"], "active": True}
    return (
        key["name"],
        key["team"] or "",
        next(status for status, holds in flags.items() if holds) + ", priority" * key["may_raise_priority"],
        *limit_cells(key),
        "" if key["deadline_s"] is None else f"{key['deadline_s']:g} s",
        *("" if key[pace] is None else f"{key[pace]:g} ms" for pace in ("pace_ms", "unread_pace_ms")),
        ", ".join(key["models"] or ()),
        ", ".join(f"{setting} {key[setting]}" for setting in KEY_TRUNCATION if key[setting] is not None),
    )


def _warn_of_deadline(deadline_s: float | None) -> None:
    if deadline_s and deadline_s > (usual_s := SchedulingSettings().max_deadline_s):
        warn(
            f"No request is held longer than its model's max_deadline_s, which is {usual_s:g} s by default. "
            "If you raise that, raise the clients' timeouts too."
        )
