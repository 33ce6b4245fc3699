import random
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import text

from serving.ledger import balances, keys, schema
from serving.ledger.budgets import Claim, Denial, Grant
from serving.ledger.opening import opened
from serving.ledger.records import Amendment, Batch, request_id
from serving.ledger.store import Store
from sweetspot import InputError
from tests.accounting.books import add_key, balance, commit, row, rows, totals
from tests.accounting.programs import free_port
from tests.accounting.rig import eventually


def claim(joules, key_id=1, team=None):
    return Claim(request_id(time.time()), key_id, lambda _: joules, 1, False, team)


def test_a_newer_ledger_is_left_alone(ledger, database):
    with database.writing() as connection:
        connection.execute(text(f"UPDATE {schema.version.name} SET version_num = '9999'"))
    with pytest.raises(InputError, match="upgrade SweetSpot"):
        add_key(ledger)


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be taken for one\n" * 9)
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE theirs (a)")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(InputError, match=path.name):
            add_key(str(path))
        assert path.read_bytes() == before


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2"])
def test_an_error_does_not_show_the_password(password):
    with pytest.raises(InputError, match="the ledger") as error:
        add_key(f"postgresql://me:{password}@127.0.0.1:{free_port()}/db?password=hunter2")
    assert "hunter2" not in str(error.value)


def test_totals_and_balances_agree_with_the_rows(ledger, database):
    add_key(ledger, joules=1e9)
    commit(database, claims=[claim(0)])
    generator = random.Random(0)
    written = [
        row(
            generator.uniform(1, 99),
            time.time() - generator.uniform(0, 3e5),
            key_id=generator.choice([0, 1]),
            model=generator.choice("ab"),
            reserved_joules=generator.choice([None, 50.0]),
        )
        for _ in range(300)
    ]
    commit(database, rows=written[:200])
    commit(database, rows=written[200:], amendments=[Amendment(r, generator.uniform(1, 99)) for r in written[::3]])
    stored, report = rows(ledger), totals(ledger)
    assert (report["requests"], report["metered_requests"]) == (300, 100)
    for figure in ("energy_joules", "metered_joules", "excess_joules"):
        assert report[figure] == pytest.approx(sum(r[figure] or 0 for r in stored))
    assert balance(ledger)["spent_joules"] == pytest.approx(sum(r["energy_joules"] for r in stored if r["key"]))


def test_a_row_is_amended_only_once(ledger, database):
    commit(database, rows=[settled := row(10)], amendments=[Amendment(settled, 12)])
    with closing(Store(database, "test", 30)) as store:
        again = Batch(amendments=[Amendment(settled, 99)])
        with pytest.raises(LookupError):
            store.commit(again)
        store.commit(again)
    assert totals(ledger)["energy_joules"] == rows(ledger)[0]["energy_joules"] == 12


@pytest.mark.slow
def test_concurrent_writers_share_budgets_without_overspending_or_deadlock(ledger, database):
    for name in ("alice", "bob"):
        add_key(ledger, name, joules=500)

    def spend(order):
        with closing(Store(database, str(order), 30)) as store:
            settled = []
            for _ in range(40):
                claims = [claim(7, key_id) for key_id in order]
                decisions = zip(claims, store.commit(Batch(rows=settled, claims=claims)), strict=True)
                granted = [c for c, decision in decisions if isinstance(decision, Grant)]
                settled = [row(7, id=c.id, key_id=c.key_id, reserved_joules=7) for c in granted]
            store.commit(Batch(rows=settled))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(spend, [(1, 2), (2, 1)] * 2))
    assert [(k["spent_joules"], k["reserved_joules"]) for k in (balance(ledger), balance(ledger, "bob"))] == [
        (497, 0)
    ] * 2


def test_concurrent_writers_share_a_teams_budget(ledger, database):
    for name in ("alice", "bob", "carol"):
        add_key(ledger, name, team="search")
    commit(database, rows=[row(100, key_id=3)])
    keys.change_team(database, "search", budget_joules=500.0)

    def spend(key_id):
        with closing(Store(database, str(key_id), 30)) as store:
            while isinstance(store.commit(Batch(claims=[bid := claim(7, key_id, "search")]))[0], Grant):
                store.commit(Batch(rows=[row(7, id=bid.id, key_id=key_id, team="search", reserved_joules=7)]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(spend, (1, 2, 3)))
    (team,) = database.read(lambda connection: balances.list_teams(connection, time.time()))
    assert (team["spent_joules"], team["reserved_joules"], totals(ledger)["energy_joules"]) == (499, 0, 499)


def test_a_budget_starts_afresh_each_period_and_a_late_charge_stays_in_its_own(ledger, database, monkeypatch):
    add_key(ledger, joules=100, period="hour")
    hour = 500_000 * 3600
    monkeypatch.setattr("serving.ledger.store.time.time", lambda: hour + 3599.0)
    spent, late = row(90, key_id=1), row(5, key_id=1)
    assert isinstance(commit(database, rows=[spent], claims=[claim(20)])[0], Denial)
    monkeypatch.setattr("serving.ledger.store.time.time", lambda: hour + 3600.0)
    assert isinstance(commit(database, claims=[claim(20)])[0], Grant)
    assert isinstance(commit(database, rows=[late], claims=[claim(80)])[0], Grant)


def test_only_the_keys_that_have_changed_are_loaded_again(ledger, database):
    def changed_since(revision):
        latest, found = database.read(lambda connection: keys.load_keys(connection, revision))
        return latest, sorted(key.name for key in found.values())

    for name, team in (("a", "one"), ("b", "one"), ("c", "two")):
        add_key(ledger, name, team=team)
    revision, names = changed_since(0)
    assert names == changed_since(revision + 9)[1] == ["a", "b", "c"] and changed_since(revision)[1] == []
    keys.rotate_key(database, "c")
    revision, names = changed_since(revision)
    keys.change_team(database, "one", max_in_flight=3)
    assert (names, changed_since(revision)[1]) == (["c"], ["a", "b"])


def test_a_changed_budget_counts_what_was_already_spent(ledger, database):
    add_key(ledger)
    commit(database, rows=[row(60, key_id=1), row(500, time.time() - 40 * 86400, key_id=1)])
    keys.change_key(database, "alice", budget_joules=100, budget_period="month")
    assert [type(decision) for decision in commit(database, claims=[claim(41), claim(40)])] == [Denial, Grant]


def test_a_reservation_expires_unless_its_gateway_lives(ledger, database):
    add_key(ledger, joules=100)
    commit(database, ttl_s=-1, gateway="alive", claims=[claim(30)])
    commit(database, ttl_s=-1, gateway="dead", claims=[claim(60)])
    commit(database, gateway="alive", heartbeat=True)
    report = totals(ledger)
    assert balance(ledger)["reserved_joules"] == 30
    assert (report["requests"], report["expired_reservations"], report["expired_reservation_joules"]) == (0, 1, 60)


def test_writing_to_a_removed_file_fails(sqlite_ledger):
    with opened(sqlite_ledger, create=True) as database, closing(Store(database, "test", 30)) as store:
        store.commit(Batch(rows=[row()]))
        Path(sqlite_ledger).unlink()
        with pytest.raises(FileNotFoundError):
            store.commit(Batch(rows=[row()]))


def test_a_commit_whose_answer_is_lost_is_not_repeated(cluster):
    ledger, lose_next = cluster.new_database(), threading.Event()
    add_key(ledger, joules=100)

    def pump(source, sink):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if b"COMMIT\0" in data and lose_next.is_set():
                    lose_next.clear()
                    source.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)

    def relay(listener):
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", cluster.port))
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        through_relay = ledger.replace(str(cluster.port), str(listener.getsockname()[1]))
        with opened(through_relay) as database, closing(Store(database, "test", 30)) as store:
            store.commit(Batch(heartbeat=True))
            batch = Batch(rows=[settled := row(10, key_id=1)], amendments=[Amendment(settled, 12)], claims=[claim(80)])
            lose_next.set()
            with pytest.raises(psycopg.OperationalError):
                store.commit(batch)
            eventually(lambda: totals(ledger)["requests"] == 1)
            assert isinstance(store.commit(batch)[0], Grant)
    key = balance(ledger)
    assert (totals(ledger)["energy_joules"], key["spent_joules"], key["reserved_joules"]) == (12, 12, 80)
