"""Whether the tokens of a streamed answer are being read, judged by what the client is sent.

vLLM's HTTP server has a parser for each family's thinking and tool calls, and its engine knows of neither. Watching
the events that leave the server works with every parser, and also when one holds its output back.
"""

import re
from collections.abc import Callable

PARSED_ROUTES = ("/chat/completions", "/messages", "/responses", "/invocations")
"""On the other routes, every token is answer text."""
# It occurs once in each event that has answer text. The last is for plain completions on `/invocations`.
_ANSWER_TEXT = re.compile(rb'"content": ?"(?!")|"text_delta"|"response\.output_text\.delta"|"text_completion"')
_UNREAD = re.compile(
    rb'"(reasoning|reasoning_content|thinking|arguments|partial_json)": ?"|(reasoning_text|arguments)\.delta"'
)
_FIRST_WORD = re.compile(rb'"(?:content|text|delta)": ?"(?:\\n|\s)*(<think>|[^"\s\\]|\\[^n])')
_SILENT_OUTPUTS = 4  # a character may take this many tokens, of which only the last gives text


class TextEvents:
    """Counts the events of a stream that carry answer text."""

    def __init__(self, *, hides_thinking: bool = False) -> None:
        self.count, self._hides_thinking = 0, hides_thinking
        self._begun = self._thinking = self._saw_unread = False

    def see(self, events: bytes) -> None:
        """With no reasoning parser, thinking comes as text that begins with a tag, and chat pages fold it away."""
        while events and (self._thinking or not self._begun):
            event, end, events = events.partition(b"\n\n")
            if not self._begun and _ANSWER_TEXT.search(event) and (word := _FIRST_WORD.search(event)):
                self._begun, self._thinking = True, word[1] == b"<think>"
                self._saw_unread |= self._thinking
            self._thinking &= b"</think>" not in event
            self._count(event + end)
        self._count(events)

    def _count(self, events: bytes) -> None:
        texts = len(_ANSWER_TEXT.findall(events))
        if not self._thinking:
            self.count += texts
        if not self._saw_unread and texts < events.count(b"\n\n"):
            self._saw_unread = _UNREAD.search(events) is not None

    def unread_tokens(self, output_tokens: int, tokens_per_step: float, engines_usage: object) -> int:
        """An estimate of the thinking and the tool calls, for which each event of text is taken to be one step."""
        match engines_usage:
            case {"completion_tokens_details": {"reasoning_tokens": 0}}:
                any_unread = self._saw_unread
            case _:
                any_unread = self._saw_unread or self._hides_thinking
        return max(0, output_tokens - round(self.count * tokens_per_step)) if any_unread else 0


class StreamWatch:
    """Calls `changed` whenever a stream passes between answer text and anything else. It begins as read."""

    def __init__(self, changed: Callable[[bool], None]) -> None:
        self.texts = TextEvents()
        self._changed, self._read, self._counted = changed, True, 0
        self._silent = _SILENT_OUTPUTS - 1  # so that an answer which begins by thinking waits for no rest

    def output_handled(self) -> None:
        """Note that the server has sent whatever one output of the engine gave it to send."""
        self._silent = 0 if self.texts.count > self._counted else self._silent + 1
        self._counted = self.texts.count
        if self._read != (self._silent < _SILENT_OUTPUTS):
            self._read = not self._read
            self._changed(self._read)
