import math
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweetspot import Cost, load_profile, predict
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.layout import load_layout
from sweetspot.model.profile_file import save_profile
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.engine import SimulatedEngine, Timeline
from sweetspot.replay.estimate import estimate
from sweetspot.replay.log import RequestLog, read_request_log
from sweetspot.scheduling.settings import SchedulingSettings
from tests.energy.helpers import H200, MEASUREMENTS, REPLAY, figures, refusal, run

PROFILE = load_profile(H200)


def test_the_replay_is_within_five_percent_of_the_counter():
    log = read_request_log(REPLAY / "requests.csv")
    times, joules = np.loadtxt(REPLAY / "counter.csv", delimiter=",", skiprows=1).T
    counted = np.diff(np.interp([0, log.end_s.max()], times, joules))[0]
    by_overlap = figures("estimate", REPLAY / "requests.csv", "--profile", H200)
    assert (by_overlap["requests"], by_overlap["load"]) == (132, "overlap")
    assert by_overlap["energy_joules"] + by_overlap["idle_joules"] == pytest.approx(counted, rel=0.05)
    assert estimate(replace(log, end_s=None), Deployment(PROFILE)).total_joules == pytest.approx(counted, rel=0.05)


@given(st.integers(0, 8000), st.integers(1, 2000), st.integers(1, 200))
def test_a_simulated_wave_takes_what_the_profile_predicts(i, o, b):
    result = estimate(RequestLog(np.full(b, i), np.full(b, o), np.zeros(b), np.zeros(b)), Deployment(PROFILE))
    p = predict(i, o, concurrency=b, profile=PROFILE)
    if "exceeds_memory" in p.warnings:  # then some of the wave must wait for the rest
        assert result.energy_joules > b * p.energy_joules
    else:
        assert (result.energy_joules, result.span_s) == pytest.approx((b * p.energy_joules, p.latency_s))


def test_a_wave_too_large_for_the_kv_cache_runs_in_parts():
    wave = RequestLog(np.full(8, 900), np.full(8, 100), np.zeros(8), np.zeros(8))
    assert estimate(wave, Deployment(replace(PROFILE, kv_capacity_tokens=4000))).mean_concurrency == pytest.approx(4)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.floats(0, 3), st.integers(0, 4000), st.integers(0, 500)), min_size=1, max_size=30),
    st.integers(1, 8),
    st.sampled_from([None, 3000]),
)
def test_the_engines_busy_time_is_the_sum_of_its_requests_shares(requests, max_batch, kv_tokens):
    timeline, now_s = Timeline(len(requests)), 0
    engine = SimulatedEngine(PROFILE.time, timeline, max_batch, kv_tokens)
    for number, (gap_s, i, o) in enumerate(requests):
        engine.advance(now_s := now_s + gap_s)
        engine.add(now_s, number, i, o, 0)
    engine.advance(np.inf)
    own_s = sum(PROFILE.time.own(i, o) for _, i, o in requests)
    waves = (engine.busy_s - own_s - PROFILE.time.step * sum(timeline.step_share)) / PROFILE.time.wave
    assert 1 - 1e-6 <= waves <= len(requests) + 1e-6
    for (_, _, o), share in zip(requests, timeline.step_share, strict=True):
        assert o / max_batch - 1e-6 <= share <= o + 1e-6


def test_overlap_and_idle(tmp_path):
    (tmp_path / "log.csv").write_text("input_tokens,output_tokens,start_s,end_s\n99,99,20,21\n99,99,0,2\n99,99,1,2\n")
    save_profile(replace(PROFILE, base_watts=None, mixed_excess=0), tmp_path / "format-1.json")
    result = figures("estimate", tmp_path / "log.csv", "--profile", tmp_path / "format-1.json")
    each = predict(99, 99, concurrency=[1, 4 / 3, 2], profile=H200).energy_joules
    assert (result["energy_joules"], result["idle_joules"]) == pytest.approx((each.sum(), 18 * PROFILE.idle_watts))


def test_a_log_that_one_gpu_could_not_have_served_is_warned_of():
    log = read_request_log(REPLAY / "requests.csv")
    assert "overloaded" not in estimate(log, Deployment(PROFILE)).warnings
    assert (
        "overloaded"
        in estimate(replace(log, start_s=log.start_s / 8, end_s=log.end_s / 8), Deployment(PROFILE)).warnings
    )


def test_without_times_idle_is_unknown_not_zero(tmp_path):
    (tmp_path / "log.csv").write_text("input_tokens,output_tokens\n512,256\n512,256\n")
    result = figures("estimate", tmp_path / "log.csv")
    assert result["energy_joules"] == pytest.approx(2 * predict(512, 256).energy_joules)
    assert (result["idle_joules"], result["warnings"]) == (None, ["load_assumed", "idle_unknown"])


def test_azures_columns_and_what_if(tmp_path):
    path = tmp_path / "azure.csv"
    path.write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,3000,44\n2023-11-16 18:15:56.68059,400,44\n"
    )
    result = figures("estimate", path, "--profile", H200, "--what-if-max-input-tokens", 1000)
    before, after = predict([3000, 1000], 44, concurrency=1, profile=H200).energy_joules
    assert (result["load"], result["what_if"]["requests_cut"]) == ("simulated", 1)
    assert result["what_if"]["difference_joules"] == pytest.approx(after - before)
    assert "Difference: -" in run("estimate", path, "--what-if-profile", "llama-3.2-1b@h100-trtllm").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,output,start_s,end_s\n1,1,5,4", "line 2, column 4 (end_s)"),
        ("input,output,timestamp\n1,1,1700158546680", "too large for seconds"),
        ("input,output,timestamp\n1,1,45246.76096", "a spreadsheet's date"),
        ("input,output,start,end\n1,1,2024-01-01 10:00:00,2024-01-01 10:00:05+05:00", "with a time zone and"),
        ("id,input,output\na,1,1\nTotal,1,1", "line 3: 'Total' is a sum"),
        ("input;output\n512,000;256,000", "decimals or thousands"),
        ("input,output,note\n1,024,256", "a separator split"),
    ],
)
def test_doubtful_logs_are_refused(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    assert message in refusal("estimate", tmp_path / "log.csv")


def test_times_cut_to_minutes_are_warned_of(tmp_path):
    rows = [f"# {k},11/16/2023 18:{15 + k // 5},99,99" for k in range(10)]
    (tmp_path / "log.csv").write_text("\n".join(["id,timestamp,input,output", *rows]))
    result = figures("estimate", tmp_path / "log.csv", "--profile", H200)
    assert (result["requests"], result["warnings"]) == (10, ["coarse_times"])


def test_latency_stands_beside_the_joules(tmp_path):
    (path := tmp_path / "log.csv").write_text("input_tokens,output_tokens,start_s\n512,200,0.5\n512,200,60.5\n")
    simulated, alone = figures("estimate", path, "--profile", H200), predict(512, 200, concurrency=1, profile=H200)
    assert simulated["latency_p50_s"] == pytest.approx(alone.latency_s)
    assert simulated["first_token_p50_s"] + 0.2 * simulated["token_p50_ms"] == pytest.approx(alone.latency_s)
    crowd = figures("estimate", path, "--profile", H200, "--concurrency", 32)
    assert crowd["latency_p50_s"] == pytest.approx(predict(512, 200, concurrency=32, profile=H200).latency_s)
    path.write_text("input_tokens,output_tokens,start_s,end_s\n512,200,0,8\n")
    logged = figures("estimate", path, "--profile", H200)
    assert (logged["first_token_p50_s"], logged["token_p50_ms"], logged["latency_p95_s"]) == (None, 40, 8)
    assert "40.0 / 40.0 ms" in run("estimate", path, "--profile", H200).out


def test_a_what_if_leads_with_the_whole_over_one_span(tmp_path):
    (path := tmp_path / "log.csv").write_text("input_tokens,output_tokens,start_s\n4000,20,0.5\n4000,20,30.5\n")
    line = ("estimate", path, "--profile", H200, "--what-if-max-input-tokens", 100)
    result = figures(*line)
    what_if = result["what_if"]
    long, short = (predict(i, 20, concurrency=1, profile=H200) for i in (4000, 100))
    saved = long.energy_joules - short.energy_joules - PROFILE.idle_watts * (long.latency_s - short.latency_s)
    assert (what_if["difference_total_joules"], what_if["span_s"]) == pytest.approx((-2 * saved, result["span_s"]))
    headline = next(text for text in run(*line).out.splitlines() if text.startswith("Difference"))
    assert f"({-2 * saved / result['total_joules']:+.1%})" in headline


@pytest.mark.parametrize("ends", [False, True])
def test_a_mixture_reads_the_experts_of_each_steps_own_batch(ends):
    """Sixty-three requests leave after 10 steps, and one goes on alone for 90."""
    energy = Cost(step=1, expert_step=10, expert_share=1 / 16)
    time = Cost(step=1e-3, expert_step=1e-2, expert_share=1 / 16)
    outputs = np.array([100.0] + [10] * 63)
    end_s = 10 * time.step_at(64) + (outputs - 10) * time.step_at(1)
    log = RequestLog(np.ones(64), outputs, np.zeros(64), np.zeros(64), end_s if ends else None)
    result = estimate(log, Deployment(replace(PROFILE, energy=energy, time=time, mixed_excess=0)))
    assert result.energy_joules == pytest.approx(10 * energy.step_at(64) + 90 * energy.step_at(1))
    assert result.span_s == pytest.approx(end_s[0])


def test_the_commands_agree_given_the_same_flags(tmp_path):
    (path := tmp_path / "log.csv").write_text("at,a,b\n" + "".join(f"{70 * k},{300 + k},90\n" for k in range(99)))
    flags = ("--columns", "start_s=at,input_tokens=a,output_tokens=b", "--time-unit", "ms", "--max-batch", 64)
    flags += ("--model", MEASUREMENTS / "models/qwen3-30b-a3b.json", "--gpu", "h200", "--tensor-parallel", 2)
    flags += ("--idle-watts", 90, "--kv-dtype", "fp8", "--weight-dtype", "fp8")
    [row] = figures("compare", path, *flags, "--target-token-ms", 13)["rows"]
    estimated = figures("estimate", path, *flags, "--replicas", row["replicas"])
    simulated = figures("simulate", path, *flags, "--replicas", row["replicas"], "--flex-share", 0)["policies"][0]
    assert row["replicas"] > 1
    for name in ("energy_joules", "token_p50_ms", "latency_p95_s"):
        assert row[name] == estimated[name] == pytest.approx(simulated[name])
    assert row["total_joules"] == estimated["total_joules"] == pytest.approx(simulated["total_joules"], rel=0.01)
    assert "Give pairs" in refusal("estimate", path, "--columns", "input_tokens")


@pytest.mark.parametrize("per_second", [3, 300])
@pytest.mark.parametrize("mixture", [False, True])
def test_a_long_log_is_priced_in_parts_as_it_would_be_whole(monkeypatch, per_second, mixture):
    profile = derive(load_layout(MEASUREMENTS / "models/qwen3-30b-a3b.json", "h200")) if mixture else PROFILE
    log = read_request_log(REPLAY / "requests.csv").at_rate(per_second, 3000 / per_second)
    deployment = Deployment(profile, 2, SchedulingSettings(max_batch=32), pace_ms=20)
    monkeypatch.setattr("sweetspot.replay.engine._LONG_QUEUE", math.inf)
    whole = asdict(estimate(log, deployment))
    monkeypatch.setattr("sweetspot.replay.engine._LONG_QUEUE", 0)
    for module in ("run", "energy"):
        monkeypatch.setattr(f"sweetspot.replay.{module}.PART_REQUESTS", 500)
    parts = asdict(estimate(log, deployment))
    assert set(parts["warnings"]) == set(whole["warnings"])
    for name in ("energy_joules", "total_joules", "high_joules", "span_s", "mean_concurrency", "latency_p95_s"):
        assert parts[name] == pytest.approx(whole[name], rel=1e-3)
