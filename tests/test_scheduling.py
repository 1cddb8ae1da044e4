"""The order of calls, the default number of jobs, and the errors that lower concurrency."""

import itertools
import threading
from contextlib import suppress

import pytest

from project import make_case, make_cases
from server import Server, make_error

DEFAULT_RUNS = 3
OLLAMA_PORT = 11434
MAX_STARTUP_ERRORS = 13  # with one job: its slot plus the startup error budget
LONG_RETRY_AFTER_SECONDS = 5
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails


class OllamaPortServer(Server):
    allow_reuse_address = True

    def server_bind(self):
        self.server_address = ("127.0.0.1", OLLAMA_PORT)
        super().server_bind()


@pytest.fixture
def ollama_port_server():
    try:
        server = OllamaPortServer()
    except OSError:
        pytest.skip(f"port {OLLAMA_PORT} is in use")
    with server:
        yield server


def get_prompts(server):
    return [request.prompt for request in server.requests]


def make_batching_handler(batch_size):
    """Return a handler that replies only when `batch_size` requests are in flight."""
    barrier = threading.Barrier(batch_size, timeout=EVENT_TIMEOUT_SECONDS)
    return lambda request: f"ok {barrier.wait()}"


def test_one_job_sends_runs_of_each_case_consecutively(project, server):
    project.write_cases(*make_cases(2))

    project.run_gate("--jobs", 1, "--runs", 2)

    assert get_prompts(server) == ["ok 0", "ok 0", "ok 1", "ok 1"]


def test_several_jobs_send_first_run_of_every_case_before_second_runs(project, server):
    server.handler = make_batching_handler(2)
    project.write_cases(*make_cases(2))

    project.run_gate("--jobs", 2, "--runs", 2)

    assert sorted(get_prompts(server)[:2]) == ["ok 0", "ok 1"]
    assert sorted(get_prompts(server)[2:]) == ["ok 0", "ok 1"]


def test_ollama_port_defaults_to_one_job(project, ollama_port_server):
    cases = make_cases(5)
    project.write_cases(*cases)

    project.run_gate(env={"MC_BASE_URL": ollama_port_server.url})

    expected_prompts = [case["prompt"] for case in cases for _ in range(DEFAULT_RUNS)]
    assert get_prompts(ollama_port_server) == expected_prompts


def test_jobs_flag_overrides_default_on_ollama_port(project, ollama_port_server):
    ollama_port_server.handler = make_batching_handler(DEFAULT_RUNS)
    project.write_cases(make_case())

    result = project.run_json("--jobs", DEFAULT_RUNS, env={"MC_BASE_URL": ollama_port_server.url})

    assert result["passed"] == DEFAULT_RUNS


def test_rejected_cases_before_first_reply_do_not_abort_session_with_one_job(project, server):
    server.handler = lambda request: make_error(400) if "bad" in request.prompt else "ok"
    case_count = MAX_STARTUP_ERRORS // DEFAULT_RUNS + 1  # their runs outnumber the allowed errors
    rejected_cases = [make_case(index, f"bad {index}") for index in range(case_count)]
    project.write_cases(*rejected_cases, make_case())

    result = project.run_json("--jobs", 1)

    assert result["abort_reason"] is None
    assert result["passed"] == DEFAULT_RUNS
    assert result["unanswered"] == case_count * DEFAULT_RUNS


@pytest.mark.parametrize("jobs", [4, 8])
def test_isolated_http_503_does_not_lower_concurrency(project, server, jobs):
    """After one reply and one 503, block every request until `jobs` of them are in flight."""
    barrier = threading.Barrier(jobs, timeout=EVENT_TIMEOUT_SECONDS)
    request_indexes = itertools.count()

    def handle_request(request):
        index = next(request_indexes)
        if index == jobs:  # sent only after the reply to index 0 has released a job
            return make_error(503)
        if index > 0:
            with suppress(threading.BrokenBarrierError):
                barrier.wait()
        return "ok"

    server.handler = handle_request
    project.write_cases(*make_cases(jobs + 1))

    result = project.run_json("--runs", 1, "--jobs", jobs)

    assert result["passed"] == jobs + 1
    assert not barrier.broken


def test_long_retry_after_lowers_concurrency_limit_to_one(project, server):
    jobs = 4  # the replies to the other 3 initial requests raise the limit by less than 1
    barrier = threading.Barrier(jobs, timeout=EVENT_TIMEOUT_SECONDS)
    backoff_started = threading.Event()
    request_indexes = itertools.count()

    def handle_request(request):
        if next(request_indexes) < jobs and barrier.wait() == 0:
            return make_error(429, headers=[f"Retry-After: {LONG_RETRY_AFTER_SECONDS}"])
        backoff_started.wait(EVENT_TIMEOUT_SECONDS)
        return "ok"

    server.handler = handle_request
    project.write_cases(*make_cases(2 * jobs))

    with project.start_gate("--runs", 1, "--jobs", jobs) as process:
        warning = process.stderr.readline()
        backoff_started.set()
        process.communicate()

    assert "retrying" in warning
    assert process.returncode == 0
    # The rejected call holds the only slot during its backoff, so no other call is sent.
    assert server.requests[jobs].time - server.requests[0].time >= LONG_RETRY_AFTER_SECONDS
