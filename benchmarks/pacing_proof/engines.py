"""The vLLM command lines that are measured."""

import json
import shlex
from pathlib import Path

from sweetspot.engines import engine_command, free_port
from sweetspot.engines.request import Launch

_EAGLE = {"method": "eagle3", "num_speculative_tokens": 3}
_ACCEPTANCE = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
_PACER = ["--scheduler-cls", "serving.vllm_plugin.Scheduler", "--middleware", "serving.vllm_plugin.PaceHeader"]


def command_line(kind, config_path, tokenizer, engine_args, scratch):
    """The words, and the `Launch` with their port. The chats of `plain` begin by thinking, `eagle` speculates, and
    `baseline` names the pacer in the way that every version understands.
    """
    if kind == "baseline":
        own = _PACER
    elif kind == "eagle":
        draft = json.loads(config_path.read_text()) | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
        (scratch / "draft").mkdir()
        (scratch / "draft/config.json").write_text(json.dumps(draft))
        own = ["--speculative-config", json.dumps(_EAGLE | _ACCEPTANCE | {"model": str(scratch / "draft")})]
    else:
        plugin = str(Path(__file__).with_name("thinking.py"))
        own = ["--reasoning-parser-plugin", plugin, "--reasoning-parser", "fixed_thinking"]
    arguments = ("--served-model-name", config_path.stem, *own, *shlex.split(engine_args))
    request = Launch(str(config_path), free_port(), True, tokenizer, scratch, arguments)
    return engine_command("vllm", request)[0], request
