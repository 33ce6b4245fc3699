"""Telling a model's answer from its thinking, in any dialect."""

from serving.api.events import generated_texts, parse_event
from serving.api.prompts import Json

_OPEN, _CLOSE = "<think>", "</think>"


def said(answer: Json, *, calls: bool = True) -> str:
    """What an answer or an event says, without the thinking that the engine has set apart."""
    if "reasoning" in str(answer.get("type")):
        return ""
    places = [answer.get(name) for name in ("choices", "output", "content", "delta")]
    return "".join(generated_texts(places, thoughts=False, calls=calls))


class AnswerWatch:
    """Notices whether anything but thinking is written. An engine with no reasoning parser leaves that in the text."""

    def __init__(self) -> None:
        self.answered = False
        self._undecided = ""

    def see_events(self, events: bytes) -> None:
        for raw in events.split(b"\n\n"):
            if not self.answered and (event := parse_event(raw)):
                self.see(event)

    def see(self, answer: Json) -> None:
        text = (self._undecided + said(answer)).lstrip()
        if text.startswith(_OPEN):
            thought, closed, rest = text.removeprefix(_OPEN).partition(_CLOSE)
            self._undecided = "" if closed else _OPEN + thought[-len(_CLOSE) :]
            self.answered = bool(rest.strip())
        else:
            self._undecided, self.answered = text, not _OPEN.startswith(text)
