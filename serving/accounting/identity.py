"""Who a request says that it is from: by a secret, or by a name that the operator's own router has put in a header."""

import hmac
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

from serving.config import IdentitySettings
from serving.ledger.records import digest


def digests_in(authorizations: Iterable[str | None]) -> list[str]:
    """The digests of the secrets in some Authorization headers. The time that comparing them takes tells nothing."""
    given = ((each or "").strip().partition(" ") for each in authorizations)
    return [digest(secret.strip()) for scheme, _, secret in given if scheme.lower() == "bearer"]


def is_trusted(settings: IdentitySettings, headers: dict[bytes, bytes], address: str) -> bool:
    """Whether a request comes from the router: from its addresses and with its secret, as far as those are set."""
    if settings.addresses and not _within(address, settings.addresses):
        return False
    if settings.secret is None:
        return True
    bearer = headers.get(b"authorization", b"").partition(b" ")[2]
    offered = (headers.get(b"x-sweetspot-secret", b""), bearer, headers.get(b"x-api-key", b""))
    return any(hmac.compare_digest(each.strip(), settings.secret.encode()) for each in offered)


def named_in(headers: dict[bytes, bytes], header: str | None) -> str | None:
    """The name in a header, if any. Bytes that are not UTF-8 become characters that no key's name may hold."""
    return (header and headers.get(header.encode(), b"").strip().decode(errors="surrogateescape")) or None


@lru_cache(1024)
def _within(address: str, networks: tuple[IPv4Network | IPv6Network, ...]) -> bool:
    parsed = ip_address(address)
    plain = (parsed.ipv4_mapped if isinstance(parsed, IPv6Address) else None) or parsed
    return any(plain in network for network in networks)
