"""`sweetspot fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from sweetspot.cli.options import ListOf, Number
from sweetspot.cli.output import figure, json_option, print_json, print_rows, print_table, warn
from sweetspot.errors import InputError
from sweetspot.fitting.environment import common_environment
from sweetspot.fitting.fit import Fit, fit_profile
from sweetspot.fitting.importers import read_runs
from sweetspot.profile_file import save_profile

_FORM_LABELS = {
    "linear": "linear baseline",
    "five_term": "the paper's five terms",
    "six_term": "the paper's six terms",
    "sweetspot": "this profile",
}
_POOR_FIT_PERCENT = 10
_PATH = click.Path(path_type=Path)


@click.command("fit")
@click.argument("files", nargs=-1, type=_PATH)
@click.option("-o", "--output", type=_PATH, help="Where to write the profile.")
@click.option("--name", help="The profile's name, by custom MODEL@GPU-ENGINE.  [default: the file's]")
@click.option("--idle-watts", type=Number(0, 1e6, min_open=True), help="Idle power with the model loaded.")
@click.option("--select", metavar="MODEL", help="The model to take from the paper's dataset.zip.")
@click.option("--power-log", type=_PATH, help="An nvidia-smi log that covers the results of vllm bench serve.")
@click.option("--power-gpus", type=ListOf(click.IntRange(0)), help="The indices that count in the power log.")
@click.option("--ledger", metavar="FILE_OR_URL", help="Fit to the metered traffic in a gateway's ledger instead.")
@click.option("--upstream", metavar="NAME", help="Whose traffic, if the ledger has several metered upstreams.")
@json_option
def command(
    files: tuple[Path, ...],
    output: Path | None,
    name: str | None,
    idle_watts: float | None,
    select: str | None,
    power_log: Path | None,
    power_gpus: list[int] | None,
    ledger: str | None,
    upstream: str | None,
    as_json: bool,
) -> None:
    """Fit a profile to measured runs, or to live traffic.

    FILES are CSV runs, the paper's dataset.zip, trtllm-bench reports or results of vllm bench serve.
    """
    if ledger is not None:
        if files or idle_watts or select or power_log:
            raise InputError("--ledger takes no FILES, --idle-watts, --select or --power-log. Leave them out.")
        from sweetspot.cli.fit_ledger import fit_ledger

        fit_ledger(ledger, upstream, name, output, as_json)
        return
    if not files or upstream is not None:
        raise InputError("Give FILES of measured runs, or --ledger. --upstream goes with --ledger.")
    runs = read_runs(files, select=select, power_log=power_log, gpus=power_gpus, warn=warn)
    environment = common_environment(files)
    if idle_watts:
        environment = environment.model_copy(update={"idle_watts": idle_watts})
    fit = fit_profile(runs, name or (output or files[0]).stem, environment)
    report(fit, output, as_json, {})


def report(fit: Fit, output: Path | None, as_json: bool, more: dict[str, Any]) -> None:
    """Save the profile and print how well it fits; `more` goes into the JSON."""
    profile, score = fit.profile, fit.scores["sweetspot"]
    if output:
        save_profile(profile, output)
    if profile.unidentified_terms:
        ranges = zip(profile.fitted_range._fields[:3], profile.fitted_range, strict=False)
        constant = " and ".join(name for name, (low, high) in ranges if low == high)
        warn(
            f"These runs cannot identify the terms {', '.join(profile.unidentified_terms)}. Trust the profile only "
            f"near them, or add runs with more values of {constant or 'lengths and concurrency'}. [term_unidentified]"
        )
    if score.cv_mape_percent > _POOR_FIT_PERCENT:
        warn(
            f"Held-out cells are off by {score.cv_mape_percent:.0f}%. Check that each run had the GPU to itself and a "
            "warm engine. A mixture of experts needs 12 or more cells, at four or more loads."
        )
    if as_json:
        baselines = {
            f"{form}_{key}": value
            for form, each in fit.scores.items()
            for key, value in asdict(each).items()
            if form != "sweetspot"
        }
        print_json(
            {"profile": profile.name, "rows": fit.rows, "cells": len(profile.observations), **asdict(score)}
            | baselines
            | {
                "worst_cv_percent": fit.worst_cv_percent,
                "time_cv_mape_percent": fit.time_score and fit.time_score.cv_mape_percent,
                "ended_cv_mape_percent": fit.ended_score and fit.ended_score.cv_mape_percent,
                "base_watts": profile.base_watts,
                "range_percent": 100 * profile.relative_error,
                "range_coverage": fit.range_coverage,
                "repeat_spread_percent": fit.repeat_spread_percent,
                "idle_watts": profile.idle_watts,
                "coefficients": asdict(profile.energy),
                "unidentified_terms": profile.unidentified_terms,
                "warnings": profile.warnings,
            }
            | more
        )
        return
    click.echo(f"{profile.name}: {fit.rows} runs of {len(profile.observations)} cells\n")
    print_table(
        ["form", "in-sample MAPE", "cross-validated MAPE"],
        ([_FORM_LABELS[form], f"{s.mape_percent:.2f}%", f"{s.cv_mape_percent:.2f}%"] for form, s in fit.scores.items()),
    )
    click.echo()
    time, ended, spread = fit.time_score, fit.ended_score, fit.repeat_spread_percent
    print_rows(
        [
            ("worst held-out run", f"{fit.worst_cv_percent:.1f}%"),
            ("range", f"±{profile.relative_error:.1%}, which held {fit.range_coverage:.0%} of held-out runs"),
            ("time", f"{time.cv_mape_percent:.2f}% cross-validated" if time else "not fitted: runs lack duration_s"),
            ("with real seconds", f"{ended.cv_mape_percent:.2f}% cross-validated" if ended else "not fitted"),
            *([("experts", f"a token reads {share:.1%} of them")] if (share := profile.energy.expert_share) else []),
            ("base power", figure(profile.base_watts, "W")),
            ("spread of repeats", "no repeats" if spread is None else f"{spread:.2f}%"),
            ("idle", figure(profile.idle_watts, "W")),
            ("written to", str(output) if output else "nowhere; give -o PROFILE.json"),
        ]
    )
