"""A gateway's copy of the keys."""

import asyncio
import math
import time
from collections.abc import Callable

from serving.accounting.refusals import bad_key
from serving.ledger.records import KEY_CACHE_S, Key, digest

_PATIENCE_S = 1.0


class Keyring:
    """Checks secrets against a copy at most `KEY_CACHE_S` old. While the ledger is down, the last copy holds."""

    def __init__(self, load: Callable[[int | None], tuple[int, dict[str, Key] | None]]) -> None:
        self._load = load
        self._revision, keys = load(None)
        self._keys = keys or {}
        self._fresh_until_s = -math.inf
        self._refreshing: asyncio.Task[None] | None = None
        self._failing = False

    @property
    def count(self) -> int | None:
        """Of the valid keys. None if there never was one."""
        return sum(not key.revoked for key in self._keys.values()) if self._revision else None

    async def authenticate(self, *authorizations: str | None, required: bool) -> Key | None:
        if time.monotonic() > self._fresh_until_s:
            self._refreshing = self._refreshing or asyncio.create_task(self._refresh())
            if not self._failing:
                done, _ = await asyncio.wait([self._refreshing], timeout=_PATIENCE_S)
                self._failing = self._failing or not done
        if not self._revision and not required:
            return None
        given = False
        for authorization in authorizations:
            scheme, _, secret = (authorization or "").strip().partition(" ")
            if scheme.lower() == "bearer" and (key := self._keys.get(digest(secret.strip()))) and not key.revoked:
                return key
            given = given or bool(secret)
        raise bad_key(given)

    def recover(self) -> None:
        """Keep trying after a failure, or the first request after a quiet spell would meet the old copy."""
        if self._failing and self._refreshing is None:
            self._refreshing = asyncio.create_task(self._refresh())

    async def _refresh(self) -> None:
        asked_s = time.monotonic()
        try:
            self._revision, keys = await asyncio.to_thread(self._load, self._revision)
            self._keys = self._keys if keys is None else keys
            self._failing = False
        except Exception:  # the writer reports the outage
            self._failing = True
        finally:
            self._fresh_until_s = asked_s + KEY_CACHE_S
            self._refreshing = None
