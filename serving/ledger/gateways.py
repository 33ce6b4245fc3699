"""Gateways' ids, and what can be known of one that has fallen silent."""

import hashlib
import os
import secrets
from functools import cache
from pathlib import Path


def new_id() -> str:
    return f"{secrets.token_hex(6)}@{_machine()}:{os.getpid()}"


def has_ended(gateway: str) -> bool:
    """Whether a gateway's process is known to have ended, which only one in the same Linux container can tell."""
    machine, _, pid = gateway.partition("@")[2].partition(":")
    if not machine or machine != _machine():
        return False
    try:
        os.kill(int(pid), 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)


@cache
def _machine() -> str:
    """The same for processes that see each other's ids, or empty."""
    try:
        boot, space = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()
    except OSError:
        return ""
    return hashlib.sha256(f"{boot}{space}".encode()).hexdigest()[:12]
