"""Real gateways and stand-in engines on background loops, and a plain HTTP client for them."""

import asyncio
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import anthropic
import openai
import uvloop

from serving.config_file import validate
from serving.gateway import Gateway
from serving.server import Server, claim_port
from tests.gateway.engine import MODEL, Engine

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Reply:
    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        """The payloads of a stream, parsed."""
        lines = [line[5:].strip() for line in self.data.split(b"\n") if line.startswith(b"data:")]
        return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]

    @property
    def energy(self):
        if "event-stream" not in self.headers["content-type"]:
            return self.json["energy"]
        comments = [json.loads(line[9:]) for line in self.data.split(b"\n") if line.startswith(b": energy ")]
        (energy,) = comments + [e["energy"] for e in self.events if isinstance(e, dict) and "energy" in e]
        return energy


class Caller:
    """Talks to whatever listens on a loopback port."""

    timeout_s = 300

    def __init__(self, port, model=MODEL):
        self.port, self.model = port, model

    def open(self, method, path, body=None, headers=None):
        """Send a request, and leave its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.timeout_s)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {"content-type": "application/json", **(headers or {})})
        return connection

    def request(self, method, path, body=None, headers=None):
        connection = self.open(method, path, body, headers)
        try:
            response = connection.getresponse()
            return Reply(response.status, {k.lower(): v for k, v in response.getheaders()}, response.read())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def chat(self, messages=HELLO, headers=None, **fields):
        return self.post("/v1/chat/completions", {"model": self.model, "messages": messages, **fields}, headers)

    def open_chat(self, messages=HELLO, headers=None, **fields):
        return self.open("POST", "/v1/chat/completions", {"model": self.model, "messages": messages, **fields}, headers)

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, timeout=300)

    def anthropic(self, key="unused"):
        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key=key, max_retries=0, timeout=300)


class Loop:
    """An event loop on a thread of its own."""

    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine):
        return self.submit(coroutine).result(60)

    def close(self):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Site:
    """Starts engines and gateways, and stops them all on `close`."""

    def __init__(self):
        self.engines, self._gateways, self._stack = Loop(), Loop(), ExitStack()
        self._stack.callback(self.engines.close)
        self._stack.callback(self._gateways.close)
        self.close = self._stack.close

    def engine(self, kind=Engine):
        engine = kind()
        self.engines.run(engine.start())
        self._stack.callback(lambda: self.engines.run(engine.stop()))
        return engine

    def gateway(self, *engines, settings=None, **model):
        """`model` is the config of the one model, unless `settings` lists models."""

        def configured(*engines, settings=None, **model):
            fields = {"shutdown_grace_s": 0, "models": [{"upstreams": [e.url for e in engines], **model}]}
            return validate(fields | (settings or {}), "test")

        def reload(*engines, **options):
            self._gateways.run(server.gateway.reload(lambda: configured(*engines, **options)))

        server = Server(Gateway(configured(*engines, settings=settings, **model)))
        listener = self._stack.enter_context(claim_port("127.0.0.1", 0))
        caller, running = Caller(listener.getsockname()[1]), self._gateways.submit(server.serve_on(listener))
        caller.reload = reload
        caller.begin_stop = lambda: setattr(server, "should_exit", True)
        caller.stop = lambda: (caller.begin_stop(), running.result(60))
        until(lambda: running.done() or listening(caller.port), 120)
        if running.done():
            running.result()
        self._stack.callback(caller.stop)
        return caller


def until(condition, timeout_s=20):
    """Wait for something true, and return it."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve_command(*arguments):
    return [sys.executable, "-m", "sweetspot", "serve", *map(str, arguments)]


@contextmanager
def gateway_process(log_path, *arguments, timeout_s=120, **options):
    """`sweetspot serve` as users run it, with its output in a file."""
    caller = Caller(free_port())
    with log_path.open("wb") as log:
        command = serve_command("--port", caller.port, *arguments)
        caller.process = process = subprocess.Popen(command, stdout=log, stderr=log, **options)
    try:
        until(lambda: process.poll() is not None or listening(caller.port), timeout_s)
        assert process.poll() is None, log_path.read_text()
        yield caller
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
