"""The errors of fitted and derived profiles on the recorded runs: python -m benchmarks.accuracy"""

import json
from pathlib import Path

import numpy as np

from sweetspot import predict
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.regression import mape_percent
from sweetspot.fitting.runs import Run
from sweetspot.hardware.calibration import Measured, left_out_ratios
from sweetspot.hardware.derivation import derive_profile, load_calibration
from sweetspot.shipped import argonne_runs, measured_models
from sweetspot.traffic.estimate import estimate
from sweetspot.traffic.log import RequestLog

MEASUREMENTS = Path(__file__).parents[1] / "measurements"
ARGONNE_GPUS = {"a100": "a100-40gb", "h100": "h100", "gh200": MEASUREMENTS / "published/gh200.json"}
ARGONNE_MODELS = {"llama-2-7b": "llama-2-7b", "llama-3-8b": "llama-3.1-8b"}


def argonne_ratios() -> dict[tuple[str, str], list[tuple[float, float, bool]]]:
    """For each run: derived over published joules and seconds, and whether the range holds it.

    The wave is simulated, since the largest ones do not fit in the KV cache at once.
    """
    ratios: dict[tuple[str, str], list[tuple[float, float, bool]]] = {}
    for (gpu, model), runs in argonne_runs(MEASUREMENTS).items():
        profile = derive_profile(MEASUREMENTS / f"models/{ARGONNE_MODELS[model]}.json", ARGONNE_GPUS[gpu])
        for run in runs:
            columns = np.tile([[run.cell.input_tokens], [run.cell.output_tokens], [0], [0]], int(run.requests))
            result = estimate(RequestLog(*columns), profile)
            inside = result.low_joules <= run.energy_joules <= result.high_joules
            row = (result.energy_joules / run.energy_joules, result.span_s / run.duration_s, inside)
            ratios.setdefault((gpu, model), []).append(row)
    return ratios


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


def main() -> None:
    measured, calibration = measured_models(MEASUREMENTS), load_calibration()
    left_out = left_out_ratios(measured)
    print("MAPE in percent. Fitted: cross-validated. Derived: in-sample / with the model left out.")
    for each in measured:
        fit = fit_profile(each.runs, each.name, each.environment)
        pairs = zip(each.derived_ratios(calibration), left_out[each.name], strict=True)
        joules, seconds = (f"{mape_percent(seen):.1f} / {mape_percent(unseen):.1f}" for seen, unseen in pairs)
        forms = ", ".join(f"{form} {score.cv_mape_percent:.1f}" for form, score in fit.scores.items())
        print(
            f"{each.name}, {len(fit.profile.observations)} cells: {forms}, time {fit.time_score.cv_mape_percent:.1f}, "
            f"with real seconds {fit.ended_score.cv_mape_percent:.1f}, range {100 * fit.profile.relative_error:.1f} "
            f"holding {fit.range_coverage:.0%}; derived joules {joules}, seconds {seconds}"
        )
    show_long_prompts(next(each for each in measured if each.name == "llama-3.1-8b@h200-vllm"))

    sections = json.loads((MEASUREMENTS / "video/vllm_plugin_h200.json").read_text())["sections"]
    cost = derive_profile(MEASUREMENTS / "models/qwen2-7b.json", "h200").energy
    texts = [(map(int, name.split("/")[1:]), run) for name, run in sections.items() if name.startswith("text/")]
    ratios = [cost.request(*lengths, r["concurrency"]) * r["requests"] / r["energy_joules"] for lengths, r in texts]
    print(f"Qwen2-7B shape, derived: {mape_percent(np.array(ratios)):.1f}")
    lengths = [[64], [256], [1024], [4096]], [64, 256, 1024]
    for model in ("qwen2-7b", "llama-3.1-8b", "llama-3.2-1b", "gemma-2-9b"):
        profiles = derive_profile(MEASUREMENTS / f"models/{model}.json", "h100"), f"{model}@h100-trtllm"
        derived, published = (predict(*lengths, concurrency=1000, profile=each).energy_joules for each in profiles)
        print(f"{model}, derived against the paper's row: {mape_percent(derived / published):.0f}")
    argonne = argonne_ratios()
    for (gpu, model), rows in argonne.items():
        print(
            f"Argonne, {model} on {gpu}:", *(f"{joules - 1:+.0%} ({seconds - 1:+.0%} s)" for joules, seconds, _ in rows)
        )
    joules, seconds, inside = np.vstack(list(argonne.values())).T
    print(f"All: joules {mape_percent(joules):.1f}, seconds {mape_percent(seconds):.1f}, {inside.sum():.0f} in range")


if __name__ == "__main__":
    main()
