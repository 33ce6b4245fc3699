"""Running the command in this process, and the repository's data."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

from sweetspot.cli import main

ROOT = Path(__file__).parents[2]
MEASUREMENTS = ROOT / "measurements"
H100_GRID = MEASUREMENTS / "runs/llama-3.1-8b@h100-vllm.grid.csv"
H200_GRID = MEASUREMENTS / "runs/llama-3.1-8b@h200-vllm.grid.csv"
REPLAY = MEASUREMENTS / "replay/llama-3.1-8b@h200-vllm"
RECORDINGS = MEASUREMENTS / "pacing/recordings"
H200 = "llama-3.1-8b@h200-vllm"


@dataclass
class Result:
    status: int
    out: str
    err: str


def counted_joules(recording, end_s):
    times_s, joules, _ = np.loadtxt(RECORDINGS / f"{recording}.counter.csv", delimiter=",", skiprows=1).T
    return np.diff(np.interp([0, end_s], times_s, joules))[0]


def run(*words):
    out, err = io.StringIO(), io.StringIO()
    with patch.object(sys, "argv", ["sweetspot", *map(str, words)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as exit_:
            return Result(exit_.code, out.getvalue(), err.getvalue())


def config(folder, family, **changes):
    """The config.json that transformers writes for a family's defaults."""
    import transformers

    fields = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)) | changes
    (folder / "config.json").write_text(json.dumps(fields))
    return folder / "config.json"


def figures(*words):
    result = run(*words, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def refusal(*words):
    """The one message of a command that must refuse its input."""
    result = run(*words)
    assert (result.status, result.out) == (2, "")
    assert result.err.count("Error:") == 1
    return result.err
