"""Finding the requests in the JSON that engines, tracing tools and agents write."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sweetspot.errors import InputError
from sweetspot.files import parse_json
from sweetspot.tables import Column, Table
from sweetspot.tables.records import Record, json_objects, records_table, whole_document

Numbered = Iterable[tuple[int, Record]]

_LANGFUSE_USAGE = ("usage_details", "usageDetails")
_LANGFUSE_OTHERS = ("span", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail")
_LANGFUSE_CACHED = re.compile(r"cached|cache_?read", re.IGNORECASE)
_COUNT = re.compile(r"token|input|output|usage|cost", re.IGNORECASE)
_MODEL_CALLS = ("chat", "text_completion", "generate_content")  # OpenTelemetry's gen_ai.operation.name


def json_table(head: str, lines: Iterator[str], place: str, columns: Sequence[Column]) -> Table:
    """The table in a JSON array, JSON Lines, the ledger's export or a benchmark's result. `head` is its start."""
    if head.lstrip().startswith("["):
        rows = parse_json(f'{{"rows":{whole_document(lines, place)}}}', place)["rows"]
    else:
        objects = json_objects(lines, place)
        line, first = next(objects)
        if "input_lens" in first or "total_output_tokens" in first:
            if next(objects, None):
                raise InputError(f"{place} holds several results of vllm bench serve. Give one at a time.")
            return records_table(_benchmark_requests(first, place), place, columns, "request")
        if not isinstance(rows := first.get("rows", first.get("data") if "meta" in first else None), list):
            return records_table(
                _requests(itertools.chain([(line, first)], objects)), place, columns, "line", _is_event
            )
    if not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{place}: each row must be a JSON object.")
    return records_table(_requests(enumerate(rows, 1)), place, columns, "row", _is_event)


def _requests(records: Numbered) -> Numbered:
    """One record a request.

    An agent's transcript repeats a message's id and usage for each of its content blocks; the first has its start,
    and the last its final usage. The spans of agents and tools, and the results of sub-agents, repeat usage too.
    """
    messages: dict[str, tuple[int, Record]] = {}
    for number, record in records:
        message, operation = _part(record, "message"), _operation(record)
        if operation not in (None, *_MODEL_CALLS) or (record.get("type") == "user" and "toolUseResult" in record):
            continue
        if isinstance(message.get("id"), str) and _part(message, "usage"):
            first = messages.setdefault(message["id"], (number, record | {"message": message | {"content": None}}))
            first[1]["message"]["usage"] = message["usage"]
        elif (name := next((name for name in _LANGFUSE_USAGE if name in record), None)) is None:
            yield number, record
        elif str(record.get("type")).lower() not in _LANGFUSE_OTHERS:
            yield number, _with_buckets_added(record, _part(record, name))
    yield from messages.values()


def _with_buckets_added(record: Record, usage: Record) -> Record:
    """A Langfuse generation with plain token counts.

    Its usage is in buckets that do not overlap, such as `input` and `input_cached_tokens`, unless the total shows that
    `input` and `output` already hold the others.
    """
    counts = {name: count for name, count in usage.items() if isinstance(count, int | float)}
    sides = {side: [count for name, count in counts.items() if side in name.lower()] for side in ("input", "output")}
    if not all(sides.values()):
        return record
    totals = {side: sum(each) for side, each in sides.items()}
    if counts.get("total") == counts.get("input", 0) + counts.get("output", 0):
        totals = {side: counts.get(side, 0) for side in sides}
    totals |= {side: math.nan for side in sides if side in usage and side not in counts}  # for the table to refuse
    cached = sum(count for name, count in counts.items() if _LANGFUSE_CACHED.search(name))
    rest = {name: value for name, value in record.items() if not _COUNT.search(name)}
    return rest | {"input_tokens": totals["input"], "output_tokens": totals["output"], "cached_tokens": cached}


def _is_event(record: Record) -> bool:
    """Whether a record without token counts is some other event, such as a user's message, rather than a broken row."""
    if "usage" in record or _operation(record):
        return False
    return "attributes" in record or str(record.get("type", "assistant")).lower() not in ("assistant", "generation")


def _operation(record: Record) -> Any:
    return _part(record, "attributes").get("gen_ai.operation.name")


def _part(record: Record, name: str) -> Record:
    return value if isinstance(value := record.get(name), dict) else {}


def _benchmark_requests(result: Record, place: str) -> Numbered:
    """The requests in a result of `vllm bench serve` that succeeded, since a failed one has no true lengths."""
    lists: dict[str, list[Any]] = {name: value for name, value in result.items() if isinstance(value, list) and value}
    if not {"input_lens", "output_lens"} <= lists.keys():
        raise InputError(f"{place} has only the totals of a benchmark. Run vllm bench serve with --save-detailed.")
    for name in ("output_lens", "start_times", "ttfts", "itls", "errors"):
        if name in lists and len(lists[name]) != len(lists["input_lens"]):
            raise InputError(f"{place}: {name} and input_lens differ in length.")
    for at, input_tokens in enumerate(lists["input_lens"]):
        if "errors" in lists and lists["errors"][at]:
            continue
        request = {"input_tokens": input_tokens, "output_tokens": lists["output_lens"][at]}
        if "start_times" in lists:
            request["start_s"] = lists["start_times"][at]
        if {"ttfts", "itls"} <= lists.keys():
            try:
                request["duration_s"] = lists["ttfts"][at] + sum(lists["itls"][at])
            except (TypeError, OverflowError):
                raise InputError(f"{place}, request {at + 1}: ttfts and itls must hold numbers.") from None
        yield at + 1, request
