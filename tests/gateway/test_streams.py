"""Streams arrive as the engine wrote them, however the network splits them, and never end in a pretence."""

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sweetspot
from serving.api.dialects.chat import ChunkStream
from tests.gateway.engine import MODEL, chunk, event, streaming, usage
from tests.gateway.harness import HELLO

DONE = b"data: [DONE]\n\n"
USAGE = event({"choices": [], "usage": usage(10, 4)})
AWKWARD = [
    chunk(reasoning="Let me think.", wibble={"a": [1]}),
    chunk("line\u2028separator and next\u0085line"),
    b": keep-alive\n\n",
    chunk("能源 🔋"),
    chunk('data: [DONE]\n\n"usage": {"prompt_tokens": 1}'),
    chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"max_tokens":'}}]),
    chunk(finish_reason="tool_calls"),
]
WHOLE = b"".join(AWKWARD)


@pytest.mark.parametrize("read_bytes", [3, 10**6], ids=["events split between reads", "all in one read"])
def test_events_pass_byte_for_byte(gateway, engine, read_bytes):
    data = WHOLE + USAGE + DONE
    engine.handler = streaming(*(data[i : i + read_bytes] for i in range(0, len(data), read_bytes)), gap_s=0.001)
    reply = gateway.chat(stream=True)
    assert reply.data.startswith(WHOLE + b": energy {")
    assert reply.data.endswith(DONE)
    assert reply.energy["energy_joules"] == pytest.approx(sweetspot.predict(10, 4, concurrency=1).energy_joules)


@given(st.lists(st.integers(0, 2000)), st.sampled_from([b"\n", b"\r\n"]), st.booleans())
def test_no_way_of_splitting_a_stream_changes_it(cuts, newline, wants_usage):
    data, stream = (WHOLE + USAGE + DONE).replace(b"\n", newline), ChunkStream(wants_usage)
    edges = [0, *sorted(cuts), len(data)]
    passed = [stream.feed(data[a:b]) for a, b in zip(edges, edges[1:], strict=False) if data[a:b]]  # noqa: RUF007
    assert b"".join(passed) == WHOLE
    assert all(piece.endswith(b"\n\n") for piece in passed if piece)
    assert (stream.done, stream.usage) == (True, usage(10, 4))


def test_a_chunk_is_sent_on_before_the_next_one_comes(gateway, engine):
    engine.handler = streaming(chunk("first"), then="hang")
    connection = gateway.open_chat(stream=True)
    assert connection.getresponse().readline() == chunk("first")[:-1]
    connection.close()


@pytest.mark.parametrize("then", ["cut", "end"])
@pytest.mark.parametrize("tail", [b"", b'data: {"choices": [{"del'], ids=["between events", "inside an event"])
def test_a_stream_that_dies_ends_with_an_error_and_is_charged(gateway, engine, then, tail):
    engine.handler = streaming(chunk("one"), chunk(" two") + tail, gap_s=0.02, then=then)
    reply = gateway.chat(stream=True)
    *chunks, last = reply.events
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None, None]
    assert last["error"]["code"] == "upstream_disconnected"
    assert reply.energy["energy_joules"] > 0
    assert "usage_estimated" in reply.energy["warnings"]
    with pytest.raises(openai.APIError, match="broke off"):
        list(gateway.openai().chat.completions.create(model=MODEL, messages=HELLO, stream=True))


def test_a_responses_stream_that_dies_ends_with_an_error_event(gateway, engine):
    delta = event({"type": "response.output_text.delta", "delta": "one", "sequence_number": 4})
    engine.handler = streaming(b"event: response.output_text.delta\n" + delta)
    reply = gateway.post("/v1/responses", {"input": "Hi", "stream": True})
    assert b"event: error\n" in reply.data
    assert (reply.events[-1]["type"], reply.events[-1]["sequence_number"]) == ("error", 5)


def test_one_of_two_choices_finishing_is_not_the_end(gateway, engine):
    engine.handler = streaming(chunk("one", "stop"))
    assert "error" in gateway.chat(stream=True, n=2).events[-1]
    assert gateway.chat(stream=True).events[-1] == "[DONE]"


@pytest.mark.parametrize("ending", [DONE, b""])
def test_the_engines_own_error_event_is_the_only_one(gateway, engine, ending):
    error = {"error": {"message": "out of memory", "code": 500}}
    engine.handler = streaming(chunk("one"), event(error), ending)
    assert gateway.chat(stream=True).events[1:] == [error, *["[DONE]"] * bool(ending)]


def test_a_stream_that_stalls_times_out(site, engine):
    engine.handler = streaming(*[chunk("tick")] * 4, gap_s=0.2, then="hang")
    gateway = site.gateway(upstreams=[{"url": engine.url, "read_timeout_s": 0.7}])
    *chunks, last = gateway.chat(stream=True).events
    assert (len(chunks), last["error"]["code"]) == (4, "upstream_timeout")


def test_done_ends_the_stream_even_if_the_engine_lingers(gateway, engine):
    engine.handler = streaming(chunk("one", "stop"), USAGE, DONE, then="hang")
    assert gateway.chat(stream=True).events[-1] == "[DONE]"


def test_usage_on_every_chunk_delays_none_and_the_last_is_charged(gateway, engine):
    def counted(n, finish_reason=None):
        return event({"choices": [{"delta": {"content": "a"}, "finish_reason": finish_reason}], "usage": usage(9, n)})

    engine.handler = streaming(counted(1), counted(2), counted(3, "stop"), DONE)
    reply = gateway.chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert ["energy" in e for e in reply.events[:-1]] == [False, False, True]
    assert reply.energy["energy_joules"] == pytest.approx(sweetspot.predict(9, 3, concurrency=1).energy_joules)
    assert engine.seen[0].body["stream_options"]["continuous_usage_stats"] is True
    # Some versions of TensorRT-LLM do this whenever usage is asked for, as the gateway always does.
    assert ["usage" in e for e in gateway.chat(stream=True).events[:-1]] == [False] * 3
