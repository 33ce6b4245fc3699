"""The power that a GPU draws whether or not it works: joules = base watts × seconds + work.

A profile's `energy` is that sum for the seconds that its `time` predicts, so only a difference in time is priced here.
"""

from dataclasses import replace
from typing import Any

from sweetspot.errors import InputError
from sweetspot.model.cost import Cost
from sweetspot.model.profile import Profile

CLOCK_MEMORY_S = 2.0
"""With low idle, the driver sets the clocks by how much the GPU worked in about this time."""
PREFILL_ACTIVITY = 3
"""A prompt is a burst, and the driver seems to weigh a second of it like this many seconds of decoding."""
# The clocks count as low below this activity, and as at the top above the next. These and the weight above are a
# least-squares fit to the watts of Llama-3.1-8B with low idle, at 0.2 to 13 requests a second on an H100 and an H200.
_QUIET, _LIVELY = 0.46, 0.5
_LOW_IDLE_SHARE = 0.63  # of the idle power at top clocks: 83 of 140 W on the H100, and 81 of 121 W on the H200


def extra_joules(profile: Profile, extra_s: float) -> float:
    """The joules of taking `extra_s` more GPU time than predicted, or less. 0 if the profile has no base power."""
    if profile.base_watts is None:
        return 0.0
    waiting_watts = profile.base_watts if profile.idle_watts is None else profile.idle_watts
    return extra_s * (waiting_watts if extra_s > 0 else profile.base_watts)


def low_idle_drop_watts(profile: Profile) -> float:
    """How far the base power falls while the clocks are low."""
    if not profile.low_idle or profile.idle_watts is None or profile.low_idle_watts is None:
        return 0.0
    return max(0.0, profile.idle_watts - profile.low_idle_watts)


def activity_s(time: Cost, input_tokens: Any, output_tokens: Any, concurrency: Any, cached_tokens: Any) -> Any:
    """A request's seconds of work as the driver seems to weigh them."""
    prefill_s = time.prefill(input_tokens, cached_tokens)
    return PREFILL_ACTIVITY * prefill_s + time.decode(input_tokens, output_tokens, concurrency)


def quiet_share(activity: Any) -> Any:
    """The share of the time with low clocks, from the seconds of activity a second. Takes a number or an array."""
    ramp = (_LIVELY - activity) / (_LIVELY - _QUIET)
    return (1 + abs(ramp) - abs(ramp - 1)) / 2  # clipped to [0, 1]


def with_low_idle(profile: Profile) -> Profile:
    """The profile for an engine that runs with low idle. Where that power was not measured, it is derived."""
    if profile.low_idle_watts is not None:
        return replace(profile, low_idle=True)
    if profile.idle_watts is None:
        raise InputError(f"{profile.name} has no idle power. Give what your GPU draws with low idle, as --idle-watts.")
    watts, warnings = _LOW_IDLE_SHARE * profile.idle_watts, (*profile.warnings, "low_idle_derived")
    return replace(profile, low_idle=True, low_idle_watts=watts, warnings=warnings)
