"""`sweetspot compare`."""

import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import product
from pathlib import Path

import click

from sweetspot.cli.log_options import log_options, max_batch_option, target_option
from sweetspot.cli.options import (
    Number,
    factor_options,
    idle_options,
    pace_option,
    picture,
    precision_options,
    with_idle,
)
from sweetspot.cli.output import figure, json_option, percentiles, print_json, print_table, simulating, warn
from sweetspot.errors import InputError
from sweetspot.footprint import Factors
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.gpu import load_gpu
from sweetspot.model.profile_file import load_profile
from sweetspot.model.uncertainty import WARNINGS
from sweetspot.replay.comparison import compared, derived_candidate, profile_candidate, short_name, with_budget
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.log import RequestLog
from sweetspot.replay.result import Row
from sweetspot.replay.run import arrival_times, arrivals
from sweetspot.replay.sizing import default_target_ms
from sweetspot.scheduling.settings import DEFAULT_MAX_BATCH, SchedulingSettings

_LISTS = ("--model", "--gpu", "--profile")


class _ListsCommand(click.Command):
    """Reads `--gpu a b` as `--gpu a --gpu b`, once the log has been named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        words, option, has_log = list[str](), "", False
        for word in args:
            if words and words[-1] in valued:
                pass
            elif word.startswith("-"):
                option = word.partition("=")[0]
            elif has_log and option in _LISTS:
                words.append(option)
            else:
                has_log = True
            words.append(word)
        return super().parse_args(ctx, words)


@click.command("compare", cls=_ListsCommand)
@log_options
@click.option("--model", "models", multiple=True, metavar="ID_OR_CONFIG...", help="Hub ids, configs or their folders.")
@click.option("--gpu", "gpus", multiple=True, metavar="NAME_OR_FILE...", help="GPUs such as h100, or JSON files.")
@click.option("--profile", "profiles", multiple=True, metavar="NAME_OR_FILE...", help="Add a row for each profile.")
@precision_options
@idle_options
@pace_option
@target_option
@max_batch_option
@click.option("--budget-kwh-per-day", type=Number(0, 1e12), help="Mark the largest model whose GPUs stay within it.")
@factor_options
@click.option("--plot", type=picture, help="Draw the comparison to a PNG, SVG or PDF.")
@json_option
def command(
    log: RequestLog,
    models: tuple[str, ...],
    gpus: tuple[str, ...],
    profiles: tuple[str, ...],
    weight_dtype: str | None,
    kv_dtype: str | None,
    tensor_parallel: int | None,
    idle_watts: float | None,
    low_idle: bool,
    pace_ms: float,
    target_token_ms: float | None,
    max_batch: int | None,
    budget_kwh_per_day: float | None,
    plot: Path | None,
    as_json: bool,
    **given: float | None,
) -> None:
    """Size each model on each GPU for a log of requests, and compare their energy and latency.

    LOG has the columns input_tokens, output_tokens and start_s. The target is 30 ms a token unless you give one.
    """
    if bool(models) != bool(gpus) or not (models or profiles):
        raise InputError("Give models and GPUs to compare, as in: --model a.json b.json --gpu h100 h200.")
    log = arrivals(log)
    target_ms = target_token_ms or default_target_ms(pace_ms)
    if target_ms <= pace_ms:
        raise InputError(f"--target-token-ms is {target_ms:g}; it must be above the pace of {pace_ms:g} ms.")
    factors = Factors(**{name: value for name, value in given.items() if value is not None})
    scheduling = SchedulingSettings(max_batch=max_batch or DEFAULT_MAX_BATCH)

    shapes, sheets = [load_shape(each, weight_dtype, kv_dtype) for each in _items(models)], map(load_gpu, _items(gpus))
    candidates = [derived_candidate(*pair, log, tensor_parallel) for pair in product(shapes, sheets)]
    candidates += [profile_candidate(load_profile(each)) for each in _items(profiles)]
    rows = []
    for candidate, splits in simulating(candidates):
        deployments = []
        for profile in splits:
            watts = idle_watts and idle_watts * (profile.gpu_count if candidate.parameters else 1)
            deployments.append(Deployment(with_idle(profile, watts, low_idle), scheduling=scheduling, pace_ms=pace_ms))
        rows.append(compared(deployments, log, target_ms, factors) | candidate._asdict())
    rows = with_budget(rows, budget_kwh_per_day)

    codes = list(dict.fromkeys(code for row in rows for code in row["warnings"]))
    for code in codes:
        numbers = [str(number) for number, row in enumerate(rows, 1) if code in row["warnings"]]
        where = "" if len(numbers) == len(rows) else f"Row{'s' * (len(numbers) > 1)} {', '.join(numbers)}: "
        warn(f"{where}{WARNINGS.get(code, 'See the provenance of the profile.')} [{code}]")
    span_s = float(arrival_times(log).max())
    title = f"Simulated: {len(log):,} requests over {figure(span_s, 's')}, with a target of {target_ms:g} ms a token"
    if as_json:
        setting = {"requests": len(log), "span_s": span_s, "target_token_ms": target_ms, "pace_ms": pace_ms}
        setting |= {"budget_kwh_per_day": budget_kwh_per_day, **asdict(factors)}  # type: ignore[dict-item]
        print_json({"source": "simulated", **setting, "rows": rows, "warnings": codes})
    else:
        click.echo(f"{title}\n")
        _print(rows, budget_kwh_per_day)
    if plot:
        from sweetspot.charts import draw_comparison

        draw_comparison(rows, target_ms, budget_kwh_per_day, title, plot)


def _items(options: tuple[str, ...]) -> list[str]:
    """The values of a repeated option, each of which may also be a list between commas."""
    items = (item for each in options for item in ([each] if os.path.exists(each) else each.split(",")))  # noqa: PTH110
    return list(dict.fromkeys(item.strip() for item in items))


def _print(rows: list[Row], budget_kwh_per_day: float | None) -> None:
    columns: dict[str, Callable[[Row], str]] = {
        "model": lambda row: short_name(row["model"]),
        "GPU": lambda row: row["gpu"],
        "figures": lambda row: row["source"],
        "fits on": lambda row: str(row["gpus_to_fit"] or "none"),
        "GPUs needed": _gpus,
        "kJ with idle": lambda row: _ranged(row["total_joules"], (row["low_joules"], row["high_joules"]), 1e-3),
        "kWh a day": lambda row: _ranged(row["kwh_per_day"], row["kwh_per_day_range"]),
        "token ms": lambda row: percentiles(row["token_p50_ms"], row["token_p95_ms"]),
        "latency s": lambda row: percentiles(row["latency_p50_s"], row["latency_p95_s"]),
    }
    if any(row["cost"] is not None for row in rows):
        columns["cost"] = lambda row: _ranged(row["cost"], row["cost_range"])
    if any(row["co2e_grams"] is not None for row in rows):
        columns["g CO2e"] = lambda row: _ranged(row["co2e_grams"], row["co2e_grams_range"])
    cells = [
        [f"{number}{' *' * row['largest_within_budget']}", *(cell(row) for cell in columns.values())]
        for number, row in enumerate(rows, 1)
    ]
    print_table(["", *columns], cells, text_columns=4)
    click.echo("Ranges are under the figures. Times are the median / the 95th percentile.")
    if any((row["tensor_parallel"] or 1) > 1 for row in rows):
        click.echo("6 = 3 × 2 would mean three replicas, each split over two GPUs.")
    if budget_kwh_per_day is None:
        return
    budget = f"the target within {budget_kwh_per_day:g} kWh a day"
    if best := next((row for row in rows if row["largest_within_budget"]), None):
        choice = f"{short_name(best['model'])}, on {best['gpus']} × {best['gpu']}"
        doubt = " The top of its range is over the budget." * (max(best["kwh_per_day_range"]) > budget_kwh_per_day)
        click.echo(f"* The largest model that meets {budget} is {choice}.{doubt}")
    elif any(row["parameters"] for row in rows):
        click.echo(f"No --model meets {budget}.")
    for number, row in enumerate(rows, 1):
        if not row["parameters"]:  # a profile does not say how large its model is, so it cannot earn the star
            verdict = "meets" if row["meets_target"] and row["within_budget"] else "does not meet"
            unknown = row["meets_target"] and row["within_budget"] is None
            click.echo(f"Row {number} {'has no idle power, so it may not meet' if unknown else verdict} {budget}.")


def _gpus(row: Row) -> str:
    if row["gpus"] is None:
        return "does not fit" if "weights_do_not_fit" in row["warnings"] else "too many"
    gpus, split = row["gpus"], row["tensor_parallel"]
    count = str(gpus) if split == 1 else f"{gpus} = {gpus // split} × {split}"
    if row["gpus_range"] is None:
        return f"{count}\ntoo slow"
    least, most = row["gpus_range"]
    return count if least == most else f"{count}\n{least} or more" if most is None else f"{count}\n{least}–{most}"


def _ranged(value: float | None, ends: tuple[float | None, float | None] | None, scale: float = 1) -> str:
    if value is None or ends is None:
        return "unknown"
    return f"{figure(value * scale)}\n" + "–".join(figure(end and end * scale) for end in ends)
