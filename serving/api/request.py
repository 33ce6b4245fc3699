"""What a client sent, as a value that needs no connection."""

import math
from typing import NamedTuple

from serving.api.dialects import Dialect, Json
from serving.errors import invalid
from serving.ledger.records import Key

LIMIT_HEADERS = (b"x-sweetspot-max-input-tokens", b"x-sweetspot-max-joules", b"x-sweetspot-max-joules-per-token")


class Request(NamedTuple):
    """A client's request, or the gateway's own. Header names are in lower case, and `path` follows `/v1`."""

    dialect: Dialect
    key: Key | None
    headers: dict[bytes, bytes]
    data: bytes
    path: str
    method: str = "POST"
    query: str = ""
    body: Json = {}  # noqa: RUF012
    """`data` as JSON, once the request has been planned. It is never changed in place."""
    summarizes: int | None = None
    """In the gateway's own request for a summary: the conversation, whose replica has it in its prefix cache."""
    at_root: bool = False
    """Whether `path` is beside `/v1`, not under it."""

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
