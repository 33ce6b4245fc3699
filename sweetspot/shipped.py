"""Building the shipped profiles from the data in `measurements/`: `make profiles`."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from sweetspot.cost import TERMS, Cost
from sweetspot.files import write_text
from sweetspot.fitting.environment import common_environment
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.regression import ratios
from sweetspot.fitting.runs import read_runs_csv
from sweetspot.hardware.calibration import Measured, calibrate
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.derivation import CALIBRATION_PATH, kv_capacity_tokens
from sweetspot.hardware.gpu import load_gpu
from sweetspot.profile import DEFAULT_PROFILE, FittedRange, Observation, Profile
from sweetspot.profile_file import SHIPPED, save_profile
from sweetspot.traffic.estimate import estimate
from sweetspot.traffic.log import read_request_log

PAPER_CONCURRENCY = 1000
_PAPER_LENGTHS = (64, 4096)
# The paper's mean MAPE of 1.79%, as the half-width that holds 90% of normal errors.
_PAPER_ERROR = 0.0179 * np.sqrt(np.pi / 2) * 1.645
_STEP_ERROR_FITTED, _STEP_ERROR_DERIVED = 0.2, 0.5
_H100_LIMIT_WATTS = 700
_H100_REFERENCE = "llama-3.1-8b@h100-vllm"
_PAPER = (
    "Coefficients from Table 5 of SweetSpot (Pizzini Cavagna et al., arXiv 2602.05695, CC BY 4.0): one H100, "
    "TensorRT-LLM, 1,000 requests at once. They were taken from a public secondary source, not from the paper itself."
)


def build(measurements: Path) -> list[Profile]:
    """Every shipped profile."""
    fitted = measured_models(measurements, _measured(measurements / "runs"))
    measured = {each.profile.name: _completed(each, fitted) for each in fitted}
    for folder in (measurements / "replay").iterdir():
        measured[folder.name] = _with_mixed_excess(measured[folder.name], folder)
    return [*measured.values(), *_published(measurements / "published", measured[_H100_REFERENCE])]


def measured_models(measurements: Path, profiles: Iterable[Profile]) -> list[Measured]:
    """The measured profiles, each with the shape and the GPU that its name gives."""
    return [
        Measured(load_shape(measurements / f"models/{model}.json"), load_gpu(rest.partition("-")[0]), profile)
        for profile in profiles
        if profile.source == "measured"
        for model, rest in [profile.name.split("@")]
    ]


def _measured(folder: Path) -> Iterator[Profile]:
    """Runs are in PROFILE.PART.csv. The parts of a profile are fitted together, and the last one describes it."""
    for name, group in groupby(sorted(folder.glob("*.csv")), key=lambda path: path.stem.rpartition(".")[0]):
        paths = list(group)
        runs = [run for path in paths for run in read_runs_csv(path)]
        yield fit_profile(runs, name, common_environment(paths)).profile


def _completed(measured: Measured, others: Iterable[Measured]) -> Profile:
    """With the KV capacity of the whole GPU, since a sweep may have had less, and with some idle power."""
    profile = replace(measured.profile, kv_capacity_tokens=kv_capacity_tokens(measured.shape, measured.gpu))
    if profile.idle_watts is not None:
        return profile
    twin = next(each.profile for each in others if each.shape == measured.shape and each.profile.idle_watts)
    return replace(
        profile,
        idle_watts=twin.idle_watts,
        provenance=f"{profile.provenance} Idle power was not measured, and is taken from {twin.name}.",
        warnings=(*profile.warnings, "idle_derived"),
    )


def _with_mixed_excess(profile: Profile, replay: Path) -> Profile:
    """A sweep's requests start together and are all alike. A recording of real arrivals shows what that leaves out."""
    log = read_request_log(replay / "requests.csv")
    plain, doubled = (estimate(log, replace(profile, mixed_excess=excess)) for excess in (0, 1))
    assert plain.total_joules and doubled.total_joules and plain.span_s
    times_s, joules = np.loadtxt(replay / "counter.csv", delimiter=",", skiprows=1).T
    counted = float(np.diff(np.interp([0, plain.span_s], times_s, joules))[0])
    excess = (counted - plain.total_joules) / (doubled.total_joules - plain.total_joules)
    return replace(profile, mixed_excess=round(excess, 3))


def _published(folder: Path, reference: Profile) -> Iterator[Profile]:
    with (folder / "sweetspot_table5.csv").open(newline="") as file:
        rows = {row["profile"]: row for row in csv.DictReader(file)}
    costs = {
        name: Cost(**{TERMS[k]: float(row[f"theta{k}"]) for k in range(6)}, included_step_share=1 / PAPER_CONCURRENCY)
        for name, row in rows.items()
    }
    argonne = read_runs_csv(folder / "argonne_llama-3-8b_h100_trtllm.csv")
    cells, joules = [run.cell for run in argonne], np.array([run.energy_joules / run.requests for run in argonne])
    without = ratios(costs[DEFAULT_PROFILE], cells, joules)
    per_joule = ratios(replace(costs[DEFAULT_PROFILE], step=1.0), cells, joules) - without
    step_joules = float(per_joule @ (1 - without) / (per_joule @ per_joule))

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
            provenance=f"{_PAPER} {step_origin} Times and idle power are derived from {_H100_REFERENCE}.",
            energy=energy,
            time=_derived_time(energy, reference),
            full_load=PAPER_CONCURRENCY,
            fitted_range=FittedRange(_PAPER_LENGTHS, _PAPER_LENGTHS, (1, PAPER_CONCURRENCY)),
            relative_error=float(_PAPER_ERROR),
            step_relative_error=_STEP_ERROR_FITTED if fitted else _STEP_ERROR_DERIVED,
            idle_watts=reference.idle_watts,
            model=row["model"],
            gpu="H100",
            engine="trtllm",
            warnings=("idle_derived",) if fitted else ("idle_derived", "step_term_derived"),
            observations=tuple(Observation(*c, j) for c, j in zip(cells, joules.tolist(), strict=True) if fitted),
        )


def _derived_time(energy: Cost, reference: Profile) -> Cost:
    """A full GPU runs at its power limit; reading the weights draws what it drew in the reference."""
    assert reference.time is not None
    busy = {term: getattr(energy, term) / _H100_LIMIT_WATTS for term in TERMS}
    busy["step"] = energy.step * reference.time.step / reference.energy.step
    return Cost(**busy, included_step_share=energy.included_step_share)


def main(measurements: Path) -> None:
    profiles = build(measurements)
    for profile in profiles:
        save_profile(profile, SHIPPED / f"{profile.name}.json")
    calibration = calibrate(measured_models(measurements, profiles))
    write_text(CALIBRATION_PATH, json.dumps(asdict(calibration), indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
