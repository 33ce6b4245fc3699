"""Non-negative least squares on relative error, and its cross-validation."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from sweetspot.cost import TERMS, Cost
from sweetspot.fitting.runs import Cell

Floats = NDArray[np.float64]

COVERAGE = 0.9
_MOST_FOLDS = 500
# A column whose part outside the others' span is this small would take its coefficient from noise.
_INDEPENDENT = 2e-3
# Where terms cannot be told apart, the earlier one in this order takes their joules.
_PLAINEST_FIRST = ("output", "input", "step", "fixed", "input_output", "output_squared", "input_squared", "cached")


def design_matrix(cells: Sequence[Cell], terms: Sequence[str] = TERMS) -> Floats:
    """[cells, terms]: what each cell would cost if that term's coefficient were 1 and the others 0."""
    i, o, b, c = np.array(cells, dtype=np.float64).T
    return np.column_stack([Cost(**{term: 1.0}).request(i, o, b, c) for term in terms])


def solve(cells: Sequence[Cell], values: Floats, terms: Sequence[str] = TERMS, known: Floats | float = 0) -> Cost:
    """The coefficients with the least squared relative errors, for what `known` leaves of each request's value."""
    terms = sorted(terms, key=_PLAINEST_FIRST.index)
    coefficients = solve_relative(design_matrix(cells, terms) / values[:, None], 1 - known / values)
    return Cost(**dict(zip(terms, coefficients.tolist(), strict=True)))


def base_watts(cells: Sequence[Cell], joules: Floats, seconds: Floats, idle_watts: float | None) -> float | None:
    """The idle power where it is known; else what the runs show a second to cost, if they can tell."""
    least_watts = float((joules / seconds).min())
    if idle_watts is not None:
        return min(idle_watts, least_watts)
    columns = np.column_stack([design_matrix(cells, _PLAINEST_FIRST), seconds])
    watts = float(solve_relative(columns / joules[:, None])[-1])
    return watts if 0 < watts < least_watts else None


def folds(cells: Sequence[Cell]) -> NDArray[np.intp]:
    """Each run's fold: one a cell, until there are so many cells that they must share."""
    return np.unique(np.array(cells), axis=0, return_inverse=True)[1].ravel() % _MOST_FOLDS


def held_out_ratios(
    cells: Sequence[Cell], values: Floats, terms: Sequence[str] = TERMS, known: Floats | float = 0
) -> Floats:
    """Predicted over measured for each run, from a fit that saw no run of its cell. `known` is not predicted."""
    relative = design_matrix(cells, sorted(terms, key=_PLAINEST_FIRST.index)) / values[:, None]
    fold_of = folds(cells)
    ratios = known / values
    wanted = 1 - ratios
    for fold in np.unique(fold_of):
        held = fold_of == fold
        ratios[held] += relative[held] @ solve_relative(relative[~held], wanted[~held])
    return ratios


def ratios(cost: Cost, cells: Sequence[Cell], values: Floats) -> Floats:
    """Predicted over measured."""
    return np.array([cost.request(*cell) for cell in cells], dtype=np.float64) / values


def mape_percent(ratios: Floats) -> float:
    return float(100 * np.abs(ratios - 1).mean())


def relative_error(held_out: Floats) -> float:
    """The r for which [E / (1 + r), E·(1 + r)] should hold 90% of new cells: the conformal quantile."""
    misses = np.sort(np.abs(np.log(np.maximum(held_out, 1e-6))))
    rank = min(len(misses), math.ceil((len(misses) + 1) * COVERAGE))
    return float(np.expm1(misses[rank - 1]))


def unidentified_terms(cells: Sequence[Cell], values: Floats) -> tuple[str, ...]:
    """The terms that the others can stand in for on these cells. One that no cell pays is not among them."""
    unit = _unit_columns(design_matrix(cells) / values[:, None])[0]
    return tuple(
        term
        for k, term in enumerate(TERMS)
        if unit[:, k].any() and not _independent(unit[:, k], np.delete(unit, k, axis=1))
    )


def solve_relative(relative: Floats, wanted: Floats | float = 1) -> Floats:
    """The x ≥ 0 that brings `relative @ x` nearest to `wanted`. A column that earlier ones can stand in for gets 0."""
    unit, norms = _unit_columns(relative)
    small = np.asarray(np.linalg.qr(unit, mode="r"))  # the same angles between columns, in at most eight rows
    kept: list[int] = []
    for k in range(unit.shape[1]):
        if _independent(small[:, k], small[:, kept]):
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
