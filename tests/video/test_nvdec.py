"""NVDEC's path. Without a GPU, FFmpeg stands in for the chip; with one and PyNvVideoCodec, these run on it."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import torch

import salicache
from salicache import Limits, VideoError
from salicache.video import nvdec
from tests.video import clips

PICTURE = cv2.resize(clips.texture(0, 64, 40), (256, 160))


class Chip:
    """As the library does, it hands back blank frames for those before the time that it was told to seek."""

    def __init__(self, codec, **settings):
        self._codec, self._seek = av.CodecContext.create(codec.lower(), "r"), 0
        self._codec.flags |= av.codec.context.Flags.output_corrupt

    def SetSeekPTS(self, pts):
        self._seek = pts

    def Decode(self, given):
        packet = av.Packet(ctypes.string_at(given.bsl_data, given.bsl)) if given.bsl else None
        if packet:
            packet.pts = given.pts
        frames = self._codec.decode(packet)
        if not packet:
            self._codec.flush_buffers()
        return [self._surface(frame) for frame in frames]

    def _surface(self, frame):
        luma, blue, red = np.split(frame.to_ndarray().ravel(), np.array([4, 5]) * frame.width * frame.height // 4)
        planes = np.concatenate([luma, np.stack([blue, red], 1).ravel()]).reshape(-1, frame.width)
        surface = torch.from_numpy(planes * (frame.pts >= self._seek))
        surface.getPTS = lambda: frame.pts
        return surface


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    if nvdec.library():
        return
    library = SimpleNamespace(
        CreateDecoder=Chip,
        PacketData=lambda: SimpleNamespace(bsl=0),
        cudaVideoCodec=SimpleNamespace(H264="H264", HEVC="HEVC"),
    )
    stream = SimpleNamespace(device=torch.device("cpu"), cuda_stream=0, synchronize=lambda: None)
    monkeypatch.setattr(nvdec, "library", lambda: library)
    monkeypatch.setattr(nvdec, "_idle", [])
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)


def footage(path, parameters="keyint=12:bframes=2", **more):
    frames = np.stack([np.roll(PICTURE, 5 * step, 1) for step in range(48)])
    return clips.write(path, frames, options={"x264-params": parameters, "x265-params": "log-level=0"}, **more)


def described(stream):
    stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("a.mp4", {}),
        ("a.ts", {}),
        ("a.mkv", {"codec": "libx265"}),
        ("a.mp4", {"adjust": described}),
        ("a.mp4", {"adjust": lambda stream: stream.set_display_rotation(90)}),
    ],
    ids=["mp4", "ts", "hevc", "bt709-full-range", "rotated"],
)
def test_the_gpu_gives_the_frames_that_the_cpu_gives(tmp_path, name, more):
    path = footage(tmp_path / name, **more)
    for count, side in ((2, None), (7, 100), (48, None)):
        ours, theirs = (salicache.read_video(path, count, max_side=side, decoder=each) for each in ("auto", "cpu"))
        assert (ours.decoder, theirs.decoder) == ("nvdec", "cpu")
        assert (ours.timestamps_s, ours.width, ours.height) == (theirs.timestamps_s, theirs.width, theirs.height)
        assert np.abs(ours.frames.astype(int) - theirs.frames).mean((1, 2, 3)).max() < 4


@pytest.mark.parametrize(
    "more",
    [{"parameters": "intra-refresh=1:keyint=12:bframes=0"}, {"pixel_format": "yuv444p"}, {"codec": "mpeg4"}],
    ids=["intra-refresh", "4:4:4", "mpeg4"],
)
def test_what_it_cannot_do_exactly_is_left_to_the_cpu(tmp_path, more):
    path = footage(tmp_path / "a.mp4", **more)
    video = salicache.read_video(path, 3)
    assert video.decoder == "cpu"
    assert np.array_equal(video.frames, salicache.read_video(path, 3, decoder="cpu").frames)


def test_limits_and_refusals_hold(tmp_path):
    path = footage(tmp_path / "a.mp4", container_options={"movflags": "faststart"})
    for limits in (Limits(max_pixels=999), Limits(max_decoded_bytes=999), Limits(max_duration_s=1)):
        with pytest.raises(VideoError, match="past the limit"):
            salicache.read_video(path, 4, limits=limits)
    data = path.read_bytes()
    for bad in (data[: len(data) // 2], data[: len(data) // 2] + b"\xff" * (len(data) - len(data) // 2)):
        with pytest.raises(VideoError, match=r"damaged|cut short"):
            salicache.read_video(bad, 8)


def test_frames_can_stay_on_a_device_and_the_log_names_the_decoder(tmp_path, caplog):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with caplog.at_level("INFO", "salicache"):
        video = salicache.read_video(footage(tmp_path / "a.mp4"), 4, device=device)
    assert (video.frames.device.type, video.frames.shape) == (device, (4, 160, 256, 3))
    assert "decoded by nvdec" in caplog.text
    assert salicache.plan_video(video, "llava-onevision-7b").tokens_after == 196
