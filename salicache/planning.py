"""Stage 1, from pixels alone: which frames to encode, how many tokens each gets, and a weight for each patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from salicache.budget import CacheSizer, TokenCounts
from salicache.errors import InputError
from salicache.families import model_geometry
from salicache.geometry import Geometry, Grid
from salicache.options import Options, resolve_options
from salicache.signals import DETAIL, SIGNALS, Signals, measure
from salicache.signals.arrays import table
from salicache.signals.repeats import RepeatFilter
from salicache.video.types import Video

_STRONGEST_SIGNAL = 4.0  # in means of the video, so that one flash cannot take every token
_FEW_TOKENS = 4
_OF_EVENTS = ("appearance", DETAIL)  # the signals that `_rare` applies to
_RARE_TO_COMMON, _NEAR_FRAMES = (2, 4), 7  # the events as large in one place, within this many frames on each side


@dataclass(frozen=True, eq=False)
class Plan:
    """Each frame's quota of tokens and each patch's weight. Selection may move tokens between neighbouring frames.

    Where a token spans several frames, as on Qwen-VL, each entry is of one such group.
    """

    quotas: tuple[int, ...]  # of each frame; 0 for a frame that skips the vision tower
    weights: NDArray[np.float32]  # (frames, tokens a frame), above 0
    grids: tuple[Grid, ...] = ()
    hidden: int | None = None  # as in `Geometry`
    thumbnails: NDArray[np.float32] | None = None  # (frames, 3, size, size), for a partial tower

    @property
    def tokens_before(self) -> int:
        return int(self.weights.size)

    @property
    def tokens_after(self) -> int:
        return sum(self.quotas)

    @property
    def encoded_frames(self) -> tuple[int, ...]:
        return tuple(frame for frame, kept in enumerate(self.quotas) if kept)

    def shares_end(self, options: Options) -> bool:
        """Whether some tokens of the frame that stands for a still ending take places in the last frame."""
        last = self.encoded_frames[-1]
        # With only a few tokens a frame, the last frames may have none for want of budget, not because they repeat.
        return options.attention_prior and last < len(self.quotas) - 1 and self.quotas[last] >= _FEW_TOKENS

    def origins(self, indices: Any) -> Any:
        """A selection's indices, as an array or a tensor, with the tokens that moved to the last frame put back."""
        tokens = self.weights.shape[1]
        return (indices // tokens).clip(max=self.encoded_frames[-1]) * tokens + indices % tokens

    def labelled_frames(self, options: Options) -> list[int]:
        """The frames whose markers stay in the prompt: the first, and those that hold tokens."""
        return sorted({0, *self.encoded_frames, *[len(self.quotas) - 1] * self.shares_end(options)})

    def limited(self, tokens: int) -> "Plan":
        """The same plan with at most this many tokens."""
        if tokens < 1:
            raise InputError(f"A video cannot be cut to {tokens} tokens; allow at least 1.")
        if tokens >= self.tokens_after:
            return self
        return replace(self, quotas=apportion(tokens, self.quotas, self.quotas))


def plan_video(
    pixels: Any,
    model: Any,
    options: str | Options | None = None,
    *,
    max_tokens: int | None = None,
    grids: Sequence[Grid] | None = None,
    **changes: Any,
) -> Plan:
    """Plan one video for a model (anything that `model_geometry` takes).

    `pixels` are 8-bit RGB frames (frames, h, w, 3), or the model's processor's output (frames, 3, h, w) as an array
    or as a tensor, whose device does the work. `max_tokens` is a second ceiling on visual tokens, beside `keep`;
    budgets, which count text too, are applied by `pruning`. A tiling model needs `grids` with processed pixels.
    """
    geometry, options = model_geometry(model), resolve_options(options, **changes)
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; allow at least 1.")
    pixels = _checked(pixels.grouped(geometry.frames_per_token) if isinstance(pixels, Video) else pixels)
    if grids is None:
        height, width = pixels.shape[1:3] if pixels.shape[-1] == 3 else pixels.shape[2:]
        grids = geometry.grids(width, height, len(pixels))
    signals = measure(pixels, geometry, [name for name, _ in options.signals])

    span, tokens = geometry.frames_per_token, sum(grid.tokens for grid in grids)
    frames = geometry.groups(len(pixels))
    ceiling = min(options.ceiling(frames * tokens), max_tokens or frames * tokens)
    whole = TokenCounts(geometry.marker_tokens(frames), frames * tokens)
    has_room = ceiling == whole.visual and CacheSizer(geometry, options).allows([whole])
    encoded, novelty = filter_frames(signals, 0 if has_room else options.skip_threshold, span)
    weights = patch_weights(signals, geometry, grids, options, encoded)
    if span > 1:
        weights = np.maximum.reduceat(weights, np.arange(0, len(weights), span))

    stands_for = np.diff([*encoded, frames]) ** 0.25
    emphasis = stands_for * (_end_prior(len(encoded)) if options.attention_prior else 1)
    weights[encoded] *= emphasis[:, None]
    demand = np.zeros(frames)
    demand[encoded] = emphasis * (1 + options.novelty * novelty)
    quotas = apportion(min(ceiling, len(encoded) * tokens), demand, np.full(frames, tokens))
    return Plan(quotas, weights, tuple(grids), geometry.hidden, signals.colour if options.partial_tower else None)


def filter_frames(signals: Signals, threshold: float, span: int = 1) -> tuple[list[int], NDArray[np.float64]]:
    """The groups of `span` frames to encode, and the share of each that is new."""
    shares = np.append(np.nan, RepeatFilter(threshold).novelty(signals))
    shares = np.fmax.reduceat(shares, np.arange(0, len(shares), span))[1:]
    new = np.flatnonzero(~np.isnan(shares))
    # The first frame is all new, but is often a fade or a title, so it counts as an average one.
    return [0, *(new + 1).tolist()], np.array([shares[new].mean() if len(new) else 1.0, *shares[new]])


def patch_weights(
    signals: Signals, geometry: Geometry, grids: Sequence[Grid], options: Options, encoded: Sequence[int] = (0,)
) -> NDArray[np.float32]:
    """(frames, tokens a frame), 1 or more. Changed text also weighs in the `encoded` frame that shows its old value."""
    frames, _, cells, _ = signals.drift.shape
    maps = {name: _rare(each) if name in _OF_EVENTS else each for name, each in signals.maps.items()}
    starts = np.array(encoded) * geometry.frames_per_token
    maps[DETAIL][starts[:-1]] = np.maximum(maps[DETAIL][starts[:-1]], np.maximum.reduceat(maps[DETAIL], starts)[1:])
    parts = []
    for grid in grids:
        weights = np.ones((frames, grid.rows, grid.columns + grid.newline), np.float32)
        for name, gain in options.signals if grid.rows and grid.columns else ():
            down, across = (table(weights, "area", cells, size) for size in (grid.rows, grid.columns))
            level = down @ maps[name] @ across.T
            if name == DETAIL:  # a word is smaller than a patch, and counts as if it filled it
                relative = np.minimum(level * (cells**2 / grid.tokens), 1)
            else:
                relative = level / (level.mean() + SIGNALS[name][1])
            weights[..., : grid.columns] += gain * np.minimum(relative, _STRONGEST_SIGNAL)
        if options.attention_prior:
            weights[..., -1] *= geometry.row_end_weight
        parts.append(weights.reshape(frames, -1))
    return np.concatenate(parts, 1)


def _rare(level: NDArray[np.float32]) -> NDArray[np.float32]:
    """A signal of events, turned down in a place that has one in frame after frame, such as a flashing advert."""
    sums = np.cumsum(np.pad(level, ((_NEAR_FRAMES + 1, _NEAR_FRAMES), (0, 0), (0, 0))), 0, dtype=float)
    events = (sums[2 * _NEAR_FRAMES + 1 :] - sums[: len(level)]) / level.clip(1e-6)
    return np.asarray(level * np.interp(events, _RARE_TO_COMMON, (1, 0)), np.float32)


def apportion(total: int, demand: ArrayLike, caps: ArrayLike) -> tuple[int, ...]:
    """Whole shares of `total` in proportion to `demand`, none above its cap; `total` must fit under the caps."""
    wanted, most = np.asarray(demand, float), np.asarray(caps, int)
    full = np.zeros(len(wanted), bool)
    while True:
        free = np.where(full, 0, wanted)
        exact = free * (total - most[full].sum()) / (free.sum() or 1)
        if not (exact > most).any():
            break
        full |= exact > most
    # Rounding the running sum spreads a few tokens over the whole video, not over its start.
    shares = np.diff(np.floor(np.cumsum(exact) + 0.5 + 1e-7), prepend=0)
    return tuple(int(share) for share in np.where(full, most, shares))


def _end_prior(frames: int) -> NDArray[np.float64]:
    """A weight for each frame, higher at a video's two ends, where a language model attends most."""
    from_start = 0.15 ** np.arange(frames)
    return np.asarray(1 + from_start + from_start[::-1])


def _checked(pixels: Any) -> Any:
    pixels = getattr(pixels, "frames", pixels)
    if not hasattr(pixels, "is_floating_point"):
        pixels = np.asarray(pixels)
    elif not pixels.is_floating_point():
        pixels = pixels.cpu().numpy()
    shape = tuple(pixels.shape)
    is_array = isinstance(pixels, np.ndarray)
    raw = is_array and pixels.dtype == np.uint8 and shape[-1:] == (3,)
    processed = (not is_array or pixels.dtype.kind == "f") and shape[1:2] == (3,)
    if len(shape) != 4 or 0 in shape or not (raw or processed):
        raise InputError(
            f"The frames have shape {shape} and type {pixels.dtype}; give uint8 RGB as (frames, height, width, 3), "
            "or a processor's floats as (frames, 3, height, width)."
        )
    return pixels
