"""The scheduler in a model of vLLM's loop. test_real_vllm.py has the real one."""

import subprocess
import sys

import numpy as np
import pytest

from serving.vllm_plugin import Scheduler
from serving.vllm_plugin.hooks import PacingError
from sweetspot import InputError
from tests.pacing import model_of_vllm as vllm
from tests.pacing.model_of_vllm import SLOTS, STEP_S, EngineCoreProc, Request, config


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    vllm.install(monkeypatch)


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def engine(request):
    return lambda paced=True: EngineCoreProc(config(request.param), paced)


def gaps_ms(request):
    return 1000 * np.diff(request.times_s)


def traffic(seed, per_second, count, pace):
    random = np.random.default_rng(seed)
    arrivals_s = np.cumsum(random.exponential(1 / per_second, count))
    return [Request(at_s, int(random.lognormal(6.8, 0.7)), int(random.integers(1, 80)), pace) for at_s in arrivals_s]


def test_steps_are_as_far_apart_as_the_strictest_request_allows(engine):
    slow, quick, unpaced = engine().serve(Request(0, output=99, pace=50), Request(1, pace=20), Request(2))
    assert gaps_ms(slow)[1:10] == pytest.approx(50, abs=0.1)
    assert gaps_ms(quick) == pytest.approx(20, abs=0.1)
    assert gaps_ms(unpaced) == pytest.approx(1000 * STEP_S, abs=0.1)
    assert gaps_ms(slow)[-5:] == pytest.approx(50, abs=0.1)


def test_a_request_with_no_pace_gets_the_servers_and_can_ask_for_full_speed(engine, monkeypatch):
    monkeypatch.setenv("SWEETSPOT_PACE_MS", "30")
    silent, hurried = engine().serve(Request(0), Request(5, pace=0))
    assert (np.median(gaps_ms(silent)), np.median(gaps_ms(hurried))) == pytest.approx((30, 5), abs=0.1)


@pytest.mark.parametrize("pace", [None, 0])
def test_unpaced_traffic_is_served_exactly_as_by_stock(engine, pace):
    stock, ours = (engine(paced).serve(*traffic(1, 20, 60, pace)) for paced in (False, True))
    assert [each.times_s for each in ours] == [each.times_s for each in stock]


def test_a_pace_quicker_than_the_engine_slows_nothing(engine):
    [request] = engine().serve(Request(0, pace=3))
    assert gaps_ms(request)[1:] == pytest.approx(1000 * STEP_S, abs=0.1)


def test_an_arrival_and_its_chunks_wait_for_no_rest_and_add_no_step(engine):
    paced = engine()
    rider, new = paced.serve(Request(0, output=6, pace=1000), Request(2.3, prompt=5000, output=2, pace=1000))
    [alone] = engine(False).serve(Request(2.3, prompt=5000, output=2))
    assert new.times_s[0] == pytest.approx(alone.times_s[0], abs=1e-3)
    assert gaps_ms(new) == pytest.approx(1000, abs=0.1)
    assert paced.steps == len(rider.times_s) + 1


def test_an_abort_is_handled_during_a_rest(engine):
    [request] = engine().serve(Request(0, pace=1000, abort_s=1.5))
    assert request.aborted_s == 1.5


@pytest.mark.parametrize("seed", range(5))
def test_tokens_go_out_before_a_rest_and_keep_their_pace_and_a_rest_does_not_spin(engine, seed):
    paced = engine()
    requests, stock = paced.serve(*traffic(seed, 5, 200, 50)), engine(False).serve(*traffic(seed, 5, 200, 50))
    assert [len(each.times_s) for each in requests] == [each.output for each in requests]
    assert paced.longest_delivery_s == 0
    assert paced.turns < 4 * paced.steps
    assert np.percentile(np.concatenate([gaps_ms(each) for each in requests]), 94) < 60
    later_s = [ours.times_s[0] - theirs.times_s[0] for ours, theirs in zip(requests, stock, strict=True)]
    assert np.median(later_s) < STEP_S


def test_pacing_gives_way_when_slots_or_blocks_run_short_or_the_engine_pauses(engine):
    crowd = engine().serve(*(Request(0, pace=1000) for _ in range(2 * SLOTS)))
    assert max(each.times_s[-1] for each in crowd) < 0.5
    short, paused = engine(), engine()
    short.scheduler.kv_cache_manager.usage, paused.scheduler.pause_state = 0.9, 1
    assert all(each.serve(Request(0, pace=1000))[0].times_s[-1] < 0.2 for each in (short, paused))


def test_bad_paces_are_ignored_and_logged_once(engine, caplog):
    requests = engine().serve(*(Request(0, pace=bad) for bad in ("soon", -1, 1e99, float("nan"), [25], 10**400)))
    assert max(each.times_s[-1] for each in requests) < 0.2
    assert caplog.text.count("sweetspot_pace_ms is") == 1


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ({"speculative": object()}, "speculative decoding"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"data_parallel_size": 2}, "data parallelism"),
    ],
)
def test_a_mode_that_cannot_be_paced_is_refused_by_name(mode, name):
    with pytest.raises(PacingError, match=name):
        EngineCoreProc(config(**mode))


def test_start_up_fails_clearly(monkeypatch, caplog):
    with pytest.raises(PacingError, match="own process"):
        Scheduler(vllm_config=config())
    vllm.install(monkeypatch, "0.99.0")
    EngineCoreProc(config())
    assert "not been tested with vLLM 0.99.0" in caplog.text
    monkeypatch.delattr(EngineCoreProc, "is_running")
    with pytest.raises(PacingError, match=r"0\.99\.0 lacks EngineCoreProc\.is_running"):
        EngineCoreProc(config())
    monkeypatch.setenv("SWEETSPOT_PACE_MS", "slow")
    with pytest.raises(InputError, match="SWEETSPOT_PACE_MS"):
        EngineCoreProc(config())


def test_the_plugin_needs_no_library_that_vllms_environment_might_lack():
    subprocess.run([sys.executable, "-S", "-c", "import serving.vllm_plugin"], check=True)
