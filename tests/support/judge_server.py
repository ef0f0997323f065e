"""A stand-in for an OpenAI-compatible server on loopback, which the real client talks to."""

import json
import time
import zlib
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.loopback import running

MODEL = "grader"


class Response(NamedTuple):
    status: int
    body: object
    retry_after: str | None = None


def completion(content, finish_reason="stop", prompt_tokens=100, **message):
    message = {"role": "assistant", "content": content, **message}
    choice = {"index": 0, "finish_reason": finish_reason, "message": message}
    return Response(200, {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 20}})


def error(status, message="", code=None, retry_after=None):
    return Response(status, {"error": {"message": message, "code": code}}, retry_after)


def by_checksum(request):
    """A verdict that depends on the reply alone."""
    names = list(request["response_format"]["json_schema"]["schema"]["properties"])[1:]
    reply = json.dumps(material(request)["reply"])
    return json.dumps({"reasoning": "because", **{name: zlib.crc32((name + reply).encode()) % 11 for name in names}})


def material(request):
    return json.loads(request["messages"][1]["content"])


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.times = [], []
        self.requests_by_key = defaultdict(list)
        self.key = None
        self.answer = by_checksum  # to the text of an answer, a status, the bytes of a whole body, or a `Response`
        self.script = []  # such answers, which come first


def serve():
    return running(JudgeServer())


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        server.requests_by_key[self.headers.get("Authorization", "").removeprefix("Bearer ")].append(request)
        server.times.append(time.monotonic())
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self._reply(401, {"error": {"message": f"bad key {self.headers['Authorization'][7:]}"}})
        if (
            self.path != ("/v1/chat/completions" if "messages" in request else "/v1/completions")
            or request["model"] != MODEL
        ):
            return self._reply(404, {"error": {"message": "no such model"}})
        answer = server.script.pop(0) if server.script else server.answer(request)
        if isinstance(answer, int):
            return self._reply(answer, {"error": {"message": "try later"}}, "0.7" if answer == 429 else "0.01")
        if isinstance(answer, bytes):
            return self._reply(200, answer)
        return self._reply(*(answer if isinstance(answer, Response) else completion(answer)))

    def _reply(self, status, body, retry_after=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                "Retry-After": retry_after,
            }.items():
                if value:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
