"""Keys, budgets and the ledger, through gateway processes."""

import asyncio
import json
import resource
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sweetspot import predict
from tests.accounting.books import add_key, balance, rows, totals
from tests.accounting.rig import PROFILE, chat, eventually, model


def session(key):
    return aiohttp.ClientSession(headers={"authorization": f"Bearer {key}"}, connector=aiohttp.TCPConnector(limit=0))


async def post(client, gateway, **options):
    """The status, and the energy object or the error."""
    async with client.post(f"{gateway.url}/v1/chat/completions", json=chat(**options)) as response:
        if response.content_type != "text/event-stream":
            body = await response.json()
            return response.status, body.get("energy") or body["error"]
        async for line in response.content:
            if line.startswith(b": energy "):
                energy = json.loads(line.removeprefix(b": energy "))
            elif line.startswith(b"data: [DONE]"):
                return response.status, energy
        raise aiohttp.ClientPayloadError("the stream has no end")


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_200_concurrent_requests_over_two_gateways_never_overspend(ledger, engines, gateways):
    budget = 30 * predict(20, 50, concurrency=1, profile=PROFILE).energy_joules
    key = add_key(ledger, joules=budget)
    pair = [gateways(model(engines()), ledger=ledger) for _ in range(2)]

    async def waves():
        answers = []
        async with session(key) as client:
            for size in (4, *[200] * 8):  # in a large wave, either gateway may win all of the budget
                wave = (post(client, pair[n % 2], max_tokens=50, stream=n % 3 == 0) for n in range(size))
                answers += await asyncio.gather(*wave)
        return answers

    answers = asyncio.run(waves())
    charged = [energy["energy_joules"] for status, energy in answers if status == 200]
    assert {status for status, _ in answers} == {200, 429}
    assert budget / 4 < sum(charged) <= budget
    report = totals(ledger)
    assert (report["requests"], report["excess_joules"]) == (len(charged), 0)
    assert report["energy_joules"] == pytest.approx(sum(charged)) == balance(ledger)["spent_joules"]
    assert balance(ledger)["reserved_joules"] == 0
    assert len({row["upstream"] for row in rows(ledger)}) == 2

    # One at a time, a request costs its whole reservation, which takes the budget to its very end.
    while (answer := pair[0].ask(key, max_tokens=50))[0] == 200:
        pass
    assert (answer[1]["x-should-retry"], answer[2]["error"]["code"]) == ("false", "energy_budget_exceeded")
    assert 0.95 * budget < totals(ledger)["energy_joules"] <= budget


def test_after_kill_9_under_load_every_answered_request_is_in_the_ledger_once(ledger, engines, gateways):
    key, engine, answered = add_key(ledger, joules=1e12), engines(), []
    gateway = gateways(model(engine), ledger=ledger, reservation_ttl_s=2)

    async def keep_asking(client, stream):
        with suppress(aiohttp.ClientError):
            while True:
                answered.append((await post(client, gateway, stream=stream))[1]["request_id"])
                if len(answered) == 500:
                    gateway.process.kill()

    async def load():
        async with session(key) as client:
            await asyncio.gather(*(keep_asking(client, n % 2 == 0) for n in range(50)))

    asyncio.run(load())
    stored = Counter(row["id"] for row in rows(ledger))
    assert len(answered) >= 500 and {stored[request_id] for request_id in answered} == {1}
    eventually(lambda: balance(ledger)["reserved_joules"] == 0)
    report = totals(ledger)
    assert report["requests"] == len(stored) and report["requests"] + report["expired_reservations"] >= len(
        engine.bodies
    )
    assert gateways(model(engine), ledger=ledger).ask(key)[0] == 200


def test_every_way_of_ending_settles_once(ledger, engines, gateways):
    key, engine = add_key(ledger, joules=1e9), engines(token_s=0.01)
    gateway = gateways(model(engine, upstream={"read_timeout_s": 1.5}), ledger=ledger)

    async def leave(stream):
        async with session(key) as client:
            request = asyncio.create_task(post(client, gateway, max_tokens=5000, stream=stream))
            await asyncio.to_thread(eventually, lambda: engine.running)
            await asyncio.sleep(0.1)
            request.cancel()
        eventually(lambda: not engine.running)

    assert gateway.ask(key, n=3, max_tokens=None, max_completion_tokens=4)[0] == 200
    assert gateway.ask(key, fail_with=400)[0] == 400
    asyncio.run(leave(stream=True))
    asyncio.run(leave(stream=False))
    assert gateway.ask(key, max_tokens=5000)[0] == 504
    eventually(lambda: balance(ledger)["reserved_joules"] == 0)
    settled = rows(ledger)
    assert [(row["outcome"], row["energy_joules"] > 0) for row in settled] == [
        *[("ok", True), ("error", False), ("disconnect", True), ("disconnect", True), ("timeout", True)]
    ]
    assert (settled[0]["output_tokens"], settled[0]["excess_joules"]) == (12, 0)


def test_a_request_with_no_cap_gets_one_that_the_budget_buys(sqlite_ledger, engines, gateways):
    key, engine = add_key(sqlite_ledger, joules=300, period="day"), engines()
    gateway = gateways(model(engine), ledger=sqlite_ledger)
    status, _, answer = gateway.ask(key, max_tokens=None)
    assert status == 200 and 0 < answer["energy"]["energy_joules"] <= 300
    assert answer["usage"]["completion_tokens"] == 64
    status, headers, refusal = gateway.ask(key, max_tokens=500)
    assert (status, len(engine.bodies)) == (429, 1) and 0 < int(headers["retry-after"]) <= 86400
    assert "300 J per day" in refusal["error"]["message"] and "T00:00:00Z" in refusal["error"]["message"]


def test_who_may_see_what(ledger, engines, gateways):
    gateway = gateways(model(engines()), ledger=ledger)
    assert gateway.row(gateway.ask()[2])["key"] is None
    odd_name = 'bob "\\ é'
    alice, bob = add_key(ledger, joules=1e6), add_key(ledger, odd_name, joules=1e6)
    admin = add_key(ledger, "root", admin=True, wait=True)
    pages = ["/metrics", "/v1/energy/usage", "/v1/energy/overview"]
    guarded = [*pages, "/v1/energy/savings", "/v1/models", "/v1/energy/requests/req_0", "/v1/other"]
    assert {gateway.call(path, key=key)[0] for path in guarded for key in (None, "sk-ss-wrong")} == {401}
    assert (gateway.ask()[0], gateway.call("/health")[0], gateway.call("/dashboard")[0]) == (401, 200, 200)

    mine, theirs = gateway.ask(alice)[2], gateway.ask(bob)[2]
    assert gateway.row(mine, alice)["energy_joules"] == mine["energy"]["energy_joules"]
    assert gateway.row(theirs, alice)["error"]["code"] == "request_not_found"
    assert gateway.row(theirs, admin)["key"] == odd_name
    for page in pages:
        own, everything = (str(gateway.call(page, key=key)[2]) for key in (alice, admin))
        assert "alice" in own and "bob" not in own and "bob" in everything
    assert len(gateway.call("/v1/energy/overview", key=alice)[2]["recent"]) == 1
    assert gateway.call("/v1/energy/usage?key=root", key=alice)[0] == 403
    assert gateway.call("/v1/energy/usage?key=alice", key=admin)[2]["requests"] == 1
    bad = ["usage?key=%00", "usage?since=soon", "overview?span_s=1", "overview?span_s=%C2%B2", "requests/%00"]
    assert [gateway.call(f"/v1/energy/{path}", key=admin)[0] for path in bad] == [400, 400, 400, 400, 404]
    scraped = {(s.name, s.labels.get("key")): s.value for s in samples(gateway.call("/metrics", key=admin)[2])}
    assert scraped["sweetspot_estimated_joules_total", odd_name] == theirs["energy"]["energy_joules"]
    assert scraped["sweetspot_budget_spent_joules", "alice"] == mine["energy"]["energy_joules"]

    subprocess.run([sys.executable, "-m", "sweetspot", "keys", "revoke", "alice", "--ledger", ledger], check=True)
    assert (gateway.ask(alice)[0], gateway.ask(bob)[0]) == (401, 200)


def test_neither_prompts_nor_secrets_are_stored_and_cuts_are(sqlite_ledger, engines, gateways):
    key, limit = add_key(sqlite_ledger), {"max_input_tokens": 400}
    models = model(engines(), truncation=limit), model(engines(), "shadowed", truncation={**limit, "shadow": True})
    gateway = gateways(*models, ledger=sqlite_ledger)
    messages = [{"role": ("user", "assistant")[n % 2], "content": "secretword " * 40} for n in range(41)]
    cut = gateway.ask(key, messages=messages)[2]["energy"]["truncation"]
    gateway.ask(key, messages=messages, model="shadowed")
    assert [(row["tokens_after"], row["shadow"]) for row in rows(sqlite_ledger)] == [
        (cut["tokens_after"], shadow) for shadow in (False, True)
    ]
    assert totals(sqlite_ledger)["saved_joules"] == totals(sqlite_ledger)["shadow_saved_joules"] != 0
    stored = b"".join(path.read_bytes() for path in Path(sqlite_ledger).parent.glob("ledger.db*"))
    assert b"alice" in stored and b"secretword" not in stored and key[6:].encode() not in stored


def test_without_a_ledger_metrics_work_and_the_rest_says_why_not(engines, gateways):
    gateway = gateways(model(engines()))
    answer = gateway.ask()[2]
    assert "--ledger" in gateway.row(answer)["error"]["message"]
    assert ("sweetspot_requests_total", 1) in [(s.name, s.value) for s in samples(gateway.call("/metrics")[2])]


@contextmanager
def outage(kind, ledger, gateway, cluster=None):
    if kind == "server down":
        cluster.stop()
        try:
            yield
        finally:
            cluster.start()
    elif kind == "file locked":
        with closing(sqlite3.connect(ledger, timeout=30)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield
    else:  # the kernel refuses the gateway's writes, as on a full disk
        soft, hard = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (0, hard))
        yield
        if gateway.process.poll() is None:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (soft, hard))


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")


@pytest.mark.parametrize("kind", ["server down", "file locked", pytest.param("disk full", marks=linux_only)])
def test_in_an_outage_budgeted_keys_get_503_and_nothing_is_lost(kind, request, sqlite_ledger, engines, gateways):
    cluster = request.getfixturevalue("cluster") if kind == "server down" else None
    ledger = cluster.new_database() if cluster else sqlite_ledger
    budgeted, free, engine = add_key(ledger, joules=1e9), add_key(ledger, "bob", admin=True), engines(token_s=0.01)
    gateway = gateways(model(engine), ledger=ledger, ledger_timeout_s=1, max_backlog=3)

    async def main():
        async with session(budgeted) as client:
            caught = asyncio.create_task(post(client, gateway, max_tokens=150, stream=True))
            await asyncio.to_thread(eventually, lambda: engine.running)
            with outage(kind, ledger, gateway, cluster):
                status, _, refusal = gateway.ask(budgeted)
                assert (status, refusal["error"]["code"], len(engine.bodies)) == (503, "ledger_unavailable", 1)
                assert gateway.ask("sk-ss-wrong")[0] == 401
                served = [(await caught)[1], *(gateway.ask(free)[2]["energy"] for _ in range(2))]
                assert gateway.ask(free)[0] == 503  # the backlog is full
                assert gateway.call("/health")[2]["ledger"] == "unavailable"
                assert "sweetspot_ledger_backlog_requests 3.0" in gateway.call("/metrics", key=free)[2]
        return served

    served = asyncio.run(main())
    assert all("ledger_unavailable" in energy["warnings"] for energy in served)
    eventually(lambda: gateway.call("/health")[2]["ledger"] == "ok")
    assert [row["id"] for row in rows(ledger)] == [energy["request_id"] for energy in served]
    eventually(lambda: balance(ledger)["reserved_joules"] == 0)
    assert gateway.ask(budgeted)[0] == 200
    assert "Cannot write to the ledger" in "".join(gateway.log)


def test_rows_that_a_shutdown_cannot_write_go_to_the_log(sqlite_ledger, engines, gateways):
    gateway = gateways(model(engines()), ledger=sqlite_ledger, ledger_timeout_s=0.3)
    with outage("file locked", sqlite_ledger, gateway):
        energy = gateway.ask()[2]["energy"]
        gateway.stop(signal.SIGTERM)
    (logged,) = [json.loads(line.partition("Not in the ledger: ")[2]) for line in gateway.log if "Not in" in line]
    assert (logged["id"], logged["corrected_joules"]) == (energy["request_id"], energy["energy_joules"])


def test_every_figure_says_when_the_profile_is_for_another_system(ledger, engines, gateways):
    gateway = gateways(model(engines()), model(engines(), "odd", profile="qwen2-7b@h100-trtllm"), ledger=ledger)
    right, wrong = (gateway.ask(model=name)[2] for name in ("m", "odd"))
    assert "profile_mismatch" in wrong["energy"]["warnings"]
    assert [gateway.row(answer)["warnings"] for answer in (right, wrong)] == [[], ["profile_mismatch"]]
    usage = gateway.call("/v1/energy/usage")[2]
    assert (usage["warnings"], usage["profile_mismatch_requests"]) == (["profile_mismatch"], 1)
    assert {group["model"]: group["warnings"] for group in usage["by_model"]} == {"m": [], "odd": ["profile_mismatch"]}
    assert 'profile_mismatch_requests_total{key="",model="odd",team=""} 1.0' in gateway.call("/metrics")[2]


def test_refusals_are_recorded_by_key_and_so_are_those_of_shadow_mode(ledger, engines, gateways):
    poor, wordy = add_key(ledger, "poor", joules=0), add_key(ledger, "wordy", admin=True)
    limits = {"max_input_tokens": 50}
    models = model(engines(), truncation=limits), model(engines(), "tried", truncation=limits | {"shadow": True})
    gateway = gateways(*models, ledger=ledger)
    statuses = [gateway.ask(poor, words=1)[0], gateway.ask(poor, words=1)[0], gateway.ask(wordy, words=99)[0]]
    assert [*statuses, gateway.ask(wordy, words=99, model="tried")[0]] == [429, 429, 400, 200]
    assert {(each["key"], each["code"], each["shadow"]): each["requests"] for each in totals(ledger)["refusals"]} == {
        ("poor", "energy_budget_exceeded", False): 2,
        ("wordy", "context_length_exceeded", False): 1,
        ("wordy", "context_length_exceeded", True): 1,
    }
    assert [line for line in gateway.call("/metrics", key=wordy)[2].splitlines() if "refusals_total{" in line] == [
        'sweetspot_refusals_total{code="energy_budget_exceeded"} 2.0',
        'sweetspot_refusals_total{code="context_length_exceeded"} 1.0',
    ]
