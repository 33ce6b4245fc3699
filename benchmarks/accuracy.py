"""The errors of fitted and derived profiles on the recorded runs: python -m benchmarks.accuracy"""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.factors import Measured, Ratios, left_out_ratios
from calibration.measurements import calibration_runs, published_runs, sweeps
from sweetspot import load_profile, predict
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.regression import mape_percent
from sweetspot.fitting.runs import Run, read_runs_csv
from sweetspot.hardware.derivation import derive, load_calibration
from sweetspot.hardware.layout import load_layout
from sweetspot.model.power import with_low_idle
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.estimate import estimate
from sweetspot.replay.log import RequestLog, read_request_log

MEASUREMENTS = Path(__file__).parents[1] / "measurements"
PERIOD_S, PERIODS = 20, 30
ARGONNE_GPUS = {"a100": "a100-40gb", "h100": "h100", "gh200": "gh200"}
ARGONNE_MODELS = {"llama-2-7b": "llama-2-7b", "llama-3-8b": "llama-3.1-8b"}


def argonne_ratios() -> dict[tuple[str, str], list[tuple[float, float, bool]]]:
    """For each run: derived over published joules and seconds, and whether the range holds it.

    The wave is simulated, since the largest ones do not fit in the KV cache at once.
    """
    ratios: dict[tuple[str, str], list[tuple[float, float, bool]]] = {}
    for (gpu, _, model), runs in published_runs(MEASUREMENTS, "argonne_trtllm").items():
        profile = derive(load_layout(MEASUREMENTS / f"models/{ARGONNE_MODELS[model]}.json", ARGONNE_GPUS[gpu]))
        for run in runs:
            columns = np.tile([[run.cell.input_tokens], [run.cell.output_tokens], [0], [0]], int(run.requests))
            result = estimate(RequestLog(*columns), Deployment(profile))
            inside = result.low_joules <= run.energy_joules <= result.high_joules
            row = (result.energy_joules / run.energy_joules, result.span_s / run.duration_s, inside)
            ratios.setdefault((gpu, model), []).append(row)
    return ratios


def trained_scores(runs: list[Measured], ratios: dict[str, Ratios]) -> dict[str, float]:
    """How derived profiles fare on the runs with trained weights and up to 128 requests in flight."""
    trained = [each for each in runs if not each.environment.random_weights]
    loads = np.array([run.cell.concurrency for each in trained for run in each.runs])
    joules, seconds, widening = np.hstack([ratios[each.name] for each in trained])[:, loads <= 128]
    top = 1 + load_calibration().relative_error + widening
    scores = {
        "runs": len(joules),
        "mape_percent": mape_percent(joules),
        "median_ratio": np.median(joules),
        "in_range": np.mean(np.maximum(joules, 1 / joules) <= top),
        "top_over_bottom": np.median(top**2),
        "time_mape_percent": mape_percent(seconds),
    }
    return {name: round(float(score), 2) for name, score in scores.items()}


def show_long_prompts(measured: Measured) -> None:
    def error(run: Run, runs: list[Run]) -> str:
        i, o, b, c = run.cell
        profile = fit_profile(runs, "", measured.environment).profile
        p = predict(i, o, concurrency=b, cached_tokens=c, profile=profile)
        ratio, width = p.energy_joules * run.requests / run.energy_joules, p.high_joules / p.energy_joules
        return f"{ratio - 1:+.1%} (range {width - 1:.0%})"

    short = [run for run in measured.runs if run.cell.input_tokens <= 4096]
    for run in measured.runs:
        if run not in short:
            others = [each for each in measured.runs if each is not run]
            errors = (error(run, list(runs)) for runs in (measured.runs, others, short))
            print("{}: in-sample {}, left out {}, from short prompts alone {}".format(run.cell, *errors))


def show_short_sweep() -> None:
    """The sweep's first 30 runs were made within --time-budget 90s."""
    sweep, grid = (read_runs_csv(MEASUREMENTS / f"runs/llama-3.1-8b@h200-vllm.{n}.csv") for n in ("sweep", "grid"))
    cost, seen = fit_profile(sweep[:30], "").profile.energy, {run.cell for run in sweep[:30]}
    ratios = [cost.request(*r.cell) * r.requests / r.energy_joules for r in sweep + grid if r.cell not in seen]
    print(f"A sweep of 90 s, on {len(ratios)} other runs: {mape_percent(np.array(ratios)):.1f}")


def show_recordings() -> None:
    """`estimate` against the counter: from each request's real times, and from one period's arrivals, repeated."""
    folder = MEASUREMENTS / "pacing/recordings"
    with (folder / "arms.csv").open() as file:
        for arm in csv.DictReader(file):
            name = f"{arm['clocks']}_{float(arm['requests_per_s']):g}rps_{arm['kind']}{arm['setting']}"
            if not (folder / f"{name}.requests.csv").exists():  # some runs kept only their watts
                continue
            profile = load_profile("llama-3.1-8b@h200-vllm")
            profile = with_low_idle(profile) if arm["clocks"] == "low-idle" else profile
            log = read_request_log(folder / f"{name}.requests.csv")
            times_s, joules, _ = np.loadtxt(folder / f"{name}.counter.csv", delimiter=",", skiprows=1).T
            ended = estimate(log, Deployment(profile))
            counted = np.diff(np.interp([0, ended.span_s], times_s, joules))[0]
            line = f"{name}: from real times {ended.total_joules / counted - 1:+.1%}"
            if arm["kind"] == "pace":
                first = np.flatnonzero(log.start_s < PERIOD_S - 0.01)
                starts_s = np.add.outer(PERIOD_S * np.arange(PERIODS), log.start_s[first]).ravel()
                arrivals = replace(log.select(np.tile(first, PERIODS)), start_s=starts_s, end_s=None)
                simulated = estimate(arrivals, Deployment(profile, pace_ms=float(arm["setting"])))
                line += f", from arrivals {simulated.total_joules / simulated.span_s / float(arm['watts']) - 1:+.1%}"
            print(line)


def main() -> None:
    runs, calibration = calibration_runs(MEASUREMENTS), load_calibration()
    measured, left_out = sweeps(MEASUREMENTS), left_out_ratios(runs)
    print("ML.ENERGY's runs with 8 to 128 requests in flight, each model left out in turn / in-sample:")
    in_sample = {each.name: each.derived_ratios(replace(calibration, relative_error=0)) for each in runs}
    for model in [
        None,
        *sorted({each.name.partition("@")[0] for each in runs if each.environment.random_weights is False}),
    ]:
        chosen = [each for each in runs if model in (None, each.name.partition("@")[0])]
        print(model or "all", *(trained_scores(chosen, ratios) for ratios in (left_out, in_sample)), sep="\n  ")
    print("MAPE in percent. Fitted: cross-validated. Derived: in-sample / with the model left out.")
    for each in measured:
        fit = fit_profile(each.runs, each.name, each.environment)
        pairs = zip(in_sample[each.name][:2], left_out[each.name][:2], strict=True)
        joules, seconds = (f"{mape_percent(seen):.1f} / {mape_percent(unseen):.1f}" for seen, unseen in pairs)
        forms = ", ".join(f"{form} {score.cv_mape_percent:.1f}" for form, score in fit.scores.items())
        print(
            f"{each.name}, {len(fit.profile.observations)} cells: {forms}, time {fit.time_cv_mape_percent:.1f}, "
            f"with real seconds {fit.ended_cv_mape_percent:.1f}, range {100 * fit.profile.relative_error:.1f} "
            f"holding {fit.range_coverage:.0%}; derived joules {joules}, seconds {seconds}"
        )
    show_short_sweep()
    show_long_prompts(next(each for each in measured if each.name == "llama-3.1-8b@h200-vllm"))

    sections = json.loads((MEASUREMENTS / "video/vllm_plugin_h200.json").read_text())["sections"]
    cost = derive(load_layout(MEASUREMENTS / "models/qwen2-7b.json", "h200")).energy
    texts = [(map(int, name.split("/")[1:]), run) for name, run in sections.items() if name.startswith("text/")]
    ratios = [cost.request(*lengths, r["concurrency"]) * r["requests"] / r["energy_joules"] for lengths, r in texts]
    print(f"Qwen2-7B shape, derived: {mape_percent(np.array(ratios)):.1f}")
    lengths = [[64], [256], [1024], [4096]], [64, 256, 1024]
    for model in ("qwen2-7b", "llama-3.1-8b", "llama-3.2-1b", "gemma-2-9b"):
        profiles = derive(load_layout(MEASUREMENTS / f"models/{model}.json", "h100")), f"{model}@h100-trtllm"
        derived, published = (predict(*lengths, concurrency=1000, profile=each).energy_joules for each in profiles)
        print(f"{model}, derived against the paper's row: {mape_percent(derived / published):.0f}")
    argonne = argonne_ratios()
    for (gpu, model), rows in argonne.items():
        print(
            f"Argonne, {model} on {gpu}:", *(f"{joules - 1:+.0%} ({seconds - 1:+.0%} s)" for joules, seconds, _ in rows)
        )
    joules, seconds, inside = np.vstack(list(argonne.values())).T
    print(f"All: joules {mape_percent(joules):.1f}, seconds {mape_percent(seconds):.1f}, {inside.sum():.0f} in range")
    show_recordings()


if __name__ == "__main__":
    main()
