"""Tables whose rows are JSON objects."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sweetspot.errors import InputError
from sweetspot.files import parse_json
from sweetspot.tables.columns import Column
from sweetspot.tables.table import Cells, Table, match_columns, to_table

Record = dict[str, Any]

_DEEPEST = 8


def json_objects(text: str, place: str) -> Iterator[tuple[int, Record]]:
    """With its line number, each object of a JSON Lines file, or the one object of a JSON file."""
    lines = [(number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    if len(lines) > 1 and lines[0][1].rstrip().endswith("}") and lines[1][1].lstrip().startswith("{"):
        for number, line in lines:
            yield number, parse_json(line, place, first_line=number)
    else:
        yield 1, parse_json(text, place)


def records_table(records: Iterable[tuple[int, Record]], place: str, columns: Sequence[Column], row_word: str) -> Table:
    """A nested field is known by its last key, or by its whole path, as in usage.prompt_tokens."""
    lines: list[int] = []
    fields: dict[str, dict[int, str]] = {}
    headings: dict[str, str | None] = {}
    for row, (number, record) in enumerate(records):
        lines.append(number)
        for path, value in _leaves(record):
            if path not in headings:
                names = [path, path.rpartition(".")[2]]
                headings[path] = next((n for n in names if any(c.unit_in(n) is not None for c in columns)), None)
            if headings[path]:
                fields.setdefault(path, {})[row] = str(value).strip().replace("\n", "\\n")
    if not lines:
        raise InputError(f"{place} has no rows.")
    # A field such as "input" may hold the prompt itself.
    paths = [path for path, values in fields.items() if any(v[:1].isdigit() or v[:1] == "-" for v in values.values())]
    names = [headings[path] or path for path in paths]
    cells = {
        column: Cells(names[at], paths[at], "\n".join(fields[paths[at]].get(row, "") for row in range(len(lines))))
        for column, at in match_columns(names, columns, place).items()
    }
    return to_table(cells, place, lines, place, decimal=".", row_word=row_word)


def _leaves(record: Record, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            if depth < _DEEPEST:
                yield from _leaves(value, f"{prefix}{key}.", depth + 1)
        elif value is not None and not isinstance(value, list):
            yield prefix + key, value
