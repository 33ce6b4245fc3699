"""Connections to a ledger's database, which is SQLite or PostgreSQL."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect, Engine, QueuePool, Table, create_engine, inspect, make_url, select
from sqlalchemy.exc import ArgumentError

from serving.ledger.schema import version
from sweetspot.errors import InputError

_LOCK = 0x5357_5350  # any number that all our processes agree on
Result = TypeVar("Result")


@dataclass(frozen=True)
class Database:
    """An open ledger. `label` holds no password; `path` is None for PostgreSQL."""

    engine: Engine
    label: str
    path: Path | None
    begin_writing: str
    """The first statement of a transaction that writes."""

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection whose queries all see the same moment."""
        with self.engine.connect() as connection:
            if self.path is None:
                connection.execution_options(isolation_level="REPEATABLE READ")
            else:
                connection.exec_driver_sql("BEGIN")
            yield connection

    def read(self, query: Callable[..., Result], *arguments: object) -> Result:
        with self.reading() as connection:
            return query(connection, *arguments)

    @contextmanager
    def writing(self, *, alone: bool = False) -> Iterator[Connection]:
        """A transaction that commits when the block ends. Those that run `alone` wait for each other."""
        with self.engine.begin() as connection:
            connection.exec_driver_sql(self.begin_writing)
            if alone and self.path is None:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
            yield connection

    def close(self) -> None:
        self.engine.dispose()


def marked(dialect: Dialect, statement: str) -> str:
    """A statement whose parameters are marked with `?`, as the database's driver wants it."""
    return statement if dialect.name == "sqlite" else statement.replace("?", "%s")


def insert_sql(table: Table, columns: Sequence[str]) -> str:
    return f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


@cache
def upsert_sql(table: Table, *, add: bool = False) -> str:
    """SQL that inserts a row, or else replaces the values under its key or, with `add`, adds to them."""
    values = [column.name for column in table.c if not column.primary_key]
    changes = ", ".join(f"{name} = {f'{table}.{name} + ' * add}excluded.{name}" for name in values)
    action = f"UPDATE SET {changes}" if changes else "NOTHING"
    return (
        f"{insert_sql(table, table.c.keys())} ON CONFLICT ({', '.join(table.primary_key.columns.keys())}) DO {action}"
    )


def run_sql(connection: Connection, statement: str, *parameters: object) -> Sequence[Any]:
    return connection.exec_driver_sql(marked(connection.dialect, statement), parameters).all()


def describe(error: BaseException) -> str:
    """The driver's reason in one line, without the statement or its parameters."""
    cause = getattr(error, "orig", None) or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def connect(location: str, *, create: bool = False, timeout_s: float = 60.0, fsync: bool = True) -> Database:
    """The database at a file name, a `sqlite:///` URL or a `postgresql://` URL, whatever it holds."""
    if location.startswith(("postgresql", "postgres:")) and "://" in location:
        return _postgresql(location, timeout_s)
    if "://" in location and not location.startswith("sqlite:///"):
        raise InputError(
            f"the ledger URL starts with {location.partition('://')[0]}://; give a file name or a postgresql:// URL"
        )
    return _sqlite(location.removeprefix("sqlite:///"), create, timeout_s, fsync)


def unusable(database: Database, error: Exception) -> InputError:
    fix = "check the URL, the server and the role's rights" if database.path is None else "check the file and its disk"
    return InputError(f"cannot use the ledger {database.label}: {describe(error)}; {fix}")


def _sqlite(name: str, create: bool, timeout_s: float, fsync: bool) -> Database:
    if name in ("", ":memory:"):
        raise InputError(f"the ledger {name!r} would not outlive the process; give a file name such as ledger.db")
    path = Path(name).expanduser().absolute()
    if re.search(r"\$[({]|^\$[A-Z_]+$", path.name):  # an empty file of that name would turn authentication off
        raise InputError(f"the ledger {name!r} names a variable that was not expanded; set it, or give a file name")
    try:
        if not path.exists():
            if not create:
                raise InputError(
                    f"there is no ledger at {name}; check the name, or make one with `sweetspot keys add` "
                    "or `sweetspot serve --ledger`"
                )
            path.touch(0o640)
    except OSError as error:
        raise InputError(
            f"cannot create the ledger {name}: {error.strerror}; name a file in a folder that you can write to"
        ) from error

    def reconnect() -> sqlite3.Connection:
        # mode=rw: a reconnection must not put an empty database in the place of a file that was removed.
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=rw", uri=True, timeout=timeout_s, isolation_level=None, check_same_thread=False
        )
        connection.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        return connection

    return Database(create_engine("sqlite://", creator=reconnect, poolclass=QueuePool), name, path, "BEGIN IMMEDIATE")


def _postgresql(location: str, timeout_s: float) -> Database:
    try:
        url = make_url(location)
        if "@" in (url.host or "") + (url.database or ""):  # the rest of a password, which must not be shown
            raise ValueError
    except (ArgumentError, ValueError) as error:
        raise InputError(
            "the ledger URL is malformed; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with an @ in the password as %40"
        ) from error
    timeout_ms = round(timeout_s * 1000)
    defaults = {"connect_timeout": max(2, round(timeout_s)), "tcp_user_timeout": 2 * timeout_ms, "keepalives_idle": 10}
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            # Behind PgBouncer, nothing outlives a transaction: no prepared statement, and no setting.
            connect_args={name: value for name, value in defaults.items() if name not in url.query}
            | {"prepare_threshold": None},
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
    except ImportError as error:
        raise InputError('a PostgreSQL ledger needs psycopg; in the clone, run: pip install ".[postgres]"') from error
    # A gateway that freezes inside a transaction must not keep a key locked against all the others.
    begin = f"SET LOCAL lock_timeout = {timeout_ms}; SET LOCAL idle_in_transaction_session_timeout = {2 * timeout_ms}"
    return Database(engine, url.difference_update_query(["password", "sslpassword"]).render_as_string(), None, begin)


def revision_of(connection: Connection) -> str | None:
    """The ledger's schema, or None if the database holds no ledger."""
    return connection.scalar(select(version)) if inspect(connection).has_table(version.name) else None
