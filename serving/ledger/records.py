"""The values that pass between a gateway and its ledger. Their fields are the columns of its tables."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from serving.ledger.budgets import Claim

NO_KEY = 0  # the key id of requests served while no key existed
KEY_CACHE_S = 0.25  # how old a gateway's copy of the keys may be
LEASE_S = 15.0  # how long a meter stays with an owner that has fallen silent
TIMELINE_STEP_S = 5
TIMELINE_KEPT_S = 86400
KEY_TRUNCATION = ("max_input_tokens", "max_joules", "max_joules_per_token", "strategy", "keep_first")
PROFILE_MISMATCH, PROFILE_UNVERIFIED = PROFILE_WARNINGS = ("profile_mismatch", "profile_unverified")


class Rate(NamedTuple):
    """The limits on a key's or a team's requests, at each gateway. `holder` is such as "team 'search'"."""

    holder: str
    requests_per_minute: int | None
    max_in_flight: int | None


@dataclass(frozen=True, slots=True)
class Key:
    """An API key, without its secret."""

    id: int
    name: str
    team: str | None = None
    admin: bool = False
    deadline_s: float | None = None
    pace_ms: float | None = None
    unread_pace_ms: float | None = None
    truncation: tuple[tuple[str, float | str], ...] = ()
    """The settings, among `KEY_TRUNCATION`, that it has in the place of a model's."""
    budgeted: bool = False
    """Whether it or its team has a budget."""
    rates: tuple[Rate, ...] = ()
    models: frozenset[str] | None = None
    """The only ones that it may use."""
    metrics_only: bool = False
    may_raise_priority: bool = False
    revoked: bool = False
    restricted: bool = False
    """Whether the operator has revoked it, or given it a limit of its own."""
    caller: tuple[str | None, str] | None = None
    """The team and the name by which a trusted router names its holder. None for an admin's or a metrics key."""


def digest(secret: str) -> str:
    """What is stored of a secret. It has 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def id_prefix(unix_s: float) -> str:
    """The start of every request id made in this millisecond."""
    return f"req_{int(unix_s * 1000):012x}"


def request_id(unix_s: float) -> str:
    return id_prefix(unix_s) + os.urandom(10).hex()


class Row(NamedTuple):
    """A settled request. `concurrency` is None if no engine worked on it, and `cached_tokens` if none said."""

    id: str
    started_at: float
    duration_s: float
    key_id: int
    model: str
    upstream: str | None
    profile: str | None
    outcome: str
    input_tokens: int
    cached_tokens: int | None
    output_tokens: int
    concurrency: float | None
    profile_joules: float
    corrected_joules: float
    reserved_joules: float | None
    tokens_before: int | None = None
    tokens_after: int | None = None
    saved_joules: float | None = None
    shadow: bool = False
    """Whether the three before are only what a limit would have done."""
    profile_warning: str | None = None
    pace_ms: float | None = None
    """The pace that the engine was given: 0 is full speed. None if the request never reached one."""
    deadline_s: float | None = None
    held_s: float | None = None
    """None in the rows of the first release, which did not record it."""
    cached_before: int | None = None
    """The cache hits that a truncated prompt would have had uncut."""
    is_summary: bool | None = None
    """The gateway made this request itself, to shorten another."""
    tower_joules: float | None = None
    pruned_tokens: int | None = None
    pruned_tower_joules: float | None = None
    unread_pace_ms: float | None = None
    unread_tokens: int | None = None
    """How many of the output tokens were not streamed answer text. The others had `pace_ms`."""
    tokens_per_step: float | None = None
    """What a step of the engine gave each answer at the time, if the engine said. Speculation makes it over 1."""
    team: str | None = None
    """Its key's team at the time, or "" for none. None in rows from before schema 0006."""
    error_status: int | None = None
    """The HTTP status of the error that ended it."""

    def excess_joules(self, charged_joules: float) -> float:
        """How far a charge is above what was reserved for this request."""
        return 0.0 if self.reserved_joules is None else max(0.0, charged_joules - self.reserved_joules)


@dataclass(slots=True)
class Totals:
    """The columns of `usage` and `totals`. `estimated_joules` is of the requests that no meter has amended."""

    requests: int = 0
    unserved_requests: int = 0
    metered_requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_joules: float = 0.0
    metered_joules: float = 0.0
    metered_profile_joules: float = 0.0
    metered_corrected_joules: float = 0.0
    excess_joules: float = 0.0
    truncated_requests: int = 0
    saved_joules: float = 0.0
    shadow_requests: int = 0
    shadow_saved_joules: float = 0.0
    profile_mismatch_requests: int = 0
    profile_unverified_requests: int = 0
    stated_joules: float = 0.0
    """Every estimate, amended or not. Unlike a sum of the others, it never falls by rounding. Not stored."""

    def add(self, row: Row) -> None:
        if row.concurrency is None:
            self.unserved_requests += 1
            return
        self.requests += 1
        self.profile_mismatch_requests += row.profile_warning == PROFILE_MISMATCH
        self.profile_unverified_requests += row.profile_warning == PROFILE_UNVERIFIED
        self.input_tokens += row.input_tokens
        self.output_tokens += row.output_tokens
        self.estimated_joules += row.corrected_joules
        self.stated_joules += row.corrected_joules
        self.excess_joules += row.excess_joules(row.corrected_joules)
        if row.saved_joules is not None and row.shadow:
            self.shadow_requests += 1
            self.shadow_saved_joules += row.saved_joules
        elif row.saved_joules is not None:
            self.truncated_requests += 1
            self.saved_joules += row.saved_joules

    def amend(self, row: Row, metered_joules: float) -> None:
        self.metered_requests += 1
        self.estimated_joules -= row.corrected_joules
        self.metered_joules += metered_joules
        self.metered_profile_joules += row.profile_joules
        self.metered_corrected_joules += row.corrected_joules
        self.excess_joules += row.excess_joules(metered_joules) - row.excess_joules(row.corrected_joules)


class Stored(NamedTuple):
    """A response that an engine keeps. `upstream` is None while its id is only claimed, and `tokens` until it ends."""

    id: str
    key_id: int
    created_at: float
    upstream: str | None = None
    tokens: int | None = None


class Refusal(NamedTuple):
    """Why a key's request was turned away or, with `shadow`, why a limit would have turned it away."""

    hour: int
    key_id: int
    code: str
    shadow: bool


Marks = list[tuple[float, float]]
"""Times, each with the seconds that a gateway's requests had spent on some GPUs by then."""


class LeaseHolder(NamedTuple):
    """A gateway that reads a meter. `accounted_at` is up to when it has put the meter's time in the ledger."""

    holder: str
    devices: tuple[str, ...]
    marks: Marks
    accounted_at: float | None
    leaving: bool


class Lease(NamedTuple):
    """The ledger's answer to a gateway that reads a meter.

    `owned_since` is None unless the applicant owns the meter. `others` are the other holders, of whom some live.
    """

    owned_since: float | None
    accounted_at: float | None
    others: dict[str, Marks]
    living: set[str]
    maybe_living: set[str]


class Amendment(NamedTuple):
    row: Row
    metered_joules: float


@dataclass(slots=True)
class MeterHour:
    """A meter's totals. `withheld_joules` went to requests that it saw only in part, which keep their estimates.

    `unseen_joules` went to work that no gateway priced.
    """

    metered_s: float = 0.0
    unmetered_s: float = 0.0
    meter_joules: float = 0.0
    idle_joules: float = 0.0
    withheld_joules: float = 0.0
    unseen_joules: float = 0.0


@dataclass(slots=True)
class TimelineStep:
    request_s: float = 0.0
    estimated_joules: float = 0.0
    metered_s: float = 0.0
    meter_joules: float = 0.0


@dataclass
class Batch:
    """What one transaction writes. Meter hours and timeline steps are totals so far, keyed by time and source."""

    rows: list[Row] = field(default_factory=list)
    amendments: list[Amendment] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    releases: list[tuple[int, str]] = field(default_factory=list)
    meters: dict[tuple[int, str], tuple[float, ...]] = field(default_factory=dict)
    timeline: dict[tuple[int, str], tuple[float, ...]] = field(default_factory=dict)
    responses: list[Stored] = field(default_factory=list)
    windows: dict[tuple[str, int], tuple[str, str]] = field(default_factory=dict)
    setups: dict[tuple[str, float], str] = field(default_factory=dict)
    meter_replicas: set[tuple[str, str]] = field(default_factory=set)
    refusals: Counter[Refusal] = field(default_factory=Counter)
    heartbeat: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def extend(self, later: "Batch") -> None:
        """Take in what a later batch holds."""
        for name, more in vars(later).items():
            if isinstance(more, list):
                getattr(self, name).extend(more)
            elif name != "heartbeat":
                getattr(self, name).update(more)
