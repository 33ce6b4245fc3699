"""Non-negative least squares on relative error, and its cross-validation."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from sweetspot.fitting.design import Cells, amounts_of, design_matrix
from sweetspot.model.cost import TERMS, Cost
from sweetspot.tables.values import Floats

Rows = NDArray[np.bool_]

COVERAGE = 0.9
# Each fold is a fit to nearly all the runs, so many runs get few folds, and the time grows only with their number.
_LEAST_FOLDS, _RUNS_TIMES_FOLDS = 10, 20_000
# A column whose part outside the others' span is this small would take its coefficient from noise.
_INDEPENDENT = 2e-3
# Where terms cannot be told apart, the earlier one in this order takes their joules.
_PLAINEST_FIRST = ("output", "input", "step", "fixed", "input_output", "output_squared", "input_squared", "cached")
_OPTIONAL_TERMS = ("wave", "expert_step")
_LEAST_CELLS_FOR_MORE_TERMS = 12
# A dense model's steps also grow a little with the batch. Experts must explain far more of the error than that does.
_EXPERTS_LEAVE = 0.4


def solve(
    cells: Cells, values: Floats, terms: Sequence[str] = TERMS, known: Floats | float = 0, expert_share: float = 0
) -> Cost:
    """The coefficients of these terms that give what `known` leaves of each value, with the least relative errors."""
    terms = sorted(terms, key=(_PLAINEST_FIRST + _OPTIONAL_TERMS).index)
    relative = design_matrix(amounts_of(cells), terms, expert_share) / values[:, None]
    named = dict(zip(terms, solve_relative(relative, 1 - known / values).tolist(), strict=True))
    return Cost(**named, expert_share=expert_share if named.get("expert_step") else 0.0)


def best_cost(cells: Cells, values: Floats, known: Floats | float = 0, expert_share: float | None = None) -> Cost:
    """Fit a cost to what `known` leaves of each value, with terms for waves and experts where they earn a place.

    `expert_share` is searched for unless it is given; 0 is a dense model.
    """
    cells = np.asarray(cells, dtype=np.float64)
    distinct = len(set(map(tuple, cells.tolist())))

    def fitted(wave: bool, share: float) -> tuple[float, Cost]:
        cost = solve(cells, values, [*TERMS, *["wave"] * wave, *["expert_step"] * bool(share)], known, share)
        errors = ratios(cost, cells, values) + known / values - 1
        return float(np.mean(errors**2)) + 1e-10, cost  # so that rounding earns nothing

    if distinct < _LEAST_CELLS_FOR_MORE_TERMS:
        return fitted(False, 0)[1]
    if expert_share is None:
        share = _least_share(lambda share: fitted(True, share)[0])
        expert_share = share if fitted(True, share)[0] < _EXPERTS_LEAVE * fitted(True, 0)[0] else 0
    (error, cost), (wave_error, wave_cost) = fitted(False, expert_share), fitted(True, expert_share)
    return wave_cost if distinct * math.log(error / wave_error) > math.log(distinct) else cost  # Schwarz's criterion


def _least_share(error_at: Callable[[float], float]) -> float:
    """The expert share with the least error, from about 1/256 to 1/2: the best power of two, then its neighbours."""
    error, share = min((error_at(2.0**-power), 2.0**-power) for power in range(2, 9))
    for stride in (2 ** (1 / 2), 2 ** (1 / 4), 2 ** (1 / 8), 2 ** (1 / 16)):
        error, share = min((error, share), *((error_at(near), near) for near in (share * stride, share / stride)))
    return share


def base_watts(cells: Cells, joules: Floats, seconds: Floats, idle_watts: float | None) -> float | None:
    """The idle power where it is known; else what the runs show a second to cost, if they can tell."""
    least_watts = float((joules / seconds).min())
    if idle_watts is not None:
        return min(idle_watts, least_watts)
    # Seconds would stand in for the experts, were those left out.
    share = best_cost(cells, joules).expert_share
    columns = np.column_stack([design_matrix(amounts_of(cells), (*_PLAINEST_FIRST, "expert_step"), share), seconds])
    watts = float(solve_relative(columns / joules[:, None])[-1])
    return watts if 0 < watts < least_watts else None


def cross_validate(cells: Cells, predict: Callable[[Rows, Rows], Floats]) -> Floats:
    """What `predict(seen, held)` gives for each run from runs of other cells. Its last axis is the held runs.

    Each cell is a fold, until there are so many runs that cells must share.
    """
    numbers = np.unique(np.fliplr(cells), axis=0, return_inverse=True)[1].ravel()
    shuffled = np.random.default_rng(0).permutation(numbers.max() + 1)
    fold_of = shuffled[numbers] % max(_LEAST_FOLDS, _RUNS_TIMES_FOLDS // len(numbers))
    parts = [predict(fold_of != fold, fold_of == fold) for fold in np.unique(fold_of)]
    return np.concatenate(parts, axis=-1)[..., np.argsort(np.argsort(fold_of, kind="stable"))]


def held_out_ratios(cells: Cells, values: Floats, fit: Callable[[Floats, Floats], Cost] = best_cost) -> Floats:
    """Predicted over measured for each run, from a fit that saw no run of its cell."""
    rows = np.asarray(cells, dtype=np.float64)
    return cross_validate(rows, lambda seen, held: ratios(fit(rows[seen], values[seen]), rows[held], values[held]))


def ratios(cost: Cost, cells: Cells, values: Floats) -> Floats:
    """For each cell, the ratio of what `cost` predicts to the measured value."""
    return np.asarray(cost.request(*np.asarray(cells, dtype=np.float64).T) / values)


def mape_percent(ratios: Floats) -> float:
    return float(100 * np.abs(ratios - 1).mean())


def relative_error(held_out: Floats) -> float:
    """The r for which [E / (1 + r), E·(1 + r)] should hold 90% of new cells: the conformal quantile."""
    misses = np.sort(np.abs(np.log(np.maximum(held_out, 1e-6))))
    rank = min(len(misses), math.ceil((len(misses) + 1) * COVERAGE))
    return float(np.expm1(misses[rank - 1]))


def unidentified_terms(cells: Cells, values: Floats) -> tuple[str, ...]:
    """The terms that the others can stand in for on these cells. One that no cell pays is not among them."""
    unit = _unit_columns(design_matrix(amounts_of(cells)) / values[:, None])[0]
    return tuple(
        term
        for k, term in enumerate(TERMS)
        if unit[:, k].any() and not _independent(unit[:, k], np.delete(unit, k, axis=1))
    )


def solve_relative(relative: Floats, wanted: Floats | float = 1) -> Floats:
    """The x ≥ 0 that brings `relative @ x` nearest to `wanted`. A column that earlier ones can stand in for gets 0."""
    unit, norms = _unit_columns(relative)
    small = np.asarray(np.linalg.qr(unit, mode="r"))  # the same angles between columns, in a few rows
    kept: list[int] = []
    for k in np.flatnonzero(unit.any(axis=0)).tolist():
        # The diagonal is a column's part outside all the earlier ones, which is no more than that outside the kept.
        if (k < len(small) and abs(small[k, k]) > _INDEPENDENT) or _independent(small[:, k], small[:, kept]):
            kept.append(k)
    coefficients = np.zeros(unit.shape[1])
    coefficients[kept] = nnls(unit[:, kept], wanted * np.ones(len(unit)), maxiter=1000)[0] / norms[kept]
    return coefficients


def _unit_columns(matrix: Floats) -> tuple[Floats, Floats]:
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1
    return matrix / norms, norms


def _independent(column: Floats, others: Floats) -> bool:
    if others.size:
        column = column - others @ np.linalg.lstsq(others, column, rcond=1e-9)[0]
    return bool(np.linalg.norm(column) > _INDEPENDENT)
