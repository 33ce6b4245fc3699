"""Budgets hold, and lock nobody out, when clocks jump and when gateways lose their ledger."""

import time
from contextlib import closing

from serving.metering.history import MeterHour, Series
from tests.accounting.books import add_key, balance, totals
from tests.accounting.programs import Cable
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
