"""Counting a request and fitting it to its limits. No I/O, so a long request can be planned on another thread."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from serving.api.dialects import Chat, Dialect, Json
from serving.config import TruncationConfig
from serving.counting.counter import Counter, priced_parts, text_of
from serving.counting.sketch import Sketch
from serving.errors import ApiError, Overflow
from serving.limits import UNBOUNDED, Gate, RequestLimits
from serving.pricing import Pricing
from serving.truncation.selection import Truncation
from serving.truncation.strategies import strategy_named
from serving.truncation.strategies.summarize import Summarize
from serving.truncation.strategies.turns import keeping
from sweetspot import Profile
from sweetspot.pacing import FULL_SPEED, Paces


@dataclass(slots=True)
class RequestPlan:
    """What the engine will be sent for a request, and on which terms."""

    pricing: Pricing
    input_tokens: int
    """Summed over the prompts."""
    output_cap: int | None
    """For each answer."""
    warnings: list[str]
    cached_tokens: int = 0
    changes: Json = field(default_factory=dict)
    """Fields of the request to replace, apart from its output cap."""
    truncation: Truncation | None = None
    uncut: "RequestPlan | None" = None
    """What would have been sent without `truncation`."""
    output_limited: bool = False
    """Whether a limit in joules set or lowered `output_cap`."""
    cap_binds: bool = False
    """Whether a limit in joules, or a budget, relies on `output_cap`, even if that is the client's own."""
    conversation: int | None = None
    video: Json | None = None
    """What was done to the request's videos."""
    shadow: "RequestPlan | ApiError | None" = None
    """In shadow mode, what the limits would have done, if anything."""
    summarizer: Summarize | None = None
    """If the cut has left room for a summary, what it takes to add one."""
    spare_tokens: int = 0
    """That room, for which the limits and the reservation allow."""
    summary: Json | None = None
    """What the client is told of the summary, once it is in the prompt."""
    sketch: Sketch | None = None
    """If there is one, `input_tokens` and `cached_tokens` are only good enough for scheduling."""
    reserved_input_tokens: int = 0
    """The most that the prompt can have, for a budget."""
    deadline_s: float | None = None
    """How long the request may be held."""
    paces: Paces = FULL_SPEED
    is_read: bool = False
    """Whether any of the answer may be read as it comes."""
    replicas: Collection[str] | None = None
    """The only ones that can answer it: those with its LoRA adapter, or with the response that it continues."""

    def exact_input_tokens(self) -> int:
        return self.input_tokens + (self.sketch.missed_tokens() if self.sketch else 0)

    def report(self) -> Json:
        """What the client is told of the changes to its request."""
        report: Json = {}
        if self.truncation:
            report["truncation"] = self.truncation._asdict()
        if self.summary:
            report["summary"] = self.summary
        if self.output_limited:
            report["max_output_tokens"] = self.output_cap
        if self.video is not None:
            report["video"] = self.video
        if self.shadow is not None:
            report["shadow"] = self.shadow.report() if isinstance(self.shadow, RequestPlan) else self.shadow.body()
        return report


@dataclass(frozen=True, slots=True)
class Planner:
    """Plans the requests for one model. The plan depends on the request and these settings alone."""

    profile: Profile
    counter: Counter
    settings: TruncationConfig
    prefix_cache: bool = True
    context_tokens: int | None = None
    completion_tokens: int | None = None
    """The engine's own cap on a completion that names none. A limit must not replace it with a higher one."""

    @property
    def concurrency(self) -> float:
        """The load at which limits are priced."""
        return self.settings.plan_concurrency or self.profile.full_load

    def gate(self, plan: RequestPlan, limits: RequestLimits) -> Gate:
        wanted = UNBOUNDED if plan.output_cap is None else plan.output_cap
        return Gate(limits, plan.pricing, wanted, self.settings.answer_tokens)

    def plan(
        self, dialect: Dialect, body: Json, limits: RequestLimits, stored_tokens: int = 0, *, rough: bool = False
    ) -> RequestPlan:
        """Count a request, and fit it to its limits.

        Raises `ApiError` if the request is malformed or cannot fit. The engine holds `stored_tokens` of history. With
        `rough`, a request that is sure to fit is not counted exactly.
        """
        prompt = dialect.prompts(body, stored_tokens)
        sketch = Sketch(self.counter) if rough and not limits.in_joules else None
        counts = sketch.within(prompt, limits.max_input_tokens or math.inf) if sketch else self.counter.each(prompt)
        pricing = Pricing(self.profile.energy, self.concurrency, len(counts), dialect.choices(body))
        if isinstance(prompt, Chat) and (priced := priced_parts(prompt.messages)):
            waiting = sum(part.wait_s for part in priced) * (self.profile.idle_watts or 0)
            pricing = pricing._replace(extra_joules=sum(part.joules for part in priced), waiting_joules=waiting)
        warnings = list(dict.fromkeys(code for count in counts for code in count.warnings))
        plan = RequestPlan(pricing, sum(count.tokens for count in counts), dialect.output_cap(body), warnings)
        plan.sketch = sketch if sketch and sketch.guessed else None
        if not pricing.choices:  # it has no output tokens to divide by
            limits = limits._replace(max_joules_per_token=None)
        plan.cap_binds = limits.in_joules and not self.settings.shadow
        if dialect.engine_caps and all(body.get(name) is None for name in dialect.cap_fields):
            plan.output_cap = self.completion_tokens
        if isinstance(prompt, Chat):
            plan.conversation = _fingerprint(prompt, body)
            plan.cached_tokens = self._uncut_cached_tokens(prompt, plan)
        longest = max(count.tokens for count in counts)
        uncountable = dialect.uncountable(body) if limits.any else None
        if not limits.in_joules and longest <= (limits.max_input_tokens or math.inf) and not uncountable:
            return plan
        gate = self.gate(plan, limits)

        def limit() -> RequestPlan:
            if uncountable:
                raise cannot_count(uncountable)
            if isinstance(prompt, Chat):
                return self._limit_chat(plan, gate, dialect, body, prompt)
            # The longest prompt decides the one cap that they share. With no answers, their sum is what costs.
            by_mean = not pricing.choices and not gate.too_long(longest)
            return self._cap_output(plan, gate, math.ceil(plan.input_tokens / len(counts)) if by_mean else longest)

        return self.shadowing(plan, limit)

    def shadowing(self, plan: RequestPlan, limit: Callable[[], RequestPlan]) -> RequestPlan:
        """The limited plan or, in shadow mode, the unlimited one with a note of the other."""
        if not self.settings.shadow:
            return limit()
        try:
            limited = limit()
        except ApiError as error:
            return replace(plan, shadow=error)
        return plan if limited.report() == plan.report() else replace(plan, shadow=limited)

    def _uncut_cached_tokens(self, chat: Chat, plan: RequestPlan) -> int:
        """The uncut chat's expected cache hit: all before the latest reply, which was the previous prompt."""
        fresh = 0
        if self.prefix_cache and any(message["role"] == "assistant" for message in chat.messages):
            counter = Sketch(self.counter) if plan.sketch else self.counter
            for message in reversed(chat.messages):
                fresh += counter.message(message)
                if message["role"] == "assistant":
                    return max(0, plan.input_tokens - fresh)
        return 0

    def _limit_chat(self, plan: RequestPlan, gate: Gate, dialect: Dialect, body: Json, chat: Chat) -> RequestPlan:
        before = plan.input_tokens
        if gate.allowed_output(before) == gate.wanted_tokens:
            return plan
        if not gate.too_long(before):  # the exact count has settled that; rough sizes must not reopen it
            gate = replace(gate, limits=gate.limits._replace(max_input_tokens=None))
        strategy = strategy_named(self.settings.strategy)(
            chat, before, gate, self.counter, self.settings, self.prefix_cache
        )
        edit, (tokens, warnings), cached = strategy.fit()
        limited = replace(plan, input_tokens=tokens, cached_tokens=cached, warnings=list(warnings))
        dropped = len(chat.messages) - len(edit.kept)
        if dropped or edit.contents:
            gate = keeping(gate, edit.applied(chat.messages))
            limited.pricing, answer = gate.pricing, gate.planned_tokens
            whole_joules = plan.pricing.joules(before, answer, plan.cached_tokens)
            saved = whole_joules - gate.pricing.joules(tokens, answer, cached)
            limited.truncation = Truncation(before, tokens, dropped, len(edit.contents), saved)
            limited.changes, limited.uncut = dialect.write(body, edit), plan
        if dropped and isinstance(strategy, Summarize):
            if strategy.spare_tokens and gate.allowed_output(tokens + strategy.spare_tokens, cached) is not None:
                limited.summarizer, limited.spare_tokens = strategy, strategy.spare_tokens
            else:
                limited.warnings.append("summary_skipped")
        return self._cap_output(limited, gate, tokens + limited.spare_tokens)

    def _cap_output(self, plan: RequestPlan, gate: Gate, longest_prompt: int) -> RequestPlan:
        allowed = gate.allowed_output(longest_prompt, plan.cached_tokens)
        if allowed is None:
            raise _does_not_fit(gate, longest_prompt, plan.cached_tokens)
        # vLLM refuses a cap that reaches past the context, and the context is then the tighter bound anyway.
        if allowed == gate.wanted_tokens or allowed > (self.context_tokens or math.inf) - longest_prompt:
            return plan
        return replace(plan, output_cap=allowed, output_limited=True)


def _fingerprint(chat: Chat, body: Json) -> int:
    """The same for every turn of a chat: the client's own name for it, or else its opening up to the first reply."""
    if isinstance(named := body.get("prompt_cache_key"), str):
        return hash(named)
    opening: list[tuple[str, str]] = []
    for message in chat.messages:
        if message["role"] == "assistant" and opening and opening[-1][0] == "user":
            break
        opening.append((message["role"], text_of(message)))
    return hash(tuple(opening))


def cannot_count(name: str) -> ApiError:
    message = f"'{name}' could make the prompt any length, so it cannot be used under a limit or a budget."
    return ApiError(400, "not_countable", f"{message} Leave it out.", param=name)


def _does_not_fit(gate: Gate, tokens: int, cached: int) -> ApiError:
    max_tokens, max_joules, max_per_token = gate.limits
    problem = f"With nothing more that can be cut, the prompt has {tokens:,} tokens"
    if max_tokens is not None and gate.too_long(tokens):
        fix = f"Shorten it by {tokens - int(max_tokens):,} tokens."
        message = f"{problem}; the limit is {int(max_tokens):,}. {fix}"
        return Overflow(400, "context_length_exceeded", message, tokens=tokens, most_tokens=int(max_tokens))
    if not gate.pricing.choices:
        message = f"Its {tokens * gate.pricing.prompts:,} or so tokens cost {gate.pricing.joules(tokens, 0):.4g} J"
        return ApiError(400, "energy_limit_exceeded", f"{message}; the limit is {max_joules:g} J. Send fewer at once.")
    answer = max(1, gate.planned_tokens)
    joules = gate.pricing.joules(tokens, answer, cached)
    per_token = joules / (answer * gate.pricing.sequences)
    stated = [(max_joules, "J a request"), (max_per_token, "J an output token")]
    limit = " and ".join(f"{value:g} {unit}" for value, unit in stated if value is not None)
    longest = gate.longest_input(tokens)
    fix = f"A prompt of up to {longest:,} tokens would fit" if longest else "No prompt fits with that much output"
    message = (
        f"{problem}. With {answer:,} output tokens it costs {joules:.4g} J ({per_token:.3g} J an output token); the "
        f"limit is {limit}. {fix}; this one needs a limit of at least its cost."
    )
    if 0 < longest < tokens:
        return Overflow(400, "energy_limit_exceeded", message, tokens=tokens, most_tokens=longest)
    return ApiError(400, "energy_limit_exceeded", message)
