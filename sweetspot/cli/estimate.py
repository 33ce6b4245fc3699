"""`sweetspot estimate`."""

from dataclasses import asdict, replace
from pathlib import Path

import click

from sweetspot.cli.options import Number, idle_watts_option, low_idle_option, pace_option, profile_options, with_idle
from sweetspot.cli.output import figure, json_option, print_json, print_rows, print_warnings
from sweetspot.prediction import JOULES_PER_WH, MAX_TOKENS
from sweetspot.profile import Profile
from sweetspot.profile_file import load_profile
from sweetspot.traffic.batching import DEFAULT_MAX_BATCH
from sweetspot.traffic.estimate import Estimate, estimate, with_input_limit
from sweetspot.traffic.log import read_request_log

_LOADS = {"overlap": "from the log's start and end times", "simulated": "simulated from arrivals", "assumed": "assumed"}


@click.command("estimate")
@click.argument("requests", type=click.Path(path_type=Path))
@profile_options
@idle_watts_option
@low_idle_option
@pace_option
@click.option("--concurrency", type=Number(1, MAX_TOKENS), help="Price at this load, whatever the times.")
@click.option("--max-batch", type=click.IntRange(1), default=DEFAULT_MAX_BATCH, help="The simulated engine's limit.")
@click.option("--what-if-profile", metavar="NAME_OR_FILE", help="Show the difference with another profile.")
@click.option("--what-if-max-input-tokens", type=click.IntRange(1), help="Show the difference with prompts cut.")
@json_option
def command(
    requests: Path,
    profile: Profile,
    idle_watts: float | None,
    low_idle: bool,
    pace_ms: float,
    concurrency: float | None,
    max_batch: int,
    what_if_profile: str | None,
    what_if_max_input_tokens: int | None,
    as_json: bool,
) -> None:
    """Price a log of requests on one GPU.

    REQUESTS has the columns input_tokens and output_tokens, and perhaps cached_tokens, start_s and end_s.
    """
    profile = with_idle(profile, idle_watts, low_idle)
    other = profile if what_if_profile is None else load_profile(what_if_profile)
    log = read_request_log(requests)
    result = estimate(log, profile, concurrency, max_batch, pace_ms)
    print_warnings(result.warnings)
    figures = asdict(result)
    if not as_json:
        _print(f"{result.requests:,} requests", result)
    if what_if_profile is not None or what_if_max_input_tokens:
        # A change moves the end times too, so both sides are simulated from the same arrivals.
        arrivals = replace(log, end_s=None) if profile.time and other.time else log
        before = result if result.load != "overlap" else estimate(arrivals, profile, concurrency, max_batch, pace_ms)
        changed = with_input_limit(arrivals, what_if_max_input_tokens or MAX_TOKENS)
        after = estimate(changed, other, concurrency, max_batch, pace_ms)
        print_warnings(code for code in after.warnings if code not in result.warnings)
        difference = after.energy_joules - before.energy_joules
        cut = int((changed.input_tokens < log.input_tokens).sum())
        figures["what_if"] = asdict(after) | {
            "baseline_joules": before.energy_joules,
            "baseline_total_joules": before.total_joules,
            "difference_joules": difference,
            "requests_cut": cut,
        }
        if not as_json:
            _print(f"\nWhat if ({cut:,} prompts cut)" if what_if_max_input_tokens else "\nWhat if", after)
            share = f" ({difference / before.energy_joules:+.1%})" if before.energy_joules else ""
            click.echo(
                f"Difference: {figure(difference, 'J')}{share} from {figure(before.energy_joules, 'J')}", nl=False
            )
            click.echo(", both simulated from the arrivals." if before is not result else ".")
    if as_json:
        print_json(figures)


def _print(title: str, result: Estimate) -> None:
    click.echo(f"{title}: {figure(result.energy_joules, 'J')} ({figure(result.energy_joules / JOULES_PER_WH, 'Wh')})")
    print_rows(
        [
            ("range", f"{figure(result.low_joules)} to {figure(result.high_joules, 'J')}"),
            ("per request", figure(result.energy_joules / result.requests, "J")),
            ("idle", figure(result.idle_joules, "J")),
            ("with idle", figure(result.total_joules, "J")),
            ("span", figure(result.span_s, "s")),
            ("concurrency", f"{figure(result.mean_concurrency)} a step, {_LOADS[result.load]}"),
            ("profile", f"{result.profile} ({result.source})"),
        ]
    )
