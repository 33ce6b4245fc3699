"""From runs to a profile and an account of its errors."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sweetspot.errors import InputError
from sweetspot.fitting import regression
from sweetspot.fitting.environment import Environment
from sweetspot.fitting.regression import Rows, best_cost, held_out_ratios, mape_percent, ratios, solve
from sweetspot.fitting.runs import Run
from sweetspot.model.cost import TERMS, Cost, weighted_sum
from sweetspot.model.profile import Cell, FittedRange, Observation, Profile
from sweetspot.tables.values import Floats

LEAST_CELLS = 3
_BASELINES = {"linear": ("output", "input", "fixed"), "five_term": TERMS[:5], "six_term": TERMS[:6]}


@dataclass(frozen=True, slots=True)
class Score:
    mape_percent: float
    cv_mape_percent: float


@dataclass(frozen=True, slots=True)
class Fit:
    profile: Profile
    rows: int
    scores: dict[str, Score]
    """The errors of simpler equations, and the profile's under `sweetspot`."""
    time_cv_mape_percent: float | None
    ended_cv_mape_percent: float | None
    """For requests that have ended, whose real seconds are known. The other scores must predict the seconds too."""
    worst_cv_percent: float
    range_coverage: float
    """The share of held-out runs inside a range that was sized from the other cells."""
    repeat_spread_percent: float | None
    """The mean relative standard deviation among a cell's repeats; None without repeats."""


def fit_profile(runs: Sequence[Run], name: str, environment: Environment | None = None) -> Fit:
    """Fit the energy. Where every run has a duration, it is fitted as base watts × seconds + work."""
    environment = environment or Environment()
    repeats: dict[Cell, list[float]] = {}
    for run in runs:
        repeats.setdefault(run.cell, []).append(run.energy_joules / run.requests)
    if len(repeats) < LEAST_CELLS:
        raise InputError(
            f"The runs cover {len(repeats)} of the {LEAST_CELLS} or more different cells that a fit needs, and cannot "
            f"identify its {len(TERMS)} terms. Vary input_tokens, output_tokens and concurrency."
        )
    cells = np.array([run.cell for run in runs], dtype=np.float64)
    joules = np.array([run.energy_joules / run.requests for run in runs])
    timed = [run.duration_s / run.requests for run in runs if run.duration_s is not None]
    seconds = np.array(timed) if len(timed) == len(runs) else None
    base_watts = None if seconds is None else regression.base_watts(cells, joules, seconds, environment.idle_watts)

    def fitted(rows: Rows) -> tuple[Cost, Cost]:
        """Fit the energy's terms and the time's to these rows."""
        if seconds is None:
            return best_cost(cells[rows], joules[rows]), Cost()
        work = best_cost(cells[rows], joules[rows], known=(base_watts or 0) * seconds[rows])
        time = best_cost(cells[rows], seconds[rows], expert_share=work.expert_share)
        return weighted_sum([(work, 1), (time, base_watts or 0)]), time

    def judged(costs: tuple[Cost, Cost], rows: Rows) -> Floats:
        """Predicted over measured: the joules, the seconds, and the joules given the real seconds."""
        taken_s = np.ones(rows.sum()) if seconds is None else seconds[rows]
        of_joules, of_seconds = ratios(costs[0], cells[rows], joules[rows]), ratios(costs[1], cells[rows], taken_s)
        base_share = (base_watts or 0) * taken_s / joules[rows]
        return np.array([of_joules, of_seconds, of_joules + base_share * (1 - of_seconds)])

    energy, time = fitted(np.ones(len(runs), dtype=bool))
    held_out, of_time, of_ended = regression.cross_validate(cells, lambda seen, held: judged(fitted(seen), held))
    score = Score(mape_percent(ratios(energy, cells, joules)), mape_percent(held_out))
    scores = {form: _score(cells, joules, terms) for form, terms in _BASELINES.items()} | {"sweetspot": score}
    unidentified = regression.unidentified_terms(cells, joules)
    spreads = [100 * statistics.stdev(each) / statistics.fmean(each) for each in repeats.values() if len(each) > 1]
    fitted_range = FittedRange(*((min(values), max(values)) for values in zip(*repeats, strict=True)))
    profile = Profile(
        name=name,
        source="measured",
        provenance=(
            f"Fitted to {len(runs)} runs of {len(repeats)} cells; cross-validated MAPE {score.cv_mape_percent:.2f}%."
            + (f" Measured: {environment.in_words()}." if environment.in_words() else "")
        ),
        energy=energy,
        time=None if seconds is None else time,
        base_watts=base_watts,
        full_load=fitted_range.concurrency[1],
        fitted_range=fitted_range,
        relative_error=regression.relative_error(held_out),
        idle_watts=environment.idle_watts,
        low_idle_watts=environment.low_idle_watts,
        kv_capacity_tokens=environment.kv_capacity_tokens,
        model=environment.model,
        gpu=environment.gpu,
        gpu_count=environment.gpu_count or 1,
        engine=environment.engine,
        warnings=("term_unidentified",) if unidentified else (),
        unidentified_terms=unidentified,
        observations=tuple(Observation(*cell, statistics.fmean(each)) for cell, each in repeats.items()),
    )
    return Fit(
        profile=profile,
        rows=len(runs),
        scores=scores,
        time_cv_mape_percent=None if seconds is None else mape_percent(of_time),
        ended_cv_mape_percent=None if base_watts is None else mape_percent(of_ended),
        worst_cv_percent=float(100 * np.abs(held_out - 1).max()),
        range_coverage=_coverage(cells, held_out),
        repeat_spread_percent=statistics.fmean(spreads) if spreads else None,
    )


def _score(cells: Floats, values: Floats, terms: Sequence[str]) -> Score:
    in_sample = ratios(solve(cells, values, terms), cells, values)
    return Score(mape_percent(in_sample), mape_percent(held_out_ratios(cells, values, partial(solve, terms=terms))))


def _coverage(cells: Floats, held_out: Floats) -> float:
    def inside(seen: Rows, held: Rows) -> Floats:
        limit = 1 + regression.relative_error(held_out[seen])
        return np.asarray((1 / limit <= held_out[held]) & (held_out[held] <= limit))

    return float(regression.cross_validate(cells, inside).mean())
