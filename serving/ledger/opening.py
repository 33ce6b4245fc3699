"""Open a ledger for a command or a gateway, according to its schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import func, inspect, select
from sqlalchemy.exc import SQLAlchemyError

from serving.ledger.database import Database, connect, revision_of, unusable
from serving.ledger.schema import REVISION, keys
from sweetspot.errors import InputError


@contextmanager
def opened(
    location: str, *, create: bool = False, writes: bool = False, upgrade: bool = False, **options: Any
) -> Iterator[Database]:
    """A ledger, which is made only with `create`. Any failure of the database in the block becomes an `InputError`.

    One of an older schema is changed only with `upgrade`. Unless the caller `writes`, a SQLite one is read as it is.
    """
    with _in_use(connect(location, create=create, **options)) as database:
        if (revision := _revision_to_open(database, create)) != REVISION:
            from serving.ledger import upgrades  # slow to import, and rarely needed

            if revision is None or upgrade:
                upgrades.upgrade(database)
            elif database.path and not (writes or create):
                upgrades.read_as_current(database)
            else:
                raise InputError(
                    f"the ledger {database.label} has the older schema {revision}; stop its gateways, and run "
                    "`sweetspot ledger upgrade` first"
                )
        yield database


def has_keys(location: str, timeout_s: float) -> bool:
    """Whether there is a ledger here, of any schema, that has ever had a key. It makes and changes nothing."""
    if "://" not in (name := location.removeprefix("sqlite:///")) and not Path(name).expanduser().exists():
        return False
    with _in_use(connect(location, timeout_s=timeout_s)) as database, database.reading() as connection:
        return revision_of(connection) is not None and connection.scalar(select(func.max(keys.c.id))) is not None


@contextmanager
def _in_use(database: Database) -> Iterator[Database]:
    try:
        with closing(database):
            yield database
    except (SQLAlchemyError, sqlite3.Error) as error:
        raise unusable(database, error) from error


def _revision_to_open(database: Database, create: bool) -> str | None:
    with database.reading() as connection:
        revision = revision_of(connection)
        if revision is None and not create:
            raise InputError(f"{database.label} holds no ledger; give the --ledger that `sweetspot serve` writes to")
        if revision is None and database.path is not None and inspect(connection).get_table_names():
            raise InputError(f"{database.label} is another program's database; give the ledger a file of its own")
    if revision is not None and revision > REVISION:
        raise InputError(
            f"the ledger {database.label} has schema {revision}, and this SweetSpot knows schemas up to {REVISION}; "
            "upgrade SweetSpot"
        )
    return revision
