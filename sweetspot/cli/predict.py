"""`sweetspot predict`."""

from dataclasses import asdict
from functools import partial

import click

from sweetspot.cli.options import (
    TOKENS,
    cached_option,
    concurrency_option,
    input_option,
    pace_option,
    profile_options,
)
from sweetspot.cli.output import figure, json_option, print_json, print_rows, print_unfit, print_warnings
from sweetspot.model.prediction import Optimum, Prediction, optimum, predict
from sweetspot.model.profile import DEFAULT_PROFILE, Profile

_LOADS = (1, 4, 16, 64, 256)


@click.command("predict")
@input_option
@click.option("--out", "output_tokens", type=TOKENS, metavar="N", required=True, help="Output tokens.")
@concurrency_option
@cached_option
@pace_option
@profile_options
@json_option
def command(
    input_tokens: int,
    output_tokens: int,
    concurrency: float | None,
    cached_tokens: int,
    pace_ms: float,
    profile: Profile,
    as_json: bool,
) -> None:
    """Predict the GPU joules of one request.

    Without --concurrency, this also shows how they fall from one request in flight to full load.
    """
    at = partial(predict, input_tokens, output_tokens, cached_tokens=cached_tokens, pace_ms=pace_ms, profile=profile)
    p = at(concurrency=concurrency)
    print_warnings(p.warnings, profile)
    if as_json:
        print_json(asdict(p))
        return
    print_request(p, profile, at_full_load=concurrency is None)
    if concurrency is not None:
        return
    _print_loads([*(at(concurrency=load) for load in _LOADS if load < p.concurrency), p])
    best = optimum(input_tokens, cached_tokens=cached_tokens, profile=profile)
    if "no_sweet_spot" not in best.warnings:
        _print_sweet_spot(best)
    if profile.name == DEFAULT_PROFILE:
        click.echo(
            "\nThis is Llama-3.1-8B on an H100. For your own model and GPU, give a hub id or a config.json:\n"
            f"  sweetspot predict --in {input_tokens} --out {output_tokens} --model Qwen/Qwen3-32B --gpu h200"
        )


def print_request(p: Prediction[float], profile: Profile, *, at_full_load: bool) -> None:
    """Print one request's joules, their parts and its latency."""

    def share(joules: float) -> str:
        return f"{figure(joules, 'J')} ({joules / p.energy_joules:.0%})" if p.energy_joules else "0 J"

    print_unfit(profile)
    cached = f" ({p.cached_tokens:,} cached)" if p.cached_tokens else ""
    pace = f", a pace of {p.pace_ms:g} ms" if p.pace_ms else ""
    load = f"{p.concurrency:,g} in flight{', full load' if at_full_load else ''}{pace}"
    click.echo(f"{figure(p.energy_joules, 'J')} for {p.input_tokens:,} in{cached} and {p.output_tokens:,} out ({load})")
    print_rows(
        [
            ("range", f"{figure(p.low_joules)} to {figure(p.high_joules, 'J')}"),
            ("per output token", figure(p.joules_per_output_token, "J") if p.output_tokens else "no output"),
            ("prefill", share(p.prefill_joules)),
            ("decode", share(p.decode_joules)),
            ("in watt-hours", figure(p.energy_wh, "Wh")),
            ("alone on the GPU", figure(p.alone_joules, "J")),
            *([("idle during rests", figure(p.idle_joules, "J"))] if p.pace_ms else []),
            ("latency", figure(p.latency_s, "s") + (" (derived)" if p.source == "published" else "")),
            ("profile", f"{p.profile} ({p.source})"),
        ]
    )
    if p.pace_ms:
        click.echo("A pace saves energy by putting more requests in flight. `sweetspot simulate` shows how many.")


def _print_loads(loads: list[Prediction[float]]) -> None:
    """Print the joules and the latency at each load. A table by Rich would double the time to start."""
    unfit = "the weights do not fit" if "weights_do_not_fit" in loads[0].warnings else "the KV cache does not fit"
    notes = {"exceeds_memory": unfit, "step_term_derived": "derived"}
    click.echo("\nRequests in flight share each step, so the same request costs more on a lightly loaded server:")
    rows = [("in flight", "energy", "latency", "")]
    for p in loads:
        note = ", ".join(text for code, text in notes.items() if code in p.warnings)
        rows.append((f"{p.concurrency:,g}", figure(p.energy_joules, "J"), figure(p.latency_s, "s"), note))
    print_rows(rows, ">>><")


def _print_sweet_spot(best: Optimum) -> None:
    beyond = " That is beyond the profile's fitted lengths." if "output_out_of_range" in best.warnings else ""
    click.echo(
        f"\nThe sweet spot: at full load, an output token costs least in an answer of {best.output_tokens:,} tokens, "
        f"{figure(best.joules_per_output_token, 'J')}.{beyond}"
    )
