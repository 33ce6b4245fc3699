"""Stretches of a trace of coding agents, as chats of made-up text with the trace's lengths."""

import csv
import random
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from benchmarks.energy_proof.workloads import WORDS

_TYPICAL_TOKENS = 100_000  # about the trace's median prompt
_CONTEXT_TOKENS = 125_000
_LONGEST_OPENING, _LONGEST_STEP = 24_000, 8000
_TASK_TOKENS, _TEMPLATE_TOKENS = 300, 11


@dataclass(frozen=True)
class Session:
    """Each request's input and output tokens, from the session's start. The stretch begins after `first`."""

    name: str
    lengths: list[tuple[int, int]]
    first: int

    def request(self, step: int, seed: str) -> dict:
        """Its first request is a system prompt and a task. What the prompt grew by since is answers and results."""
        opening = _words(self.lengths[0][0] - _TASK_TOKENS, self.name)
        messages = [{"role": "system", "content": opening}, {"role": "user", "content": _words(_TASK_TOKENS, seed)}]
        for number, ((before, written), (after, _)) in enumerate(pairwise(self.lengths[: self.first + step + 1])):
            grown = max(2, after - before - _TEMPLATE_TOKENS)
            said, place = min(written, grown - 1), f"{seed} {self.name} {number}"
            call = {"id": f"c{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
            messages.append({"role": "assistant", "content": _words(said, place), "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": _words(grown - said, f"{place}!")})
        return {"messages": messages, "max_tokens": self.lengths[self.first + step][1]}


def read_sessions(trace: Path, steps: int) -> list[Session]:
    """In the trace's order, each session's first stretch of `steps` between the typical length and the context's.

    A session that was resumed or has been compacted has none, and no result in a stretch may fill the limit.
    """
    sessions = []
    with trace.open(newline="") as file:
        for name, rows in groupby(csv.DictReader(file), lambda row: row["session"]):
            lengths = [(int(row["input_tokens"]), int(row["output_tokens"])) for row in rows]
            growth = [after - before for (before, _), (after, _) in pairwise(lengths)]
            for first in range(1, len(lengths) - steps if lengths[0][0] <= _LONGEST_OPENING else 0):
                typical = _TYPICAL_TOKENS <= lengths[first][0] <= lengths[first + steps][0] <= _CONTEXT_TOKENS
                steady = min(growth[: first + steps]) >= 0 and max(growth[first - 1 : first + steps]) <= _LONGEST_STEP
                if typical and steady:
                    sessions.append(Session(name, lengths, first))
                    break
    return sessions


def _words(tokens: int, seed: str) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))
