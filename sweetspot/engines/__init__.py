"""Starting an inference engine on a loopback port, and stopping it again."""

import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, BinaryIO
from urllib.error import HTTPError

from sweetspot.engines.request import Launch
from sweetspot.engines.vocabulary import covering_tokenizer
from sweetspot.errors import InputError
from sweetspot.http import get

# Each engine is a module of this package with a function `command(Launch)`.
ENGINES = ("vllm", "trtllm", "transformers")
EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ERROR = re.compile(r"^[\w.]*(Error|Exception)\b|\b(Error|error):")
_LOG_PREFIX = re.compile(r"\x1b\[[\d;]*m|\(\w+ pid=\d+\)|\b[A-Z]+ \d\d-\d\d [\d:]+ \[\S+\]")  # vLLM's
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True, slots=True)
class RunningEngine:
    """`url` ends in `/v1`, and `model` is the name that requests must give."""

    url: str
    model: str
    process: subprocess.Popen[bytes]
    tail: deque[bytes]
    """The end of its log."""

    def last_words(self) -> str:
        """The errors in its log, each once, or else its last lines."""
        lines = [_LOG_PREFIX.sub("", line.decode(errors="replace")).strip() for line in list(self.tail)]
        lines = [line for line in lines if line]
        said = [
            " ".join(lines[index : index + 2]) if "ValidationError" in line else line  # pydantic says why below
            for index, line in enumerate(lines)
            if _ERROR.search(line)
        ]
        return " | ".join(each[:500] for each in list(dict.fromkeys(said))[-3:] or lines[-3:]) or "nothing"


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
    """Start an engine for a hub id, a folder, or a bare config.json, which implies random weights.

    `arguments` go to the engine after ours, and so override them. Its output is copied to `log_path`.
    """
    with tempfile.TemporaryDirectory(prefix="sweetspot-engine-") as folder, ExitStack() as files:
        request = Launch(model, free_port(), random_weights, tokenizer, Path(folder), tuple(arguments))
        command, name = engine_command(engine, request)
        log = files.enter_context(log_path.open("wb")) if log_path else None
        with start(engine, command, replace(request, model=name), log=log, timeout_s=timeout_s) as running:
            yield running


def engine_command(engine: str, request: Launch) -> tuple[list[str], str]:
    """The command line that serves a model, and the name under which it does."""
    request.modules.mkdir(exist_ok=True)
    if (config := Path(request.model)).is_file():
        (folder := request.scratch / "model").mkdir()
        (folder / "config.json").write_bytes(config.read_bytes())
        tokenizer = covering_tokenizer(request.tokenizer or EMBEDDED_MODEL, config, request.scratch / "tokenizer")
        request = replace(request, model=str(folder), random_weights=True, tokenizer=tokenizer)
    command, name = importlib.import_module(f"{__name__}.{engine}").command(request)
    return command, name


@contextmanager
def start(
    engine: str,
    command: Sequence[str],
    request: Launch,
    *,
    environment: Mapping[str, str] | None = None,
    log: BinaryIO | None,
    timeout_s: float,
) -> Iterator[RunningEngine]:
    """Block until the engine is healthy. It is stopped on leaving the block, and also if this process is killed."""
    python_path = os.pathsep.join(filter(None, [str(request.modules), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**_QUIET, **os.environ, **(environment or {}), "PYTHONPATH": python_path},
        start_new_session=True,
    )
    running = RunningEngine(f"http://127.0.0.1:{request.port}/v1", request.model, process, deque(maxlen=1000))
    copying = threading.Thread(target=_copy, args=(process.stdout, running.tail, log), daemon=True)
    copying.start()
    try:
        if not _becomes_healthy(running, timeout_s):
            copying.join(2)
            what = f"was not ready within {timeout_s:g} s" if process.poll() is None else "stopped while starting"
            raise InputError(f"The {engine} engine {what}. It said: {running.last_words()}")
        yield running
    finally:
        assert process.stdin is not None
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        copying.join(2)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _copy(output: IO[bytes], tail: deque[bytes], sink: BinaryIO | None) -> None:
    with output:
        for line in output:
            tail.append(line)
            if sink:
                with suppress(OSError, ValueError):  # the engine would block if nobody read on
                    sink.write(line)
                    sink.flush()


def _becomes_healthy(running: RunningEngine, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline and running.process.poll() is None:
        try:
            get(running.url.removesuffix("/v1") + "/health")
            return True
        except OSError as error:
            if isinstance(error, HTTPError) and error.code in (401, 403):  # it serves, but wants a key
                return True
        time.sleep(0.25)
    return False
