"""What the ledger keeps for learning each upstream's profile."""

import json

from sqlalchemy import Connection, select

from serving.ledger.schema import profiles, windows
from sweetspot import InputError, Profile
from sweetspot.learning.windows import Window
from sweetspot.profile_file import profile_of_fields


def windows_of(connection: Connection, upstream: str, model: str) -> dict[int, Window]:
    """By their places."""
    query = select(windows.c.place, windows.c.fields).where(windows.c.upstream == upstream, windows.c.model == model)
    return {place: Window(**json.loads(fields)) for place, fields in connection.execute(query)}


def starting_point(connection: Connection, upstream: str | None) -> tuple[str, str, Profile]:
    """The upstream, its model, and the profile that it was configured with. With only one, it need not be named."""
    found = {row.upstream: row for row in connection.execute(select(profiles).order_by(profiles.c.upstream))}
    if not found:
        raise InputError(
            "The ledger holds no metered traffic to learn from. Serve with a meter first: one that counts the GPUs of "
            "one upstream with one model."
        )
    if upstream is None and len(found) == 1:
        (upstream,) = found
    if upstream is None or upstream not in found:
        raise InputError(f"Choose an upstream with --upstream, from: {', '.join(found)}.")
    return upstream, found[upstream].model, profile_of_fields(json.loads(found[upstream].fields))
