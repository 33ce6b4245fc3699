"""Every replica's account and every meter, as the config comes and goes."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from serving.config import AccountingSettings
from serving.ledger.records import Batch, Row
from serving.metering.attributor import MeterShare
from serving.metering.charges import ReplicaEnergy
from serving.metering.correction import Correction
from serving.metering.gpu_group import GpuGroup
from serving.metering.learning import Learning
from serving.metering.load import Load
from serving.metering.meter_lease import Renew
from sweetspot import Profile


class ServedModel(NamedTuple):
    """A model on a replica. It is not `known` until an engine has answered, and nothing is learned until then."""

    replica: str
    model: str
    profile: Profile
    meter: str | None = None
    known: bool = True


class Metering:
    """Every replica's account and meter. `on_metered` gets each request's final share of a meter."""

    def __init__(
        self, settings: AccountingSettings, on_metered: Callable[[Row, float], None], pending: Callable[[], Batch]
    ) -> None:
        self.accounts: dict[str, ReplicaEnergy] = {}
        self.sources: list[GpuGroup] = []
        self.renew: Renew | None = None
        """The way to the ledger's leases, if there is a ledger."""
        self._settings, self._on_metered, self._pending = settings, on_metered, pending
        self._owners: dict[str, str] = {}
        self._labels: Counter[str] = Counter()

    def _add(self, served: ServedModel) -> None:
        """Note that a replica serves a model. Replicas with the same meter share a source, which is charged once."""
        replica, model, profile, meter, _ = served
        account, correction = self.accounts.get(replica), Correction(self._settings.correction_half_life_s)
        if account is None or account.gpus.meter != meter:
            source = self._source(replica, meter, profile)
            load = source.loads.setdefault(replica, Load())
            profiles = dict(account.profiles) if account else {}
            account = self.accounts[replica] = ReplicaEnergy(replica, source, load, correction, profiles)
        elif account.profiles.get(model, profile) != profile:  # the correction was of the other profile
            account.correction = correction
        account.profiles[model] = profile

    async def open_meters(self, served: Sequence[ServedModel], *, strict: bool = True) -> None:
        """Open the meters of what is to be `served`. Raises `InputError` for a wrong one."""
        metered = [each for each in served if each.meter is not None]
        meters = {each.meter for each in metered}
        self._owners.clear()
        for source in self.sources:
            self._owners |= dict.fromkeys(source.devices if source.meter in meters else (), source.name)
        for each in metered:
            names = dict.fromkeys(other.replica for other in metered if other.meter == each.meter)
            source = self._source("+".join(names), each.meter, each.profile)
            await source.start(self._settings.meter_interval_s, self._owners, self.renew, strict=strict)

    def replace(self, served: Sequence[ServedModel]) -> list[Learning]:
        """Serve these from now on. What requests in flight still need stays until `keep_only`.

        Returns the learning that begins, on a meter that counts one model on one replica. Several cannot be told apart.
        """
        for each in served:
            self._add(each)
        begun = []
        for source in self.sources:
            on_it = [each for each in served if each.meter is not None and each.meter == source.meter]
            if len(on_it) != 1 or not on_it[0].known:
                source.learning = None
            elif source.learning and (source.learning.upstream, source.learning.model) == on_it[0][:2]:
                source.learning.start_from(on_it[0].profile)
            else:
                source.learning = Learning(*on_it[0][:3], self._settings.correction_half_life_s)
                begun.append(source.learning)
        return begun

    async def keep_only(self, served: Collection[ServedModel]) -> None:
        """Forget all else, and stop its meters."""
        models, meters = {(each.replica, each.model) for each in served}, {each.meter for each in served} - {None}
        for name, account in list(self.accounts.items()):
            account.profiles = {model: each for model, each in account.profiles.items() if (name, model) in models}
            if not account.profiles:
                del self.accounts[name]
        used = {account.gpus for account in self.accounts.values()}
        gone = [each for each in self.sources if each not in used and each.meter not in meters and not each.busy]
        self.sources = [source for source in self.sources if source not in gone]
        places = {(each.replica, each.meter) for each in served}
        for source in self.sources:
            source.loads = {name: load for name, load in source.loads.items() if (name, source.meter) in places}
        await asyncio.gather(*(source.stop(self._pending) for source in gone))

    async def stop(self) -> None:
        await asyncio.gather(*(source.stop(self._pending) for source in self.sources))

    async def tick(self) -> None:
        """Record what the meters have shown, and refit the profiles that are due."""
        for source in self.sources:
            source.tick(self._pending)
        for account in list(self.accounts.values()):
            if (learning := account.gpus.learning) and learning.upstream == account.name:
                await learning.refit(account.tokens_per_step)

    def _source(self, name: str, meter: str | None, profile: Profile) -> GpuGroup:
        source = next((each for each in self.sources if meter is not None and each.meter == meter), None)
        if source is None:
            self._labels[name] += 1
            label = name if self._labels[name] == 1 else f"{name} ({self._labels[name]})"
            self.sources.append(source := GpuGroup(label, meter, profile.idle_watts, self._learn))
        return source

    def _learn(self, share: MeterShare, charge: float) -> None:
        row = share.row
        assert row is not None
        if share.teaches and (account := self.accounts.get(row.upstream or "")):
            account.correction.learn(row.profile_joules, share.joules, row.duration_s, time.monotonic())
        self._on_metered(row, charge)
