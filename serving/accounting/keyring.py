"""A gateway's copy of the keys."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from serving.accounting.identity import digests_in
from serving.accounting.refusals import bad_key, ledger_unavailable
from serving.errors import ApiError
from serving.faults import Fault
from serving.ledger.database import Database
from serving.ledger.keys import add_caller, load_keys
from serving.ledger.records import KEY_CACHE_S, Key
from serving.ledger.threads import WAITS, Threads
from sweetspot import InputError

_PATIENCE_S = 1.0


class Keyring:
    """Checks secrets against a copy at most `KEY_CACHE_S` old. While the ledger is down, the last copy holds."""

    def __init__(self, database: Database, threads: Threads) -> None:
        """It needs two `threads`, since a read must not wait for a new caller to be written."""
        self._database, self._threads = database, threads
        self._revision = self._valid = 0
        self._keys: dict[str, Key] = {}
        self._digests: dict[int, str] = {}
        self._callers: dict[str, dict[str | None, Key]] = {}
        """By a caller's name, its keys by their teams."""
        self._keep(*database.read(load_keys, 0))
        self._full = Fault("New callers get keys again.")
        self._fresh_until_s = -math.inf
        self._refreshing: asyncio.Task[None] | None = None
        self._loading, self._adding = asyncio.Lock(), asyncio.Lock()
        self._silent = False
        """Whether the ledger has kept a read waiting in vain. Requests then wait for none until it answers."""

    @property
    def count(self) -> int | None:
        """How many keys are valid; None if there never was one."""
        return self._valid if self._revision else None

    async def authenticate(self, *authorizations: str | None, required: bool) -> Key | None:
        await self._freshen()
        if not self._revision and not required:
            return None
        for each in digests_in(authorizations):
            if (key := self._keys.get(each)) and not key.revoked:
                return key
        raise bad_key(any(authorizations))

    async def named(self, name: str, team: str | None, max_keys: int, *, is_default: bool = False) -> Key:
        """The key of a caller for whom a trusted gateway vouches. It is made when the caller is first seen.

        A name that `is_default` stands for nobody in particular, so its keys in different teams are unrelated.
        """
        find = partial(self._exactly if is_default else self._key_of, name, team)
        await self._freshen()
        if (key := find()) is None:
            async with self._adding:
                key = find() or await self._added(name, team, max_keys)
        if key is None or key.revoked:
            message = f"The caller {name[:100]!a} has no valid key here. Ask the operator for one."
            raise ApiError(403, "unknown_caller", message, kind="permission_error")
        return key

    def recover(self) -> None:
        """Keep asking a silent ledger, or the first request after a quiet spell would meet the old copy."""
        if self._silent:
            self._begin_refresh()

    def _exactly(self, name: str, team: str | None) -> Key | None:
        return self._callers.get(name, {}).get(team)

    def _key_of(self, name: str, team: str | None) -> Key | None:
        """A caller's key in a team. Naming another team does not leave a limit or a revocation behind."""
        known = self._callers.get(name, {})
        plain = known.get(None)
        if plain and (plain.restricted or (plain.team == team and team not in known)):
            return plain
        return known.get(team) or next((key for key in known.values() if key.restricted), None)

    async def _added(self, name: str, team: str | None, max_keys: int) -> Key | None:
        if self._valid >= max_keys:
            self._full.begin(
                f"New callers get 403, since the ledger has {self._valid:,} valid keys and identity.max_keys is "
                f"{max_keys:,}. Raise it, or revoke keys that are no longer used."
            )
            return None
        self._full.end()
        try:
            if not self._silent:
                with suppress(SQLAlchemyError):
                    await self._threads.run(add_caller, self._database, team, name)
                    await self._refresh()
        except InputError as error:
            raise ApiError(400, "invalid_identity", f"The caller cannot be recorded: {error}.") from None
        if (key := self._exactly(name, team)) is None:
            raise ledger_unavailable("a new caller cannot be recorded")
        return key

    def _keep(self, revision: int, changed: dict[str, Key]) -> None:
        if revision < self._revision:
            self._keys, self._digests, self._callers, self._valid = {}, {}, {}, 0
        self._revision = revision
        for secret_digest, key in changed.items():
            old = self._keys.pop(self._digests.get(key.id, ""), None)
            self._keys[secret_digest], self._digests[key.id] = key, secret_digest
            self._valid += (not key.revoked) - (old is not None and not old.revoked)
            if key.caller is not None:
                team, name = key.caller
                self._callers.setdefault(name, {})[team] = key

    def _begin_refresh(self) -> asyncio.Task[None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        return self._refreshing

    async def _freshen(self) -> None:
        """Wait for a copy that is new enough. A read that is under way may have begun too early to give one."""
        arrived_s = time.monotonic()
        while arrived_s > self._fresh_until_s:
            refreshing = self._begin_refresh()
            for _ in range(WAITS):
                if not (self._silent or refreshing.done()):
                    await asyncio.wait([refreshing], timeout=_PATIENCE_S / WAITS)
            if not refreshing.done():
                self._silent = True
                return

    async def _refresh(self) -> None:
        async with self._loading:
            asked_s = time.monotonic()
            try:
                self._keep(*await self._threads.run(self._database.read, load_keys, self._revision))
                self._silent = False
            except Exception:  # the writer reports the outage
                self._silent = time.monotonic() - asked_s > _PATIENCE_S / WAITS
            self._fresh_until_s = asked_s + KEY_CACHE_S
