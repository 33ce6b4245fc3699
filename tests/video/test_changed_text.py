"""A frame in which only text has changed is no repeat, for the plan, the scan and a stream."""

import cv2
import numpy as np
import pytest
import torch

import salicache
from tests.video import clips, models

MODEL = "llava-onevision-7b"


def screen(text, place=(900, 500), clock=None):
    frame = np.full((1080, 1920, 3), 240, np.uint8)
    for words, at in ((text, place), (clock, (30, 60))):
        cv2.putText(frame, words or "", at, cv2.FONT_HERSHEY_SIMPLEX, 0.9, (60, 60, 60), 2, cv2.LINE_AA)
    return frame


@pytest.mark.parametrize("seed", range(4))
def test_changed_digits_and_words_are_encoded_and_noise_light_and_a_clock_are_not(seed):
    assert salicache.plan_video(clips.changing_text(seed), MODEL).encoded_frames == (0, *clips.TEXT_CHANGES)


@pytest.mark.parametrize("processed", [False, True])
def test_the_changed_place_has_the_most_weight_before_and_after(processed):
    frames = np.stack([screen("Errors: 35")] * 2 + [screen("Errors: 53")] * 2)
    if processed:
        small = np.stack([cv2.resize(frame, (384, 384), interpolation=cv2.INTER_AREA) for frame in frames])
        frames = torch.from_numpy(small).permute(0, 3, 1, 2) / 127.5 - 1
    plan = salicache.plan_video(frames, MODEL, keep=0.9)
    assert plan.encoded_frames == (0, 2)
    for weights in plan.weights[[0, 2]]:
        assert divmod(int(weights.argmax()), 14) == (6, 7)
        assert weights.max() > 4 * np.median(weights)


@pytest.mark.parametrize(("paper", "ink"), [((240,) * 3, (110,) * 3), ((0, 110, 0), (230, 40, 40))])
def test_small_faint_digits_count_where_the_rest_of_the_picture_is_still(paper, ink):
    frames = np.full((4, 1080, 1920, 3), paper, np.uint8)
    for frame, text in zip(frames, ["68", "68", "86", "86"], strict=True):
        cv2.putText(frame, f"Errors: {text}", (703, 402), cv2.FONT_HERSHEY_SIMPLEX, 0.7, ink, 1, cv2.LINE_AA)
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 2)


def test_a_score_on_the_clocks_line_is_not_taken_for_the_clock():
    scores = [10, 10, 24, 24, 37, 37, 58, 58]
    frames = np.stack([screen(f"Home {score}", (600, 60), f"12:00:0{at}") for at, score in enumerate(scores)])
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 2, 4, 6)


@pytest.mark.parametrize("seed", range(3))
def test_subtitles_are_not_taken_for_a_clock(seed):
    generator, words = np.random.default_rng(seed), ["hello", "there", "my", "friend", "again", "today"]
    frames = np.stack([screen(" ".join(generator.permutation(words)), (700, 1000 + 12 * seed)) for _ in range(8)])
    assert len(salicache.plan_video(frames, MODEL).encoded_frames) == 8
    assert len(salicache.read_video(frames, 4, sample="change").events) == 3


def test_a_meter_that_changes_in_every_frame_is_always_encoded():
    frames = np.stack([screen(f"{17 * at + 10} kW") for at in range(8)])
    assert len(salicache.plan_video(frames, MODEL).encoded_frames) == 8


@pytest.mark.parametrize(
    ("budget", "encoded"),
    [({"kv_budget": "16MiB"}, (0, 2)), ({"token_budget": 300}, (0, 2)), ({"kv_budget": "1GiB"}, (0, 1, 2, 3))],
)
def test_a_budget_alone_goes_to_the_frames_that_changed_unless_it_holds_them_all(budget, encoded):
    frames = np.stack([screen(f"Errors: {count}") for count in (35, 35, 53, 53)])
    assert salicache.plan_video(frames, MODEL, **budget).encoded_frames == encoded


@pytest.mark.slow
def test_a_scan_finds_changed_digits_and_not_the_clock(tmp_path):
    frames = [screen(f"Errors: {35 if at < 27 else 53}", clock=f"12:00:{at:02}") for at in range(40)]
    path = clips.write(tmp_path / "a.mp4", frames, rate=1, options={"preset": "ultrafast"})
    video = salicache.read_video(path, 4, sample="change")
    assert [video.timestamps_s[frame] for frame in video.events] == [27]


def test_a_stream_encodes_changed_digits():
    stream = salicache.Stream(*models.build("smolvlm"), token_budget=400)
    added = [stream.add(screen(f"Errors: {count}"), at) for at, count in enumerate([35, 35, 35, 53, 53])]
    assert added == [True, False, False, True, False]


def test_a_flashing_advert_does_not_take_the_weight():
    frames = np.full((8, 180, 320, 3), 235, np.uint8)
    for at, frame in enumerate(frames):
        frame[20:160, 180:300] = np.roll([230, 20, 20], at)
    weights = salicache.plan_video(frames, MODEL).weights.reshape(8, 14, 14)
    assert weights[..., 7:].sum() < 0.6 * weights.sum()
