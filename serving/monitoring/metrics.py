"""The Prometheus series. Each table gives, for a metric's name, the attribute that holds its value, and its help.

They are written here as text. The keys can have over 100,000, for which prometheus_client would hold up the event loop
for seconds. Labels are configured names, so no client can add a series.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

from prometheus_client import ProcessCollector, generate_latest

from serving.accounting.counters import Counters, Histogram
from serving.errors import ApiError

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from serving.gateway import Gateway  # a process that only writes the budgets' series need not load it

_LINES_AT_ONCE = 1000
_PROCESS = ProcessCollector(registry=None)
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
_OF_WRITER = {
    "ledger_up": ("available", "Whether the ledger takes writes."),
    "ledger_backlog_requests": ("backlog", "Settled requests not yet written."),
    "ledger_failures_total": ("failures", "Writes that failed or timed out."),
}
_OF_BREAKERS = {
    "upstream_failures_total": ("failures", "Requests that ended in 401, 403, a 5xx but 503, a break or a timeout."),
    "upstream_ejections_total": ("ejections", "Times that it was left out for failing on requests."),
}
_OF_ACCOUNTS = {
    "requests_in_flight": ("load.requests", "Requests at the engine."),
    "profile_drift_ratio": ("correction.drift", "Metered over the profile's joules, less one."),
}
_OF_METERS = {
    "meter_joules_total": ("totals.meter_joules", "GPU joules that the meter showed."),
    "idle_joules_total": ("totals.idle_joules", "The meter's joules while no request was in flight."),
    "unseen_joules_total": ("totals.unseen_joules", "The meter's joules for work that the gateway did not price."),
    "meter_outage_seconds_total": ("totals.unmetered_s", "Time that the meter did not cover."),
    "meter_up": ("healthy", "Whether the meter works."),
    "meter_owner": ("lease.owner", "Whether this gateway owns the meter."),
    "meter_refresh_seconds": ("refresh_s", "The time between the counter's last two values."),
    "power_watts": ("watts", "Mean GPU power over the last few readings."),
}


async def scrape(gateway: "Gateway", key_id: int | None, *, has_keys: bool) -> AsyncIterator[bytes]:
    """The series of one key or, with None, all of them. They come in pieces, between which requests go on."""
    accounting = gateway.accounting
    lines = _usage_lines(accounting.counters, key_id)
    while piece := "".join(islice(lines, _LINES_AT_ONCE)):
        yield piece.encode()
        await asyncio.sleep(0)
    if has_keys and accounting.status()["ledger"] == "ok":
        with suppress(ApiError):  # a scrape matters most while the ledger is down
            yield await accounting.ledger.read(_budget_series, key_id, everyone=key_id is None)
    if key_id is None:  # the rest tells of every key's traffic
        await gateway.scaling.refresh()
        engines = re.split(rb"(?m)^(?=# HELP )", await gateway.engine_metrics())
        ours = "".join((*_model_lines(gateway), *_request_lines(gateway))).encode() + generate_latest(_PROCESS)
        yield ours + b"".join(each for each in engines if b" ".join(each.split(b" ", 3)[:3]) + b" " not in ours)


def _budget_series(connection: "Connection", key_id: int | None) -> bytes:
    """The budgets of one key and its team or, with None, all."""
    from serving.ledger.balances import list_keys, list_teams

    keys, teams = (listing(connection, time.time(), key_id, budgets_only=True) for listing in (list_keys, list_teams))
    of_keys = {_labels(key=key["name"], period=key["budget_period"], team=key["team"]): key for key in keys}
    of_teams = {_labels(period=team["budget_period"], team=team["name"]): team for team in teams}
    of_team_budgets = {f"team_{name}": each for name, each in _OF_BUDGETS.items()}
    lines = *_families(_OF_BUDGETS, of_keys, itemgetter), *_families(of_team_budgets, of_teams, itemgetter)
    return "".join(lines).encode()


def _usage_lines(counters: Counters, only: int | None) -> Iterator[str]:
    def labels(key_id: int, model: str, team: str | None, **outcome: str) -> str:
        return _labels(key=counters.key_names[key_id], model=model, **outcome, team=team)

    outcomes, totals = counters.outcomes.copy(), counters.totals.copy()
    settled = ((labels(*cell, outcome=how), n) for (cell, how), n in outcomes.items() if only in (None, cell[0]))
    yield from _family("requests_total", "Settled requests.", settled)
    for name, (field, text) in _OF_TOTALS.items():
        samples = ((labels(*cell), getattr(each, field)) for cell, each in totals.items() if only in (None, cell[0]))
        yield from _family(name, text, samples)


def _model_lines(gateway: "Gateway") -> Iterator[str]:
    models, scaling, metering = gateway.models, gateway.scaling, gateway.accounting.metering
    replicas = {_labels(upstream=name): replica for name, replica in models.replicas.items()}
    up = ((labels, models.takes_requests(replica)) for labels, replica in replicas.items())
    yield from _family("upstream_up", "Whether the replica gets requests.", up)
    yield from _families(_OF_BREAKERS, {labels: replica.breaker for labels, replica in replicas.items()})
    yield from _families(_OF_ACCOUNTS, {_labels(upstream=name): each for name, each in metering.accounts.items()})
    # After a reload, a meter that drains may share its name with a later one, which then stands for both.
    yield from _families(_OF_METERS, {_labels(upstream=on.name): on for on in metering.sources if on.attributor})
    named = {model.name: model for model in models.values()}.items()
    loads = ((_labels(model=name, upstream=on), load) for name, model in named for on, load in scaling.loads(model))
    yield from _family("load", "The share of the replica's capacity that its traffic needs.", loads)
    needs = ((_labels(model=name), scaling.needed(model)) for name, model in named)
    yield from _family("replicas_needed", "The replicas to have ready one start-up from now.", needs)
    held: Counter[str] = Counter()
    for model in models.values():
        held[_labels(model=model.name)] += model.scheduler.held
    yield from _family("requests_held", "Requests in the queue.", held.items())
    yield from _family("config_reload_ok", "0 if the latest reload failed.", [("", not gateway.reload_failed)])


def _request_lines(gateway: "Gateway") -> Iterator[str]:
    counters, intake = gateway.accounting.counters, gateway.intake
    yield from _family("requests_open", "Requests being read, held or answered.", [("", len(intake.callers))])
    yield from _family("buffered_bytes", "The bodies and answers in memory.", [("", intake.buffered_bytes)])
    refusals = ((_labels(code=code), count) for code, count in counters.refusals.items())
    yield from _family("refusals_total", "Requests that were refused before they were admitted.", refusals)
    yield from _histogram("request_duration", "From admission to the last token.", counters.durations)
    yield from _histogram("time_to_first_token", "From admission to a stream's first event.", counters.first_tokens)
    yield from _histogram("held", "The time in the queue, of the requests that may wait.", counters.holds)
    if writer := gateway.accounting.writer:
        yield from _families(_OF_WRITER, {"": writer})


def _families(
    table: Mapping[str, tuple[str, str]], by_labels: Mapping[str, Any], getter: Callable[[str], Any] = attrgetter
) -> Iterator[str]:
    for name, (field, text) in table.items():
        yield from _family(name, text, zip(by_labels, map(getter(field), by_labels.values()), strict=True))


def _family(name: str, text: str, samples: Iterable[tuple[str, float | None]]) -> Iterator[str]:
    """A counter's or a gauge's lines. A value that is unknown has none."""
    yield _heading(name, text, "counter" if name.endswith("_total") else "gauge")
    yield from (f"sweetspot_{name}{labels} {float(value)}\n" for labels, value in samples if value is not None)


def _histogram(name: str, text: str, by_model: Mapping[str, Histogram]) -> Iterator[str]:
    yield _heading(f"{name}_seconds", text, "histogram")
    for model, histogram in by_model.items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds_s), "+Inf"]
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            yield f"sweetspot_{name}_seconds_bucket{_labels(le=bound, model=model)} {float(count)}\n"
        for part, value in (("count", sum(histogram.counts)), ("sum", histogram.sum_s)):
            yield f"sweetspot_{name}_seconds_{part}{_labels(model=model)} {float(value)}\n"


def _heading(name: str, text: str, kind: str) -> str:
    return f"# HELP sweetspot_{name} {text}\n# TYPE sweetspot_{name} {kind}\n"


@lru_cache(2**16)
def _labels(**values: str | None) -> str:
    escaped = ((value or "").replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for value in values.values())
    return "{" + ",".join(f'{name}="{value}"' for name, value in zip(values, escaped, strict=True)) + "}"
