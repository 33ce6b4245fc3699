"""Telling a change of the scene from a change of light or a burnt-in clock. On the host, in (3, CELLS, CELLS) maps."""

import cv2
import numpy as np
from numpy.typing import NDArray

from salicache.signals.flow import CELLS

__all__ = ["CELLS", "WHOLLY_NEW", "ClockDetector", "relit", "strength"]

Cells = NDArray[np.float32]

WHOLLY_NEW = 0.15  # a cell that differs by this much, of full scale
_TICK = 0.02  # a digit is smaller than a cell, so it changes one by little
_DETAIL_TICK = 0.6  # under a change, since some digits differ by one stroke
_TICKS, _DETAIL_TICKS = (3, 0.2), (5, 0.26)  # the fewest, and their least share of all steps
# In cells: a clock is one line of text near the top or the bottom, whose slower digits lie left of those that tick.
_MARGIN, _TALLEST, _WIDEST, _SLOWER_DIGITS = CELLS // 4, 5, 12, 10
_DAMPING = 3  # brings the difference in ink between two large digits under the default threshold
_MOST_GAIN = 2.0  # light that has halved or doubled shows a different picture


class ClockDetector:
    """Finds a burnt-in clock: a small patch near an edge that changes again and again, throughout a video.

    It watches thumbnails, or with `in_detail` the levels of `detail.changes`. What it finds there is ignored
    altogether, so it asks for more ticks, and takes less of the picture beside them.
    """

    def __init__(self, in_detail: bool = False) -> None:
        self._in_detail = in_detail
        self._steps = 0
        self._ticks, self._first, self._last = np.zeros((3, CELLS, CELLS), np.int32)

    def watch(self, differences: Cells) -> None:
        """Takes (steps, CELLS, CELLS): how much each cell changed from one frame to the next."""
        if len(differences):
            ticked = differences > (_DETAIL_TICK if self._in_detail else _TICK)
            self._first = np.where(self._ticks, self._first, self._steps + ticked.argmax(0))
            self._steps += len(ticked)
            self._last = np.where(ticked.any(0), self._steps - ticked[::-1].argmax(0), self._last)
            self._ticks = self._ticks + ticked.sum(0)

    def zone(self) -> NDArray[np.bool_]:
        """The cells that a clock's digits may cover."""
        fewest, least_share = _DETAIL_TICKS if self._in_detail else _TICKS
        often = self._ticks >= max(fewest, least_share * self._steps)
        restless = often & (self._last - self._first > 0.6 * self._steps)
        zone = np.zeros((CELLS, CELLS), bool)
        words = cv2.dilate(restless.astype(np.uint8), np.ones((1, 3), np.uint8))  # joins digits across a colon
        for left, top, width, height, _ in cv2.connectedComponentsWithStats(words)[2][1:]:
            widest = min(_WIDEST, 2 * height + 3) if self._in_detail else _WIDEST  # a few digits, not a subtitle
            if height <= _TALLEST and width <= widest and (top + height <= _MARGIN or top >= CELLS - _MARGIN):
                slower = 2 * height + 1 if self._in_detail else _SLOWER_DIGITS
                zone[max(0, top - 1) : top + height + 1, max(0, left - slower) : left + width + 1] = True
        return zone


def strength(difference: Cells, zone: NDArray[np.bool_]) -> Cells:
    """How much each cell changed, from signed differences (..., 3, CELLS, CELLS).

    Where a clock is, strokes that come and go cancel over a neighbourhood, and a solid object does not.
    """
    plain: Cells = np.abs(difference).max(-3)
    if not zone.any():
        return plain
    box = (np.abs(np.arange(CELLS)[:, None] - np.arange(CELLS)) <= 1).astype(np.float32) / 3
    return np.where(zone, np.minimum(plain, np.abs(box @ difference @ box).max(-3) / _DAMPING), plain)


def relit(reference: Cells, now: Cells) -> Cells:
    """The reference in the present light: with the gain and offset in each channel that fit `now` best."""
    before, after = (cells - cells.mean((1, 2), keepdims=True) for cells in (reference, now))
    gain = ((before * after).mean((1, 2), keepdims=True) + 1e-5) / ((before**2).mean((1, 2), keepdims=True) + 1e-5)
    return np.asarray((before * gain.clip(1 / _MOST_GAIN, _MOST_GAIN) + now - after).clip(0, 1), np.float32)
