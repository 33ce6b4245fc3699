"""The base install, outside the checkout, as a user would make it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest

from tests.energy.helpers import H100_GRID, ROOT
from tests.energy.stand_ins import Engine, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The second source finds the dependencies there."""
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("env")], check=True
    )
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_predict_fit_and_serve_work_when_installed(source, venv, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*line, status=0):
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [target] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    pip, sweetspot = (sys.executable, "-m", "pip", "--python", venv / "bin/python"), venv / "bin/sweetspot"
    run(*pip, "uninstall", "--yes", "sweetspot-llm")
    assert not sweetspot.exists()
    run(*pip, "install", "--no-compile", target)

    assert not list(venv.glob("lib/*/site-packages/torch"))
    assert run(sweetspot, "predict", "--in", "512", "--out", "256").startswith("20.1 J")
    shutil.copy(H100_GRID, tmp_path / "runs.csv")
    assert json.loads(run(sweetspot, "fit", "runs.csv", "-o", "p.json", "--json"))["cv_mape_percent"] < 2
    assert '".[embedded]"' in run(sweetspot, "serve", "--port", "0", status=2)
    assert 'pip install ".[' in run(venv / "bin/salicache", "prune", "runs.csv", status=2)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with serving(Engine()) as engine:
        line = [sweetspot, "serve", "--upstream", f"{engine.url}/v1", "--port", str(port), "--profile", "p.json"]
        with subprocess.Popen([*line, "--ledger", "ledger.db"], cwd=tmp_path, env=environment) as gateway:
            try:
                answer = complete(gateway, port)
            finally:
                gateway.terminate()
    assert answer["energy"]["profile"] == "p"
    assert json.loads(run(sweetspot, "report", "--ledger", "ledger.db", "--json"))["energy_joules"] > 0


def complete(gateway, port):
    while gateway.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            break
        time.sleep(0.2)
    body = json.dumps({"model": "m", "prompt": "a b c", "max_tokens": 8}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)
