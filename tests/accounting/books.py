"""Short ways to fill a ledger and to read it back."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sqlalchemy import MetaData, create_engine, select

from serving.ledger import balances, keys, reports, schema
from serving.ledger.opening import opened
from serving.ledger.records import KEY_CACHE_S, Amendment, Batch, Row, request_id
from serving.ledger.request_queries import each_request
from serving.ledger.scope import Scope
from serving.ledger.store import Store
from sweetspot.footprint import Factors


def row(joules=10.0, at=None, **fields):
    at = time.time() if at is None else at
    usual = Row(request_id(at), at, 1.0, 0, "m", "u", "p", "ok", 100, 0, 10, 1.0, joules, joules, *[None] * 4, False)
    return usual._replace(**fields)


def commit(database, ttl_s=30, gateway="test", **batch):
    """As in a gateway, rows and claims name the team that their key is in."""
    teams = dict(database.read(lambda connection: connection.execute(select(*schema.keys.c["id", "team"])).all()))

    def with_team(row):
        return row._replace(team=teams.get(row.key_id) or "") if row.team is None else row

    batch["rows"] = [with_team(row) for row in batch.get("rows", ())]
    batch["amendments"] = [Amendment(with_team(row), joules) for row, joules in batch.get("amendments", ())]
    batch["claims"] = [replace(claim, team=teams.get(claim.key_id)) for claim in batch.get("claims", ())]
    with closing(Store(database, gateway, ttl_s)) as store:
        return store.commit(Batch(**batch))


def add_key(ledger, name="alice", joules=None, period="total", *, wait=False, **options):
    """Returns the secret. With `wait`, not before running gateways know it."""
    budget = {} if joules is None else {"budget_joules": joules, "budget_period": period}
    with opened(ledger, create=True) as database:
        secret = keys.add_key(database, name, **budget, **options)
    time.sleep(KEY_CACHE_S * wait)
    return secret


def totals(ledger, *groupings):
    with opened(ledger) as database, database.reading() as connection:
        return reports.report(connection, Scope(), Factors(), groupings, time.time())


def rows(ledger):
    with opened(ledger) as database, database.reading() as connection:
        return list(each_request(connection, Scope()))


def balance(ledger, name="alice"):
    with opened(ledger) as database, database.reading() as connection:
        return next(key for key in balances.list_keys(connection, time.time()) if key["name"] == name)


def older_ledger_sql(revision):
    return (Path(__file__).parent / f"ledger_{revision}.sql").read_text()


def create_older_tables(connection, revision):
    """Give an empty database of either kind the tables of an earlier release."""
    tables, engine = MetaData(), create_engine("sqlite://")
    with engine.connect() as original:
        original.connection.executescript(older_ledger_sql(revision))
        tables.reflect(original)
    engine.dispose()
    for table in tables.tables.values():
        table.dialect_kwargs["sqlite_with_rowid"] = table.name in ("sweetspot_keys", "sweetspot_version")
        for column in table.c:
            column.type = column.type.as_generic()
    tables.create_all(connection)
    connection.execute(tables.tables["sweetspot_version"].insert().values(version_num=revision))
