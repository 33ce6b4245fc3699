"""One bad client or one bad answer harms nobody else, and is logged once."""

import gc
import http.client
import json
import multiprocessing.connection
import socket
import tracemalloc
from contextlib import ExitStack, suppress

import psutil
import pytest
from aiohttp import web

from serving.ledger.budgets import Budget
from tests.gateway.engine import SSE, answering, chunk, usage
from tests.gateway.harness import HELLO, gateway_process, until

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\n"


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def opened(gateway, data=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=20))
            client.sendall(data)
            return client

        yield opened


def is_closed(client):
    """Waits for it, reading whatever comes."""
    with suppress(ConnectionError):
        while client.recv(2**20):
            pass
    return True


def test_a_bug_is_logged_when_it_starts_and_when_it_ends(gateway, monkeypatch, caplog):
    monkeypatch.setattr("serving.faults.QUIET_S", 1.0)
    monkeypatch.setattr("serving.pipeline.planning._limits", lambda *_: 1 / 0)
    assert {gateway.chat().status for _ in range(20)} == {500}
    until(lambda: "It happened 20 times" in caplog.text)
    assert caplog.text.count("ZeroDivisionError") == 2


def test_a_connection_that_sends_no_whole_head_is_closed_and_one_in_use_is_not(site, engine, connect):
    gateway, engine.gather = site.gateway(engine, settings={"head_timeout_s": 0.1}), 2
    waiting = gateway.open_chat()
    silent = [connect(gateway), connect(gateway, HEAD), connect(gateway, b"GET /health HTTP/1.1\r\n\r\n")]
    assert silent[2].recv(4096).startswith(b"HTTP/1.1 200")
    silent[2].sendall(HEAD)
    assert all(map(is_closed, silent))
    engine.gather = 1
    assert waiting.getresponse().status == 200


def test_an_endless_head_is_cut_off(gateway, connect):
    client = connect(gateway, HEAD + b"a: ")
    with pytest.raises(ConnectionError):
        for _ in range(100):
            client.sendall(b"a" * 2**20)
    assert gateway.chat().status == 200


def test_requests_sent_back_to_back_are_each_answered(gateway, connect):
    body = b'{"messages": [{"role": "user", "content": "a"}]}'
    one = b"content-length: %d\r\n\r\n%s" % (len(body), body)
    client = connect(gateway, (HEAD + one) * 2 + HEAD + b"connection: close\r\n" + one)
    assert client.makefile("rb").read().count(b'"energy":') == 3


@pytest.mark.parametrize("limit", [{"max_in_flight": 8}, {"max_buffered_bytes": 8000}])
def test_one_keys_unfinished_bodies_give_way_to_other_keys(keyed, new_key, connect, limit):
    secret = new_key("spent", budget=Budget(0))["authorization"].encode()
    gateway, key = keyed(settings=limit)
    unfinished = HEAD + b"authorization: %s\r\ncontent-length: 2000\r\n\r\n%s" % (secret, b" " * 1000)
    for _ in range(3):
        clients = [connect(gateway, unfinished) for _ in range(9)]
        assert multiprocessing.connection.wait(clients, 20)[0].recv(12) == b"HTTP/1.1 429"
        assert gateway.chat(headers=key).status == 200


def endless(piece, headers, opening=b""):
    async def handler(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(opening)
        while True:
            await response.write(piece)

    return handler


def test_an_endless_answer_is_ended(site, engine):
    engine.handler = endless(b" " * 2**16, {"content-type": "application/json"})
    reply = site.gateway(engine, settings={"max_answer_bytes": 2**20}).chat()
    assert (reply.status, reply.error["code"]) == (502, "answer_too_large")
    until(lambda: engine.abandoned_at)


@pytest.mark.parametrize("piece", [b"a" * 2**16, b"data: a\r\n" * 2**12], ids=["one line", "many lines"])
def test_an_endless_event_is_ended(site, engine, piece):
    engine.handler = endless(piece, SSE, chunk("a"))
    first, last = site.gateway(engine, settings={"max_answer_bytes": 2**22}).chat(stream=True).events
    assert (first["choices"][0]["delta"], last["error"]["code"]) == ({"content": "a"}, "answer_too_large")


LARGE = {"choices": [{"text": "a" * 2**24}], "usage": usage(1, 1)}


@pytest.mark.slow
def test_an_unread_answer_stays_within_the_limits_and_gives_way(keyed, new_key, engine):
    other = new_key("other")
    gateway, key = keyed(settings={"max_buffered_bytes": 24 * 2**20})
    engine.handler = answering(LARGE)
    unread = gateway.open_chat(headers=key)
    until(gateway.rows)
    assert gateway.chat(headers=key).error["code"] == "too_many_bytes"
    assert gateway.chat(headers=other).json["choices"] == LARGE["choices"]
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        unread.getresponse().read()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_loses_its_place(site, engine, stream):
    gateway = site.gateway(engine, settings={"max_in_flight": 1, "send_timeout_s": 0.1})
    engine.handler = endless(chunk("a" * 2**16), SSE) if stream else answering(LARGE)
    unread = gateway.open_chat(stream=stream)
    until(lambda: engine.seen)
    engine.handler = engine.generate
    assert gateway.chat().status == 429
    until(lambda: gateway.chat().status == 200)
    unread.close()


@pytest.mark.slow
def test_running_out_of_descriptors_puts_no_replica_out(engine, connect, tmp_path):
    engine.handler = answering({"usage": usage(1, 1)}, headers={"connection": "close"})
    with gateway_process(tmp_path / "log", "--upstream", engine.url) as gateway:
        client, process = gateway.open_chat(), psutil.Process(gateway.process.pid)

        def ask(method, path, body=None):
            client.request(method, path, body and json.dumps(body))
            return json.load(client.getresponse())

        client.getresponse().read()
        process.rlimit(psutil.RLIMIT_NOFILE, (64, 64))
        silent = [connect(gateway) for _ in range(64)]
        until(lambda: process.num_fds() == 64)
        codes = {ask("POST", "/v1/chat/completions", {"messages": HELLO})["error"]["code"] for _ in range(5)}
        assert (codes, ask("GET", "/health")["status"]) == ({"too_many_connections"}, "ok")
        assert all(map(is_closed, silent)) and gateway.chat().status == 200
    log = (tmp_path / "log").read_text()
    assert (log.count("cannot open connections"), log.count("left out")) == (1, 0)


def test_a_failed_request_lets_go_of_its_bytes_without_the_collector(site, engine):
    gateway = site.gateway(engine, settings={"max_answer_bytes": 2**23})
    gc.disable()
    tracemalloc.start()
    try:
        for stream in (False, True):
            engine.handler = endless(b"a" * 2**16, SSE if stream else {})
            assert b"answer_too_large" in gateway.chat(stream=stream).data
        until(lambda: tracemalloc.get_traced_memory()[0] < 2**22, 5)
    finally:
        tracemalloc.stop()
        gc.enable()
