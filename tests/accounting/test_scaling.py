"""`sweetspot_load` and `sweetspot_replicas_needed`, from gateways in front of simulated engines."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from serving.ledger.demand_queries import hourly_totals, latest_demand
from serving.ledger.opening import opened
from serving.scaling import ledger_forecast
from sweetspot import load_profile
from sweetspot.scheduling.capacity import demand_of
from tests.accounting.books import commit, row
from tests.accounting.programs import Cable
from tests.accounting.rig import PROFILE, FaultyEngine, chat, model
from tests.gateway.harness import until


class Counting(FaultyEngine):
    """Its counts are those of one of so many engines, and it has `others` in flight from elsewhere."""

    engines, others, more = 1, 0, ""

    async def _metrics(self, _):
        return web.Response(text=f"vllm:num_requests_running {self.running // self.engines + self.others}\n{self.more}")


@pytest.fixture
def counting():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Counting(**options))


@pytest.fixture
def hold_open():
    """Begins answers that go on until the test ends."""
    with ExitStack() as stack:
        yield lambda gateway, count: [
            stack.enter_context(closing(gateway.open("POST", "/v1/chat/completions", chat(None, 360, stream=True))))
            for _ in range(count)
        ]


def gauges(gateway, name):
    families = text_string_to_metric_families(gateway.get("/metrics").data.decode())
    return [sample.value for family in families if family.name == f"sweetspot_{name}" for sample in family.samples]


def start(site, *engines, ledger=None, **settings):
    upstreams = {"upstreams": [engine.url for engine in engines]}
    return site.gateway(
        settings={"models": [model(engines[0], **upstreams, **settings)], "accounting": {"ledger": ledger}}
    )


def test_a_pace_is_not_load(site, engines, hold_open):
    stock, paced = engines(token_s=1), engines(token_s=1, paces=True)
    gateways = start(site, stock), start(site, paced, pace_ms=25)
    assert gauges(gateways[0], "load") == [0] and gauges(gateways[0], "replicas_needed") == [1]
    # The same rate keeps so many in flight at 6 ms a token, and at 25 ms.
    hold_open(gateways[0], 8), hold_open(gateways[1], 32)
    until(lambda: (stock.running, paced.running) == (8, 32))
    assert gauges(gateways[1], "load") == pytest.approx(gauges(gateways[0], "load"), rel=0.15)
    assert 0.15 < gauges(gateways[1], "load")[0] < 0.35


def test_the_plugins_load_is_believed_and_the_need_outlasts_it(site, counting):
    engine = counting()
    engine.more = 'sweetspot_load{engine="0",model_name="m"} 2.5\n'
    gateway = start(site, engine, scheduling={"spare_replicas": 1})
    until(lambda: gauges(gateway, "load") == [2.5])
    assert gauges(gateway, "replicas_needed") == [5]
    engine.more = 'sweetspot_load{engine="0",model_name="m"} 1e-05\n'
    until(lambda: gauges(gateway, "load") == [1e-5])
    assert gauges(gateway, "replicas_needed") == [5]


def test_another_gateways_requests_count_for_the_load_the_packing_and_the_charge(site, counting):
    first, second = counting(), counting()
    gateway = start(site, first, second, scheduling={"target_token_ms": 10})
    alone = gateway.post("/v1/chat/completions", chat(200, 1000)).energy
    first.others, second.others = 200, 9
    until(lambda: (loads := gauges(gateway, "load"))[0] > 1 > loads[1] > 0 and gauges(gateway, "replicas_needed"))
    shared = gateway.post("/v1/chat/completions", chat(200, 1001)).energy
    assert (len(first.bodies), len(second.bodies), alone["concurrency"], shared["concurrency"]) == (1, 1, 1, 10)
    assert shared["energy_joules"] < alone["energy_joules"] / 3


@pytest.mark.slow
@pytest.mark.parametrize("behind", [1, 4])
def test_a_load_balancer_is_warned_of_and_charged_by_its_engines_counts(site, counting, hold_open, caplog, behind):
    engine = counting(token_s=0.2)
    engine.engines, gateway = behind, start(site, engine)
    hold_open(gateway, 15)

    def energy():
        return gateway.post("/v1/chat/completions", chat(25 if behind == 1 else 1)).energy

    until(lambda: behind == 1 or "is not one engine" in caplog.text, 60)
    until(lambda: (each := energy())["concurrency"] == pytest.approx(16 / behind, rel=0.3) and each, 60)
    assert ("upstream_not_one_engine" in energy()["warnings"]) == ("is not one engine" in caplog.text) == (behind > 1)


def test_data_parallel_ranks_behind_one_address_are_not_one_engine(site, counting, caplog):
    engine = counting()
    engine.more = 'vllm:num_requests_running{engine="1"} 0\n'
    gateway = start(site, engine)
    until(lambda: gauges(gateway, "load") and "about 2 share its requests" in caplog.text)


def busy_rows(at, count, **fields):
    """A burst of long prompts, of which a replica can take about three a second."""
    lengths = {"input_tokens": 10_000, "output_tokens": 250, **fields}
    return [row(at=at + number / count, **lengths) for number in range(count)]


def test_sidecars_on_one_ledger_give_the_need_of_all_their_traffic(site, engines, database, ledger):
    commit(database, rows=busy_rows(time.time() - 200, 1200) + busy_rows(time.time() - 200, 900, model="another"))
    first, second = (start(site, engines(), ledger=ledger) for _ in range(2))
    [needed] = until(
        lambda: (one := gauges(first, "replicas_needed")) == gauges(second, "replicas_needed") != [1] and one
    )
    assert 7 <= needed <= 16


def test_the_latest_minutes_count_requests_as_they_end_and_not_their_cached_tokens(database):
    cost, lengths = load_profile(PROFILE).time, {"input_tokens": 100_000, "output_tokens": 50}
    rows = [row(at=9000, duration_s=990, cached_tokens=99_000, **lengths), row(at=9900, cached_tokens=None, **lengths)]
    commit(database, rows=[*rows, row(at=9999.5), row(at=9950, concurrency=None)])
    latest, cached_share = database.read(lambda connection: latest_demand(connection, "m", cost, 10_000, 40))
    assert latest[0] == pytest.approx(demand_of(cost, 100_000, 50, 99_000))
    assert latest[1] == pytest.approx(demand_of(cost, 100_000, 50, 0))
    assert (set(latest[2:]), cached_share) == ({(0, 0, 0)}, 0.495)


def test_yesterdays_rush_is_expected_one_start_up_ahead(site, engines, database, ledger):
    hour = int(time.time() // 3600)
    rush = [row(at=3600 * (hour - 24 + ahead) + 5, input_tokens=10_000, output_tokens=250) for ahead in (2, 3)]
    commit(database, rows=[row(at=3600 * (hour - 30)), *rush])
    with database.engine.begin() as connection:
        scaled = ", ".join(f"{name} = {name} * 50000" for name in ("requests", "input_tokens", "output_tokens"))
        connection.exec_driver_sql(f"UPDATE sweetspot_usage SET {scaled}")
    assert len(database.read(lambda connection: hourly_totals(connection, "m", hour, 14))) == 3
    slow, quick = (start(site, engines(), ledger=ledger, scheduling={"start_up_s": each}) for each in (7300, 60))
    until(lambda: gauges(slow, "replicas_needed")[0] > 5)
    assert gauges(quick, "replicas_needed") == [1]


def test_with_the_ledger_down_the_need_is_that_of_the_present_load(site, counting, cluster, monkeypatch):
    monkeypatch.setattr(ledger_forecast, "EVERY_S", 0.1)
    ledger, engine = cluster.new_database(), counting()
    engine.more = "sweetspot_load 1.2\n"
    with opened(ledger, create=True) as database, closing(Cable(cluster.port)) as cable:
        commit(database, rows=busy_rows(time.time() - 200, 1200))
        gateway = start(site, engine, ledger=ledger.replace(str(cluster.port), str(cable.port)))
        until(lambda: gauges(gateway, "replicas_needed")[0] > 5)
        cable.cut()
        until(lambda: gauges(gateway, "replicas_needed") == [2], 60)
        cable.mend()
        until(lambda: gauges(gateway, "replicas_needed")[0] > 5, 60)


def test_packing_fills_the_pod_that_a_stateful_set_removes_last(site, monkeypatch):
    engines = [first := site.engine(), site.engine(lambda: type(first)("127.0.0.2", first.port))]
    names, real = {"127.0.0.1": "llama-10.llama.test", "127.0.0.2": "llama-9.llama.test"}, socket.getaddrinfo

    def look_up(host, *arguments, **options):
        return [
            each for name in (names if host == "llama.test" else [host]) for each in real(name, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "getnameinfo", lambda address, _: (names[address[0]], "0"))
    upstream = {"url": f"http://llama.test:{first.port}", "resolve": True}
    gateway = site.gateway(upstreams=[upstream], scheduling={"target_token_ms": 30})
    assert [gateway.chat(prompt_cache_key=key).status for key in "abc"] == [200] * 3
    assert [len(engine.seen) for engine in engines] == [0, 3]


def test_a_central_gateway_paces_through_a_pods_gateway_and_takes_its_load(site, counting, monkeypatch):
    monkeypatch.setenv("PROXY_SECRET", "sixteen-characters")
    engine, settings = (
        counting(paces=True),
        {"engine_routes": True, "accounting": {"shared_keys": ["sixteen-characters"]}},
    )
    engine.more = "sweetspot_load 0.4\n"
    pod = site.gateway(engine, settings=settings, profile=PROFILE)
    upstream = {"url": f"http://127.0.0.1:{pod.port}/v1", "api_key_env": "PROXY_SECRET"}
    central = site.gateway(upstreams=[upstream], profile=PROFILE, pace_ms=50)
    began_s, reply = time.monotonic(), central.post("/v1/chat/completions", chat(10, stream=True))
    assert time.monotonic() - began_s > 0.45 and reply.energy["pace_ms"] == 50
    assert pod.post("/v1/chat/completions", chat()).status == 401
    until(lambda: gauges(central, "load") == [0.4])


def test_a_paced_answer_outlasts_the_grace_of_a_shutdown(site, engines):
    engine = engines(paces=True)
    gateway = site.gateway(settings={"models": [model(engine, pace_ms=200)], "shutdown_grace_s": 1})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.post, "/v1/chat/completions", chat(15, stream=True))
        until(lambda: engine.running)
        gateway.begin_stop()
        assert answer.result().events[-1] == "[DONE]" and answer.result().data.count(b" word") == 15
