"""A decoded video, the limits on reading one, and which frames to sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from salicache.errors import LimitError, VideoError

Frame = NDArray[np.uint8]
Scaling = Callable[[int, int], tuple[int, int]]  # from the width and height that a player shows, to those wanted
_CLOCK_HZ = 1000


@dataclass(frozen=True, eq=False)
class Video:
    """Sampled frames. `width` and `height` are what a player shows, even when `frames` were shrunk."""

    frames: Any  # (frames, height, width, 3), 8-bit RGB, upright: an array, or a tensor if a device was asked for
    timestamps_s: tuple[float, ...]  # on a player's clock, which starts at 0
    width: int
    height: int
    duration_s: float  # up to the end of the range, if one was asked for
    decoder: str = "cpu"  # or "nvdec"
    packets: int = 0  # of the file, that had to go through the decoder
    scattered: bool = False  # the frames were chosen one by one, so neighbours may have nothing to do with each other
    events: tuple[int, ...] = ()  # the frames that a scan took for a change, the rarest change first

    def grouped(self, span: int) -> "Video":
        """The video for a model that gives `span` frames one set of tokens: each scattered frame fills a group."""
        if span == 1 or not self.scattered:
            return self
        order = np.arange(len(self.frames)).repeat(span).tolist()
        times_s = tuple(self.timestamps_s[index] for index in order)
        events = tuple(frame * span for frame in self.events)
        return replace(self, frames=self.frames[order], timestamps_s=times_s, scattered=False, events=events)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a reader refuses. None lifts a limit."""

    max_bytes: int | None = 16 << 30  # of the file
    max_pixels: int | None = 7680 * 4320  # of one frame
    max_duration_s: float | None = 4 * 3600
    max_frames: int | None = 2_000_000  # in the file, sampled or not
    max_decoded_bytes: int | None = 4 << 30  # of the sampled frames together
    timeout_s: float | None = 300  # checked between packets

    def check_bytes(self, name: str, size: int) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            fact = f"{name} has {size:,} bytes, past the limit of {self.max_bytes:,}"
            raise LimitError("max_bytes", fact, "trim or compress it")

    def check_pixels(self, name: str, width: int, height: int) -> None:
        if self.max_pixels is not None and width * height > self.max_pixels:
            fact = f"{name} has frames of {width}×{height}, past the limit of {self.max_pixels:,} pixels"
            raise LimitError("max_pixels", fact, "scale it down")

    def check_duration(self, name: str, duration_s: float) -> None:
        if self.max_duration_s is not None and duration_s > self.max_duration_s:
            fact = f"{name} runs for {duration_s:,.1f} s or more, past the limit of {self.max_duration_s:,g} s"
            raise LimitError("max_duration_s", fact, "trim it")

    def check_frames(self, name: str, frames: int) -> None:
        if self.max_frames is not None and frames > self.max_frames:
            raise LimitError("max_frames", f"{name} is past the limit of {self.max_frames:,} frames", "trim it")

    def check_memory(self, name: str, frames: int, width: int, height: int) -> None:
        if (most := self.max_decoded_bytes) is not None and frames * width * height * 3 > most:
            fact = f"{frames} frames of {name} at {width}×{height} are past the limit of {most:,} decoded bytes"
            raise LimitError("max_decoded_bytes", fact, "ask for fewer or smaller frames")


@dataclass(frozen=True)
class TimeRange:
    """A range of a video's time."""

    start_s: float = 0.0
    end_s: float = math.inf

    def __post_init__(self) -> None:
        if not (isinstance(self.start_s, Real) and isinstance(self.end_s, Real)):
            raise VideoError(f"The range is from {self.start_s!r} to {self.end_s!r}; give numbers of seconds.")
        if not 0 <= self.start_s < self.end_s:
            raise VideoError(
                f"The range is from {self.start_s:g} s to {self.end_s:g} s; start at 0 or later, and before the end."
            )

    def length_s(self, video_end_s: float) -> float:
        return min(video_end_s, self.end_s) - self.start_s

    def within(self, name: str, times_s: NDArray[np.float64], video_end_s: float) -> NDArray[np.float64]:
        """Of the ascending times of frames, those that are on screen during the span."""
        first = max(0, int(np.searchsorted(times_s, self.start_s + 1e-6)) - 1) if self.start_s else 0
        inside = times_s[first : np.searchsorted(times_s, self.end_s - 1e-6)]
        if not len(inside) or (self.start_s and self.start_s >= video_end_s):
            raise VideoError(f"{name} has no frame in that range; it ends at {video_end_s:,.1f} s.")
        return inside


def sample_indices(times_s: NDArray[np.floating], end_s: float, count: int) -> list[int]:
    """Distinct frames, each on screen at the middle of one of `count` equal spans, since clips open on black."""
    total = len(times_s)
    if count >= total:
        return list(range(total))
    steps = np.arange(count)
    middles = times_s[0] + (steps + 0.5) * (end_s - times_s[0]) / count
    shown = np.searchsorted(times_s, middles + 1e-9, side="right") - 1
    # A frame that is held for long would be picked twice; later picks move on, as far as the end allows.
    return [int(index) for index in np.minimum(np.maximum.accumulate(shown - steps), total - count) + steps]


def on_clock(times_s: Sequence[float]) -> dict[str, Any]:
    """A processor's metadata for frames at these times, which it computes as index / fps, however uneven they are."""
    ticks = [round(time_s * _CLOCK_HZ) for time_s in times_s]
    gap = (ticks[-1] - ticks[0]) / (len(ticks) - 1) if ticks[-1] > ticks[0] else _CLOCK_HZ
    # Qwen2.5-VL takes the frames' spacing from their number and the total.
    return {"total_num_frames": round(gap * len(ticks)), "fps": _CLOCK_HZ, "frames_indices": ticks}


def fit_within(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
    return max(1, round(width * scale)), max(1, round(height * scale))


def on_white(rgba: Frame) -> Frame:
    """An RGBA picture as it looks on a white page. The colour under a transparent pixel means nothing."""
    ink, alpha = cv2.cvtColor(255 - rgba, cv2.COLOR_RGBA2RGB), cv2.cvtColor(rgba[..., 3], cv2.COLOR_GRAY2RGB)
    return 255 - np.asarray(cv2.multiply(ink, alpha, scale=1 / 255), np.uint8)


def resized(frame: Frame, size: tuple[int, int]) -> Frame:
    if frame.shape[1::-1] == size:
        return frame
    return np.asarray(cv2.resize(frame, size, interpolation=cv2.INTER_AREA), np.uint8)
