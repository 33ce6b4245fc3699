"""Holding and packing, over sockets."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.ledger.keys import add_key
from serving.ledger.opening import opened
from tests.energy.helpers import run
from tests.gateway.chats import conversation
from tests.gateway.engine import answering, hanging
from tests.gateway.harness import until

PROFILE = "llama-3.1-8b@h100-vllm"
DEADLINE = "x-sweetspot-deadline-s"


def held(gateway):
    return gateway.get("/health").json["held"]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_flex_requests_are_released_together_and_share_their_steps(site, engine, pool):
    gateway = site.gateway(engine, profile=PROFILE, scheduling={"flex_deadline_s": 1.5})
    engine.delay_s = 0.3
    running = [pool.submit(gateway.chat, service_tier="flex", stream=bool(n % 2)) for n in range(4)]
    until(lambda: held(gateway) == 4)
    assert engine.seen == []
    energies = [each.result().energy for each in running]
    assert all(energy["held_s"] > 0 and energy["concurrency"] > 2 for energy in energies)
    assert not any("service_tier" in seen.body for seen in engine.seen)


def test_other_requests_are_never_held_and_take_the_held_along(site, engine, pool):
    gateway = site.gateway(engine, profile=PROFILE)
    waiting = pool.submit(gateway.chat, headers={DEADLINE: "60"}, max_tokens=8)
    until(lambda: held(gateway))
    assert gateway.chat(max_tokens=500, service_tier="default").energy["held_s"] == 0
    assert 0 < waiting.result(20).energy["held_s"] < 20


def test_an_answer_states_the_deadline_that_applied(site, engine):
    gateway = site.gateway(engine, profile=PROFILE, scheduling={"max_held": 1})
    asked = [gateway.chat(headers={DEADLINE: each}).energy for each in ("0", "60", "28800")]
    assert [(each["deadline_s"], "deadline_capped" in each["warnings"]) for each in asked] == [
        (0, False),
        (60, False),
        (300, True),
    ]


def test_a_key_whose_deadline_is_too_long_is_told_so(ledger):
    assert "300 s by default" in run("keys", "add", "bulk", "--deadline-s", 28800, "--ledger", ledger).err
    assert "300 s" not in run("keys", "update", "bulk", "--deadline-s", 60, "--ledger", ledger).err


def test_the_earliest_deadline_releases_the_queue(site, engine, pool):
    gateway = site.gateway(engine, profile=PROFILE)
    patient = pool.submit(gateway.chat, headers={DEADLINE: "60"})
    until(lambda: held(gateway))
    assert gateway.chat(headers={DEADLINE: "0.3"}).energy["held_s"] > 0.2
    assert patient.result(20).status == 200
    assert gateway.chat(headers={DEADLINE: "0"}, service_tier="flex").energy["held_s"] == 0
    assert gateway.chat(headers={DEADLINE: "soon"}).status == 400


def test_a_keys_default_holds_and_a_held_request_whose_client_leaves_costs_nothing(site, engine, tmp_path):
    ledger = str(tmp_path / "ledger.db")
    with opened(ledger, create=True) as database:
        key = {"authorization": "Bearer " + add_key(database, "batch", deadline_s=60)}
    gateway = site.gateway(engine, profile=PROFILE, settings={"accounting": {"ledger": ledger}})
    connection = gateway.open_chat(headers=key)
    until(lambda: held(gateway))
    connection.close()
    until(lambda: not held(gateway))
    energy = gateway.chat(headers=key, service_tier="priority").energy
    assert (energy["held_s"], len(engine.seen)) == (0, 1)
    assert gateway.get("/v1/energy/usage", key).json["energy_joules"] == pytest.approx(energy["energy_joules"])


def test_shutdown_releases_the_queue(site, engine, pool):
    gateway = site.gateway(engine, profile=PROFILE, settings={"shutdown_grace_s": 20})
    waiting = pool.submit(gateway.chat, headers={DEADLINE: "60"})
    until(lambda: held(gateway))
    gateway.stop()
    assert waiting.result().status == 200


def test_time_held_does_not_count_against_the_engines_timeout(site, engine):
    gateway = site.gateway(upstreams=[{"url": engine.url, "read_timeout_s": 0.5}], profile=PROFILE)
    assert gateway.chat(headers={DEADLINE: "0.8"}).status == 200


def test_a_held_request_whose_replica_has_gone_is_sent_to_another(site, pool):
    first, second = site.engine(), site.engine()
    gateway = site.gateway(first, second, profile=PROFILE)
    waiting = pool.submit(gateway.chat, headers={DEADLINE: "1"})
    until(lambda: held(gateway))
    site.engines.run(first.stop())
    assert (waiting.result().status, len(second.seen)) == (200, 1)


@pytest.mark.parametrize(("scheduling", "expected"), [({"target_token_ms": 100}, [6, 0]), ({}, [3, 3])])
def test_a_target_packs_one_replica_and_none_spreads_the_load(site, scheduling, expected):
    engines = site.engine(), site.engine()
    gateway = site.gateway(*engines, profile=PROFILE, scheduling=scheduling)
    for engine in engines:
        engine.handler = hanging
    connections = [gateway.open_chat([{"role": "user", "content": f"Hi {n}"}], max_tokens=5000) for n in range(6)]
    until(lambda: sum(len(engine.seen) for engine in engines) == len(connections))
    assert [len(engine.seen) for engine in engines] == expected


def test_a_conversation_stays_on_its_replica_across_turns_and_cuts(site, tokenizer_folder):
    first, second = site.engine(), site.engine()
    truncation = {"max_input_tokens": 2000}
    gateway = site.gateway(first, second, profile=PROFILE, tokenizer=tokenizer_folder, truncation=truncation)
    first.handler = hanging
    blocker = gateway.open_chat()
    until(lambda: first.seen)
    gateway.chat(conversation(1))
    blocker.close()
    until(lambda: first.abandoned_at)
    first.handler = first.generate
    time.sleep(0.05)
    replies = [gateway.chat(conversation(turn)) for turn in range(2, 10)]
    assert "truncation" in replies[-1].energy
    assert (len(first.seen), len(second.seen)) == (1, 9)


@pytest.mark.parametrize(
    ("scheduling", "fields"),
    [
        ({"target_token_ms": 1000, "max_batch": 128}, {"prompt": "Hi", "n": 64}),
        ({"target_token_ms": 1000, "max_batch": 128}, {"prompt": ["Hi"] * 64}),
        ({"target_token_ms": 12}, {"prompt": "word " * 2000, "n": 32}),
    ],
)
def test_packing_counts_every_answer_of_a_request(site, scheduling, fields):
    engines = site.engine(), site.engine()
    gateway = site.gateway(*engines, profile=PROFILE, scheduling=scheduling)
    for engine in engines:
        engine.handler = hanging
    connections = [gateway.open("POST", "/v1/completions", {"max_tokens": 500, **fields}) for _ in range(4)]
    until(lambda: sum(len(engine.seen) for engine in engines) == len(connections))
    assert [len(engine.seen) for engine in engines] == [2, 2]


async def breaking_off(request):
    request.transport.close()
    return await hanging(request)


@pytest.mark.parametrize("failure", [answering({"error": {"message": "The engine is dead."}}, 500), breaking_off])
def test_a_replica_that_fails_a_request_is_checked_at_once(site, failure):
    first, second = site.engine(), site.engine()
    upstreams = [{"url": engine.url, "health_interval_s": 600} for engine in (first, second)]
    gateway = site.gateway(upstreams=upstreams, profile=PROFILE, scheduling={"target_token_ms": 100})
    first.handler, first.health_status = failure, 503
    assert gateway.chat().status >= 500
    until(lambda: gateway.get("/health").json["status"] == "degraded", 5)
    assert (gateway.chat().status, len(first.seen), len(second.seen)) == (200, 1, 1)
