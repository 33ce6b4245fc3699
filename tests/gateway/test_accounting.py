"""The pipeline reserves before it forwards, and settles once on every path."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.ledger.budgets import Budget
from tests.gateway.chats import conversation
from tests.gateway.engine import answering, chunk, hanging, streaming
from tests.gateway.harness import HELLO, until


def test_every_v1_route_needs_the_key(keyed, engine):
    gateway, key = keyed()
    paths = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/energy/quote", "/v1/embeddings"]
    replies = [gateway.get("/v1/models"), *(gateway.post(path, {"messages": HELLO}) for path in paths)]
    assert ({reply.status for reply in replies}, engine.seen) == ({401}, [])
    assert (gateway.get("/health").status, gateway.chat(headers=key).status) == (200, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_in_the_ledger_by_its_last_byte(keyed, stream):
    gateway, key = keyed({"truncation": {"max_input_tokens": 1000}})
    reply = gateway.chat(conversation(9), key, stream=stream)
    (row,) = gateway.rows()
    assert row["id"] == reply.energy["request_id"] == reply.headers["x-sweetspot-request-id"]
    assert row["tokens_after"] == reply.energy["truncation"]["tokens_after"]
    found = gateway.get(f"/v1/energy/requests/{row['id']}", key).json
    assert found["energy_joules"] == pytest.approx(reply.energy["energy_joules"])


def test_shadow_mode_records_the_cut_that_it_did_not_make(keyed):
    gateway, key = keyed({"truncation": {"max_input_tokens": 1000, "shadow": True}})
    cut = gateway.chat(conversation(9), key).energy["shadow"]["truncation"]
    (row,) = gateway.rows()
    assert (row["tokens_before"], row["tokens_after"], row["shadow"]) == (cut["tokens_before"], cut["tokens_after"], 1)


def test_a_cancelled_stream_is_charged_for_the_tokens_that_it_got(keyed, engine):
    gateway, key = keyed(budget=Budget(1e6, "total"))
    engine.handler = streaming(*[chunk(" one two")] * 400, then="hang")
    connection = gateway.open_chat(headers=key, stream=True)
    connection.getresponse().read(400 * len(chunk(" one two")))
    connection.close()
    (row,) = until(gateway.rows)
    assert (row["outcome"], row["input_tokens"], row["output_tokens"]) == ("disconnect", 31, 800)


def test_an_abandoned_answer_is_charged_by_the_clock(keyed, engine):
    gateway, key = keyed()
    engine.handler = hanging
    connection = gateway.open_chat(headers=key, max_tokens=5)
    until(lambda: engine.seen)
    time.sleep(0.2)
    connection.close()
    (row,) = until(gateway.rows)
    assert (row["outcome"], row["output_tokens"]) == ("disconnect", 5)


@pytest.mark.parametrize(
    ("handler", "outcome", "charged"),
    [
        (answering({}, 400), "error", False),
        (streaming(chunk("a"), then="cut"), "error", True),
        (hanging, "timeout", True),
    ],
)
def test_a_failure_is_settled_once_and_frees_its_reservation(keyed, engine, handler, outcome, charged):
    gateway, key = keyed({"upstreams": [{"url": engine.url, "read_timeout_s": 0.3}]}, budget=Budget(5000, "total"))
    engine.handler = handler
    for _ in range(2):  # each reserves more than half of the budget
        assert gateway.chat(headers=key, max_tokens=1000, stream=True).status != 429
    assert [(row["outcome"], row["profile_joules"] > 0) for row in gateway.rows()] == [(outcome, charged)] * 2


def test_a_budget_caps_a_request_that_gave_no_cap_and_then_runs_out(keyed, engine):
    gateway, key = keyed(budget=Budget(300, "total"))
    engine.prompt_tokens, engine.output_tokens = 31, 10**6
    energy = gateway.chat(headers=key).energy
    assert energy["max_output_tokens"] == engine.seen[0].body["max_tokens"]
    assert 0 < energy["energy_joules"] <= 300
    for fields in ({"max_tokens": 500}, {"max_completion_tokens": 500}, {"max_tokens": 50, "n": 10}):
        reply = gateway.chat(headers=key, **fields)
        assert (reply.status, reply.headers["x-should-retry"]) == (429, "false")


def test_concurrent_requests_cannot_all_pass_the_check(keyed, engine):
    gateway, key = keyed(budget=Budget(1000, "total"))
    engine.prompt_tokens, engine.output_tokens, engine.delay_s = 31, 100, 0.1
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda _: gateway.chat(headers=key, max_tokens=100), range(30)))
    assert {reply.status for reply in replies} == {200, 429}
    assert sum(reply.energy["energy_joules"] for reply in replies if reply.status == 200) <= 1000


def test_a_budgeted_key_cannot_use_what_is_not_priced(keyed, engine):
    gateway, key = keyed(budget=Budget(1e6, "total"))
    refused = [
        gateway.post("/v1/moderations", {"input": "a"}, key),
        gateway.post("/v1/decisions", {"messages": HELLO}, key),
        gateway.post("/v1/responses", {"input": "a", "background": True}, key),
    ]
    assert ({(reply.status, reply.error["code"]) for reply in refused}, engine.seen) == ({(403, "not_priced")}, [])
    assert gateway.get("/v1/models", key).status == 200


def test_a_budget_does_not_lengthen_a_completion_that_vllm_would_end_early(keyed, engine):
    engine.models["data"][0]["owned_by"] = "vllm"
    gateway, key = keyed(budget=Budget(1e6, "total"))
    gateway.post("/v1/completions", {"prompt": "Hi"}, key)
    gateway.post("/v1/completions", {"prompt": "Hi", "max_completion_tokens": 1}, key)
    assert [seen.body["max_tokens"] for seen in engine.seen] == [16, 1]


def test_a_stall_breaks_no_reservation_and_is_no_correction(keyed, engine):
    gateway, key = keyed({"profile": "llama-3.1-8b@h100-vllm"}, budget=Budget(1e6))
    engine.delay_s, engine.prompt_tokens = 0.5, 10
    energy = gateway.chat(headers=key, max_tokens=8).energy
    assert energy["energy_joules"] == pytest.approx(gateway.rows()[0]["reserved_joules"]) and "correction" not in energy
