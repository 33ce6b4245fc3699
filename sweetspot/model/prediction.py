"""Checked predictions, for one request or for arrays of them."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from sweetspot.errors import InputError
from sweetspot.model.power import activity_s, low_idle_drop_watts, quiet_share
from sweetspot.model.profile import DEFAULT_PROFILE, Cell, Profile, Source
from sweetspot.model.profile_file import ProfileLike, load_profile
from sweetspot.model.uncertainty import Operations, bounds
from sweetspot.pacing import CROWDED, checked_pace_ms

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

MAX_TOKENS = 10**9
JOULES_PER_WH = 3600

Figure = TypeVar("Figure")
_SCALAR = Operations(max, math.log2, bool)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prediction(Generic[Figure]):
    """GPU energy of a request. Given arrays, each figure is an array and `warnings` covers them all."""

    input_tokens: Figure
    output_tokens: Figure
    concurrency: Figure
    cached_tokens: Figure
    energy_joules: Figure
    low_joules: Figure
    high_joules: Figure
    energy_wh: Figure
    joules_per_output_token: Figure | None
    """None (NaN in an array) where there is no output."""
    prefill_joules: Figure
    decode_joules: Figure
    alone_joules: Figure
    """What the same request costs with the GPU to itself."""
    latency_s: Figure | None
    """From sending to the last token, among `concurrency` requests like it; None if the profile has no times."""
    profile: str
    source: Source
    warnings: list[str]
    pace_ms: float = 0.0
    idle_joules: Figure | None = None
    """With a pace: the request's share of what the GPU draws while it rests, which is not in `energy_joules`."""
    gpus_to_fit: int | None = None
    """Where the weights do not fit: on how many such GPUs they would."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Optimum(Prediction[float]):
    """The prediction for the output length with the fewest joules a token."""

    output_tokens: int
    joules_per_output_token: float


@overload
def predict(
    input_tokens: float,
    output_tokens: float,
    *,
    concurrency: float | None = None,
    cached_tokens: float = 0,
    pace_ms: float = 0,
    profile: ProfileLike = DEFAULT_PROFILE,
) -> Prediction[float]: ...


@overload
def predict(
    input_tokens: "ArrayLike",
    output_tokens: "ArrayLike",
    *,
    concurrency: "ArrayLike | None" = None,
    cached_tokens: "ArrayLike" = 0,
    pace_ms: float = 0,
    profile: ProfileLike = DEFAULT_PROFILE,
) -> "Prediction[NDArray[np.float64]]": ...


def predict(
    input_tokens: Any,
    output_tokens: Any,
    *,
    concurrency: Any = None,
    cached_tokens: Any = 0,
    pace_ms: float = 0,
    profile: ProfileLike = DEFAULT_PROFILE,
) -> Prediction[Any]:
    """Predict the GPU joules of a request; `concurrency` defaults to the profile's full load.

    `pace_ms` spaces the decode steps. Lists and arrays are broadcast against each other.
    Raises `InputError` on bad input.
    """
    profile = load_profile(profile)
    shape = Cell(input_tokens, output_tokens, profile.full_load if concurrency is None else concurrency, cached_tokens)
    shape, ops = _checked(shape)
    i, o, b, c = shape
    prefill, decode = profile.energy.prefill(i, c), profile.energy.decode(i, o, b)
    joules = prefill + decode
    low, high, warnings = bounds(profile, shape, joules, ops)
    latency_s = None if profile.time is None else profile.time.request(i, o, b, c) * b
    idle_joules = None
    if pace_ms != 0 and (pace_ms := checked_pace_ms(pace_ms)):
        latency_s, idle_joules = _paced(profile, shape, latency_s, pace_ms, ops)
    return Prediction(
        input_tokens=i,
        output_tokens=o,
        concurrency=b,
        cached_tokens=c,
        energy_joules=joules,
        low_joules=low,
        high_joules=high,
        energy_wh=joules / JOULES_PER_WH,
        joules_per_output_token=_per_token(joules, o, ops),
        prefill_joules=prefill,
        decode_joules=decode,
        alone_joules=profile.energy.request(i, o, 1, c),
        latency_s=latency_s,
        pace_ms=pace_ms,
        idle_joules=idle_joules,
        gpus_to_fit=profile.gpus_to_fit,
        profile=profile.name,
        source=profile.source,
        warnings=warnings,
    )


def optimum(
    input_tokens: float,
    *,
    concurrency: float | None = None,
    cached_tokens: float = 0,
    profile: ProfileLike = DEFAULT_PROFILE,
) -> Optimum:
    """Find the sweet spot. A longer answer always costs more joules; this one costs the fewest a token."""
    profile = load_profile(profile)

    def at(output_tokens: int) -> Prediction[float]:
        return predict(
            input_tokens, output_tokens, concurrency=concurrency, cached_tokens=cached_tokens, profile=profile
        )

    if not isinstance(at(1).energy_joules, Real):
        raise InputError("optimum takes single numbers, not arrays.")
    exact = profile.energy.sweet_spot(input_tokens, cached_tokens, at(1).concurrency)
    bounded = exact < MAX_TOKENS
    below = max(1, int(exact if bounded else profile.fitted_range.output_tokens[1]))
    best = min(map(at, {below, below + bounded}), key=lambda p: p.energy_joules / p.output_tokens)
    if not bounded:
        best.warnings.append("no_sweet_spot")
    return Optimum(**asdict(best))


def _paced(profile: Profile, shape: Cell, working_s: Any, pace_ms: float, ops: Operations) -> tuple[Any, Any]:
    """The latency with a rest before every token but the first, and the request's share of the rests' joules."""
    if profile.time is None:
        raise InputError(
            f"The profile {profile.name} has no times, which a pace needs. Fit it to runs with duration_s."
        )
    i, o, b, _ = shape
    kv_used = (i + o) * b / (profile.kv_capacity_tokens or math.inf)
    gap_s = pace_ms / 1000 * (kv_used < CROWDED)
    step_s = (profile.time.decode(i, o, b) * b - profile.time.wave) / ops.maximum(o, 1)
    rest_s = ops.maximum(gap_s - step_s, 0.0) * ops.maximum(o - 1, 0)
    latency_s = working_s + rest_s
    if profile.idle_watts is None:
        return latency_s, None
    quiet_s = latency_s * quiet_share(activity_s(profile.time, *shape) * b / ops.maximum(latency_s, 1e-9))
    return latency_s, ops.maximum(profile.idle_watts * rest_s - low_idle_drop_watts(profile) * quiet_s, 0.0) / b


def _checked(shape: Cell) -> tuple[Cell, Operations]:
    i, o, b, c = shape
    plain = {type(i), type(o), type(b), type(c)} <= {int, float}
    if plain and 0 <= c <= i <= MAX_TOKENS and 0 <= o <= MAX_TOKENS and 1 <= b <= MAX_TOKENS:
        return shape, _SCALAR  # the gateway comes here for every request
    for name, value in zip(Cell._fields, shape, strict=True):
        if value is None or isinstance(value, bool | str | bytes):
            raise InputError(f"{name} is {value!r}; it must be a number, or an array of numbers.")
    import numpy as np

    try:
        shape = Cell(*np.broadcast_arrays(*(np.asarray(value, dtype=np.float64) for value in shape)))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Lengths and concurrency must be numbers, or arrays of matching shapes: {error}") from None
    for name, value, least in zip(Cell._fields, shape, (0, 0, 1, 0), strict=True):
        _refuse(name, value, ~((least <= value) & (value <= MAX_TOKENS)), f"must be from {least} to {MAX_TOKENS:,}")
    i, _, _, c = shape
    _refuse("cached_tokens", c, c > i, "cannot exceed input_tokens")
    if i.ndim:
        return shape, Operations(np.maximum, np.log2, np.any)
    return Cell(*map(float, shape)), _SCALAR


def _refuse(name: str, values: Any, wrong: Any, rule: str) -> None:
    if wrong.any():
        place = f" at index {wrong.argmax()}" if values.ndim else ""
        raise InputError(f"{name} is {values.flat[wrong.argmax()]:.15g}{place}; it {rule}.")


def _per_token(joules: Any, output_tokens: Any, ops: Operations) -> Any:
    if ops is _SCALAR:
        return joules / output_tokens if output_tokens else None
    import numpy as np

    return joules / np.where(output_tokens > 0, output_tokens, np.nan)
