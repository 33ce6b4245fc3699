"""A question about a video, as the model's own processor would put it."""

from typing import Any

import torch  # noqa: F401 (without it, the import below fails with no hint of what is missing)
from transformers.video_utils import VideoMetadata

from salicache.errors import InputError
from salicache.families import adapter_for
from salicache.video import Video
from salicache.video.types import on_clock


def prepare_inputs(model: Any, processor: Any, video: Video | None, question: str, **options: Any) -> Any:
    """Stock inputs for `model.generate`, on the model's device, with the video's true timestamps.

    `options` go to the processor.
    """
    if not isinstance(question, str) or question.encode(errors="replace").decode() != question:
        raise InputError(f"The question {question!r} is not valid text; give it in UTF-8.")
    if not isinstance(video, Video | None):
        raise InputError(f"video is of type {type(video).__name__}; give what salicache.read_video returns for it.")
    for name in ("image_token", "video_token"):
        token = getattr(processor, name, None)
        if token and str(token) in question:
            raise InputError(f"The question holds {token}, which the model reads as a picture; write it another way.")
    adapter = adapter_for(model)
    parts: list[dict[str, str]] = []
    if video is not None and adapter.frames_are_images:
        parts = [{"type": "image"}] * len(video.frames)
        options |= {"images": list(video.frames), "input_data_format": "channels_last"}
    elif video is not None:
        parts, video = [{"type": "video"}], video.grouped(adapter.geometry.frames_per_token)
        frames, clock = video.frames, on_clock(video.timestamps_s)
        if missing := -len(frames) % adapter.geometry.frames_per_token:
            clock["total_num_frames"] += round(clock["total_num_frames"] * missing / len(frames))
            clock["frames_indices"] += clock["frames_indices"][-1:] * missing
            frames = frames[[*range(len(frames)), *[-1] * missing]]
        metadata = VideoMetadata(**clock, duration=video.duration_s)
        options |= {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}
        options |= {"input_data_format": "channels_last"}
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    opened = processor.tokenizer.bos_token and text.startswith(processor.tokenizer.bos_token)
    inputs = processor(text=[text], add_special_tokens=not opened, return_tensors="pt", **options)
    return inputs.to(model.device)
