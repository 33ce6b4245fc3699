"""vLLM's own engine core and scheduler in this process, on a simulated clock, so that times can be checked exactly."""

import copy
import functools
import itertools
import math
import queue
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import transformers as tf
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequestType as Message
from vllm.v1.engine.core import EngineCore, EngineCoreProc, EngineShutdownState
from vllm.v1.request import Request

from serving.vllm_plugin import pacer
from tests.pacing.real_vllm.stub import Stub, write_model

SLOTS = 20
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
_numbers = itertools.count()


@dataclass
class Sent:
    """A request, and the time at which each of its tokens came."""

    at_s: float
    prompt: int = 100
    output: int = 20
    pace: object = None
    fields: dict = field(default_factory=dict)
    sampling: dict = field(default_factory=dict)
    name: str = field(default_factory=lambda: str(next(_numbers)))
    times_s: list = field(default_factory=list)
    tokens: list = field(default_factory=list)

    def request(self):
        fields = self.fields | ({} if self.pace is None else {"sweetspot_pace_ms": self.pace})
        options = {"max_tokens": self.output, "extra_args": fields, "output_kind": RequestOutputKind.DELTA}
        return Request(self.name, list(range(100, 100 + self.prompt)), SamplingParams(**options | self.sampling), None)


@functools.cache
def _config(model, drafter):
    options = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 2048, "enable_prefix_caching": False}
    options |= {"speculative_config": dict(NGRAM) if drafter == "ngram" else None, "distributed_executor_backend": Stub}
    if drafter in ("eagle3", "mtp"):
        options["speculative_config"] = {"method": drafter, "num_speculative_tokens": 3}
    if drafter == "eagle3":
        options["speculative_config"]["model"] = str(write_model(model.with_name("draft"), draft_vocab_size=100))
    if drafter == "mtp":  # MiMo is Qwen2 with a layer that drafts
        model = write_model(model.with_name("mimo"), tf.Qwen2Config, "MiMo", num_nextn_predict_layers=1)
    return EngineArgs(str(model), dtype="float32", enforce_eager=True, **options).create_engine_config()


class Engine(EngineCoreProc):
    """It has no sockets, and is its own input and output queue."""

    def __init__(self, model, *, paced=True, asynchronous=True, drafter=None, **limits):
        self.now_s = self._gpu_free_s = self.longest_delivery_s = 0.0
        self.steps = self.turns = 0
        engine, config = self, copy.deepcopy(_config(model, drafter))
        vars(config.scheduler_config).update(limits)

        class Timed(Stub):
            def _init_executor(self):
                super()._init_executor()
                self.scheduler_config.async_scheduling = asynchronous

            def compute(self, seconds, output):
                return engine._compute(seconds, output)

        EngineCore.__init__(self, config, Timed, False)
        self.input_queue = self.output_queue = self
        self.shutdown_state = EngineShutdownState.RUNNING
        self.engines_running = self.reject_new_requests = False
        if paced:
            pacer.Pacer(self)

    def serve(self, *sent, events=(), until_s=math.inf):
        """`events` are times, each with a function that the loop calls as it would handle a message."""
        arrivals = [(each.at_s, Message.ADD, (each.request(), 0)) for each in sent]
        self._events = deque(sorted([*arrivals, *((at_s, None, call) for at_s, call in events)], key=lambda e: e[0]))
        self._sent, pacer.monotonic = {each.name: each for each in sent}, lambda: self.now_s
        while (self.has_work() or self._events) and self.now_s < until_s:
            if not self.has_work():
                self._handle_client_request(*self.get(math.inf))
            while self._events and self._events[0][0] <= self.now_s:
                self._handle_client_request(*self.get(0))
            self.turns += 1
            self._process_engine_step()
        return sent

    def _handle_client_request(self, kind, content):
        return content() if kind is None else super()._handle_client_request(kind, content)

    def get(self, timeout):
        if not self._events or self._events[0][0] > self.now_s + timeout:
            self.now_s += timeout + 1e-6
            raise queue.Empty
        at_s, *message = self._events.popleft()
        self.now_s = max(self.now_s, at_s)
        return message

    def put_nowait(self, message):
        for output in message[1].outputs:
            self._sent[output.request_id].times_s += [self.now_s] * len(output.new_token_ids)
            self._sent[output.request_id].tokens += output.new_token_ids

    def _compute(self, seconds, output):
        self.steps += bool(seconds)
        done_s = self._gpu_free_s = max(self._gpu_free_s, self.now_s) + seconds

        def result(timeout=None):
            self.longest_delivery_s = max(self.longest_delivery_s, self.now_s - done_s if seconds else 0)
            self.now_s = max(self.now_s, done_s)
            return output

        future = Future()
        future.set_result(output)
        future.result = result
        return future
