"""Meters that lie, meters that are slow, and meters that two gateways read."""

import time

import pytest

from serving.metering.correction import Correction
from tests.accounting.books import add_key, rows, totals
from tests.accounting.rig import chat, model
from tests.gateway.harness import until


@pytest.fixture
def metered(site):
    def start(engine, ledger, **accounting):
        accounting = {"ledger": ledger, "meter_interval_s": 0.1, **accounting}
        return site.gateway(settings={"models": [model(engine, metered=True)], "accounting": accounting})

    return start


def ask(gateway, key=None, **options):
    return gateway.post("/v1/chat/completions", chat(**options), key and {"authorization": f"Bearer {key}"})


def test_a_reading_that_the_gpus_cannot_have_drawn_is_withheld(metered, engines, sqlite_ledger, caplog):
    key, engine = add_key(sqlite_ledger, joules=1e5), engines()
    gateway = metered(engine, sqlite_ledger)
    running = gateway.open("POST", "/v1/chat/completions", chat(200), {"authorization": f"Bearer {key}"})
    until(lambda: engine.running)
    engine.reset_counter(engine.counter() + 5e7)
    assert running.getresponse().status == 200
    until(lambda: "works again" in caplog.text)
    assert ask(gateway, key, max_tokens=100).status == 200
    gateway.stop()
    assert [row["method"] for row in rows(sqlite_ledger)] == ["estimated", "metered"]
    assert totals(sqlite_ledger)["meter"]["meter_joules"] < 1e4 and caplog.text.count("cannot draw") == 1


@pytest.mark.parametrize(("metered_joules", "factor"), [(5e7, 20), (1e-9, 1 / 20)])
def test_the_correction_is_bounded_and_soon_recovers(metered_joules, factor):
    correction = Correction(half_life_s=300)
    correction.learn(100, metered_joules, 5, 0)
    assert correction.factor == pytest.approx(factor)
    for second in range(100):
        correction.learn(100, 100, 1, second)
    assert correction.factor == pytest.approx(1, abs=0.2)


def test_a_burst_on_a_slow_exporter_stays_estimated(metered, engines, sqlite_ledger, caplog, monkeypatch):
    monkeypatch.setattr("serving.metering.sources.SLOW_S", 0.5)
    engine = engines()
    engine.counter = lambda: 1e6 + 200 * int(time.monotonic())
    gateway = metered(engine, sqlite_ledger)
    until(lambda: "too slow" in caplog.text)
    ask(gateway, max_tokens=20)
    until(lambda: (totals(sqlite_ledger)["meter"] or {}).get("withheld_joules"))
    assert (rows(sqlite_ledger)[0]["method"], caplog.text.count("too slow")) == ("estimated", 1)
