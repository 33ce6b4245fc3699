import asyncio
import math
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from serving.accounting.service import Accounting
from serving.config import AccountingSettings
from serving.errors import ApiError
from serving.ledger.records import KEY_CACHE_S
from serving.metering.registry import ServedModel
from serving.pricing import Pricing, Usage
from sweetspot import InputError, load_profile, predict
from tests.accounting.books import add_key, balance, row, rows, totals
from tests.accounting.programs import free_port
from tests.accounting.rig import PROFILE

SMALL = "llama-3.2-1b@h100-trtllm"


def timeless(name):
    """These requests end the moment they begin, so their real seconds must not be priced."""
    return replace(load_profile(name), base_watts=None)


@asynccontextmanager
async def running(ledger=None, upstreams=None, **settings):
    accounting = Accounting(AccountingSettings(ledger=ledger, **settings))
    served = [ServedModel(*each) for each in upstreams or [("u", "m", timeless(PROFILE))]]
    await accounting.start()
    try:
        await accounting.metering.open_meters(served)
        await accounting.serve(served)
        yield accounting
    finally:
        await accounting.stop()


async def reserve(accounting, secret=None, model="m", cap=10, **pricing):
    key = await accounting.authenticate(secret and f"Bearer {secret}")
    cost = accounting.metering.accounts["u"].profiles[model].energy
    return await accounting.reserve(key, model, Pricing(cost, 1, **pricing), 100, cap, client_capped=True)


def alone(output_tokens=10, profile=PROFILE):
    return predict(100, output_tokens, concurrency=1, profile=profile).energy_joules


def test_only_the_first_settlement_counts_and_excess_is_reported(ledger):
    secret = add_key(ledger, joules=1e4)

    async def main():
        async with running(ledger) as accounting:
            reservation = await reserve(accounting, secret)
            assert balance(ledger)["reserved_joules"] == pytest.approx(alone())
            reservation.dispatched(accounting.metering.accounts["u"])
            assert reservation.settle("ok", Usage(100, 30)) is reservation.settle("error", None)
            assert await accounting.written() and len(rows(ledger)) == 1

    asyncio.run(main())
    assert (balance(ledger)["spent_joules"], balance(ledger)["reserved_joules"]) == (pytest.approx(alone(30)), 0)
    assert totals(ledger)["excess_joules"] == pytest.approx(alone(30) - alone())


def test_a_reservation_cancelled_at_any_moment_is_released(ledger):
    secret = add_key(ledger, joules=1e6)

    async def main():
        async with running(ledger) as accounting:
            for turns in [*range(12), *range(12, 600, 7)]:
                task = asyncio.create_task(reserve(accounting, secret))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not task.cancel():
                    task.result().settle("disconnect", None)

    asyncio.run(main())
    assert (balance(ledger)["reserved_joules"], balance(ledger)["spent_joules"]) == (0, 0)


def test_a_wait_for_the_ledger_ends_even_if_nothing_more_is_to_be_written(sqlite_ledger):
    async def main():
        async with running(sqlite_ledger, reservation_ttl_s=3600) as accounting:
            accounting.writer.write(row())
            first = accounting.writer.committed()
            await asyncio.sleep(0)
            assert await asyncio.wait_for(accounting.writer.committed(), 30) and await first

    asyncio.run(main())


def test_a_request_that_outlasts_the_reservation_ttl_keeps_its_reservation(sqlite_ledger):
    secret = add_key(sqlite_ledger, joules=alone() * 1.5)

    async def main():
        async with running(sqlite_ledger, reservation_ttl_s=2) as accounting:
            await reserve(accounting, secret)
            await asyncio.sleep(2.5)
            with pytest.raises(ApiError, match="other requests"):
                await reserve(accounting, secret)

    asyncio.run(main())


@pytest.mark.parametrize("usage", [Usage(10**30, -5, 10**40, math.nan), Usage(-1, 2**63, 0, 0)])
def test_absurd_usage_does_not_block_the_ledger(ledger, usage):
    async def main():
        async with running(ledger) as accounting:
            reservation = await reserve(accounting)
            reservation.dispatched(accounting.metering.accounts["u"])
            return math.isfinite(reservation.settle("ok", usage).corrected_joules) and await accounting.written()

    assert asyncio.run(main())


def test_an_absurd_cap_is_refused_for_its_price(sqlite_ledger):
    secret = add_key(sqlite_ledger, joules=1e6)

    async def main():
        async with running(sqlite_ledger) as accounting:
            await reserve(accounting, secret, cap=10**400, choices=10**400)

    with pytest.raises(ApiError, match="energy budget"):
        asyncio.run(main())


def test_extra_joules_are_reserved_and_charged_only_if_the_engine_worked(sqlite_ledger):
    secret = add_key(sqlite_ledger, joules=1e6)

    async def main():
        async with running(sqlite_ledger) as accounting:
            for usage in (Usage(100, 10), None):
                reservation = await reserve(accounting, secret, extra_joules=500)
                assert reservation.reserved_joules == pytest.approx(alone() + 500)
                reservation.dispatched(accounting.metering.accounts["u"])
                reservation.settle("ok", usage)

    asyncio.run(main())
    assert totals(sqlite_ledger)["energy_joules"] == pytest.approx(alone() + 500)


def test_two_models_on_one_engine_keep_their_own_profiles(sqlite_ledger):
    secret = add_key(sqlite_ledger, joules=1e6)
    upstreams = [("u", "m", timeless(PROFILE)), ("u", "small", timeless(SMALL))]

    async def main():
        async with running(sqlite_ledger, upstreams) as accounting:
            for model, profile in (("m", PROFILE), ("small", SMALL)):
                reservation = await reserve(accounting, secret, model)
                reservation.dispatched(accounting.metering.accounts["u"])
                charged = reservation.settle("ok", Usage(100, 10)).corrected_joules
                assert charged == reservation.reserved_joules == pytest.approx(alone(profile=profile))

    asyncio.run(main())


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer wrong", "Basic {}", "{}", "Bearer \udcff"])
def test_keys_are_needed_from_the_moment_that_one_exists(sqlite_ledger, header):
    async def main():
        async with running(sqlite_ledger) as accounting:
            assert await accounting.authenticate("Bearer anything") is None
            secret = add_key(sqlite_ledger, deadline_s=20, team="search")
            await asyncio.sleep(KEY_CACHE_S + 0.01)
            key = await accounting.authenticate(f"bearer  {secret} ")
            assert (key.name, key.team, key.deadline_s) == ("alice", "search", 20)
            await accounting.authenticate(header and header.format(secret))

    with pytest.raises(ApiError, match="API key"):
        asyncio.run(main())


def test_meters_that_count_the_same_gpu_are_refused(engines):
    meter, profile = engines().meter, load_profile(PROFILE)
    upstreams = [("a", "m", profile, meter), ("b", "n", profile, meter.removesuffix("/v1"))]
    with pytest.raises(InputError, match="charged twice"):
        asyncio.run(running(upstreams=upstreams).__aenter__())


def test_a_meter_out_of_reach_does_not_stop_the_start_but_a_wrong_one_does():
    async def status(meter):
        async with running(upstreams=[("u", "m", load_profile(PROFILE), meter)]) as accounting:
            return accounting.status()

    assert asyncio.run(status(f"trtllm:http://127.0.0.1:{free_port()}")) == {
        "ledger": "off",
        "meters": {"u": "failing"},
    }
    with pytest.raises(InputError, match=r"upstream u.*Unknown meter"):
        asyncio.run(status("wattmeter"))


def test_without_a_ledger_no_database_library_is_loaded():
    check = "import sys, serving.server; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
