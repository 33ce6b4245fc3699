"""Video in: files, bytes, folders of images and arrays become RGB frames with true timestamps."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from salicache.errors import InputError, VideoError
from salicache.video.change_sampling import ChangeSampler
from salicache.video.images import ImageSequence, is_video_file
from salicache.video.types import Frame, Limits, TimeRange, Video, fit_within, sample_indices

__all__ = ["Limits", "Video", "iter_frames", "read_video"]

Source = str | os.PathLike[str] | bytes | Frame | Sequence[Any]
SAMPLES = ("even", "change")
SPARSE_S = 2  # a person can cross the picture in this time


class SparseSamplesWarning(UserWarning):
    """Even samples lie so far apart that an event can fall between two."""


def read_video(
    source: Source,
    frames: int = 32,
    *,
    limits: Limits | None = None,
    max_side: int | None = None,
    fps: float = 1.0,
    sample: str = "even",
    start_s: float | None = None,
    end_s: float | None = None,
    progress: Callable[[float], None] | None = None,
    decoder: str = "auto",
    device: Any = None,
) -> Video:
    """Decode up to `frames` frames from `start_s` to `end_s`; a shorter video gives all it has.

    `source` is a file, a file's bytes, a folder of images, or RGB images in an array or a list. `max_side` shrinks
    the frames as they are decoded. `fps` times the images and arrays, which have no clock of their own.
    `sample` is "even" in time, or "change", which scans the video and calls `progress` with the share that is done.
    `decoder` is "auto", which is NVDEC where that can be used, or "cpu". With a torch `device`, the frames are a
    tensor on it.
    """
    if isinstance(frames, bool) or not isinstance(frames, int | np.integer) or frames < 1:
        raise InputError(f"frames is {frames!r}; give a whole number, 1 or more, or let salicache.fit_video choose.")
    if sample not in SAMPLES:
        raise InputError(f"sample is {sample!r}; give {' or '.join(SAMPLES)}.")
    if decoder not in ("auto", "cpu"):
        raise InputError(f"decoder is {decoder!r}; give auto or cpu.")
    _check(fps, max_side)
    limits, progress = limits or Limits(), progress or (lambda share: None)
    if device is not None:
        from salicache.tensors import usable_device

        device = usable_device(device)
    span = TimeRange(0.0 if start_s is None else start_s, math.inf if end_s is None else end_s)
    if is_video_file(source):
        from salicache.video.decoding import VideoFile

        reader: VideoFile | ImageSequence = VideoFile(source, limits, span, decoder == "auto", device is not None)
    else:
        reader = ImageSequence(source, limits, span, fps)

    if sample == "change" and frames < len(reader.shown_s):
        changes = ChangeSampler()
        for time_s, picture in reader.looks():
            changes.look(time_s, picture)
            progress((time_s - reader.shown_s[0]) / (reader.end_s - reader.shown_s[0]))
        progress(1.0)
        chosen, events = changes.choose(reader.shown_s, reader.end_s, int(frames))
    else:
        chosen, events = sample_indices(reader.shown_s, reader.end_s, int(frames)), ()
    video = reader.read(chosen, partial(fit_within, max_side=max_side))
    video = replace(video, scattered=sample == "change", events=tuple(at for at in events if at < len(video.frames)))
    if sample == "even" and (gap_s := sparse_gap_s(video, frames, span.start_s)):
        message = f"The samples are {gap_s:,.1f} s apart, so a shorter event can be missed"
        warnings.warn(f'{message}; sample="change" (--sample change) looks for events.', SparseSamplesWarning, 2)
    if device is None:
        return video
    import torch

    return replace(video, frames=torch.as_tensor(video.frames, device=device))


def sparse_gap_s(video: Video, frames: int, start_s: float = 0.0) -> float:
    """How far apart even samples are, if an event can fall between two; otherwise 0. `frames` were asked for."""
    gap_s = (video.duration_s - start_s) / frames
    return gap_s if len(video.frames) == frames and gap_s > SPARSE_S else 0.0


def iter_frames(
    source: Source, fps: float = 1.0, *, limits: Limits | None = None, max_side: int | None = None
) -> Iterator[tuple[float, Frame]]:
    """Yield (seconds, RGB frame) about `fps` times a second of video, holding one frame at a time.

    Images and arrays are all yielded, 1 / `fps` apart. Only the limit on pixels applies unless `limits` is given.
    """
    limits = limits or Limits(max_bytes=None, max_duration_s=None, max_frames=None, timeout_s=None)
    _check(fps, max_side)
    scaling = partial(fit_within, max_side=max_side)
    if is_video_file(source):
        from salicache.video import decoding

        yield from decoding.stream(source, fps, limits, scaling)
    else:
        yield from ImageSequence(source, limits, TimeRange(), fps).stream(scaling)


def _check(fps: float, max_side: int | None) -> None:
    if not (isinstance(fps, Real) and 0 < fps < math.inf):
        raise VideoError(f"fps is {fps!r}; give a number above 0.")
    if max_side is not None and not (isinstance(max_side, Real) and max_side >= 1):
        raise VideoError(f"max_side is {max_side!r}; give a number of pixels, 1 or more.")
