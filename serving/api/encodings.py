"""Compressed request bodies."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from serving.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[str, Any] = {"gzip": gzip.open, "x-gzip": gzip.open, "zstd": zstd.open}
_PIECE_BYTES = 2**18


def expander(header: bytes) -> Callable[[bytes], Iterator[bytes]] | None:
    """What expands a body with this content-encoding, a piece at a time, so that the caller can stop at its limit."""
    name = header.decode("latin-1").strip().lower()
    if name in ("", "identity"):
        return None
    if name not in _OPENERS:
        message = f"The body's content-encoding is {name[:100]!r}. Send gzip, zstd or no encoding."
        raise ApiError(415, "unsupported_encoding", message, headers={"accept-encoding": "gzip, zstd"})
    return partial(_pieces, name)


def _pieces(name: str, data: bytes) -> Iterator[bytes]:
    try:
        with _OPENERS[name](io.BytesIO(data)) as file:
            yield from iter(partial(file.read, _PIECE_BYTES), b"")
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise ApiError(400, "invalid_encoding", f"The body is not valid {name}, or is cut short.") from None
