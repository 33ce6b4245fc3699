"""`sweetspot serve -- vllm serve`, from the outside."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.accounting.books import add_key, rows
from tests.gateway.harness import Caller, free_port, gateway_process, listening, serve_command, until
from tests.pacing.real_vllm.streams import PACE_MS, VLLM, WORDS, arrivals, completion, gap_ms, metric, paced
from tests.pacing.real_vllm.stub import FLAGS

SLOTS = 10
KEY = {"authorization": "Bearer second"}
PAGE = {"origin": "https://a.example"}
PACED = pytest.approx(PACE_MS, rel=0.15)
THOUGHT = "THINK" + 10 * WORDS + "ANSWER" + WORDS  # 62 tokens of thinking, which a pace would draw out to 19 s
CALL = 4 * WORDS + 'CALL{"name": "f", "arguments": {"a": "' + 10 * WORDS + '"}}DONE'


@pytest.fixture(scope="module")
def gateway(model, tmp_path_factory):
    """Prompts are read in chunks, and the KV cache is small enough for requests to preempt each other."""
    folder, caller = tmp_path_factory.mktemp("wrapped"), Caller(free_port(), "tiny")
    settings = {"host": "127.0.0.1", "port": caller.port, "api-key": ["first", "second"], "served-model-name": "tiny"}
    settings |= {"reasoning-parser": "deepseek_r1", "enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    settings |= {"max_model_len": 512, "max-num-seqs": SLOTS, "max-num-batched-tokens": 64, "root-path": "/llm"}
    (folder / "vllm.yaml").write_text(yaml.safe_dump(settings | {"block-size": 32, "num-gpu-blocks-override": 40}))
    caller.ledger = str(folder / "ledger.db")
    ours = ("--pace-ms", PACE_MS, "--ledger", caller.ledger)
    line = serve_command(*ours, "--", VLLM, "serve", model, "--config", folder / "vllm.yaml", *FLAGS)
    with (folder / "log").open("wb") as log:
        caller.process = process = subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | {"VLLM_PLUGINS": ""})
    try:
        until(lambda: process.poll() is not None or listening(caller.port), 500)
        assert process.poll() is None, (folder / "log").read_text()
        yield caller
    finally:
        process.kill()


def chat(text, tokens, **more):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **more}


def test_clients_keep_their_port_and_key_and_all_that_vllm_served(gateway):
    assert gateway.post("/v1/completions", completion(6), KEY).json["choices"][0]["text"] == WORDS
    for wrong in ({}, {"authorization": "Bearer third"}):
        assert gateway.post("/v1/completions", completion(6), wrong).status == 401
        assert gateway.get("/v1/energy/usage", wrong).status == 401
        assert gateway.post("/invocations", completion(6), wrong).status == 401
    assert gateway.post("/invocations", completion(6), KEY).status == 200
    assert gateway.post("/tokenize", {"prompt": WORDS}).json["count"] == 6
    assert "version" in gateway.get("/version").json
    assert [gateway.get(path).status for path in ("/ping", "/health")] == [200, 200]
    assert gateway.get("/sweetspot/engine", KEY).status == 404
    assert "access-control-allow-origin" not in gateway.get("/v1/models", KEY | PAGE).headers
    assert metric(gateway, "vllm:generation_tokens_total")[0] >= 12
    assert metric(gateway, "sweetspot_requests_total")
    assert len(until(lambda: metric(gateway, "sweetspot_load"))) == 1


@pytest.mark.parametrize(
    ("path", "is_text"),
    [
        ("chat/completions", lambda e: e["choices"] and e["choices"][0]["delta"].get("content")),
        ("messages", lambda e: e.get("delta", {}).get("text")),
        ("responses", lambda e: e["type"] == "response.output_text.delta"),
    ],
)
def test_thinking_runs_at_full_speed_and_the_answer_after_it_is_paced(gateway, path, is_text):
    def texts(prompt, tokens, headers):
        body = {"input": prompt, "max_output_tokens": tokens} if path == "responses" else chat(prompt, tokens)
        return [each for each in arrivals(gateway, f"/v1/{path}", body, KEY | headers) if is_text(each[1])]

    assert texts(THOUGHT, 65, {})[0][0] < 9
    row = rows(gateway.ledger)[-1]
    assert (row["pace_ms"], row["unread_pace_ms"], row["unread_tokens"]) == (PACE_MS, 0, pytest.approx(62, abs=3))
    # At full speed, a busy machine's engine could end the answer before it has heard that the thinking is over.
    briefly = texts("THINK" + WORDS + "ANSWER" + 3 * WORDS, 26, {"x-sweetspot-unread-pace-ms": "100"})
    assert gap_ms(briefly) == PACED


def test_hidden_thinking_is_booked_as_unread(gateway):
    assert arrivals(gateway, "/v1/chat/completions", chat(THOUGHT, 65, include_reasoning=False), KEY)[-1][0] < 9
    assert rows(gateway.ledger)[-1]["unread_tokens"] == pytest.approx(62, abs=3)


def test_under_vllms_root_path_the_routes_are_the_gateways_too(gateway):
    for prefix in ("/llm", "/llm/llm"):
        assert gateway.post(f"{prefix}/v1/completions", completion(1), KEY).energy["request_id"]
    assert gateway.post("/llm/tokenize", {"prompt": WORDS}).json["count"] == 6
    assert "upstreams" in gateway.get("/llm/health").json
    assert b"sweetspot_requests_total" in gateway.get("/llm/metrics").data
    assert [gateway.get(path, KEY).status for path in ("/llm/ping", "/llm/dashboard", "/dashboard")] == [200] * 3


def test_a_relayed_route_is_paced_like_the_others(gateway):
    def texts(body, headers):
        events = arrivals(gateway, "/invocations", body, KEY | headers)
        return [each for each in events if each[1]["choices"] and each[1]["choices"][0]["delta"].get("content")]

    assert gap_ms(arrivals(gateway, "/invocations", completion(12), KEY)[:-1]) == PACED
    assert texts(chat(THOUGHT, 65), {})[0][0] < 9
    briefly = texts(chat("THINK" + WORDS + "ANSWER" + 3 * WORDS, 26), {"x-sweetspot-unread-pace-ms": "100"})
    assert gap_ms(briefly) == PACED


def test_a_tool_call_after_text_gets_the_unread_pace(gateway):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    tokens = gateway.post("/tokenize", {"prompt": "ANSWER" + CALL}).json["count"]
    body, headers = chat("ANSWER" + CALL, tokens, tools=tools), KEY | {"x-sweetspot-unread-pace-ms": "30"}
    events = arrivals(gateway, "/v1/chat/completions", body, headers)
    deltas = [(at_s, event["choices"][0]["delta"]) for at_s, event in events if event["choices"]]
    assert gap_ms([each for each in deltas if each[1].get("content")]) == PACED
    assert any(delta.get("tool_calls") for _, delta in deltas)
    assert events[-1][0] < 17


def test_an_answer_that_is_not_streamed_is_paced_only_if_it_asks(gateway):
    def seconds(path, body, headers):
        began_s = time.monotonic()
        pace_ms = gateway.post(path, {"model": "tiny", **body}, KEY | headers).energy["pace_ms"]
        return pace_ms, time.monotonic() - began_s

    assert seconds("/v1/completions", completion(60), {}) == (0, pytest.approx(0, abs=6))
    for path, body in {
        "/v1/chat/completions": chat(THOUGHT, 4),
        "/v1/responses": {"input": THOUGHT, "max_output_tokens": 4},
        "/v1/messages": chat(THOUGHT, 4),
    }.items():
        pace_ms, took_s = seconds(path, body, paced(500))
        assert pace_ms == 500 and took_s > 1.3


def test_pacing_gives_way_to_a_crowd_and_the_text_is_unchanged(gateway):
    prompts = [10 * WORDS + "".join(f" {n * k}" for k in range(15)) for n in range(2 * SLOTS)]  # with a common prefix
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(
            lambda each: gateway.post("/v1/completions", completion(150, each), KEY | paced(50)), prompts
        )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (text := reply.json["choices"][0]["text"]).startswith(prompt) and (3 * prompt).startswith(text)
    assert min(metric(gateway, "vllm:num_preemptions_total") + metric(gateway, "vllm:prefix_cache_hits_total")) > 0

    began_s = time.monotonic()
    assert gateway.post("/v1/completions", completion(20, n=SLOTS), KEY | paced(2000)).status == 200
    assert time.monotonic() - began_s < 15


def test_with_keys_in_the_ledger_vllms_key_is_an_ordinary_one_and_the_gateways_rules_hold(gateway):
    budgeted, scraper = (
        {"authorization": f"Bearer {key}"}
        for key in (add_key(gateway.ledger, "a", 1e6), add_key(gateway.ledger, "b", admin=True))
    )
    until(lambda: gateway.get("/metrics").status == 401)
    assert gateway.post("/v1/completions", completion(1), KEY).status == 200
    assert gateway.post("/reset_prefix_cache", {}, KEY).error["code"] == "admin_key_required"
    assert gateway.post("/invocations", completion(1), budgeted).error["code"] == "not_priced"
    assert gateway.post("/tokenize", {"prompt": WORDS}, budgeted).status == 200
    assert [b"vllm:" in gateway.get("/metrics", key).data for key in (budgeted, scraper)] == [False, True]


def test_no_engine_outlives_a_killed_gateway(gateway):
    family = psutil.Process(gateway.process.pid).children(recursive=True)
    gateway.process.kill()
    assert len(family) >= 3
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), 40)


def test_launch_serves_each_rank_as_a_replica_and_ends_with_its_engine(model, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"models": [{"name": "ours", "pace_ms": PACE_MS}]}))
    options = ("--launch", "vllm", "--model", model, "--config", tmp_path / "c.json", "--ledger", tmp_path / "l.db")
    arguments = " ".join([*FLAGS, "--data-parallel-size 2 --api-server-count 1"])
    arguments += """ --allowed-origins '["*"]' --allowed-methods '["GET"]' --allow-credentials"""
    with gateway_process(tmp_path / "log", *options, "--engine-args", arguments, timeout_s=500) as gateway:
        assert gap_ms(arrivals(gateway, "/v1/completions", completion(12, model="ours"))[:-1]) == PACED
        for method, status in (("GET", 200), ("POST", 400)):
            reply = gateway.request("OPTIONS", "/v1/models", headers=PAGE | {"access-control-request-method": method})
            assert (reply.status, reply.headers["access-control-allow-credentials"]) == (status, "true")
        with ThreadPoolExecutor(4) as pool:
            body, misleading = completion(200, model="ours"), {"x-data-parallel-rank": "0"}
            list(pool.map(lambda n: gateway.post("/v1/completions", body | {"prompt": f"{n}"}, misleading), range(4)))
        ranks, names = gateway.get("/health").json["upstreams"], rows(str(tmp_path / "l.db"))
        ledger = [sum(row["output_tokens"] for row in names if row["upstream"] == rank) for rank in ranks]
        until(lambda: metric(gateway, "vllm:generation_tokens_total") == ledger)
        assert len(ledger) == 2 and min(ledger) >= 200
        [guard] = [each for each in psutil.Process(gateway.process.pid).children() if "guard.py" in str(each.cmdline())]
        assert guard.environ()["CUDA_DISABLE_PERF_BOOST"] == "1"
        guard.children()[0].send_signal(signal.SIGKILL)
        assert gateway.process.wait(60) == 1
    assert "vLLM stopped while serving" in (tmp_path / "log").read_text()


def test_a_mode_that_cannot_be_paced_is_refused_in_the_engines_words(model):
    line = serve_command("--host", "127.0.0.1", "--port", 0, "--", VLLM, "serve", model, "-pp", 2)
    ended = subprocess.run(line, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert "It said: " in (last := ended.stderr.splitlines()[-1]) and "pipeline parallelism" in last
