"""Nobody pays for another's work, and work that the gateway does not price teaches it nothing."""

import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from serving.ledger.records import Batch
from serving.metering.attributor import Attributor, MeterShare
from serving.metering.engine_counts import engine_counts
from serving.metering.gpu_group import GpuGroup
from serving.metering.unseen import UnseenWork
from sweetspot import load_profile
from tests.accounting.books import row
from tests.accounting.rig import PROFILE, chat, eventually, model
from tests.accounting.test_attribution import Bench
from tests.energy.helpers import figures

ONE_JOULES = load_profile(PROFILE).energy.request(100, 200, 1)
IDLE_WATTS = 120


class Card(Bench):
    """A GPU whose requests each take a second."""

    def __init__(self, unseen=None):
        super().__init__()
        self.attributor = Attributor(IDLE_WATTS, 0.0, 0.0, unseen)

    def serve(self, count, dearer=1, other_watts=0):
        """Requests one after another. Gives the last few's shares, over what the profile expects of them."""
        shares = []
        for _ in range(count):
            self.attributor.begin(share := MeterShare(load_profile(PROFILE), 100, self.now_s))
            self.run(1, dearer * ONE_JOULES + other_watts)
            self.attributor.end(share, self.now_s, row(input_tokens=100, output_tokens=200, concurrency=1))
            shares.append(share)
        return shares

    def learned_watts(self):
        return [window.joules / window.seconds for window in self.attributor.complete_windows()]


def multiples(shares):
    return [share.joules / ONE_JOULES for share in shares]


@pytest.mark.parametrize("seen_at_rest", [True, False], ids=["begins at rest", "begins under load"])
def test_another_process_is_charged_to_nobody_and_teaches_nothing(seen_at_rest):
    card = Card()
    card.run(2, IDLE_WATTS)
    card.serve(5)
    card.run(2 * seen_at_rest, IDLE_WATTS + 2000)
    beside = card.serve(20, other_watts=2000)
    card.serve(5)
    after = card.serve(5)
    card.run(2, IDLE_WATTS)
    assert multiples(beside[1:]) == pytest.approx([1] * 19, rel=0.1) and not any(share.teaches for share in beside)
    assert card.unseen == pytest.approx(2000 * (20 + 2 * seen_at_rest), rel=0.05)
    assert all(share.teaches for share in after) and max(card.learned_watts()) < 1.1 * ONE_JOULES
    assert card.idle + card.unseen + sum(share.joules for share in card.final) == pytest.approx(card.counter)


@pytest.mark.parametrize("right_at_first", [False, True], ids=["from the start", "after a change of model"])
def test_a_profile_that_is_simply_wrong_is_charged_by_the_meter(right_at_first):
    card = Card()
    card.run(2, IDLE_WATTS)
    card.serve(5 * right_at_first)
    card.serve(3, dearer=4)
    card.run(2, IDLE_WATTS)
    later = card.serve(10, dearer=4)
    card.run(2, IDLE_WATTS)
    assert multiples(later[1:-1]) == pytest.approx([4] * 8, rel=0.05) and all(share.teaches for share in later)
    assert (card.unseen > 0) == right_at_first


def test_relayed_work_is_charged_to_nobody_while_another_gateway_has_requests_too():
    card = Card(unseen := UnseenWork(IDLE_WATTS))
    card.attributor.others_s = lambda start_s, end_s: end_s - start_s
    unseen.begin_relaying("speech", 0.0)
    beside = card.serve(10, dearer=2, other_watts=10 * ONE_JOULES)
    assert multiples(beside[1:-1]) == pytest.approx([1] * 8, rel=0.1) and card.unseen > 0


def test_a_gateway_tells_the_meters_owner_of_the_time_that_it_relays():
    gpus, told = GpuGroup("u", None, IDLE_WATTS, print), []
    gpus.lease.mark = lambda _, seconds: told.append(seconds)
    gpus.tick(Batch)
    gpus.unseen.begin_relaying("speech", 0.0)
    gpus.tick(Batch)
    assert told[0] == 0 < told[1]


def test_an_engines_counts_are_read_for_its_rank_alone():
    page = b"""# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="0",model_name="a} 9"} 2.0
vllm:num_requests_running{engine="1",model_name="a"} 3.0
vllm:num_requests_waiting{engine="1",model_name="a"} 1.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 1.0
vllm:request_success_total{engine="1",finished_reason="stop"} 1.5e+06
vllm:request_success_total{engine="1",finished_reason="length"} 4.0
"""
    assert [engine_counts(page, rank) for rank in (None, 0, 1, 2)] == [
        (6, 1500004, 2, None),
        (2, 0, 1, None),
        (4, 1500004, 1, None),
        None,
    ]


@contextmanager
def all_the_while(work):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        working.result()


@pytest.mark.parametrize("way", ["relayed", "straight to the engine", "fails after its work"])
def test_a_bystander_pays_only_for_its_own_work(sqlite_ledger, engines, gateways, way):
    engine = engines(token_s=0.005)
    engine.has_counts = way == "straight to the engine"
    gateway, hog = gateways(model(engine, metered=True), ledger=sqlite_ledger), chat(200, dearer=5)

    def directly():
        request = urllib.request.Request(engine.url + "/chat/completions", json.dumps(hog).encode())
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    work = {
        "relayed": lambda: gateway.call("/v1/audio/speech", hog),
        "straight to the engine": directly,
        "fails after its work": lambda: gateway.ask(max_tokens=200, then_fail_with=500),
    }
    before = gateway.call("/v1/energy/quote?concurrency=1", chat(100))[2]["energy_joules"]
    gateway.ask(max_tokens=200)
    with all_the_while(work[way]):
        eventually(lambda: engine.running)
        answers = [gateway.ask(max_tokens=100)[2] for _ in range(6)]
    for answer in answers:
        assert eventually(lambda: gateway.row(answer)["metered_joules"]) < 1.5 * before  # noqa: B023
    assert gateway.call("/v1/energy/quote?concurrency=1", chat(100))[2]["energy_joules"] < 1.5 * before
    gateway.stop()
    report = figures("report", "--ledger", sqlite_ledger)
    meter = report["meter"]
    assert (report["unseen_joules"] > 3 * before) == (way != "fails after its work")
    parts = report["metered_joules"] + sum(meter[f"{part}_joules"] for part in ("idle", "unseen", "withheld"))
    assert parts == pytest.approx(meter["meter_joules"])
