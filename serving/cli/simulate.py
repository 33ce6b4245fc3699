"""`sweetspot simulate`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from serving.cli.ledger_options import FACTORS, factors_of
from serving.config import AccountingSettings
from serving.config_file import load_config
from sweetspot.cli.log_options import log_options, max_batch_option, replicas_option, target_option
from sweetspot.cli.options import PACE_MS, ListOf, Number, choice_options, chosen_profile, factor_options, picture
from sweetspot.cli.output import (
    figure,
    json_option,
    percentiles,
    print_json,
    print_table,
    print_unfit,
    print_warnings,
    simulating,
    warn,
)
from sweetspot.errors import InputError
from sweetspot.footprint import Factors
from sweetspot.pacing import Paces
from sweetspot.replay import policies
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.fleet import FleetSimulator, target_ms
from sweetspot.replay.log import RequestLog
from sweetspot.replay.rates import Rates, rates_of
from sweetspot.replay.result import Row
from sweetspot.replay.run import arrivals
from sweetspot.replay.verdict import policy_rows, verdict
from sweetspot.scheduling.settings import SchedulingSettings

_PATH = click.Path(path_type=Path)
_USUAL_PACE_MS = 25.0
_MOST_REPLAYED = 200_000
_MOST_HOURS_SHOWN = 48
_SETTINGS = ("max_batch", "target_token_ms", "start_up_s", "spare_replicas")


@click.command("simulate")
@log_options
@click.option("--lengths", type=_PATH, help="A request log. LOG then has the columns start_s and requests_per_s.")
@click.option("--config", type=_PATH, help="The gateway's config file; --model then names one of its models.")
@choice_options
@replicas_option
@max_batch_option
@target_option
@click.option("--pace-ms", type=ListOf(PACE_MS), help="Times between streamed tokens to compare.")
@click.option("--unread-pace-ms", type=ListOf(PACE_MS), help="Paces to compare for the log's unread_tokens.")
@click.option("--deadlines", type=ListOf(Number(0, 86_400)), help="Seconds of holding to compare.")
@click.option("--flex-share", type=Number(0, 1), default=1.0, help="The share of requests that can wait.")
@click.option("--known-lengths", is_flag=True, help="Let the policies see output lengths, as an exact cap would.")
@click.option("--autoscale", is_flag=True, help="Also compare two autoscalers, with --replicas as the most.")
@click.option("--start-up-s", type=Number(0, 86_400), metavar="S", help="The time to start a replica.  [default: 300]")
@click.option("--spare-replicas", type=click.IntRange(0, 1000), metavar="N", help="Beyond the forecast.  [default: 0]")
@click.option("--price-per-gpu-hour", type=Number(0, 1e9), metavar="PRICE", help="In your currency.")
@factor_options
@click.option("--plot", type=picture, help="Draw joules, latency, load and replicas to a PNG, SVG or PDF.")
@json_option
def command(
    log: RequestLog,
    pace_ms: list[float] | None,
    unread_pace_ms: list[float] | None,
    deadlines: list[float] | None,
    flex_share: float,
    autoscale: bool,
    price_per_gpu_hour: float | None,
    plot: Path | None,
    as_json: bool,
    rates: Rates | None = None,
    **set_up: Any,
) -> None:
    """Say what pacing, packing, holding and scaling would save on some traffic, with no GPU.

    LOG has the columns input_tokens, output_tokens and start_s. Options override what --config says.
    With no pace, 25 ms is tried, unless a log comes with --config or with flags for holding or packing.
    """
    deployment, own, factors = _set_up(log, **set_up)
    profile, longest_s = deployment.profile, deployment.scheduling.max_deadline_s
    if deadlines and rates:
        raise InputError("--deadlines needs a request log, since holding depends on each arrival.")
    if deadlines and max(deadlines) > longest_s:
        warn(f"No request is held longer than max_deadline_s, which is {longest_s:g}.")
    specific = deadlines or flex_share < 1 or set_up["config"] or set_up["target_token_ms"]
    read_ms = pace_ms or [own.read_ms or (_USUAL_PACE_MS if rates or autoscale or not specific else 0.0)]
    paces = [Paces(read, unread) for read in read_ms for unread in unread_pace_ms or [own.unread_ms]]

    simulator = _simulator(log, rates, deployment, holding=bool(deadlines))
    hours = simulator.replicas_by_hour(policies.stock(deployment).deployment)
    needed = None if any(each["replicas"] is None for each in hours) else max(each["replicas"] or 1 for each in hours)
    if (rates or autoscale) and not (set_up["replicas"] or set_up["config"]):
        deployment = replace(deployment, replicas=needed or 1)
    chosen = [policies.stock(deployment), *policies.fixed(deployment, paces, balance=simulator.exact)]
    if simulator.exact and (deadlines or not (pace_ms or unread_pace_ms or autoscale or any(own))):
        chosen += policies.holding(simulator.log, deployment, deadlines or (), flex_share)
    chosen += policies.scaled(deployment, paces[0]) if autoscale else ()
    count = len(chosen)
    chosen += policies.smaller(deployment, needed, paces[0]) if needed else ()

    runs = [(policy, simulator.run(policy)) for policy in simulating(chosen)]
    rows, span_s = policy_rows(runs, factors, price_per_gpu_hour), max(run.end_s for _, run in runs)
    warnings = list(dict.fromkeys(code for _, run in runs[:count] for code in run.warnings))
    print_warnings(warnings, profile)
    requests, sentence = simulator.rates.requests, verdict(rows[:count], rows[count:])
    title = f"Simulated: {requests:,} requests over {figure(span_s, 's')}, {deployment.replicas} × {profile.name}"
    if as_json:
        setting = {"requests": requests, "every_request_replayed": simulator.exact, "span_s": span_s}
        setting |= {"replicas": deployment.replicas, "target_token_ms": target_ms(deployment), **asdict(factors)}
        figures = {"policies": rows[:count], "smaller_fleets": rows[count:], "hours": hours, "warnings": warnings}
        print_json({"source": "simulated", "profile": profile.name, **setting, **figures, "verdict": sentence})
    else:
        print_unfit(profile)
        click.echo(f"{title}\n")
        _print_policies(rows)
        if len(hours) <= _MOST_HOURS_SHOWN:
            click.echo(f"\nReplicas needed for a median of {target_ms(deployment):g} ms a token, with no holding:\n")
            sized = ([str(h["hour"]), f"{h['requests']:,}", str(h["replicas"] or "target out of reach")] for h in hours)
            print_table(["hour of the trace", "requests", "replicas"], sized, text_columns=0)
        click.echo(f"\n{sentence}")
    if plot:
        from sweetspot.charts import draw_policies

        fleets = {policy.name: run.on for policy, run in runs if policy.autoscaler or policy is chosen[0]}
        loads = simulator.rates.per_s / simulator.replica(chosen[count - 1].deployment).full_per_s
        draw_policies(rows, requests, {"load": loads, **fleets}, simulator.rates.span_s, title, plot)


def _simulator(log: RequestLog, rates: Rates | None, deployment: Deployment, *, holding: bool) -> FleetSimulator:
    if rates:
        return FleetSimulator(arrivals(log.at_rate(1)), rates, exact=False)
    log = arrivals(log)
    return FleetSimulator(log, rates_of(log, deployment.time), exact=holding or len(log) <= _MOST_REPLAYED)


def _set_up(
    log: RequestLog, config: Path | None, replicas: int | None, known_lengths: bool, **choice: Any
) -> tuple[Deployment, Paces, Factors]:
    settings, paces, accounting = SchedulingSettings(), Paces(), AccountingSettings()
    given = {name: value for name in _SETTINGS if (value := choice.pop(name)) is not None}
    factors = {name: choice.pop(name) for name in FACTORS}
    if config is not None:
        gateway, derived = load_config(config), choice["gpu"] is not None
        models, accounting = gateway.models, gateway.accounting
        matches = [each for each in models if choice["model"] in (None, each.name) or (derived and len(models) == 1)]
        if len(matches) != 1:
            raise InputError(f"{config}: choose a model with --model, from: {', '.join(m.name for m in models)}.")
        settings, paces = matches[0].scheduling, Paces(matches[0].pace_ms, matches[0].unread_pace_ms)
        replicas = replicas or len(matches[0].upstreams)
        if not derived:
            choice |= {"model": None, "profile": choice["profile"] or matches[0].profile}
    elif choice["model"] is not None and choice["gpu"] is None:
        raise InputError("--model needs --gpu, for a derived profile, or --config, to choose among its models.")
    profile = chosen_profile(log.typical_lengths(), **choice)
    deployment = Deployment(profile, replicas or 1, settings.model_copy(update=given), known_lengths=known_lengths)
    return deployment, paces, factors_of(accounting, factors)


def _print_policies(rows: list[Row]) -> None:
    without_idle = ", without idle" * (rows[0]["idle_joules"] is None)
    amounts = {"kwh": f"kWh{without_idle}", "gpu_hours": "GPU-hours", "cost_per_month": "cost a month"}
    amounts = {name: label for name, label in (amounts | {"co2e_grams": "g CO2e"}).items() if rows[0][name] is not None}
    times = {"first_word_p{}_s": "first word s", "latency_p{}_s": "latency s", "token_p{}_ms": "token ms"}
    print_table(
        ["policy", "energy ratio", *amounts.values(), "replicas used", *times.values(), "late"],
        (
            [
                each["policy"],
                f"{each['ratio']:.2f}",
                *(figure(each[name]) for name in amounts),
                str(each["replicas_used"]),
                *(percentiles(each[name.format(50)], each[name.format(95)]) for name in times),
                f"{each['late_share']:.1%}",
            ]
            for each in rows
        ),
    )
    click.echo("Times are the median / the 95th percentile, and include the time held.")
