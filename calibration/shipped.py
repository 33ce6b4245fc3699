"""Building the shipped profiles from the data in `measurements/`: `make profiles`."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from calibration.factors import Measured, calibrate
from calibration.measurements import calibration_runs, idle_watts, published_runs, read_rows, shape_of, sweeps
from sweetspot.files import write_text
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.regression import ratios, solve
from sweetspot.fitting.runs import Run, read_runs_csv
from sweetspot.hardware.derivation import CALIBRATION_PATH
from sweetspot.hardware.gpu import load_gpu
from sweetspot.model.cost import TERMS, Cost
from sweetspot.model.profile import DEFAULT_PROFILE, FittedRange, Observation, Profile
from sweetspot.model.profile_file import SHIPPED, save_profile
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.estimate import estimate
from sweetspot.replay.log import read_request_log

PAPER_CONCURRENCY = 1000
_PAPER_LENGTHS = (64, 4096)
# The paper's mean MAPE of 1.79%, as the half-width that holds 90% of normal errors.
_PAPER_ERROR = 0.0179 * np.sqrt(np.pi / 2) * 1.645
_STEP_ERROR_FITTED, _STEP_ERROR_DERIVED = 0.2, 0.5
_H100_LIMIT_WATTS = 700
_TIMES_FROM, _IDLE_FROM = "llama-3.1-8b@h100-vllm", "llama-3.1-8b@h200-vllm"
_TIMES = f"Times are derived from {_TIMES_FROM}, and idle power from {_IDLE_FROM}."
_PAPER = (
    "Coefficients from Table 5 of SweetSpot (Pizzini Cavagna et al., arXiv 2602.05695, CC BY 4.0): one H100, "
    "TensorRT-LLM, 1,000 requests at once. They were taken from a public secondary source, not from the paper itself."
)


def build(measurements: Path) -> list[Profile]:
    """Every shipped profile."""
    measured = {each.name: _profile(each) for each in sweeps(measurements, ["runs"])}
    for folder in (measurements / "replay").iterdir():
        measured[folder.name] = _with_mixed_excess(measured[folder.name], folder)
    published = _published(measurements, measured[_IDLE_FROM].idle_watts)
    return [
        replace(each, low_idle_watts=idle_watts(measurements, str(load_gpu(str(each.gpu)).key), "low_idle_watts"))
        for each in [*measured.values(), *published]
    ]


def _profile(measured: Measured) -> Profile:
    """Fit a sweep. The profile gets the whole GPU's KV capacity, which the sweep may have lacked."""
    return replace(
        fit_profile(measured.runs, measured.name, measured.environment).profile,
        kv_capacity_tokens=measured.layout.kv_capacity_tokens(),
        context_tokens=measured.layout.shape.context_tokens,
    )


def _with_mixed_excess(profile: Profile, replay: Path) -> Profile:
    """Add the work that real arrivals cause, which a sweep's waves of like requests leave out, from a recording."""
    log = read_request_log(replay / "requests.csv")
    plain, doubled = (estimate(log, Deployment(replace(profile, mixed_excess=excess))) for excess in (0, 1))
    assert plain.total_joules and doubled.total_joules and plain.span_s
    times_s, joules = np.loadtxt(replay / "counter.csv", delimiter=",", skiprows=1).T
    counted = float(np.diff(np.interp([0, plain.span_s], times_s, joules))[0])
    excess = (counted - plain.total_joules) / (doubled.total_joules - plain.total_joules)
    return replace(profile, mixed_excess=round(excess, 3))


def _published(measurements: Path, idle: float | None) -> Iterator[Profile]:
    """The paper's rows, with the step term and the times that it does not give."""
    rows = {row["profile"]: row for row in read_rows(measurements / "published/sweetspot_table5.csv")}
    costs = {
        name: Cost(**{TERMS[k]: float(row[f"theta{k}"]) for k in range(6)}, included_step_share=1 / PAPER_CONCURRENCY)
        for name, row in rows.items()
    }
    argonne = published_runs(measurements, "argonne_trtllm")["h100", 1, "llama-3-8b"]
    cells, joules = [run.cell for run in argonne], np.array([run.energy_joules / run.requests for run in argonne])
    without = ratios(costs[DEFAULT_PROFILE], cells, joules)
    per_joule = ratios(replace(costs[DEFAULT_PROFILE], step=1.0), cells, joules) - without
    step_joules = float(per_joule @ (1 - without) / (per_joule @ per_joule))
    step_watts = _step_watts(read_runs_csv(measurements / f"runs/{_TIMES_FROM}.grid.csv"))

    for name, row in rows.items():
        fitted = name == DEFAULT_PROFILE
        size = int(row["parameters"]) / int(rows[DEFAULT_PROFILE]["parameters"])
        energy = replace(costs[name], step=step_joules * size)
        step_origin = (
            "The step term is fitted to four H100 TensorRT-LLM figures from Argonne's LLM-Inference-Bench."
            if fitted
            else f"The step term is derived: that of {DEFAULT_PROFILE}, scaled by the size of the weights."
        )
        yield Profile(
            name=name,
            source="published",
            provenance=f"{_PAPER} {step_origin} {_TIMES}",
            energy=energy,
            time=_derived_time(energy, step_watts),
            full_load=PAPER_CONCURRENCY,
            fitted_range=FittedRange(_PAPER_LENGTHS, _PAPER_LENGTHS, (1, PAPER_CONCURRENCY)),
            relative_error=float(_PAPER_ERROR),
            step_relative_error=_STEP_ERROR_FITTED if fitted else _STEP_ERROR_DERIVED,
            idle_watts=idle,
            context_tokens=shape_of(measurements, name).context_tokens,
            model=row["model"],
            gpu="H100",
            engine="trtllm",
            warnings=("idle_derived",) if fitted else ("idle_derived", "step_term_derived"),
            observations=tuple(Observation(*c, j) for c, j in zip(cells, joules.tolist(), strict=True) if fitted),
        )


def _step_watts(runs: Sequence[Run]) -> float:
    """The power while the weights are read, by the same eight terms that a published row has."""
    cells = [run.cell for run in runs]
    joules, seconds = np.array([(run.energy_joules, run.duration_s) for run in runs]).T / [run.requests for run in runs]
    return solve(cells, joules).step / solve(cells, seconds).step


def _derived_time(energy: Cost, step_watts: float) -> Cost:
    """The seconds of a published row, if the GPU runs at its power limit except while it reads the weights."""
    busy = {term: getattr(energy, term) / _H100_LIMIT_WATTS for term in TERMS}
    busy["step"] = energy.step / step_watts
    return Cost(**busy, included_step_share=energy.included_step_share)


def main(measurements: Path) -> None:
    """Write the profiles and the calibration into the package."""
    for profile in build(measurements):
        save_profile(profile, SHIPPED / f"{profile.name}.json")
    calibration = calibrate(calibration_runs(measurements))
    write_text(CALIBRATION_PATH, json.dumps(asdict(calibration), indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
