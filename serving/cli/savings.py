"""`sweetspot savings`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from serving.cli.ledger_options import ledger_and_factors
from serving.ledger.opening import opened
from serving.ledger.scope import Scope
from serving.savings import WARNINGS, savings
from sweetspot.cli.options import Number
from sweetspot.cli.output import energy_figures, energy_rows, figure, json_option, print_json, print_rows, warn
from sweetspot.footprint import Factors
from sweetspot.model.profile_file import load_profile


@click.command("savings")
@ledger_and_factors
@click.option("--profile", metavar="NAME_OR_FILE", help="Replay with this profile.  [default: those in the ledger]")
@click.option(
    "--max-added-s",
    type=Number(0, 86_400),
    default=20.0,
    metavar="S",
    help="The most that a suggestion may add to the 95th percentile of the answers' times.",
)
@click.option(
    "--search-s", type=Number(0, 86_400), default=20.0, metavar="S", help="How long to search; 0 is not at all."
)
@json_option
def command(
    ledger: str,
    since: str | None,
    until: str | None,
    factors: Factors,
    profile: str | None,
    max_added_s: float,
    search_s: float,
    as_json: bool,
) -> None:
    """Show what a ledger's traffic saved against stock serving, and which settings would save more."""
    scope, chosen = Scope.of_days(since, until), None if profile is None else load_profile(profile)
    with opened(ledger) as database, database.reading() as connection:
        figures = savings(connection, scope, factors, max_added_s, search_s, chosen)
    for code in figures["warnings"]:
        warn(f"{WARNINGS[code]} [{code}]")
    if as_json:
        return print_json(figures)
    if not figures["requests"]:
        return click.echo("The ledger holds no served requests in this period, so there is nothing to compare.")
    since = f" since {figures['since'][:10]}" if figures["since"] else ""
    click.echo(f"{figures['requests']:,} request{'s' * (figures['requests'] != 1)}{since}")
    print_rows(_summary(figures))
    if search_s:
        _print_suggestions(figures)
    return click.echo(f"\n{figures['boundary']}.")


def _summary(f: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    energy = energy_figures(f["baseline_joules"])
    yield from energy_rows(f, energy)
    yield "source", f["energy_source"]
    yield "stock serving", f"{energy(f['baseline_joules'])} (simulated{', without idle' * (f['idle_joules'] is None)})"
    parts = {name.replace("_", " "): joules for name, joules in f["saved_joules_by"].items() if joules}
    if not parts:
        yield "saved", "nothing"
    else:
        saved, low, high = (energy(f[f"saved{part}_joules"]) for part in ("", "_low", "_high"))
        yield "saved", f"{saved}, or {f['saved_share'] or 0:.0%} (simulated; range {low} to {high})"
    yield from ((f"  by {name}", energy(joules)) for name, joules in parts.items())
    for label, name, unit, flag in (
        ("cost", "cost", "", "price-per-kwh"),
        ("CO2e", "co2e_grams", "g", "grid-gco2e-per-kwh"),
    ):
        spent, saved = (figure(f[whole][name], unit) for whole in ("total", "saved"))
        known = f"{spent}, and {saved} saved, at a PUE of {f['pue']:g}"
        yield label, f"unknown (give --{flag})" if f["total"][name] is None else known
    if older := f["first_release_requests"]:
        yield "older rows", f"{older:,} requests, whose holding and packing were not recorded"
    if 0 < f["replayed_requests"] < f["requests"]:
        yield "replayed", f"{f['replayed_requests']:,} of the requests"


def _print_suggestions(f: Mapping[str, Any]) -> None:
    if not f["suggestions"]:
        return click.echo(
            f"\nNo setting that was tried saves more while adding at most {f['max_added_s']:g} s to answers."
        )
    click.echo("\nWhat would save more on this traffic, each taken alone (simulated):")
    energy = energy_figures(f["baseline_joules"])
    for each in f["suggestions"]:
        first, median, tail = (
            f"{each[f'added_{n}_s']:+z.2f} s" for n in ("first_word_p95", "latency_p50", "latency_p95")
        )
        click.echo(
            f"\n  {each['setting']}  saves {energy(each['saved_joules'])} "
            f"({each['saved_share']:.0%} of {each['model']})\n"
            f"    Answers: {median} at the median, {tail} at the 95th percentile. First word: up to {first}.\n"
            f"    {each['how']}"
        )
    return None
