"""Starting an inference engine on a loopback port, and stopping it again."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sweetspot.errors import InputError
from sweetspot.measuring.engines.request import Launch
from sweetspot.measuring.engines.vocabulary import covering_tokenizer
from sweetspot.measuring.http import get

__all__ = ["EMBEDDED_MODEL", "ENGINES", "RunningEngine", "launch"]

# Each engine is a module of this package with a function `command(Launch)`.
ENGINES = ("vllm", "trtllm", "transformers")
EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True, slots=True)
class RunningEngine:
    """`url` ends in `/v1`, and `model` is the name that requests must give."""

    url: str
    model: str
    process: subprocess.Popen[bytes]
    log_path: Path


@contextmanager
def launch(
    engine: str,
    model: str,
    *,
    random_weights: bool = False,
    tokenizer: str | None = None,
    arguments: Sequence[str] = (),
    log_path: Path | None = None,
    timeout_s: float = 1800,
) -> Iterator[RunningEngine]:
    """Block until the engine is healthy. It is stopped on leaving the block, and also if this process is killed.

    `model` is a hub id, a folder, or a bare config.json, which implies random weights.
    `arguments` go to the engine after ours, and so override them.
    """
    if engine not in ENGINES:
        raise InputError(f"Unknown engine {engine!r}. Give one of: {', '.join(ENGINES)}.")
    with tempfile.TemporaryDirectory(prefix="sweetspot-engine-") as folder:
        scratch = Path(folder)
        if Path(model).is_file():
            (scratch / "model").mkdir()
            (scratch / "model/config.json").write_bytes(Path(model).read_bytes())
            tokenizer = covering_tokenizer(tokenizer or EMBEDDED_MODEL, Path(model), scratch / "tokenizer")
            model, random_weights = str(scratch / "model"), True
        request = Launch(model, _free_port(), random_weights, tokenizer, scratch, tuple(arguments))
        command, served_name = importlib.import_module(f"{__name__}.{engine}").command(request)
        log_path = log_path or scratch / "engine.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=_QUIET | os.environ,
                start_new_session=True,
            )
        try:
            running = RunningEngine(f"http://127.0.0.1:{request.port}/v1", served_name, process, log_path)
            _wait_until_healthy(engine, running, timeout_s)
            yield running
        finally:
            assert process.stdin is not None
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait_until_healthy(engine: str, running: RunningEngine, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline and running.process.poll() is None:
        with suppress(OSError):
            if get(running.url.removesuffix("/v1") + "/health")[0] == 200:
                return
        time.sleep(0.25)
    lines = [line.strip() for line in running.log_path.read_text(errors="replace").splitlines() if line.strip()]
    said = [line for line in lines if "Error" in line][-3:] or lines[-3:]
    what = f"was not ready within {timeout_s:g} s" if running.process.poll() is None else "stopped while starting"
    raise InputError(f"The {engine} engine {what}. It said: {' | '.join(said)[-1200:] or 'nothing'}")
