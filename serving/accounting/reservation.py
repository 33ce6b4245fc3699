"""A request's reservation: what is held of its budget, from its admission until its row is written."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from serving.errors import Outcome
from serving.ledger.records import NO_KEY, Key, Row, request_id
from serving.metering.attributor import MeterShare
from serving.metering.charges import ReplicaEnergy
from serving.metering.load import LoadMark
from serving.pricing import Pricing, Usage
from sweetspot.pacing import FULL_SPEED, Paces

MAX_TOKENS = 2**40  # above any real count, and far below what a sum in the ledger can hold


@dataclass(slots=True, eq=False)
class Reservation:
    """One admitted request, made by `Accounting.reserve`. If `max_output_tokens` is not None, it is the cap."""

    key: Key | None
    model: str
    pricing: Pricing
    input_tokens: int
    _record: Callable[[Row, Key | None], None]
    facts: dict[str, Any] = field(default_factory=dict)
    """The fields of its row that only the pipeline knows."""
    max_output_tokens: int | None = None
    reserved_joules: float | None = None
    paces: Paces | None = None
    """Those that the engine was given."""
    unread_tokens: int = 0
    started_at: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: request_id(time.time()))
    _started_s: float = field(default_factory=time.monotonic)
    _account: ReplicaEnergy | None = None
    _mark: LoadMark | None = None
    _share: MeterShare | None = None
    _row: Row | None = None

    @property
    def engine_s(self) -> float:
        """How long the engine has had the request."""
        return time.monotonic() - self._mark.time_s if self._mark else 0.0

    def dispatched(
        self, account: ReplicaEnergy, paces: Paces = FULL_SPEED, tokens_per_step: float | None = None
    ) -> None:
        """Note that the request is about to be sent to this replica, and that no earlier one has worked on it."""
        now_s = time.monotonic()
        self._leave()
        self._end_share(now_s, None)
        self._account, self.paces = account, paces
        self.facts["tokens_per_step"], account.tokens_per_step = tokens_per_step, tokens_per_step or 1.0
        self._mark = account.load.enter(self.pricing.sequences, self.pricing.prompts)
        if attributor := account.gpus.attributor:
            profile, pricing = account.learned or account.profile(self.model), self.pricing
            self._share = MeterShare(profile, self.input_tokens, now_s, pricing.extra_joules, pricing.sequences > 0)
            self._share.pace_s = max(paces) / 1000
            self._share.correction = 1.0 if account.learned else account.correction.factor
            attributor.begin(self._share)

    def first_token(self) -> float:
        """Note that the first token has come, and return the seconds since admission."""
        now_s = time.monotonic()
        if self._share is not None and self._share.first_token_s is None:
            self._share.first_token_s = now_s
        return now_s - self._started_s

    def settle(self, outcome: Outcome, usage: Usage | None, extra_share: float = 1.0) -> Row:
        """Charge the request and release its reservation. Only the first call counts. No usage means no work.

        `extra_share` is how much of the reserved extra work was done. The row's `corrected_joules` is the charge, until
        a meter amends it.
        """
        if self._row is not None:
            return self._row
        now_s, account = time.monotonic(), self._account
        joules = charge = 0.0
        engine_s, concurrency = self._leave()
        usage = _plausible(usage, concurrency) if usage and account else None
        unread_tokens = max(0, min(self.unread_tokens, usage.output_tokens)) if usage else None
        if usage and account and self.paces:
            pace_ms = self.paces.mean_ms(usage.output_tokens, unread_tokens or 0)
            pricing = self.pricing._replace(extra_joules=self.pricing.extra_joules * extra_share)
            ended_s = engine_s if outcome == "ok" else None  # the seconds of a broken answer say nothing of its work
            joules, charge = account.charge(
                self.model, pricing, usage, ended_s, paced=pace_ms > 0, reserved_joules=self.reserved_joules
            )
            if self._share is not None:
                self._share.extra_joules *= extra_share
                self._share.pace_s = pace_ms / 1000
            account.gpus.spread(charge, now_s - engine_s, now_s)
        tokens = (usage.input_tokens, usage.cached_tokens, usage.output_tokens) if usage else (0, 0, 0)
        self._row = row = Row(
            self.id,
            self.started_at,
            now_s - self._started_s,
            self.key.id if self.key else NO_KEY,
            self.model,
            account.name if account else None,
            account.profiles[self.model].name if account else None,
            outcome,
            *tokens,
            concurrency if usage else None,
            joules,
            charge,
            self.reserved_joules,
            pace_ms=self.paces.read_ms if self.paces else None,
            unread_pace_ms=self.paces.unread_ms if self.paces else None,
            unread_tokens=unread_tokens,
            team=(self.key and self.key.team) or "",
            **self.facts,
        )
        self._end_share(now_s, row if usage else None)
        self._record(row, self.key)
        return row

    def _leave(self) -> tuple[float, float]:
        mark, self._mark = self._mark, None
        return self._account.load.leave(mark) if self._account and mark else (0.0, 1.0)

    def _end_share(self, now_s: float, row: Row | None) -> None:
        share, self._share = self._share, None
        if share and self._account and (attributor := self._account.gpus.attributor):
            if row:
                attributor.end(share, now_s, row, self.pricing.prompts, self.pricing.sequences)
            else:
                attributor.abandon(share, now_s)


def _plausible(usage: Usage, concurrency: float) -> Usage:
    """An engine's counts within what the ledger can store, since a row that it refused would block all behind it."""
    prompt, output, cached, _ = usage
    prompt, output = (int(min(each, MAX_TOKENS)) if each > 0 else 0 for each in (prompt, output))
    return Usage(prompt, output, None if cached is None else int(min(cached, prompt)) if cached > 0 else 0, concurrency)
