"""Open a ledger by file name or URL, and bring its schema up to date."""

import logging
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, QueuePool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from serving.ledger.schema import REVISION, VERSION_TABLE
from sweetspot.errors import InputError

_MIGRATION_LOCK = 0x5357_5350  # any number that all our processes agree on
Result = TypeVar("Result")


@dataclass(frozen=True)
class Database:
    """An open ledger. `label` holds no password; `path` is None for PostgreSQL."""

    engine: Engine
    label: str
    path: Path | None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection whose queries all see the same moment."""
        with self.engine.connect() as connection:
            if self.path is None:
                connection.execution_options(isolation_level="REPEATABLE READ")
            else:
                connection.exec_driver_sql("BEGIN")
            yield connection

    def read(self, query: Callable[[Connection], Result]) -> Result:
        with self.reading() as connection:
            return query(connection)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that commits when the block ends."""
        with self.engine.begin() as connection:
            if self.path is not None:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self.engine.dispose()


def describe(error: BaseException) -> str:
    """The driver's reason in one line, without the statement or its parameters."""
    cause = getattr(error, "orig", None) or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def open_database(location: str, *, create: bool = False, timeout_s: float = 5.0, fsync: bool = True) -> Database:
    """Open the ledger at a file name, a `sqlite:///` URL or a `postgresql://` URL."""
    if location.startswith(("postgresql", "postgres:")) and "://" in location:
        database = _postgresql(location, timeout_s)
    elif "://" in location and not location.startswith("sqlite:///"):
        raise InputError(
            f"the ledger URL starts with {location.partition('://')[0]}://; give a file name or a postgresql:// URL"
        )
    else:
        database = _sqlite(location.removeprefix("sqlite:///"), create, timeout_s, fsync)
    try:
        _migrate(database, create)
    except (SQLAlchemyError, sqlite3.Error) as error:
        database.close()
        raise unusable(database, error) from error
    except InputError:
        database.close()
        raise
    return database


@contextmanager
def opened(location: str, *, create: bool = False) -> Iterator[Database]:
    """A ledger for the length of one command. Any database failure becomes an `InputError`."""
    database = open_database(location, create=create, timeout_s=60.0)
    try:
        yield database
    except SQLAlchemyError as error:
        raise unusable(database, error) from error
    finally:
        database.close()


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

    def connect() -> sqlite3.Connection:
        # mode=rw: a reconnection must not put an empty database in the place of a file that was removed.
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=rw", uri=True, timeout=timeout_s, isolation_level=None, check_same_thread=False
        )
        connection.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        return connection

    return Database(create_engine("sqlite://", creator=connect, poolclass=QueuePool), name, path)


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
            connect_args={name: value for name, value in defaults.items() if name not in url.query},
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
    except ImportError as error:
        raise InputError('a PostgreSQL ledger needs psycopg; in the clone, run: pip install ".[postgres]"') from error

    @event.listens_for(engine, "connect")
    def limit_locks(connection: Any, _record: object) -> None:
        # A gateway that freezes inside a transaction must not keep a key locked against all the others.
        connection.execute(f"SET lock_timeout = {timeout_ms}")
        connection.execute(f"SET idle_in_transaction_session_timeout = {2 * timeout_ms}")
        connection.commit()

    return Database(engine, url.difference_update_query(["password", "sslpassword"]).render_as_string(), None)


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return revision


def _migrate(database: Database, create: bool) -> None:
    with database.reading() as connection:
        revision = _revision(connection)
        if revision == REVISION:
            return
        if revision is None and not create:
            raise InputError(f"{database.label} holds no ledger; give the --ledger that `sweetspot serve` writes to")
        if revision is None and database.path is not None and inspect(connection).get_table_names():
            raise InputError(f"{database.label} is another program's database; give the ledger a file of its own")
    if revision is not None and revision > REVISION:
        raise InputError(
            f"the ledger {database.label} has schema {revision}, and this SweetSpot knows schemas up to {REVISION}; "
            "upgrade SweetSpot"
        )

    from alembic import command  # slow to import, and rarely needed
    from alembic.config import Config

    if database.path is not None:
        _use_write_ahead_log(database.engine)
    with database.writing() as connection:
        if database.path is None:
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "serving.ledger:migrations")
        command.upgrade(config, "head")
    if revision is not None:
        message = "Upgraded the ledger %s from schema %s to %s. An older SweetSpot can no longer open it."
        logging.getLogger("sweetspot.ledger").warning(message, database.label, revision, REVISION)


def _use_write_ahead_log(engine: Engine) -> None:
    # SQLite does not wait for this lock, and two gateways may be creating the file at once.
    for attempts_left in reversed(range(50)):
        try:
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except SQLAlchemyError as error:
            if not attempts_left or "locked" not in describe(error):
                raise
            time.sleep(0.1)
