import json

import pytest
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import salicache
from tests.video import clips, models


@pytest.mark.parametrize("family", models.FAMILIES)
@settings(max_examples=25)
@given(width=st.integers(20, 300), height=st.integers(20, 300))
def test_the_count_is_the_processors(family, width, height):
    geometry = salicache.model_geometry(models.build(family)[0])
    ids = models.inputs(family, ["<video>"], [clips.still(2, width=width, height=height)]).input_ids
    newline = family == "llava_onevision"
    assert ((ids == 2) | (ids == 3)).sum() == geometry.groups(2) * geometry.tokens_per_frame(width, height, 2) + newline


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_saved_config_gives_the_models_geometry(family, tmp_path):
    models.config(family).save_pretrained(tmp_path)
    loaded = salicache.model_geometry(models.build(family)[0])
    assert salicache.model_geometry(tmp_path) == salicache.model_geometry(str(tmp_path / "config.json")) == loaded


def test_known_models():
    onevision, llava = salicache.model_geometry("llava-onevision-7b"), salicache.model_geometry("llava-1.6-vicuna-7b")
    assert (onevision.tokens_per_frame(640, 360), onevision.kv_bytes_per_token) == (196, 57_344)
    assert (llava.tokens_per_frame(336, 336), llava.tokens_per_frame(1280, 720)) == (1176, 1948)
    assert llava == salicache.model_geometry(tf.LlavaNextConfig())
    qwen3, qwen2 = salicache.model_geometry("qwen3-vl-8b"), salicache.model_geometry("Qwen/Qwen2.5-VL-7B-Instruct")
    assert (qwen3.kv_bytes_per_token, qwen2.kv_bytes_per_token) == (147_456, 57_344)
    assert (qwen3.tokens_per_frame(1280, 720, 32), qwen2.tokens_per_frame(1280, 720, 32)) == (720, 1196)


@given(width=st.integers(20, 4000), height=st.integers(21, 4000), frames=st.integers(2, 800))
def test_qwen3_s_grid_follows_the_number_of_frames(width, height, frames):
    geometry, videos = salicache.model_geometry("qwen3-vl-8b"), models.build("qwen3_vl")[1].video_processor
    patches = videos.get_num_of_video_patches(frames, height, width, {})
    assert geometry.groups(frames) * geometry.tokens_per_frame(width, height, frames) == patches // 4


def test_a_folder_s_processor_sets_the_limits_on_pixels(tmp_path):
    models.config("qwen2_5_vl").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 102400}')
    assert salicache.model_geometry(tmp_path).tokens_per_frame(2000, 2000) == 100


def test_an_unsupported_model_is_named(tmp_path):
    gpt2 = tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8))
    for model, message in (
        (gpt2, "'gpt2'.*LLaVA-OneVision"),
        (object(), "'object'"),
        (models.build("smolvlm")[0].model, "Auto"),
    ):
        with pytest.raises(salicache.UnsupportedModelError, match=message), salicache.pruning(model):
            pass
    (tmp_path / "config.json").write_text('{"model_type": "smolvlm"}')
    for name, message in (("llava-9", "llava-onevision-7b"), (tmp_path, "text_config")):
        with pytest.raises(salicache.InputError, match=message):
            salicache.model_geometry(name)


@pytest.mark.parametrize(("layers", "patch"), [(0, 14), (2, 500), (2, 14.0)])
def test_a_config_of_an_impossible_shape_is_refused(layers, patch):
    config = {"text_config": {"num_hidden_layers": layers}, "vision_config": {"image_size": 336, "patch_size": patch}}
    with pytest.raises(salicache.InputError, match="bad value"):
        salicache.model_geometry({"model_type": "llava_next", **config})


def test_a_processor_that_caps_each_frame_makes_a_coarser_grid(tmp_path):
    model, processor = models.build("qwen3_vl")
    model.config.save_pretrained(tmp_path)
    settings = {"size": dict(processor.video_processor.size), "cap_pixels_per_frame": True}
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(settings))
    assert 4 * salicache.model_geometry(tmp_path).tokens_per_frame(1920, 1080, 8) == 2880
