"""An executor that takes the model's place in real vLLM, whose server, engine loop and scheduler are then unchanged.

Its answer is the prompt, again and again, except that each of the words in `SPELLED` comes out as its tag.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import transformers as tf
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from tests.gateway.harness import TOKENIZER

STEP_S, TOKEN_S = 0.005, 25e-6  # like an 8B model on an H200
SPELLED = {"THINK": "<think>", "ANSWER": "</think>", "CALL": "<tool_call>", "DONE": "</tool_call>"}
FLAGS = ("--distributed-executor-backend", f"{__name__}.Stub", "--enforce-eager", "--dtype", "float32")
_FIRST_ADDED = 49152


def write_model(folder, config=tf.LlamaConfig, family=None, **fields):
    """A config and a tokenizer. A chat's prompt is the text of its last message."""
    tokenizer = tf.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([word for pair in SPELLED.items() for word in pair])
    tokenizer.chat_template = "{% set c = messages[-1].content %}{{ c if c is string else c[0].text }}"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    architectures = [(family or config.__name__.removesuffix("Config")) + "ForCausalLM"]
    config(
        vocab_size=len(tokenizer), max_position_embeddings=16384, architectures=architectures, **sizes, **fields
    ).save_pretrained(folder)
    return folder


class Stub(Executor):
    """Of its drafts, the first is right, and the second is right every other time: 2.5 tokens a step."""

    supports_pp = True

    def _init_executor(self):
        self._gpu, self._prompts, self._written, self._drafted = ThreadPoolExecutor(1), {}, {}, []
        self._steps = 0
        # vLLM turns async scheduling off on a CPU, but it is the default on a GPU.
        self.scheduler_config.async_scheduling = self.speculative_config is None

    def collective_rpc(self, method, *_, **__):
        spec = AttentionSpec(self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float32)
        answers = {
            "get_kv_cache_layer_configs": [{"layer": FullAttentionManager.layer_config(spec)}],
            "get_supported_kv_cache_layouts": [["LBHNC"]],
            "determine_available_memory": [2**25],
            "get_supported_tasks": [("generate",)],
            "compile_or_warm_up_model": [],
        }
        return answers.get(method, [None])

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def execute_model(self, step, non_block=False):
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        known = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            known[new.req_id] = len(new.prefill_token_ids or new.prompt_token_ids) - len(new.prompt_token_ids)
            self._prompts[new.req_id], computed[new.req_id] = list(new.prompt_token_ids), new.num_computed_tokens
        self._steps += 1
        names, sampled = list(step.num_scheduled_tokens), []
        for name, tokens in step.num_scheduled_tokens.items():
            written, drafts = self._written.get(name, 0), len(step.scheduled_spec_decode_tokens.get(name, ()))
            if not drafts:  # a preempted request goes back
                written = computed[name] + tokens - len(self._prompts[name])
            count = 1 + min(drafts, 1 + hash((self._steps, len(self._prompts[name]))) % 7 % 2)
            count *= bool(drafts) or written >= known[name]  # a chunk of a prompt gives no token
            sampled.append(self._answer(name, written, count))
            self._written[name] = written + count
        self._drafted = [name for name, tokens in zip(names, sampled, strict=True) if tokens]
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        self._output = self.compute(STEP_S + TOKEN_S * step.total_num_scheduled_tokens if names else 0, output)
        return self._output

    def compute(self, seconds, output) -> Future:
        return self._gpu.submit(lambda: time.sleep(seconds) or output)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def take_draft_token_ids(self):
        return DraftTokenIds(self._drafted, [self._answer(name, self._written[name], 3) for name in self._drafted])

    def _answer(self, name, start, count):
        prompt = self._prompts[name]
        tokens = (prompt[position % len(prompt)] for position in range(start, start + count))
        return [token | 1 if token >= _FIRST_ADDED else token for token in tokens]
