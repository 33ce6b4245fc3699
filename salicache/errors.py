"""What salicache raises for input that it cannot use."""


class InputError(ValueError):
    """A value that the caller can fix. The message names it and says how."""


class VideoError(InputError):
    """A video that cannot be read, or that is past a limit."""


class LimitError(VideoError):
    """A video past the field of `Limits` that `limit` names. `fact` is the message without its advice."""

    def __init__(self, limit: str, fact: str, advice: str) -> None:
        super().__init__(f"{fact}; {advice}.")
        self.limit, self.fact, self._advice = limit, fact, advice

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), (self.limit, self.fact, self._advice)


class UnsupportedModelError(InputError):
    """A model of a family that salicache has no adapter for."""


class BudgetError(InputError):
    """A budget too small to work. `least` is the smallest one that would, in `unit` ("bytes" or "tokens")."""

    def __init__(self, message: str, least: int = 0, unit: str = "bytes") -> None:
        super().__init__(message)
        self.least = least
        self.unit = unit


_EXTRAS = {
    "av": "decode",
    "cv2": "decode",
    "PIL": "decode",
    "torch": "video",
    "torchvision": "video",
    "transformers": "video",
    "num2words": "video",
    "sacrebleu": "eval",
    "rouge_score": "eval",
    "vllm": "vllm",
}


def install_hint(error: ModuleNotFoundError) -> str | None:
    """One line on how to install the missing module, or None if no extra provides it."""
    module = (error.name or "").partition(".")[0]
    if module not in _EXTRAS:
        return None
    return f'{module} is not installed; in a clone of SweetSpot, run: pip install ".[{_EXTRAS[module]}]"'
