import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.scheduler import RequestScheduler
from sweetspot import load_profile
from sweetspot.scheduling.dispatcher import Dispatcher
from sweetspot.scheduling.placement import Placement
from sweetspot.scheduling.settings import SchedulingSettings

PROFILE = load_profile("llama-3.1-8b@h200-vllm")


class Desk:
    """A dispatcher that has learnt that answers run to their caps."""

    def __init__(self, replicas=1, **settings):
        self.dispatcher = Dispatcher(PROFILE, SchedulingSettings(**settings))
        self.dispatcher.router.set_replicas(range(replicas))
        for entry in self.submit(output_tokens=50):
            self.dispatcher.finish(entry, 0, 50)

    def submit(self, now_s=0, **job):
        return self.dispatcher.submit(Placement(**{"input_tokens": 1000} | job), now_s)

    def replica(self, **job):
        return self.submit(**{"output_tokens": 200} | job)[0].replica


def test_held_requests_go_together_at_the_first_deadline():
    desk = Desk()
    assert desk.submit(0, deadline_s=20) == desk.submit(1, deadline_s=5) == []
    assert 5.9 < desk.dispatcher.due_s < 6
    assert len(desk.dispatcher.release_all(desk.dispatcher.due_s)) == 2
    assert desk.dispatcher.due_s == math.inf


def test_a_held_request_goes_along_only_if_the_running_steps_cover_it():
    desk = Desk()
    for tokens in (1000, 1000, 1000):  # so that long answers are expected to come
        desk.dispatcher.finish(desk.submit(output_tokens=tokens)[0], 0, tokens)
    desk.submit(0, deadline_s=20, output_tokens=100)
    desk.submit(0.5, deadline_s=20, output_tokens=900)
    assert [entry.output_tokens for entry in desk.submit(1, output_tokens=300)] == [300, 100]
    assert [entry.output_tokens for entry in desk.submit(1.1, output_tokens=950)] == [950, 900]


def test_a_full_queue_is_released_with_keys_in_turn():
    desk = Desk(max_held=6)
    assert not any(desk.submit(key=key, deadline_s=20) for key in "aaaab")
    assert [entry.key for entry in desk.submit(key="c", deadline_s=20)] == list("abcaaa")


def test_packing_fills_one_replica_to_the_target_and_balancing_spreads():
    packer, balancer = Desk(8, target_token_ms=10), Desk(8)
    packed = [packer.replica() for _ in range(40)]
    assert packed == sorted(packed)
    each_s = PROFILE.time.own(1000, 200) / 200
    assert packed.count(0) == int((0.010 - PROFILE.time.step) / each_s)
    assert sorted(balancer.replica() for _ in range(16)) == sorted([*range(8)] * 2)


@pytest.mark.parametrize("target", [None, 50])
def test_a_conversation_stays_with_its_prefix_until_that_replica_fails(target):
    desk = Desk(3, target_token_ms=target)
    assert desk.replica(conversation="c", exclude=frozenset({0, 1})) == 2
    for _ in range(3):
        desk.replica(exclude=frozenset({2}), output_tokens=4000)
    assert desk.replica(conversation="c", cached_tokens=900) == 2
    desk.dispatcher.router.set_replicas([0, 1])
    assert desk.replica(conversation="c", cached_tokens=900) != 2


@given(
    st.lists(st.tuples(st.floats(0, 5), st.sampled_from([None, 0, 0.01, 3, 20]), st.integers(0, 900), st.booleans())),
    st.integers(1, 4),
)
def test_every_request_goes_once_and_in_time(arrivals, replicas):
    desk, now_s, sent = Desk(replicas, max_held=5), 0, []
    for gap_s, deadline_s, tokens, finish in arrivals:
        now_s += gap_s
        if desk.dispatcher.due_s <= now_s:
            sent += desk.dispatcher.release_all(desk.dispatcher.due_s)
        sent += (leaving := desk.submit(now_s, deadline_s=deadline_s, output_tokens=tokens))
        assert deadline_s or leaving[0].held_s == 0
        for entry in leaving if finish else ():
            desk.dispatcher.finish(entry, now_s, tokens)
    if desk.dispatcher.due_s < math.inf:
        sent += desk.dispatcher.release_all(desk.dispatcher.due_s)
    assert len(set(sent)) == len(sent) == len(arrivals)
    assert all(entry.held_s <= (entry.deadline_s or 0) and entry.replica in range(replicas) for entry in sent)


def test_on_the_event_loop_a_leaver_is_dropped_and_draining_releases_the_rest():
    async def scenario():
        scheduler = RequestScheduler(PROFILE, SchedulingSettings())
        scheduler.router.set_replicas("a")
        *waiting, later, last = [Placement(input_tokens=10, deadline_s=500) for _ in range(5)]
        leaver, racer, stayer = tasks = [asyncio.create_task(scheduler.acquire(each)) for each in waiting]
        await asyncio.sleep(0)
        leaver.cancel()
        await asyncio.sleep(0)
        assert scheduler.held == 2
        racer.cancel()
        scheduler.drain()
        await asyncio.wait(tasks)
        assert stayer.result() == "a"
        scheduler.release(waiting[2], 5)
        scheduler.release(waiting[2], 5)
        assert scheduler._dispatcher.router.steps_left(0) == (0, 0)
        assert (await scheduler.acquire(later), later.held_s) == ("a", 0)
        scheduler.router.set_replicas(())
        assert await scheduler.acquire(last) is None

    asyncio.run(scenario())


def test_the_timer_releases_at_each_new_deadline():
    async def scenario():
        scheduler = RequestScheduler(PROFILE, SchedulingSettings())
        scheduler.router.set_replicas("a")
        for _ in range(2):
            places = [Placement(input_tokens=10, deadline_s=deadline_s) for deadline_s in (500, 0.05)]
            await asyncio.wait_for(asyncio.gather(*map(scheduler.acquire, places)), 60)
            assert all(place.held_s > 0 for place in places)
            for place in places:
                scheduler.release(place)

    asyncio.run(scenario())


def test_replicas_come_and_go_by_name_while_requests_run():
    async def scenario():
        scheduler, running = RequestScheduler(PROFILE, SchedulingSettings()), Placement(input_tokens=10, only=["a"])
        scheduler.router.set_replicas("ab")
        first = await scheduler.acquire(running)
        scheduler.router.set_replicas("cb")
        assert {await scheduler.acquire(Placement(input_tokens=10)) for _ in range(4)} == {"b", "c"}
        scheduler.release(running, 5)
        scheduler.router.set_replicas("a")
        assert first == await scheduler.acquire(Placement(input_tokens=10)) == "a"

    asyncio.run(scenario())


def test_a_held_request_keeps_to_its_replicas_when_another_comes():
    desk = Desk(2)
    desk.submit(deadline_s=20, only=[1])
    desk.dispatcher.router.set_replicas([2, 0, 1])
    assert [each.replica for each in desk.dispatcher.release_all(20)] == [1]
