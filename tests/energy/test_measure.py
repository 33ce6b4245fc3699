import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import pytest
import yaml
from tokenizers import Tokenizer, models

from sweetspot import Cost, InputError, load_profile, predict
from sweetspot.engines import launch, trtllm, vllm
from sweetspot.engines.request import Launch
from sweetspot.engines.vocabulary import covering_tokenizer
from sweetspot.fitting import regression
from sweetspot.fitting.runs import Run, read_runs_csv
from sweetspot.model.profile import Cell
from sweetspot.sweep import planning
from tests.energy.helpers import H100_GRID, H200_GRID, MEASUREMENTS, figures, refusal, run
from tests.energy.stand_ins import IDLE_WATTS, TRUE_COST, gpu, install_nvml

SMALL = ("--in", "64,256", "--out", "4,16", "--concurrency", 1, "--cached", 0, "--repeats", 1, "--window", "50ms")


def against(engine, path):
    return ("measure", "--url", f"{engine.url}/v1", "--meter", f"trtllm:{engine.url}", "-o", path)


def test_a_sweep_finds_the_engines_true_cost(engine, tmp_path):
    cells = ("--in", "64,512,2048,8000", "--out", "4,64,512", "--concurrency", "1,2", "--cached", "0,0.5")
    result = run(*against(engine, tmp_path / "r.csv"), *cells, "--window", "50ms", "--time-budget", "5m", "--json")
    assert "context of 5,000 tokens" in result.err
    report = json.loads(result.out)
    assert report["stopped_because"] == "the fit is good enough"
    assert report["rows"] < 30
    assert report["idle_watts"] == pytest.approx(IDLE_WATTS, rel=0.01)
    p = predict(1000, 200, concurrency=1.5, cached_tokens=512, profile=tmp_path / "r.json")
    assert p.energy_joules == pytest.approx(TRUE_COST.request(1000, 200, 1.5, 512), rel=0.03)
    assert figures("fit", tmp_path / "r.csv")["idle_watts"] == report["idle_watts"]


def test_a_sweep_resumes_after_a_torn_line_and_only_on_the_same_set_up(engine, tmp_path):
    path = tmp_path / "r.csv"
    assert figures(*against(engine, path), *SMALL)["new_runs"] == 4
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:3]) + lines[3][:9])
    report = figures(*against(engine, path), *SMALL, "--repeats", 2)
    assert (report["new_runs"], report["rows"]) == (6, 8)
    assert report["repeat_spread_percent"] < 1
    assert path.read_text().startswith("".join(lines[:3]))
    engine.pages["/v1/models"] = '{"data": [{"id": "other"}]}'
    assert "model is 'm' in one and 'other'" in refusal(*against(engine, path), *SMALL)


def test_an_engine_that_takes_only_text_is_measured_without_cached_cells(engine, tmp_path):
    engine.strict = True
    assert "no prefix-cache hits" in run(*against(engine, tmp_path / "r.csv"), *SMALL, "--cached", "0,0.5").err
    for each in read_runs_csv(tmp_path / "r.csv"):
        assert each.energy_joules / each.requests == pytest.approx(TRUE_COST.request(*each.cell), rel=0.005)


def test_a_size_that_is_slow_at_first_use_is_warmed_up(engine, tmp_path):
    seen = set()

    def compile_s(inputs, outputs):
        size = inputs, engine.wave.parties > 1
        return 0 if size in seen or size != (256, True) else seen.add(size) or 1.5

    engine.delay_s = compile_s
    figures(*against(engine, tmp_path / "r.csv"), *SMALL, "--out", 4, "--concurrency", "1,4")
    assert max(each.duration_s for each in read_runs_csv(tmp_path / "r.csv")) < 1.5


@pytest.mark.parametrize(("model", "mixture"), [("qwen3-30b-a3b", True), ("llama-3.1-8b", False)])
def test_only_a_mixture_gets_gaussian_weights(model, mixture, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "program", lambda *_: ["vllm"])
    (tmp_path / "python").mkdir()
    line, _ = vllm.command(Launch(str(MEASUREMENTS / f"models/{model}.json"), 1, True, None, tmp_path))
    assert ("sweetspot_weights.Extension" in line) == mixture == (tmp_path / "python/sweetspot_weights.py").exists()


def test_wrong_lengths_are_never_recorded(engine, tmp_path):
    engine.stops_early = True
    assert "Asked for 16 output tokens" in refusal(*against(engine, tmp_path / "r.csv"), *SMALL)
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 1


def test_an_energy_budget_is_kept(engine, tmp_path):
    words = (*against(engine, tmp_path / "r.csv"), *SMALL, "--out", "4,8,16,32,64", "--energy-budget", "6000kJ")
    report = figures(*words)
    assert report["stopped_because"] == "the budget is spent"
    assert 3 <= report["rows"] < 10


@pytest.mark.parametrize(("slow_from", "said"), [(5, "was dropped to keep"), (2, "spent before the first run")])
def test_a_time_budget_is_kept_when_the_engine_stalls(engine, tmp_path, slow_from, said):
    engine.delay_s = lambda inputs, outputs: 600 if inputs > 64 and outputs >= slow_from else 0
    assert said in run(*against(engine, tmp_path / "r.csv"), *SMALL, "--time-budget", "3s").err


def test_the_warm_up_shows_a_slow_engine_before_a_run_is_chosen():
    cells = planning.grid([64, 1024, 4096], [16, 256], [1, 4], [0])
    true = Cost(input=0.02, step=0.1)
    warm_up = [Run(c, c.concurrency, 0, true.request(*c) * c.concurrency) for c in (Cell(64, 2, 1), Cell(64, 16, 4))]
    for cell in cells:
        chosen = planning.most_informative(cells, [cell], [], planning.SweepBudget(20), 1.5, warm_up)
        assert bool(chosen) == (cell.input_tokens == 64 and cell.output_tokens == 16)


def test_loads_beyond_llama_servers_slots_are_measured_at_its_slots(engine, tmp_path):
    engine.pages["/v1/models"] = '{"data": [{"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx": 2048}}]}'
    engine.pages["/props"] = '{"total_slots": 2, "build_info": "b1"}'
    assert "measured at 2" in run(*against(engine, tmp_path / "r.csv"), *SMALL, "--concurrency", "1,8,32").err
    assert sorted(each.cell.concurrency for each in read_runs_csv(tmp_path / "r.csv")) == [1] * 4 + [2] * 4


def test_an_engine_that_is_still_loading_is_named_as_such(engine, tmp_path):
    engine.pages["/v1/models"] = None
    assert "has loaded its model" in refusal(*against(engine, tmp_path / "r.csv"))


def test_other_users_of_the_gpu_are_warned_of(engine, tmp_path, monkeypatch):
    install_nvml(monkeypatch, gpu("GPU-a", engine.counter_joules, utilization=60))
    result = run("measure", "--url", engine.url, "-o", tmp_path / "r.csv", *SMALL)
    assert "Something else may be using the GPU" in result.err
    assert load_profile(tmp_path / "r.json").gpu == "Stand-in"


def test_a_meter_on_another_gpu_gives_no_profile(engine, tmp_path, monkeypatch):
    install_nvml(monkeypatch, gpu("GPU-idle", engine.idle_joules))
    assert "no more than idle" in refusal("measure", "--url", engine.url, "-o", tmp_path / "r.csv", *SMALL)
    assert not (tmp_path / "r.json").exists()


def test_bad_set_ups_are_refused_before_anything_is_lost(engine, tmp_path):
    (notes := tmp_path / "notes.csv").write_text("mine\n")
    assert "not a sweep" in refusal(*against(engine, notes))
    assert notes.read_text() == "mine\n"
    assert "overwrite" in refusal(*against(engine, tmp_path / "r.csv"), "--profile-output", notes)
    assert "--time-budget is 'soon'" in refusal(*against(engine, tmp_path / "r.csv"), "--time-budget", "soon")
    assert "either --url" in refusal("measure", "-o", tmp_path / "r.csv")
    engine.pages["/energy_metrics"] = None
    assert "No meter" in refusal(*against(engine, tmp_path / "r.csv"))
    assert (engine.requests, list(tmp_path.iterdir())) == (0, [notes])


@pytest.mark.parametrize("path", [H100_GRID, H200_GRID])
def test_cells_chosen_from_a_real_grid_predict_the_rest(path):
    recorded = {each.cell: each for each in read_runs_csv(path)}
    cells, runs, left_s = list(recorded), [], 45
    while cell := planning.most_informative(
        cells, planning.remaining(cells, runs, 1), runs, planning.SweepBudget(left_s), 1.5
    ):
        runs.append(recorded.pop(cell))
        left_s -= runs[-1].duration_s
    cost = regression.solve([r.cell for r in runs], np.array([r.energy_joules / r.requests for r in runs]))
    rest = np.array([r.energy_joules / r.requests for r in recorded.values()])
    assert left_s >= 0
    assert len(rest) >= 10
    assert regression.mape_percent(regression.ratios(cost, list(recorded), rest)) < 3


def test_the_recorded_90_second_sweep_predicts_the_cells_that_it_left_out():
    sweep = read_runs_csv(MEASUREMENTS / "runs/llama-3.1-8b@h200-vllm.sweep.csv")
    chosen, later = sweep[:30], sweep[30:] + read_runs_csv(H200_GRID)
    rest = [each for each in later if each.cell not in {r.cell for r in chosen}]
    cost = regression.solve([r.cell for r in chosen], np.array([r.energy_joules / r.requests for r in chosen]))
    ratios = regression.ratios(cost, [r.cell for r in rest], np.array([r.energy_joules / r.requests for r in rest]))
    assert len(rest) == 37
    assert regression.mape_percent(ratios) < 3


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a stand-in for trtllm-serve on the PATH."""

    def write(source):
        (tmp_path / "trtllm-serve").write_text(f"#!{sys.executable}\nimport sys\n{source}")
        (tmp_path / "trtllm-serve").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return write


def test_an_engine_that_fails_to_start_says_why(program):
    with pytest.raises(InputError, match=r'pip install "\.\[trtllm\]"'), launch("trtllm", "m"):
        pass
    program("raise MemoryError('no room')")
    with pytest.raises(InputError, match=r"stopped while starting.*no room"), launch("trtllm", "m"):
        pass


@pytest.mark.parametrize("option", ["--config {}", "--extra_llm_api_options={}"])
def test_trtllm_keeps_random_weights_beside_the_users_options_and_goes_by_the_folder(program, tmp_path, option):
    program("")
    (tmp_path / "mine.yaml").write_text("enable_energy_metrics: true")
    arguments = (*option.format(tmp_path / "mine.yaml").split(), "--tp_size", "2")
    line, name = trtllm.command(Launch(str(tmp_path), 1, True, None, tmp_path, arguments))
    assert (line[-4:-1], name) == (["--tp_size", "2", "--extra_llm_api_options"], tmp_path.name)
    assert yaml.safe_load(Path(line[-1]).read_text()) == {"load_format": "dummy", "enable_energy_metrics": True}
    (tmp_path / "mine.yaml").write_text("- [")
    with pytest.raises(InputError, match="YAML mapping"):
        trtllm.command(Launch("m", 1, True, None, tmp_path, arguments))


def test_a_killed_launcher_leaves_no_engine(program, tmp_path):
    (tmp_path / "health").touch()
    program("import http.server as h\nh.test(h.SimpleHTTPRequestHandler, port=int(sys.argv[-1]), bind='127.0.0.1')")
    script = "from sweetspot.engines import launch\nwith launch('trtllm', 'm'): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as launcher:
        launcher.stdout.readline()
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    assert len(children) == 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 5)[1])


def test_a_borrowed_tokenizer_gets_a_word_for_every_id_and_encodes_as_before(tmp_path):
    small = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    small.add_special_tokens(["<end>"])
    small.save(str(tmp_path / "tokenizer.json"))
    (config := tmp_path / "config.json").write_text('{"vocab_size": 9}')
    filled = Tokenizer.from_file(covering_tokenizer(str(tmp_path), config, tmp_path / "filled") + "/tokenizer.json")
    assert all(filled.decode([index], skip_special_tokens=False) for index in range(9))
    assert filled.encode("abba<end>").ids == small.encode("abba<end>").ids == [2, 1, 0, 3]
    config.write_text('{"vocab_size": 4}')
    assert covering_tokenizer(str(tmp_path), config, tmp_path / "unused") == str(tmp_path)


def test_a_tokenizer_is_filled_from_a_hub_that_only_serves_files_by_name(tmp_path, monkeypatch):
    def download(repository, name):
        if repository != "org/small":
            raise OSError("refused")
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (config := tmp_path / "config.json").write_text('{"vocab_size": 9}')
    filled = Path(covering_tokenizer("org/small", config, tmp_path / "filled"))
    assert sorted(path.name for path in filled.iterdir()) == ["tokenizer.json", "tokenizer_config.json"]
    assert Tokenizer.from_file(str(filled / "tokenizer.json")).get_vocab_size() == 9
    with pytest.raises(InputError, match=r"Cannot get tokenizer\.json of 'org/gated'"):
        covering_tokenizer("org/gated", config, tmp_path / "unused")


def test_a_damaged_tokenizer_is_refused_by_name(tmp_path):
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    (config := tmp_path / "config.json").write_text('{"vocab_size": 9}')
    with pytest.raises(InputError, match=r"tokenizer\.json, line 1"):
        covering_tokenizer(str(tmp_path), config, tmp_path / "filled")


def children_cpu_s(seen={}):  # noqa: B006 (it must not fall when a child ends)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seen[child.pid] = child.cpu_times().user
    return sum(seen.values())


@pytest.mark.slow
def test_real_transformers_from_a_bare_config(tmp_path, monkeypatch):
    install_nvml(monkeypatch, gpu("GPU-a", lambda: int(time.monotonic() * 100) + 1000 * children_cpu_s()))
    tiny = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 49152}
    tiny |= {"num_attention_heads": 1, "num_key_value_heads": 1, "eos_token_id": list(range(0, 49152, 2))}
    (tmp_path / "c.json").write_text(
        json.dumps(json.loads((MEASUREMENTS / "models/llama-3.2-1b.json").read_text()) | tiny)
    )
    report = figures(
        "measure", "--launch", "transformers", "--model", tmp_path / "c.json", "-o", tmp_path / "r.csv", *SMALL
    )
    assert report["rows"] == 4
    assert "random weights" in load_profile(tmp_path / "r.json").provenance
