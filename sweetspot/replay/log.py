"""A log of requests, and reading one from a table or from JSON."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweetspot.errors import InputError
from sweetspot.fitting.runs import CACHED_NAMES, INPUT_NAMES, OUTPUT_NAMES
from sweetspot.model.prediction import MAX_TOKENS
from sweetspot.replay.log_formats import json_table
from sweetspot.tables import Column, HeaderError, Table, parse_lines
from sweetspot.tables.records import is_json
from sweetspot.tables.stream import open_lines
from sweetspot.tables.values import Floats

_STARTS = ("start time", "started at", "arrival", "arrival time", "arrived at", "timestamp", "time", "start ts")
_COLUMNS = (
    Column(
        "input_tokens",
        "count",
        (*INPUT_NAMES, "input len", "prompt len", "num prefill tokens", "gen_ai.usage.input_tokens"),
    ),
    Column("output_tokens", "count", (*OUTPUT_NAMES, "output len", "num decode tokens", "gen_ai.usage.output_tokens")),
    Column("cached_tokens", "count", (*CACHED_NAMES, "input cached tokens"), required=False, blank="0"),
    Column("start_s", "instant", _STARTS, required=False),
    Column("end_s", "instant", ("end time", "ended at", "finished at", "end ts"), required=False),
    Column("duration_s", "duration", required=False),
    *(Column(name, "duration", required=False, blank="0") for name in ("deadline_s", "held_s")),
    *(Column(name, "duration", required=False, blank="0", unit="ms") for name in ("pace_ms", "unread_pace_ms")),
    Column("unread_tokens", "count", required=False, blank="0"),
)
COLUMN_NAMES = tuple(column.name for column in _COLUMNS)
_TELLTALES = (
    Column("requests", "count", ("num model requests", "num requests", "request count"), required=False),
    *(
        Column(name, "count", aliases, required=False, blank="0")
        for name, aliases in {
            "cache_read_input_tokens": ("gen_ai.usage.cache_read.input_tokens", "input_cache_read"),
            "cache_creation_input_tokens": ("gen_ai.usage.cache_creation.input_tokens", "input_cache_creation"),
            "output_reasoning_tokens": ("reasoning_output_tokens", "output_reasoning"),
        }.items()
    ),
)
_SECONDS_SINCE_1970 = (9e8, 4e9)
_LONG_GAP_S, _ROUNDING_S = 30, 0.01
_MOST_REQUESTS = 10**7


@dataclass(frozen=True, slots=True)
class RequestLog:
    """A log of requests: one array element for each, in the file's order. Times count from the earliest start."""

    input_tokens: Floats
    output_tokens: Floats
    cached_tokens: Floats
    start_s: Floats | None = None
    end_s: Floats | None = None
    deadline_s: Floats | None = None
    """How long each request may be held; 0 is not at all."""
    doubts: tuple[str, ...] = ()
    """Warning codes for what the file left open."""
    held_s: Floats | None = None
    """How long each request waited in a gateway, after its start."""
    pace_s: Floats | None = None
    """The pace at which each one's streamed answer text was served."""
    unread_tokens: Floats | None = None
    """How many of each one's output tokens were not such text. None counts as none."""
    unread_pace_s: Floats | None = None

    def __len__(self) -> int:
        return len(self.input_tokens)

    def warnings(self) -> list[str]:
        """The log's warning codes. Times cut to whole seconds get one, since they make batches that never were."""
        whole = self.start_s is not None and not (self.start_s % 1).any()
        coarse = whole and 1 < len(np.unique(np.asarray(self.start_s))) <= len(self) / 2
        return [*self.doubts, *["coarse_times"] * coarse]

    def typical_lengths(self) -> tuple[float, float]:
        """The input and output length of the request that the mean output token belongs to."""
        weights = self.output_tokens + 1
        inputs, outputs = np.average([self.input_tokens, self.output_tokens], axis=1, weights=weights).tolist()
        return inputs, outputs

    def select(self, rows: NDArray[np.intp]) -> "RequestLog":
        given = ((field.name, getattr(self, field.name)) for field in fields(self))
        chosen: dict[str, Any] = {name: each[rows] for name, each in given if isinstance(each, np.ndarray)}
        return replace(self, **chosen)

    def at_rate(self, per_second: float, duration_s: float | None = None) -> "RequestLog":
        """The same lengths in order, repeated as needed to fill `duration_s`, with seeded Poisson arrivals."""
        count = len(self) if duration_s is None else max(1, round(per_second * duration_s))
        if count > _MOST_REQUESTS:
            raise InputError(f"That rate and duration make {count:,} requests; the limit is {_MOST_REQUESTS:,}.")
        start_s = np.sort(np.random.default_rng(0).uniform(0, count / per_second, count))
        doubts = tuple(code for code in self.doubts if code != "time_unit_assumed")
        lengths = self.select(np.arange(count) % len(self))
        return replace(lengths, start_s=start_s - start_s[0], end_s=None, held_s=None, doubts=doubts)


def read_request_log(path: Path, headings: Mapping[str, str] | None = None, time_unit: str | None = None) -> RequestLog:
    """Read a log of any length, which may be gzipped.

    `headings` gives the file's own heading for any of `COLUMN_NAMES`, and `time_unit` is for times that state none.
    """
    headings = headings or {}
    if unknown := sorted(set(headings) - set(COLUMN_NAMES)):
        raise InputError(f"--columns names {unknown[0]!r}. It can name: {', '.join(COLUMN_NAMES)}.")
    with open_lines(path) as (head, lines):
        table = _table(head, lines, str(path), headings, time_unit or _unit_of_public_trace(head[:100_000]))
    # Mooncake's trace names each prompt's blocks instead, and the ledger has null where an engine did not say.
    uncounted = "cached_tokens" not in table.columns and re.search('"hash_ids"|"cached_tokens": ?null', head[:100_000])
    return _log(table, ["cache_unknown"] if uncounted or "cached_tokens" in table.gappy else [])


def _table(head: str, lines: Iterator[str], place: str, headings: Mapping[str, str], unit: str) -> Table:
    columns = [
        replace(each, heading=headings.get(each.name, ""), unit=each.unit or unit * (each.kind != "count"))
        for each in _COLUMNS
    ]
    try:
        if is_json(head):
            return json_table(head, lines, place, [*columns, *_TELLTALES])
        return parse_lines(lines, place, [*columns, *_TELLTALES])
    except HeaderError as error:
        if "requests_per_s" in head[:1000]:
            raise InputError(f"{place} holds rates, which only `simulate` reads, with a log as --lengths.") from None
        raise InputError(f"{error} Or name the file's own, as in --columns input_tokens=NAME,start_s=NAME.") from None


def _unit_of_public_trace(head: str) -> str:
    """The unit of the `timestamp` column, if the file is BurstGPT's trace or Mooncake's."""
    if head.startswith("Timestamp,") and "Request tokens,Response tokens" in head:
        return "s"
    mooncake = r'\{"timestamp": ?\d+, ?"input_length": ?\d+, ?"output_length": ?\d+, ?"hash_ids"'
    return "ms" if re.match(mooncake, head) and not re.search(r'"timestamp": ?\d+\.', head) else ""


def _log(table: Table, doubts: list[str]) -> RequestLog:
    columns = table.columns
    if "requests" in columns:
        reason = "requests share this row, so their lengths and times are lost. Give a log with a row for each request"
        table.refuse("requests", columns["requests"] > 1, reason)
    inputs, outputs, cached = _tokens(table)
    table.refuse("input_tokens", inputs > MAX_TOKENS, f"is above the limit of {MAX_TOKENS:,} tokens")
    table.refuse("output_tokens", outputs > MAX_TOKENS, f"is above the limit of {MAX_TOKENS:,} tokens")
    log = RequestLog(inputs, outputs, cached, deadline_s=columns.get("deadline_s"))
    log = replace(log, held_s=columns.get("held_s"), pace_s=columns.get("pace_ms"))
    if (name := "unread_tokens" if "unread_tokens" in columns else "output_reasoning_tokens") in columns:
        table.refuse(name, columns[name] > outputs, "exceeds the output tokens")
        log = replace(log, unread_tokens=columns[name], unread_pace_s=columns.get("unread_pace_ms"))
    start, end = columns.get("start_s"), columns.get("end_s")
    if start is None and end is not None:
        if "duration_s" not in columns:
            raise InputError(f"{table.place} has end times and no start times. Add a column start_s, or remove end_s.")
        start = end - columns["duration_s"]
    if start is not None:
        if end is None and "duration_s" in columns:
            end = start + columns["duration_s"]
        elif end is not None:
            table.refuse("end_s", end < start, "is before the request's start")
        if end is not None and log.held_s is not None:
            table.refuse("held_s", log.held_s > end - start + _ROUNDING_S, "is longer than the whole request")
            log = replace(log, held_s=np.minimum(log.held_s, end - start))
        doubts, first_s = doubts + ["time_unit_assumed"] * _unit_in_doubt(table), start.min()
        for times in [start] if end is None else [start, end]:
            times -= first_s  # in place, since a copy of a long log's column is hundreds of megabytes
        log = replace(log, start_s=start, end_s=end)
    # The ledger also has a row for a request that reached no engine.
    served = (inputs > 0) | (outputs > 0)
    return replace(log.select(np.flatnonzero(served)) if 0 < served.sum() < len(log) else log, doubts=tuple(doubts))


def _tokens(table: Table) -> tuple[Floats, Floats, Floats]:
    """All the input tokens, all the output tokens, and the cached ones among the input.

    OpenAI's and OpenTelemetry's counts are whole. Anthropic's input_tokens lacks cache reads and writes, and so does
    Langfuse's bare `input`, whose bare `output` lacks the reasoning.
    """
    columns, headings = table.columns, {name: heading.strip().lower() for name, heading in table.headings.items()}
    inputs, outputs = columns["input_tokens"], columns["output_tokens"]
    name = "cached_tokens" if "cached_tokens" in columns else "cache_read_input_tokens"
    cached = columns.get(name, np.zeros(len(inputs)))

    def headed(column: str, heading: str) -> bool:
        return column in columns and bool(re.search(rf"(?:^|[.(]){heading}\)?$", headings[column]))

    apart = [headings[each] for each in ("cache_read_input_tokens", "cache_creation_input_tokens") if each in columns]
    whole = "prompt" in headings["input_tokens"] or any(".input_tokens" in each for each in apart)
    anthropic = apart and name != "cached_tokens" and not whole
    if anthropic or (headed("input_tokens", "input") and headed(name, "input_cached_tokens")):
        inputs = inputs + cached + columns.get("cache_creation_input_tokens", 0)
    if headed("output_tokens", "output") and "output_reasoning_tokens" in columns:
        outputs = outputs + columns["output_reasoning_tokens"]
    table.refuse(name, cached > inputs, "exceeds the input tokens")
    return inputs, outputs, cached


def _unit_in_doubt(table: Table) -> bool:
    """Whether times that were taken for seconds could well be milliseconds."""
    if "duration_s" in table.unitless and not {"start_s", "end_s"} <= table.columns.keys():
        return True
    if "start_s" not in table.unitless:
        return False
    start = table.columns["start_s"]
    if not np.ptp(start) or _SECONDS_SINCE_1970[0] < start.min() < _SECONDS_SINCE_1970[1]:
        return False
    return bool(not (start % 1).any() or np.ptp(start) / len(start) > _LONG_GAP_S)
