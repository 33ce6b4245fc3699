"""How long the engine's steps take, and so when the next one must begin."""

from collections import deque

_LONG_PROMPT = 128  # the time of a shorter one is mostly that of the step which carries it
_NEW_WEIGHT = 0.25


class StepClock:
    """Every time is in seconds on one monotonic clock."""

    def __init__(self) -> None:
        self.tokens_out_s = float("-inf")
        self._decode_s = self._prompt_token_s = 0.0
        self._in_flight: deque[tuple[float, int, int]] = deque()

    @property
    def computing(self) -> bool:
        return bool(self._in_flight)

    def began(self, now_s: float, tokens: int, requests: int) -> None:
        self._in_flight.append((now_s, tokens, tokens - requests))

    def ended(self, now_s: float) -> None:
        """Steps end in the order in which they began."""
        began_s, tokens, prompt_tokens = self._in_flight.popleft()
        if not tokens:
            return
        took_s, self.tokens_out_s = now_s - max(began_s, self.tokens_out_s), now_s
        if not prompt_tokens:
            self._decode_s = took_s
        elif prompt_tokens >= _LONG_PROMPT:
            each_s = max(0.0, took_s - self._decode_s) / prompt_tokens
            # A stall, such as the first use of a kernel, makes a step slower but nothing makes it quicker.
            self._prompt_token_s = min(each_s, (self._prompt_token_s or each_s) * (1 + _NEW_WEIGHT))

    def rest_s(self, now_s: float, gap_s: float) -> float:
        """How long until a step must begin if its tokens are to come `gap_s` after those of the step before it."""
        last_out_s = now_s if self.computing else self.tokens_out_s
        return max(0.0, last_out_s + gap_s - self._decode_s - now_s)

    def step_s(self, prompt_tokens: int) -> float:
        return self._decode_s + self._prompt_token_s * prompt_tokens
