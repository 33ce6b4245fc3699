"""Let the cached tokens be unknown, and record what is learned, saved, refused and stored."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # SQLite changes a column by copying its table.
    with op.batch_alter_table("sweetspot_requests", table_kwargs={"sqlite_with_rowid": False}) as requests:
        requests.alter_column("cached_tokens", nullable=True)
    op.create_table(
        "sweetspot_responses",
        Column("id", Text, primary_key=True),
        Column("key_id", Integer, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("upstream", Text),
        Column("tokens", BigInteger),
        sqlite_with_rowid=False,
    )
    for table in ("sweetspot_keys", "sweetspot_requests"):
        op.add_column(table, Column("pace_ms", Double))
    for kind, names in (
        (Double, ("deadline_s", "held_s", "tower_joules", "pruned_tower_joules")),
        (BigInteger, ("cached_before", "pruned_tokens")),
        (Boolean, ("is_summary",)),
    ):
        for name in names:
            op.add_column("sweetspot_requests", Column(name, kind))
    limits: dict[str, Any] = {"max_input_tokens": BigInteger, "max_joules": Double, "max_joules_per_token": Double}
    for name, type_ in (limits | {"strategy": Text, "keep_first": BigInteger}).items():
        op.add_column("sweetspot_keys", Column(name, type_))
    _create("windows", {"upstream": Text, "place": Integer}, model=Text, fields=Text)
    _create("setups", {"model": Text, "since": Double}, fields=Text)
    _create("refusals", {"hour": Integer, "key_id": Integer, "code": Text, "shadow": Boolean}, requests=BigInteger)
    _create("leases", {"device": Text, "holder": Text}, renewed_at=Double, gone=Boolean, marks=Text)
    for name in ("owned_since", "accounted_at"):
        op.add_column("sweetspot_leases", Column(name, Double))
    _add_teams()


def _add_teams() -> None:
    limits: dict[str, Any] = {"budget_unit": Text, "requests_per_minute": Integer, "max_in_flight": Integer}
    for name, kind in (limits | {"models": Text, "metrics_only": Boolean}).items():
        op.add_column("sweetspot_keys", Column(name, kind))
    _create("teams", {"name": Text}, revision=Integer, spent_joules=Double)
    for name, kind in (limits | {"budget_joules": Double, "budget_period": Text, "window_start": Double}).items():
        op.add_column("sweetspot_teams", Column(name, kind))
    op.execute(
        "INSERT INTO sweetspot_teams (name, revision, spent_joules) "
        "SELECT DISTINCT team, 0, 0.0 FROM sweetspot_keys WHERE team IS NOT NULL"
    )


def _create(table: str, key: dict[str, Any], **others: Any) -> None:
    op.create_table(
        f"sweetspot_{table}",
        *(Column(name, kind, primary_key=True, autoincrement=False) for name, kind in key.items()),
        *(Column(name, kind, nullable=False) for name, kind in others.items()),
        sqlite_with_rowid=False,
    )
