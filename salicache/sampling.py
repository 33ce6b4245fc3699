"""Choosing how many frames to sample, and the share of their tokens to keep, so that a video fills a budget."""

import math
import warnings
from bisect import bisect_right
from dataclasses import replace
from typing import Any

from salicache.budget import CacheSizer, TokenCounts
from salicache.errors import InputError
from salicache.families import model_geometry
from salicache.geometry import Geometry
from salicache.options import Options, resolve_options
from salicache.video import SPARSE_S, Limits, Source, SparseSamplesWarning, Video, read_video
from salicache.video.types import fit_within

LONGEST_SIDE = 1344  # frames are shrunk to this as they are decoded, unless the model looks closer
_TEXT_TOKENS = 128  # left for a question and its answer, unless the caller knows better
_LARGEST = (7680, 2160)  # and widest, since a model that counts pixels takes a longer side of a wider frame
_LEAST_KEEP = 0.1  # under this share, more frames no longer make up for what each loses
_MOST_FPS, _FEWEST_FRAMES = 2, 8  # a short clip gets that many frames, however close they lie
_READING = ("limits", "fps", "sample", "start_s", "end_s", "progress", "decoder", "device")


def fit_video(
    source: Source, model: Any, *, preset: str | Options | None = None, text_tokens: int = _TEXT_TOKENS, **settings: Any
) -> tuple[Video, Options]:
    """Read as much of a video as a budget and the model's context allow, as `--frames auto` does.

    Returns the video, and the options to give `pruning` as its `preset`. `settings` are fields of `Options`, such as
    `kv_budget`, and the arguments of `read_video` other than `frames` and `max_side`. `text_tokens` are left for the
    question and its answer. A `keep` or a preset fixes the share of tokens, so that only the frames are chosen.
    """
    geometry, reading = model_geometry(model), {name: settings.pop(name) for name in _READING if name in settings}
    options, sample = resolve_options(preset, **settings), reading.get("sample", "even")
    if type(text_tokens) is not int or text_tokens < 0:
        raise InputError(f"text_tokens is {text_tokens!r}; give a whole number, 0 or more.")
    if not (options.kv_budget or options.token_budget or geometry.context):
        raise InputError("The model's config states no context; give kv_budget or token_budget.")
    # A caller may count no text in its budget, but a question still needs its place in the context.
    options = options.within(max(0, geometry.context - max(0, _TEXT_TOKENS - text_tokens)))
    is_free = preset is None and settings.get("keep") is None
    element_bytes = getattr(getattr(model, "dtype", None), "itemsize", 2)
    sizer = CacheSizer(geometry, options, element_bytes, answer_tokens=text_tokens + options.reserve_tokens)
    sizer.fit([TokenCounts(geometry.marker_tokens(1), 1)])  # refuses a budget that holds no frame at all

    first = glance(source, 1, **reading)
    length_s, span = first.duration_s - (reading.get("start_s") or 0), geometry.frames_per_token
    most_bytes = (reading.get("limits") or Limits()).max_decoded_bytes or math.inf

    def all_tokens(frames: int) -> int:
        return geometry.groups(frames) * geometry.tokens_per_frame(first.width, first.height, frames)

    def overflows(frames: int, keep: float) -> bool:
        groups, size = geometry.groups(frames), fit_within(first.width, first.height, _longest_side(geometry, frames))
        counts = TokenCounts(
            geometry.marker_tokens(groups, [first.duration_s] * groups), int(keep * all_tokens(frames))
        )
        return not sizer.allows([counts]) or frames * math.prod(size) * 3 > most_bytes

    def most_frames(keep: float, fps: float) -> int:
        counts = range(span, max(math.ceil(length_s * fps), _FEWEST_FRAMES) + span, span)
        return span * max(1, bisect_right(counts, False, key=lambda frames: overflows(frames, keep)))

    frames = most_frames(Options.keep if is_free else options.keep, _MOST_FPS)
    if is_free and sample == "even":  # a scan finds the events itself, so it needs no closer samples
        frames = max(frames, most_frames(_LEAST_KEEP, 1 / SPARSE_S))
    video = read_for(geometry, source, frames, **reading)
    if not is_free:
        return video, options
    # The markers are left out, since those of skipped frames will go. `pruning` then holds the video to the budget.
    tokens = all_tokens(len(video.frames) * (span if video.scattered else 1))
    return video, replace(options, keep=sizer.fit([TokenCounts(0, tokens)])[0].visual / tokens)


def glance(source: Source, frames: int, **reading: Any) -> Video:
    """Tiny, evenly spaced frames, which tell a video's size and length, and whether it can be read."""
    reading |= {"sample": "even", "device": None}
    with warnings.catch_warnings(action="ignore", category=SparseSamplesWarning):
        return read_video(source, frames, max_side=16, **reading)


def read_for(geometry: Geometry, source: Source, frames: int, **reading: Any) -> Video:
    """`read_video` for a model's `frames`, as large as it can use. One that a scan chose fills a whole group."""
    count = max(1, frames // geometry.frames_per_token) if reading.get("sample") == "change" else frames
    return read_video(source, count, max_side=_longest_side(geometry, frames), **reading)


def _longest_side(geometry: Geometry, frames: int) -> int:
    """The `max_side` that loses nothing that the model would see in a video of this many frames."""
    return max(LONGEST_SIDE, *geometry.input_size(*_LARGEST, frames))
