"""Meters that lie, meters that are slow, and meters that two gateways read."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from serving.metering.correction import Correction
from tests.accounting.books import add_key, rows, totals
from tests.accounting.programs import Cable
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
    monkeypatch.setattr("serving.metering.gpu_group.SLOW_S", 0.5)
    engine = engines()
    engine.counter = lambda: 1e6 + 200 * int(time.monotonic())
    gateway = metered(engine, sqlite_ledger)
    until(lambda: "too slow" in caplog.text)
    ask(gateway, max_tokens=20)
    until(lambda: (totals(sqlite_ledger)["meter"] or {}).get("withheld_joules"))
    assert (rows(sqlite_ledger)[0]["method"], caplog.text.count("too slow")) == ("estimated", 1)


@pytest.mark.slow
def test_in_a_rolling_update_no_joule_is_charged_twice_and_no_second_is_hidden(metered, engines, sqlite_ledger):
    ledger = sqlite_ledger
    engine, began_s = engines(idle_watts=1e-3), time.monotonic()
    before, old = engine.counter(), metered(engine, ledger)
    first_s, new = time.monotonic(), metered(engine, ledger)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda gateway: ask(gateway, max_tokens=400).energy, [old, new] * 4))
    old.stop()
    time.sleep(1)
    handed_over = ask(new, max_tokens=100).energy
    new.stop()
    time.sleep(0.5)
    last = metered(engine, ledger)
    last_s = time.monotonic()
    last.stop()
    methods, report = {row["id"]: row["method"] for row in rows(ledger)}, totals(ledger)
    assert [methods[each["request_id"]] for each in (*answers, handed_over)] == ["metered", "estimated"] * 4 + [
        "metered"
    ]
    meter, drawn = report["meter"], engine.counter() - before
    assert meter["meter_joules"] == pytest.approx(drawn, rel=0.001)
    assert report["metered_joules"] + meter["idle_joules"] + meter["withheld_joules"] == pytest.approx(drawn, rel=0.001)
    assert meter["withheld_joules"] == pytest.approx(report["metered_joules"], rel=0.35)
    assert min(each["concurrency"] for each in answers[4:]) > 2.5  # each gateway has two
    assert meter["unmetered_s"] > 0.5
    assert last_s - first_s < meter["metered_s"] + meter["unmetered_s"] < time.monotonic() - began_s


@pytest.mark.slow
def test_a_meter_whose_owner_is_cut_off_passes_on_but_charges_nobody_for_its_work(
    metered, engines, cluster, monkeypatch
):
    for module in ("ledger.leases", "metering.meter_lease"):
        monkeypatch.setattr(f"serving.{module}.LEASE_S", 2.0)
    monkeypatch.setattr("serving.metering.gpu_group.PATIENCE_S", 0.5)
    ledger, engine = cluster.new_database(), engines()
    key, began_s = add_key(ledger, "ops", admin=True), time.monotonic()
    with closing(Cable(cluster.port)) as cable:
        cut_off, other = metered(engine, ledger.replace(str(cluster.port), str(cable.port))), metered(engine, ledger)
        cut_s = time.monotonic()
        cable.cut()
        until(lambda: re.search(rb"meter_owner\S* 1", other.get("/metrics", {"authorization": f"Bearer {key}"}).data))
        assert [ask(each, key).status for each in (cut_off, other)] == [200, 200]
        time.sleep(1)
        cable.mend()
        cut_off.stop()
    ask(other, key, max_tokens=400)
    ask(other, key, max_tokens=50)
    served_s = time.monotonic() - cut_s
    other.stop()
    meter, (first, second, _, last) = totals(ledger)["meter"], [row["method"] for row in rows(ledger)]
    assert (first, second, last) == ("estimated", "estimated", "metered")
    assert meter["unmetered_s"] > 0
    assert served_s < meter["metered_s"] + meter["unmetered_s"] < time.monotonic() - began_s


@pytest.mark.slow
def test_a_reload_keeps_the_correction_and_opens_and_closes_meters(site, engines, sqlite_ledger):
    first, second = engines(idle_watts=1e-3), engines(idle_watts=1e-3)
    before, wrong = first.counter() + second.counter(), {"metered": True, "profile": "llama-3.2-1b@h100-trtllm"}

    def settings(*models):
        return {"models": models, "accounting": {"ledger": sqlite_ledger, "meter_interval_s": 0.1}}

    gateway = site.gateway(settings=settings(model(first, **wrong)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ask(gateway, max_tokens=300), range(4)))
    until(lambda: totals(sqlite_ledger)["metered_requests"] == 4)
    gateway.reload(
        settings=settings(model(first, upstream={"read_timeout_s": 9}, **wrong), model(second, "n", **wrong))
    )
    assert ask(gateway).energy["correction"] > 3
    running = gateway.open("POST", "/v1/chat/completions", chat(200))
    until(lambda: first.running)
    gateway.reload(settings=settings(model(second, "n", **wrong)))
    assert (running.getresponse().status, ask(gateway, model="n", max_tokens=100).status) == (200, 200)
    until(lambda: totals(sqlite_ledger)["metered_requests"] == 7)
    gateway.reload(settings=settings(model(first, **wrong)))
    gateway.stop()
    drawn = first.counter() + second.counter() - before
    assert totals(sqlite_ledger)["meter"]["meter_joules"] == pytest.approx(drawn, rel=1e-3)
