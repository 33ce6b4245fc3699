import json

import numpy as np
import pytest

from benchmarks.accuracy import argonne_ratios, trained_scores
from calibration.factors import calibrate, left_out_ratios
from calibration.measurements import calibration_runs
from sweetspot import load_profile, predict
from sweetspot.fitting.runs import read_runs_csv
from sweetspot.hardware.derivation import derive, load_calibration
from sweetspot.hardware.gpu import load_gpu
from sweetspot.hardware.layout import load_layout
from sweetspot.model.power import with_low_idle
from sweetspot.replay.deployment import Deployment
from sweetspot.replay.estimate import estimate
from sweetspot.replay.log import RequestLog
from tests.energy.helpers import H200, MEASUREMENTS, config, figures, refusal, run

LLAMA = MEASUREMENTS / "models/llama-3.1-8b.json"


HEADS_70B = {"num_attention_heads": 64, "num_key_value_heads": 8}


def derived(model, *more, gpu="h100", i=1024, b=32):
    return figures("predict", "--in", i, "--out", 256, "--concurrency", b, "--model", model, "--gpu", gpu, *more)


@pytest.fixture(scope="module")
def measured():
    return calibration_runs(MEASUREMENTS)


@pytest.mark.slow
def test_the_shipped_calibration_comes_from_the_measurements(measured):
    fresh, stored = calibrate(measured), load_calibration()
    assert (fresh.relative_error, fresh.base_share) == pytest.approx((stored.relative_error, stored.base_share))
    for gpu, factors in fresh.gpus.items():
        assert factors.work == pytest.approx(stored.gpus[gpu].work, rel=1e-6)
        assert factors.time == pytest.approx(stored.gpus[gpu].time, rel=1e-6)
        assert factors.idle_watts == stored.gpus[gpu].idle_watts
    assert fresh.features == stored.features


def test_each_model_left_out_of_the_calibration(measured):
    left_out = left_out_ratios(measured)
    own = [np.abs(ratios.joules - 1).mean() for name, ratios in left_out.items() if name.endswith("-vllm")]
    assert len(own) == 7
    assert max(own) <= 0.11
    trained = trained_scores(measured, left_out)
    assert trained["runs"] == 146
    assert trained["mape_percent"] <= 20
    assert 0.88 <= trained["median_ratio"] <= 1.12
    assert trained["in_range"] >= 0.8
    assert trained["top_over_bottom"] <= 2.5


def test_a_mixture_can_be_spread_as_in_vllm():
    large = MEASUREMENTS / "models/qwen3-235b-a22b.json"
    plain = derived(large, "--tensor-parallel", 8)
    assert plain["warnings"] == ["not_measured"]
    assert derived(large, "--tensor-parallel-size", 8, "--enable-expert-parallel") == plain
    assert derived(large, "-tp", 8) == plain
    unfit = run("predict", "--in", 1, "--out", 1, "--model", large, "--gpu", "h100", "-dp", 8)
    assert "--tensor-parallel 8 alone" in unfit.err
    assert "8 GPUs in tensor parallel" in unfit.out and "KV cache" not in unfit.out
    ranks = derived(large, "--data-parallel-size", 4, "--tensor-parallel", 2, "--enable-expert-parallel")
    assert ranks["profile"] == plain["profile"] == "qwen3-235b-a22b@8xh100-derived"
    assert "architecture_not_measured" in ranks["warnings"]
    assert ranks["energy_joules"] == pytest.approx(plain["energy_joules"], rel=0.2)
    # Eight ranks each keep a copy of the dense layers, but no longer of the four KV heads.
    by_rank, by_head = (
        derive(load_layout(large, "b200", **{each: 8})) for each in ("data_parallel", "tensor_parallel")
    )
    assert by_head.kv_capacity_tokens < by_rank.kv_capacity_tokens < 2 * by_head.kv_capacity_tokens
    assert by_rank.idle_watts == by_head.idle_watts
    ask = ("predict", "--in", 1, "--out", 1, "--model", LLAMA, "--gpu", "h100")
    assert "--replicas 2" in refusal(*ask, "--data-parallel", 2)
    assert "no experts" in refusal(*ask, "--expert-parallel")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("Tesla T4", "t4"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"),
        ("AMD Instinct MI300X", "mi300x"),
        ("4090", "rtx-4090"),
    ],
)
def test_a_gpu_is_known_by_the_name_that_nvidia_smi_prints(name, key):
    assert load_gpu(name).key == key


def test_argonnes_runs_with_real_weights_lie_within_the_derived_ranges():
    rows = [row for ratios in argonne_ratios().values() for row in ratios]
    assert len(rows) == 24
    assert np.mean([inside for _, _, inside in rows]) >= 0.9
    assert np.mean([abs(joules - 1) for joules, _, _ in rows]) < 0.1


def test_low_idle_is_derived_where_it_was_not_measured():
    assert derive(load_layout(LLAMA, "h200")).low_idle_watts == 81
    assert derive(load_layout(LLAMA, "h200", tensor_parallel=2)).low_idle_watts == 162
    for profile in (derive(load_layout(LLAMA, "h100")), load_profile("llama-3.1-8b@h100-trtllm")):
        low = with_low_idle(profile)
        assert (low.low_idle_watts, low.warnings) == (83, profile.warnings)
    other = with_low_idle(derive(load_layout(LLAMA, "a100")))
    assert 0.5 * other.idle_watts < other.low_idle_watts < 0.7 * other.idle_watts
    assert "low_idle_derived" in derived(LLAMA, "--low-idle", gpu="a100")["warnings"]


def test_weights_that_do_not_fit_are_told_from_a_full_cache(tmp_path):
    large = config(tmp_path, "llama", num_hidden_layers=80, hidden_size=8192, intermediate_size=28672, **HEADS_70B)
    result = run("predict", "--in", 512, "--out", 256, "--model", large, "--gpu", "h100")
    assert result.out.startswith("This cannot run: the weights do not fit, and need 2 GPUs")
    assert "--tensor-parallel 2" in result.err
    assert "[exceeds_memory]" not in result.err
    assert (derived(large)["gpus_to_fit"], derived(large, gpu="l4")["gpus_to_fit"]) == (2, 8)
    crowded = derived(large, "--tensor-parallel", 2, b=128)
    assert (crowded["gpus_to_fit"], "weights_do_not_fit" in crowded["warnings"]) == (None, False)
    assert "exceeds_memory" in crowded["warnings"]


@pytest.mark.parametrize("choice", [("--profile", H200), ("--model", LLAMA, "--gpu", "h200")])
def test_a_request_past_the_context_is_warned_of(choice):
    assert "context is 131,072 tokens" in run("predict", "--in", 131_000, "--out", 73, *choice).err
    assert "exceeds_context" not in run("predict", "--in", 131_000, "--out", 72, *choice).err


@pytest.mark.parametrize("gpu", ["h100", "h200", "l4"])
@pytest.mark.parametrize(("layers", "hidden"), [(4, 512), (16, 2048), (80, 8192), (126, 16384)])
def test_no_derived_model_beats_the_roofline(tmp_path, gpu, layers, hidden):
    path = config(tmp_path, "llama", num_hidden_layers=layers, hidden_size=hidden, intermediate_size=4 * hidden)
    phases = figures("roofline", "--model", path, "--gpu", gpu, "--concurrency", "1,32,128")["phases"]
    assert all(0 < phase["share_of_ceiling"] < 1 for phase in phases)


@pytest.mark.parametrize(
    "gpu", ["a100", "l40s", "l4", "t4", "h100-nvl", "mi300x", "rtx-4090", "jetson-orin", "jetson-thor"]
)
@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int4"])
def test_an_unmeasured_gpu_stays_within_its_power_limit_and_its_roofline(gpu, dtype):
    loads = np.array([1, 128, 1000])
    p = predict([[64], [4096]], 256, concurrency=loads, profile=derive(load_layout(LLAMA, gpu, weight_dtype=dtype)))
    assert (p.energy_joules * loads / p.latency_s <= load_gpu(gpu).power_watts).all()
    line = ("roofline", "--model", LLAMA, "--gpu", gpu, "--weight-dtype", dtype, "--in", 64, "--concurrency", 1000)
    assert all(phase["share_of_ceiling"] < 1 for phase in figures(*line)["phases"])


@pytest.mark.parametrize("name", [H200, "llama-3.1-8b@h100-vllm", "gemma-2-9b@h200-vllm", "llama-3.2-1b@h200-vllm"])
def test_derived_times_are_near_those_of_the_runs_behind_them(name):
    model, rest = name.split("@")
    time = derive(load_layout(MEASUREMENTS / f"models/{model}.json", rest.removesuffix("-vllm"))).time
    runs = [each for path in MEASUREMENTS.glob(f"runs/{name}.*.csv") for each in read_runs_csv(path)]
    error = np.mean([abs(time.request(*each.cell) * each.requests / each.duration_s - 1) for each in runs])
    assert error < 0.15


def test_idle_power_that_is_another_gpus_says_so():
    log = RequestLog(np.full(2, 64), np.full(2, 64), np.zeros(2), np.array([0.0, 60.0]))
    borrowed, own = (estimate(log, Deployment(derive(load_layout(LLAMA, gpu)))) for gpu in ("gh200", "h200"))
    assert borrowed.idle_joules == pytest.approx(own.idle_joules * (140 + 121.4) / 2 / 121.4, rel=0.01)
    assert ("idle_derived" in borrowed.warnings, "idle_derived" in own.warnings) == (True, False)


def test_a_model_that_the_calibration_never_saw_is_within_a_tenth():
    """LLaVA-OneVision-7B's language model has the Qwen2-7B shape, and its benchmark also ran text alone."""
    sections = json.loads((MEASUREMENTS / "video/vllm_plugin_h200.json").read_text())["sections"]
    cost = derive(load_layout(MEASUREMENTS / "models/qwen2-7b.json", "h200")).energy
    errors = [
        cost.request(*map(int, name.split("/")[1:]), each["concurrency"]) * each["requests"] / each["energy_joules"] - 1
        for name, each in sections.items()
        if name.startswith("text/")
    ]
    print(f"Qwen2-7B shape: MAPE {np.abs(errors).mean():.1%}, worst {np.abs(errors).max():.1%}")
    assert len(errors) == 9
    assert np.abs(errors).mean() <= 0.10


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen2-7b", "llama-3.2-1b", "gemma-2-9b"])
def test_the_derived_range_holds_the_published_rows(model):
    lengths = [[64], [256], [1024], [4096]], [64, 256, 1024]
    published = predict(*lengths, profile=f"{model}@h100-trtllm").energy_joules
    p = predict(*lengths, concurrency=1000, profile=derive(load_layout(MEASUREMENTS / f"models/{model}.json", "h100")))
    assert ((p.low_joules < published) & (published < p.high_joules)).mean() >= 0.9


def test_what_no_measurement_backs_is_marked_and_wide():
    plain = derived(LLAMA)
    assert (plain["source"], plain["warnings"]) == ("derived", ["not_measured"])
    for result, code in (
        (derived(LLAMA, gpu="A100"), "gpu_not_measured"),
        (derived(LLAMA, "--kv-dtype", "fp8"), "architecture_not_measured"),
        (derived(LLAMA, "--weight-dtype", "int4"), "architecture_not_measured"),
    ):
        assert code in result["warnings"]
        assert result["high_joules"] / result["energy_joules"] > 0.25 + plain["high_joules"] / plain["energy_joules"]
    assert "exceeds_memory" in derived(LLAMA, gpu="l4", b=128)["warnings"]


def test_each_feature_moves_the_energy_the_right_way(tmp_path):
    plain = derived(LLAMA)
    assert derived(LLAMA, "--weight-dtype", "int4")["decode_joules"] < plain["decode_joules"]
    assert derived(LLAMA, "--kv-dtype", "fp8")["decode_joules"] < plain["decode_joules"]
    split = derived(LLAMA, "--tensor-parallel", 4)
    assert split["energy_joules"] > plain["energy_joules"]
    assert split["latency_s"] < plain["latency_s"]
    windowed, full = (derived(config(tmp_path, "mistral", sliding_window=w), i=30_000) for w in (4096, None))
    assert windowed["decode_joules"] < full["decode_joules"] / 2


def test_experts_are_read_only_as_the_batch_needs_them(tmp_path):
    sparse = config(tmp_path, "mixtral")
    alone, batched = derived(sparse, b=1), derived(sparse, b=128)
    assert batched["alone_joules"] == pytest.approx(alone["energy_joules"])
    assert (
        alone["energy_joules"] < 0.4 * derived(config(tmp_path, "mixtral", num_experts_per_tok=8), b=1)["energy_joules"]
    )


def test_a_saved_profile_of_experts_holds_at_every_load(tmp_path):
    sparse = config(tmp_path, "qwen3_moe")
    assert run("profiles", "--model", sparse, "--gpu", "h100", "-o", tmp_path / "p.json").status == 0
    profile = load_profile(tmp_path / "p.json")
    for b in (1, 8, 100):
        wave = estimate(RequestLog(np.full(b, 1024), np.full(b, 256), np.zeros(b), np.zeros(b)), Deployment(profile))
        expected = derived(sparse, b=b)
        assert (wave.energy_joules / b, wave.span_s) == pytest.approx(
            (expected["energy_joules"], expected["latency_s"])
        )


def test_the_users_own_gpu(tmp_path):
    sheet = {"name": "Mine", "tflops_16bit": 312, "bandwidth_gb_s": 2039, "power_watts": 400, "memory_gb": 80}
    (path := tmp_path / "gpu.json").write_text(json.dumps(sheet))
    assert derived(LLAMA, gpu=path)["energy_joules"] == derived(LLAMA, gpu="a100")["energy_joules"]
    path.write_text(json.dumps(sheet | {"name": None}))
    assert load_gpu(path).name == "gpu"
    path.write_text(json.dumps(sheet | {"power_watts": -1}))
    assert "power_watts is -1" in refusal("predict", "--in", 1, "--out", 1, "--model", LLAMA, "--gpu", path)


def test_bad_models_and_gpus_are_refused(tmp_path):
    ask = ("predict", "--in", 1, "--out", 1, "--model")
    assert "jetson-thor" in refusal(*ask, LLAMA, "--gpu", "h900")
    assert "32 heads" in refusal(*ask, LLAMA, "--gpu", "h100", "--tensor-parallel", 3)
    assert "hidden_size is '4k'" in refusal(*ask, config(tmp_path, "llama", hidden_size="4k"), "--gpu", "h100")
    assert "decoder-only" in refusal(*ask, config(tmp_path, "bert"), "--gpu", "h100")
    assert "recurrent" in refusal(*ask, config(tmp_path, "mamba"), "--gpu", "h100")


def test_a_derived_profile_can_be_saved_for_the_gateway(tmp_path):
    assert run("profiles", "--model", LLAMA, "--gpu", "h100", "-o", tmp_path / "p.json").status == 0
    assert figures(
        "predict", "--in", 1024, "--out", 256, "--concurrency", 32, "--profile", tmp_path / "p.json"
    ) == derived(LLAMA)


def test_roofline(tmp_path):
    line = ("roofline", "--model", LLAMA, "--gpu", "h200", "--profile", H200)
    result = figures(*line, "--plot", tmp_path / "roof.svg")
    prefill, alone, *batched = result["phases"]
    assert [phase["bound"] for phase in result["phases"]] == ["compute"] + 4 * ["memory"]
    assert alone["flops_per_byte"] == pytest.approx(1, rel=0.05)  # two FLOPs for each two-byte weight
    assert all(0.4 < phase["share_of_ceiling"] < 1 for phase in (prefill, alone, *batched))
    assert "compute-bound" in (tmp_path / "roof.svg").read_text()
    assert "faster than" in refusal(*line, "--gpu", "l4")
    assert "of the ceiling" in run(*line).out


def test_a_roofline_warns_as_a_prediction_does():
    beyond = figures(
        "roofline",
        "--model",
        LLAMA,
        "--gpu",
        "h200",
        "--profile",
        H200,
        "--in",
        64,
        "--out",
        16,
        "--concurrency",
        "1,10000",
    )
    assert beyond["warnings"] == ["concurrency_out_of_range"]
    assert (
        "exceeds_memory" in figures("roofline", "--model", LLAMA, "--gpu", "l4", "--weight-dtype", "fp32")["warnings"]
    )
