"""`sweetspot serve --launch vllm`, with stand-ins for vLLM and for NVML."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from serving.launch.hardware import Gpus, find_gpus, has_low_idle
from serving.launch.profiles import choose_profile
from tests.energy.helpers import H200, MEASUREMENTS
from tests.energy.stand_ins import gpu, install_nvml
from tests.gateway.harness import gateway_process, serve_command, until

LAUNCH = ("--launch", "vllm", "--model", "org/model")


@pytest.fixture
def environment(tmp_path):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {Path(__file__).with_name("stand_in_vllm.py")} "$@"\n')
    program.chmod(0o755)
    return os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


def test_one_command_starts_both_and_a_kill_leaves_no_engine(tmp_path, environment):
    options = ("--pace-ms", 25, "--engine-args", "--hf-overrides '{\"a\": 1}'")
    with gateway_process(tmp_path / "log", *LAUNCH, *options, env=environment) as gateway:
        answer = gateway.chat().json
        assert answer["line"][:4] == ["serve", "org/model", "--host", "127.0.0.1"]
        assert {"serving.vllm_plugin.Scheduler", "--enable-prompt-tokens-details", '{"a": 1}'} < set(answer["line"])
        assert (answer["low_idle"], answer["energy"]["pace_ms"]) == ("1", 25)
        assert "profile_mismatch" in answer["energy"]["warnings"]
        assert gateway.get("/health").json["meters"] == {}
        gateway.process.kill()
        until(lambda: not psutil.pid_exists(answer["pid"]))


def test_a_config_file_applies_and_the_gateway_ends_with_its_engine(tmp_path, environment):
    (tmp_path / "c.json").write_text(json.dumps({"models": [{"name": "ours", "profile": H200, "pace_ms": 40}]}))
    options = ("--no-low-idle", "--config", tmp_path / "c.json")
    with gateway_process(tmp_path / "log", *LAUNCH, *options, env=environment) as gateway:
        answer = gateway.chat(model="ours").json
        assert (answer["low_idle"], answer["energy"]["pace_ms"], answer["energy"]["profile"]) == ("0", 40, H200)
        os.kill(answer["pid"], signal.SIGKILL)
        assert gateway.process.wait(30) == 1
    assert "vLLM stopped while serving" in (tmp_path / "log").read_text()


def test_an_engine_that_cannot_start_gives_its_own_reason(environment):
    line = serve_command("--port", 0, *LAUNCH, "--engine-args=--fail")
    ended = subprocess.run(line, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert "It said: ValueError: No memory for the KV cache. | RuntimeError" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--launch", "vllm"), "needs --model"),
        ((*LAUNCH, "--upstream", "http://127.0.0.1:1/v1"), "no --upstream"),
        (("--engine-args", "-tp 2"), "needs --launch"),
        ((*LAUNCH, "--engine-args", "--port=9"), "holds --port"),
        ((*LAUNCH, "--engine-args", "--api_key k"), "keys add"),
        ((*LAUNCH, "--engine-args", "'"), "cannot be read"),
    ],
)
def test_mistakes_are_refused_before_an_engine_starts(words, message):
    ended = subprocess.run(serve_command("--port", 0, *words), capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert message in ended.stderr


def test_only_the_engines_own_gpus_are_metered(monkeypatch, caplog):
    install_nvml(monkeypatch, *(gpu(f"GPU-{letter}") for letter in "abcd"))
    assert find_gpus("cuda", 2).meter == "nvml:GPU-a,GPU-b"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    assert find_gpus("cuda", 2).meter == "nvml:GPU-d,GPU-b"
    assert find_gpus("cpu", 1) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert find_gpus("cuda", 1) is None
    assert "cannot be metered" in caplog.text


def test_the_log_says_when_the_driver_is_too_old_for_low_idle(caplog):
    verdicts = [has_low_idle(Gpus("", "", 1, driver)) for driver in ("580.95.05", "580.105.08", "590.1")]
    assert verdicts == [False, True, True]
    assert caplog.text.count("Low idle has no effect") == 1


@pytest.mark.parametrize(
    ("model", "name", "count", "facts", "source", "matches"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "NVIDIA H200", 1, {}, "measured", True),
        ("meta-llama/Llama-3.1-8B-Instruct", "NVIDIA H200", 2, {}, "derived", True),
        ("meta-llama/Llama-3.1-8B-Instruct", "NVIDIA H200", 1, {"quantization": "fp8"}, "derived", True),
        ("meta-llama/Llama-3.1-8B-Instruct", "NVIDIA A100-SXM4-80GB", 1, {}, "derived", True),
        ("acme/tuned", "NVIDIA H200", 1, {}, "derived", True),
        ("acme/tuned", "NVIDIA Unheard Of", 1, {}, "derived", False),
        ("acme/tuned", "NVIDIA H200", 1, {"config": {"model_type": "new"}}, "published", False),
    ],
)
def test_a_shipped_profile_that_matches_or_else_a_derived_one(model, name, count, facts, source, matches, tmp_path):
    config = json.loads((MEASUREMENTS / "models/llama-3.1-8b.json").read_text())
    facts = {"name": model, "config": config, "dtype": "bfloat16", "quantization": None, "kv_dtype": None} | facts
    profile, verdict = choose_profile(model, facts, Gpus("", name, count, "1"), tmp_path)
    assert (profile.source, verdict) == (source, matches)
    assert source != "measured" or profile.name == H200
