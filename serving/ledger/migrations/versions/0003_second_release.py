"""Let the cached tokens be unknown, and record paces, what is learned, and who owns each stored response."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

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
    for table, more in (("sweetspot_windows", ["place"]), ("sweetspot_profiles", [])):
        op.create_table(
            table,
            Column("upstream", Text, primary_key=True),
            *(Column(name, Integer, primary_key=True, autoincrement=False) for name in more),
            *(Column(name, Text, nullable=False) for name in ("model", "fields")),
            sqlite_with_rowid=False,
        )
