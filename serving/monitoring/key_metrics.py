"""The Prometheus series of each key and team.

There can be over 100,000 of them. They are written here as text, a few at a time, since prometheus_client would hold
up the event loop for seconds.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

from serving.accounting.counters import Counters

if TYPE_CHECKING:
    from sqlalchemy import Connection

_LINES_AT_ONCE = 1000
_OF_TOTALS = {
    "input_tokens_total": ("input_tokens", "Prompt tokens."),
    "output_tokens_total": ("output_tokens", "Generated tokens."),
    "metered_requests_total": ("metered_requests", "Requests whose share of a meter is final."),
    "metered_joules_total": ("metered_joules", "GPU joules of the metered requests."),
    "truncated_requests_total": ("truncated_requests", "Requests that truncation cut."),
    "shadow_requests_total": ("shadow_requests", "Requests that truncation would have cut, in shadow mode."),
    "profile_mismatch_requests_total": ("profile_mismatch_requests", "Requests priced with another system's profile."),
    "profile_unverified_requests_total": ("profile_unverified_requests", "Requests priced with an unchecked profile."),
    "estimated_joules_total": ("stated_joules", "GPU joules that answers stated, whether or not a meter amended them."),
    "saved_joules": ("saved_joules", "Estimated joules that truncation saved; a single cut can cost some."),
    "excess_joules": ("excess_joules", "Joules charged above reservations; an amendment can lower it."),
}
_OF_BUDGETS = {
    "budget_joules": ("budget_joules", "The budget for one period."),
    "budget_spent_joules": ("spent_joules", "Joules settled in the current period, on all gateways."),
    "budget_reserved_joules": ("reserved_joules", "Joules held for requests in flight, on all gateways."),
}


async def usage_series(counters: Counters, key_id: int | None) -> list[bytes]:
    """This process's totals for one key or, with None, for each, in pieces."""
    lines, pieces = _usage_lines(counters, key_id), []
    while piece := "".join(islice(lines, _LINES_AT_ONCE)):
        pieces.append(piece.encode())
        await asyncio.sleep(0)
    return pieces


def budget_series(connection: "Connection", key_id: int | None) -> bytes:
    """The budgets of one key and its team or, with None, all."""
    from serving.ledger.balances import list_keys, list_teams

    of_keys, of_teams = (each(connection, time.time(), key_id, budgets_only=True) for each in (list_keys, list_teams))
    keys = [(_labels(key=key["name"], period=key["budget_period"], team=key["team"]), key) for key in of_keys]
    teams = [(_labels(period=team["budget_period"], team=team["name"]), team) for team in of_teams]
    families = (
        _family(prefix + name, text, ((labels, budget[field]) for labels, budget in budgets))
        for name, (field, text) in _OF_BUDGETS.items()
        for prefix, budgets in (("", keys), ("team_", teams))
    )
    return "".join(line for family in families for line in family).encode()


def _usage_lines(counters: Counters, only: int | None) -> Iterator[str]:
    def labels(key_id: int, model: str, team: str | None, **outcome: str) -> str:
        return _labels(key=counters.key_names[key_id], model=model, **outcome, team=team)

    outcomes, totals = counters.outcomes.copy(), counters.totals.copy()  # requests go on meanwhile
    settled = ((labels(*cell, outcome=how), n) for (cell, how), n in outcomes.items() if only in (None, cell[0]))
    yield from _family("requests_total", "Settled requests.", settled)
    for name, (field, text) in _OF_TOTALS.items():
        samples = ((labels(*cell), getattr(each, field)) for cell, each in totals.items() if only in (None, cell[0]))
        yield from _family(name, text, samples)


def _family(name: str, text: str, samples: Iterable[tuple[str, float]]) -> Iterator[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    yield f"# HELP sweetspot_{name} {text}\n# TYPE sweetspot_{name} {kind}\n"
    yield from (f"sweetspot_{name}{{{labels}}} {float(value)}\n" for labels, value in samples)


@lru_cache(2**16)
def _labels(**values: str | None) -> str:
    escaped = ((value or "").replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for value in values.values())
    return ",".join(f'{name}="{value}"' for name, value in zip(values, escaped, strict=True))
