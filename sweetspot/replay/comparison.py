"""Models and GPUs side by side, each sized for the same traffic and the same time a token."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, replace
from typing import NamedTuple

from sweetspot.footprint import JOULES_PER_KWH, Factors
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.gpu import Gpu
from sweetspot.hardware.layout import Layout, splits_that_fit
from sweetspot.hardware.shape import ModelShape
from sweetspot.hardware.work import OperatingPoint
from sweetspot.model.cost import weighted_sum
from sweetspot.model.profile import Profile, Source
from sweetspot.replay.deployment import MAX_REPLICAS, Deployment
from sweetspot.replay.estimate import Estimate, estimate
from sweetspot.replay.log import RequestLog
from sweetspot.replay.result import Row
from sweetspot.replay.sizing import fewest_replicas, lone_token_ms

_DAY_S = 86_400
_GPUS_IN_A_SERVER = 8
_DERIVED_IDLE_ERROR = 0.5  # a rule of thumb
_RANGED = ("kwh_per_day", "cost", "co2e_grams")


class Candidate(NamedTuple):
    """A model on one kind of GPU. Only a derived one knows its `parameters`."""

    model: str
    gpu: str
    source: Source
    parameters: int | None
    gpus_to_fit: int | None


def derived_candidate(
    shape: ModelShape, gpu: Gpu, log: RequestLog, tensor_parallel: int | None
) -> tuple[Candidate, list[Profile]]:
    """A config on a data sheet, and a profile for each split to try. A replica must hold the log's longest request."""
    longest = float((log.input_tokens + log.output_tokens).max())
    fitting = splits_that_fit(shape, gpu, min(longest, shape.context_tokens or longest))
    splits = [n for n in fitting if n <= max(_GPUS_IN_A_SERVER, 2 * fitting[0])]
    if tensor_parallel:
        splits = [tensor_parallel] if fitting and tensor_parallel >= fitting[0] else []
    candidate = Candidate(shape.name, gpu.key or gpu.name, "derived", shape.parameters, min(fitting, default=None))
    return candidate, [derive(Layout(shape, gpu, n), OperatingPoint(*log.typical_lengths())) for n in splits]


def profile_candidate(profile: Profile) -> tuple[Candidate, list[Profile]]:
    """A profile as it is, which is only tried if its weights fit."""
    fits = "weights_do_not_fit" not in profile.warnings
    least = profile.gpu_count if fits else profile.gpus_to_fit
    return Candidate(profile.name, profile.gpu or "unknown", profile.source, None, least), [profile] if fits else []


def compared(splits: Sequence[Deployment], log: RequestLog, target_token_ms: float, factors: Factors) -> Row:
    """The estimate on the fewest GPUs that meet the target. If none do, on those that come within twice their best.

    `splits` are one candidate's replicas of each size. Where none can serve the log, every figure is None.
    """
    best = _fewest_gpus(log, splits, target_token_ms)
    gpus_range = best and _gpus_range(best.gpus, splits, log, target_token_ms)
    if splits and not best:
        best = _fewest_gpus(log, splits[:1], 2 * max(lone_token_ms(log, splits[0]), splits[0].pace_ms or 0))
    if best:
        row = asdict(estimate(log, best))
    else:
        row = dict.fromkeys(each.name for each in fields(Estimate))
        row["warnings"] = ["overloaded" if splits else "weights_do_not_fit"]
    size = {"gpus": best and best.gpus, "gpus_range": gpus_range, "tensor_parallel": best and best.profile.gpu_count}
    return row | size | {"meets_target": gpus_range is not None} | _totals(row, factors)


def with_budget(rows: Sequence[Row], kwh_per_day: float | None) -> list[Row]:
    """Mark the model with the most parameters that meets the target within any budget, on its most frugal GPU."""

    def within(row: Row) -> bool | None:
        return None if kwh_per_day is None or row["kwh_per_day"] is None else row["kwh_per_day"] <= kwh_per_day

    fitting = [row for row in rows if within(row) and row["meets_target"] and row["parameters"]]
    best = max(fitting, key=lambda row: (row["parameters"], -row["kwh_per_day"]), default=None)
    return [row | {"within_budget": within(row), "largest_within_budget": row is best} for row in rows]


def short_name(model: str) -> str:
    """A model's name without its folders or its publisher."""
    return model.rstrip("/").rpartition("/")[2].rpartition("--")[2]


def _totals(row: Row, factors: Factors) -> Row:
    """The range of an estimate's `total_joules`, and with their ranges the kWh a day, the cost and the carbon."""
    totals: Row = dict.fromkeys(("low_joules", "high_joules", *_RANGED, *(f"{name}_range" for name in _RANGED)))
    if row["total_joules"] is None or not row["span_s"]:
        return totals
    spread = 1 + _DERIVED_IDLE_ERROR * ("idle_derived" in row["warnings"])
    low, high = row["low_joules"] + row["idle_joules"] / spread, row["high_joules"] + row["idle_joules"] * spread
    figures = [
        factors.footprint(joules) | {"kwh_per_day": joules / JOULES_PER_KWH * _DAY_S / row["span_s"]}
        for joules in (row["total_joules"], low, high)
    ]
    for name in _RANGED:
        middle, *ends = (each[name] for each in figures)
        if middle is not None:
            totals |= {name: middle, f"{name}_range": ends}
    return totals | {"low_joules": low, "high_joules": high}


def _fewest_gpus(
    log: RequestLog, splits: Iterable[Deployment], target_ms: float, exact: bool = True
) -> Deployment | None:
    """The split that meets the target on the fewest GPUs, with its replicas. An earlier one wins a tie."""
    best = None
    for split in splits:
        most = MAX_REPLICAS if best is None else (best.gpus - 1) // split.profile.gpu_count
        if replicas := fewest_replicas(log, split, target_ms, most, exact):
            best = replace(split, replicas=replicas)
    return best


def _gpus_range(gpus: int, splits: Sequence[Deployment], log: RequestLog, target_ms: float) -> tuple[int, int | None]:
    """The GPUs needed if each profile is quicker, or slower, by its range. None if the target may be out of reach."""

    def needed(power: int) -> int | None:
        scaled = []
        for split in splits:
            time = weighted_sum([(split.time, (1 + split.profile.relative_error) ** power)])
            scaled.append(replace(split, profile=replace(split.profile, time=time)))
        best = _fewest_gpus(log, scaled, target_ms, exact=False)
        return best.gpus if best else None

    quick, slow = gpus if gpus == splits[0].gpus else needed(-1), needed(1)
    return min(gpus, quick or gpus), max(gpus, slow) if slow else None
