"""`sweetspot optimum`."""

from dataclasses import asdict

import click

from sweetspot.cli.options import cached_option, concurrency_option, input_option, profile_options
from sweetspot.cli.output import json_option, print_json, print_warnings
from sweetspot.cli.predict import print_request
from sweetspot.model.prediction import optimum
from sweetspot.model.profile import Profile


@click.command("optimum")
@input_option
@concurrency_option
@cached_option
@profile_options
@json_option
def command(input_tokens: int, concurrency: float | None, cached_tokens: int, profile: Profile, as_json: bool) -> None:
    """Find the output length with the fewest joules a token.

    A longer answer always costs more joules in all; the sweet spot is where each token costs least.
    """
    best = optimum(input_tokens, concurrency=concurrency, cached_tokens=cached_tokens, profile=profile)
    print_warnings(best.warnings, profile)
    if as_json:
        print_json(asdict(best))
        return
    click.echo(f"Sweet spot for {input_tokens:,} in: {best.output_tokens:,} out\n")
    print_request(best, profile, at_full_load=concurrency is None)
