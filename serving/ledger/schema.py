"""The ledger's tables. A change here needs a higher `REVISION`, and `upgrades.py` then adds what is new.

Times are Unix seconds. `hour` and `day` count whole hours and days since the epoch, so they are in UTC.
"""

from typing import Any, get_args, get_type_hints

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, String, Table, Text, func

from serving.ledger.records import MeterHour, Row, Stored, TimelineStep, Totals

REVISION = "0006"

metadata = MetaData()
version = Table("sweetspot_version", metadata, Column("version_num", String(32), primary_key=True))


def _columns(record: type, *, but: tuple[str, ...] = ()) -> list[Column[Any]]:
    """A column for each field of a record, which may be null if the field may be None."""
    kinds = {int: BigInteger, float: Double, str: Text, bool: Boolean}
    hints = {name: get_args(hint) or (hint,) for name, hint in get_type_hints(record).items() if name not in but}
    return [Column(name, kinds[hint[0]], nullable=len(hint) > 1) for name, hint in hints.items()]


def _table(name: str, key: dict[str, Any], *columns: Column[Any]) -> Table:
    """A table that is stored in the order of its primary key."""
    primary = (Column(part, kind, primary_key=True, autoincrement=False) for part, kind in key.items())
    return Table(name, metadata, *primary, *columns, sqlite_with_rowid=False)


def _limits() -> list[Column[Any]]:
    """The columns that keys and teams both have."""
    return [
        Column("budget_joules", Double),
        Column("budget_period", Text),
        Column("budget_unit", Text),  # the one in which the budget was typed
        Column("requests_per_minute", Integer),
        Column("max_in_flight", Integer),
        # An edit makes it the highest of all keys and teams, so that a gateway loads only what has changed.
        Column("revision", Integer, nullable=False),
        # The total since `window_start`, kept here so that admission reads one row. A null start makes the next
        # admission add it up again.
        Column("window_start", Double),
        Column("spent_joules", Double, nullable=False),
    ]


keys = Table(
    "sweetspot_keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("team", Text),
    Column("secret_sha256", Text, nullable=False, unique=True),
    Column("admin", Boolean, nullable=False),
    Column("deadline_s", Double),
    *(Column(name, Double) for name in ("pace_ms", "unread_pace_ms")),
    *(Column(name, BigInteger) for name in ("max_input_tokens", "keep_first")),
    *(Column(name, Double) for name in ("max_joules", "max_joules_per_token")),
    Column("strategy", Text),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    *_limits(),
    Column("models", Text),  # a JSON list
    Column("metrics_only", Boolean),
    Column("may_raise_priority", Boolean),
    Column("first_team", Text),  # the team that it was made with, which is that of its requests that name none
    Column("caller", Text),  # the name that a trusted router gives its holder, if the key's own name does not show it
    Index("sweetspot_keys_by_revision", "revision"),
    Index("sweetspot_keys_by_team", "team"),
)

# Every team that a key names has a row.
teams = _table("sweetspot_teams", {"name": Text}, *_limits())

# A row whose `expires_at` has passed holds budget only as `balances.py` says. It stays as the trace of a request
# lost in a crash.
reservations = _table(
    "sweetspot_reservations",
    {"key_id": Integer, "id": Text},
    Column("gateway", Text, nullable=False),
    Column("joules", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
)

# Ids sort by time, so the primary key is the only index that a request has to update.
requests = _table(
    "sweetspot_requests",
    {"id": Text},
    Column("key_id", Integer, nullable=False),
    *_columns(Row, but=("id", "key_id")),
    Column("metered_joules", Double),
)

charged_joules = func.coalesce(requests.c.metered_joules, requests.c.corrected_joules).label("energy_joules")
"""A request's charge: its share of a meter, or else the estimate in its answer."""

responses = _table(
    "sweetspot_responses",
    {"id": Text},
    Column("key_id", Integer, nullable=False),
    *_columns(Stored, but=("id", "key_id")),
)

# Hourly totals of `requests`, written in the same transactions, for hourly budgets and forecasts.
_CELL = {"day": Integer, "key_id": Integer, "model": Text, "hour": Integer}
usage = _table("sweetspot_usage", _CELL, *_columns(Totals, but=("stated_joules",)))

# What reports and longer budgets read. See `totals.py`.
_PLACE = {"level": Integer, "day": Integer, "key_id": Integer, "team": Text, "model": Text, "upstream": Text}
totals = _table("sweetspot_totals", _PLACE, *_columns(Totals, but=("stated_joules",)))

# The replicas on the GPUs of each `source` in `meters` and `timeline`.
meter_replicas = _table("sweetspot_meter_replicas", {"source": Text, "upstream": Text})

meters = _table("sweetspot_meters", {"hour": Integer, "gateway": Text, "source": Text}, *_columns(MeterHour))

# Who reads each GPU's meter. See `leases.py`.
leases = _table(
    "sweetspot_leases",
    {"device": Text, "holder": Text},
    Column("renewed_at", Double, nullable=False),
    Column("gone", Boolean, nullable=False),
    Column("marks", Text, nullable=False),
    Column("owned_since", Double),
    Column("accounted_at", Double),
)

# What the dashboard draws. Rows are deleted after a day.
timeline = _table("sweetspot_timeline", {"start": BigInteger, "gateway": Text, "source": Text}, *_columns(TimelineStep))

# What each upstream's profile is learned from, as JSON. A later window takes an earlier one's place.
windows = _table(
    "sweetspot_windows",
    {"upstream": Text, "place": Integer},
    *(Column(name, Text, nullable=False) for name in ("model", "fields")),
)

# How a model was served from a time on, as JSON. A gateway adds a row when it starts and when it reloads.
setups = _table("sweetspot_setups", {"model": Text, "since": Double}, Column("fields", Text, nullable=False))

refusals = _table(
    "sweetspot_refusals",
    {"hour": Integer, "key_id": Integer, "code": Text, "shadow": Boolean},
    Column("requests", BigInteger, nullable=False),
)
