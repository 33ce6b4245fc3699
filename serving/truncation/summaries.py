"""Asking for the summaries that the `summarize` strategy has left room for, and remembering them."""

import asyncio
import hashlib
import math
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, Protocol

import orjson

from serving.api.answers import said
from serving.api.dialects import CHAT, Json
from serving.api.request import LIMIT_HEADERS, Request
from serving.config import ModelConfig
from serving.errors import ApiError
from serving.faults import Fault
from serving.pricing import Pricing
from serving.truncation.planner import Planner, RequestPlan
from serving.truncation.strategies.summarize import Summarize

MOST_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024  # all but the text
_RETRY_S = 120
"""After a failure, a chat goes on without a summary for this long, so that not every turn waits for another."""
_AT_ONCE = {b"x-sweetspot-deadline-s": b"0", b"x-sweetspot-pace-ms": b"0"}

Ask = Callable[[Request], Awaitable[Json]]
"""Serves a request of the gateway's own."""


class SummaryModel(Protocol):
    """What summaries need of a model that the gateway serves."""

    name: str
    config: ModelConfig
    planner: Planner


class Summary(NamedTuple):
    text: str
    request_id: str
    energy_joules: float
    covers: int
    """The index in the chat up to which it was shown every message, or the summary of them; 0 if it missed some."""

    @property
    def size_bytes(self) -> int:
        return _ENTRY_BYTES + sys.getsizeof(self.text)


class Summaries:
    """Asks for summaries, and keeps them in memory by their key, their model and the whole chat before the cut."""

    def __init__(self, find_model: Callable[[str], SummaryModel]) -> None:
        self._find_model = find_model
        self._known: OrderedDict[Hashable, Summary] = OrderedDict()
        self._bytes = 0
        self._attempts: dict[Hashable, asyncio.Task[str | None]] = {}  # those under way, and those that lately failed
        self._fault = Fault("Summaries no longer fail.")

    async def add_to(self, asked: Request, model: SummaryModel, plan: RequestPlan, ask: Ask) -> None:
        """Put a summary in the room that the plan has left for one. Failing a new one, an earlier one will do."""
        strategy, plan.summarizer = plan.summarizer, None
        assert strategy is not None and plan.truncation is not None
        digests = await asyncio.to_thread(lambda: strategy.digests)
        owner = _owner(asked, model)
        place = owner, digests[-1]
        if first := place not in self._known and place not in self._attempts:
            # A task of its own, since the first of those who share it may leave.
            self._attempts[place] = asyncio.create_task(self._write(asked, model, plan, strategy, ask))
        if place in self._known:
            self._known.move_to_end(place)
        elif warning := await asyncio.shield(self._attempts[place]):
            plan.warnings.append(warning)
            first = False
        if (summary := self._latest(owner, strategy)) is None:
            return
        fitted = await asyncio.to_thread(strategy.with_summary, summary.text)
        if fitted.size.tokens > plan.input_tokens + plan.spare_tokens:  # an odd template could make it so
            plan.warnings.append("summary_skipped")
            return
        plan.warnings += ["summary_partial"] * (summary.covers < strategy.selection.window.start)
        plan.changes, plan.input_tokens = asked.dialect.write(asked.body, fitted.edit), fitted.size.tokens
        plan.truncation = plan.truncation._replace(tokens_after=fitted.size.tokens)
        plan.cached_tokens = fitted.cached_tokens
        saving = strategy.saving_a_turn(fitted.size.tokens)
        plan.summary = {
            "request_id": summary.request_id,
            "tokens": strategy.counter.text(summary.text),
            "reused": not first,
            "energy_joules": summary.energy_joules if first else 0.0,
            "repaid_after_turns": math.ceil(summary.energy_joules / saving) if saving > 0 else None,
        }

    async def _write(
        self, asked: Request, model: SummaryModel, plan: RequestPlan, strategy: Summarize, ask: Ask
    ) -> str | None:
        """Ask for a summary and keep it, or else give the warning that says why there is none."""
        owner, settings, retry_s = _owner(asked, model), strategy.settings, 0
        place, previous = (owner, strategy.digests[-1]), self._latest(owner, strategy)
        try:
            request, joules = await asyncio.to_thread(
                self._request, asked, model, plan, strategy, previous and previous.text
            )
            if joules > settings.summary_repay_turns * strategy.saving_a_turn(plan.input_tokens + plan.spare_tokens):
                return "summary_skipped"
            async with asyncio.timeout(settings.summary_timeout_s):
                answer = await ask(request)
            if not (text := await asyncio.to_thread(strategy.cleaned, said(answer, calls=False))):
                raise ApiError(502, "upstream_invalid", "The model wrote no text.")
            covers = strategy.selection.window.start * strategy.follows_on(previous.covers if previous else 0)
            self._keep(place, Summary(text, answer["energy"]["request_id"], answer["energy"]["energy_joules"], covers))
            return None
        except (ApiError, TimeoutError) as error:
            if isinstance(error, TimeoutError) or error.status != 429:  # that cost nothing, so the next turn may try
                why = error.message if isinstance(error, ApiError) else "It was too slow."
                self._fault.occur(f"A summary for {model.name} failed. {why}")
                retry_s = _RETRY_S
            return "summary_failed"
        finally:
            asyncio.get_running_loop().call_later(retry_s, self._attempts.pop, place)

    def _request(
        self, asked: Request, model: SummaryModel, plan: RequestPlan, strategy: Summarize, previous: str | None
    ) -> tuple[Request, float]:
        """The request for a summary, with its expected joules. The caller's own limits hold for it too."""
        cap, name = strategy.summary_tokens, strategy.settings.summary_model
        writer = self._find_model(name) if name else model
        if writer is model and name in (None, asked.body.get("model"), writer.config.name):
            edit, usage = strategy.continuation(previous)
            dialect, body = asked.dialect, asked.dialect.aside(asked.body, edit, cap)
        else:
            chat, usage = strategy.transcript(previous)
            dialect, body = CHAT, {"model": name, "messages": chat.messages, "max_tokens": cap, "temperature": 0}
            body |= {"cache_salt": asked.body["cache_salt"]} if "cache_salt" in asked.body else {}
        planner = writer.planner
        if planner.counter.switches_thinking and isinstance(options := body.get("chat_template_kwargs") or {}, dict):
            body["chat_template_kwargs"] = options | {"enable_thinking": False}
        passed = (*LIMIT_HEADERS, b"anthropic-version")
        headers = {header: value for header, value in asked.headers.items() if header in passed} | _AT_ONCE
        request = Request(dialect, asked.key, headers, orjson.dumps(body), dialect.path, summarizes=plan.conversation)
        return request, Pricing(planner.profile.energy, planner.concurrency).joules(*usage.each(1, 1))

    def _latest(self, owner: Hashable, strategy: Summarize) -> Summary | None:
        """The known summary that reaches furthest into what the cut drops."""
        return next(filter(None, (self._known.get((owner, digest)) for digest in reversed(strategy.digests))), None)

    def _keep(self, place: Hashable, summary: Summary) -> None:
        self._known[place] = summary
        self._bytes += summary.size_bytes
        while self._bytes > MOST_BYTES:
            self._bytes -= self._known.popitem(last=False)[1].size_bytes


def _owner(request: Request, model: SummaryModel) -> Hashable:
    """Who may reuse a summary: its key, unless its callers set themselves apart as in the engine's prefix cache."""
    key, body = request.key, request.body
    apart = [body.get(name) for name in ("model", "cache_salt", "previous_response_id")]
    return key and key.id, model.name, hashlib.sha256(orjson.dumps(apart)).digest()
