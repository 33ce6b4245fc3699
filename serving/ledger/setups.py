"""How each model was served, which is what it takes to replay its traffic or to learn from it."""

import json
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from serving.ledger.schema import setups
from sweetspot import Profile
from sweetspot.profile_file import profile_of_fields, profile_text


class Setup(NamedTuple):
    model: str
    upstreams: tuple[str, ...]
    profile: Profile
    scheduling: dict[str, Any]
    """The fields of the model's `scheduling` setting."""

    def fields(self) -> str:
        profile = json.loads(profile_text(self.profile))
        return json.dumps({"upstreams": self.upstreams, "profile": profile, "scheduling": self.scheduling})


def read_setups(connection: Connection) -> list[tuple[float, Setup]]:
    """Each with the time from which it held, oldest first."""
    found = []
    for model, since, text in connection.execute(select(setups).order_by(setups.c.since)):
        fields = json.loads(text)
        profile = profile_of_fields(fields["profile"])
        found.append((since, Setup(model, tuple(fields["upstreams"]), profile, fields["scheduling"])))
    return found
