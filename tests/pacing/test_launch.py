"""How `sweetspot serve` reads a vLLM command line, and finds its GPUs and its profile. real_vllm/ runs one."""

import json
import ssl
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from serving.cli.serve import _configured
from serving.launch import Launched, _facts, _install_plugin
from serving.launch.command_line import CommandLine
from serving.launch.hardware import Gpus, find_gpus, has_low_idle
from serving.launch.profiles import choose_profile
from sweetspot import InputError
from sweetspot.engines import _becomes_healthy
from tests.energy.helpers import H200, MEASUREMENTS
from tests.energy.stand_ins import gpu, install_nvml
from tests.gateway.harness import serve_command, until

LAUNCH = ("--launch", "vllm", "--model", "org/model")
WRAP = ("--", "vllm", "serve", "org/model")


def test_the_gateway_listens_where_vllm_would_have(tmp_path, monkeypatch):
    def read(*words):
        line = CommandLine.wrapped([*WRAP[1:], *map(str, words)])
        return line.gateway_settings()["host"], line.gateway_settings()["port"], line.api_keys

    assert read("--hf-overrides", '{"port": 1}', "-tp", 2) == ("0.0.0.0", 8000, [])
    monkeypatch.setenv("VLLM_API_KEY", "env")
    assert read("--port=9") == ("0.0.0.0", 9, ["env"])
    (tmp_path / "v.yaml").write_text("port: 7\nhost: '::'\nenforce-eager: true\napi_key: 1234")
    assert read("--config", tmp_path / "v.yaml") == ("::", 7, ["1234"])
    assert read("--port", 8, "--api_key", "a_a", "b", "--config", tmp_path / "v.yaml") == ("::", 8, ["a_a", "b"])
    assert read("--hos", "::1", "--api-k=a", "--data-parallel-size", 2, "--grpc-port", 1) == ("::1", 8000, ["a"])
    assert CommandLine.launched("m", "-tp 2").gateway_settings() == {"engine_routes": True}


def test_a_mistyped_ledger_does_not_open_a_wrapped_engine_and_the_readmes_command_says_so(tmp_path):
    line, flags = CommandLine.wrapped(WRAP[1:]), {"pace_ms": 25, "ledger": str(tmp_path / "usage.db")}
    with pytest.raises(InputError, match="--allow-anonymous"):
        _configured(flags, line)
    assert _configured(flags | {"allow_anonymous": True}, line).host == "0.0.0.0"
    assert "--ledger usage.db --allow-anonymous -- vllm serve" in (MEASUREMENTS.parent / "README.md").read_text()


def issue(key, certificate):
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return ssl.create_default_context(cafile=certificate)


def status(gateway, context):
    try:
        return urllib.request.urlopen(f"https://127.0.0.1:{gateway.port}/v1/models", context=context).status
    except OSError:
        return None


def test_an_authority_that_is_taken_out_of_the_file_is_no_longer_trusted(site, tmp_path):
    issue(key := tmp_path / "key", certificate := tmp_path / "server")
    old, new, nameless = (ssl.create_default_context(cafile=certificate) for _ in range(3))
    for name, client in (("old", old), ("new", new)):
        issue(tmp_path / f"{name}.key", tmp_path / name)
        client.load_cert_chain(tmp_path / name, tmp_path / f"{name}.key")
    tls = {"certfile": str(certificate), "keyfile": str(key), "ca_certs": str(tmp_path / "old"), "cert_reqs": 2}
    gateway = site.gateway(site.engine(), settings={"tls": tls})
    assert [status(gateway, each) for each in (old, new, nameless)] == [200, None, None]
    (tmp_path / "new").replace(tmp_path / "old")
    until(lambda: status(gateway, new))
    assert [status(gateway, each) for each in (old, nameless)] == [None, None]


def test_the_gateway_takes_over_tls_and_takes_up_a_renewed_certificate_once_its_key_has_come(site, tmp_path, caplog):
    assert "tls" not in CommandLine.wrapped([*WRAP[1:], "--ssl-ciphers=HIGH", "--ssl-cert-reqs=2"]).gateway_settings()
    key, certificate, cipher = tmp_path / "key.pem", tmp_path / "cert.pem", "ECDHE-RSA-AES128-GCM-SHA256"
    old, new = issue(key, certificate), issue(tmp_path / "new.key", tmp_path / "new.pem")
    flags = f"--ssl-keyfile={key}", f"--ssl-certfile={certificate}", f"--ssl-ciphers={cipher}"
    line = CommandLine.wrapped([*WRAP[1:], *flags])
    assert {"--ssl-keyfile=", "--ssl-certfile="} < set(line.private_flags(1))
    gateway = site.gateway(site.engine(), settings={"tls": line.gateway_settings()["tls"]})
    (tmp_path / "new.pem").replace(certificate)
    until(lambda: "the old certificate still serves" in caplog.text)
    assert status(gateway, old) == 200
    (tmp_path / "new.key").replace(key)
    until(lambda: "can be loaded again" in caplog.text)
    new.maximum_version = ssl.TLSVersion.TLSv1_2
    assert status(gateway, new) == 200
    new.set_ciphers(f"DEFAULT:!{cipher}")
    assert status(gateway, new) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--launch", "vllm"), "needs --model"),
        ((*LAUNCH, "--upstream", "http://127.0.0.1:1/v1"), "no --upstream"),
        (("--engine-args", "-tp 2"), "needs --launch"),
        ((*LAUNCH, "--engine-args", "'"), "cannot be read"),
        (("--model", "m", *WRAP), "--model clashes"),
        (("org/model",), "Expected `-- vllm serve MODEL`"),
        (("--", "no-such-vllm", "serve", "m"), "no program 'no-such-vllm'"),
        ((*WRAP, "--uds", "/tmp/socket"), "--uds"),
        ((*WRAP, "--port", "many"), "invalid int value"),
        ((*WRAP, "--config", "missing.yaml"), "missing.yaml cannot be read"),
    ],
)
def test_mistakes_are_refused_before_an_engine_starts(words, message):
    ended = subprocess.run(
        serve_command("--host", "127.0.0.1", "--port", 0, *words), capture_output=True, text=True, check=False
    )
    assert ended.returncode == 2
    assert message in ended.stderr


def test_an_engine_that_would_refuse_every_request_ends_the_start():
    class Guarded(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Guarded) as server:
        engine = SimpleNamespace(
            url=f"http://127.0.0.1:{server.server_port}/v1", process=SimpleNamespace(poll=lambda: None)
        )
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        assert _becomes_healthy(engine, 20)
        with pytest.raises(InputError, match=r"401\. Its --middleware"):
            _facts(engine, None)


@pytest.mark.parametrize(
    ("flags", "words", "expected"),
    [
        ({}, (), ("*",)),
        ({}, ("--allowed-origins", "[]"), ()),
        ({"cors_origins": ["https://a.example"]}, (), ("https://a.example",)),
    ],
)
def test_the_engines_own_origins_hold_unless_some_are_given(flags, words, expected):
    config = _configured(flags, CommandLine.wrapped([*WRAP[1:], *words]))
    assert Launched([{}], {}, 1, ("*",)).described_in(config).cors_origins == expected


def test_the_plugin_needs_no_library_that_vllms_environment_might_lack(tmp_path):
    _install_plugin(tmp_path)
    subprocess.run([sys.executable, "-S", "-c", "import serving.vllm_plugin"], cwd=tmp_path, check=True)


def test_only_the_engines_own_gpus_are_metered(monkeypatch, caplog):
    def meter(count, rank=0, **facts):
        facts = {"device": "cuda", "device_ids": None, "gpus_per_rank": count, "local_ranks": 2} | facts
        return (found := find_gpus(facts, rank)) and found.meter

    install_nvml(monkeypatch, *(gpu(f"GPU-{letter}") for letter in "abcd"))
    assert (meter(2), meter(2, rank=1), meter(1, rank=2)) == ("nvml:GPU-a,GPU-b", "nvml:GPU-c,GPU-d", None)
    assert (meter(2, device_ids=[2, 3]), meter(1, 1, device_ids=[3, 1])) == ("nvml:GPU-c,GPU-d", "nvml:GPU-b")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    assert (meter(2), meter(1, rank=1), meter(4)) == ("nvml:GPU-d,GPU-b", "nvml:GPU-b", None)
    assert meter(1, device="cpu") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert meter(1) is None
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
    profile, verdict = choose_profile(facts | {"model": model}, Gpus("", name, count, "1"), tmp_path)
    assert (profile.source, verdict) == (source, matches)
    assert source != "measured" or profile.name == H200
