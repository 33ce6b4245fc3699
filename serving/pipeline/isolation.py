"""Keeping callers apart inside an engine: each team has a prefix cache of its own, and nobody jumps the queue."""

import hashlib
from contextlib import suppress

import orjson

from serving.api.dialects import Json
from serving.api.request import Request
from serving.config import ModelConfig
from serving.ledger.records import Key
from serving.upstreams.kinds.base import EngineKind

_PRIORITY_HEADER = b"x-vllm-priority"


def isolated(body: Json, request: Request, config: ModelConfig, kind: EngineKind) -> Json:
    """The body to send to an engine of that kind: `body` itself if nothing must change."""
    key, path = request.key, request.path
    if body.get("priority") is not None and not _may_jump(key) and kind.jumps_the_queue(body["priority"]):
        body = {name: value for name, value in body.items() if name != "priority"}
    if key is None or config.share_prefix_cache or not ("cache_salt" in body or kind.takes_cache_salt(path)):
        return body
    # A client's own salt divides its team's cache further, and can never name another's.
    owner = ("key", key.name) if key.team is None else ("team", key.team)
    return body | {"cache_salt": hashlib.sha256(orjson.dumps([owner, body.get("cache_salt")])).hexdigest()}


def isolated_headers(headers: dict[bytes, bytes], key: Key | None) -> dict[bytes, bytes]:
    """The headers without a priority that would put the request first in vLLM, unless the key allows that."""
    with suppress(ValueError):
        if _may_jump(key) or int(headers.get(_PRIORITY_HEADER, 0)) >= 0:
            return headers
    return {name: value for name, value in headers.items() if name != _PRIORITY_HEADER}


def _may_jump(key: Key | None) -> bool:
    return key is not None and key.may_raise_priority
