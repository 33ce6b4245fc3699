import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweetspot import InputError, predict
from sweetspot.hardware.config import load_shape
from sweetspot.hardware.derivation import derive
from sweetspot.hardware.layout import load_layout
from tests.energy.helpers import MEASUREMENTS, config, figures

CASES = Path(__file__).with_name("cases")
LLAMA = MEASUREMENTS / "models/llama-3.1-8b.json"
HYBRID = MEASUREMENTS / "models/qwen3.5-style-9b.json"
FAMILIES = """llama gemma2 opt arcee mixtral qwen2_moe qwen3_moe ernie4_5_moe gpt_oss llama4_text deepseek_v3
    deepseek_v32 deepseek_v4 qwen3_next kimi_linear nemotron_h jamba bamba falcon_h1 gemma4_text mimo_v2_flash"""


def joules(model, i=512, o=256, *more):
    line = ("predict", "--in", i, "--out", o, "--concurrency", 8, "--gpu", "h200", "--model", model)
    return figures(*line, *more)["energy_joules"]


@pytest.mark.parametrize("family", FAMILIES.split())
def test_parameter_counts_match_the_real_architectures(family, tmp_path):
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    real = sum(parameter.numel() for parameter in model.parameters())
    assert load_shape(config(tmp_path, family)).parameters == pytest.approx(real, rel=0.015)


def test_kv_bytes(tmp_path):
    assert load_shape(LLAMA).kv_read_bytes(0, 1) == 2 * 32 * 8 * 128 * 2
    assert load_shape(LLAMA, kv_dtype="fp8").kv_read_bytes(0, 1) == 2 * 32 * 8 * 128
    assert load_shape(config(tmp_path, "deepseek_v3")).kv_read_bytes(0, 1) == 61 * (512 + 64) * 2


def test_a_hybrid_caches_only_its_full_layers_and_keeps_a_state_for_the_rest():
    shape = load_shape(HYBRID)
    assert (shape.kv_read_bytes(0, 1), shape.state_bytes) == (8 * 2 * 4 * 256 * 2, 24 * 32 * 128 * 128 * 4)
    assert shape.request_bytes(1000) == shape.state_bytes + 1000 * shape.kv_read_bytes(0, 1)


@pytest.mark.parametrize(
    ("case", "i", "o"), [("llama4-global", 64_000, 2000), ("gemma4-moe", 512, 256), ("moe-list", 512, 256)]
)
def test_a_config_costs_what_its_plainer_twin_does(case, i, o):
    folder = CASES / f"config-{case}"
    assert joules(folder / "a.json", i, o) == pytest.approx(joules(folder / "a.right.json", i, o), rel=0.03)


def test_a_quantization_file_beside_the_config_counts(tmp_path):
    folder = CASES / "config-sidecar-quant/a"
    (bare := tmp_path / "bare.json").write_text((folder / "config.json").read_text())
    assert joules(folder) == joules(folder / "config.json") < 0.75 * joules(bare)


def test_modules_that_are_not_quantized_are_read_whole():
    line = ("roofline", "--model", CASES / "config-unquantized-modules/a.json", "--gpu", "h200", "--concurrency", 1)
    assert figures(*line, "--in", 512, "--out", 256)["phases"][1]["bytes"] == pytest.approx(1.61e12, rel=0.03)


@pytest.mark.parametrize(
    ("family", "reason"), [("t5", "decoder-only"), ("rwkv", "recurrent layers"), ("mamba2", "recurrent layers")]
)
def test_a_refusal_gives_the_true_reason(family, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        load_shape(config(tmp_path, family))


_CONFIGS = [json.loads(path.read_text()) for path in [HYBRID, *sorted(CASES.glob("*/a.json"))]]
_ODD = st.sampled_from([None, 0, 1, -1, 3, 10**8, 1.5, "", "x", True, [], [0], [[]], [{}], ["x"] * 99, {}, {"x": []}])


@settings(max_examples=150)
@given(st.sampled_from(_CONFIGS), st.data())
def test_a_damaged_config_gives_a_figure_or_a_clear_error(tmp_path_factory, fields, data):
    fields = fields | fields.get("text_config", {}) | {"text_config": None}
    fields |= data.draw(st.dictionaries(st.sampled_from(sorted(fields)), _ODD, min_size=1, max_size=2))
    (path := tmp_path_factory.getbasetemp() / "odd.json").write_text(json.dumps(fields))
    try:
        assert predict(512, 256, profile=derive(load_layout(path, "h200"))).energy_joules > 0
    except InputError as error:
        assert str(path) in str(error)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def quantized(folder, **fields):
    (path := folder / "gptq.json").write_text(
        json.dumps(json.loads(LLAMA.read_text()) | {"quantization_config": GPTQ | fields})
    )
    return load_shape(path)


@pytest.mark.parametrize(
    "exceptions",
    [
        {"dynamic": {r"-:.*\.self_attn\..*": {}}},
        {"dynamic": {r"+:.*mlp.*": {"group_size": 128}, "-:.*": {}}},
        {"dynamic": {r"model\.layers\.\d+\.self_attn": {"bits": 16}, "+:.*": {"bits": 4}}},
        {"extra_config": {f"model.layers.{n}.self_attn.{m}_proj": {"bits": 16} for n in range(32) for m in "qkvo"}},
        {"extra_config": {".*self_attn.*": {"bits": 16}}},
        {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]},
    ],
)
def test_modules_that_gptq_leaves_out_count_at_16_bits(exceptions, tmp_path):
    assert quantized(tmp_path, **exceptions) == quantized(tmp_path, modules_to_not_convert=["self_attn"])


def test_gptq_may_give_modules_other_bits(tmp_path):
    assert quantized(tmp_path, dynamic={"+:.*": {"bits": 8}}) == quantized(tmp_path, bits=8)
    with pytest.raises(InputError, match="no regular expression"):
        quantized(tmp_path, dynamic={"-:(": {}})


def test_weights_are_told_from_a_config(tmp_path):
    for name in ("model.Q4_K_M.gguf", "sha256-1f2e"):
        with (tmp_path / name).open("wb") as file:
            file.write(b"GGUF\x03\0\0\0\xff")
            file.truncate(2**30)
    for model in (*tmp_path.iterdir(), tmp_path, "someone/Llama-GGUF:Q4_K_M"):
        with pytest.raises(InputError, match=r"in GGUF.*config\.json of the model that it was made from"):
            load_shape(model)
    with pytest.raises(InputError, match="holds a model's weights"):
        load_shape(tmp_path / "model.safetensors")
