"""Real vLLM servers for tiny models with random weights."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.video import models

BLOCK_TOKENS = 32
_OPTIONS = f"--host 127.0.0.1 --served-model-name tiny --dtype float32 --enforce-eager --block-size {BLOCK_TOKENS}"
_OPTIONS += " --max-model-len 4096 --max-num-seqs 8 --enable-prompt-tokens-details"
_OPTIONS += " --max-num-batched-tokens 1024 --long-prefill-token-threshold 48"  # every video is prefilled in chunks
_OPTIONS += " --chat-template-content-format openai"


def write_model(folder, family):
    """Sixteen tokens a frame; on Qwen-VL, twenty for a pair of the test clips' frames."""
    config = models.config(family)
    config.text_config.hidden_size, config.text_config.head_dim = 64, 32  # the least that vLLM's CPU attention takes
    if family.startswith("qwen"):
        config.text_config.rope_parameters |= {"mrope_section": [6, 5, 5], "mrope_interleaved": family == "qwen3_vl"}
        config.vision_config.out_hidden_size = config.vision_config.hidden_size = 64
    else:
        config.text_config.architectures = [type(config.text_config).__name__.replace("Config", "ForCausalLM")]
        config.vision_feature_layer = -1
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    models.build(family)[1].save_pretrained(folder)
    path = folder / "model.safetensors"  # under the names of the published checkpoints
    tower = re.compile(r"vision_tower\.(?!vision_model)")
    weights = {tower.sub("vision_tower.vision_model.", name): each.clone() for name, each in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    return folder


class Server:
    def __init__(self, port, process, log):
        self.url, self._process, self.log = f"http://127.0.0.1:{port}/v1", process, log

    def wait(self):
        while self._process.poll() is None:
            with suppress(OSError):
                self._open("/health").close()
                return self
            time.sleep(0.5)
        raise AssertionError(self.log.read_text()[-6000:])

    def chat(self, messages, budget=None, **fields):
        """The answer, or an error's body with its status."""
        try:
            with self._chat(messages, budget, {"max_tokens": 6, "logprobs": True, **fields}) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            return {"status": error.code, **json.load(error)}

    def blocks(self, messages):
        """The KV blocks that vLLM reports in use as the answer begins."""
        while self._usage():
            time.sleep(0.05)
        with self._chat(messages, None, {"max_tokens": 2000, "stream": True}) as response:
            response.readline()
            while not (used := self._usage()):
                pass
        return used

    def _usage(self):
        with self._open("/metrics") as response:
            text = response.read().decode()
        share = float(re.search(r"^vllm:kv_cache_usage_perc\S* (\S+)$", text, re.M)[1])
        return round(share * (int(re.search(r'[{,]num_gpu_blocks="(\d+)"', text)[1]) - 1))

    def _chat(self, messages, budget, fields):
        body = {"model": "tiny", "messages": messages, "temperature": 0, "ignore_eos": True, **fields}
        if budget is not None:
            body["mm_processor_kwargs"] = {"salicache": budget}
        return self._open("/v1/chat/completions", json.dumps(body).encode())

    def _open(self, path, data=None):
        request = urllib.request.Request(self.url[:-3] + path, data, {"content-type": "application/json"})
        return urllib.request.urlopen(request, timeout=300)


@contextmanager
def started(module, folder, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", module, "serve", str(folder), "--port", str(port), *_OPTIONS.split(), *arguments]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    log = folder.parent / f"{port}.log"
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=quiet | os.environ, start_new_session=True)
    try:
        yield Server(port, process, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
