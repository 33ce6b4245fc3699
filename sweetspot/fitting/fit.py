"""From runs to a profile and an account of its errors."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweetspot.cost import TERMS, Cost
from sweetspot.errors import InputError
from sweetspot.fitting import regression
from sweetspot.fitting.environment import Environment
from sweetspot.fitting.regression import Floats, held_out_ratios, mape_percent, ratios, solve
from sweetspot.fitting.runs import Cell, Run, by_cell
from sweetspot.profile import FittedRange, Observation, Profile

LEAST_CELLS = 3
FORMS = {
    "linear": ("output", "input", "fixed"),
    "five_term": TERMS[:5],
    "six_term": TERMS[:6],
    "sweetspot": TERMS,
}


@dataclass(frozen=True, slots=True)
class Score:
    mape_percent: float
    cv_mape_percent: float


@dataclass(frozen=True, slots=True)
class Fit:
    profile: Profile
    rows: int
    scores: dict[str, Score]
    """By the names in `FORMS`; the profile is the form `sweetspot`."""
    time_score: Score | None
    ended_score: Score | None
    """For requests that have ended, whose real seconds are known. The other scores must predict the seconds too."""
    worst_cv_percent: float
    range_coverage: float
    """The share of held-out runs inside a range that was sized from the other cells."""
    repeat_spread_percent: float | None
    """The mean relative standard deviation among a cell's repeats; None without repeats."""


def fit_profile(runs: Sequence[Run], name: str, environment: Environment | None = None) -> Fit:
    """Fit the energy. Where every run has a duration, it is fitted as base watts × seconds + work."""
    environment = environment or Environment()
    groups = by_cell(runs)
    if len(groups) < LEAST_CELLS:
        raise InputError(
            f"The runs cover {len(groups)} of the {LEAST_CELLS} or more different cells that a fit needs, and cannot "
            f"identify its {len(TERMS)} terms. Vary input_tokens, output_tokens and concurrency."
        )
    cells = [run.cell for run in runs]
    joules = np.array([run.energy_joules / run.requests for run in runs])
    timed = [run.duration_s / run.requests for run in runs if run.duration_s is not None]
    seconds = np.array(timed) if len(timed) == len(runs) else None

    scores = {form: _score(cells, joules, terms) for form, terms in FORMS.items() if form != "sweetspot"}
    energy, time, base_watts, time_score, ended_score = solve(cells, joules), None, None, None, None
    if seconds is not None:
        time, timed_out = solve(cells, seconds), held_out_ratios(cells, seconds)
        time_score = Score(mape_percent(ratios(time, cells, seconds)), mape_percent(timed_out))
        base_watts = regression.base_watts(cells, joules, seconds, environment.idle_watts)
    if time is None or seconds is None or base_watts is None:
        held_out = held_out_ratios(cells, joules)
    else:
        base_joules = base_watts * seconds
        work, ended = solve(cells, joules, known=base_joules), held_out_ratios(cells, joules, known=base_joules)
        energy = Cost(**{term: getattr(work, term) + base_watts * getattr(time, term) for term in TERMS})
        ended_score = Score(mape_percent(ratios(work, cells, joules) + base_joules / joules), mape_percent(ended))
        held_out = ended + base_joules / joules * (timed_out - 1)
    scores["sweetspot"] = Score(mape_percent(ratios(energy, cells, joules)), mape_percent(held_out))
    unidentified = regression.unidentified_terms(cells, joules)
    repeats = {cell: [run.energy_joules / run.requests for run in group] for cell, group in groups.items()}
    spreads = [spread_percent(each) for each in repeats.values() if len(each) > 1]
    fitted_range = FittedRange(*((min(values), max(values)) for values in zip(*cells, strict=True)))
    profile = Profile(
        name=name,
        source="measured",
        provenance=(
            f"Fitted to {len(runs)} runs of {len(groups)} cells; cross-validated MAPE "
            f"{scores['sweetspot'].cv_mape_percent:.2f}%."
            + (f" Measured: {environment.in_words()}." if environment.in_words() else "")
        ),
        energy=energy,
        time=time,
        base_watts=base_watts,
        full_load=fitted_range.concurrency[1],
        fitted_range=fitted_range,
        relative_error=regression.relative_error(held_out),
        idle_watts=environment.idle_watts,
        low_idle_watts=environment.low_idle_watts,
        kv_capacity_tokens=environment.kv_capacity_tokens,
        model=environment.model,
        gpu=environment.gpu,
        engine=environment.engine,
        warnings=("term_unidentified",) if unidentified else (),
        unidentified_terms=unidentified,
        observations=tuple(Observation(*cell, statistics.fmean(each)) for cell, each in repeats.items()),
    )
    return Fit(
        profile=profile,
        rows=len(runs),
        scores=scores,
        time_score=time_score,
        ended_score=ended_score,
        worst_cv_percent=float(100 * np.abs(held_out - 1).max()),
        range_coverage=_coverage(cells, held_out),
        repeat_spread_percent=statistics.fmean(spreads) if spreads else None,
    )


def spread_percent(values: Sequence[float]) -> float:
    """The relative standard deviation of two or more repeats."""
    return 100 * statistics.stdev(values) / statistics.fmean(values)


def _score(cells: Sequence[Cell], values: Floats, terms: Sequence[str]) -> Score:
    in_sample = ratios(solve(cells, values, terms), cells, values)
    return Score(mape_percent(in_sample), mape_percent(held_out_ratios(cells, values, terms)))


def _coverage(cells: Sequence[Cell], held_out: Floats) -> float:
    folds = regression.folds(cells)
    inside = 0
    for fold in np.unique(folds):
        limit = 1 + regression.relative_error(held_out[folds != fold])
        inside += int(((held_out[folds == fold] <= limit) & (held_out[folds == fold] >= 1 / limit)).sum())
    return inside / len(cells)
