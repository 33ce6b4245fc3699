"""`sweetspot ledger`."""

import time

import click

from serving.cli.ledger_options import ledger_and_json
from serving.ledger import retention
from serving.ledger.budgets import iso_time
from serving.ledger.opening import opened
from serving.ledger.schema import REVISION
from sweetspot.cli.output import print_json


@click.group("ledger")
def command() -> None:
    """Upgrade a ledger, or delete its old requests."""


@command.command()
@ledger_and_json
def upgrade(ledger: str, as_json: bool) -> None:
    """Bring a ledger to this release's schema, as `serve` does. Stop its older gateways first.

    A SQLite file is first copied to FILE.SCHEMA.bak. Back a PostgreSQL ledger up yourself.
    """
    with opened(ledger, upgrade=True) as database:
        retention.catch_up(database, 0)
    if as_json:
        return print_json({"schema": REVISION})
    return click.echo(f"The ledger {database.label} has schema {REVISION}.")


@command.command()
@click.option("--keep-days", type=click.IntRange(1), required=True, help="Keep today and this many days before it.")
@ledger_and_json
def prune(keep_days: int, ledger: str, as_json: bool) -> None:
    """Delete old requests while gateways run. Their totals stay, so no report, bill or budget changes."""
    with opened(ledger, writes=True) as database:
        deleted = retention.prune(database, keep_days, time.time())
        since = iso_time(database.read(retention.kept_since))
    if as_json:
        return print_json({"deleted_requests": deleted, "requests_kept_since": since})
    kept = f" `report --requests` and `savings` now begin on {since[:10]}." if since else ""
    return click.echo(f"Deleted {deleted:,} request{'s' * (deleted != 1)}.{kept}")
