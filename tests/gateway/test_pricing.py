"""Every answer carries its energy, priced from the engine's usage at the load that the gateway saw."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import sweetspot
from serving.metering.load import Load
from tests.gateway.engine import MODEL, answering, chunk, streaming
from tests.gateway.harness import HELLO


def alone(input_tokens, output_tokens, **options):
    return pytest.approx(sweetspot.predict(input_tokens, output_tokens, concurrency=1, **options).energy_joules)


def test_the_openai_client_works_unchanged(gateway):
    client = gateway.openai()
    assert [model.id for model in client.models.list()] == [MODEL]

    chat = client.chat.completions.create(model=MODEL, messages=HELLO)
    assert chat.choices[0].message.content == " word" * 8
    assert chat.energy["energy_joules"] == alone(512, 8)
    assert chat.energy["low_joules"] < chat.energy["energy_joules"] < chat.energy["high_joules"]
    assert (chat.energy["method"], chat.energy["profile"]) == ("estimated", sweetspot.DEFAULT_PROFILE)
    assert chat.energy["concurrency"] == 1
    assert "truncation" not in chat.energy

    assert client.completions.create(model=MODEL, prompt="Hi", max_tokens=3).energy["energy_joules"] == alone(512, 3)
    assert client.responses.create(model=MODEL, input="Hi").energy["energy_joules"] == alone(512, 8)


def test_a_stream_carries_energy_in_its_usage_chunk(gateway):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = gateway.openai().chat.completions.create(model=MODEL, messages=HELLO, **options)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == " word" * 8
    assert last.usage.completion_tokens == 8
    assert last.energy["energy_joules"] == alone(512, 8)


def test_a_stream_without_usage_carries_energy_in_a_comment(gateway):
    reply = gateway.chat(stream=True)
    *_, comment, done, _ = reply.data.split(b"\n\n")
    assert comment.startswith(b": energy {")
    assert done == b"data: [DONE]"
    assert reply.energy["energy_joules"] == alone(512, 8)
    assert all(event["choices"] and "usage" not in event for event in reply.events[:-1])


def test_a_responses_stream_carries_energy_in_its_last_event(gateway):
    *deltas, last = gateway.openai().responses.create(model=MODEL, input="Hi", stream=True)
    assert (len(deltas), last.type) == (9, "response.completed")
    assert last.energy["energy_joules"] == last.response.energy["energy_joules"] == alone(512, 8)


def test_cached_tokens_cost_less(gateway, engine):
    engine.cached_tokens = 500
    assert gateway.chat().energy["energy_joules"] == alone(512, 8, cached_tokens=500)


def test_choices_share_one_prefill_and_each_step(gateway):
    cost = sweetspot.load_profile(sweetspot.DEFAULT_PROFILE).energy
    energy = gateway.chat(n=4).energy
    assert energy["concurrency"] == 4
    assert energy["energy_joules"] == pytest.approx(cost.prefill(512) + 4 * cost.decode(512, 8, 4))


def test_requests_in_flight_together_share_the_steps(gateway, engine):
    engine.gather, engine.delay_s = 8, 0.5
    with ThreadPoolExecutor(8) as pool:
        energies = [reply.energy for reply in pool.map(lambda _: gateway.chat(), range(8))]
    for energy in energies:
        assert 2 < energy["concurrency"] <= 8
        expected = sweetspot.predict(512, 8, concurrency=energy["concurrency"]).energy_joules
        assert energy["energy_joules"] == pytest.approx(expected)
    engine.delay_s = 0
    assert gateway.chat().energy["concurrency"] == 1


def test_concurrency_is_the_harmonic_mean_over_time():
    times = iter([0, 1, 2, 2])
    load = Load(lambda: next(times))
    first, others = load.enter(1), load.enter(3)
    assert load.leave(first) == (2, 1.6)  # a second alone and a second among four
    assert load.leave(others) == (1, 4)
    assert load.in_flight == 0


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": -1, "completion_tokens": "many"}])
def test_an_answer_without_usage_is_counted_not_free(site, engine, tokenizer_folder, usage):
    engine.handler = answering({"choices": [{"message": {"content": "one two three"}}], "usage": usage})
    energy = site.gateway(engine, tokenizer=tokenizer_folder).chat().energy
    assert "usage_estimated" in energy["warnings"]
    assert energy["energy_joules"] == alone(31, 3)


def test_a_stream_without_usage_is_counted_in_tokens_not_chunks(site, engine, tokenizer_folder):
    engine.handler = streaming(chunk("one two three"), chunk(" four five", "stop"), b"data: [DONE]\n\n")
    reply = site.gateway(engine, tokenizer=tokenizer_folder).chat(stream=True, stream_options={"include_usage": True})
    assert reply.events[-2]["usage"]["completion_tokens"] == 5
    assert "usage_estimated" in reply.energy["warnings"]


@pytest.mark.parametrize(
    ("entry", "settings", "expected"),
    [
        ({"id": MODEL}, {}, []),
        (
            {"id": "chat", "root": "Meta-Llama-3.1-8B-Instruct", "owned_by": "vllm"},
            {"profile": "llama-3.1-8b@h100-vllm"},
            [],
        ),
        ({"id": MODEL, "owned_by": "vllm"}, {}, ["profile_mismatch"]),
        ({"id": "smol"}, {}, ["profile_mismatch"]),
        ({"id": MODEL, "root": "/models/checkpoint4000"}, {}, []),
        ({"id": "nvidia/Llama-3.1-8B-Instruct-FP8"}, {}, ["profile_mismatch"]),
        ({"id": MODEL, "root": "/models/Llama-3.1-8B-Instruct-Q4_K_M.gguf"}, {}, ["profile_mismatch"]),
        ({"id": "smol"}, {"profile_matches": True}, []),
        ({}, {}, ["profile_unverified"]),
    ],
)
def test_every_figure_says_when_the_profile_is_for_another_engine(site, engine, entry, settings, expected):
    engine.models = {"data": [entry]}
    gateway = site.gateway(engine, **settings)
    quote = gateway.post("/v1/energy/quote", {"messages": HELLO}).json
    for figure in (gateway.chat().energy, gateway.chat(stream=True).energy, quote):
        assert [code for code in figure["warnings"] if code.startswith("profile_")] == expected


def test_one_replica_of_another_model_is_a_mismatch(site, engine):
    other = site.engine()
    other.models["data"][0]["id"] = "smol"
    assert "profile_mismatch" not in site.gateway(engine, site.engine()).chat().energy["warnings"]
    assert "profile_mismatch" in site.gateway(engine, other).chat().energy["warnings"]
