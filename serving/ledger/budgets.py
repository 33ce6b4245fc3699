"""Budgets, their windows, and the rule that admits a request. No I/O."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sweetspot.errors import InputError

PERIODS = ("total", "hour", "day", "month")

_PERIOD_S = {"hour": 3600, "day": 86400}

# When the client gave no cap: an answer shorter than the first is not worth starting, and other requests in flight
# may not squeeze it below the second.
_USELESS_BELOW_TOKENS = 8
_SQUEEZED_TO_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Budget:
    """Joules that a key or a team may spend in total, or in each calendar hour, day or month (UTC)."""

    joules: float
    period: str = "total"

    def __post_init__(self) -> None:
        if not (math.isfinite(self.joules) and self.joules >= 0):
            raise InputError(f"the budget is {self.joules:g} J; give a finite amount of 0 or more")
        if self.period not in PERIODS:
            raise InputError(f"the budget's period is {self.period!r}; choose one of {', '.join(PERIODS)}")

    def __str__(self) -> str:
        amount = f"{self.joules:.12g} J"
        return f"{amount} in total" if self.period == "total" else f"{amount} per {self.period}"

    def window(self, now: float) -> tuple[float, float | None]:
        """The start of the window that holds `now`, and when the next one begins."""
        if self.period == "total":
            return 0.0, None
        if self.period == "month":
            today = datetime.fromtimestamp(now, UTC)
            following = datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
            return datetime(today.year, today.month, 1, tzinfo=UTC).timestamp(), following.timestamp()
        length = _PERIOD_S[self.period]
        start = now // length * length
        return start, start + length


def iso_time(unix_s: float | None) -> str | None:
    return None if unix_s is None else datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True, slots=True)
class Claim:
    """A request's bid for budget. `worst_joules` prices an output cap; a `flexible` cap may be lowered to fit."""

    id: str
    key_id: int
    worst_joules: Callable[[int], float]
    output_tokens: int
    flexible: bool
    team: str | None = None

    def affordable_tokens(self, joules: float) -> int:
        """The largest cap, up to the one asked for, that these joules buy."""
        return bisect_right(range(1, self.output_tokens + 1), joules, key=self.worst_joules)


@dataclass(frozen=True, slots=True)
class Grant:
    """An admitted claim. Its charge falls in the window that holds `admitted_at`."""

    output_tokens: int
    joules: float
    admitted_at: float


@dataclass(slots=True)
class Balance:
    """What a key, or else a `team`, has spent and reserved of its budget in the window that holds the time `at`."""

    budget: Budget
    spent_joules: float
    reserved_joules: float
    at: float
    team: str | None = None


@dataclass(frozen=True, slots=True)
class Denial:
    """A refused claim. It is `temporary` if it would fit once the key's requests in flight have ended."""

    balance: Balance
    needed_joules: float
    affordable_tokens: int
    temporary: bool


def admit_to_all(claim: Claim, balances: list[Balance], now: float) -> Grant | Denial:
    """Admit the claim only if it fits every balance, and then hold it against each."""
    if not balances:  # the budget was lifted after the gateway last read the keys
        return Grant(claim.output_tokens, claim.worst_joules(claim.output_tokens), now)
    decisions = [admit(claim, balance) for balance in balances]
    if denials := [each for each in decisions if isinstance(each, Denial)]:
        return min(denials, key=lambda denial: (denial.temporary, denial.affordable_tokens))
    grant = min((each for each in decisions if isinstance(each, Grant)), key=lambda each: each.output_tokens)
    for balance in balances:
        balance.reserved_joules += grant.joules
    return grant


def admit(claim: Claim, balance: Balance) -> Grant | Denial:
    """Admit the claim only if what is settled, what is reserved and its worst case fit the budget together."""
    unspent = balance.budget.joules - balance.spent_joules
    free = unspent - balance.reserved_joules
    tokens = claim.output_tokens
    needed = claim.worst_joules(tokens)
    if claim.flexible and needed > free / 2:
        # Half of what is free, so that one request with no cap does not lock out the key's others.
        floor = min(claim.affordable_tokens(unspent), _SQUEEZED_TO_TOKENS)
        tokens = min(tokens, max(claim.affordable_tokens(free / 2), floor, _USELESS_BELOW_TOKENS))
        needed = claim.worst_joules(tokens)
    if needed <= free:
        return Grant(tokens, needed, balance.at)
    return Denial(replace(balance), needed, claim.affordable_tokens(unspent), needed <= unspent)
