"""Decoding as few of a file's packets as the wanted frames need."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salicache.errors import VideoError
from salicache.signals import detail
from salicache.video import nvdec
from salicache.video.change_sampling import LOOK_S
from salicache.video.container import File, OpenVideo, deadline_of, index_packets, opened
from salicache.video.rgb import RgbConverter
from salicache.video.types import Frame, Limits, Scaling, TimeRange, Video

# In these, decoding may start at a packet that is marked as a keyframe.
_RESTARTABLE = {"h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg", "prores", "dvvideo", "dnxhd"}
_SKIP, _IF_REFERENCE, _DECODE = range(3)  # what is done with a packet
_SAME_S = 1e-6
_LONGEST_BLIND_S = 1.0  # a scan decodes every frame if the reference frames alone are further apart than this

_log = logging.getLogger("salicache")


class VideoFile:
    """A file whose packets are indexed, so that only the stretches that hold a wanted frame have to be decoded."""

    def __init__(self, source: File, limits: Limits, span: TimeRange, use_nvdec: bool, on_gpu: bool = False) -> None:
        self._open = partial(opened, source, limits, deadline_of(limits))
        with self._open() as file:
            self._name, self.index = file.name, index_packets(file, span)
        self.shown_s, self.end_s = self.index.shown_s, self.index.end_s
        self._use_nvdec, self._on_gpu = use_nvdec and nvdec.suits(self.index), on_gpu
        self._restarts = self.index.timed and self.index.codec in _RESTARTABLE

    def looks(self) -> Iterator[tuple[float, Frame]]:
        """A time and a small picture every `LOOK_S`, for a scan."""
        first_s = due_s = self.shown_s[0]
        # At a variable rate, a frame that comes between two looks may then stay on screen for long.
        held_s = self.shown_s[np.diff(self.shown_s, append=self.end_s) > LOOK_S]
        held, converter, work = set(held_s.round(6).tolist()), None, None
        with self._open() as file:
            if self._restarts:
                work = self._work(self.shown_s[:1], 4)
                # Encoders chain up to 3 or so B-frames.
                dense = self.index.codec == "h264" and file.frame_s * 4 <= _LONGEST_BLIND_S
                work[work.argmax() :] = _IF_REFERENCE if dense else _DECODE
                work[np.isin(self.index.times_s, held_s)] = _DECODE
            for time_s, frame in _frames(file, work, self.index.timed):
                if time_s > self.shown_s[-1] + _SAME_S:
                    break
                if time_s >= due_s - _SAME_S or round(time_s, 6) in held:
                    converter = converter or RgbConverter(file, frame, lambda *_: (detail.SIDE, detail.SIDE))
                    yield time_s, converter.rgb(frame)
                    due_s = first_s + (math.floor((time_s - first_s) / LOOK_S + _SAME_S) + 1) * LOOK_S

    def read(self, chosen: Sequence[int], scaling: Scaling) -> Video:
        """The frames at these distinct, ascending indices of `shown_s`."""
        video = self._decoded(self.shown_s[chosen], scaling)
        _log.info("%s: %d frames of %s, decoded by %s.", self._name, len(video.frames), self.index.codec, video.decoder)
        if noted_s := self.index.noted_s:
            times_s = tuple(noted_s[frame] for frame in chosen[: len(video.frames)])
            return replace(video, timestamps_s=times_s, duration_s=max(video.duration_s, noted_s[-1]))
        return video

    def _decoded(self, targets: NDArray[np.float64], scaling: Scaling) -> Video:
        """Tries the cheapest way to the frames at these times first, and decodes the whole file last."""
        if self._use_nvdec:
            with self._open() as file, nvdec.or_cpu(file.name):
                return nvdec.collect(file, self.index, targets, self._work(targets, 0) != _SKIP, scaling, self._on_gpu)
        # With intra refresh, a "keyframe" only begins to rebuild the picture, and the frames just after it are lost.
        for keyframes_back in (0, 1, 4) if self._restarts else ():
            if video := self._collect(targets, scaling, self._work(targets, keyframes_back)):
                return video
        video = self._collect(targets, scaling, None)
        assert video is not None
        return video

    def _work(self, targets: NDArray[np.float64], keyframes_back: int) -> NDArray[np.uint8]:
        """What to do with each packet. From the nearest keyframe, H.264 also leaves out unreferenced frames."""
        times_s, keys = self.index.times_s, np.flatnonzero(self.index.keyframe)
        work, wanted = np.full(len(times_s), _SKIP, np.uint8), np.flatnonzero(np.isin(times_s, targets))
        for packet in wanted:
            earlier = keys[(keys <= packet) & (times_s[keys] <= times_s[packet])]
            start = earlier[-1 - keyframes_back] if len(earlier) > keyframes_back else 0
            # One more, should the target be invisible.
            work[start : packet + 2] = _IF_REFERENCE if self.index.codec == "h264" and not keyframes_back else _DECODE
        work[wanted] = _DECODE
        return work

    def _collect(self, targets: NDArray[np.float64], scaling: Scaling, work: NDArray[np.uint8] | None) -> Video | None:
        """The frames at `targets`, or None if a short cut in `work` lost one. Without one, the next frame stands in."""
        stamps: list[float] = []
        skips = work is not None and _IF_REFERENCE in work
        with self._open() as file:
            for time_s, frame in _frames(file, work, self.index.timed):
                if (late_s := time_s - targets[len(stamps)]) < -_SAME_S:
                    continue
                # An interlaced frame's second field may be a packet of its own.
                if work is not None and (late_s > _SAME_S or frame.is_corrupt or (skips and frame.interlaced_frame)):
                    return None
                if not stamps:
                    picture = RgbConverter(file, frame, scaling)
                    file.limits.check_memory(file.name, len(targets), *picture.size)
                    pixels = np.empty((len(targets), *picture.size[::-1], 3), np.uint8)
                pixels[len(stamps)] = picture.rgb(frame)
                stamps.append(round(max(time_s, 0.0), 6))
                if len(stamps) == len(targets):
                    break
        if len(stamps) < len(targets) and work is not None:
            return None
        if len(stamps) < max(1, len(targets) - 1):  # some containers end on a packet that holds no picture
            raise VideoError(f"{file.name} is damaged: {len(stamps)} of {len(targets)} frames decoded; re-encode it.")
        end_s, packets = round(self.end_s, 6), len(self.index.times_s) if work is None else int(np.count_nonzero(work))
        return Video(pixels[: len(stamps)], tuple(stamps), picture.width, picture.height, end_s, packets=packets)


def stream(source: File, fps: float, limits: Limits, scaling: Scaling) -> Iterator[tuple[float, Frame]]:
    with opened(source, limits, deadline_of(limits)) as file:
        limits.check_duration(file.name, file.promised_s)
        due, picture = -math.inf, None
        for count, (time_s, frame) in enumerate(_frames(file, None, True), 1):
            limits.check_duration(file.name, time_s)
            limits.check_frames(file.name, count)
            if time_s * fps >= due - _SAME_S:
                picture = picture or RgbConverter(file, frame, scaling)
                due = math.floor(time_s * fps + _SAME_S) + 1
                yield round(max(time_s, 0.0), 6), np.ascontiguousarray(picture.rgb(frame))
        if picture is None:
            raise VideoError(f"{file.name} has no frames that decode; re-encode it.")


def _frames(file: OpenVideo, work: NDArray[np.uint8] | None, timed: bool) -> Iterator[tuple[float, Any]]:
    start_s, frame_s, tick_s = file.start_s, file.frame_s, float(file.stream.time_base)
    time_s = -frame_s
    for frame in _decode(file, work):
        file.limits.check_pixels(file.name, frame.width, frame.height)
        time_s = frame.pts * tick_s - start_s if timed and frame.pts is not None else time_s + frame_s
        yield time_s, frame


def _decode(file: OpenVideo, work: NDArray[np.uint8] | None) -> Iterator[Any]:
    codec, last = file.stream.codec_context, _SKIP
    steps = iter(lambda: _DECODE, None) if work is None else iter(work.tobytes().rstrip(bytes([_SKIP])))
    for step, packet in zip(steps, file.packets(file.stream), strict=False):
        if step != _SKIP:
            if step != last:
                codec.skip_frame = "NONREF" if step == _IF_REFERENCE else "DEFAULT"
            yield from codec.decode(packet)
        elif last != _SKIP:
            yield from codec.decode(None)
            codec.flush_buffers()
        last = step
    if last != _SKIP:
        yield from codec.decode(None)
