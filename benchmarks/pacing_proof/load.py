"""Steady load on a server, with the GPU's counter beside it."""

import asyncio
import itertools
import json
import random
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np

from sweetspot.http import get
from sweetspot.pacing import PACE_HEADER, UNREAD_PACE_HEADER

RECORDINGS = Path(__file__).parents[2] / "measurements/pacing/recordings"
PERIOD_S, THINKING_TOKENS = 20, 300
_RECORDED_RATES = (0.2, 1, 5, 15)
_LONG_ANSWERS_SEED = 486  # its twenty requests have a mean of 1,237 tokens in and 280 out
_WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "on")  # a token each
_UNPACED_TOKEN_S = 0.01
_random = np.random.default_rng()  # no two prompts may share a cached prefix


def one_period(per_second, long_answers=False):
    """Random arrivals with Azure's conversation lengths, answers capped at 400: start, input and output."""
    if long_answers or per_second not in _RECORDED_RATES:
        draw = random.Random(_LONG_ANSWERS_SEED if long_answers else 0)
        lengths = draw.sample([each[1:] for each in one_period(15)], round(per_second * PERIOD_S))
        return sorted((draw.uniform(0, PERIOD_S - 0.02), *each) for each in lengths)
    rows = np.loadtxt(RECORDINGS / f"boost_{per_second:g}rps_pace0.requests.csv", delimiter=",", skiprows=1)
    return [(start_s, int(i), int(o)) for start_s, _, _, i, o in rows if start_s < PERIOD_S - 0.01]


class Traffic(NamedTuple):
    """A pace of None leaves it to the server."""

    per_second: float
    pace_ms: float | None = None
    unread_pace_ms: float | None = None
    long_answers: bool = False
    thinking: bool = False

    def unpaced(self):
        return self._replace(pace_ms=None, unread_pace_ms=None)

    def name(self, pace, engine):
        """What stands between the pace and any comma names the stock run to compare with."""
        words = [f"{pace} {self.per_second:g}/s", *["eagle"] * (engine == "eagle")]
        words += ["long answers"] * self.long_answers + ["thinking"] * self.thinking
        return " ".join(words) + (f", unread {self.unread_pace_ms:g} ms" if self.unread_pace_ms else "")


@dataclass
class Sent:
    start_s: float
    input_tokens: int
    output_tokens: int
    """Of the answer, after any thinking."""
    traffic: Traffic
    tokens_s: list[float] = field(default_factory=list)
    """When each event with answer text came."""
    ended: bool = False


class Load:
    """`shrink` divides every length and time, for a rehearsal with no GPU."""

    def __init__(self, url, recorder, shrink=1):
        self.url, self.recorder, self.shrink = url, recorder, shrink
        self.model = json.loads(get(f"{url}/models"))["data"][0]["id"]

    async def periodic(self, traffic, servers_pace_ms=0):
        """The same arrivals again and again. One whole period is measured, once the first answers have ended."""
        period, pace_ms = one_period(traffic.per_second, traffic.long_answers), traffic.pace_ms or servers_pace_ms
        settling_s = max(o for *_, o in period) * max(_UNPACED_TOKEN_S, pace_ms / 1000)
        settling_s += traffic.thinking * THINKING_TOKENS * _UNPACED_TOKEN_S

        async def arrivals(send):
            first_s = time.monotonic()
            for repeat in itertools.count():
                for start_s, i, o in period:
                    await asyncio.sleep(first_s + (repeat * PERIOD_S + start_s) / self.shrink - time.monotonic())
                    send(i, o, traffic)

        result = await self._measure(arrivals, settling_s, PERIOD_S, pace_ms)
        return result | {"unread_pace_ms": traffic.unread_pace_ms or 0}

    async def clients(self, count, pace_ms, settling_s, window_s, counted=False):
        """Each sends its next request as soon as it has an answer. If `counted`, vLLM's metrics give the tokens."""
        lengths = itertools.cycle(one_period(15))

        async def arrivals(send):
            async def client():
                for _, i, o in lengths:
                    await send(i, o, Traffic(0, pace_ms), stream=not counted)

            await asyncio.gather(*(client() for _ in range(count)))

        return await self._measure(arrivals, settling_s, window_s, pace_ms or 0, counted)

    async def batch(self, count, seconds, skip):
        """Like `clients`, but every answer runs to its end, and nothing is measured."""
        lengths, until_s = itertools.islice(itertools.cycle(one_period(15)), skip, None), time.monotonic() + seconds

        async def client(session):
            while time.monotonic() < until_s:
                _, i, o = next(lengths)
                await self._request(session, self._sent(i, o, Traffic(0)), stream=True)

        async with _session() as session:
            await asyncio.gather(asyncio.sleep(seconds), *(client(session) for _ in range(count)))

    def _sent(self, i, o, traffic):
        return Sent(time.monotonic(), max(1, i // self.shrink), max(1, o // self.shrink), traffic)

    async def _measure(self, arrivals, settling_s, window_s, pace_ms, counted=False):
        sent, tasks = [], []
        async with _session() as session:

            def send(i, o, traffic, stream=True):
                sent.append(self._sent(i, o, traffic))
                tasks.append(asyncio.create_task(self._request(session, sent[-1], stream)))
                return tasks[-1]

            tasks.append(asyncio.create_task(arrivals(send)))
            await asyncio.sleep(settling_s / self.shrink)
            since_s, before = time.monotonic(), counted and await _tokens(self.url)
            await asyncio.sleep(since_s + window_s / self.shrink - time.monotonic())
            until_s, after = time.monotonic(), counted and await _tokens(self.url)
            await self.recorder.tick_after(until_s + 0.3 + 3.5 * sent[0].traffic.thinking)  # and the last first words
            for task in tasks:
                task.cancel()
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome
        await asyncio.sleep(1)
        result = self._summary(sent, since_s, until_s, pace_ms)
        if counted:
            result["tokens_per_s"] = {name: (after[name] - before[name]) / (until_s - since_s) for name in after}
        return result

    async def _request(self, session, sent, stream):
        traffic, body = sent.traffic, {"model": self.model, "ignore_eos": True, "stream": stream}
        if traffic.thinking:
            path, text = "chat/completions", re.compile(rb'"content":"(?!")')
            body["messages"] = [{"role": "user", "content": " ".join(_random.choice(_WORDS, sent.input_tokens))}]
        else:
            path, text = "completions", re.compile(rb'"text"')
            body["prompt"] = _random.integers(100, 40_000, sent.input_tokens).tolist()
        body["max_tokens"] = sent.output_tokens + traffic.thinking * THINKING_TOKENS
        paces = {PACE_HEADER: traffic.pace_ms, UNREAD_PACE_HEADER: traffic.unread_pace_ms}
        headers = {name: f"{pace_ms:g}" for name, pace_ms in paces.items() if pace_ms is not None}
        async with session.post(f"{self.url}/{path}", json=body, headers=headers) as answer:
            if answer.status != 200:
                raise RuntimeError(f"{answer.status}: {await answer.text()}")
            async for line in answer.content:
                if line.startswith(b"data: {") and text.search(line):
                    sent.tokens_s.append(time.monotonic())
        sent.ended = True

    def _summary(self, sent, since_s, until_s, pace_ms):
        times, joules = np.array(self.recorder.ticks[:]).T
        result = {"window_s": until_s - since_s, "joules": np.diff(np.interp([since_s, until_s], times, joules))[0]}
        result["watts"] = result["joules"] / result["window_s"]
        if streamed := [each for each in sent if each.tokens_s]:
            first_s = [each.tokens_s[0] - each.start_s for each in streamed if since_s <= each.start_s < until_s]
            whole = [each for each in streamed if each.ended and each.start_s < sent[0].start_s + PERIOD_S - 0.01]
            writing_s = sum(each.tokens_s[-1] - each.tokens_s[0] for each in whole)
            gaps_s = [
                b - a for each in streamed for a, b in itertools.pairwise(each.tokens_s) if since_s <= b < until_s
            ]
            pace_s = pace_ms / 1000
            result |= {
                "first_token_ms": _percentiles_ms(first_s),
                "token_ms": 1000 * writing_s / max(1, sum(each.output_tokens - 1 for each in whole)),
                "tokens_per_event": sum(e.output_tokens - 1 for e in whole)
                / max(1, sum(len(e.tokens_s) - 1 for e in whole)),
                "gap_ms": _percentiles_ms(gaps_s),
                "gaps_within_1.2_paces": float(np.mean(np.array(gaps_s) <= 1.2 * pace_s)) if pace_s else None,
                "chunks_in_window": len(gaps_s) + len(first_s),
            }
            # start, first token, end (null if it was cut off after the window), input, output, pace
            result["requests"] = [
                [
                    *(round(at_s - since_s, 4) for at_s in (each.start_s, each.tokens_s[0])),
                    round(each.tokens_s[-1] - since_s, 4) if each.ended else None,
                    *(
                        each.input_tokens,
                        each.output_tokens,
                        pace_ms if each.traffic.pace_ms is None else each.traffic.pace_ms,
                    ),
                ]
                for each in streamed
            ]
        inside = (times >= sent[0].start_s) & (times <= until_s + 0.3)
        start_joules = np.interp(since_s, times, joules)
        result["counter"] = np.column_stack([times - since_s, joules - start_joules])[inside].round(3).tolist()
        return result


def _session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


def _percentiles_ms(seconds):
    return (
        dict(zip(("p50", "p95", "max"), (1000 * np.percentile(seconds, [50, 95, 100])).tolist(), strict=True))
        if seconds
        else None
    )


async def _tokens(url):
    text = await asyncio.to_thread(get, url.removesuffix("/v1") + "/metrics")
    names = ("prompt", "generation")
    return {name: float(re.search(rf"^vllm:{name}_tokens_total\S* (\S+)$", text, re.M)[1]) for name in names}
