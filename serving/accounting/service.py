"""The one object through which the gateway does its accounting. Call it from the event loop's thread."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from serving.accounting.counters import Counters
from serving.accounting.identity import digests_in, is_trusted, named_in
from serving.accounting.rate_limits import RateLimiter
from serving.accounting.refusals import bad_key, ledger_unavailable, over_budget
from serving.accounting.reservation import MAX_TOKENS, Reservation
from serving.config import AccountingSettings, ModelConfig
from serving.errors import ApiError, log
from serving.ledger.budgets import Claim, Denial
from serving.ledger.records import NO_KEY, Amendment, Batch, Key, Refusal, Row, digest
from serving.metering.registry import Metering, ServedModel
from serving.pricing import Pricing, Usage
from sweetspot import Profile

if TYPE_CHECKING:
    from serving.accounting.keyring import Keyring
    from serving.accounting.ledger_client import LedgerClient
    from serving.ledger.writer import Writer

_TICK_S = 1.0
_SHARED_KEY = Key(NO_KEY, "(shared key)")
"""Whoever sends one of the config's `shared_keys`, once the ledger has keys of its own."""


class Accounting:
    """Authenticates, reserves, meters and records. With no ledger it has no keys and stores nothing."""

    def __init__(self, settings: AccountingSettings) -> None:
        self.settings = settings
        self.metering = Metering(settings, self._metered, self.pending)
        self.counters, self.rates = Counters(), RateLimiter()
        self.writer: Writer | None = None
        self._ledger: LedgerClient | None = None
        self._keyring: Keyring | None = None

    @property
    def ledger(self) -> "LedgerClient":
        """The ledger to read from. Raises `ApiError` if there is none."""
        if self._ledger is None:
            raise ApiError(404, "no_ledger", "This gateway keeps no ledger. Start it with --ledger FILE_OR_URL.")
        return self._ledger

    async def start(self) -> None:
        """Open the ledger. Raises `InputError` if it cannot be opened."""
        if self.settings.ledger is None:
            log.info("There is no ledger, so nothing is stored, and anyone may use this gateway.")
        else:
            from serving.accounting.ledger_client import LedgerClient

            self._ledger = LedgerClient(self.settings, lambda: self.settings.keep_days)
            self.writer, self._keyring = self._ledger.writer, self._ledger.keyring
            self.metering.renew = self._ledger.renew
        self._ticking = asyncio.create_task(self._tick())

    async def stop(self) -> None:
        """After the last request has settled: read the meters once more, and write all that is left."""
        self._ticking.cancel()
        await self.metering.stop()
        if self._ledger:
            await self._ledger.close()

    async def serve(self, served: Sequence[ServedModel]) -> None:
        """Account for these models, whose meters are open, and then restore what was learned of them."""
        for learning in self.metering.replace(served):
            if self._ledger:
                from serving.ledger.training_windows import windows_of

                with suppress(ApiError):  # it then learns afresh
                    learning.restore(await self._ledger.read(windows_of, learning.upstream, learning.model))
        await self.metering.tick()

    def status(self) -> dict[str, Any]:
        return {
            "ledger": "off" if self.writer is None else "ok" if self.writer.available else "unavailable",
            "meters": {
                name: "ok" if account.gpus.healthy else "failing"
                for name, account in self.metering.accounts.items()
                if account.gpus.attributor
            },
        }

    async def authenticate(self, *authorizations: str | None, public: bool = False) -> Key | None:
        """The key in one of these Authorization headers, or None while the ledger has no key. Raises `ApiError`.

        Any shared keys are needed even then, except on a `public` route. They become ordinary keys with no limits.
        """
        required, shared = self.settings.needs_keys, self.settings.shared_keys
        is_shared = bool(shared) and not set(map(digest, shared)).isdisjoint(digests_in(authorizations))
        try:
            key = await self._keyring.authenticate(*authorizations, required=required) if self._keyring else None
            if key is None and shared and not (is_shared or public):
                raise bad_key(any(authorizations))
        except ApiError as refusal:
            if is_shared:
                return _SHARED_KEY
            self.counters.refusals[refusal.code] += 1  # but not in the ledger, to which a stranger may not write
            raise
        return key

    async def identify(
        self, authorizations: list[str], headers: dict[bytes, bytes], address: str, *, public: bool = False
    ) -> Key | None:
        """The key of the caller that a trusted router names, or else the key that the request presents."""
        identity, keyring = self.settings.identity, self._keyring
        if identity is None or keyring is None or not is_trusted(identity, headers, address):
            return await self.authenticate(*authorizations, public=public)
        if (name := named_in(headers, identity.header)) is None:
            with suppress(ApiError):
                return await keyring.authenticate(*authorizations, required=True)
        try:
            if (name := name or identity.default) is None:
                message = f"The request names no caller in {identity.header}, and has no key."
                raise ApiError(401, "invalid_api_key", message, kind="authentication_error")
            return await keyring.named(
                name, named_in(headers, identity.team_header), identity.max_keys, is_default=name == identity.default
            )
        except ApiError as refusal:
            self.refused(None, refusal)
            raise

    async def reserve(
        self, key: Key | None, model: str, pricing: Pricing, input_tokens: int, cap: int | None, *, client_capped: bool
    ) -> Reservation:
        """Admit a request, holding its worst case against the key's budget. `cap` is for each answer."""
        reservation = Reservation(key, model, pricing, input_tokens, self._record)
        if (writer := self.writer) is None:
            return reservation
        if not writer.available and writer.backlog >= self.settings.max_backlog:
            raise ledger_unavailable("no more requests can be recorded")
        if key is None or not key.budgeted:
            return reservation

        metered = [a for a in self.metering.accounts.values() if model in a.profiles and a.gpus.meter]
        pricing = pricing._replace(choices=min(pricing.choices, MAX_TOKENS))

        def worst_joules(output_tokens: int) -> float:
            usage = Usage(input_tokens, output_tokens * pricing.sequences)
            return max([pricing.of(usage), *(account.charge(model, pricing, usage).joules for account in metered)])

        flexible = not client_capped or cap is None
        most = self.settings.default_output_tokens if flexible else MAX_TOKENS
        cap = most if cap is None else max(0, min(most, cap))
        decision = await writer.reserve(Claim(reservation.id, key.id, worst_joules, cap, flexible, key.team))
        if decision is None:
            raise ledger_unavailable("this key's budget cannot be checked")
        if isinstance(decision, Denial):
            raise over_budget(decision, time.time())
        reservation.max_output_tokens, reservation.reserved_joules = decision.output_tokens, decision.joules
        reservation.started_at = decision.admitted_at
        return reservation

    def describe(self, model: str, upstreams: Iterable[str], profile: Profile, config: ModelConfig) -> None:
        """Record how a model is served from now on. Call it after `start`."""
        if self.writer:
            from serving.ledger.deployments import RecordedDeployment

            paces = {"pace_ms": config.pace_ms, "unread_pace_ms": config.unread_pace_ms}
            scheduling, vouched = config.scheduling.model_dump(), bool(config.profile_matches)
            setup = RecordedDeployment(model, tuple(upstreams), profile, scheduling, vouched=vouched, **paces)
            self.writer.pending().setups[model, time.time()] = setup.fields()

    def refused(self, key: Key | None, refusal: ApiError, *, shadow: bool = False) -> None:
        """Record that a known caller was turned away or, with `shadow`, that a limit would have done so."""
        if refusal.outcome == "disconnect":
            return
        if not shadow:
            self.counters.refusals[refusal.code] += 1
        if self.writer and self.writer.available:
            hour = int(time.time() // 3600)
            self.writer.pending().refusals[Refusal(hour, key.id if key else NO_KEY, refusal.code, shadow)] += 1

    def pending(self) -> Batch:
        """The ledger's next batch, to add to. With no ledger it is thrown away."""
        return self.writer.pending() if self.writer else Batch()

    async def written(self) -> bool:
        """Wait until what has just been recorded is committed. False if the ledger is down; it is then retried."""
        return self.writer is None or await self.writer.committed()

    def _record(self, row: Row, key: Key | None) -> None:
        self.counters.settled(row, key)
        if self.writer:
            self.writer.write(row)

    def _metered(self, row: Row, joules: float) -> None:
        self.counters.totals[row.key_id, row.model, row.team].amend(row, joules)
        self.pending().amendments.append(Amendment(row, joules))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            await self.metering.tick()
            if self._keyring:
                self._keyring.recover()
