"""A video request's way to its plan: load, decode, fit, and write what the engine is sent."""

import asyncio
import importlib.util
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import salicache
from salicache.families import FAMILIES, served_geometry
from serving.api.dialects import CHAT, Json
from serving.config import VideoSettings
from serving.counting.counter import PricedPart
from serving.errors import ApiError, busy
from serving.limits import RequestLimits
from serving.truncation.planner import Planner, RequestPlan
from serving.video.costs import Clip, Costs
from serving.video.decoders import Decoders
from serving.video.fitting import VideoPart, captions, fit, videos_in
from serving.video.parts import video_urls, with_parts
from serving.video.sources import bad_video, load_base64
from sweetspot import InputError

_ASSUMED_MODEL = "llava-onevision-7b"
_NO_DECODER = 'Video needs PyAV and OpenCV. In the SweetSpot checkout, run: pip install ".[decode]"'
_ENGINE_FIELDS = ("mm_processor_kwargs", "media_io_kwargs")
_MOST_FILE_FRAMES = 1_000_000
_LARGEST = (3840, 2160)
_PLANNING_SIDE = 384  # of frames that are only compared, never sent


class Videos:
    """Handles the videos for one model. `served` is its engine's entry in `/v1/models`."""

    def __init__(self, configured: VideoSettings | None, served: Json) -> None:
        self._settings = settings = configured or VideoSettings()
        self._can_decode = all(importlib.util.find_spec(name) for name in ("av", "cv2"))
        if configured and not self._can_decode:
            raise InputError(_NO_DECODER)
        geometry = _geometry(settings.model, served)
        self._costs = Costs(settings, geometry or salicache.model_geometry(_ASSUMED_MODEL))
        _check(self._costs)
        self._warnings = ["video_model_assumed"] * (geometry is None)
        self._warnings += ["tower_estimated"] * (settings.frame_joules is None)
        self._decoders = Decoders(settings)
        self._requests = 0

    async def close(self) -> None:
        await self._decoders.close()

    async def plan(
        self, planner: Planner, body: Json, limits: RequestLimits, max_kv_bytes: float | None
    ) -> RequestPlan:
        """Plan a chat with videos. Its `changes` hold what the engine is sent for them. Raises `ApiError`."""
        CHAT.read(body)
        urls = video_urls(body["messages"])
        self._admit(body, len(urls))
        kv_limit = min(filter(None, (max_kv_bytes, self._settings.max_kv_bytes)), default=None)
        self._requests += 1
        try:
            videos = [[await self._read(url, place)] for place, url in urls.items()]
            messages = with_parts(body["messages"], videos)
            plan = await asyncio.to_thread(fit, planner, self._costs, {**body, "messages": messages}, limits, kv_limit)
            await self._write(plan)
        finally:
            self._requests -= 1
        return plan

    def _admit(self, body: Json, videos: int) -> None:
        most = self._settings.max_videos
        if not self._can_decode:
            raise bad_video(f"This gateway cannot read video. {_NO_DECODER}", "video_unsupported")
        if videos > most:
            raise bad_video(f"The request has {videos:,} videos; send at most {most}.", "too_many_videos")
        for name in _ENGINE_FIELDS:
            if body.get(name):
                message = f"'{name}' would change a video's cost unseen. Leave it out; headers set a video's budget."
                raise ApiError(400, "invalid_value", message, param=name)
        if self._requests >= self._settings.workers + self._settings.max_waiting:
            raise busy("too_many_videos_waiting", "The gateway has too many videos to read. Try again.")

    async def _read(self, url: str, place: str) -> VideoPart:
        try:
            return VideoPart(await self._decode(url))
        except ApiError as error:
            error.param = place
            raise

    async def _decode(self, url: str) -> Clip:
        settings, costs = self._settings, self._costs
        video = await load_base64(url, settings)
        limits = {
            "max_bytes": settings.max_bytes,
            "max_pixels": settings.max_pixels,
            "max_duration_s": settings.max_duration_s,
            "max_frames": _MOST_FILE_FRAMES,
            "max_decoded_bytes": settings.max_memory_bytes // 2,
            "timeout_s": None,
        }
        is_native, side = bool(FAMILIES[costs.geometry.family].with_processor), costs.geometry.image_size
        if costs.sends_file:
            side = _PLANNING_SIDE
        elif is_native:
            side = max(costs.geometry.input_size(*_LARGEST, settings.frames))
        else:
            side *= 3 if costs.as_images else 2
        job = {
            "do": "inspect",
            "video": video,
            "frames": settings.frames,
            "limits": limits,
            "sample": settings.sample,
            "span": costs.span if settings.sample == "change" else 1,
            "side": side,
            "geometry": asdict(costs.geometry),
            "fit": is_native and not costs.as_images,
            "pictures": "none" if costs.sends_file else "all" if settings.keep == 1 else "fresh",
        }
        return Clip(**await self._decoders.run(job), original=video if costs.sends_file else "")

    async def _write(self, plan: RequestPlan) -> None:
        costs, messages = self._costs, plan.changes["messages"]
        videos = videos_in(messages)
        plan.changes["messages"] = with_parts(messages, [await self._parts(video) for video in videos])
        if costs.plugin and videos:
            most = max(video.cut.tokens for video in videos)
            # Frames that the gateway chose are fewer than those that `keep` is a share of.
            keep, frames = costs.keep if costs.sends_file else 1.0, costs.sampled(videos[0].cut.budget)
            plan.changes["mm_processor_kwargs"] = {"salicache": {"keep": keep, "max_tokens": most}}
            if costs.span > 1:  # vLLM lets Qwen-VL's processor sample again, and fewer, when it took every frame
                plan.changes["mm_processor_kwargs"]["do_sample_frames"] = False
            in_vllm = FAMILIES[costs.geometry.family].vllm
            plan.changes["media_io_kwargs"] = {"video": dict.fromkeys(in_vllm.frame_counts if in_vllm else (), frames)}
        plan.warnings += self._warnings
        if any(video.clip.is_sparse for video in videos):
            plan.warnings.append("video_samples_sparse")

    async def _parts(self, video: VideoPart) -> list[Json]:
        """The content parts that stand for a cut video. They keep their price, for a budget's second count."""
        clip, costs = video.clip, self._costs
        pictures = [] if costs.sends_file else [clip.pictures[frame] for frame in video.cut.frames]
        texts = [{"type": "text", "text": text} for text in captions(clip, video.cut, costs)]
        if costs.as_images:
            images = [{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{p}"}} for p in pictures]
            priced = [PricedPart(image, video.cut.tokens // len(pictures) + 1, 0.0) for image in images]
            return [part for pair in zip(texts, priced, strict=True) for part in pair]
        file = clip.original
        if not costs.sends_file:
            job = {"do": "pack", "pictures": pictures, "width": clip.width, "height": clip.height}
            job["times_s"] = [clip.timestamps_s[frame] for frame in video.cut.frames]
            file = (await self._decoders.run(job))["video"]
        part = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{file}"}}
        return [PricedPart(part, video.cut.tokens + costs.markers(clip, video.cut), 0.0), *texts]


def _geometry(name: str | None, served: Json) -> salicache.Geometry | None:
    """The geometry of the configured model, or else of the served one where that can be known without a download."""
    if name is not None:
        try:
            return salicache.model_geometry(name)
        except salicache.InputError as error:
            raise InputError(f"video.model: {error}") from None
    for source in (served.get("root"), served.get("id")):
        if isinstance(source, str):
            with suppress(salicache.InputError, OSError):
                if source.startswith("/"):
                    return salicache.model_geometry(Path(source, "config.json"))
            if known := served_geometry(source):
                return known
    return None


def _check(costs: Costs) -> None:
    settings, family = costs.settings, costs.geometry.family
    if costs.plugin and FAMILIES[family].vllm is None:
        raise InputError(f"video.pruning is plugin, which does not run {family} models; use frames.")
    if costs.plugin and (settings.send_as or settings.frame_tokens):
        raise InputError("video.send_as and video.frame_tokens have no use with `pruning: plugin`; remove them.")
    if costs.as_images and not FAMILIES[family].adapter.frames_are_images and settings.frame_tokens is None:
        raise InputError("video.send_as is images; set video.frame_tokens to what one image costs in your engine.")
