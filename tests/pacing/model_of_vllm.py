"""The parts of vLLM's engine that the plugin relies on, on a simulated clock, timed like an 8B model on an H200."""

import queue
import sys
from collections import deque
from types import SimpleNamespace as Fields

from serving.vllm_plugin import Scheduler, hooks

STEP_S, PROMPT_TOKEN_S, CHUNK, SLOTS = 0.005, 25e-6, 2048, 20


class Request:
    def __init__(self, at_s, prompt=100, output=20, pace=None, abort_s=None):
        self.at_s, self.abort_s, self.output, self.num_prompt_tokens = at_s, abort_s, output, prompt
        self.sampling_params = Fields(extra_args=None if pace is None else {"sweetspot_pace_ms": pace})
        self.is_prefill_chunk, self.read, self.planned, self.times_s, self.aborted_s = False, 0, 0, [], None


class Sync:
    def __init__(self, vllm_config):
        self.running, self.waiting, self.max_num_running_reqs, self.pause_state = [], deque(), SLOTS, 0
        self.kv_cache_manager = Fields(usage=0.0)

    def add_request(self, request):
        self.waiting.append(request)

    def get_request_counts(self):
        return len(self.running), len(self.waiting)

    def has_requests(self):
        return bool(self.running or self.waiting)

    def schedule(self, throttle_prefills=False):
        while self.waiting and len(self.running) < SLOTS and not (throttle_prefills and self.running):
            self.running.append(self.waiting.popleft())
        tokens, sampled = {}, []
        for request in (each for each in self.running if each.planned < each.output):
            tokens[request] = min(CHUNK, request.num_prompt_tokens - request.read) or 1
            request.read = min(request.num_prompt_tokens, request.read + CHUNK)
            request.is_prefill_chunk = request.read < request.num_prompt_tokens
            if not request.is_prefill_chunk:
                request.planned += 1
                sampled.append(request)
        return Fields(num_scheduled_tokens=tokens, total_num_scheduled_tokens=sum(tokens.values()), sampled=sampled)

    def update_from_output(self, step, now_s):
        for request in (each for each in step.sampled if each in self.running):
            request.times_s.append(now_s)
            if len(request.times_s) == request.output:
                self.running.remove(request)


class Async(Sync):
    pass


class EngineCoreProc:
    def __init__(self, config, paced=True):
        self.now_s = self._gpu_free_s = 0.0
        self.input_queue, self._events, self._batches = self, deque(), deque()
        self._depth = 1 + config.scheduler_config.async_scheduling
        self.steps = self.turns = 0
        self.longest_delivery_s = 0.0
        self.scheduler = (Scheduler if paced else Sync)(vllm_config=config)

    def serve(self, *requests):
        events = [(each.at_s, "add", each) for each in requests]
        events += [(each.abort_s, "abort", each) for each in requests if each.abort_s]
        self._events = deque(sorted(events, key=lambda event: event[0]))
        hooks.monotonic = lambda: self.now_s
        self.run_busy_loop()
        return requests

    def get(self, timeout):
        if not self._events or self._events[0][0] > self.now_s + timeout:
            self.now_s += timeout + 1e-6
            raise queue.Empty
        at_s, *event = self._events.popleft()
        self.now_s = max(self.now_s, at_s)
        return event

    def is_running(self):
        return True

    def run_busy_loop(self):
        while (working := self.scheduler.has_requests() or self._batches) or self._events:
            if not working:
                self._handle_client_request(*self.get(float("inf")))
            while self._events and self._events[0][0] <= self.now_s:
                self._handle_client_request(*self.get(0))
            self.turns += 1
            self._process_engine_step()

    def _handle_client_request(self, kind, request):
        if kind == "add":
            self.scheduler.add_request(request)
        elif request in self.scheduler.running:
            self.scheduler.running.remove(request)
            request.aborted_s = self.now_s

    def _process_engine_step(self):
        self.step_with_batch_queue()

    def step_with_batch_queue(self):
        if self.scheduler.has_requests():
            step = self.scheduler.schedule(False)
            if tokens := step.total_num_scheduled_tokens:
                self.steps += 1
                self._gpu_free_s = max(self._gpu_free_s, self.now_s) + STEP_S + PROMPT_TOKEN_S * tokens
            self._batches.append((step, max(self._gpu_free_s, self.now_s)))
            if len(self._batches) < self._depth:
                return
        if self._batches:
            step, done_s = self._batches.popleft()
            self.longest_delivery_s = max(self.longest_delivery_s, self.now_s - done_s)
            self.now_s = max(self.now_s, done_s)
            self.scheduler.update_from_output(step, self.now_s)


def config(async_scheduling=True, speculative=None, **sizes):
    return Fields(
        scheduler_config=Fields(async_scheduling=async_scheduling),
        model_config=Fields(),
        speculative_config=speculative,
        parallel_config=Fields(**{"pipeline_parallel_size": 1, "data_parallel_size": 1} | sizes),
    )


def install(monkeypatch, version="0.35.0"):
    modules = {
        "vllm": Fields(__version__=version),
        "vllm.v1.core.sched.async_scheduler": Fields(AsyncScheduler=Async),
        "vllm.v1.core.sched.scheduler": Fields(Scheduler=Sync),
        "vllm.v1.engine.core": Fields(EngineCoreProc=EngineCoreProc),
        "vllm.v1.request": Fields(Request=Request),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(hooks, "monotonic", hooks.monotonic)  # so that it is put back
