"""A replica that fails on real requests is left out, and only such a one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.engine import MODEL, answering, event, hanging, streaming
from tests.gateway.harness import until


@pytest.fixture
def engines(site):
    return [site.engine() for _ in range(4)]


def healthy(gateway):
    return [upstream["healthy"] for upstream in gateway.get("/health").json["upstreams"].values()]


def failures(gateway, clients, requests=150, **fields):
    """Each is a new chat, which no replica has cached."""
    with ThreadPoolExecutor(clients) as pool:
        replies = pool.map(lambda n: gateway.chat(prompt_cache_key=str(n), **fields), range(requests))
        return sum(b'"error"' in reply.data for reply in replies)


@pytest.mark.parametrize(("status", "clients"), [(500, 1), (502, 8), (500, 16), (401, 4)])
@pytest.mark.slow
def test_a_replica_that_fails_at_once_is_left_out_until_it_works(site, engines, caplog, status, clients):
    gateway = site.gateway(*engines)
    for engine in engines:
        engine.delay_s = 0.003 * clients
    engines[0].handler = answering({"error": {}}, status)
    assert 0 < failures(gateway, clients) <= 10
    assert (healthy(gateway), gateway.get("/health").json["status"]) == ([False, True, True, True], "degraded")
    engines[0].handler = engines[0].generate
    until(lambda: all(healthy(gateway)))
    assert (caplog.text.count("is left out"), caplog.text.count("answers requests again")) == (1, 1)


def test_errors_inside_streams_count(site, engines):
    async def failing(request):
        error, streamed = {"error": {"code": 500}}, (await request.json()).get("stream")
        return await (streaming(event(error)) if streamed else answering(error, 500))(request)

    gateway, engines[0].handler = site.gateway(*engines), failing
    assert (failures(gateway, 1, 20, stream=True), healthy(gateway)[0]) == (2, False)


def test_a_replica_that_hangs_is_left_out_before_any_request_times_out(site, engines, monkeypatch):
    for module in ("circuit_breaker", "replica"):
        monkeypatch.setattr(f"serving.upstreams.{module}.SILENCE_S", 0.2)
    gateway, engines[0].handler = site.gateway(*engines), hanging
    connection = gateway.open_chat()
    until(lambda: engines[0].seen)
    connection.close()
    until(lambda: not healthy(gateway)[0])
    assert failures(gateway, 1, 5) == 0


def test_one_clients_bad_requests_put_no_replica_out(site, engines, ledger, new_key, caplog):
    def fragile(engine):
        async def handler(request):
            bad = request.path == "/v1/embeddings" or "poison" in await request.json()
            return await (answering({"error": {}}, 500) if bad else engine.generate)(request)

        return handler

    bad, good = new_key("bad"), new_key("good")
    gateway = site.gateway(*engines, settings={"accounting": {"ledger": ledger}})
    for engine in engines:
        engine.handler = fragile(engine)
    assert gateway.chat(headers=good).status == 200
    assert {gateway.post("/v1/embeddings", {"input": "a"}, bad).status for _ in range(20)} == {500}
    assert failures(gateway, 2, 20, headers=bad, poison=True) == 20
    assert all(healthy(gateway)) and "left out" not in caplog.text


@pytest.mark.parametrize("status", [500, 404])
def test_a_key_that_fails_on_one_replica_alone_is_sent_elsewhere(site, engines, status):
    async def fails_on_long_answers(request):
        trial = (await request.json()).get("max_tokens") == 1
        return await (engines[0].generate if trial else answering({"error": {}}, status))(request)

    gateway, engines[0].handler = site.gateway(*engines), fails_on_long_answers
    assert failures(gateway, 1, 50) == 4


@pytest.mark.parametrize("count", [1, 2])
def test_the_last_replica_is_not_left_out_but_is_reported(site, engines, caplog, count):
    gateway = site.gateway(*engines[:count])
    for engine in engines:
        engine.handler = answering({"error": {}}, 500)
    assert {gateway.chat().status for _ in range(20)} == {500}
    until(lambda: caplog.text.count("answers requests with 500") == count)
    health = gateway.get("/health")
    assert (health.status, health.json["status"], healthy(gateway)) == (200, "degraded", [True] * count)
    for engine in engines:
        engine.handler = engine.generate
    assert gateway.chat().status == 200


@pytest.mark.parametrize("state", ["sleeping", "paused", "dead"])
def test_vllms_own_word_is_taken_with_no_setting(site, engines, state):
    engines[0].models["data"][0]["owned_by"] = "vllm"
    gateway = site.gateway(upstreams=[{"url": engine.url, "health_interval_s": 0.05} for engine in engines[:2]])
    engines[0].state, engines[0].statuses = state, {"/health": 503 if state == "dead" else 200}
    until(lambda: healthy(gateway) == [False, True])
    assert (gateway.chat().status, engines[0].seen) == (200, [])
    engines[0].state, engines[0].statuses = "awake", {"/health": 404}
    until(lambda: all(healthy(gateway)))


def test_metrics_show_health_the_queue_and_the_first_token(site, engines):
    gateway, engines[0].handler = site.gateway(*engines[:2]), answering({"error": {}}, 500)
    engines[1].delay_s = 0.06
    assert failures(gateway, 1, 3, stream=True) == 2
    held = gateway.open_chat(headers={"x-sweetspot-deadline-s": "60"})
    until(lambda: gateway.get("/health").json["held"])
    families = text_string_to_metric_families(gateway.get("/metrics").data.decode())
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    sick, first_token = f"127.0.0.1:{engines[0].port}", "sweetspot_time_to_first_token_seconds"
    assert [values[f"sweetspot_upstream_{name}", sick] for name in ("up", "failures_total", "ejections_total")] == [
        0,
        2,
        1,
    ]
    assert (values["sweetspot_requests_held", MODEL], values[f"{first_token}_count", MODEL]) == (1, 1)
    assert values[f"{first_token}_sum", MODEL] >= 0.05
    held.close()
