"""Embeddings, rerank and score cost their prefill alone. A batch of chats is priced as its chats."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import sweetspot
from serving.ledger.budgets import Budget
from tests.gateway.chats import words
from tests.gateway.engine import MODEL, answering, usage
from tests.gateway.harness import HELLO, until

COST = sweetspot.load_profile(sweetspot.DEFAULT_PROFILE).energy


def bodies(text):
    """Two prompts on each route."""
    return [
        ("/v1/embeddings", {"input": ["a", text]}),
        ("/v1/embeddings", {"messages": [HELLO, [{"role": "user", "content": text}]], "encoding_format": "float"}),
        ("/v1/rerank", {"query": "a", "documents": ["b", text]}),
        ("/v2/rerank", {"query": text, "documents": ["b", {"content": [{"type": "text", "text": "c"}]}]}),
        ("/v1/score", {"text_1": "a", "text_2": ["b", text]}),
        ("/score", {"queries": ["a", "b"], "items": [text, "c"]}),
    ]


def test_each_route_is_priced_as_prefill_budgeted_and_recorded(keyed, engine):
    gateway, key = keyed(budget=Budget(1e6), deadline_s=60)
    for number, (path, body) in enumerate(bodies("b")):
        energy = gateway.post(path, body, key).energy
        assert energy["energy_joules"] == pytest.approx(2 * COST.prefill(256))
        assert (engine.seen[-1].body, energy["held_s"]) == (body, 0)
        row, quote = gateway.rows()[number], gateway.post("/v1/energy/quote", body, key).json
        assert (row["input_tokens"], row["output_tokens"], quote["output_tokens"]) == (512, 0, 0)
        assert row["reserved_joules"] == pytest.approx(quote["energy_joules"])


def test_limits_and_budgets_refuse_them(keyed, engine):
    gateway, key = keyed(budget=Budget(10))
    for path, body in bodies(words(2000, 0)):
        for headers, code in (
            ({}, "energy_budget_exceeded"),
            ({"x-sweetspot-max-input-tokens": "200"}, "context_length_exceeded"),
            ({"x-sweetspot-max-joules": "10"}, "energy_limit_exceeded"),
        ):
            assert gateway.post(path, body, key | headers).error["code"] == code
    assert not engine.seen
    assert gateway.post("/v1/embeddings", {"input": "a"}, key | {"x-sweetspot-max-joules-per-token": "1"}).status == 200


def test_one_long_text_among_many_is_not_priced_as_many_long_ones(gateway):
    body = {"input": [list(range(1000)), *[[1]] * 99]}
    assert gateway.post("/v1/embeddings", body, {"x-sweetspot-max-joules": str(101 * COST.prefill(11))}).status == 200


def test_the_openai_client_embeds(gateway):
    answer = gateway.openai().embeddings.create(model=MODEL, input="a")
    assert (answer.data[0].embedding, answer.energy["energy_joules"]) == ([0.5, 0.25], pytest.approx(COST.prefill(512)))


def test_embeddings_as_bare_bytes_pass_whole_and_are_charged(keyed, engine):
    gateway, key = keyed()
    engine.handler = answering(b"\x00{\xff} ", headers={"content-type": "application/octet-stream"})
    assert gateway.post("/v1/embeddings", {"input": [1, 2, 3], "encoding_format": "bytes"}, key).data == b"\x00{\xff} "
    assert gateway.rows()[0]["input_tokens"] == 3


def test_an_embedding_takes_no_share_of_a_chats_decode_steps(gateway, engine):
    engine.gather, engine.delay_s = 2, 0.1
    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.post, "/v1/embeddings", {"input": ["a"] * 100})
        until(lambda: engine.seen)
        assert gateway.chat().energy["concurrency"] == 1


def test_a_quote_can_name_its_route(gateway):
    assert gateway.post("/v1/energy/quote?route=/v1/embeddings", {"input": "a"}).json["output_tokens"] == 0
    assert gateway.post("/v1/energy/quote?route=/v1/other", {"input": "a"}).error["param"] == "route"


def test_a_batch_of_chats_is_limited_capped_and_priced(keyed, engine):
    gateway, key = keyed({"truncation": {"max_input_tokens": 200}}, budget=Budget(1e6))
    engine.handler, path = answering({"choices": [], "usage": usage(62, 20)}), "/v1/chat/completions/batch"
    assert gateway.post(path, {"messages": [HELLO, [{"role": "user", "content": words(300, 0)}]]}, key).status == 400
    energy = gateway.post(path, {"messages": [HELLO, HELLO]}, key).energy
    assert energy["energy_joules"] == pytest.approx(2 * COST.request(31, 10, 2))
    assert [seen.body["max_tokens"] for seen in engine.seen] == [2048]
