"""A profile from ordinary traffic."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import learning
from sweetspot import load_profile, predict
from sweetspot.learning.learner import learn
from sweetspot.learning.memory import PER_LOAD, Memory
from sweetspot.learning.windows import Stay, Window, Windows

START = load_profile("llama-3.2-1b@h100-trtllm")
BASE_WATTS, READING_S = 70, 0.25


def step(contexts):
    """Seconds and joules of work, on a made-up GPU that is unlike any shipped profile."""
    return 0.012 + 4e-4 * len(contexts) + 3e-7 * sum(contexts), 1.1 + 0.21 * len(contexts) + 1.3e-4 * sum(contexts)


def prefill(tokens):
    return 0.004 + 9e-5 * tokens, 0.4 + 0.035 * tokens + 6e-6 * tokens**2


def true_joules(i, o, b):
    parts = [np.array(prefill(i)), *(np.array(step([i + k] * b)) / b for k in range(o))]
    return sum(parts) @ [BASE_WATTS, 1]


def served(seed, clients=(1, 8, 0, 3, 16, 2), each_s=10, scale=1.0, from_s=0.0):
    """The windows of a closed loop whose number of clients changes, read from a counter that moves every 100 ms."""
    random, now_s, running, stays, work = np.random.default_rng(seed), from_s, [], [], [(from_s, 0.0)]
    while (phase := int((now_s - from_s) // each_s)) < len(clients) or running:
        if phase < len(clients) and len(running) < clients[phase]:
            i, o = int(100 * 30 ** random.random()), int(random.integers(20, 200))
            seconds, joules = prefill(i)
            running.append([now_s, now_s + seconds, i, o, 0])
        elif running:
            seconds, joules = step([i + done for _, _, i, _, done in running])
            running = [[*each[:4], each[4] + 1] for each in running]
        else:
            seconds, joules = 0.1, 0
        now_s += seconds
        work.append((now_s, work[-1][1] + scale * joules + BASE_WATTS * seconds))
        stays += [Stay(start_s, first_s, now_s, i, o) for start_s, first_s, i, o, done in running if done == o]
        running = [each for each in running if each[4] < each[3]]
    windows, readings_s = Windows(), np.arange(from_s, from_s + each_s * len(clients), READING_S)
    counter = np.interp(np.floor(readings_s * 10 + 1e-9) / 10, *np.array(work).T)
    for time_s, joules in zip(readings_s, np.diff(counter, prepend=0), strict=True):
        windows.metered(time_s, joules)
    for stay in stays:
        windows.ended(stay)
    return list(windows.complete(math.inf))


def worst_error(profile):
    shapes = itertools.product((100, 600, 3000), (50, 200), (1, 4, 16))
    return max(abs(profile.energy.request(*shape) / true_joules(*shape) - 1) for shape in shapes)


@pytest.mark.parametrize("start", learning.WRONG)
def test_a_minute_of_recorded_traffic_predicts_other_loads(start):
    assert abs(learning.errors(learning.learned_from(start))["total"]) < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_single_requests_on_an_unknown_engine_are_predicted(seed):
    profile = learn(served(seed), START)
    assert worst_error(START) > 0.8
    assert worst_error(profile) < 0.10
    assert profile.idle_watts == pytest.approx(BASE_WATTS, rel=0.1)
    assert "cached" in profile.unidentified_terms
    middle = predict(600, 100, concurrency=4, profile=profile)
    assert middle.low_joules < true_joules(600, 100, 4) < middle.high_joules < 1.2 * middle.energy_joules


def test_wrong_readings_are_resisted():
    windows = served(0) + served(1, from_s=100)
    for index, factor in ((3, 1e5), (17, 4), (33, 0.01), (50, 3)):
        windows[index].joules *= factor
    assert worst_error(learn(windows, START)) < 0.10


def test_drift_is_followed():
    profile = learn(served(0) + served(1, from_s=100) + served(2, scale=1.3, from_s=3600), START)
    assert profile.energy.request(600, 100, 4) / true_joules(600, 100, 4) == pytest.approx(1.25, abs=0.05)


def test_traffic_at_one_load_says_what_it_left_open():
    assert learn(served(0, clients=(0, 0)), START) is None
    lone = learn(served(0, clients=(1, 1, 0)), START)
    assert "output" in lone.unidentified_terms
    assert "concurrency_out_of_range" in predict(600, 100, concurrency=16, profile=lone).warnings


def test_windows_hold_all_the_work_and_wait_for_it():
    windows = Windows()
    for tick in range(41):
        windows.metered(tick / 4, 25)
    assert len(list(windows.complete(running_since_s=3))) == 3
    windows.ended(Stay(3, 3.5, 7, input_tokens=100, output_tokens=70, cached_tokens=40, sequences=2))
    rest = list(windows.complete(math.inf))
    fields = ("fresh_tokens", "cached_tokens", "steps", "output_tokens", "context_tokens", "in_flight_s")
    assert [sum(getattr(each, name) for each in rest) for name in fields] == pytest.approx([60, 40, 70, 140, 18900, 4])


def test_memory_is_bounded_and_a_quiet_night_erases_no_load():
    memory, busy = Memory(), Window(2, 900, 2, steps=100, output_tokens=6400)
    memory.keep(busy)
    places = {memory.keep(replace(Window(2, 200), ended_at=n)) for n in range(5 * PER_LOAD)}
    assert len(places) == PER_LOAD
    assert busy in memory
    assert min(each.ended_at for each in memory if each is not busy) == 4 * PER_LOAD
