"""Reading the repository's `measurements/` folder, from which the shipped profiles and the calibration are built."""

import csv
import statistics
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from calibration.factors import Measured
from sweetspot.fitting.environment import Environment, common_environment
from sweetspot.fitting.runs import Run, read_runs_csv
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.gpu import load_gpu
from sweetspot.hardware.layout import Layout
from sweetspot.hardware.shape import ModelShape
from sweetspot.model.profile import Cell


def read_rows(path: Path) -> list[dict[str, str]]:
    """The rows of one of the folder's own CSV files, by heading."""
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def shape_of(measurements: Path, name: str) -> ModelShape:
    """The shape of the model that a profile's name begins with."""
    return load_shape(measurements / f"models/{name.partition('@')[0]}.json")


def idle_watts(measurements: Path, gpu: str, column: str) -> float | None:
    """A GPU's mean `idle_watts` or `low_idle_watts`, in whole watts, where it was measured apart from a sweep."""
    watts = [float(row[column]) for row in read_rows(measurements / "idle.csv") if row["gpu"] == gpu and row[column]]
    return round(statistics.fmean(watts)) if watts else None


def sweeps(measurements: Path, folders: Iterable[str] = ("runs", "calibration")) -> list[Measured]:
    """Our own runs, from files named MODEL@GPU-ENGINE.PART.csv. A name's parts go together; the last describes them."""
    measured = []
    files = sorted(path for folder in folders for path in (measurements / folder).glob("*.csv"))
    for name, group in groupby(files, key=lambda path: path.stem.rpartition(".")[0]):
        paths, gpu = list(group), load_gpu(name.partition("@")[2].partition("-")[0])
        runs = [run for path in paths for run in read_runs_csv(path)]
        measured.append(Measured(name, Layout(shape_of(measurements, name), gpu), runs, common_environment(paths)))
    return measured


def published_runs(measurements: Path, source: str) -> dict[tuple[str, int, str], list[Run]]:
    """The runs in a file of `published/`, by GPU, number of GPUs and model."""
    runs: dict[tuple[str, int, str], list[Run]] = {}
    for row in read_rows(measurements / f"published/{source}.csv"):
        cell = Cell(float(row["input_tokens"]), float(row["output_tokens"]), float(row["concurrency"]))
        run = Run(cell, cell.concurrency, cell.concurrency * float(row["joules_a_request"]), float(row["latency_s"]))
        runs.setdefault((row["gpu"], int(row.get("gpus", 1)), row["model"]), []).append(run)
    return runs


def calibration_runs(measurements: Path) -> list[Measured]:
    """All that derived profiles are calibrated on: our own sweeps, and ML.ENERGY's runs with trained weights."""
    measured, trained = sweeps(measurements), Environment(random_weights=False)
    for (gpu, gpus, model), runs in published_runs(measurements, "ml_energy_vllm").items():
        layout = Layout(shape_of(measurements, model), load_gpu(gpu), gpus)
        measured.append(Measured(f"{model}@{gpus}x{gpu}", layout, runs, trained))

    def with_idle(each: Measured) -> Measured:
        missing = (name for name in ("idle_watts", "low_idle_watts") if getattr(each.environment, name) is None)
        watts = {name: idle_watts(measurements, str(each.layout.gpu.key), name) for name in missing}
        return replace(each, environment=each.environment.model_copy(update=watts))

    return [with_idle(each) for each in measured]
