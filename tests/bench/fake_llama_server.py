"""Stands in for llama-server: it logs what it is given to `calls.jsonl`, and its n-gram mode is the fastest."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"status": "ok"})

    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {os.environ['LLAMA_API_KEY']}"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open("calls.jsonl", "a") as log:
            print(json.dumps({"pid": os.getpid(), "flags": sys.argv[1:], "body": body}), file=log)
        each = 0.01 if flag("--spec-type") == "ngram-simple" else 0.02
        count, entry = body["n_predict"], {"top_logprobs": [{"id": 7, "logprob": -0.1}]}
        answer = {"tokens": [7] * count, "timings": {"predicted_ms": each * (count - 1)}}
        self.answer(answer | {"completion_probabilities": [entry] * count})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if "FAIL" in os.environ:
    sys.exit("error: unknown model architecture")
HTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
