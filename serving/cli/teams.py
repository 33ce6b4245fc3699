"""`sweetspot teams`."""

import time
from typing import Any

import click

from serving.cli.keys import CAPS_ANSWERS, finish
from serving.cli.ledger_options import ledger_and_json
from serving.cli.limit_options import LIMIT_COLUMNS, budget_text, changes, limit_cells, limit_options, removal_options
from serving.ledger import balances, keys
from serving.ledger.opening import opened
from sweetspot.cli.output import print_json, print_table, warn


@click.group("teams")
def command() -> None:
    """Set and list the limits that a team's keys share. `keys add --team` puts a key in a team."""


@command.command("set")
@click.argument("name")
@limit_options
@removal_options
@ledger_and_json
def set_(name: str, ledger: str, as_json: bool, **options: Any) -> None:
    """Change the limits that you name, and keep the rest. What its keys have spent in the period counts."""
    columns = changes(**options)
    with opened(ledger, writes=True) as database:
        row = keys.change_team(database, name, **columns)
        (count,) = (team["keys"] for team in database.read(balances.list_teams, time.time()) if team["name"] == name)
    caps = f" {CAPS_ANSWERS}" * (columns.get("budget_joules") is not None)
    message = f"The team {name!r} has {count} key{'s' * (count != 1)}. Its budget is {budget_text(row)}.{caps}"
    if not count:
        warn(f"no valid key is in the team {name!r}. `sweetspot teams list` shows the names.")
    finish(message, as_json, name, keys=count)


@command.command("list")
@ledger_and_json
def list_(ledger: str, as_json: bool) -> None:
    """List the teams, and what is left of their budgets."""
    with opened(ledger) as database, database.reading() as connection:
        listing = balances.list_teams(connection, time.time())
    if as_json:
        print_json({"teams": listing})
    elif not listing:
        click.echo("The ledger has no teams. `sweetspot keys add NAME --team TEAM` makes one.")
    else:
        rows = ((team["name"], str(team["keys"]), *limit_cells(team)) for team in listing)
        print_table(("name", "keys", *LIMIT_COLUMNS), rows, text_columns=1)
