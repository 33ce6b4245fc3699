"""What a video costs, whole or cut to a number of tokens. No I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import salicache
from serving.config import VideoSettings

# Of one pass through the vision tower and projector: twice the weights for each patch, and attention.
TOWER_FLOPS = {"llava_onevision": 667e9, "llava_next_video": 371e9, "llava_next": 389e9, "smolvlm": 215e9}
# Of OneVision's tower in vLLM on an H200 (measurements/video/vllm_plugin_h200.json, `varied/tower`). A language model's
# prefill takes 1.14e-12 there, which is too little for a tower: its matrices are narrow, and its steps unfused.
JOULES_PER_FLOP = 1.65e-12
_LEAST_FRAME_TOKENS = 16  # with the plugin, a budget that would leave a frame less than this samples fewer frames


@dataclass(frozen=True, slots=True)
class Clip:
    """A decoded video's sampled frames."""

    timestamps_s: list[float]
    width: int
    height: int
    fresh: list[int]
    """The frames that do not repeat the last such frame."""
    pictures: list[str | None]
    """Each frame that may be sent, as JPEG in base64."""
    original: str
    """The file in base64, if that is what will be sent."""


class Cut(NamedTuple):
    """What is left of one video."""

    tokens: int
    frames: list[int]
    """Those that the vision tower encodes."""
    budget: int = 0
    """What it was cut to fit."""


@dataclass(frozen=True, slots=True)
class Costs:
    settings: VideoSettings
    geometry: salicache.Geometry

    @property
    def plugin(self) -> bool:
        return self.settings.pruning == "plugin"

    @property
    def as_images(self) -> bool:
        default = "images" if self.geometry.family == "llava_next" else "video"
        return not self.plugin and (self.settings.send_as or default) == "images"

    @property
    def keep(self) -> float:
        return self.settings.keep or (salicache.PRESETS["default"].keep if self.plugin else 1.0)

    def frame_tokens(self, clip: Clip) -> int:
        return self.settings.frame_tokens or self.geometry.tokens_per_frame(clip.width, clip.height)

    def whole(self, clip: Clip) -> int:
        return len(clip.timestamps_s) * self.frame_tokens(clip)

    def markers(self, cut: Cut) -> int:
        """The tokens that come with a video and are not visual."""
        return len(cut.frames) if self.as_images else self.geometry.marker_tokens(len(cut.frames))

    def joules(self, clip: Clip, frames: int) -> float:
        """The vision tower's."""
        if self.settings.frame_joules is not None:
            return frames * self.settings.frame_joules
        tiled = self.geometry.tilings or (self.as_images and self.geometry.family == "llava_onevision")
        pass_tokens = self.geometry.side**2 if self.geometry.tilings else 729
        passes = math.ceil(self.frame_tokens(clip) / pass_tokens - 0.1) if tiled else 1
        return frames * max(1, passes) * TOWER_FLOPS[self.geometry.family] * JOULES_PER_FLOP

    def sampled(self, budget: int) -> int:
        """The frames that an engine with the plugin is told to sample."""
        return min(self.settings.frames, max(1, budget // _LEAST_FRAME_TOKENS))

    def ceiling(self, clip: Clip, budget: int) -> int:
        """The most that the plugin can keep of a video, whatever it finds in it."""
        frames = min(len(clip.timestamps_s), self.sampled(budget))
        return min(budget, max(1, math.floor(frames * self.frame_tokens(clip) * self.keep + 1e-6)))

    def cut(self, clip: Clip, budget: int) -> Cut:
        """The video within a budget, or at its smallest if the budget is less than that."""
        each, whole = self.frame_tokens(clip), self.whole(clip)
        if self.settings.keep == 1 and budget >= whole:
            return Cut(whole, list(range(len(clip.timestamps_s))), budget)
        if not self.plugin:
            frames = _spread(clip.fresh, max(1, min(budget, math.floor(whole * self.keep + 1e-6)) // each))
            return Cut(len(frames) * each, frames, budget)
        budget = max(budget, _LEAST_FRAME_TOKENS)
        tokens = min(self.ceiling(clip, budget), len(clip.fresh) * each)
        return Cut(tokens, _spread(clip.fresh, min(tokens, self.sampled(budget))), budget)


def _spread(frames: list[int], count: int) -> list[int]:
    """Evenly among the fresh frames, which already lie closer together where more happens."""
    return frames if count >= len(frames) else [frames[(2 * n + 1) * len(frames) // (2 * count)] for n in range(count)]
