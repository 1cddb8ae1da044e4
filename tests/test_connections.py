"""TLS, proxies, the connect timeout, request queuing and the response size limit."""

import base64
import select
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from project import API_KEY, MIB, ROOT, limit_memory, make_case, make_cases
from server import (
    Server,
    encode_response,
    hang_connection,
    make_completion,
    make_error,
    respond_after_delay,
)

DEFAULT_RUNS = 3
CONNECT_TIMEOUT_SECONDS = 5
# A sitecustomize module that resolves llm.test to the loopback PORTS, and no other host name.
RESOLVER_SOURCE = """
import socket

def resolve_host(host, port, *arguments):
    ports = {"llm.test": PORTS, "127.0.0.1": [port]}.get(host)
    if not ports:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]

socket.getaddrinfo = resolve_host
"""


class Certificate(NamedTuple):
    server_context: ssl.SSLContext
    path: Path


def make_certificate(directory):
    """Return a self-signed certificate for llm.test and 127.0.0.1."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=llm.test"
    extension = ["-addext", "subjectAltName=DNS:llm.test,IP:127.0.0.1"]
    subprocess.run([*command.split(), *extension], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "cert", directory / "key")
    return Certificate(context, directory / "cert")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def closed_port():
    """Return a loopback port that is bound, but refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield unused_socket.getsockname()[1]


@pytest.fixture
def syn_dropping_port():
    """Return a loopback port whose backlog is full, so that Linux drops each further SYN."""
    if sys.platform != "linux":
        pytest.skip("other systems may refuse a connection when the backlog is full")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(4):  # more than the backlog holds
            client = stack.enter_context(socket.socket())
            client.setblocking(False)
            client.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


def install_resolver(project, *ports):
    """Make the gate resolve llm.test to the loopback `ports`, in order, without using DNS."""
    source = RESOLVER_SOURCE.replace("PORTS", repr(ports))
    project.env["PYTHONPATH"] = str(project.write_file("site/sitecustomize.py", source).parent)


def test_https_requires_trusted_certificate(project, certificate):
    project.write_cases(make_case())
    with Server(tls=certificate.server_context) as tls_server:
        project.env["MC_BASE_URL"] = tls_server.url

        untrusted_result = project.run_json()

        assert "set SSL_CERT_FILE" in untrusted_result["error"]
        assert not tls_server.requests

        trusted_result = project.run_json(env={"SSL_CERT_FILE": certificate.path})

        assert trusted_result["passed"] == DEFAULT_RUNS


def test_certificate_error_does_not_advise_setting_ssl_cert_file_if_set(
    project, certificate, tmp_path
):
    other_certificate = make_certificate(tmp_path)
    project.write_cases(make_case())

    with Server(tls=certificate.server_context) as tls_server:
        env = {"MC_BASE_URL": tls_server.url, "SSL_CERT_FILE": other_certificate.path}
        result = project.run_json(env=env)

    assert "SSL_CERT_FILE is set" in result["error"]
    assert "set SSL_CERT_FILE" not in result["error"]
    assert not tls_server.requests


def test_https_to_plain_http_port_gives_base_url_hint(project):
    project.write_cases(make_case())
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def respond_without_tls():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(encode_response("ok"))

        threading.Thread(target=respond_without_tls, daemon=True).start()
        env = {"MC_BASE_URL": f"https://127.0.0.1:{listener.getsockname()[1]}/v1"}

        result = project.run_json("--runs", 1, env=env)

    assert "check MC_BASE_URL" in result["error"]


def test_https_is_tunneled_without_sending_api_key_to_proxy(project, server, certificate):
    def relay_connection(client):
        with socket.create_connection(("127.0.0.1", tls_server.port)) as upstream:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {client: upstream, upstream: client}
            while data := (readable := select.select(peers, [], [])[0][0]).recv(65536):
                peers[readable].sendall(data)

    server.handler = lambda request: relay_connection
    project.write_cases(make_case())
    env = {
        "MC_BASE_URL": "https://llm.test/v1",
        "SSL_CERT_FILE": certificate.path,
        "MC_API_KEY": API_KEY,
        "HTTPS_PROXY": f"http://u:p%40@127.0.0.1:{server.port}",
    }

    with Server(tls=certificate.server_context) as tls_server:
        result = project.run_json(env=env)

    assert result["passed"] == DEFAULT_RUNS
    connect_request = server.requests[0]
    assert connect_request.target == "llm.test:443"
    assert connect_request.headers["proxy-authorization"] == "Basic dTpwQA=="  # base64 of u:p@
    assert "authorization" not in connect_request.headers


def test_plain_http_uses_proxy_except_on_loopback(project, server):
    project.write_cases(make_case())
    with Server() as proxy:
        project.env["http_proxy"] = f"127.0.0.1:{proxy.port}"

        loopback_result = project.run_json()

        assert loopback_result["ok"]
        assert not proxy.requests

        proxied_result = project.run_json(env={"MC_BASE_URL": "http://llm.test/v1"})

        assert proxied_result["ok"]
        assert proxy.requests[0].target == "http://llm.test/v1/chat/completions"


@pytest.mark.parametrize("password", ["se#cret", "se/cret", "se?c:ret", "se@cret"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_password_is_sent_to_proxy_but_not_printed(project, server, scheme, password):
    server.handler = lambda request: make_error(407)
    project.write_cases(make_case())
    env = {
        "MC_BASE_URL": f"{scheme}://llm.test/v1",
        f"{scheme}_proxy": f"http://u:{password}@127.0.0.1:{server.port}",
    }

    process = project.run_gate(env=env)

    assert process.returncode == 2
    assert "407" in process.stderr
    assert "ret" not in process.stderr  # the suffix of every password
    credentials = server.requests[0].headers["proxy-authorization"].removeprefix("Basic ")
    assert base64.b64decode(credentials).decode() == f"u:{password}"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_unreachable_proxy_is_named_in_error(project, closed_port, scheme):
    install_resolver(project)
    project.write_cases(make_case())
    env = {
        "MC_BASE_URL": f"{scheme}://llm.test/v1",
        f"{scheme}_proxy": f"http://user:secret@127.0.0.1:{closed_port}",
    }

    result = project.run_json(env=env)

    assert f"cannot connect to the proxy 127.0.0.1:{closed_port}" in result["error"]
    assert "MC_BASE_URL" not in result["error"]
    assert "secret" not in result["error"]


MALFORMED_PROXY_URLS = {
    "one slash": "http:/user:secret@127.0.0.1:{port}",
    "no slashes": "http:user:secret@127.0.0.1:{port}",
    "no colon after scheme": "http//user:secret@127.0.0.1:{port}",
    "no host": "http://user:secret",
    "nonnumeric port": "http://user:secret@127.0.0.1:port",
    "percent-encoded at sign": "http://user:secret%40127.0.0.1:{port}",
    "colon for at sign": "http://user:secret:127.0.0.1:{port}",
    "credentials after port": "http://127.0.0.1:{port}:user:secret",
}


@pytest.mark.parametrize("name", MALFORMED_PROXY_URLS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_malformed_proxy_url_gives_error_without_password(project, closed_port, scheme, name):
    install_resolver(project)
    project.write_cases(make_case())
    env = {
        "MC_BASE_URL": f"{scheme}://llm.test/v1",
        f"{scheme}_proxy": MALFORMED_PROXY_URLS[name].format(port=closed_port),
    }

    process = project.run_gate(env=env)

    assert process.returncode == 2
    assert f"{scheme}_proxy" in process.stderr
    assert "secret" not in process.stderr
    assert process.stdout == ""


def test_address_that_drops_syns_does_not_block_next_address(project, server, syn_dropping_port):
    install_resolver(project, syn_dropping_port, server.port)
    project.write_cases(make_case())
    timeout_seconds = 60  # less than the system's own connect timeout

    result = project.run_json(
        "--timeout", timeout_seconds, env={"MC_BASE_URL": "http://llm.test/v1"}
    )

    assert result["passed"] == DEFAULT_RUNS


def test_reply_slower_than_connect_timeout_is_not_retried(project, server):
    server.handler = respond_after_delay(CONNECT_TIMEOUT_SECONDS + 1)
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert result["passed"] == 1
    assert len(server.requests) == 1


def test_tls_handshake_slower_than_connect_timeout_is_not_retried(project, certificate):
    def handle_request(request):
        if len(tls_server.requests) == 1:  # the other connection's handshake is queued meanwhile
            time.sleep(CONNECT_TIMEOUT_SECONDS + 1)
        return "ok"

    project.write_cases(make_case())

    with Server(
        handle_request, certificate.server_context, one_connection_at_a_time=True
    ) as tls_server:
        env = {"MC_BASE_URL": tls_server.url, "SSL_CERT_FILE": certificate.path}
        process = project.run_gate("--runs", 2, env=env)

    assert process.returncode == 0
    assert process.stderr == ""


def test_hung_call_blocks_neither_gate_run_nor_interpreter_exit(project, server):
    server.handler = lambda request: hang_connection
    project.write_cases(make_case())
    program = "import gate; print(gate.run(['--timeout', 0.5])['exit'])"

    process = project.run_command(sys.executable, "-B", "-c", program, env={"PYTHONPATH": ROOT})

    assert process.stdout == "2\n"
    assert process.stderr == ""


@pytest.mark.parametrize("queues_connections", [False, True])
def test_queuing_server_causes_no_timeout_or_retry(project, queues_connections):
    call_count = 12 * DEFAULT_RUNS
    timeout_seconds = 3  # each reply must follow the previous within it, even on a slow machine
    # The queue grows to 22 requests, so the last of them waits longer than the timeout.
    request_seconds = timeout_seconds / 20
    lock = threading.Lock()

    def respond_serially(request):
        with lock:
            return respond_after_delay(request_seconds)(request)

    project.write_cases(*make_cases(12))

    with Server(respond_serially, one_connection_at_a_time=queues_connections) as server:
        result = project.run_json("--timeout", timeout_seconds, env={"MC_BASE_URL": server.url})

    assert result["passed"] == call_count
    assert len(server.requests) == call_count


def test_oversized_responses_give_error_within_memory_limit(project, server):
    def send_oversized_response(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(2000):  # more MiB than limit_memory allows
            connection.sendall(b"x" * MIB)

    server.handler = lambda request: send_oversized_response
    project.write_cases(*make_cases(40))

    result = project.run_json("--jobs", 128, preexec_fn=limit_memory)

    assert "larger than 4 MiB" in result["error"]


def test_large_reply_below_size_limit_is_checked_in_full(project, server):
    report_length_limit = 1000
    response_bytes = encode_response(make_completion("x " * MIB + "needle"))
    server.handler = lambda request: lambda connection: connection.sendall(response_bytes)
    project.write_cases(make_case(must_not_contain="needle"))

    process = project.run_gate(preexec_fn=limit_memory)

    assert process.returncode == 1
    assert len(process.stdout) < report_length_limit
