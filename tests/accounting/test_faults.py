"""Budgets hold, and lock nobody out, when clocks jump and when gateways lose their ledger."""

import asyncio
import threading
import time
from contextlib import closing
from types import SimpleNamespace

from serving.accounting.ledger_client import MANY_KEYS
from serving.ledger import keys
from serving.ledger.opening import opened
from serving.ledger.writer import Writer
from serving.metering.history import MeterHour, Series
from tests.accounting.books import add_key, balance, totals
from tests.accounting.programs import Cable
from tests.accounting.rig import model
from tests.gateway.harness import until


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def test_a_clock_that_steps_forward_and_back_locks_no_key_out(site, ledger, monkeypatch):
    key, engine, now = bearer(add_key(ledger, joules=300, period="day")), site.engine(), time.time
    gateway, hours = site.gateway(engine, settings={"accounting": {"ledger": ledger}}), Series(MeterHour, 3600, 3600)

    def served_on(day):
        monkeypatch.setattr(time, "time", lambda: now() % 3600 + (20_000 + day) * 86400)
        list(hours.over(time.monotonic(), time.monotonic()))
        assert list(hours.changes()) == [(20_000 + day) * 24]
        return next(n for n in range(100) if gateway.chat(headers=key, max_tokens=8).status == 429)

    assert [served_on(day) > 0 for day in (0, 5, 0, 1)] == [True, True, False, True]
    assert 0 < balance(ledger)["spent_joules"] < 400


def test_a_gateway_that_is_cut_off_keeps_its_reservations(site, cluster):
    ledger, slow, quick = cluster.new_database(), site.engine(), site.engine()
    key, slow.gather = bearer(add_key(ledger, joules=300)), 99
    slow.prompt_tokens = quick.prompt_tokens = 10
    with closing(Cable(cluster.port)) as cable:
        through_cable = {"ledger": ledger.replace(str(cluster.port), str(cable.port)), "reservation_ttl_s": 1}
        first = site.gateway(slow, settings={"accounting": through_cable})
        second = site.gateway(quick, settings={"accounting": {"ledger": ledger}})
        running = [first.open_chat(headers=key, max_tokens=8) for _ in range(3)]
        until(lambda: len(slow.seen) == 3)
        cable.cut()
        until(lambda: totals(ledger)["expired_reservations"] == 3)
        for connection in running:
            slow.gather = 1
            assert b"ledger_unavailable" in connection.getresponse().read()
        served = next(n for n in range(100) if second.chat(headers=key, max_tokens=8).status == 429)
        cable.mend()
        until(lambda: totals(ledger)["requests"] == served + 3)
        first.stop()
    assert served > 0 and balance(ledger)["spent_joules"] <= 300 and balance(ledger)["reserved_joules"] == 0


def test_a_gateway_stops_though_its_ledger_is_frozen(cluster, engines, gateways):
    ledger = cluster.new_database()
    admin = add_key(ledger, "root", admin=True)
    with opened(ledger, writes=True) as database:
        secrets = [keys.add_key(database, f"key {n}") for n in range(MANY_KEYS)]
    with closing(Cable(cluster.port)) as cable:
        through_cable = ledger.replace(str(cluster.port), str(cable.port))
        gateway = gateways(model(engines(), metered=True), ledger=through_cable, ledger_timeout_s=1)
        until(lambda: gateway.call("/v1/energy/usage", key=admin)[0] == 200, 60)
        cable.flowing.clear()
        assert [gateway.call("/v1/energy/usage", key=key)[0] for key in (admin, secrets[0])] == [503, 503]
        assert gateway.ask(admin)[0] == 200
        gateway.stop()
    log = "".join(gateway.log)
    assert gateway.process.returncode == 0 and "Not in the ledger" in log and "Traceback" not in log


def test_a_pause_of_the_gateway_does_not_time_a_commit_out():
    answering = threading.Event()
    store = SimpleNamespace(commit=lambda batch: answering.wait(10) and [], close=lambda: None)

    async def main():
        writer = Writer(store, timeout_s=1)
        committed = writer.committed()
        await asyncio.sleep(0)
        time.sleep(1.1)
        await asyncio.sleep(0.01)
        answering.set()
        await writer.close()
        return await committed, writer.failures

    assert asyncio.run(main()) == (True, 0)
