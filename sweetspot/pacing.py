"""When an engine may rest between decode steps. The scheduler inside vLLM and the simulator both ask here."""

from sweetspot.errors import InputError

PACE_HEADER = "x-sweetspot-pace-ms"
"""On a request, its pace. On an engine's answer to a GET, it says that the engine paces, and gives its default."""
MAX_PACE_MS = 5000
CROWDED = 0.8
"""With this share of the batch slots or of the KV cache in use, the rest is kept for the next arrivals."""
_LATE = 1.15  # a token after this many paces is late enough to be worth an extra step


def checked_pace_ms(value: object, place: str = "pace_ms") -> float:
    """A pace from a number or its text."""
    try:
        pace_ms = float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else -1
    except (ValueError, OverflowError):
        pace_ms = -1
    if not 0 <= pace_ms <= MAX_PACE_MS:
        raise InputError(f"{place} is {value!r:.40}; give milliseconds from 0 (full speed) to {MAX_PACE_MS:,}.")
    return pace_ms


def step_gap_s(strictest_pace_s: float, prompts_pending: bool, slots_used: float, kv_used: float) -> float:
    """The time that may pass from one step's tokens to the next step's. 0 is full speed.

    `prompts_pending` says that a request is queued or has no token yet. `slots_used` and `kv_used` are shares.
    """
    return 0.0 if prompts_pending or max(slots_used, kv_used) >= CROWDED else strictest_pace_s


def tokens_go_first(gap_s: float, waited_s: float, prefill_step_s: float) -> bool:
    """Whether a prompt that ends a rest should follow one short decode step, so that the others keep their pace.

    Not if they keep it anyway, nor if the prompt is so long that they cannot.
    """
    return prefill_step_s <= _LATE * gap_s < waited_s + prefill_step_s
