"""Whose each stored response is, and on which replica. Engines give one to whoever names its id."""

import time
from collections import OrderedDict
from typing import Any

from serving.accounting.refusals import ledger_unavailable
from serving.accounting.service import Accounting
from serving.errors import ApiError, invalid
from serving.ledger.records import NO_KEY, Key, Stored

_REMEMBERED = 20_000
_ID_CHARS = 200


class StoredResponses:
    """The ledger holds them all. The latest of this gateway's own are also in memory, for when there is none."""

    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._recent: OrderedDict[str, Stored] = OrderedDict()

    def note(self, name: Any, key: Key | None, upstream: str, tokens: int | None) -> None:
        if not _storable(name):
            return
        stored = Stored(name, key.id if key else NO_KEY, time.time(), upstream, tokens)
        if self._recent.setdefault(name, stored).key_id == stored.key_id:
            self._recent[name] = stored
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        self._accounting.pending().responses.append(stored)

    async def find(self, name: Any, key: Key | None) -> Stored | None:
        """A key's own response. None if it is nobody's and the key may still ask the engine; else a 404."""
        stored = (self._recent.get(name) or await self._read(name)) if _storable(name) else None
        if stored is not None and stored.upstream is not None and (key is None or key.id == stored.key_id):
            return stored
        if key is None or (key.admin and (stored is None or stored.key_id == NO_KEY)):
            return None
        raise ApiError(404, "response_not_found", "This key has no stored response with that id.")

    async def claim(self, name: Any, key: Key) -> None:
        """Reserve a response's id for a key.

        vLLM lets a client choose its response's id, and would then overwrite another's.
        """
        if not _storable(name):
            raise invalid("request_id", f"a text of at most {_ID_CHARS} characters")
        self._accounting.pending().responses.append(Stored(name, key.id, time.time()))
        if not await self._accounting.written():
            raise ledger_unavailable("a response's id cannot be checked")
        if (stored := await self._read(name)) is None or stored.key_id != key.id:
            raise invalid("request_id", "an id that is not in use")

    async def _read(self, name: str) -> Stored | None:
        if self._accounting.writer is None:
            return None
        from serving.ledger.request_queries import find_response

        return await self._accounting.ledger.read(find_response, name)


def _storable(name: Any) -> bool:
    return isinstance(name, str) and len(name) <= _ID_CHARS and name.isprintable()
