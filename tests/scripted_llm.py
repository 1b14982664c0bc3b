"""An OpenAI-style chat server on loopback whose answers come from a function."""

import contextlib
import json
import re
import socket
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Response:
    """An HTTP response spelt out. A `body` of None drops the connection instead."""

    status: int = 200
    body: dict[str, Any] | bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)


def completion(content: str | None, finish_reason: str = "stop", **message: Any) -> dict[str, Any]:
    """The body of a successful response. `message` adds fields such as `reasoning_content`."""
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content} | message,
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    return {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}


def billed(content: str, tokens_in: int, tokens_out: int) -> dict[str, Any]:
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in + tokens_out}
    return completion(content) | {"usage": usage}


def error(status: int, message: str = "", code: str | None = None, headers: dict[str, str] | None = None) -> Response:
    body = {"error": {"message": message or HTTPStatus(status).phrase, "type": code or "error", "code": code}}
    return Response(status, body, headers or {})


def operation_of(messages: Messages) -> str:
    """What a prompt asks for: the word after "Operation:", such as "mutate" or "forecast", or "" if it has none."""
    last = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    found = re.search(r"^Operation: (\w+)", str(last), re.MULTILINE)
    return found[1] if found else ""


class ScriptedLLM:
    """Serves `script(operation, messages)`, which gives a reply, an HTTP status, a response body or a `Response`.

    The script runs on one thread per request, so calls overlap. `requests` holds every request's JSON body, with its
    "operation" added. With `api_key`, any other key gets a 401. If the script raises, the client gets a 401, which
    ends a run, and the exception is raised again when the `with` block ends.
    """

    def __init__(
        self, script: Callable[[str, Messages], str | int | dict[str, Any] | Response], api_key: str | None = None
    ) -> None:
        self.requests: list[dict[str, Any]] = []
        self._script = script
        self._api_key = api_key
        self._failure: Exception | None = None

    def __enter__(self) -> "ScriptedLLM":
        self._server = _Server(self._respond)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        if self._failure is not None:
            raise self._failure

    def _respond(self, request: dict[str, Any], key: str) -> Response:
        messages = request.get("messages", [])
        operation = operation_of(messages)
        self.requests.append(request | {"operation": operation})
        if self._api_key is not None and key != self._api_key:
            return error(401, f"Incorrect API key provided: {key}", "invalid_api_key")
        try:
            answer = self._script(operation, messages)
        except Exception as failure:
            self._failure = self._failure or failure
            return error(401, "the script raised an exception")
        if isinstance(answer, str):
            return Response(200, completion(answer) | {"model": request.get("model")})
        if isinstance(answer, int):
            return error(answer)
        return Response(200, answer) if isinstance(answer, dict) else answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, respond: Callable[[dict[str, Any], str], Response]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def process_request(self, request: Any, client_address: object) -> None:
        self._open.add(request)
        super().process_request(request, client_address)

    def server_close(self) -> None:
        super().server_close()
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that was cancelled hangs up in mid-request, which is no error here."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True  # connections are kept, as a provider's are

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = self.server.respond(request, self.headers.get("Authorization", "").removeprefix("Bearer "))
        if response.body is None:
            self.close_connection = True
            return
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(body)} | response.headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection |= "Content-Length" in response.headers  # so a body can be cut short

    def log_message(self, format: str, *arguments: object) -> None:
        pass
