"""Tables whose rows are JSON objects."""

import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, tee
from typing import Any

from sweetspot.errors import InputError
from sweetspot.files import MAX_BYTES, parse_json
from sweetspot.tables.columns import Column
from sweetspot.tables.table import Cells, Table, match_columns, to_table
from sweetspot.tables.text_column import PART_ROWS, TextColumn

Record = dict[str, Any]

_DEEPEST = 8
_LONGEST_CELL = 100  # no number or time is longer, and a prompt need not be kept
_NUMBER = re.compile(r"(?m)^[-\d]")


def is_json(head: str) -> bool:
    """Whether a file that begins so is JSON. Comments pass, so that the parser can say where they are."""
    return bool(re.match(r"\s*\[\s*[{\]]|\s*(?:(?:#|//|```).*\n\s*)*\{", head))


def json_objects(lines: Iterable[str], place: str) -> Iterator[tuple[int, Record]]:
    """With its line number, each object of a JSON Lines file, or the one object of a JSON file."""
    first, again = tee(lines)
    start = list(islice(filter(None, map(str.strip, first)), 2))
    del first  # or it would keep every line that is read from here on
    if len(start) == 2 and start[0].endswith("}") and start[1].startswith("{"):
        for number, line in enumerate(again, 1):
            if line.strip().rstrip("\x1a\0"):
                yield number, parse_json(line, place, first_line=number)
    else:
        yield 1, parse_json(whole_document(again, place), place)


def whole_document(lines: Iterable[str], place: str) -> str:
    """The lines of one JSON document, joined. It cannot be parsed a line at a time, so its size is limited."""
    text = io.StringIO()
    for line in lines:
        if text.write(line) and text.tell() > MAX_BYTES:
            raise InputError(f"{place} is one JSON document of over {MAX_BYTES // 2**20} MiB. Save it as JSON Lines.")
    return text.getvalue().rstrip("\x1a\0")


def records_table(
    records: Iterable[tuple[int, Record]],
    place: str,
    columns: Sequence[Column],
    row_word: str,
    skips: Callable[[Record], bool] = lambda record: False,
) -> Table:
    """Read the given columns from numbered records. One with no required field is left out if `skips` says so.

    A nested field is known by the longest end of its path that names a column, as in usage.prompt_tokens.
    """

    @cache
    def heading_of(path: str) -> str | None:
        keys = path.split(".")
        ends = (".".join(keys[start:]) for start in range(len(keys)))
        return next((end for end in ends if any(column.unit_in(end) is not None for column in columns)), None)

    @cache
    def is_required(path: str) -> bool:
        return any(column.required and column.unit_in(heading_of(path) or "") is not None for column in columns)

    def rows() -> Iterator[dict[str, str]]:
        for number, record in records:
            row = {path: str(value).strip() for path, value in leaves(record) if heading_of(path)}
            if any(is_required(path) and cell[:1].isdigit() for path, cell in row.items()) or not skips(record):
                lines.append(number)
                yield {path: cell[:_LONGEST_CELL].replace("\n", "\\n") for path, cell in row.items()}

    lines, source = array("q"), rows()
    fields: dict[str, TextColumn] = {}
    while part := list(islice(source, PART_ROWS)):
        for path in dict.fromkeys(chain(fields, *part)):
            text = fields.setdefault(path, TextColumn())
            while text.rows < len(lines) - len(part):  # the field first appears in this part
                text.append("\n" * (PART_ROWS - 1))
            text.append("\n".join([row.get(path, "") for row in part]))
    if not lines:
        raise InputError(f"{place} has no rows.")
    # A field such as "input" may hold the prompt itself.
    paths = [path for path, text in fields.items() if any(map(_NUMBER.search, text))]
    names = [heading_of(path) or path for path in paths]
    cells = {
        column: Cells(names[at], paths[at], fields[paths[at]])
        for column, at in match_columns(names, columns, place).items()
    }
    return to_table(cells, place, lines, place, decimal=".", row_word=row_word)


def leaves(record: Record, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each single value of a record, with its path, such as usage.prompt_tokens."""
    for key, value in record.items():
        if isinstance(value, dict):
            if depth < _DEEPEST:
                yield from leaves(value, f"{prefix}{key}.", depth + 1)
        elif value is not None and not isinstance(value, list):
            yield prefix + key, value
