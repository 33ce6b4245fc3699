"""A revoked key stops working for as long as the ledger answers, whatever else holds the gateway up."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import pytest

from serving.accounting import keyring as module
from serving.errors import ApiError
from serving.ledger import keys
from serving.ledger.opening import opened
from serving.ledger.records import KEY_CACHE_S
from serving.ledger.threads import Threads
from tests.accounting.books import add_key


class Rig:
    """A keyring with one key. While `answering` is clear, the ledger's answers are kept back."""

    def __init__(self, database, secret):
        self.database, self.secret, self.threads = database, secret, Threads(2)
        self.keyring = module.Keyring(database, self.threads)
        self.has_read, self.answering = threading.Event(), threading.Event()
        self.answering.set()

    def load_keys(self, *arguments):
        found = keys.load_keys(*arguments)
        self.has_read.set()
        self.answering.wait(10)
        return found

    def close(self):
        self.answering.set()
        self.threads.close()

    async def revoke(self):
        keys.revoke_key(self.database, "alice")
        await asyncio.sleep(KEY_CACHE_S + 0.01)

    async def admits(self):
        try:
            return (await self.keyring.authenticate(f"Bearer {self.secret}", required=False)).name == "alice"
        except ApiError:
            return False

    async def asking(self):
        """A request whose read of the keys is under way."""
        self.answering.clear()
        request = asyncio.create_task(self.admits())
        await asyncio.to_thread(self.has_read.wait)
        return request


@pytest.fixture
def rig(sqlite_ledger, monkeypatch):
    secret = add_key(sqlite_ledger)
    with opened(sqlite_ledger, writes=True) as database, closing(Rig(database, secret)) as rig:
        monkeypatch.setattr(module, "load_keys", rig.load_keys)
        yield rig


def test_a_pause_of_the_gateway_is_no_outage_of_the_ledger(rig):
    async def main():
        await rig.revoke()
        request = await rig.asking()
        time.sleep(1.1)
        await asyncio.sleep(0.01)
        rig.answering.set()
        return await request

    assert not asyncio.run(main())


def test_a_read_from_before_a_revocation_admits_no_later_request(rig, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", 10)

    async def main():
        earlier = await rig.asking()
        await rig.revoke()
        later = asyncio.create_task(rig.admits())
        await asyncio.sleep(0)
        rig.answering.set()
        return await earlier, await later

    assert asyncio.run(main()) == (True, False)


def test_the_keys_are_read_while_other_work_has_every_thread(rig):
    async def main():
        loop, done = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, done.wait)
        try:
            await rig.revoke()
            return await rig.admits()
        finally:
            done.set()

    assert not asyncio.run(main())


def test_the_last_copy_holds_while_the_ledger_is_silent_and_no_longer(rig):
    async def main():
        await rig.revoke()
        assert await (await rig.asking())
        rig.answering.set()
        async with asyncio.timeout(10):
            while await rig.admits():
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_the_first_request_after_an_outage_meets_the_new_keys(rig, monkeypatch):
    async def main():
        with monkeypatch.context() as outage:
            outage.setattr(module, "load_keys", Mock(side_effect=ConnectionRefusedError))
            assert await rig.admits()
        await rig.revoke()
        return await rig.admits()

    monkeypatch.setattr(module, "_PATIENCE_S", 10)
    assert not asyncio.run(main())


def test_each_read_of_a_slow_ledger_is_waited_for(rig, monkeypatch):
    def slowly(*arguments):
        found = rig.load_keys(*arguments)
        time.sleep(1.3)
        return found

    async def main():
        earlier = await rig.asking()
        await rig.revoke()
        rig.answering.set()
        return await rig.admits(), await earlier

    monkeypatch.setattr(module, "load_keys", slowly)
    monkeypatch.setattr(module, "_PATIENCE_S", 2)
    assert asyncio.run(main()) == (False, True)
