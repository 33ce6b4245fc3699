"""Under a cap that the gateway sets, a reasoning model keeps room for its answer, or the client is warned."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.api.answers import AnswerWatch
from serving.ledger.budgets import Budget
from tests.gateway.chats import ROUTES, agent
from tests.gateway.engine import answering, chunk, event, named, streaming, usage

LIMIT = {"x-sweetspot-max-joules": "150"}
REFUSAL = {"error": {"message": "thinking_token_budget is set but reasoning_config is not configured.", "code": 400}}


def ask(gateway, route, headers=LIMIT, **fields):
    body = agent(0, route)
    cap_field = "max_output_tokens" if route == "/responses" else "max_tokens"
    return gateway.post(f"/v1{route}", body | {cap_field: 9000} | fields, headers)


def budget(body):
    return body.get("thinking_token_budget", body.get("thinking", {}).get("budget_tokens"))


@pytest.fixture
def vllm(site, engine):
    engine.models["data"][0]["owned_by"] = "vllm"
    return site.gateway(engine)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_thinking_leaves_room_for_the_answer(vllm, engine, route, stream):
    cap = ask(vllm, route, stream=stream).energy["max_output_tokens"]
    assert cap / 2 <= budget(engine.seen[0].body) <= cap - 256
    ask(vllm, route, {})
    assert budget(engine.seen[1].body) is None


def test_a_clients_own_budget_is_only_ever_lowered(gateway, engine):
    for given_tokens in (None, 10, 8000):
        cap = ask(gateway, ROUTES[0], thinking_token_budget=given_tokens).energy["max_output_tokens"]
    assert [budget(seen.body) for seen in engine.seen] == [None, 10, cap - cap // 4]


def test_a_budget_in_joules_bounds_thinking_too(keyed, engine):
    engine.models["data"][0]["owned_by"] = "vllm"
    gateway, key = keyed(budget=Budget(300))
    cap = gateway.chat(headers=key).energy["max_output_tokens"]
    assert budget(engine.seen[0].body) == cap // 2


@pytest.mark.parametrize(
    ("route", "stream", "refusal"),
    [
        *((route, False, answering(REFUSAL, 400)) for route in ROUTES),
        (ROUTES[0], True, streaming(event(REFUSAL), b"data: [DONE]\n\n")),
        ("/messages", True, streaming(*named({"type": "error", **REFUSAL}))),
        ("/responses", True, streaming(*named({"type": "response.created", "response": {}}), gap_s=0.01, then="cut")),
    ],
)
def test_an_engine_with_no_reasoning_parser_refuses_once_and_no_client_notices(vllm, engine, route, stream, refusal):
    async def handler(request):
        return await (engine.generate if budget(await request.json()) is None else refusal)(request)

    engine.handler = handler
    for reply in [ask(vllm, route, stream=stream) for _ in range(2)]:
        assert reply.status == 200 and b" word" in reply.data and b"error" not in reply.data
    assert [budget(seen.body) is None for seen in engine.seen] == [False, True, True]


def test_an_error_that_only_echoes_the_budget_is_no_refusal_of_it(vllm, engine):
    engine.handler = answering({"error": {"message": "Bad role in {'thinking_token_budget': 9}"}}, 400)
    assert ask(vllm, ROUTES[0]).status == 400
    engine.handler = engine.generate
    ask(vllm, ROUTES[0])
    assert budget(engine.seen[-1].body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("message", "empty"),
    [
        ({"reasoning": "Hm.", "content": "\n\n"}, True),
        ({"content": "<think>Hm."}, True),
        ({"reasoning": "Hm.", "content": "It is"}, False),
        ({"content": "<think>Hm.</think>It is"}, False),
        ({"tool_calls": [{"function": {"name": "read"}}]}, False),
    ],
)
def test_an_answer_that_the_cap_left_empty_says_so(gateway, engine, message, empty, stream):
    async def handler(request):
        used = usage(30, (await request.json())["max_tokens"])
        whole = answering({"choices": [{"message": message, "finish_reason": "length"}], "usage": used})
        pieces = chunk(**message), event({"choices": [], "usage": used}), b"data: [DONE]\n\n"
        return await (streaming(*pieces) if stream else whole)(request)

    engine.handler = handler
    assert ("answer_empty" in ask(gateway, ROUTES[0], stream=stream).energy["warnings"]) == empty


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        ({"output": [{"type": "reasoning", "content": [{"text": "Hm."}]}]}, {"output": [{"content": [{"text": "A"}]}]}),
        (
            {"type": "response.reasoning_text.delta", "delta": "Hm."},
            {"type": "response.output_text.delta", "delta": "A"},
        ),
        ({"content": [{"type": "thinking", "thinking": "Hm."}]}, {"content": [{"type": "text", "text": "A"}]}),
        ({"delta": {"type": "thinking_delta", "thinking": "Hm."}}, {"delta": {"partial_json": "{"}}),
    ],
)
def test_thinking_is_told_from_an_answer_in_the_other_dialects(thought, answer):
    watch = AnswerWatch()
    watch.see_events(event(thought))
    assert not watch.answered
    watch.see_events(event(answer))
    assert watch.answered


@given(st.sampled_from(["", "\n", "It is"]), st.integers(1, 9))
def test_it_does_not_matter_how_a_stream_splits_the_tags(answer, size):
    text, watch = f" <think>Let me see.</think>\n{answer}", AnswerWatch()
    watch.see_events(b"".join(chunk(text[at : at + size]) for at in range(0, len(text), size)))
    assert watch.answered == (answer == "It is")
