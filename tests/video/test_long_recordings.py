"""Sampling where the picture changes, ranges of time, and streams as recorders write them."""

import json
import re
import tracemalloc

import av
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import salicache
from salicache import Limits, VideoError
from salicache.cli import cli
from salicache.video.change_sampling import ChangeSampler
from tests.video import clips, models

MODEL = "llava-onevision-7b"
EVENTS_S = (101.3, 333.0, 571.7)


def caught(times_s, events_s=EVENTS_S):
    return [any(start <= time_s < start + 2 for time_s in times_s) for start in events_s]


def scanned(times_s, frames, count):
    changes = ChangeSampler()
    for time_s, frame in zip(times_s, frames, strict=True):
        changes.look(time_s, frame)
    return times_s[changes.choose(times_s, times_s[-1] + 0.5, count)[0]]


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    times_s = np.arange(0, 600, 0.25)
    frames = list(clips.watched(times_s, EVENTS_S, (160, 90)))
    return clips.write(tmp_path_factory.mktemp("long") / "a.mkv", frames, times_s, options={"preset": "superfast"})


@pytest.fixture(scope="module")
def three_frames(recording):
    return salicache.read_video(recording, 3, sample="change")


@pytest.mark.slow
def test_sixteen_frames_catch_each_event_and_cover_the_span(recording, three_frames):
    shares = []
    video = salicache.read_video(recording, 16, sample="change", progress=shares.append)
    assert (len(video.frames), caught(video.timestamps_s)) == (16, [True] * 3)
    assert np.diff([0, *video.timestamps_s, 600]).max() < 75
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)
    assert caught(three_frames.timestamps_s) == [True] * 3


@pytest.mark.slow
def test_qwen_is_told_an_events_own_time_and_not_that_of_a_pair(recording, three_frames):
    model, processor = models.build("qwen3_vl")
    prompt = processor.decode(salicache.prepare_inputs(model, processor, three_frames, "what")["input_ids"][0])
    assert caught([float(each) for each in re.findall(r"\d+\.\d", prompt.replace(" ", ""))]) == [True] * 3
    arguments = ["prune", str(recording), "--model", "qwen3-vl-8b", "--sample", "change", "--frames", "6", "--json"]
    figures = json.loads(CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout)
    assert figures["timestamps_s"] == np.repeat(three_frames.timestamps_s, 2).tolist()


@pytest.mark.slow
def test_even_samples_miss_the_events_and_say_so(recording):
    with pytest.warns(UserWarning, match=r"37\.5 s apart"):
        assert not any(caught(salicache.read_video(recording, 16).timestamps_s))


@pytest.mark.parametrize("bad", [{"start_s": "1"}, {"fps": None}, {"max_side": "big"}, {"device": "gpu9"}])
@pytest.mark.slow
def test_an_argument_of_the_wrong_kind_gets_a_clear_error(recording, bad):
    with pytest.raises(salicache.InputError, match="; give"):
        salicache.read_video(recording, 2, **bad)


@pytest.mark.slow
def test_noise_light_and_a_clock_draw_no_samples():
    times_s = np.arange(0, 640, 0.5)
    assert scanned(times_s, clips.watched(times_s), 8) == pytest.approx(np.arange(40, 640, 80))


@pytest.mark.parametrize("left", [125, 5], ids=["beside", "within"])
@pytest.mark.slow
def test_a_rare_event_outranks_a_busy_doorway(left):
    def scene(time_s):
        frame = clips.texture(3) // 2
        frame[20:100, left:155] = 255 if time_s % 15 < 3 else 0
        return frame

    times_s, events_s = np.arange(0, 600, 0.5), (50.0, 420.0)
    frames = clips.watched(times_s, (-9, -9, *events_s), (160, 120), scene)
    assert caught(scanned(times_s, frames, 5), events_s) == [True, True]


@pytest.mark.slow
def test_a_small_stark_event_outranks_large_faint_changes():
    def scene(time_s):
        frame, (shadow, phase_s) = clips.texture(3) // 2, divmod(int(time_s), 30)
        frame[60:, 20 * shadow : 20 * shadow + 20] += np.uint8(20 * (10 <= phase_s < 13))
        return frame

    times_s = np.arange(0, 240, 0.5)
    assert caught(scanned(times_s, clips.watched(times_s, [55], (160, 120), scene), 2), [55]) == [True]


@pytest.mark.slow
def test_a_scan_of_endless_change_holds_bounded_memory():
    changes, generator, held = ChangeSampler(), np.random.default_rng(0), []
    tracemalloc.start()
    for look in range(4100):
        changes.look(look / 2, generator.integers(0, 256, (32, 32, 3), np.uint8))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held) < 1.1 * max(held[:1100])


@settings(max_examples=40)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 45), st.sampled_from([0.1, 1, 7]))
def test_changes_give_distinct_frames_in_order_with_their_own_times(scenes, count, fps):
    frames = np.stack([clips.texture(scene, 32, 32) for scene in scenes])
    video = salicache.read_video(frames, count, fps=fps, sample="change")
    indices = [round(time_s * fps) for time_s in video.timestamps_s]
    assert indices == sorted(set(indices)) and len(indices) == min(count, len(scenes))
    assert np.array_equal(video.frames, frames[indices])


@pytest.mark.parametrize("step_s", [1, 5])
def test_the_plan_sees_events_and_not_noise_light_or_a_clock(step_s):
    frames = np.stack(list(clips.watched(np.arange(120) * step_s, [50 * step_s - 1.5])))
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 49 + (step_s > 1), 51)


@pytest.mark.parametrize(
    ("light", "encoded"),
    [
        (np.linspace(1, 0.55, 12), (0,)),
        ([1] * 6 + [0.9] * 6, (0, 6)),
        ([1] * 5 + [0.85, 0.7] + [0.55] * 5, (0, 5, 6, 7)),
        ([1] * 4 + [0.85, 0.7, 0.55, 0.7, 0.85] + [1] * 5, (0, 4, 5, 6, 7, 8, 9)),
    ],
    ids=["dusk", "switch", "dimmer", "dip"],
)
def test_the_plan_passes_over_only_light_that_changes_throughout(light, encoded):
    frames = np.multiply.outer(light, clips.texture()).astype(np.uint8)
    assert salicache.plan_video(frames, MODEL).encoded_frames == encoded


@pytest.mark.slow
def test_an_event_that_is_on_screen_at_the_start_is_caught(recording):
    video = salicache.read_video(recording, 4, sample="change", start_s=EVENTS_S[1] + 0.5, end_s=400)
    assert caught(video.timestamps_s) == [False, True, False]


@pytest.mark.slow
def test_a_plan_for_qwen_gives_each_scanned_frame_a_pair_of_its_own(recording):
    video = salicache.read_video(recording, 4, sample="change", start_s=320, end_s=340)
    assert len(salicache.plan_video(video, "qwen3-vl-8b").quotas) == 4


def test_the_plan_sees_an_object_that_passes_the_clock():
    frames = np.stack(list(clips.watched(range(20))))
    frames[9, 4:22, 10:42] = 255
    assert salicache.plan_video(frames, MODEL).encoded_frames == (0, 9, 10)


@pytest.mark.parametrize("sample", ["even", "change"])
@pytest.mark.slow
def test_a_range_keeps_the_players_clock_and_the_limits_apply_to_it(recording, sample):
    limits = Limits(max_duration_s=20, max_frames=80)
    video = salicache.read_video(recording, 10, sample=sample, start_s=320, end_s=340, limits=limits)
    assert min(video.timestamps_s) >= 320 and max(video.timestamps_s) < 340 and len(video.frames) == 10
    assert caught(video.timestamps_s) == [False, True, False]
    for span, message in (({"start_s": 700}, "ends at (599|600)"), ({"start_s": 9, "end_s": 9}, "before the end")):
        with pytest.raises(VideoError, match=message):
            salicache.read_video(recording, sample=sample, **span)


def test_a_range_of_images():
    video = salicache.read_video(clips.busy(20), 2, fps=2, start_s=4, end_s=8)
    assert video.timestamps_s == (5, 7) and np.array_equal(video.frames, clips.busy(20)[[10, 14]])


@pytest.mark.parametrize(
    "parameters",
    ["intra-refresh=1:keyint=20:bframes=0", "bframes=3:b-adapt=0:keyint=30", "interlaced=1:bframes=2:b-adapt=0"],
)
@pytest.mark.parametrize("count", [3, 8, 21])
def test_short_cuts_give_the_frames_of_a_whole_decode(tmp_path, parameters, count):
    path = clips.write(tmp_path / "a.mp4", clips.pan(84, 2), options={"x264-params": parameters})
    video, indices = salicache.read_video(path, count), ((np.arange(count) + 0.5) * 84 / count).astype(int)
    assert video.timestamps_s == pytest.approx(indices / 10)
    assert np.array_equal(video.frames, decoded(path)[indices])


@pytest.mark.parametrize("starts_s", [(0, 2, 4), (0, 0, 0), (900, 30, 50_000)], ids=["running", "reset", "unrelated"])
def test_joined_segments_are_one_video(tmp_path, starts_s):
    frames, path = clips.pan(60, 2), tmp_path / "joined.ts"
    with path.open("wb") as file:
        for part, start_s in zip(np.split(frames, 3), starts_s, strict=True):
            file.write(clips.write(tmp_path / "part.ts", part, 1 + start_s + np.arange(20) / 10).read_bytes())
    video = salicache.read_video(path, 6)
    assert (video.timestamps_s, video.duration_s) == (pytest.approx(np.arange(6) + 0.5), pytest.approx(6))
    assert np.array_equal(video.frames, decoded(path)[5::10])
    assert [time_s for time_s, _ in salicache.iter_frames(path)] == pytest.approx(range(6))


def test_a_pause_in_a_transport_stream_keeps_its_length(tmp_path):
    times_s = np.concatenate([np.arange(30), 600 + np.arange(30)]) / 10
    video = salicache.read_video(clips.write(tmp_path / "a.ts", clips.pan(60, 2), 1 + times_s), 60)
    assert (video.timestamps_s, video.duration_s) == (pytest.approx(times_s), pytest.approx(63))


def test_a_hole_in_a_transport_stream_is_still_damage(tmp_path):
    data = clips.write(tmp_path / "a.ts", clips.pan(60), options={"crf": "5"}).read_bytes()
    middle = len(data) // 376 * 188
    with pytest.raises(VideoError, match="damaged"):
        salicache.read_video(data[:middle] + data[middle + 5 * 188 :])


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mxf", "mpeg2video", "yuv420p"),
        ("a.nut", "libx264", "yuv420p"),
        ("a.dv", "dvvideo", "yuv420p"),
        ("a.mjpeg", "mjpeg", "yuvj420p"),
    ],
)
def test_recorders_formats(tmp_path, name, codec, pixel_format):
    frames = [np.full((576, 720, 3), 20 * index, np.uint8) for index in range(12)]
    path = clips.write(tmp_path / name, frames, codec=codec, pixel_format=pixel_format, rate=25)
    for source in (path, path.read_bytes()):
        video = salicache.read_video(source, 4)
        assert [round(frame.mean() / 20) for frame in video.frames] == [1, 4, 7, 10]
        assert video.timestamps_s == pytest.approx([0.04, 0.16, 0.28, 0.4])


def test_a_frame_that_stays_on_screen_after_a_burst_is_seen(tmp_path):
    times_s = (np.arange(0, 300, 5)[:, None] + [0, 0.1, 0.2]).ravel()
    frames = np.stack([clips.texture(3) // 2] * len(times_s))
    frames[62, 40:80, 50:100] = (255, 0, 0)
    path = clips.write(tmp_path / "a.mkv", frames, times_s)
    assert 100.2 in salicache.read_video(path, 4, sample="change").timestamps_s
