"""The rests, in vLLM's own engine loop and scheduler on a simulated clock."""

import functools

import numpy as np
import pytest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from serving.vllm_plugin.pacer import _may_be_read
from sweetspot.pacing import LONGEST_PAUSE_S
from tests.pacing.real_vllm.loop import SLOTS, Engine, Sent
from tests.pacing.real_vllm.stub import STEP_S

STEP_MS = pytest.approx(1000 * STEP_S, abs=0.2)


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def engine(request, model):
    return functools.partial(Engine, model, asynchronous=request.param)


def gaps_ms(request):
    return 1000 * np.diff(request.times_s)


def traffic(seed, per_second, count, pace, longest=80):
    random = np.random.default_rng(seed)
    arrivals_s = np.cumsum(random.exponential(1 / per_second, count))
    return [Sent(at_s, int(random.lognormal(6.8, 0.7)), int(random.integers(1, longest)), pace) for at_s in arrivals_s]


def test_steps_come_when_the_earliest_token_is_due(engine):
    slow, quick, unpaced = engine().serve(Sent(0, output=99, pace=50), Sent(1, pace=20), Sent(2))
    assert gaps_ms(slow)[2:10] == pytest.approx(50, abs=0.1)
    assert gaps_ms(quick) == pytest.approx(20, abs=0.1)
    assert gaps_ms(unpaced) == STEP_MS
    assert gaps_ms(slow)[-5:] == pytest.approx(50, abs=0.1)


def test_a_request_that_rode_along_needs_no_step_for_a_while_but_its_text_still_flows(engine):
    rider, _ = engine().serve(Sent(0, output=200, pace=50), Sent(0.5, output=100))
    assert rider.times_s[-1] - rider.times_s[0] == pytest.approx(199 * 0.05, rel=0.01)
    assert max(gaps_ms(rider)) == pytest.approx(1000 * LONGEST_PAUSE_S, abs=0.2)


def test_a_request_with_no_pace_gets_the_servers_and_can_ask_for_full_speed(engine, monkeypatch):
    monkeypatch.setenv("SWEETSPOT_PACE_MS", "30")
    silent, hurried = engine().serve(Sent(0), Sent(5, pace=0))
    assert (np.median(gaps_ms(silent)), np.median(gaps_ms(hurried))) == pytest.approx((30, 5), abs=0.1)


@pytest.mark.parametrize(("unread", "expected_ms"), [("", 5), ("12", 12)])
def test_an_answer_that_is_not_streamed_gets_the_unread_pace_unless_it_names_one(
    engine, monkeypatch, unread, expected_ms
):
    monkeypatch.setenv("SWEETSPOT_PACE_MS", "30")
    monkeypatch.setenv("SWEETSPOT_UNREAD_PACE_MS", unread)
    whole = {"output_kind": RequestOutputKind.FINAL_ONLY}
    plain, named = engine().serve(Sent(0, sampling=whole), Sent(5, pace=40, sampling=whole))
    assert (np.median(gaps_ms(plain)), np.median(gaps_ms(named))) == pytest.approx((expected_ms, 40), abs=0.1)


def test_structured_output_is_not_read_but_text_beside_a_structural_tag_is():
    def read(**structure):
        return _may_be_read(
            Sent(0, sampling={"structured_outputs": StructuredOutputsParams(**structure)}).request().sampling_params
        )

    assert [read(json_object=True), read(choice=["a", "b"]), read(structural_tag="{}")] == [False, False, True]


def test_one_request_passes_between_read_and_unread_at_once_and_takes_no_lead_along(engine):
    paced, sent = (
        engine(),
        Sent(0, output=150, pace=100, fields={"sweetspot_unread_pace_ms": 0, "sweetspot_stream": "s"}),
    )
    changes = [
        (at_s, functools.partial(paced.sweetspot_set_read, "s", read)) for at_s, read in ((0.25, False), (0.75, True))
    ]
    paced.serve(sent, events=changes)
    assert sent.times_s[3] == pytest.approx(0.25 + STEP_S, abs=1e-3)
    assert gaps_ms(sent)[3:95] == STEP_MS
    assert gaps_ms(sent)[110:] == pytest.approx(100, abs=0.1)
    assert max(gaps_ms(sent)) < 200


@pytest.mark.parametrize("pace", [None, 0])
@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_unpaced_traffic_is_served_exactly_as_by_stock(engine, pace, drafter):
    stock, ours = (engine(paced=paced, drafter=drafter).serve(*traffic(1, 20, 60, pace)) for paced in (False, True))
    assert [each.times_s for each in ours] == [each.times_s for each in stock]


@pytest.mark.parametrize("per_second", [0.5, 3])
@pytest.mark.parametrize("drafter", ["ngram", "eagle3", "mtp"])
def test_with_speculation_the_mean_time_a_token_is_the_pace_and_the_text_is_that_of_stock(engine, drafter, per_second):
    paced = engine(drafter=drafter)
    assert paced.vllm_config.speculative_config.method == drafter
    ours = paced.serve(*traffic(2, per_second, 40, 25, longest=300))
    stock = engine(paced=False, drafter=drafter).serve(*traffic(2, per_second, 40, 25, longest=300))
    assert [each.tokens for each in ours] == [each.tokens for each in stock]
    assert np.concatenate([gaps_ms(each) for each in ours]).mean() == pytest.approx(25, rel=0.1)
    assert paced.sweetspot_status()["tokens_per_step"] == pytest.approx(2.5, abs=0.2)


def test_a_pace_quicker_than_the_engine_slows_nothing(engine):
    [request] = engine().serve(Sent(0, pace=3))
    assert gaps_ms(request)[1:] == STEP_MS


def test_an_arrival_and_its_chunks_wait_for_no_rest_and_add_no_step(engine):
    paced = engine()
    rider, new = paced.serve(Sent(0, output=8, pace=1000), Sent(2.3, prompt=5000, output=2, pace=1000))
    [alone] = engine(paced=False).serve(Sent(2.3, prompt=5000, output=2))
    assert new.times_s[0] == pytest.approx(alone.times_s[0], abs=1e-3)
    assert gaps_ms(new) == pytest.approx(1000, abs=0.1)
    assert paced.steps == len(rider.times_s)


def test_a_busy_engine_makes_up_for_the_time_that_prompts_take(engine):
    requests = engine(max_num_seqs=256).serve(*traffic(0, 18, 200, 25, longest=150))
    assert np.concatenate([gaps_ms(each) for each in requests]).mean() == pytest.approx(25, rel=0.04)


def test_an_abort_is_handled_during_a_rest(engine):
    paced, sent = engine(), Sent(0, pace=1000)
    paced.serve(sent, events=[(1.5, lambda: paced.abort_requests([sent.name]))])
    assert (len(sent.times_s), paced.now_s) == (2, 1.5)


@pytest.mark.parametrize("seed", range(3))
def test_tokens_go_out_before_a_rest_and_keep_their_pace_and_a_rest_does_not_spin(engine, seed):
    paced = engine(max_num_seqs=64)
    requests, stock = paced.serve(*traffic(seed, 5, 200, 50)), engine(paced=False).serve(*traffic(seed, 5, 200, 50))
    assert [len(each.times_s) for each in requests] == [each.output for each in requests]
    assert paced.longest_delivery_s == 0
    assert paced.turns < 4 * paced.steps
    assert np.percentile(np.concatenate([gaps_ms(each) for each in requests]), 94) < 60
    later_s = [ours.times_s[0] - theirs.times_s[0] for ours, theirs in zip(requests, stock, strict=True)]
    assert np.median(later_s) < STEP_S


@pytest.mark.parametrize("limits", [{}, {"max_num_active_seqs": 4}, {"max_num_queued_reqs": 4}])
def test_pacing_gives_way_near_each_limit_on_requests(engine, limits):
    crowd = engine(**limits).serve(*(Sent(0, pace=1000) for _ in range(4 if limits else 2 * SLOTS)))
    assert max(each.times_s[-1] for each in crowd) < 0.5


def test_pacing_gives_way_when_blocks_run_short_or_the_engine_pauses(engine, monkeypatch):
    paused = engine()
    pause = (0.1, lambda: paused.scheduler.set_pause_state(PauseState.PAUSED_NEW))
    assert paused.serve(Sent(0, pace=1000), events=[pause])[0].times_s[-1] < 0.3
    monkeypatch.setattr(type(paused.scheduler.kv_cache_manager), "usage", 0.9)
    assert engine().serve(Sent(0, pace=1000))[0].times_s[-1] < 0.2


@pytest.mark.parametrize("status", ["STREAMING_REQ", "REMOTE_KVS", "STRUCTURED_OUTPUT_GRAMMAR"])
def test_a_request_that_waits_for_something_other_than_the_gpu_stops_no_rest(engine, status):
    structure = {"structured_outputs": StructuredOutputsParams(json_object=True)} if "GRAMMAR" in status else {}
    paced, blocked = engine(), Sent(0, sampling=structure).request()
    blocked.status = RequestStatus[f"WAITING_FOR_{status}"]
    paced.scheduler.num_waiting_for_streaming_input += "STREAMING" in status
    [sent] = paced.serve(Sent(0, pace=100), events=[(0.2, lambda: paced.add_request(blocked))], until_s=1.5)
    assert gaps_ms(sent)[2:] == pytest.approx([100] * (len(sent.times_s) - 3), abs=0.2)
    assert len(sent.times_s) > 12


def test_the_load_follows_the_traffic_and_not_the_pace(engine):
    def load(per_second, pace):
        served = engine(max_num_seqs=256)
        served.serve(*traffic(3, per_second, 60 * per_second, pace), until_s=50)
        return served.sweetspot_status()["load"]

    light, slower, unpaced, heavy = load(2, 25), load(2, 100), load(2, 0), load(8, 25)
    assert light < 0.15
    assert (slower, unpaced) == pytest.approx((light, light), rel=0.3)
    assert heavy == pytest.approx(4 * light, rel=0.35)


def test_a_queue_or_a_full_kv_cache_is_load(engine, monkeypatch):
    full = engine()
    full.serve(*(Sent(0, output=2000) for _ in range(2 * SLOTS)), until_s=15)
    assert full.sweetspot_status()["load"] > 0.7
    monkeypatch.setattr(type(full.scheduler.kv_cache_manager), "usage", 0.6)
    assert engine().sweetspot_status()["load"] == 0.6


def test_bad_paces_are_ignored_and_logged_once(engine, monkeypatch):
    warnings = []
    monkeypatch.setattr("serving.vllm_plugin.paces.log.warning", lambda *words: warnings.append(words))
    requests = engine().serve(*(Sent(0, pace=bad) for bad in ("soon", -1, 1e99, float("nan"), [25], 10**18)))
    assert max(each.times_s[-1] for each in requests) < 0.2
    assert len(warnings) == 1
