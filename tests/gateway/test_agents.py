"""What a cut leaves an agent, with `turns` and with `mask`, in every dialect."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sweetspot
from benchmarks.truncation import agent_requests, prefix_reuse
from serving.api.dialects import CHAT, DIALECTS
from serving.config import TruncationConfig
from serving.counting.counter import Counter
from serving.counting.tokenizer import load_tokenizer
from serving.errors import ApiError
from serving.truncation.planner import Planner
from tests.energy.helpers import figures, refusal
from tests.gateway.chats import GO_ON, ROUTES, SYSTEM, TASK, WITH_CALLS, agent, assistant, exchange, user, words

PROFILE = sweetspot.load_profile(sweetspot.DEFAULT_PROFILE)
STRICT = """{% for m in messages if m.role != 'system' %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
<|im_start|>{{ m.content }}{% endfor %}"""
LATEST_THOUGHTS = WITH_CALLS.replace(
    "{{ m.content }}",
    "{% if not messages[loop.index:] | selectattr('role', '==', 'user') | list %}{{ m.reasoning }}{% endif %}"
    "{{ m.content }}",
)


@pytest.fixture(scope="module")
def tokenizer(tokenizer_folder):
    return load_tokenizer(tokenizer_folder)


def cut(counter, body, route=ROUTES[0], **truncation):
    """The body that is sent, and its plan."""
    settings = TruncationConfig(**{"max_input_tokens": 4000} | truncation)
    plan = Planner(PROFILE, counter, settings).plan(DIALECTS[route], body, settings.limits)
    sent = body | plan.changes
    assert counter.chat(*DIALECTS[route].prompts(sent)).tokens == plan.input_tokens <= settings.max_input_tokens
    return sent, plan


def numbers(body, pattern):
    return [int(number) for number in re.findall(pattern, json.dumps(body))]


def calls(body):
    return numbers(body, r"file(\d+)\.py")


def results(body):
    return numbers(body, r"RESULT(\d+)x")


@pytest.mark.parametrize("route", ROUTES)
def test_go_on_costs_an_agent_neither_its_task_nor_its_latest_work(counter, route):
    for steps in range(8, 16):
        before, _ = cut(counter, agent(steps, route), route)
        more = [assistant(5, 0), GO_ON, *exchange(route, 99, words(700, 0))]
        after, _ = cut(counter, agent(steps, route, then=more), route)
        assert TASK in after[DIALECTS[route].prompt_field] and GO_ON in after[DIALECTS[route].prompt_field]
        *kept, new = calls(after)
        assert new == 99 and kept == calls(before)[-len(kept) :] == results(after) != []


def test_one_long_result_does_not_take_all_the_work_with_it(counter):
    sent, _ = cut(counter, agent(10, tokens=(150, 150), then=exchange(ROUTES[0], 99, words(2500, 0))))
    assert calls(sent)[-3:] == [8, 9, 99]


def test_a_shortened_result_stays_as_it_is_while_the_agent_goes_on(counter):
    huge = exchange(ROUTES[0], 0, "\n\n".join(words(50, n) for n in range(100)))
    bodies = [agent(0, then=[*huge, *agent(steps, tokens=(300, 300))["messages"][4:]]) for steps in range(2, 6)]
    assert len({cut(counter, body, strategy="extract")[0]["messages"][3]["content"] for body in bodies}) == 1


def test_a_task_that_leaves_no_room_is_refused_unless_it_may_go(counter):
    body = {"messages": [user(5000, 0), *exchange(ROUTES[0], 0, "Done."), assistant(5, 0), GO_ON]}
    with pytest.raises(ApiError, match="the limit is 4,000"):
        cut(counter, body)
    assert cut(counter, body, keep_first=0)[0]["messages"] == [GO_ON]


@pytest.mark.parametrize("first", [1, 2, 3])
def test_a_setting_keeps_the_opening_of_an_agent_whose_output_comes_in_user_messages(counter, first):
    for steps in range(20, 28):
        messages = [SYSTEM, TASK, *(message for n in range(steps) for message in (assistant(5, n), user(250, n)))]
        assert TASK not in cut(counter, {"messages": messages})[0]["messages"]
        sent = cut(counter, {"messages": messages}, keep_first=first)[0]["messages"]
        assert sent == messages[: first + 1] + messages[first + 1 - len(sent) :] != messages
        assert [message["role"] for message in sent[1::2]] == ["user"] * (len(sent) // 2)


def test_a_template_that_wants_roles_to_alternate_gets_them(tokenizer):
    counter = Counter(replace(tokenizer, chat_template=STRICT), 0)
    sent, plan = cut(counter, {"messages": [TASK, assistant(900, 0), user(3500, 1)]}, keep_first=1)
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]
    assert (plan.truncation.messages_dropped, plan.warnings) == (1, [])


def test_reasoning_counts_only_where_the_engine_renders_it(tokenizer, counter):
    thinker, thought = Counter(replace(tokenizer, chat_template=LATEST_THOUGHTS), 0), words(1000, 0)
    call, result = exchange(ROUTES[0], 0, "Done.")
    item = {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
    for dialect, messages in (
        (CHAT, [TASK, call | {"reasoning": thought}, result]),
        (DIALECTS["/responses"], [TASK, item, *exchange("/responses", 0, "Done.")]),
    ):
        during, after = (dialect.prompts({dialect.prompt_field: each}) for each in (messages, [*messages, GO_ON]))
        assert max(thinker.chat(*after).tokens, counter.chat(*during).tokens) < 200
        assert 1000 < thinker.chat(*during).tokens < 1200


@pytest.mark.parametrize("route", ROUTES)
def test_masking_keeps_every_call_the_task_and_the_newest_results(counter, route):
    body = agent(20, route)
    sent, plan = cut(counter, body, route, strategy="mask")
    whole = results(sent)
    assert calls(sent) == [*range(20)] and TASK in sent[DIALECTS[route].prompt_field]
    assert whole == [*range(20)][-len(whole) :] and len(whole) > 1
    sizes = numbers(sent, r"\[Old output of read removed to save space: (\d+) tokens\]")
    assert plan.truncation[2:4] == (0, 20 - len(whole)) == (0, len(sizes))
    assert plan.truncation.tokens_before - plan.input_tokens == pytest.approx(sum(sizes), rel=0.05)
    assert body == agent(20, route)


@pytest.mark.parametrize("route", ROUTES)
def test_exchanges_go_when_masking_is_not_enough(counter, route):
    sent, _ = cut(counter, agent(60, route, (300, 300)), route, strategy="mask", max_input_tokens=2000)
    assert calls(sent) == [*range(60)][-len(calls(sent)) :] and 5 < len(calls(sent)) < 60
    assert results(sent)[-1] == 59 and TASK in sent[DIALECTS[route].prompt_field]


def test_a_result_that_is_shorter_than_its_placeholder_stays(counter):
    body = agent(12)
    body["messages"][3]["content"] = "OK"
    assert cut(counter, body, strategy="mask")[0]["messages"][3] == body["messages"][3]


ODD = st.sampled_from([None, 7, "", "x", [], {}, [7], [{}], [{"function": 7}], [{"type": "tool_result"}], {"text": 7}])
FIELDS = ("role", "type", "content", "output", "tool_calls", "function_call", "tool_call_id", "call_id", "summary")


@given(
    st.sampled_from(ROUTES),
    st.sampled_from(["turns", "extract", "mask", "summarize"]),
    st.sampled_from([{"max_input_tokens": 700}, {"max_joules": 12}, {"max_input_tokens": 700, "keep_first": 2}]),
    st.lists(st.tuples(st.integers(0, 16), st.sampled_from(FIELDS), ODD | st.just("user")), max_size=4),
)
def test_an_odd_chat_is_made_to_fit_or_refused_clearly(counter, route, strategy, limit, changes):
    body, dialect = agent(8, route, (100, 100)), DIALECTS[route]
    messages, settings = body[dialect.prompt_field], TruncationConfig(strategy=strategy, **limit)
    for index, field, value in changes:
        messages[index] = messages[index] | {field: value}
    try:
        plan = Planner(PROFILE, counter, settings).plan(dialect, body, settings.limits)
    except ApiError as error:
        assert error.status == 400
        return
    if summarizer := plan.summarizer:
        assert summarizer.digests[-1] and summarizer.transcript(None)[1].input_tokens
        assert "will replace them" in str(dialect.aside(body, summarizer.continuation(None)[0], 9))
        plan.changes = dialect.write(body, summarizer.with_summary(summarizer.cleaned(words(900, 0))).edit)
    assert counter.chat(*dialect.prompts(body | plan.changes)).tokens <= plan.input_tokens + plan.spare_tokens


@pytest.mark.slow
def test_ninety_masked_exchanges_keep_the_prefix_cache_alive(tokenizer):
    assert prefix_reuse(tokenizer, agent_requests, max_input_tokens=16_384, strategy="mask")["prefix_share"] >= 0.85


def test_a_key_has_its_own_limits_and_strategy(site, engine, ledger, tokenizer_folder):
    def keys(*words):
        return figures("keys", *words, "--ledger", ledger)

    chats, agents = keys("add", "chats"), keys("add", "agents", "--max-input-tokens", 4000, "--strategy", "mask")
    model = {"tokenizer": tokenizer_folder, "truncation": {"max_input_tokens": 2000}}
    gateway = site.gateway(engine, settings={"accounting": {"ledger": ledger}}, **model)

    def truncation(key, **headers):
        headers["authorization"] = f"Bearer {key['key']}"
        cut = gateway.post("/v1/chat/completions", agent(20), headers).energy["truncation"]
        return cut["tokens_after"] > 2000, cut["messages_shortened"] > 0

    assert (truncation(chats), truncation(agents)) == ((False, False), (True, True))
    assert truncation(agents, **{"x-sweetspot-max-input-tokens": "1999"})[0] is False
    keys("update", "agents", "--strategy", "turns")
    assert [(key["max_input_tokens"], key["strategy"]) for key in keys("list")["keys"]] == [
        (4000, "turns"),
        (None,) * 2,
    ]
    keys("update", "agents", "--no-truncation")
    assert truncation(agents) == (False, False)
    assert "--max-joules" in refusal("keys", "update", "agents", "--max-joules", "nan", "--ledger", ledger)
