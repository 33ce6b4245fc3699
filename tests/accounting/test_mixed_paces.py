"""A paced engine's power comes in bursts when some tokens go at full speed. That is not work of someone else's."""

import math
import random
from dataclasses import dataclass, replace

import pytest

from serving.metering.attributor import Attributor, MeterShare
from serving.metering.load import Load, LoadMark
from sweetspot import load_profile
from sweetspot.pacing import Paces, Reader
from tests.accounting.books import row
from tests.accounting.rig import PROFILE

PACES, PROMPT, READING_S = Paces(25, 0), 500, 0.25


@dataclass(eq=False)
class Answer:
    share: MeterShare
    mark: LoadMark
    tokens: int
    unread: int
    reader: Reader
    written: int = 0


class PacedCard:
    """An engine that rests by the pacing rule, on a GPU that follows its profile, and an attributor on its counter."""

    def __init__(self, work_scale=1, **told):
        self.profile, self.answers = load_profile(PROFILE), []
        self.work_scale, self.told = work_scale, replace(self.profile, **told)
        self.now_s = self.read_s = self.counter = self.unseen = self.other_watts = 0.0
        self.attributor, self.load = Attributor(self.profile.idle_watts, 0.0, 0.0), Load(lambda: self.now_s)

    def send(self, unread, read):
        self.attributor.begin(share := MeterShare(self.told, PROMPT, self.now_s, pace_s=PACES.read_ms / 1000))
        reader = Reader((PACES.unread_ms if unread else PACES.read_ms) / 1000)
        self.answers.append(Answer(share, self.load.enter(1), unread + read, unread, reader))
        self._pass(self.profile.time.prefill(PROMPT), self.profile.energy.prefill(PROMPT))
        share.first_token_s = self.now_s

    def run(self, seconds):
        until_s = self.now_s + seconds
        while self.now_s < until_s:
            due_s = min((each.reader.due_s() for each in self.answers), default=math.inf)
            if (rest_s := min(due_s - self.now_s, READING_S, until_s - self.now_s)) > 1e-9:
                self._pass(rest_s, self.profile.idle_watts * rest_s)
            elif self.answers:
                self._step()
            else:
                return

    def _step(self):
        size, costs = len(self.answers), (self.profile.time, self.profile.energy)
        self._pass(*(size * cost.decode(PROMPT, 100, size) / 100 for cost in costs))
        for each in list(self.answers):
            each.written += 1
            each.reader.give(self.now_s, 1)
            if each.written == each.tokens:
                self._end(each)
            elif each.written == each.unread:
                each.reader.change_pace(PACES.read_ms / 1000)

    def _end(self, answer):
        self.answers.remove(answer)
        answer.share.pace_s = PACES.mean_ms(answer.tokens, answer.unread) / 1000
        facts = {"pace_ms": PACES.read_ms, "unread_pace_ms": PACES.unread_ms, "unread_tokens": answer.unread}
        facts |= {"input_tokens": PROMPT, "output_tokens": answer.tokens}
        self.attributor.end(answer.share, self.now_s, row(concurrency=self.load.leave(answer.mark)[1], **facts))

    def _pass(self, seconds, joules):
        self.now_s += seconds
        idle_joules = self.profile.idle_watts * seconds
        self.counter += idle_joules + self.work_scale * (joules - idle_joules) + self.other_watts * seconds
        if self.now_s >= self.read_s + READING_S:
            self.read_s = self.now_s
            self.attributor.read(self.now_s, self.counter)
            self.unseen += sum(each.unseen_joules for each in self.attributor.attribute(self.now_s))


@pytest.mark.parametrize("gap_s", [0.2, 1, 8])
@pytest.mark.parametrize(
    "kinds",
    [[(0, 200)], [(300, 250)], [(0, 400)] * 5 + [(250, 0)]],
    ids=["answers alone", "thinking first", "some not streamed"],
)
def test_no_joule_of_the_gateways_own_requests_is_unseen(kinds, gap_s):
    card, draw = PacedCard(), random.Random(0)
    for _ in range(60):
        card.send(*draw.choice(kinds))
        card.run(draw.expovariate(1 / gap_s))
    card.run(30)
    assert card.unseen == 0


@pytest.mark.parametrize(("unread", "other_watts"), [(0, 400), (300, 2000)])
def test_another_process_is_still_noticed(unread, other_watts):
    card = PacedCard()
    for number in range(40):
        card.other_watts = other_watts * (10 <= number < 30)
        card.send(unread, 250)
        card.run(3)
    card.run(30)
    assert card.unseen == pytest.approx(other_watts * 60, rel=0.2)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("work_scale", [3, 4, 6])
def test_a_profile_that_is_too_low_is_not_trusted_for_a_lull_between_bursts(work_scale, seed):
    card, draw = PacedCard(work_scale), random.Random(seed)
    for _ in range(150):
        card.send(*draw.choice([(0, 400)] * 15 + [(250, 0)]))
        card.run(draw.expovariate(1))
    card.run(30)
    assert card.unseen == 0


def test_one_burst_does_not_blind_a_profile_with_no_times_for_good():
    card = PacedCard(time=None, base_watts=None)
    for number in range(40):
        card.other_watts = 1000 * (10 <= number < 30)
        card.send(50 * (number == 2), 250)
        card.run(3)
    card.run(30)
    assert card.unseen == pytest.approx(1000 * 60, rel=0.2)
