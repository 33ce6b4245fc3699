"""Finding the videos in a request."""

import re
from collections.abc import Iterable
from typing import Any

from serving.api.dialects import Json
from serving.errors import invalid

NO_VIDEO = "without video, which the gateway takes at /v1/chat/completions"
_TYPES = ("video_url", "video", "input_video")
_MARKS = re.compile(b"video"), re.compile(rb"\\u00")  # a pattern skips to its first byte faster than `in` does


def may_hold_video(data: bytes) -> bool:
    """Whether a raw body may name a video, given that JSON lets any letter be escaped."""
    return any(mark.search(data) for mark in _MARKS)


def has_video(messages: Any) -> bool:
    """Whether any message has a video part. Safe on anything that JSON can hold."""
    for message in messages if type(messages) is list else ():
        if type(message) is dict and type(content := message.get("content")) is list and any(map(_is_video, content)):
            return True
    return False


def hides_video(body: Any) -> bool:
    """Whether a message at any depth has a video, for a body whose layout the gateway does not know."""
    pending = [body]
    while pending:
        value = pending.pop()
        if has_video([value]):
            return True
        inner = value.values() if type(value) is dict else value
        pending += [each for each in inner if type(each) in (dict, list)]
    return False


def video_urls(messages: list[Json]) -> dict[str, str]:
    """Each video's URL, by its place in the request."""
    urls = {}
    for index, message in enumerate(messages):
        for number, part in enumerate(message["content"]) if has_video([message]) else ():
            if _is_video(part):
                place, source = f"messages[{index}].content[{number}]", part.get("video_url")
                if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
                    raise invalid(place, '{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,..."}}')
                urls[place] = url
    return urls


def with_parts(messages: list[Json], parts: Iterable[list[Any]]) -> list[Json]:
    """The messages, with the next list of `parts` in the place of each video."""
    remaining = iter(parts)

    def content(old: list[Any]) -> list[Any]:
        return [new for part in old for new in (next(remaining) if _is_video(part) else [part])]

    return [{**m, "content": content(m["content"])} if has_video([m]) else m for m in messages]


def _is_video(part: Any) -> bool:
    """Whether a content part is a video. vLLM also takes a part that has no type."""
    return isinstance(part, dict) and (part.get("type") in _TYPES or part.get("video_url") is not None)
