from dataclasses import replace

import numpy as np
import pytest
import torch

import salicache
from salicache.moments import Moment
from tests.video import clips, models


def feed(stream, start, stop):
    for second in range(start, stop):
        stream.add(clips.texture(second, 64, 64), second)


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("preset", ["default", "compact"])
def test_a_stream_answers_at_any_time_within_its_budget(family, preset):
    model, processor = models.build(family, torch.bfloat16)
    token_bytes = salicache.model_geometry(model).kv_bytes_per_token
    stream = salicache.Stream(model, processor, preset=preset, kv_budget=300 * token_bytes, moments=6)
    for start, stop in ((0, 1), (1, 20)):
        feed(stream, start, stop)
        held = stream.kept_per_moment
        assert stream.ask("what is this?", max_new_tokens=4) == stream.ask("what is this?", max_new_tokens=4) != ""
        assert stream.report.tokens_after == sum(held) == sum(stream.kept_per_moment)
        assert stream.report.kv_bytes_after + 4 * token_bytes <= 300 * token_bytes


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_stream_with_room_for_everything_answers_as_the_stock_model(family):
    model, processor = models.build(family)
    video = salicache.read_video(clips.busy(3))
    stream = salicache.Stream(model, processor, token_budget=5000)
    for time_s, frame in zip(video.timestamps_s, video.frames, strict=True):
        stream.add(frame, time_s)
    stream.add(video.frames[-1], video.duration_s)
    span = salicache.model_geometry(model).frames_per_token  # a moment's one frame fills a whole group
    video = replace(video, frames=video.frames.repeat(span, 0), timestamps_s=np.repeat(video.timestamps_s, span))
    inputs = salicache.prepare_inputs(model, processor, video, "why?")
    stock = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert stream.ask("why?", max_new_tokens=8) == processor.decode(stock, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_old_content_is_thinned_and_not_forgotten():
    stream = salicache.Stream(*models.build("llava_onevision"), token_budget=192 + 1 + 8 * 10, moments=8)
    feed(stream, 0, 200)
    starts = stream.timestamps_s
    assert (starts[0], starts[-1], stream.kept_per_moment) == (0, 199, (10,) * 8)
    assert starts[1] - starts[0] > 10 * (starts[-1] - starts[-2])


@pytest.mark.slow
@pytest.mark.parametrize("moving", [False, True])
def test_a_brief_event_keeps_a_moment_of_its_own_however_old(moving):
    def scene(time_s):
        frame = clips.texture(int(time_s) if moving else 3) // 4 + 60
        frame[20:100, 125:155] = 255 * (time_s % 8 < 3)  # a busy doorway
        return frame

    stream = salicache.Stream(*models.build("llava_onevision"), token_budget=400, moments=12)
    for time_s, frame in enumerate(clips.watched(range(240), (21, 64), (160, 120), scene)):
        stream.add(frame, time_s)
    starts = stream.timestamps_s
    assert len(starts) == 12
    assert all(start in starts and starts[starts.index(start) + 1] <= start + 2 + 4 * moving for start in (21, 64))


def test_noise_and_a_clock_make_no_moments():
    stream = salicache.Stream(*models.build("llava_onevision"), token_budget=400)
    new = [time_s for time_s, frame in enumerate(clips.watched(range(90), [60])) if stream.add(frame, time_s)]
    assert [time_s for time_s in new if time_s > 10] == [60, 62]  # it takes a few ticks to tell a clock


@pytest.mark.slow
def test_tokens_that_merge_again_and_again_do_not_grow():
    stream = salicache.Stream(*models.build("llava_onevision"), token_budget=1000)
    noise = torch.randn(600, 64, 128, generator=torch.Generator().manual_seed(0))
    for second, features in enumerate(noise):
        stream._remember(Moment(second, np.zeros((3, 4, 4)), torch.arange(64), features, torch.ones(64)))
    longest = max(moment.features.norm(dim=-1).max() for moment in stream._moments)
    assert longest < 1.5 * noise.norm(dim=-1).max()


def test_a_long_question_takes_its_room_from_the_video_for_that_question_only():
    stream = salicache.Stream(*models.build("llava_onevision"), token_budget=260)
    feed(stream, 0, 8)
    held = sum(stream.kept_per_moment)
    stream.ask("why " * 200, max_new_tokens=4)
    assert stream.report.tokens_after < held == sum(stream.kept_per_moment)
    assert stream.report.kv_bytes_after // 256 + 4 == 260  # 256 bytes a token, in float32


def test_repeats_skip_the_tower_and_bad_input_loses_nothing():
    model, processor = models.build("smolvlm")
    with pytest.raises(salicache.InputError, match="needs a size"):
        salicache.Stream(model, processor)
    with pytest.raises(salicache.BudgetError, match="the least that works is 220 tokens"):
        salicache.Stream(model, processor, token_budget=50)
    stream = salicache.Stream(model, processor, token_budget=400)
    with pytest.raises(salicache.InputError, match="no frames"):
        stream.ask("why?")
    assert [stream.add(frame, second) for second, frame in enumerate(clips.still(3))] == [True, False, False]
    for frame, time_s in ((clips.texture(1), 1), (clips.texture(1), float("nan")), (np.zeros(5), 9)):
        with pytest.raises(salicache.InputError):
            stream.add(frame, time_s)
    assert stream.add(clips.texture(1, 90, 70), 3)
    assert (stream.frames_seen, stream.frames_encoded, stream.timestamps_s) == (4, 2, (0, 3))


def test_slips_in_calling_a_stream():
    model, processor = models.build("llava_onevision")
    stream = salicache.Stream(model, processor, token_budget=400)
    with pytest.raises(salicache.InputError, match="timestamp_s is None"):
        stream.add(clips.texture(), None)
    with pytest.raises(salicache.InputError, match="read_video"):
        salicache.prepare_inputs(model, processor, clips.busy(2), "why?")
    feed(stream, 0, 2)
    assert stream.ask("why?", max_new_tokens=2, return_dict_in_generate=True) == stream.ask("why?", max_new_tokens=2)
