"""Turning a request's limits into its videos' token budget. No I/O."""

from bisect import bisect_left
from dataclasses import replace

from serving.api.dialects import CHAT, Json
from serving.counting.counter import PricedPart, priced_parts
from serving.errors import ApiError
from serving.limits import UNBOUNDED, RequestLimits
from serving.truncation.planner import Planner, RequestPlan
from serving.video.costs import Clip, Costs, VideoCut
from serving.video.parts import with_parts


class VideoPart(PricedPart):
    """Stands for one video while its request is planned."""

    def __init__(
        self, clip: Clip, cut: VideoCut | None = None, tokens: int = 0, joules: float = 0.0, wait_s: float = 0.0
    ) -> None:
        super().__init__({"type": "video_url"}, tokens, joules, wait_s)
        self.clip, self.cut = clip, cut or VideoCut(0, [])


def videos_in(messages: list[Json]) -> list[VideoPart]:
    return [part for part in priced_parts(messages) if isinstance(part, VideoPart)]


def captions(clip: Clip, cut: VideoCut, costs: Costs) -> list[str]:
    """What tells the model the times of the frames that the gateway sends: one text a video, or one an image."""
    if costs.sends_file:
        return []
    times = [f"{clip.timestamps_s[frame]:.2f}".rstrip("0").rstrip(".") for frame in cut.frames]
    if costs.as_images:
        return [f"Video frame at {time} s:" for time in times]
    return [f"The video's frames are at {', '.join(times)} s."]


def fit(planner: Planner, costs: Costs, body: Json, limits: RequestLimits, max_kv_bytes: float | None) -> RequestPlan:
    """Plan a chat that holds `VideoPart`s. They give way first; history is cut only if the smallest do not fit."""
    if planner.settings.shadow:  # the planner alone cannot shrink a video, so it would report a refusal
        real = replace(planner, settings=planner.settings.model_copy(update={"shadow": False}))
        whole = fit(real, costs, body, RequestLimits(), None)
        return planner.shadowing(whole, lambda: fit(real, costs, body, limits, max_kv_bytes))
    if limits.in_joules:  # the budget may differ from the last turn's, and two budgets share no cache entry
        planner = replace(planner, prefix_cache=False)
    fitter = _Fitter(planner, costs, body, limits, max_kv_bytes)
    messages: list[Json] = body["messages"]
    cut = None
    most = fitter.budget(messages)
    if not most:
        smallest = planner.plan(CHAT, {**body, "messages": fitter.cut(messages, 0)}, limits)
        messages, cut = smallest.changes.get("messages") or messages, smallest.truncation
        most = fitter.budget(messages) if cut else 0
    messages = fitter.cut(messages, most)
    plan = planner.plan(CHAT, {**body, "messages": messages}, limits)
    plan.changes.setdefault("messages", messages)
    if cut is not None:
        grown = plan.input_tokens - cut.tokens_after
        plan.truncation = cut._replace(tokens_before=cut.tokens_before + grown, tokens_after=plan.input_tokens)
    fitter.check_kv(plan.changes["messages"])
    plan.video = _report(costs, videos_in(plan.changes["messages"]))
    return plan


def _report(costs: Costs, videos: list[VideoPart]) -> Json:
    return {
        "pruning": costs.settings.pruning,
        "videos": len(videos),
        "frames_before": sum(len(video.clip.timestamps_s) for video in videos),
        "frames_after": sum(min(len(video.cut.frames), len(video.clip.timestamps_s)) for video in videos),
        "tokens_before": sum(costs.whole(video.clip) for video in videos),
        "tokens_after": sum(video.cut.tokens for video in videos),
        "tower_joules": sum(video.joules for video in videos),
        "tower_joules_before": sum(costs.whole_joules(video.clip) for video in videos),
    }


class _Fitter:
    def __init__(
        self, planner: Planner, costs: Costs, body: Json, limits: RequestLimits, max_kv_bytes: float | None
    ) -> None:
        self._planner, self._costs, self._body, self._limits = planner, costs, body, limits
        self._max_kv_bytes = max_kv_bytes

    def budget(self, messages: list[Json]) -> int:
        """The most tokens that each video may have; 0 if even the smallest videos are too much."""
        whole = max((self._costs.whole(video.clip) for video in videos_in(messages)), default=0)
        if self._fits(self.cut(messages, UNBOUNDED, at_worst=True)):
            return UNBOUNDED
        budgets = range(1, whole + 1)
        return bisect_left(budgets, True, key=lambda most: not self._fits(self.cut(messages, most, at_worst=True)))

    def cut(self, messages: list[Json], most: int, *, at_worst: bool = False) -> list[Json]:
        """Cuts the videos to one budget. The plugin takes one for them all, and `at_worst` each of them uses it up."""
        costs, clips, parts = self._costs, [video.clip for video in videos_in(messages)], []
        shared = max((costs.cut(clip, most).tokens for clip in clips), default=0)
        for clip in clips:
            cut = costs.cut(clip, most)
            if at_worst and costs.plugin:
                cut = cut._replace(tokens=min(shared, costs.ceiling(clip, cut.budget)))
            texts = sum(self._planner.counter.text(text) + 1 for text in captions(clip, cut, costs))
            tokens = cut.tokens + costs.markers(clip, cut) + texts
            parts.append([VideoPart(clip, cut, tokens, costs.joules(clip, cut), costs.wait_s(clip, cut))])
        return with_parts(messages, parts)

    def check_kv(self, messages: list[Json]) -> None:
        if self._max_kv_bytes is not None and (least := self._kv_bytes(messages)) > self._max_kv_bytes:
            raise ApiError(
                400,
                "kv_limit_exceeded",
                f"With nothing more that can be cut, the video needs {least:,} bytes of KV cache; "
                f"the limit is {self._max_kv_bytes:,.0f}. Allow at least what it needs.",
            )

    def _kv_bytes(self, messages: list[Json]) -> int:
        return sum(video.tokens for video in videos_in(messages)) * self._costs.geometry.kv_bytes_per_token

    def _fits(self, messages: list[Json]) -> bool:
        if self._max_kv_bytes is not None and self._kv_bytes(messages) > self._max_kv_bytes:
            return False
        if not self._limits.any:
            return True
        plan = self._planner.plan(CHAT, {**self._body, "messages": messages}, RequestLimits())
        return self._planner.gate(plan, self._limits).has_room(plan.input_tokens, plan.cached_tokens)
