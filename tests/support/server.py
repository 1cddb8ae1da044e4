"""A mock OpenAI-compatible endpoint on loopback, for the tests and the benchmark.

A handler takes a Request and returns the reply text, a JSON body, a Response, or a function.
Such a function is called with the socket, and the connection is closed when it returns.
"""

import json
import socket
import socketserver
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple


class Request(NamedTuple):
    target: str
    headers: dict
    body: dict
    time: float

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


class Response(NamedTuple):
    status: int
    body: object = ""
    headers: tuple = ()


def make_completion(content, finish_reason="stop", **message_fields):
    choice = {"message": {"role": "assistant", "content": content, **message_fields}}
    return {"choices": [{**choice, "finish_reason": finish_reason}], "usage": {"total_tokens": 10}}


def make_tool_call(name, arguments):
    function = {"name": name, "arguments": arguments}
    tool_call = {"id": "call_1", "type": "function", "function": function}
    return make_completion(None, "tool_calls", tool_calls=[tool_call])


def make_error(status, message="no", headers=(), **error_fields):
    return Response(status, {"error": {"message": message, **error_fields}}, headers)


def encode_response(response):
    """Return the HTTP bytes for `response`: a Response, a JSON body or the reply text."""
    if isinstance(response, str):
        response = make_completion(response)
    if not isinstance(response, Response):
        response = Response(200, response)
    body = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
    lines = [f"HTTP/1.1 {response.status} X", f"Content-Length: {len(body)}", *response.headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def echo_prompt(request):
    return request.prompt


def respond_in_sequence(*responses):
    """Return a handler that returns `responses` in order, then repeats the last one."""
    remaining, lock = deque(responses), threading.Lock()

    def handle_request(request):
        with lock:
            return remaining.popleft() if len(remaining) > 1 else remaining[0]

    return handle_request


def respond_after_delay(seconds, handler=echo_prompt):
    def handle_request(request):
        time.sleep(seconds)
        return handler(request)

    return handle_request


def drop_connection(connection):
    connection.shutdown(socket.SHUT_RDWR)


def hang_connection(connection):
    connection.recv(1)


def limit_concurrency(max_in_flight, handler, rejection=None):
    """Wrap `handler` to return `rejection` (default: 429) beyond `max_in_flight` requests."""
    slots = threading.Semaphore(max_in_flight)

    def handle_request(request):
        if not slots.acquire(blocking=False):
            return rejection or make_error(429, "too many at once")
        try:
            return handler(request)
        finally:
            slots.release()

    return handle_request


def limit_rate(max_requests, window_seconds, handler, count_rejections=False):
    """Wrap `handler` to return 429, without Retry-After, beyond `max_requests` per sliding window.

    With `count_rejections`, rate-limited requests also count toward `max_requests`.
    """
    request_times, lock = deque(), threading.Lock()

    def handle_request(request):
        with lock:
            while request_times and request_times[0] <= request.time - window_seconds:
                request_times.popleft()
            is_accepted = len(request_times) < max_requests
            if is_accepted or count_rejections:
                request_times.append(request.time)
        return handler(request) if is_accepted else make_error(429, "slow down")

    return handle_request


class ConnectionHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, ValueError):
            while request_line := self.rfile.readline():
                lines = [line.decode().partition(":") for line in iter(self.read_line, b"")]
                headers = {name.lower(): value.strip() for name, _, value in lines}
                content_length = int(headers.get("content-length", 0))
                body = json.loads(self.rfile.read(content_length)) if content_length else {}
                target = request_line.split()[1].decode()
                request = Request(target, headers, body, time.monotonic())
                self.server.requests.append(request)
                response = self.server.handler(request)
                if callable(response):
                    return response(self.connection)
                if isinstance(response, Response) and response.status in (429, 503):
                    self.server.rejections.append(request)
                self.connection.sendall(encode_response(response))
                if headers.get("connection") == "close":
                    return

    def read_line(self):
        return self.rfile.readline().strip()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 4096

    def __init__(self, handler=echo_prompt, tls=None, one_connection_at_a_time=False):
        super().__init__(("127.0.0.1", 0), ConnectionHandler)
        self.handler, self.is_serial = handler, one_connection_at_a_time
        self.requests, self.rejections = [], []
        self.port = self.server_address[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}/v1"
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def process_request(self, *arguments):
        if self.is_serial:
            self.process_request_thread(*arguments)
        else:
            super().process_request(*arguments)

    def pop_requests(self):
        """Return the recorded requests and clear the record."""
        requests, self.requests = self.requests, []
        return requests

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
