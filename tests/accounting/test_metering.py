"""Meters, through gateway processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.accounting.books import add_key, balance, rows, totals
from tests.accounting.rig import chat, eventually, model


def accounted(report):
    return report["metered_joules"] + report["idle_joules"] + report["meter"]["withheld_joules"]


def wait_until_metered(gateway, answer, key=None):
    eventually(lambda: gateway.row(answer, key)["method"] == "metered")
    return gateway.row(answer, key)


def test_shares_plus_idle_equal_the_counter_and_a_wrong_profile_is_corrected(ledger, engines, gateways):
    key, engine = add_key(ledger, joules=1e9), engines(idle_watts=1e-3)
    before = engine.counter()
    gateway = gateways(model(engine, metered=True, profile="llama-3.2-1b@h100-trtllm"), ledger=ledger)
    uncorrected = gateway.call("/v1/energy/quote", chat(), key)[2]["energy_joules"]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: gateway.ask(key, max_tokens=100 + 5 * n, words=50 * n)[2], range(1, 25)))
    assert {answer["energy"]["method"] for answer in answers} == {"estimated"}
    amended = [wait_until_metered(gateway, answer, key) for answer in answers]
    assert [row["corrected_joules"] for row in amended] == [answer["energy"]["energy_joules"] for answer in answers]

    ratio = sum(row["metered_joules"] for row in amended) / sum(row["profile_joules"] for row in amended)
    assert ratio > 3
    assert gateway.call("/v1/energy/quote", chat(), key)[2]["energy_joules"] / uncorrected == pytest.approx(ratio, 0.02)
    assert (
        "sweetspot_profile_drift_ratio{" in gateway.call("/metrics", key=add_key(ledger, "a", admin=True, wait=True))[2]
    )

    gateway.ask(key, max_tokens=50)  # only the shutdown can amend this one
    gateway.stop()
    report = totals(ledger)
    assert report["metered_requests"] == report["requests"] == 25
    assert report["energy_joules"] + report["idle_joules"] == pytest.approx(engine.counter() - before, rel=1e-3)
    assert balance(ledger)["spent_joules"] == pytest.approx(report["energy_joules"])
    assert report["excess_joules"] == pytest.approx(sum(row["excess_joules"] for row in rows(ledger)))


def test_the_meter_gives_an_embedding_its_share_beside_a_chat(sqlite_ledger, engines, gateways):
    gateway = gateways(model(engines(idle_watts=1e-3), metered=True), ledger=sqlite_ledger)
    with ThreadPoolExecutor() as pool:
        chatting = pool.submit(gateway.ask, max_tokens=300)
        embedded = gateway.call("/v1/embeddings", {"model": chat()["model"], "input": "word " * 20_000})[2]
    for answer in (embedded, chatting.result()[2]):
        row = wait_until_metered(gateway, answer)
        assert row["metered_joules"] == pytest.approx(row["profile_joules"], rel=0.4)


def test_each_upstream_pays_for_its_own_gpus_and_a_shared_gpu_is_paid_for_once(sqlite_ledger, engines, gateways):
    shared, own, neighbour, unmetered = (engines(idle_watts=1e-3) for _ in range(4))
    before = shared.counter(), own.counter()
    gateway = gateways(
        model(shared, "shared", metered=True),
        model(neighbour, "neighbour", upstream={"meter": shared.meter}),
        model(own, "own", metered=True),
        model(unmetered, "unmetered"),
        ledger=sqlite_ledger,
    )
    eventually(lambda: gateway.call("/metrics")[2].count("sweetspot_power_watts{") == 2)  # they have been seen idle
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda name: gateway.ask(model=name, max_tokens=200), ["shared", "neighbour", "own", "unmetered"])
        )
    gateway.stop()
    report = totals(sqlite_ledger, ["model"])
    metered = {group["model"]: group["metered_joules"] for group in report["by_model"]}
    assert metered["shared"] + metered["neighbour"] == pytest.approx(shared.counter() - before[0], rel=0.01)
    assert metered["own"] == pytest.approx(own.counter() - before[1], rel=0.01)
    assert min(metered["shared"], metered["neighbour"]) > 0 == metered["unmetered"]


def test_serving_goes_on_when_the_meter_fails_or_resets(sqlite_ledger, engines, gateways):
    engine = engines()
    gateway = gateways(model(engine, metered=True), ledger=sqlite_ledger, meter_interval_s=0.1)

    def meter_is(state):
        eventually(lambda: set(gateway.call("/health")[2]["meters"].values()) == {state})

    engine.meter_works = False
    meter_is("failing")
    assert gateway.ask()[0] == 200
    engine.meter_works = True
    meter_is("ok")
    with ThreadPoolExecutor(1) as pool:
        across_reset = pool.submit(gateway.ask, max_tokens=400)
        eventually(lambda: engine.running)
        time.sleep(0.3)
        engine.reset_counter()
        assert across_reset.result()[0] == 200
    meter_is("ok")
    wait_until_metered(gateway, gateway.ask(max_tokens=100)[2])
    gateway.stop()
    report = totals(sqlite_ledger)
    assert [row["method"] for row in rows(sqlite_ledger)] == ["estimated", "estimated", "metered"]
    assert accounted(report) == pytest.approx(report["meter"]["meter_joules"])
    assert min(report["meter"]["unmetered_s"], report["meter"]["withheld_joules"]) > 0
    assert "requests stay estimated" in "".join(gateway.log)
