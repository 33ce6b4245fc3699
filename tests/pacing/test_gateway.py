"""Paces through the gateway, to a stand-in for a vLLM with the plugin."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.metering.attribution import ExpectedWork, split
from sweetspot import load_profile, predict
from sweetspot.pacing import PACE_HEADER, TOKENS_PER_STEP_HEADER, UNREAD_PACE_HEADER
from sweetspot.scheduling.dispatcher import Dispatcher
from sweetspot.scheduling.placement import Placement
from sweetspot.scheduling.settings import SchedulingSettings
from tests.accounting.books import add_key, rows, totals
from tests.accounting.rig import FaultyEngine, Gateway, chat, eventually, model
from tests.energy.helpers import H200, figures, refusal
from tests.gateway.engine import event, streaming, usage


@pytest.fixture
def engine(site):
    engine = site.engine()
    engine.get_headers = {PACE_HEADER: "0"}
    return engine


def test_the_header_comes_first_then_the_key_then_the_model(site, engine, tmp_path):
    ledger = str(tmp_path / "ledger.db")
    plain, own = add_key(ledger, "plain"), figures("keys", "add", "own", "--pace-ms", 40, "--ledger", ledger)["key"]
    gateway = site.gateway(engine, pace_ms=25, settings={"accounting": {"ledger": ledger}})

    def pace(key, asked=None):
        headers = {"authorization": f"Bearer {key}"} | ({} if asked is None else {PACE_HEADER: asked})
        gateway.chat(headers=headers, stream=True)
        return float(engine.seen[-1].headers[PACE_HEADER])

    paces = [pace(plain), pace(own), pace(own, "1000"), pace(own, "0")]
    for change in (["--pace-ms", 0], ["--no-pace"]):
        figures("keys", "update", "own", *change, "--ledger", ledger)
        paces.append(pace(own))
    assert paces == [row["pace_ms"] for row in rows(ledger)] == [25, 40, 1000, 0, 0, 25]
    assert "--pace-ms" in refusal("keys", "update", "own", "--pace-ms", "nan", "--ledger", ledger)


@pytest.mark.parametrize(
    ("fields", "headers", "paces", "unread_tokens"),
    [
        ({"stream": True}, {}, (25, 5), 0),
        ({"stream": True, "response_format": {"type": "text"}}, {}, (25, 5), 0),
        ({}, {}, (5, 5), 8),
        ({"stream": True, "response_format": {"type": "json_object"}}, {}, (5, 5), 8),
        ({}, {PACE_HEADER: "40"}, (40, 40), 8),
        ({"stream": True}, {PACE_HEADER: "40"}, (40, 40), 0),
        ({"stream": True}, {PACE_HEADER: "40", UNREAD_PACE_HEADER: "0"}, (40, 0), 0),
    ],
)
def test_a_models_pace_is_for_streamed_text_and_a_requests_is_for_all_of_it(
    site, engine, tmp_path, fields, headers, paces, unread_tokens
):
    ledger = str(tmp_path / "ledger.db")
    gateway = site.gateway(engine, pace_ms=25, unread_pace_ms=5, settings={"accounting": {"ledger": ledger}})
    gateway.chat(headers=headers, **fields)
    assert tuple(float(engine.seen[0].headers[name]) for name in (PACE_HEADER, UNREAD_PACE_HEADER)) == paces
    [row] = rows(ledger)
    assert (row["pace_ms"], row["unread_pace_ms"], row["unread_tokens"]) == (*paces, unread_tokens)


def test_a_keys_unread_pace_comes_before_the_models_which_is_full_speed(site, engine, tmp_path):
    ledger = str(tmp_path / "ledger.db")
    key = figures("keys", "add", "own", "--pace-ms", 40, "--unread-pace-ms", 10, "--ledger", ledger)["key"]
    gateway, paces = site.gateway(engine, pace_ms=25, settings={"accounting": {"ledger": ledger}}), []
    for change in (["--deadline-s", 0], ["--unread-pace-ms", 15], ["--no-unread-pace"]):
        figures("keys", "update", "own", *change, "--ledger", ledger)
        energy = gateway.chat(headers={"authorization": f"Bearer {key}"}).energy
        paces.append((energy["pace_ms"], energy["unread_pace_ms"]))
    assert paces == [(10, 10), (15, 15), (0, 0)]


TEXT, THOUGHT = [{"content": " word", "reasoning": None}], [{"reasoning": " hm"}]
CALL = [{"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"content": "a"}'}}]}]


@pytest.mark.parametrize(
    ("deltas", "tokens_per_step", "unread_tokens"),
    [
        (40 * TEXT, 1, 0),
        (60 * THOUGHT + 40 * TEXT, 1, 60),
        (30 * THOUGHT + 20 * TEXT, 2, 60),
        (10 * TEXT + CALL, 1, 90),
        ([{"content": "<think>"}, *58 * TEXT, {"content": "</think>"}, *40 * TEXT], 1, 59),
        ([{"content": "\n"}, {"content": "\n<think>"}, *57 * TEXT, {"content": "</think>"}, *40 * TEXT], 1, 58),
        ([{"content": '"'}, {"content": "<think>"}, *98 * TEXT], 1, 0),
        ([{"content": "Use <think>"}, *99 * TEXT], 1, 0),
        ([{"reasoning": "<think>"}, *59 * THOUGHT, *40 * TEXT], 1, 60),
    ],
)
def test_the_ledger_has_a_streams_unread_tokens(site, engine, tmp_path, deltas, tokens_per_step, unread_tokens):
    events = [event({"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
    engine.handler = streaming(*events, event({"choices": [], "usage": usage(10, 100, 0)}), b"data: [DONE]\n\n")
    engine.get_headers[TOKENS_PER_STEP_HEADER] = str(tokens_per_step)
    site.gateway(engine, settings={"accounting": {"ledger": str(tmp_path / "l.db")}}).chat(stream=True)
    [row] = rows(str(tmp_path / "l.db"))
    assert (row["unread_tokens"], row["tokens_per_step"]) == (unread_tokens, tokens_per_step)


@pytest.mark.parametrize(
    ("details", "unread"), [(None, 60), ({"reasoning_tokens": 60}, 60), ({"reasoning_tokens": 0}, 0)]
)
def test_thinking_that_the_caller_has_hidden_is_unread(site, engine, tmp_path, details, unread):
    events = [event({"choices": [{"index": 0, "delta": delta}]}) for delta in 40 * TEXT]
    counts = usage(10, 100, 0) | {"completion_tokens_details": details}
    engine.handler = streaming(*events, event({"choices": [], "usage": counts}), b"data: [DONE]\n\n")
    gateway = site.gateway(engine, settings={"accounting": {"ledger": str(tmp_path / "l.db")}})
    gateway.chat(stream=True, include_reasoning=False)
    assert [row["unread_tokens"] for row in rows(str(tmp_path / "l.db"))] == [unread]


def test_the_tokens_of_one_step_share_its_cost(site, engine):
    def joules(tokens_per_step, output_tokens):
        engine.get_headers[TOKENS_PER_STEP_HEADER], engine.output_tokens = str(tokens_per_step), output_tokens
        engine.prompt_tokens, engine.delay_s = 1, 0.5
        return site.gateway(engine, profile=H200).chat(headers={PACE_HEADER: "25"}).energy["energy_joules"]

    assert joules(2.5, 100) == pytest.approx(joules(1, 40), rel=0.05)


@pytest.mark.parametrize("bad", ["soon", "-1", "nan", "5001", ""])
def test_a_bad_pace_is_a_400_that_names_the_header(site, engine, bad):
    reply = site.gateway(engine).chat(headers={PACE_HEADER: bad})
    assert (reply.status, reply.error["param"], engine.seen) == (400, PACE_HEADER, [])


@pytest.mark.parametrize("named", [{}, {"name": "ours"}])
def test_a_central_gateways_pace_reaches_the_engine_through_a_pods_gateway(site, engine, named):
    engine.get_headers[TOKENS_PER_STEP_HEADER] = "2.5"
    pod = site.gateway(engine, pace_ms=25, **named)
    assert pod.get("/v1/models").headers[TOKENS_PER_STEP_HEADER] == "2.5"
    central = site.gateway(upstreams=[f"http://127.0.0.1:{pod.port}/v1"], pace_ms=40)
    central.chat(stream=True, model=pod.get("/v1/models").json["data"][0]["id"])
    assert engine.seen[-1].headers[PACE_HEADER] == "40"


def test_an_engine_without_the_plugin_is_sent_nothing_new(site):
    engine = site.engine()
    gateway = site.gateway(engine)
    plain, paced = gateway.chat().energy, gateway.chat(headers={PACE_HEADER: "25"}).energy
    assert (engine.seen[0].data, engine.seen[0].headers) == (engine.seen[1].data, engine.seen[1].headers)
    assert (paced["pace_ms"], set(paced["warnings"]) - set(plain["warnings"])) == (0, {"pace_ignored"})


def test_rests_do_not_count_towards_the_read_timeout(site, engine):
    gateway = site.gateway(upstreams=[{"url": engine.url, "read_timeout_s": 0.2}])
    engine.delay_s = 0.8
    assert gateway.chat(max_tokens=8).status == 504
    assert gateway.chat(max_tokens=8, headers={PACE_HEADER: "1000"}).status == 200


def test_real_seconds_are_charged_but_never_a_rest_nor_past_the_reservation(site, engine, tmp_path):
    ledger = str(tmp_path / "ledger.db")
    free, budgeted = ({"authorization": f"Bearer {add_key(ledger, n, j)}"} for n, j in (("a", None), ("b", 1e6)))
    gateway = site.gateway(engine, profile=H200, settings={"accounting": {"ledger": ledger}})
    stock = predict(512, 8, concurrency=1, profile=H200)
    engine.delay_s = 0.5
    paced, stalled = (gateway.chat(headers=free | {PACE_HEADER: pace}).energy["energy_joules"] for pace in ("60", "0"))
    assert paced == pytest.approx(stock.energy_joules)
    assert stalled > stock.energy_joules + 0.4 * load_profile(H200).idle_watts
    gateway.chat([{"role": "user", "content": "word " * 600}], budgeted, max_tokens=8)
    assert rows(ledger)[-1]["excess_joules"] == 0


@pytest.mark.slow
def test_with_a_meter_the_rests_are_idle(tmp_path):
    ledger = str(tmp_path / "ledger.db")
    with (
        FaultyEngine(token_s=0.005, paces=True) as engine,
        Gateway(
            tmp_path,
            [model(engine, "m", metered=True), model(engine, "slow", metered=True, pace_ms=50, unread_pace_ms=50)],
            {"ledger": ledger},
        ) as gateway,
    ):
        eventually(lambda: "sweetspot_power_watts{" in gateway.call("/metrics")[2])
        for name in ("m", "slow"):
            gateway.call("/v1/chat/completions", chat(60, model=name))
            time.sleep(0.5)
        gateway.stop()
    (quick, slow), report = rows(ledger), totals(ledger)
    assert (quick["method"], slow["method"], slow["pace_ms"]) == ("metered", "metered", 50)
    assert 0.8 * quick["energy_joules"] < slow["energy_joules"] < 1.05 * quick["energy_joules"]
    assert report["energy_joules"] + report["idle_joules"] == pytest.approx(report["meter"]["meter_joules"])


@given(st.floats(0, 1e4), st.floats(0, 200), st.lists(st.floats(0, 1), min_size=1, max_size=5))
def test_a_rest_only_ever_moves_joules_from_requests_to_idle(joules, idle_watts, duties):
    work = [ExpectedWork(0, 0.1 * n, 5 + n, 1, 2, 3) for n in range(len(duties))]
    plain = split(joules, 1, 2, work, idle_watts)
    paced = split(joules, 1, 2, [w._replace(duty=duty) for w, duty in zip(work, duties, strict=True)], idle_watts)
    assert sum(paced.shares) + paced.idle_joules == pytest.approx(joules)
    assert all(ours <= theirs + 1e-9 for ours, theirs in zip(paced.shares, plain.shares, strict=True))


def test_paced_requests_are_packed_and_held_ones_join_their_slow_steps():
    dispatcher = Dispatcher(load_profile(H200), SchedulingSettings())
    dispatcher.router.set_replicas(range(4))

    def submit(now_s, **job):
        return dispatcher.submit(Placement(input_tokens=500, output_tokens=200, **job), now_s)

    assert {submit(0, pace_s=0.05)[0].replica for _ in range(8)} == {0}
    assert dispatcher.router.steps_left(5)[0] == pytest.approx(100, rel=0.05)
    assert submit(5)[0].replica != 0
