"""Truncation, quotes and output caps, as the engine and the client see them."""

import json

import pytest

import sweetspot
from tests.gateway.chats import SYSTEM, assert_valid_cut, assistant, conversation, tool_exchange, user, words
from tests.gateway.engine import MODEL
from tests.gateway.harness import HELLO


@pytest.fixture
def limited(site, engine, tokenizer_folder):
    def start(model=None, **truncation):
        return site.gateway(engine, tokenizer=tokenizer_folder, truncation=truncation, **(model or {}))

    return start


def joules(input_tokens, output_tokens, **options):
    return sweetspot.predict(input_tokens, output_tokens, **options).energy_joules


def test_nothing_is_cut_until_a_limit_is_set(limited, engine):
    assert "truncation" not in limited().chat(conversation(60)).energy
    assert engine.seen[0].body["messages"] == conversation(60)


def test_a_request_that_just_fits_passes_byte_for_byte(limited, engine, counter):
    messages = conversation(5)
    tokens = counter.chat(messages, {}).tokens
    data = json.dumps({"model": MODEL, "messages": messages, "max_tokens": 8, "seed": 2**70}, indent=3).encode()
    reply = limited(max_input_tokens=tokens, max_joules=joules(tokens, 8) + 1e-6).post("/v1/chat/completions", data)
    assert engine.seen[0].data == data
    assert "truncation" not in reply.energy
    assert limited(max_input_tokens=tokens - 1).chat(messages).energy["truncation"]["tokens_before"] == tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_chat_loses_whole_turns_and_the_client_is_told(limited, engine, counter, stream):
    messages = conversation(30)
    cut = limited(max_input_tokens=2000).chat(messages, stream=stream).energy["truncation"]
    sent = engine.seen[0].body["messages"]
    assert_valid_cut(messages, sent)
    assert sent[1:] == messages[-len(sent) + 1 :]
    assert cut["tokens_before"] == counter.chat(messages, {}).tokens
    assert cut["tokens_after"] == counter.chat(sent, {}).tokens <= 2000
    assert cut["messages_dropped"] == len(messages) - len(sent)


def test_the_cut_moves_rarely_and_is_the_same_on_another_gateway(limited, engine):
    gateway = limited(max_input_tokens=8192)
    for turn in range(1, 61):
        gateway.chat(conversation(turn))
    openings = [seen.body["messages"][1]["content"] for seen in engine.seen]
    assert 2 <= len(set(openings)) <= 6
    limited(max_input_tokens=8192).chat(conversation(47))
    assert engine.seen[-1].data == engine.seen[46].data


def test_system_developer_question_and_tool_pairs_survive(limited, engine):
    developer = {"role": "developer", "content": "Answer in French."}
    messages = [SYSTEM, user(50, 0), *tool_exchange(300, 0, calls=2), assistant(50, 0), developer]
    messages += [user(50, 1), *tool_exchange(100, 1, calls=3)]
    limited(max_input_tokens=1000).chat(messages)
    assert engine.seen[0].body["messages"] == [*messages[:2], *messages[5:]]


def test_a_long_agent_turn_loses_its_oldest_tool_exchanges(limited, engine):
    messages = [SYSTEM, user(30, 0), *(m for step in range(20) for m in tool_exchange(150, step, calls=2))]
    assert limited(max_input_tokens=2000).chat(messages).energy["truncation"]["tokens_after"] <= 2000
    assert_valid_cut(messages, engine.seen[0].body["messages"])


BULK = words(1500, 0)


@pytest.mark.parametrize(
    ("first_turn", "fields"),
    [
        ([{"role": "user", "content": [{"type": "text", "text": BULK}]}], {}),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], {}),
        ([user(5, 0), {"role": "assistant", "tool_calls": [{"id": "a", "function": {"arguments": BULK}}]}], {}),
        ([user(600, 0)], {"tools": [{"type": "function", "function": {"name": "f", "description": words(600, 1)}}]}),
    ],
    ids=["list content", "image", "tool arguments", "tool definitions"],
)
def test_everything_in_a_prompt_counts(limited, engine, first_turn, fields):
    limited(max_input_tokens=1000).chat([*first_turn, assistant(5, 0), *HELLO], **fields)
    task = first_turn[:1] if "tool_calls" in first_turn[-1] else []
    assert engine.seen[0].body["messages"] == [*task, *HELLO]


def test_a_header_tightens_a_limit_and_cannot_loosen_it(limited):
    gateway, messages = limited(max_input_tokens=3000), conversation(30)

    def after(**headers):
        headers = {f"x-sweetspot-{name.replace('_', '-')}": value for name, value in headers.items()}
        return gateway.chat(messages, headers, max_tokens=64).energy["truncation"]["tokens_after"]

    assert after(max_input_tokens="100000", max_joules="1e9") == after() > 1000
    assert after(max_input_tokens="1000") <= 1000
    assert after(max_joules="8") < 1000


@pytest.mark.parametrize("value", ["", "lots", "0", "-1", "nan", "inf"])
def test_a_bad_limit_header_is_refused(gateway, engine, value):
    reply = gateway.chat(headers={"x-sweetspot-max-joules": value})
    assert (reply.status, reply.error["param"], engine.seen) == (400, "x-sweetspot-max-joules", [])


@pytest.mark.parametrize("plan_concurrency", [None, 4])
def test_the_output_cap_is_what_the_remaining_joules_buy(limited, engine, plan_concurrency):
    energy = limited(max_joules=30, plan_concurrency=plan_concurrency).chat().energy
    cap = engine.seen[0].body["max_tokens"]
    assert energy["max_output_tokens"] == cap
    assert joules(31, cap, concurrency=plan_concurrency) <= 30 < joules(31, cap + 1, concurrency=plan_concurrency)


def test_every_way_to_ask_for_more_output_is_capped(limited, engine):
    gateway = limited(max_joules=10)
    gateway.chat()
    gateway.chat(max_completion_tokens=5000, min_tokens=4000)
    gateway.chat(max_tokens=-1, n_predict=9000)
    gateway.chat(max_tokens=5000, n=4)
    gateway.post("/v1/responses", {"input": "Hello", "max_output_tokens": 5000})
    plain, completion_tokens, llama, several, responses = (seen.body for seen in engine.seen)
    cap = plain["max_tokens"]
    assert "max_tokens" not in completion_tokens
    assert completion_tokens["max_completion_tokens"] == completion_tokens["min_tokens"] == cap
    assert llama["max_tokens"] == llama["n_predict"] == responses["max_output_tokens"] == cap
    assert several["max_tokens"] < cap / 2


def test_no_cap_reaches_past_the_context(limited, engine):
    engine.models["data"][0]["max_model_len"] = 2048
    limited(max_joules=1e6).chat()
    assert "max_tokens" not in engine.seen[0].body


def test_a_limit_in_joules_counts_on_the_cache_unless_told_not_to(limited, engine, counter):
    messages = conversation(8)
    limit = joules(counter.chat(messages, {}).tokens, 64) / 2
    assert "truncation" not in limited(max_joules=limit).chat(messages, max_tokens=64).energy
    cut = limited({"prefix_cache": False}, max_joules=limit).chat(messages, max_tokens=64).energy["truncation"]
    assert joules(cut["tokens_after"], 64) <= limit


def test_a_limit_per_output_token_cuts_a_prompt_that_is_far_from_the_sweet_spot(limited):
    gateway = limited({"prefix_cache": False}, max_joules_per_token=0.5)
    cut = gateway.chat(conversation(20), max_tokens=64).energy["truncation"]
    assert joules(cut["tokens_after"], 64) / 64 <= 0.5 < joules(cut["tokens_before"], 64) / 64


def test_what_cannot_fit_is_told_what_would(limited, engine, counter):
    huge = [user(3000, 0)]
    reply = limited(max_input_tokens=1000).chat(huge)
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")
    assert f"Shorten it by {counter.chat(huge, {}).tokens - 1000:,} tokens" in reply.error["message"]

    reply = limited(max_joules=20).chat(huge, max_tokens=64)
    assert (reply.status, reply.error["code"], engine.seen) == (400, "energy_limit_exceeded", [])
    fits = int(reply.error["message"].split("up to ")[1].split()[0].replace(",", ""))
    assert joules(fits, 64) <= 20 < joules(fits + 1, 64)


def test_a_bare_prompt_is_capped_or_refused_but_never_cut(limited, engine):
    gateway = limited(max_input_tokens=100, max_joules=5)
    assert gateway.post("/v1/completions", {"prompt": list(range(101))}).status == 400
    assert gateway.post("/v1/completions", {"prompt": ["a", words(200, 0)]}).status == 400
    assert gateway.post("/v1/completions", {"prompt": list(range(100)), "ignore_eos": True}).status == 200
    (seen,) = engine.seen
    assert joules(100, seen.body["max_tokens"]) <= 5
    assert seen.body["ignore_eos"] is True


def test_responses_are_truncated_like_chats(limited, engine):
    call = {"type": "function_call", "call_id": "c", "name": "search", "arguments": "{}"}
    old = [user(20, 0), call, {"type": "function_call_output", "call_id": "c", "output": BULK}, assistant(20, 0)]
    new = [{"role": "user", "content": [{"type": "input_text", "text": "And now?"}]}]
    reply = limited(max_input_tokens=500).post("/v1/responses", {"instructions": "Be brief.", "input": old + new})
    assert engine.seen[0].body == {"instructions": "Be brief.", "input": [old[0], old[3], *new]}
    assert reply.energy["truncation"]["messages_dropped"] == 2


def test_a_quote_gives_the_joules_and_the_cut_and_runs_nothing(limited, engine):
    gateway, body = limited(max_input_tokens=2000), {"model": MODEL, "messages": conversation(30), "max_tokens": 100}
    quote = gateway.post("/v1/energy/quote", body).json
    assert engine.seen == []
    lengths = {"input_tokens": quote["input_tokens"], "output_tokens": 100, "cached_tokens": quote["cached_tokens"]}
    assert quote["energy_joules"] == pytest.approx(joules(**lengths))
    assert quote["current_load"]["energy_joules"] == pytest.approx(joules(**lengths, concurrency=1))
    at_eight = gateway.post("/v1/energy/quote?concurrency=8", body).json
    assert at_eight["energy_joules"] == pytest.approx(joules(**lengths, concurrency=8))
    assert gateway.post("/v1/energy/quote?concurrency=0", body).status == 400
    engine.prompt_tokens, engine.output_tokens, engine.cached_tokens = lengths.values()
    assert gateway.post("/v1/chat/completions", body).energy["truncation"] == pytest.approx(quote["truncation"])


@pytest.mark.parametrize("shadow", [False, True])
def test_a_saving_assumes_no_cache_hits_that_the_engine_denied(limited, engine, shadow):
    engine.output_tokens, engine.cached_tokens = 8, 0
    energy = limited(max_input_tokens=2000, shadow=shadow).chat(conversation(30)).energy
    cut = energy.get("shadow", energy)["truncation"]
    assert cut["saved_joules"] == pytest.approx(joules(cut["tokens_before"], 8) - joules(cut["tokens_after"], 8))


def test_the_answer_explains_a_cut_that_cost_more_than_it_saved(limited, engine):
    gateway, losses = limited(max_input_tokens=2000), []
    for turns in range(8, 30):
        quote = gateway.post("/v1/energy/quote", {"model": MODEL, "messages": conversation(turns)}).json
        engine.prompt_tokens, engine.cached_tokens = quote["input_tokens"], quote["cached_tokens"]
        energy = gateway.chat(conversation(turns)).energy
        losses.append(energy.get("truncation", {}).get("saved_joules", 0) < 0)
        assert losses[-1] == ("cut_lost_cache" in energy["warnings"])
    assert 0 < sum(losses) < len(losses) / 2


def test_shadow_mode_reports_and_changes_nothing(limited, engine):
    shadow, messages = limited(max_input_tokens=2000, max_joules=100, shadow=True), conversation(30)
    energy = shadow.chat(messages).energy
    assert engine.seen[0].body == {"model": MODEL, "messages": messages}
    assert "truncation" not in energy
    real = limited(max_input_tokens=2000, max_joules=100).chat(messages).energy
    assert energy["shadow"] == {"truncation": real["truncation"], "max_output_tokens": real["max_output_tokens"]}
    assert shadow.chat([user(3000, 0)]).energy["shadow"]["error"]["code"] == "context_length_exceeded"


def test_without_a_tokenizer_the_cut_says_that_it_is_estimated(site, engine):
    engine.models = {"data": [{"id": "private"}]}
    energy = site.gateway(engine, truncation={"max_input_tokens": 2000}).chat(conversation(30)).energy
    assert energy["truncation"]["tokens_after"] <= 2000
    assert "tokens_estimated" in energy["warnings"]


def test_the_tokenizer_is_found_from_the_engine(site, engine, tokenizer_folder):
    engine.models = {"data": [{"id": "private", "root": tokenizer_folder}]}
    quote = site.gateway(engine).post("/v1/energy/quote", {"messages": HELLO}).json
    assert quote["input_tokens"] == 31
    assert "tokens_estimated" not in quote["warnings"]


def test_a_limit_does_not_lengthen_a_completion_that_vllm_would_end_early(site, engine):
    engine.models["data"][0]["owned_by"] = "vllm"
    gateway = site.gateway(engine, truncation={"max_joules": 50})
    assert "max_output_tokens" not in gateway.post("/v1/completions", {"prompt": "Hi"}).energy
    assert gateway.post("/v1/energy/quote", {"prompt": "Hi"}).json["output_tokens"] == 16
    gateway.post("/v1/completions", {"prompt": "Hi", "max_tokens": 100})
    assert [seen.body["max_tokens"] for seen in engine.seen] == [16, 100]


@pytest.mark.parametrize("field", ["max_completion_tokens", "n_predict"])
def test_a_cap_that_a_limit_relies_on_is_given_in_the_field_that_every_engine_reads(site, engine, field):
    site.gateway(engine, truncation={"max_joules": 50}).post("/v1/completions", {"prompt": "Hi", field: 2})
    assert engine.seen[0].body["max_tokens"] == 2


@pytest.mark.parametrize("truncation", [{}, {"max_input_tokens": 100}, {"max_joules": 1, "shadow": True}])
@pytest.mark.parametrize("caps", [{"n_predict": 5}, {"max_tokens": 5, "min_tokens": 9}])
def test_output_caps_pass_unchanged_where_nothing_limits_joules(site, engine, truncation, caps):
    body = {"messages": [{"role": "user", "content": "Hi"}], **caps}
    site.gateway(engine, truncation=truncation).post("/v1/chat/completions", body)
    assert engine.seen[0].body == body


def test_without_a_tokenizer_short_words_still_count_a_token_each(gateway):
    assert gateway.post("/v1/energy/quote", {"prompt": "a b " * 500}).json["input_tokens"] >= 1000


def test_a_shadow_cut_says_when_its_counts_are_estimates(site, engine):
    gateway = site.gateway(engine, truncation={"max_input_tokens": 5, "shadow": True})
    assert "tokens_estimated" in gateway.chat().energy["warnings"]
