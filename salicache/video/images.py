"""Frames that come one by one: a folder of images, one image, an array or a list."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from salicache.errors import VideoError
from salicache.video.change_sampling import LOOK_S
from salicache.video.types import Frame, Limits, Scaling, TimeRange, Video, on_white, resized

_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")


def is_video_file(source: Any) -> TypeGuard[str | os.PathLike[str] | bytes]:
    """Whether a source is a video's path or bytes, and not images."""
    if isinstance(source, str | os.PathLike):
        return not (os.path.isdir(source) or Path(source).suffix.lower() in _SUFFIXES)  # noqa: PTH112
    return isinstance(source, bytes)


class ImageSequence:
    """Images that are shown `fps` to a second, read as a `VideoFile` is. Each is loaded only when it is asked for."""

    def __init__(self, source: Any, limits: Limits, span: TimeRange, fps: float) -> None:
        self._limits, self._fps = limits, fps
        self._items: Any = source
        self.name = "The array of frames"
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            self.name = repr(str(path))
            try:
                self._items = sorted(filter(_is_image, path.iterdir()), key=_natural) if path.is_dir() else [path]
            except OSError as error:
                raise VideoError(f"Cannot open {self.name} ({error.strerror}); check the path.") from None
        elif not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
            raise VideoError(f"A {type(source).__name__} is not a video; give a path, bytes, or an array of frames.")
        elif getattr(source, "ndim", 0) == 3 and source.shape[-1] in (3, 4):
            self._items = [source]
        if not len(self._items):
            raise VideoError(f"{self.name} holds no images; give at least one ({', '.join(sorted(_SUFFIXES))}).")
        limits.check_frames(self.name, len(self._items))
        length_s = len(self._items) / fps
        limits.check_duration(self.name, span.length_s(length_s))
        self.shown_s = span.within(self.name, np.arange(len(self._items)) / fps, length_s)
        self.end_s = min(length_s, span.end_s)

    def looks(self) -> Iterator[tuple[float, Frame]]:
        """A time and a picture every `LOOK_S`, for a scan."""
        return ((time_s, self._at(time_s)) for time_s in self.shown_s[:: max(1, int(LOOK_S * self._fps))])

    def read(self, chosen: Sequence[int], scaling: Scaling) -> Video:
        """The images at these indices of `shown_s`, all as large as the first."""
        times_s = self.shown_s[chosen].tolist()
        first = self._at(times_s[0])
        height, width = first.shape[:2]
        size = scaling(width, height)
        self._limits.check_memory(self.name, len(chosen), *size)
        pixels = np.stack([resized(first, size), *(resized(self._at(time_s), size) for time_s in times_s[1:])])
        return Video(pixels, tuple(times_s), width, height, self.end_s)

    def stream(self, scaling: Scaling) -> Iterator[tuple[float, Frame]]:
        """Every image with its time, all as large as the first."""
        size = None
        for time_s in self.shown_s.tolist():
            image = self._at(time_s)
            size = size or scaling(image.shape[1], image.shape[0])
            yield time_s, resized(image, size)

    def _at(self, time_s: float) -> Frame:
        item = self._items[round(time_s * self._fps)]
        frame = as_rgb(self._load(item) if isinstance(item, Path) else item)
        self._limits.check_pixels(self.name, frame.shape[1], frame.shape[0])
        return frame

    def _load(self, path: Path) -> Any:
        from PIL import Image, ImageOps

        try:
            with (
                warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
                Image.open(path, formats=_FORMATS) as image,
            ):
                self._limits.check_pixels(repr(str(path)), *image.size)
                if len(self._items) == 1 and image.format != "MPO" and getattr(image, "is_animated", False):
                    raise VideoError(f"{str(path)!r} holds several pictures; convert it to MP4, GIF or a folder.")
                upright = ImageOps.exif_transpose(image)
                return np.asarray(upright) if upright.mode.startswith("I;16") else as_rgb(upright)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise VideoError(f"Cannot read the image {str(path)!r} ({error}); replace or remove it.") from None


def as_rgb(image: Any) -> Frame:
    """A PIL image, or a grey, RGB or RGBA array (channels last or first; floats from 0 to 1), as 8-bit RGB."""
    if hasattr(image, "convert"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    array = np.asarray(image)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[-1] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[-1] not in (1, 3, 4) or not array.size or array.dtype.kind not in "uif":
        raise VideoError(f"A frame has shape {array.shape} and type {array.dtype}; give (height, width, 3) numbers.")
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype != np.uint8:
        top = 1 if array.dtype.kind == "f" else 255
        if not (array.min() >= 0 and array.max() <= top):
            raise VideoError(f"A {array.dtype} frame has values outside 0 to {top}; give 8-bit RGB, not normalised.")
        array = np.rint(array * (255 / top))
    pixels = np.ascontiguousarray(array.repeat(3, -1) if array.shape[-1] == 1 else array, np.uint8)
    return on_white(pixels) if pixels.shape[-1] == 4 else pixels


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and path.is_file()


def _natural(path: Path) -> list[int | str]:
    """Sorts frame2 before frame10."""
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", path.name))]
