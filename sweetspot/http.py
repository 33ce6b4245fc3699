"""Small blocking requests to an engine or an exporter."""

import http.client
import urllib.request
from urllib.parse import urlsplit

from sweetspot.errors import InputError

_MAX_BYTES, _TIMEOUT_S = 32 * 2**20, 5
# Engines and exporters are on the operator's own network, where a proxy from the environment is only in the way.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def checked_url(url: str, example: str) -> str:
    """The URL without a trailing slash, if it is a whole HTTP one."""
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole:
        raise InputError(f"{url!r} is not an HTTP address. Give one like {example}.")
    return url.rstrip("/")


def get(url: str, key: str | None = None) -> str:
    """The body of a successful answer. Raises `OSError` for any other answer, or none."""
    request = urllib.request.Request(url, headers={"authorization": f"Bearer {key}"} if key else {})
    try:
        with _OPENER.open(request, timeout=_TIMEOUT_S) as response:
            return str(response.read(_MAX_BYTES), errors="replace")
    except http.client.HTTPException as error:
        raise OSError(f"not an HTTP answer: {type(error).__name__}") from None
