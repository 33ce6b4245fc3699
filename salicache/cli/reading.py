"""The options with which the commands read a video."""

import functools
import re
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from salicache.cli import common
from salicache.errors import InputError, LimitError
from salicache.geometry import Geometry
from salicache.options import Options, resolve_options

if TYPE_CHECKING:
    from salicache.video import Video

_PROGRESS_EVERY_S = 2
_ARGUMENTS = ("sample", "start_s", "end_s", "fps")  # of `read_video`, each set by one flag


def _seconds(context: click.Context, parameter: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    if not re.fullmatch(r"[0-9]{1,12}(:[0-5]?[0-9]){0,2}(\.[0-9]+)?", value):
        raise click.BadParameter(f"{value!r} is not a time; give seconds, MM:SS or H:MM:SS.")
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(value.split(":"))))


def _frames(context: click.Context, parameter: click.Parameter, value: str) -> int | None:
    if value != "auto" and not re.fullmatch(r"0*[1-9][0-9]{0,11}", value):
        raise click.BadParameter(f"{value!r} is not a number of frames; give 1 or more, or auto.")
    return None if value == "auto" else int(value)


_TIME: dict[str, Any] = {"metavar": "TIME", "callback": _seconds}
_SIZE: dict[str, Any] = {"metavar": "SIZE", "callback": common.size}
_COUNT: dict[str, Any] = {"type": click.IntRange(1)}
# By the field of `Limits` that each sets.
_LIMITS = {
    "max_duration_s": ("--max-duration", _TIME, "Longest video or range.  [default: 4:00:00]"),
    "max_bytes": ("--max-size", _SIZE, "Largest file.  [default: 16GiB]"),
    "max_frames": ("--max-file-frames", _COUNT, "Most frames in the video or range.  [default: 2000000]"),
    "max_pixels": ("--max-pixels", _COUNT, "Most pixels in a frame.  [default: 7680 x 4320]"),
    "max_decoded_bytes": ("--max-decoded", _SIZE, "Most memory for the sampled frames.  [default: 4GiB]"),
    "timeout_s": ("--timeout", _TIME, "Longest time to read.  [default: 5:00; none with change or auto]"),
}


@dataclass(frozen=True)
class VideoReader:
    """The flags that say which frames to read."""

    frames: int | None  # None for as many as fit
    arguments: dict[str, Any]  # those of `read_video` that were given

    def read(
        self, path: str, geometry: Geometry, chosen: Mapping[str, Any], text_tokens: int = 0
    ) -> tuple["Video", Options, list[str]]:
        """The video, the options to prune it with, and the codes of any warnings. `chosen` go to `resolve_options`."""
        from salicache.sampling import fit_video, read_for
        from salicache.video import SparseSamplesWarning

        self._check_fps(path)
        reading: dict[str, Any] = self.arguments | {"progress": _Progress()}
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            if self.frames is None:
                video, options = fit_video(path, geometry, text_tokens=text_tokens, **chosen, **reading)
            else:
                video, options = read_for(geometry, path, self.frames, **reading), resolve_options(**chosen)
        for warning in caught:
            common.progress(f"Warning: {warning.message}")
        codes = ["samples_sparse" for warning in caught if warning.category is SparseSamplesWarning]
        return video.grouped(geometry.frames_per_token), options, codes

    def check(self, path: str) -> None:
        """Refuses a video that cannot be read, as cheaply as that can be told."""
        from salicache.sampling import glance

        self._check_fps(path)
        glance(path, self.frames or 1, **self.arguments)

    def _check_fps(self, path: str) -> None:
        from salicache.video.images import is_video_file

        if "fps" in self.arguments and is_video_file(path):
            raise InputError(f"--fps times a folder of images, and {path!r} has its own clock; use --frames instead.")


class _Progress:
    def __init__(self) -> None:
        self._due_s = 0.0

    def __call__(self, share: float) -> None:
        if share == 1 or time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + _PROGRESS_EVERY_S
            common.progress(f"Scanning for changes: {share:.0%}")


def reader_options(default_frames: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A decorator that adds the flags for reading a video, and gives the command one `reader` in their place."""
    return common.together(
        click.option(
            "--frames",
            metavar="N|auto",
            callback=_frames,
            default=str(default_frames),
            help="The most frames to sample. auto chooses them, and the share kept, to fill the budget or context.",
        ),
        click.option(
            "--sample",
            type=click.Choice(["even", "change"]),
            default="even",
            help="Evenly in time, or where a scan of the whole video finds that the picture changes.",
        ),
        click.option("--start", "start_s", **_TIME, help="Read from this time: seconds, MM:SS or H:MM:SS."),
        click.option("--end", "end_s", **_TIME, help="Read up to this time."),
        click.option("--fps", type=float, help="The frame rate of a folder of images.  [default: 1]"),
        *(click.option(flag, name, **kind, help=text) for name, (flag, kind, text) in _LIMITS.items()),
        _with_reader,
    )


def _with_reader(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_reader(frames: int | None, **given: Any) -> None:
        from salicache.video import Limits

        limits = {name: value for name in _LIMITS if (value := given.pop(name)) is not None}
        arguments = {name: value for name in _ARGUMENTS if (value := given.pop(name)) is not None}
        if arguments["sample"] == "change" or frames is None:
            limits.setdefault("timeout_s", None)
        try:
            command(reader=VideoReader(frames, arguments | {"limits": Limits(**limits)}), **given)
        except LimitError as error:
            part = ", or read a part with --start and --end" if error.limit in ("max_duration_s", "max_frames") else ""
            raise InputError(f"{error.fact}; raise {_LIMITS[error.limit][0]}{part}.") from None

    return with_reader
