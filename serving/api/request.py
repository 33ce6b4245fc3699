"""A request as a value, which needs no connection."""

import math
from typing import NamedTuple

from serving.api.dialects import Dialect
from serving.errors import invalid
from serving.ledger.records import Key


class Request(NamedTuple):
    """`headers` have names in lower case. `method`, `path` and `query` are for relayed routes; `path` follows `/v1`."""

    dialect: Dialect
    key: Key | None
    headers: dict[bytes, bytes]
    data: bytes
    method: str = "POST"
    path: str = ""
    query: str = ""
    summarizes: int | None = None
    """In the gateway's own request for a summary: the conversation, whose replica has it in its prefix cache."""

    def number(self, name: bytes, *, allow_zero: bool = False) -> float | None:
        """The value of a header, if it is there."""
        text = self.headers.get(name)
        if text is None:
            return None
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (0 < value < math.inf or (allow_zero and value == 0)):
            raise invalid(name.decode(), "a number, " + ("0 or more" if allow_zero else "more than 0"))
        return value
