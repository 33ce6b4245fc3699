"""How a decoded frame becomes what a player shows: its size, its turn and its colours."""

from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from salicache.video.container import OpenVideo
from salicache.video.types import Frame, Scaling, on_white, resized


class RgbConverter:
    """Makes frames like the first upright RGB, and scales them in the same pass."""

    def __init__(self, file: OpenVideo, first: Any, scaling: Scaling) -> None:
        width = max(1, round(first.width * (file.stream.sample_aspect_ratio or 1)))
        file.limits.check_pixels(file.name, width, first.height)
        shown: tuple[int, int] = (first.height, width) if turns(first) % 2 else (width, first.height)
        self.width, self.height = shown
        self.size = scaling(self.width, self.height)
        self.is_mirrored, self._reformatter = _is_mirrored(first), VideoReformatter()

    def rgb(self, frame: Any) -> Frame:
        quarters = turns(frame)
        width, height = self.size[::-1] if quarters % 2 else self.size
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            rgba: Any = self._reformatter.reformat(frame, format="rgba", threads=1).to_ndarray()
            pixels: Any = resized(on_white(rgba), (width, height))
        else:
            scaled = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
            pixels = scaled.to_ndarray()
        # FFmpeg reports a mirror image's angle as half a turn less the true one.
        upright: Frame = np.rot90(pixels, 2 - quarters)[:, ::-1] if self.is_mirrored else np.rot90(pixels, quarters)
        return upright


def turns(frame: Any) -> int:
    """Quarter turns anticlockwise that make the frame upright."""
    return int(round(frame.rotation / 90) % 4)


def _is_mirrored(frame: Any) -> bool:
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # side data that PyAV has no name for
        return False
    return matrix is not None and bool(np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0)
