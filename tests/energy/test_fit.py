import json
import zipfile
from dataclasses import asdict, astuple, replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration import shipped
from sweetspot import Cost, load_profile, predict, profile_names
from sweetspot.fitting import regression
from sweetspot.fitting.fit import fit_profile
from sweetspot.fitting.importers import read_runs
from sweetspot.fitting.runs import Run, read_runs_csv
from sweetspot.model.profile import Cell
from sweetspot.sweep.planning import grid
from tests.energy.helpers import H100_GRID, H200, H200_GRID, MEASUREMENTS, figures, refusal, run

CELLS = grid([64, 512, 4096], [16, 128, 1024], [1, 8, 64], [0, 0.5])


@pytest.mark.parametrize("path", [H100_GRID, H200_GRID])
def test_the_grids_fit_within_two_percent(path, tmp_path):
    fit = figures("fit", path, "-o", tmp_path / "p.json")
    assert fit["mape_percent"] < fit["cv_mape_percent"] <= 2
    assert min(fit[f"{form}_cv_mape_percent"] for form in ("linear", "five_term", "six_term")) > 30
    assert fit["unidentified_terms"] == []
    assert predict(512, 256, profile=tmp_path / "p.json").concurrency == 128


@pytest.mark.slow
@pytest.mark.parametrize("path", [H100_GRID, H200_GRID])
def test_ranges_hold_about_nine_in_ten_cells_that_the_fit_never_saw(path):
    runs, inside = read_runs_csv(path), 0
    for held in runs:
        rest = [each for each in runs if each is not held]
        cells, joules = [each.cell for each in rest], np.array([each.energy_joules / each.requests for each in rest])
        limit = 1 + regression.relative_error(regression.held_out_ratios(cells, joules, regression.solve))
        ratio = regression.solve(cells, joules).request(*held.cell) * held.requests / held.energy_joules
        inside += 1 / limit <= ratio <= limit
    assert 0.85 <= inside / len(runs) <= 0.97


@pytest.mark.slow
def test_the_shipped_profiles_come_from_the_measurements():
    built = shipped.build(MEASUREMENTS)
    assert sorted(profile.name for profile in built) == profile_names()
    for profile in built:
        stored = asdict(load_profile(profile.name))
        for field, value in asdict(profile).items():
            if field == "observations":
                assert np.allclose(value, stored[field])
            elif field in ("energy", "time", "relative_error"):
                assert value == pytest.approx(stored[field], rel=1e-6, abs=1e-15)
            else:
                assert value == stored[field]


@settings(max_examples=20)
@given(st.lists(st.floats(0.2, 5), min_size=8, max_size=8))
def test_exact_runs_give_their_coefficients_back(scales):
    true = Cost(*np.multiply(astuple(load_profile(H200).energy)[:8], scales))
    fitted = regression.solve(CELLS, np.array([true.request(*cell) for cell in CELLS]))
    assert astuple(fitted) == pytest.approx(astuple(true), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "share"), [("qwen3-30b-a3b", 8 / 128), ("qwen3.5-style-9b", 0), ("llama-3.1-8b-fp8", 0)]
)
def test_todays_architectures_fit_and_only_a_mixture_gets_experts(name, share, tmp_path):
    (path := tmp_path / "runs.csv").write_text((MEASUREMENTS / f"calibration/{name}@h200-vllm.sweep.csv").read_text())
    fit = figures("fit", path)  # with no environment beside it, and so from the runs alone
    assert fit["cv_mape_percent"] < 5
    assert fit["coefficients"]["expert_share"] == pytest.approx(share, rel=0.35)


@settings(max_examples=10)
@given(st.floats(1 / 128, 1 / 4), st.floats(3, 30))
def test_exact_runs_give_their_experts_and_waves_back(share, wave):
    true = replace(load_profile(H200).energy, expert_step=20, expert_share=share, wave=wave)
    cells = grid([64, 512, 4096], [16, 128, 1024], [1, 4, 16, 128], [0])
    fitted = regression.best_cost(cells, np.array([true.request(*cell) for cell in cells]))
    assert fitted.expert_share == pytest.approx(share, rel=0.05)
    assert fitted.request(300, 40, 7) == pytest.approx(true.request(300, 40, 7), rel=0.01)


def test_long_prompts_lie_in_a_narrow_range():
    for each in read_runs_csv(MEASUREMENTS / f"runs/{H200}.long.csv"):
        i, o, b, c = each.cell
        p, joules = predict(i, o, concurrency=b, cached_tokens=c, profile=H200), each.energy_joules / each.requests
        assert p.energy_joules == pytest.approx(joules, rel=0.04)
        assert p.low_joules < joules < p.high_joules < 1.15 * p.energy_joules


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 4), min_size=1, max_size=40), st.sampled_from([1, 400]))
def test_no_run_is_predicted_from_its_own_cell(cells, repeats):
    cells = np.array(cells * repeats, dtype=float)
    keys = cells @ [1, 4, 16, 64]

    def leaked_or_own_key(seen, held):
        return np.where(np.isin(keys[held], keys[seen]), -1, keys[held])

    assert (regression.cross_validate(cells, leaked_or_own_key) == keys).all()


def test_repeats_are_held_out_together():
    runs = read_runs_csv(H100_GRID)
    once, thrice = fit_profile(runs, "p"), fit_profile(runs * 3, "p")
    assert thrice.scores["sweetspot"].cv_mape_percent == pytest.approx(once.scores["sweetspot"].cv_mape_percent)
    assert (once.repeat_spread_percent, thrice.repeat_spread_percent) == (None, 0)


@pytest.mark.parametrize(("measured_at", "asked_at"), [(64, 1), (1, 64)])
def test_runs_at_one_load_say_so_and_their_range_allows_for_it(measured_at, asked_at):
    true = load_profile(H200).energy
    runs = [Run(cell, 1, true.request(*cell), None) for cell in CELLS if cell.concurrency == measured_at]
    profile = fit_profile(runs, "p").profile
    assert profile.unidentified_terms == ("output", "step")
    p = predict(512, 128, concurrency=asked_at, profile=profile)
    assert p.low_joules < true.request(512, 128, asked_at) < p.high_joules
    assert "term_unidentified" in p.warnings


def test_fit_refuses_what_it_cannot_use_and_overwrites_nothing(tmp_path):
    path = tmp_path / "runs.csv"
    assert "runs.csv" in refusal("fit", path)
    path.touch()
    assert "empty" in refusal("fit", path)
    path.write_text("\n".join(H100_GRID.read_text().splitlines()[:3]))
    assert "cannot identify" in refusal("fit", path)
    path.write_text(H100_GRID.read_text())
    assert "overwrite" in refusal("fit", path, "-o", path)
    assert "different set-ups: gpu" in refusal("fit", H100_GRID, H200_GRID)
    assert "Cannot write" in refusal("fit", path, "-o", tmp_path / "absent/p.json")
    assert path.read_text() == H100_GRID.read_text()


def test_the_papers_dataset_gives_back_the_papers_row(tmp_path):
    rows = ["Input Length,Output Length,Number of requests,Energy (KJ),Energy Per Token (J)"]
    for i, o, *_ in grid([64, 256, 1024, 4096], [64, 256, 1024, 4096], [1], [0]):
        joules = predict(i, o).energy_joules
        rows.append(f"{i},{o},1000,{joules},{joules / o}")
    with zipfile.ZipFile(tmp_path / "dataset.zip", "w") as archive:
        for name in ("A/A.csv", "B/B.csv", "A/traces/64.csv"):
            archive.writestr(f"dataset/{name}", "\n".join(rows))
    assert "A, B" in refusal("fit", tmp_path / "dataset.zip")
    result = run("fit", tmp_path / "dataset.zip", "--select", "a", "-o", tmp_path / "p.json")
    assert "cannot identify the terms output, step" in result.err
    assert predict(512, 256, profile=tmp_path / "p.json").energy_joules == pytest.approx(20.14, abs=0.01)
    (tmp_path / "A.csv").write_text("\n".join(rows))
    assert read_runs([tmp_path / "A.csv"]) == read_runs([tmp_path / "dataset.zip"], select="A")


def test_a_trtllm_bench_report(tmp_path):
    report = {
        "world_info": {"max_batch_size": 64},
        "request_info": {"num_requests": 500, "avg_num_concurrent_requests": 250.5}
        | {"avg_input_length": 128.0, "avg_output_length": 32.0},
        "performance": {"total_latency_ms": 4000},
    }
    path = tmp_path / "report.json"
    path.write_text(json.dumps(report, indent=2))
    assert "total_energy_j" in refusal("fit", path)
    path.write_text(json.dumps(report | {"energy": {"total_energy_j": 2500}}, indent=2))
    assert read_runs([path]) == [Run(Cell(128, 32, 64), 500, 2500, 4)]
    (commented := tmp_path / "commented.json").write_text(f"// the first run\n{path.read_text()}")
    assert "line 1, column 1: not JSON" in refusal("fit", commented)
    paths = [tmp_path / f"{model}.json" for model in "ab"]
    for each in paths:
        each.write_text(json.dumps(json.loads(path.read_text()) | {"engine": {"model": each.stem}}))
    assert "different models: a (" in refusal("fit", *paths)


def power_log(path, gpus, with_index, start=datetime(2024, 4, 18, 10, 8)):
    """100 W a GPU, and 500 W from second 20 to 30."""
    rows = ["timestamp, " + "index, " * with_index + "power.draw [W]"]
    for tick in range(400):
        for gpu in range(gpus):
            moment = start + timedelta(seconds=tick / 10, milliseconds=2 * gpu)
            watts = 500 if 200 <= tick <= 300 else 100
            rows.append(f"{moment:%Y/%m/%d %H:%M:%S.%f}"[:-3] + f", {gpu}" * with_index + f", {watts:.2f} W")
    path.write_text("\n".join(rows) + "\n")
    return path


def test_vllm_bench_results_with_a_power_log(tmp_path):
    result = {"date": "20240418-100833", "completed": 40, "duration": 10.0, "request_rate": "inf"}
    result |= {"total_input_tokens": 4000, "total_output_tokens": 2040, "max_concurrency": None}
    timed = result | {"mean_ttft_ms": 500, "mean_tpot_ms": 30}
    path, log = tmp_path / "results.json", tmp_path / "power.csv"
    path.write_text(f"{json.dumps(result)}\n{json.dumps(timed)}\n")
    for gpus, with_index in ((1, False), (2, True)):
        at_once, paced = read_runs([path], power_log=power_log(log, gpus, with_index))
        assert (at_once.cell, paced.cell) == (Cell(100, 51, 40), Cell(100, 51, 8))
        assert at_once.energy_joules == pytest.approx(5000 * gpus, rel=0.002)
    assert "--power-log" in refusal("fit", path)
    assert "several GPUs" in refusal("fit", path, "--power-log", power_log(log, 2, False))
    path.write_text(json.dumps(result | {"date": "20240418-120833"}))
    assert "time zone" in refusal("fit", path, "--power-log", power_log(log, 1, False))


def test_idle_gpus_and_a_half_written_line_add_nothing(tmp_path):
    result = {"date": "20240418-100833", "completed": 40, "duration": 10.0, "request_rate": "inf"}
    (path := tmp_path / "r.json").write_text(json.dumps(result | {"total_input_tokens": 40, "total_output_tokens": 40}))
    log = power_log(tmp_path / "power.csv", 3, True)
    log.write_text(log.read_text().replace(", 0, 500", ", 0, 101").replace(", 2, 500", ", 2, 99") + "2024/04/18 10:0")
    said = []
    assert read_runs([path], power_log=log, warn=said.append)[0].energy_joules == pytest.approx(5000, rel=0.002)
    assert "left idle power: 1." in said[0]
    assert read_runs([path], power_log=log, gpus=[0, 1])[0].energy_joules == pytest.approx(6010, rel=0.002)


def test_results_that_vllm_bench_serve_really_wrote(tmp_path):
    steady, paced, failing = Path(__file__).with_name("vllm_0.35_bench_serve.jsonl").read_text().splitlines()
    path = tmp_path / "result.json"

    def log_for(result):
        path.write_text(result)
        saved = datetime.strptime(json.loads(result)["date"], "%Y%m%d-%H%M%S")
        return power_log(tmp_path / "power.csv", 1, False, saved - timedelta(seconds=31))

    [read] = read_runs([path], power_log=log_for(steady))
    assert read.cell == pytest.approx((32, 7.875, 2, 0), rel=0.01)
    assert (read.requests, read.energy_joules) == (8, pytest.approx(500 * 7.9125, rel=0.001))
    assert "includes idle time" in refusal("fit", path, "--power-log", log_for(paced))
    assert "2 failed requests" in refusal("fit", path, "--power-log", log_for(failing))
