"""`sweetspot simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from serving.config import SchedulingSettings, load_config
from serving.simulation.comparison import Outcome, compare, packing, policies
from serving.simulation.replay import replay
from serving.simulation.sizing import MAX_REPLICAS, Hour, recommend
from sweetspot.cli.options import PACE_MS, ListOf, Number, idle_watts_option, low_idle_option, with_idle
from sweetspot.cli.output import figure, json_option, print_json, print_table, print_warnings, warn
from sweetspot.errors import InputError
from sweetspot.prediction import predict
from sweetspot.profile import DEFAULT_PROFILE, Profile
from sweetspot.profile_file import load_profile
from sweetspot.quantities import parse_seconds
from sweetspot.traffic.log import read_request_log

_PATH = click.Path(path_type=Path)


@click.command("simulate")
@click.argument("trace", type=_PATH)
@click.option("--config", type=_PATH, help="The gateway's config file: its profile, replicas and scheduling.")
@click.option("--model", help="Which of the config's models, if it has several.")
@click.option("--profile", metavar="NAME_OR_FILE", help="Use this profile instead.")
@click.option("--replicas", type=click.IntRange(1, MAX_REPLICAS), help="Use this many replicas instead.")
@click.option("--target-token-ms", type=Number(0.1, 1e6), help="Pack to this time a token instead.")
@idle_watts_option
@low_idle_option
@click.option("--pace-ms", type=ListOf(PACE_MS), help="Times between tokens to compare.")
@click.option("--deadlines", type=ListOf(Number(0, 86_400)), help="Seconds of holding to compare.")
@click.option("--flex-share", type=Number(0, 1), default=1.0, help="The share of requests that can wait.")
@click.option("--rate", type=Number(1e-3, 1e6), help="Replace the arrivals with random ones, this many a second.")
@click.option("--duration", metavar="1h", help="With --rate, repeat or cut the trace to fill this time.")
@click.option("--known-lengths", is_flag=True, help="Let the policies see output lengths, as an exact cap would.")
@click.option("--plot", type=_PATH, help="Draw joules against latency to a PNG, SVG or PDF.")
@json_option
def command(
    trace: Path,
    pace_ms: list[float] | None,
    deadlines: list[float] | None,
    flex_share: float,
    rate: float | None,
    duration: str | None,
    known_lengths: bool,
    plot: Path | None,
    as_json: bool,
    **set_up: Any,
) -> None:
    """Replay a request log through the gateway's scheduling policies, with no GPU.

    TRACE has the columns input_tokens, output_tokens and start_s, or those of Azure's traces.
    """
    if duration is not None and rate is None:
        raise InputError("--duration needs --rate.")
    if plot:
        from sweetspot.charts import check_path

        check_path(plot)
    profile, replicas, settings = _set_up(**set_up)
    log = read_request_log(trace)
    if rate is not None:
        log = log.at_rate(rate, None if duration is None else parse_seconds(duration, "--duration"))
    if deadlines and max(deadlines) > settings.max_deadline_s:
        warn(f"No request is held longer than max_deadline_s, which is {settings.max_deadline_s:g}.")

    console = Console(stderr=True)
    chosen = policies(log, settings, replicas, deadlines or (), flex_share, pace_ms or ())
    steps = track(chosen, "Simulating", console=console, transient=True, disable=not console.is_terminal)
    replays = {policy.name: replay(log, profile, replicas, policy, known_lengths) for policy in steps}
    span_s = max(each.end_s for each in replays.values())
    outcomes = compare(replays, replicas, span_s, profile)
    hours = recommend(log, profile, settings, known_lengths)

    busiest = max((each.concurrency for each in replays.values()), key=lambda loads: loads.max())
    warnings = predict(
        log.input_tokens, log.output_tokens, concurrency=busiest, cached_tokens=log.cached_tokens, profile=profile
    ).warnings
    # The simulated engines admit only what fits beside the rest, so only a request alone can be too large.
    if (log.input_tokens + log.output_tokens).max() <= (profile.kv_capacity_tokens or 0):
        warnings = [code for code in warnings if code != "exceeds_memory"]
    warnings += ["idle_unknown"] * (profile.idle_watts is None) + ["overloaded"] * (outcomes[0].first_token_p95_s > 60)
    warnings += ["idle_derived"] * ("idle_derived" in profile.warnings) + log.warnings()
    print_warnings(warnings)
    title = f"Simulated: {len(log):,} requests over {figure(span_s, 's')}, {replicas} × {profile.name}"
    target_ms = packing(settings).target_token_ms
    if as_json:
        setting = {"requests": len(log), "span_s": span_s, "replicas": replicas, "target_token_ms": target_ms}
        results = {"policies": [asdict(each) for each in outcomes], "hours": [asdict(each) for each in hours]}
        print_json({"source": "simulated", "profile": profile.name, **setting, **results, "warnings": warnings})
    else:
        click.echo(f"{title}\n")
        _print_outcomes(outcomes)
        click.echo(f"\nReplicas needed for a median of {target_ms:g} ms a token, with no holding:\n")
        _print_hours(hours)
    if plot:
        from serving.simulation.chart import draw

        draw(outcomes, len(log), title, plot)


def _set_up(
    config: Path | None,
    model: str | None,
    profile: str | None,
    replicas: int | None,
    target_token_ms: float | None,
    idle_watts: float | None,
    low_idle: bool,
) -> tuple[Profile, int, SchedulingSettings]:
    settings = SchedulingSettings()
    if config is not None:
        models = load_config(config).models
        matches = [each for each in models if model in (None, each.name)]
        if len(matches) != 1:
            raise InputError(f"{config}: choose a model with --model, from: {', '.join(m.name for m in models)}.")
        profile, settings = profile or matches[0].profile, matches[0].scheduling
        replicas = replicas or len(matches[0].upstreams)
    elif model is not None:
        raise InputError("--model chooses among the models of --config. Give that too, or use --profile.")
    if target_token_ms is not None:
        settings = settings.model_copy(update={"target_token_ms": target_token_ms})
    return with_idle(load_profile(profile or DEFAULT_PROFILE), idle_watts, low_idle), replicas or 1, settings


def _print_outcomes(outcomes: list[Outcome]) -> None:
    def pair(median: float, tail: float) -> str:
        return f"{figure(median)} / {figure(tail)}"

    print_table(
        [
            "policy",
            "requests' J",
            "idle J",
            "ratio" if outcomes[0].idle_joules is not None else "ratio without idle",
            "replicas used",
            "first token s",
            "latency s",
            "token ms",
        ],
        (
            [
                each.policy,
                figure(each.energy_joules),
                figure(each.idle_joules),
                f"{each.ratio:.2f}",
                str(each.replicas_used),
                pair(each.first_token_p50_s, each.first_token_p95_s),
                pair(each.latency_p50_s, each.latency_p95_s),
                pair(each.token_p50_ms, each.token_p95_ms),
            ]
            for each in outcomes
        ),
    )
    click.echo("Times are the median / the 95th percentile, and include the time held.")


def _print_hours(hours: list[Hour]) -> None:
    rows = ([str(each.hour), f"{each.requests:,}", str(each.replicas or "target out of reach")] for each in hours)
    print_table(["hour of the trace", "requests", "replicas"], rows, text_columns=0)
