"""Joules = base watts × seconds + work, against recordings of a paced H200."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweetspot import InputError, load_profile, predict
from sweetspot.pacing import checked_pace_ms
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.engine import SimulatedEngine, Timeline
from sweetspot.replay.estimate import estimate
from sweetspot.replay.log import RequestLog, read_request_log
from tests.energy.helpers import H200, RECORDINGS, counted_joules, figures, refusal, run

EXPORTED = "duration_s,held_s,pace_ms"
PROFILE = load_profile(H200)
RUNS = sorted(path.name.removesuffix(".requests.csv") for path in RECORDINGS.glob("*.requests.csv"))
with (RECORDINGS / "arms.csv").open() as file:
    WINDOWS = {
        f"{row['clocks']}_{float(row['requests_per_s']):g}rps_{row['kind']}{row['setting']}": row
        for row in csv.DictReader(file)
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_of_a_recording_is_near_the_counter(name):
    light_low_idle = name.startswith("low-idle") and "5rps" not in name
    told = ["--low-idle"] * light_low_idle
    result = figures("estimate", RECORDINGS / f"{name}.requests.csv", "--profile", H200, *told)
    tolerance = 0.10 if light_low_idle or "hold" in name else 0.06
    assert result["total_joules"] == pytest.approx(counted_joules(name, result["span_s"]), rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if "pace" in name and "0.2rps" not in name])
def test_the_simulated_watts_of_a_recorded_period_are_near_the_counter(name, tmp_path):
    log, period_s = read_request_log(RECORDINGS / f"{name}.requests.csv"), 20
    first = log.select(np.flatnonzero(log.start_s < period_s - 0.01))
    rows = [
        f"{i:.0f},{o:.0f},{start_s + period_s * period}"
        for period in range(30)
        for i, o, start_s in zip(first.input_tokens, first.output_tokens, first.start_s, strict=True)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["input_tokens,output_tokens,start_s", *rows]))
    flags = ["--pace-ms", WINDOWS[name]["setting"], *["--low-idle"] * name.startswith("low-idle")]
    result = figures("estimate", tmp_path / "log.csv", "--profile", H200, *flags)
    assert result["total_joules"] / result["span_s"] == pytest.approx(float(WINDOWS[name]["watts"]), rel=0.10)


def test_a_request_that_took_longer_costs_base_power_for_longer():
    def joules(seconds, profile):
        return estimate(RequestLog(*np.array([[500.0], [100], [0], [0], [seconds]])), Deployment(profile)).energy_joules

    assert joules(3, PROFILE) - joules(2, PROFILE) == pytest.approx(PROFILE.idle_watts)
    alone = predict(500, 100, concurrency=1, profile=PROFILE)
    assert joules(alone.latency_s, PROFILE) == pytest.approx(alone.energy_joules)
    format_1 = replace(PROFILE, base_watts=None)
    assert joules(3, format_1) == joules(2, format_1) == pytest.approx(alone.energy_joules)


@given(st.integers(0, 4000), st.integers(1, 1000), st.integers(1, 64), st.floats(0, 1000))
def test_a_pace_costs_time_and_idle_power_but_the_request_no_joule(i, o, b, pace_ms):
    plain, paced = (predict(i, o, concurrency=b, profile=PROFILE, pace_ms=each) for each in (0, pace_ms))
    assert paced.energy_joules == plain.energy_joules
    assert paced.latency_s >= max(plain.latency_s, (o - 1) * pace_ms / 1000) - 1e-9
    assert (paced.idle_joules or 0) * b == pytest.approx((paced.latency_s - plain.latency_s) * PROFILE.idle_watts)


def test_the_commands_show_what_a_pace_saves_and_costs():
    shape = ("predict", "--in", 512, "--out", 201, "--concurrency", 1, "--profile", H200, "--pace-ms", 25)
    assert figures(*shape)["latency_s"] == pytest.approx(5, abs=0.05)
    assert "25 ms" in run(*shape).out
    trace = (RECORDINGS / "boost_1rps_pace0.requests.csv", "--rate", 1, "--duration", "10m")
    stock, quick, slow = figures("simulate", *trace, "--profile", H200, "--pace-ms", "25,50")["policies"]
    assert slow["ratio"] < quick["ratio"] < 0.7
    assert (quick["token_p50_ms"], slow["token_p50_ms"]) == pytest.approx((25, 50), rel=0.1)
    assert slow["first_token_p50_s"] == pytest.approx(stock["first_token_p50_s"], abs=0.01)
    assert "--pace-ms" in refusal(*shape[:-1], -1)


def test_a_busy_simulated_engine_keeps_its_pace():
    trace = (RECORDINGS / "boost_15rps_pace0.requests.csv", "--rate", 15, "--duration", "2m")
    _, paced = figures("simulate", *trace, "--profile", H200, "--pace-ms", 25)["policies"]
    assert paced["token_p50_ms"] == pytest.approx(25, rel=0.03)


def ends_s(paces_s, max_batch=256):
    timeline = Timeline(len(paces_s))
    engine = SimulatedEngine(PROFILE.time, timeline, max_batch)
    for number, pace_s in enumerate(paces_s):
        engine.add(0, number, 100, 101, 0, pace_s)
    engine.advance(np.inf)
    return timeline.end_s


def test_the_strictest_request_sets_the_simulated_pace():
    assert ends_s([0.05, 0.02]) == pytest.approx([2, 2], abs=0.03)
    assert ends_s([0.05, 0]) == ends_s([0, 0])
    assert ends_s([0.05, 0.05], max_batch=2) == ends_s([0, 0])


@pytest.mark.parametrize(("unread_pace_s", "expected_s"), [(0.01, 3 + 2.5), (0.025, 10), (0, 2.5 + 300 * 0.0052)])
def test_unread_tokens_have_their_own_simulated_pace(unread_pace_s, expected_s):
    engine = SimulatedEngine(PROFILE.time, timeline := Timeline(1))
    engine.add(0, 0, 100, 400, 0, 0.025, 300, unread_pace_s)
    assert engine.advance(np.inf) == [0]
    assert timeline.end_s[0] == pytest.approx(expected_s, rel=0.03)


def test_a_simulated_request_that_rode_along_ends_when_its_reader_does():
    engine = SimulatedEngine(PROFILE.time, timeline := Timeline(2))
    engine.add(0, 0, 100, 200, 0, 0.05)
    engine.add(0, 1, 100, 100, 0)
    engine.advance(np.inf)
    assert timeline.end_s[0] == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize(("unread", "unread_pace_ms"), [(120, 25), (120, 10), (180, 10)])
def test_simulate_says_how_long_an_unread_pace_keeps_the_first_word_back(tmp_path, unread, unread_pace_ms):
    rows = "".join(f"100,180,{start_s},{unread}\n" for start_s in range(60))
    (tmp_path / "log.csv").write_text("input_tokens,output_tokens,start_s,unread_tokens\n" + rows)
    flags = "--profile", H200, "--pace-ms", 25, "--unread-pace-ms", unread_pace_ms
    result = figures("simulate", tmp_path / "log.csv", *flags)
    stock, paced = result["policies"]
    assert stock["first_word_p50_s"] == pytest.approx(stock["latency_p50_s"] * unread / 180, rel=0.03)
    assert paced["first_word_p50_s"] == pytest.approx(unread * unread_pace_ms / 1000, rel=0.03)
    assert paced["first_token_p50_s"] < 0.1
    assert f"begins after {paced['first_word_p50_s']:.2f} s" in result["verdict"]


def test_simulate_paces_only_what_the_log_does_not_call_unread(tmp_path):
    def latencies_s(column, unread, *flags):
        (tmp_path / "log.csv").write_text(f"input_tokens,output_tokens,start_s,{column}\n100,400,0,{unread}")
        rows = figures("simulate", tmp_path / "log.csv", "--profile", H200, "--pace-ms", 25, *flags)["policies"]
        return [row["latency_p50_s"] for row in rows]

    stock_s, paced_s = latencies_s("note", 400)
    assert paced_s == pytest.approx(10, rel=0.02)
    assert latencies_s("unread_tokens", 400, "--unread-pace-ms", "0,10") == pytest.approx(
        [stock_s, stock_s, 4], rel=0.02
    )
    assert latencies_s("output_reasoning_tokens", 200)[1] == pytest.approx((stock_s + paced_s) / 2, rel=0.02)
    (tmp_path / "log.csv").write_text("input_tokens,output_tokens,start_s,unread_tokens\n1,2,0,3")
    assert "exceeds the output tokens" in refusal("simulate", tmp_path / "log.csv", "--profile", H200)


@pytest.mark.parametrize("bad", [-1, 5001, "nan", float("inf"), "fast", "", None, True, [25], 10**400])
def test_a_bad_pace_is_refused(bad):
    with pytest.raises(InputError, match="milliseconds"):
        checked_pace_ms(bad)


def test_an_export_says_which_requests_were_held_and_paced(tmp_path):
    def priced(header, row, *flags):
        rows = [f"500,200,{start_s},{row}" for start_s in (0, 60)]
        (tmp_path / "log.csv").write_text("\n".join([f"input_tokens,output_tokens,start_s,{header}", *rows]))
        return figures("estimate", tmp_path / "log.csv", "--profile", H200, *flags)

    for flags in ((), ("--replicas", 2)):
        told, exported = priced("duration_s", "5", "--pace-ms", 25, *flags), priced(EXPORTED, "25,20,25", *flags)
        for name in ("energy_joules", "idle_joules", "token_p50_ms"):
            assert exported[name] == pytest.approx(told[name])
        assert exported["latency_p50_s"] == pytest.approx(told["latency_p50_s"] + 20)
    assert priced(EXPORTED, "5,,") == priced("duration_s", "5")
