"""Learning a profile from windows of metered traffic, starting from a profile that may be far off."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from sweetspot.fitting.design import amounts_of, design_matrix
from sweetspot.fitting.robust_regression import Solution, solve
from sweetspot.fitting.windows import Window
from sweetspot.model.cost import Cost
from sweetspot.model.power import PREFILL_ACTIVITY, quiet_share
from sweetspot.model.profile import FittedRange, Profile
from sweetspot.tables.values import Floats

LEAST_WORK_S = 10.0
HALF_LIFE_S = 300.0
_TERMS = ("fixed", "input", "input_squared", "cached", "wave", "step", "expert_step", "output", "input_output")
_IN_A_WINDOW = {"fixed": "prompts", "input": "fresh_tokens", "input_squared": "fresh_pairs", "cached": "cached_tokens"}
_IN_A_WINDOW |= {"step": "steps", "output": "output_tokens", "input_output": "context_tokens"}
_OLD_WEIGHT = 0.01  # old windows still speak for the loads that recent ones lack
_BASE_SHARE = 0.3  # of a step's power, for a profile that does not know its idle power
_STEP_WATTS = 450  # for a profile with no times
_FORM_ERROR = 0.05  # what the equation itself misses, as the sweeps' held-out runs show
_UNSEEN_STEP_ERROR = 0.5  # a step's joules include the base power for a time that no request showed
_TELLING_PROMPT_TOKENS = {"input": 1024, "input_squared": 3000}  # shorter prompts hardly show these terms
_UNTOLD = 0.7  # a term is unidentified if this share of the doubt in it is left


def learn(windows: Iterable[Window], start: Profile, half_life_s: float = HALF_LIFE_S) -> Profile | None:
    """Fit a profile to the windows, or return None until requests have been in flight for `LEAST_WORK_S`."""
    windows = list(windows)
    if sum(each.in_flight_s for each in windows) < LEAST_WORK_S:
        return None
    seconds, joules, in_flight_s, paced, ended_at = np.array(
        [(each.seconds, each.joules, each.in_flight_s, each.paced, each.ended_at) for each in windows]
    ).T
    weights = _OLD_WEIGHT + 0.5 ** ((ended_at.max() - ended_at) / half_life_s)
    share = start.energy.expert_share
    work = design_matrix(_amounts(windows), _TERMS, share)

    guessed_s = _vector(start.time) if start.time else _vector(start.energy) / _STEP_WATTS
    guessed_joules, step = _vector(start.energy), _TERMS.index("step")
    base = start.base_watts or start.idle_watts or _BASE_SHARE * guessed_joules[step] / (guessed_s[step] or np.inf)
    guessed_work = np.maximum(guessed_joules - base * guessed_s, 0.2 * guessed_joules)

    ranges, reach = _ranges(windows), np.ones(len(_TERMS))
    for power, (term, tokens) in enumerate(_TELLING_PROMPT_TOKENS.items(), 1):
        reach[_TERMS.index(term)] = min(1.0, ranges.input_tokens[1] / tokens) ** power

    times, timed = guessed_s, (paced == 0) & (in_flight_s > 0)  # a paced engine's seconds say nothing of its speed
    if speed_seen := in_flight_s[timed].sum() >= LEAST_WORK_S / 2:
        times = solve(work[timed], in_flight_s[timed], weights[timed], guessed_s, np.ones(len(_TERMS)), reach).terms
    activity = times * np.where(np.arange(len(_TERMS)) < step, PREFILL_ACTIVITY, 1)
    quiet = quiet_share(work @ activity / seconds) * start.low_idle

    clocks = np.column_stack([seconds * (1 - quiet), seconds * quiet])
    guess = np.concatenate([guessed_work, [base, start.low_idle_watts or base]])
    scalable = np.concatenate([np.ones(len(_TERMS)), [0, 0]])
    solution = solve(np.hstack([work, clocks]), joules, weights, guess, scalable, np.concatenate([reach, [1, 1]]))
    base, quiet_watts = solution.terms[-2:].tolist()
    energy = solution.terms[:-2] + base * times
    untold = [term for term, left in zip(_TERMS, solution.doubt_left, strict=False) if left > _UNTOLD]
    return replace(
        start,
        source="measured",
        provenance=f"Learned from {seconds.sum():,.0f} s of metered traffic, starting from {start.name}.",
        energy=_cost(energy, share),
        time=_cost(times, share),
        base_watts=base,
        idle_watts=base,
        low_idle_watts=min(base, quiet_watts) if start.low_idle else None,
        mixed_excess=0.0,
        full_load=max(1, round(ranges.concurrency[1])),
        fitted_range=ranges,
        relative_error=_relative_error(solution, energy, times, ranges, share),
        step_relative_error=0.0 if speed_seen else _UNSEEN_STEP_ERROR,
        unidentified_terms=tuple(term for term in untold if share or term != "expert_step"),
        warnings=() if speed_seen else ("speed_assumed",),
        observations=(),
        kv_capacity_tokens=None,  # the start may be another model's, and traffic does not show these
        context_tokens=None,
        gpus_to_fit=None,
    )


def _amounts(windows: list[Window]) -> dict[str, Floats]:
    """The windows' work. A window counts all the context that an output token reads as if it were the prompt."""
    names = _IN_A_WINDOW | {"concurrency": "concurrency"}
    return {term: np.array([getattr(each, name) for each in windows]) for term, name in names.items()}


def _vector(cost: Cost) -> Floats:
    return np.array([getattr(cost, term) for term in _TERMS])


def _cost(terms: Floats, expert_share: float) -> Cost:
    """The cost with these `_TERMS`. Output is read like the prompt, so `input_output` also gives `output_squared`."""
    named = dict(zip(_TERMS, terms.tolist(), strict=True))
    return Cost(**named, output_squared=named["input_output"] / 2, expert_share=expert_share)


def _ranges(windows: list[Window]) -> FittedRange:
    used = [each for each in windows if each.longest]
    least, most = np.min([each.shortest for each in used], axis=0), np.max([each.longest for each in used], axis=0)
    inputs, outputs, cached = ((max(1.0, a), max(1.0, b)) for a, b in zip(least.tolist(), most.tolist(), strict=True))
    loads = [round(float(each.concurrency), 1) for each in used]
    return FittedRange(inputs, outputs, (min(loads), max(loads)), (0, cached[1] if most[2] else 0))


def _relative_error(solution: Solution, energy: Floats, times: Floats, ranges: FittedRange, share: float) -> float:
    """The half-width of the 90% range at a typical corner of the fitted range."""
    amounts = amounts_of(np.array([(*corner, 0) for corner in itertools.product(*ranges[:3])]))
    amounts["input_output"] += amounts["output_squared"] / 2
    work = design_matrix(amounts, _TERMS, share)
    with_base = np.column_stack([work, work @ times, np.zeros(len(work))])
    errors = np.sqrt((with_base @ solution.covariance * with_base).sum(axis=1)) / (work @ energy)
    return float(np.hypot(_FORM_ERROR, 1.645 * np.median(errors)))
