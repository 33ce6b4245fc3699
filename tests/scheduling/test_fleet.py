"""`simulate` for a fleet: files of rates, autoscalers, prices and the verdict."""

import json

import numpy as np
import pytest

from benchmarks.fleet.__main__ import measured_and_simulated
from benchmarks.pacing_proof.load import one_period
from sweetspot import load_profile
from sweetspot.pacing import Paces
from sweetspot.replay import policies
from sweetspot.replay.autoscalers import forecasting, schedule
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.fleet import FleetSimulator
from sweetspot.replay.log import RequestLog, read_request_log
from sweetspot.replay.rates import Rates, read_rates
from sweetspot.replay.result import joules_with_idle
from sweetspot.replay.steady import SteadyReplica
from tests.energy.helpers import H200, MEASUREMENTS, RECORDINGS, figures, refusal, run

LENGTHS = RECORDINGS / "boost_15rps_pace0.requests.csv"
DEPLOYMENT = Deployment(load_profile(H200), 8)


def rates_file(tmp_path, rates, window_s=600):
    rows = "".join(f"{window_s * number},{rate}\n" for number, rate in enumerate(rates))
    (path := tmp_path / "rates.csv").write_text("start_s,requests_per_s\n" + rows)
    return path


def simulated(path, *flags):
    result = figures("simulate", path, "--lengths", LENGTHS, "--profile", H200, *flags)
    return {row["policy"]: row for row in result["policies"]}, result


@pytest.mark.slow
def test_a_day_with_prices(tmp_path):
    day = rates_file(tmp_path, 60 - 50 * np.cos(np.linspace(0, 2 * np.pi, 144)))
    prices = ("--price-per-kwh", 0.2, "--price-per-gpu-hour", 3, "--grid-gco2e-per-kwh", 100, "--pue", 1.5)
    rows, result = simulated(day, "--replicas", 12, "--autoscale", *prices, "--plot", tmp_path / "day.svg")
    stock, paced, packed = (rows[name] for name in ("round robin", "pace 25 ms", "pack, pace 25 ms"))
    assert result["policies"][0] == stock
    assert rows["forecast"]["ratio"] < packed["ratio"] < paced["ratio"] < rows["reactive"]["ratio"] < 1
    assert (
        rows["forecast"]["gpu_hours"] < rows["reactive"]["gpu_hours"] < paced["gpu_hours"] == stock["gpu_hours"] == 288
    )
    assert all(row["late_share"] == 0 for row in rows.values())
    assert stock["kwh"] == pytest.approx(stock["total_joules"] / 3.6e6)
    assert stock["cost_per_month"] == pytest.approx((stock["kwh"] * 1.5 * 0.2 + 288 * 3) * 730 / 24)
    assert stock["co2e_grams"] == pytest.approx(stock["kwh"] * 150)
    assert "scale on sweetspot_replicas_needed" in result["verdict"]
    assert ">load<" in (tmp_path / "day.svg").read_text()


@pytest.mark.slow
def test_the_verdict_is_fewer_gpus_for_a_light_load_and_more_for_a_heavy_one(tmp_path):
    line = ("simulate", rates_file(tmp_path, [4, 6]), "--lengths", LENGTHS, "--profile", H200, "--replicas", 6)
    assert run(*line).out.splitlines()[-1].startswith("The answer is just fewer GPUs: switch off 5 of the 6 replicas")
    rows, result = simulated(rates_file(tmp_path, [4, 60]), "--replicas", 2)
    assert rows["round robin"]["late_share"] == pytest.approx(60 / 64)
    assert "add replicas" in result["verdict"] and "overloaded" in result["warnings"]
    assert rows["round robin"]["cost_per_month"] is None


@pytest.mark.parametrize("kwh_price", [(), ("--price-per-kwh", 0.15)])
def test_a_price_for_gpus_that_are_all_needed_does_not_hide_a_saving_in_energy(tmp_path, kwh_price):
    verdict = simulated(rates_file(tmp_path, [2, 2]), "--price-per-gpu-hour", 3, *kwh_price)[1]["verdict"]
    assert verdict.startswith("The best choice is to pace answers at 25 ms")
    assert ("a month" in verdict) == bool(kwh_price)


def test_a_split_model_counts_every_gpu(tmp_path):
    model = ("--model", MEASUREMENTS / "models/qwen3-32b.json", "--gpu", "h200", "--tensor-parallel", 2)
    result = figures("simulate", rates_file(tmp_path, [1, 1], 1800), "--lengths", LENGTHS, *model, "--pace-ms", 0)
    assert result["policies"][0]["gpu_hours"] == 2


def test_a_measured_profile_counts_the_gpus_of_its_sweep(tmp_path):
    sweep = MEASUREMENTS / "runs/llama-3.1-8b@h100-vllm.sweep.csv"
    (tmp_path / "runs.csv").write_text(sweep.read_text())
    (tmp_path / "runs.environment.json").write_text('{"format_version": 1, "gpu_count": 4}')
    run("fit", tmp_path / "runs.csv", "-o", tmp_path / "ours.json")
    line = (rates_file(tmp_path, [1, 1], 1800), "--lengths", LENGTHS, "--profile", tmp_path / "ours.json")
    assert figures("simulate", *line, "--pace-ms", 0)["policies"][0]["gpu_hours"] == 4


@pytest.mark.slow
def test_a_jump_is_late_for_as_long_as_a_replica_takes_to_start_unless_there_are_spares(tmp_path):
    def forecast(*flags):
        line = ("--replicas", 2, "--pace-ms", 0, "--autoscale", *flags)
        return simulated(rates_file(tmp_path, [5, 30, 30, 30]), *line)[0]["forecast"]

    quick, slow, spare = forecast("--start-up-s", 60), forecast("--start-up-s", 600), forecast("--spare-replicas", 1)
    assert spare["late_share"] == 0 < quick["late_share"] < 0.2 < slow["late_share"]


def test_the_forecast_sees_only_the_past_and_learns_a_daily_rush():
    replica, day = SteadyReplica(read_request_log(LENGTHS), DEPLOYMENT, 1), np.repeat([5.0, 90, 5], [540, 180, 720])

    def ready(*days):
        return schedule(Rates(np.concatenate(days), 86_400 * len(days)), replica, 8, forecasting(replica)).ready

    usual, holiday = ready(day, day), ready(day, np.full(1440, 5.0))
    assert usual[540] == 1 and usual[1440 + 540] * replica.full_per_s > 90
    assert list(usual[: 1440 + 541]) == list(holiday[: 1440 + 541])
    assert usual[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("per_s", [3, 45])
def test_the_shortcut_is_near_a_replay_of_every_request(per_s):
    lengths, rates = read_request_log(LENGTHS), Rates(np.full(5, float(per_s)), 300)
    both = FleetSimulator(lengths, rates, exact=False), FleetSimulator(lengths.at_rate(per_s, 300), rates, exact=True)
    paced = policies.fixed(DEPLOYMENT, [Paces(25)], balance=False)
    for policy in (policies.stock(DEPLOYMENT), *paced, *policies.scaled(DEPLOYMENT, Paces(25))):
        runs = [each.run(policy) for each in both]
        quick, exact = (joules_with_idle(run.priced, DEPLOYMENT.profile, 60 * run.on.sum()) for run in runs)
        assert quick["total_joules"] == pytest.approx(exact["total_joules"], rel=0.05), policy.name


@pytest.mark.slow
def test_a_paced_replicas_watts_are_near_an_h200s_from_a_quiet_window_to_a_peak():
    runs = [each for each in measured_and_simulated(MEASUREMENTS / f"pacing/{H200}.json") if each["pace_ms"]]
    assert {2, 8, 13} <= {each["requests_per_s"] for each in runs}
    for each in runs:
        allowed = 0.1 if each["requests_per_s"] >= 1 else 0.15  # the lowest clocks save more than the rule knows
        assert each["watts"]["replayed"] == pytest.approx(each["watts"]["measured"], rel=allowed), each


def test_a_saturated_replicas_watts_are_near_an_h200s():
    measured = json.loads((MEASUREMENTS / f"pacing/{H200}.json").read_text())["runs"]["stock saturated"]
    start_s, inputs, outputs = np.array(one_period(15), float).T
    replica = SteadyReplica(RequestLog(inputs, outputs, 0 * inputs, start_s), Deployment(load_profile(H200)), 1)
    assert replica.at("watts", replica.most_per_s) == pytest.approx(measured["watts"], rel=0.1)


def test_a_replica_that_never_rests_has_no_negative_idle(tmp_path):
    rows, _ = simulated(rates_file(tmp_path, [14, 14]))
    assert 0 <= rows["straight through"]["idle_joules"] < 0.001 * rows["straight through"]["total_joules"]


def test_a_request_log_can_be_scaled_too():
    line = (LENGTHS, "--rate", 20, "--duration", "3m", "--profile", H200, "--replicas", 6, "--autoscale")
    result = figures("simulate", *line)
    stock, *_, reactive, forecast = result["policies"]
    assert result["every_request_replayed"] and result["requests"] == 3600
    assert forecast["gpu_hours"] < reactive["gpu_hours"] < stock["gpu_hours"]


@pytest.mark.parametrize(
    "text",
    [
        "requests_per_s,start_s\n0,120\n1.5,0\n3,60\n",
        "\ufeffstart_s;requests_per_s\r\n0;1,5\r\n60;3\r\n120;0\r\n",
        "Time,RPS\n2027-01-01 09:00:00,1.5\n2027-01-01 09:01:00,3\n2027-01-01 09:02:00,0",
    ],
)
def test_rates_as_people_save_them(tmp_path, text):
    (path := tmp_path / "rates.csv").write_text(text)
    assert list(read_rates(path).per_s) == pytest.approx([1.5, 3, 0])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("0,1\n60,-1", "line 3"),
        ("0,1\n60,nan", "line 3"),
        ("0,1\n60,", "line 3"),
        ("0,1\n0,2\n60,1", "line 3"),
        ("0,1", "two rows"),
        ("0,0\n60,0", "above 0"),
        ("0,1\n600000000,1", "--time-unit"),
    ],
)
def test_bad_rates_are_refused(tmp_path, rows, words):
    (path := tmp_path / "rates.csv").write_text("start_s,requests_per_s\n" + rows)
    assert words in refusal("simulate", path, "--lengths", LENGTHS)


def test_rates_need_lengths_and_cannot_be_held(tmp_path):
    path = rates_file(tmp_path, [1, 2])
    assert "--lengths" in refusal("simulate", path)
    assert "--deadlines" in refusal("simulate", path, "--lengths", LENGTHS, "--deadlines", 5)
    assert "--rate" in refusal("simulate", path, "--lengths", LENGTHS, "--rate", 5)
