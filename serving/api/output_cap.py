"""Noticing a stream whose engine ignores the output cap on which a limit or a budget relies."""

from serving.api.events import texts_in
from serving.api.prompts import Json

_GRACE_TOKENS = 32
_FIRST_LOOK_BYTES = 4096
_LONGEST_TOKEN_CHARS = 64


class CapWatch:
    """Notices a stream that passes its cap.

    Goes by the engine's running count, where the stream has one, and otherwise may `guess` from the text. A guess looks
    at a few of the events until the cap seems spent, and at all of them from then on. It takes each at the fewest
    tokens that it can hold, and ends a stream at about twice the cap.
    """

    def __init__(self, cap_tokens: int, *, guess: bool = True) -> None:
        self._cap_tokens, self._guess = cap_tokens, guess
        self._passed_bytes = self._seen_bytes = self._seen_tokens = 0
        self._look_at_bytes = _FIRST_LOOK_BYTES

    def after(self, events: bytes, usage: Json | None = None) -> bool:
        """Whether these events take the stream well past its cap."""
        if usage and type(counted := usage.get("completion_tokens")) is int:
            return counted > self._cap_tokens + _GRACE_TOKENS
        self._passed_bytes += len(events)
        if not self._guess or self._passed_bytes < self._look_at_bytes:
            return False
        texts = filter(None, texts_in(events))
        self._seen_tokens += sum(max(1, len(text.split()), len(text) // _LONGEST_TOKEN_CHARS) for text in texts)
        self._seen_bytes += len(events)
        bytes_at_cap = self._cap_tokens * self._seen_bytes // max(1, self._seen_tokens)
        self._look_at_bytes = min(2 * self._passed_bytes, bytes_at_cap)
        return self._seen_tokens > self._cap_tokens + _GRACE_TOKENS
