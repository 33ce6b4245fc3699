"""Budgets hold, and lock nobody out, when clocks jump and when gateways lose their ledger."""

import time

import pytest

from serving.metering.history import MeterHour, Series
from tests.accounting.books import add_key, balance
from tests.gateway.harness import Site


@pytest.fixture
def site():
    site = Site()
    yield site
    site.close()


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
