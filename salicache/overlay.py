"""Draws what is kept, merged and skipped over a video's frames."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from salicache.errors import InputError
from salicache.geometry import Geometry, Grid
from salicache.planning import Plan
from salicache.video.types import Frame, Video, fit_within, resized

_SHEETS = {".png", ".jpg", ".jpeg"}
_CODECS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}
_CAPTION, _GAP = 22, 4
_MERGED = np.array([25, 45, 110])
_FRAMES_A_SECOND = 2


def check_target(target: Path, source: Path) -> None:
    if target.suffix.lower() not in _SHEETS | _CODECS.keys():
        raise InputError(f"--overlay {str(target)!r} must end in one of {', '.join([*sorted(_SHEETS), *_CODECS])}.")
    try:
        if not target.parent.is_dir():
            raise InputError(f"--overlay {str(target)!r} is in a folder that does not exist; create it first.")
        if target.exists() and source.exists() and target.samefile(source):
            raise InputError(f"--overlay {str(target)!r} is the video itself; choose another name.")
    except OSError as error:
        raise InputError(f"Cannot use {error.filename!r} ({error.strerror}); check the path.") from None


def write_overlay(
    target: Path, video: Video, plan: Plan, geometry: Geometry, merged: bool, indices: np.ndarray | None = None
) -> None:
    """Draw a selection's `indices`, or else each frame's quota of its weightiest patches.

    The file appears whole or not at all.
    """
    sheet = target.suffix.lower() in _SHEETS
    width, height = video.frames.shape[2:0:-1]
    scale = (320 if sheet else 640) / max(width, height)
    size = (max(2, round(width * scale / 2) * 2), max(2, round(height * scale / 2) * 2))
    panels, grids, span = [], plan.grids, geometry.frames_per_token  # of a group of frames, the first is drawn
    for frame, time_s, quota, kept in zip(
        video.frames[::span], video.timestamps_s[::span], plan.quotas, _kept(plan, indices), strict=True
    ):
        picture = _shaded(resized(frame, size), _cells(kept, grids) if quota else None, geometry)
        state = f"{kept.sum()} of {len(kept)} {'planned' if indices is None else 'kept'}" if quota else "skipped"
        panels.append(np.vstack([picture, _caption(f"{time_s:.2f} s  {state}", size[0])]))
    partial = target.with_name(f".salicache-{os.getpid()}{target.suffix}")
    try:
        if sheet:
            legend = f"clear: kept    blue: {'merged' if merged else 'dropped'}    grey: not encoded"
            partial.write_bytes(cv2.imencode(target.suffix, _sheet(panels, legend)[..., ::-1])[1].tobytes())
        else:
            _encode(partial, panels)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write --overlay {str(target)!r} ({error.strerror}); choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)


def _kept(plan: Plan, indices: np.ndarray | None) -> np.ndarray:
    """1 or 0 for (frames, tokens a frame). A token that stands in a skipped frame is drawn where it came from."""
    if indices is None:
        ranks = np.argsort(-plan.weights, kind="stable").argsort()
        return np.asarray(ranks < np.array(plan.quotas)[:, None], np.uint8)
    kept = np.zeros(plan.weights.shape, np.uint8)
    kept.flat[plan.origins(indices)] = 1
    return kept


def _cells(chosen: np.ndarray, grids: Sequence[Grid]) -> np.ndarray:
    """Maps a frame's values by token onto the finest of its grids."""
    grid = grids[-1]
    if not (grid.rows and grid.columns):
        return chosen[: grids[0].tokens].reshape(grids[0].rows, -1)
    return chosen[-grid.tokens :].reshape(grid.rows, -1)[:, : grid.columns]


def _shaded(frame: Frame, cells: np.ndarray | None, geometry: Geometry) -> Frame:
    picture = (frame.mean(-1, keepdims=True) * 0.45).repeat(3, -1).astype(np.uint8)
    if cells is not None:
        left, top, right, bottom = geometry.view(frame.shape[1], frame.shape[0])
        seen = frame[top:bottom, left:right]
        kept = cv2.resize(np.ascontiguousarray(cells), seen.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        picture[top:bottom, left:right] = np.where(kept[..., None], seen, 0.35 * seen + 0.65 * _MERGED)
    return np.asarray(picture, np.uint8)


def _caption(text: str, width: int) -> Frame:
    strip = np.full((_CAPTION, width, 3), 24, np.uint8)
    cv2.putText(strip, text, (4, 15), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (235, 235, 235), 1, cv2.LINE_AA)
    return strip


def _sheet(panels: list[Frame], legend: str) -> Frame:
    height, width = (edge + _GAP for edge in panels[0].shape[:2])
    columns = min(len(panels), max(4, math.ceil(math.sqrt(len(panels) / 2))))
    sheet = np.full((math.ceil(len(panels) / columns) * height, columns * width - _GAP, 3), 24, np.uint8)
    for index, panel in enumerate(panels):
        top, left = index // columns * height, index % columns * width
        sheet[top : top + height - _GAP, left : left + width - _GAP] = panel
    sheet = np.vstack([sheet, _caption(legend, sheet.shape[1])])
    return resized(sheet, fit_within(sheet.shape[1], sheet.shape[0], 16_000))


def _encode(target: Path, panels: list[Frame]) -> None:
    import av

    (codec, pixel_format), (height, width, _) = _CODECS[target.suffix.lower()], panels[0].shape
    with target.open("wb") as file, av.open(file, "w", format=target.suffix.lower()[1:]) as container:
        stream = container.add_stream(codec, _FRAMES_A_SECOND, width=width, height=height, pix_fmt=pixel_format)
        assert isinstance(stream, av.VideoStream)
        for panel in panels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(panel, format="rgb24")))
        container.mux(stream.encode())
