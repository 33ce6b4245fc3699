"""All that depends on vLLM's internals.

A sleep in `schedule()` would block the engine's loop, and with it arrivals, aborts and the tokens of the step in
flight. So the scheduler takes over the loop's step instead, and rests by waiting on the loop's own input queue.
"""

import functools
import inspect
import queue
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from serving.vllm_plugin.paces import REQUEST_FIELD, Paces, log
from serving.vllm_plugin.timing import StepClock
from sweetspot.pacing import step_gap_s, tokens_go_first

SCHEDULER_NAME = "serving.vllm_plugin.Scheduler"
TESTED_VERSIONS = ("0.26.", "0.35.")

_LOOP_HAS = ("input_queue", "is_running", "_handle_client_request", "_process_engine_step")
_SCHEDULER_HAS = ("running", "max_num_running_reqs", "get_request_counts", "pause_state", "kv_cache_manager.usage")
_REQUEST_HAS = ("is_prefill_chunk", "num_prompt_tokens", "sampling_params")


class PacingError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"SweetSpot cannot pace this engine: {reason}.")


class Scheduler:
    """For `--scheduler-cls`. It adds pacing to the scheduler that vLLM would have chosen, async or not."""

    def __new__(cls, vllm_config: Any, *arguments: Any, **named: Any) -> Any:
        from vllm import __version__
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler
        from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler

        if modes := " or ".join(_unsupported_modes(vllm_config)):
            raise PacingError(f"pacing does not work with {modes}")
        stock = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else SyncScheduler
        scheduler, loop = type("PacedScheduler", (_Pacing, stock), {})(vllm_config, *arguments, **named), _engine_loop()
        if lacking := ", ".join(_lacking(loop, stock, scheduler)):
            tested = " and ".join(each.rstrip(".") for each in TESTED_VERSIONS)
            raise PacingError(f"vLLM {__version__} lacks {lacking}. The tested versions are {tested}")
        if not __version__.startswith(TESTED_VERSIONS):
            log.warning("Pacing has not been tested with vLLM %s, though it has all that pacing uses.", __version__)
        loop._process_engine_step = functools.partial(scheduler.step_or_rest, loop, loop._process_engine_step)
        log.info("Pacing is on, in %s. A request with no pace gets %g ms.", stock.__name__, scheduler.paces.server_ms)
        return scheduler


class _Pacing:
    """Goes before a stock scheduler in the class's bases."""

    running: list[Any]
    max_num_running_reqs: int
    kv_cache_manager: Any
    pause_state: int
    get_request_counts: Callable[[], tuple[int, int]]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        self.paces, self._step_clock = Paces(), StepClock()
        self._stock: Any = super()
        self._draining = self._tokens_first = False
        self._new_prompt_tokens = 0
        super().__init__(*arguments, **named)

    def step_or_rest(self, loop: Any, step: Callable[[], bool]) -> bool:
        """One turn of the engine's loop. Like vLLM's own, it returns whether the model ran."""
        gap_s = self._gap_s() if loop.is_running() else 0.0
        rest_s = self._step_clock.rest_s(monotonic(), gap_s)
        if not rest_s:
            return step()
        if self._step_clock.computing:
            self._draining = True  # the loop then delivers the step in flight, and begins no other
            try:
                return step()
            finally:
                self._draining = False
        with suppress(queue.Empty):
            loop._handle_client_request(*loop.input_queue.get(timeout=rest_s))
            waited_s = monotonic() - self._step_clock.tokens_out_s
            self._tokens_first = tokens_go_first(gap_s, waited_s, self._step_clock.step_s(self._new_prompt_tokens))
        return False

    def _gap_s(self) -> float:
        if not self.running or self.pause_state:
            return 0.0
        return step_gap_s(
            strictest_pace_s=min(request.sweetspot_pace_s for request in self.running),
            prompts_pending=self.get_request_counts()[1] > 0 or any(each.is_prefill_chunk for each in self.running),
            slots_used=len(self.running) / self.max_num_running_reqs,
            kv_used=self.kv_cache_manager.usage,
        )

    def add_request(self, request: Any) -> None:
        sampling = request.sampling_params
        request.sweetspot_pace_s = 0.0 if sampling is None else self.paces.of_request_s(sampling.extra_args)
        self._new_prompt_tokens += request.num_prompt_tokens
        self._stock.add_request(request)

    def has_requests(self) -> bool:
        return not self._draining and self._stock.has_requests()

    def schedule(self, throttle_prefills: bool = False) -> Any:
        began_s = monotonic()
        output = self._stock.schedule(throttle_prefills or self._tokens_first)
        self._tokens_first, self._new_prompt_tokens = False, 0
        self._step_clock.began(began_s, output.total_num_scheduled_tokens, len(output.num_scheduled_tokens))
        return output

    def update_from_output(self, *arguments: Any, **named: Any) -> Any:
        outputs = self._stock.update_from_output(*arguments, **named)
        self._step_clock.ended(monotonic())
        return outputs


def is_paced(app: Any) -> bool:
    """Whether the engine behind vLLM's HTTP application runs our scheduler."""
    return bool(app.state.vllm_config.scheduler_config.scheduler_cls == SCHEDULER_NAME)


def facts(app: Any) -> dict[str, Any]:
    """What `sweetspot serve --launch` needs to know, however vLLM was told it."""
    config = app.state.vllm_config
    model, kv_dtype = config.model_config, config.cache_config.cache_dtype
    return {
        "name": model.served_model_name,
        "tokenizer": model.tokenizer,
        "config": model.hf_config.to_dict(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "kv_dtype": None if kv_dtype == "auto" else kv_dtype,
        "prefix_cache": bool(config.cache_config.enable_prefix_caching),
        "max_batch": config.scheduler_config.max_num_seqs,
        "device": config.device_config.device_type,
        "gpus": config.parallel_config.world_size,
    }


def pace_generations(current_pace_ms: Callable[[], float | None]) -> None:
    """Have the HTTP server give each generation the pace, if any, of the HTTP request that starts it."""
    from vllm import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    def paced(*arguments: Any, **named: Any) -> Any:
        if (pace_ms := current_pace_ms()) is not None:
            for each in (*arguments, *named.values()):
                if isinstance(each, SamplingParams):
                    each.extra_args = (each.extra_args or {}) | {REQUEST_FIELD: pace_ms}
        return generate(*arguments, **named)

    AsyncLLM.generate = paced


def _unsupported_modes(config: Any) -> Iterator[str]:
    if config.speculative_config is not None:
        yield "speculative decoding (a step gives several tokens)"
    if getattr(config.model_config, "is_diffusion", False):
        yield "diffusion models (a step gives several tokens, or none)"
    if config.parallel_config.pipeline_parallel_size > 1:
        yield "pipeline parallelism (its stages must be kept full)"
    if config.parallel_config.data_parallel_size > 1:
        yield "data parallelism (its ranks may wait for each other; run separate engines behind the gateway)"


def _engine_loop() -> Any:
    """The engine that is constructing the scheduler. vLLM does not pass it in."""
    from vllm.v1.engine.core import EngineCoreProc

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), EngineCoreProc):
            return caller
    raise PacingError("it needs the engine's own process, as `vllm serve` has")


def _lacking(loop: Any, stock: Any, scheduler: Any) -> Iterator[str]:
    from vllm.v1.request import Request

    for owner, names in ((loop, _LOOP_HAS), (scheduler, _SCHEDULER_HAS)):
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), owner)
            except AttributeError:
                yield f"{type(owner).__name__}.{name}"
    yield from (f"Request.{name}" for name in _REQUEST_HAS if f"self.{name}" not in inspect.getsource(Request))
    if list(inspect.signature(stock.schedule).parameters) != ["self", "throttle_prefills"]:
        yield "schedule(throttle_prefills)"
    calls = {
        "run_busy_loop": ("self._process_engine_step()",),
        "step_with_batch_queue": ("scheduler.has_requests()", "scheduler.should_schedule()"),
    }
    for name, either in calls.items():
        # The class's source, since a decorator may hide the method's.
        owner = next((each for each in type(loop).__mro__ if name in vars(each)), None)
        if owner is None or not any(each in inspect.getsource(owner) for each in either):
            yield f"a call of {either[0]} in {name}"
