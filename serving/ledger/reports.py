"""What a ledger holds: totals by key, team, model and day, and single requests."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Select, func, select

from serving.ledger.budgets import iso_time
from serving.ledger.records import PROFILE_WARNINGS
from serving.ledger.schema import keys, meters, requests, reservations, usage
from sweetspot.errors import InputError

DIMENSIONS = ("key", "team", "model", "day")
BOUNDARY = "GPU only: CPUs, host memory, storage, network and embodied emissions are not counted"

_JOULES_PER_KWH = 3.6e6
_EPOCH = date(1970, 1, 1)
_SUMS = [column for column in usage.c if not column.primary_key]
_KINDS = {str(column.name): column.type.python_type for column in _SUMS}


@dataclass(frozen=True)
class Factors:
    """From GPU energy to cost and carbon. Neither has a default, since both depend on where the GPUs are."""

    pue: float = 1.0
    grid_gco2e_per_kwh: float | None = None
    price_per_kwh: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = 1 if name == "pue" else 0
            if value is not None and not least <= value <= 1e9:
                raise InputError(f"--{name.replace('_', '-')} is {value:g}; give a number from {least} to 1e9")

    def footprint(self, joules: float) -> dict[str, float | None]:
        kwh = joules / _JOULES_PER_KWH
        grid, price = self.grid_gco2e_per_kwh, self.price_per_kwh
        return {
            "energy_joules": joules,
            "energy_kwh": kwh,
            "cost": None if price is None else kwh * self.pue * price,
            "co2e_grams": None if grid is None else kwh * self.pue * grid,
        }


@dataclass(frozen=True)
class Scope:
    """Which requests: those admitted from `since` to before `until` (whole hours), of one key or of all."""

    since: float = 0.0
    until: float = math.inf
    key_id: int | None = None

    @classmethod
    def of_days(cls, first: str | None, last: str | None, key_id: int | None = None) -> "Scope":
        """From the first day to the last, both included, in UTC."""
        since = 0.0 if first is None else _midnight("since", first)
        until = math.inf if last is None else _midnight("until", last) + 86400
        if first is not None and since >= until:
            raise InputError(f"since is {first}, which is after until ({last}); swap them")
        return cls(since, until, key_id)

    def within(self, column: ColumnElement[Any], unit_s: int) -> ColumnElement[bool]:
        """A condition on a column that counts hours or days."""
        after = column >= int(self.since // unit_s)
        return after if self.until == math.inf else after & (column < math.ceil(self.until / unit_s))


def key_id_of(connection: Connection, name: str) -> int:
    key_id: int | None = connection.scalar(select(keys.c.id).where(keys.c.name == name)) if name.isprintable() else None
    if key_id is None:
        raise InputError(f"the ledger has no key named {name!r}; `sweetspot keys list` shows the names")
    return key_id


def report(
    connection: Connection, scope: Scope, factors: Factors, groupings: Sequence[Sequence[str]], now: float
) -> dict[str, Any]:
    """The totals in scope, and under `by_key`, `by_team_model` and so on a list of them for each grouping."""
    cells = _cells(connection, scope)
    (total,) = _group(cells, (), factors) or [_figures([0] * len(_SUMS), factors)]
    meter = _meter(connection, scope) if scope.key_id is None else None
    idle_joules = meter["idle_joules"] if meter else None
    lost = select(func.count(), func.coalesce(func.sum(reservations.c.joules), 0.0))
    lost = lost.where(reservations.c.expires_at <= min(now, scope.until), reservations.c.expires_at >= scope.since)
    if scope.key_id is not None:
        lost = lost.where(reservations.c.key_id == scope.key_id)
    lost_requests, lost_joules = connection.execute(lost).one()
    return {
        **total,
        "idle_joules": idle_joules,
        "idle": None if idle_joules is None else factors.footprint(idle_joules),
        "meter": meter,
        "expired_reservations": lost_requests,
        "expired_reservation_joules": lost_joules,
        "since": iso_time(scope.since or None),
        "until": None if scope.until > now + 1e9 else iso_time(scope.until),
        "boundary": BOUNDARY,
        **asdict(factors),
        **{f"by_{'_'.join(grouping)}": _group(cells, grouping, factors) for grouping in groupings},
    }


def find_request(connection: Connection, request_id: str, key_id: int | None) -> dict[str, Any] | None:
    row = connection.execute(select_requests(key_id).where(requests.c.id == request_id)).mappings().first()
    return None if row is None else _request(row)


def each_request(connection: Connection, scope: Scope) -> Iterator[dict[str, Any]]:
    """Every request in scope, oldest first, without holding them all in memory."""
    query = select_requests(scope.key_id).where(requests.c.started_at >= scope.since)
    if scope.until < math.inf:
        query = query.where(requests.c.started_at < scope.until)
    return map(_request, connection.execute(query.order_by(requests.c.id).execution_options(yield_per=2000)).mappings())


def select_requests(key_id: int | None) -> Select[Any]:
    query = select(requests, keys.c.name, keys.c.team).outerjoin(keys, keys.c.id == requests.c.key_id)
    return query if key_id is None else query.where(requests.c.key_id == key_id)


REQUEST_FIELDS = (
    *("id", "started_at", "duration_s", "key", "team", "model", "upstream", "profile", "outcome"),
    *("input_tokens", "cached_tokens", "output_tokens", "concurrency", "energy_joules", "method"),
    *("profile_joules", "corrected_joules", "metered_joules", "reserved_joules", "excess_joules"),
    *("tokens_before", "tokens_after", "saved_joules", "shadow", "warnings", "pace_ms", "held_s"),
)


def _request(row: RowMapping) -> dict[str, Any]:
    metered, reserved = row["metered_joules"], row["reserved_joules"]
    joules = row["corrected_joules"] if metered is None else metered
    fields = {
        **row,
        "started_at": datetime.fromtimestamp(row["started_at"], UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
        "key": row["name"],
        "energy_joules": joules,
        "method": "estimated" if metered is None else "metered",
        "excess_joules": None if reserved is None else max(0.0, joules - reserved),
        "warnings": [row["profile_warning"]] if row["profile_warning"] else [],
    }
    return {name: fields[name] for name in REQUEST_FIELDS}


Cell = tuple[dict[str, str | None], Sequence[Any]]


def _cells(connection: Connection, scope: Scope) -> list[Cell]:
    names = {row.id: (row.name, row.team) for row in connection.execute(select(keys.c.id, keys.c.name, keys.c.team))}
    cell = (usage.c.day, usage.c.key_id, usage.c.model)
    # PostgreSQL's sum of integers is a decimal.
    query = select(*cell, *(func.sum(column).cast(column.type) for column in _SUMS)).group_by(*cell)
    query = query.where(scope.within(usage.c.day, 86400), scope.within(usage.c.hour, 3600))
    if scope.key_id is not None:
        query = query.where(usage.c.key_id == scope.key_id)
    cells: list[Cell] = []
    for day, key_id, model, *sums in connection.execute(query):
        key, team = names.get(key_id, (None, None))
        cells.append(({"key": key, "team": team, "model": model, "day": str(_EPOCH + timedelta(day))}, sums))
    return cells


def _group(cells: list[Cell], by: Sequence[str], factors: Factors) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str | None, ...], list[Sequence[Any]]] = defaultdict(list)
    for labels, sums in cells:
        groups[tuple(labels[dimension] for dimension in by)].append(sums)
    rows = [
        dict(zip(by, labels, strict=True)) | _figures([sum(column) for column in zip(*group, strict=True)], factors)
        for labels, group in groups.items()
    ]
    return sorted(rows, key=lambda row: (row.get("day", ""), -row["energy_joules"]))


def _figures(sums: Sequence[Any], factors: Factors) -> dict[str, Any]:
    figures = {name: kind(value) for (name, kind), value in zip(_KINDS.items(), sums, strict=True)}
    # Amendments subtract, which can leave a rounding error where nothing should be left.
    if figures["metered_requests"] == figures["requests"]:
        figures["estimated_joules"] = 0.0
    figures["excess_joules"] = max(0.0, round(figures["excess_joules"], 6))
    footprint = factors.footprint(figures["estimated_joules"] + figures["metered_joules"])
    warnings = [code for code in PROFILE_WARNINGS if figures[f"{code}_requests"]]
    return {"requests": figures["requests"], **footprint, **figures, "warnings": warnings}


def _meter(connection: Connection, scope: Scope) -> dict[str, float] | None:
    sums = (func.sum(column).label(column.name) for column in meters.c if not column.primary_key)
    totals = connection.execute(select(*sums).where(scope.within(meters.c.hour, 3600))).mappings().one()
    return {str(name): value for name, value in totals.items()} if totals["metered_s"] else None


def _midnight(name: str, day: str) -> float:
    try:
        return (date.fromisoformat(day) - _EPOCH).days * 86400.0
    except ValueError:
        raise InputError(f"{name} is {day!r}; give a day as YYYY-MM-DD") from None
