import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import salicache
from salicache import signals
from salicache.planning import apportion
from tests.video import clips

MODEL = "llava-onevision-7b"
GEOMETRY = salicache.model_geometry(MODEL)
NAMES = list(signals.SIGNALS)


def test_a_still_video_gets_fewer_tokens_than_a_busy_one():
    still, busy = (salicache.plan_video(frames, MODEL, keep=0.25) for frames in (clips.still(), clips.busy()))
    assert still.quotas == (196, 0, 0, 0, 0, 0, 0, 0)
    assert busy.tokens_after == 392
    assert min(busy.quotas) > 0


def test_keep_one_skips_nothing():
    assert salicache.plan_video(clips.still(), MODEL, keep=1).quotas == (196,) * 8


def test_sensor_noise_and_a_shaking_camera_add_nothing():
    wide, generator = cv2.resize(clips.texture(), (660, 500)), np.random.default_rng(0)
    frames = np.stack([wide[y : y + 480, x : x + 640] for x, y in generator.integers(0, 4, (8, 2))])
    noisy = (frames + generator.normal(0, 4, frames.shape)).clip(0, 255).astype(np.uint8)
    assert salicache.plan_video(noisy, MODEL).encoded_frames == (0,)


def test_slow_drift_is_seen_against_the_last_frame_kept():
    frames = np.stack([clips.texture() // 2] * 16)
    frames[:, 45:75, 60:100] += 3 * np.arange(16, dtype=np.uint8)[:, None, None, None]
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 4, 8, 12)


def test_a_brief_small_change_without_motion_is_encoded_and_weighted():
    frames = clips.still(width=640, height=480)
    frames[5, 215:235, 465:485] = 255 - frames[5, 215:235, 465:485] // 128 * 255
    plan = salicache.plan_video(frames, MODEL)
    assert plan.encoded_frames == (0, 5, 6)
    assert divmod(int(plan.weights[5].argmax()), 14) == (6, 10)


@pytest.mark.parametrize("scene", [clips.still(8), clips.pan(8)], ids=["still", "pan"])
def test_what_comes_into_the_picture_counts_and_what_only_moves_or_leaves_does_not(scene):
    frames = scene.mean(-1, keepdims=True).astype(np.uint8).repeat(3, -1)
    frames[3, 30:60, 20:60] = frames[4, 30:60, 40:80] = (200, 40, 40)
    level = signals.measure(frames, GEOMETRY, ["appearance"]).maps["appearance"]
    assert level[3, 9:15, 5:11].min() > 0.5
    level[3, 6:18, 2:14] = 0
    assert level.max() < 0.1
    for gains, lead in (({"appearance": 6}, 5), ({}, 3)):  # the lead grows with the gain
        plan = salicache.plan_video(frames, MODEL, signals=dict(salicache.Options().signals) | gains)
        assert plan.weights[3].max() > lead * np.delete(plan.weights, 3, 0).max()


def test_a_pan_is_the_cameras_motion_and_a_cut_is_not():
    measured = signals.measure(np.concatenate([clips.pan(4, step=16), clips.busy(1, seed=3)]), GEOMETRY, NAMES)
    np.testing.assert_allclose(measured.camera[1:4], [[0.1, 0]] * 3, atol=0.005)
    assert measured.cut.tolist() == [False, False, False, False, True]
    assert np.median(measured.maps["motion"][1:4]) < 0.005


def test_an_object_moving_against_a_pan_has_the_motion():
    frames = clips.pan(3, step=8)
    frames[:, 40:80, 60:100] = clips.texture(5, 40, 40)
    motion = signals.measure(frames, GEOMETRY, NAMES).maps["motion"][2]
    assert motion[13:19, 14:18].mean() > 5 * np.median(motion)


def test_a_cut_gets_more_tokens_than_a_small_change():
    frames = np.concatenate([clips.still(4), clips.still(4, seed=1)])
    for index, frame in enumerate(frames):
        cv2.circle(frame, (20 + 15 * index, 30), 6, (255, 255, 255), -1)
    kept = salicache.plan_video(frames, MODEL).quotas
    assert kept[4] > 1.5 * kept[3]


def test_what_the_model_crops_away_does_not_count():
    frames = clips.still(width=320, height=120)
    frames[4:, :, :60] = 0
    assert salicache.plan_video(frames, "llava-next-video-7b").encoded_frames == (0,)
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 4)


def test_weights_follow_the_tiling():
    frames = np.full((1, 360, 640, 3), 90, np.uint8)
    frames[0, 260:280, 150:170] = 255
    weights = salicache.plan_video(frames, "llava-1.6-vicuna-7b").weights[0]
    base, tiled = salicache.model_geometry("llava-1.6-vicuna-7b").grids(640, 360)
    for grid, part in ((base, weights[: base.tokens]), (tiled, weights[base.tokens :])):
        rows, columns = np.nonzero(part.reshape(grid.rows, -1) == part.max())
        centre = ((rows.mean() + 0.5) / grid.rows, (columns.mean() + 0.5) / grid.columns)
        assert centre == pytest.approx((0.75, 0.25), abs=0.04)


@pytest.mark.parametrize("frames", [clips.pan(20), clips.busy(), clips.still(1)], ids=["pan", "cuts", "one"])
def test_the_torch_path_agrees_with_the_numpy_path(frames):
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
    on_device, on_cpu = (signals.frame_arrays(pixels, GEOMETRY, NAMES, in_torch) for in_torch in (True, False))
    for name in on_cpu:
        np.testing.assert_allclose(on_device[name], on_cpu[name], atol=2 if name == "pictures" else 0.01)


@given(
    frames=st.integers(1, 6),
    width=st.integers(1, 70),
    height=st.integers(1, 70),
    keep=st.floats(0.001, 1),
    limit=st.none() | st.integers(1, 500),
    model=st.sampled_from(["smolvlm2-256m", "llava-next-video-7b", "llava-1.6-mistral-7b"]),
)
def test_a_plan_stays_under_its_ceilings(frames, width, height, keep, limit, model):
    plan = salicache.plan_video(clips.busy(frames, width=width, height=height), model, keep=keep, max_tokens=limit)
    assert 1 <= plan.tokens_after <= max(1, min(keep * plan.tokens_before + 1e-6, limit or plan.tokens_before))
    assert max(plan.quotas) <= plan.weights.shape[1]
    assert (plan.weights > 0).all()


@given(st.lists(st.tuples(st.floats(0.01, 100), st.integers(0, 200)), min_size=1, max_size=40), st.floats(0, 1))
def test_apportioning_is_exact_and_capped(items, share):
    demand, caps = zip(*items, strict=True)
    shares = apportion(round(share * sum(caps)), demand, caps)
    assert sum(shares) == round(share * sum(caps))
    assert all(0 <= each <= cap for each, cap in zip(shares, caps, strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep": 0}, "keep is 0"),
        ({"keep": float("nan")}, "keep is nan"),
        ({"keep": 25}, "at most 1"),
        ({"kep": 0.5}, "'kep' is unknown"),
        ({"kv_budget": "lots"}, "like 64MiB"),
        ({"kv_budget": 0}, "above 0"),
        ({"bits": 5}, "bits is"),
        ({"bits": {8: 0.5}}, "add up to 1"),
        ({"signals": {"edges": 1}}, "'edges' is unknown"),
        ({"options": "tiny"}, "near-lossless"),
    ],
)
def test_bad_options_are_named(changes, message):
    with pytest.raises(salicache.InputError, match=message):
        salicache.plan_video(clips.still(1), MODEL, **changes)


@pytest.mark.parametrize("pixels", [np.zeros((0, 8, 8, 3), np.uint8), np.zeros((8, 8)), np.full((2, 3, 8, 8), np.nan)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_bad_frames_are_refused(pixels):
    with pytest.raises(salicache.InputError, match="frames"):
        salicache.plan_video(pixels, MODEL)


def test_sizes():
    assert [salicache.parse_size(text) for text in ("64MiB", "1.5 gb", "512", "2k")] == [2**26, 15 * 10**8, 512, 2000]


def test_planning_loads_no_torch_no_pyav_and_no_sibling_package():
    code = (
        "import sys, numpy, salicache; salicache.plan_video(numpy.zeros((2, 8, 8, 3), 'uint8'), 'smolvlm2-256m');"
        "print({'torch', 'transformers', 'av', 'sweetspot', 'serving'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_budget_may_be_a_float_and_is_rounded_down():
    options = salicache.resolve_options(kv_budget=64e6, token_budget=99.9)
    assert (options.kv_budget, options.token_budget) == (64_000_000, 99)


@pytest.mark.parametrize("changes", [{"merge": "no"}, {"preset": ["compact"]}, {"kv_budget": float("nan")}])
def test_an_option_of_the_wrong_kind_is_refused(changes):
    with pytest.raises(salicache.InputError, match=next(iter(changes))):
        salicache.resolve_options(**changes)


@pytest.mark.parametrize("settings", [salicache.Options, salicache.Limits])
def test_settings_are_given_by_name_so_that_more_can_be_added(settings):
    with pytest.raises(TypeError, match="positional"):
        settings(1)


@pytest.mark.filterwarnings("error")
def test_a_frame_too_thin_for_a_row_of_tiles():
    plan = salicache.plan_video(clips.busy(2, width=4000, height=2), "llava-1.6-vicuna-7b")
    assert plan.tokens_before == 2 * 24 * 24


def test_saliency_finds_an_object_and_not_the_borders_of_a_ramp():
    frames = np.linspace(0, 200, 128).astype(np.uint8)[:, None] * np.ones((3, 128, 128, 3), np.uint8)
    frames[1, 60:68, 36:44], frames[2] = 255, 90
    ramp, spot, blank = signals.measure(frames, GEOMETRY, ["saliency"]).maps["saliency"]
    assert np.unravel_index(spot.argmax(), spot.shape) == pytest.approx((15.5, 9.5), abs=1)
    assert ramp.max() < spot.max() / 4
    assert blank.max() < 1e-4


def test_the_signals_never_wait_for_the_device():
    """A meta tensor has no values, so reading one on the host fails."""
    found = signals._analysed(torch.empty(3, 3, signals.SIZE, signals.SIZE, device="meta"), None, NAMES)
    assert [len(found[name]) for name in NAMES] == [3] * len(NAMES)
