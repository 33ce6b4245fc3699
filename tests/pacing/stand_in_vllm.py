"""A program that takes `vllm serve`'s place. Its answers say how it was started."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

FACTS = {"name": "m", "tokenizer": None, "prefix_cache": True, "max_batch": 8, "device": "cpu", "gpus": 1}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(FACTS if self.path == "/sweetspot/engine" else {"data": [{"id": "m", "owned_by": "vllm"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        started = {"line": sys.argv[1:], "pid": os.getpid(), "low_idle": os.environ["CUDA_DISABLE_PERF_BOOST"]}
        self.answer({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}, **started})

    def answer(self, body):
        self.send_response(200)
        self.send_header("x-sweetspot-pace-ms", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    import serving.vllm_plugin  # noqa: F401 (as vLLM does, from an environment that lacks SweetSpot)

    if "--fail" in sys.argv:
        for prefix in ("(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:9] ", "(EngineCore pid=7) "):
            print(f"{prefix}Traceback (most recent call last):\n{prefix}ValueError: No memory for the KV cache.")
        sys.exit("(APIServer pid=6) RuntimeError: Engine core initialization failed.")
    HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
