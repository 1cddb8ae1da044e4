"""--timeout: what a hung request costs, when the session aborts, and which sockets are closed."""

import itertools
import subprocess
import sys
import threading

import pytest

from project import ROOT, make_case, make_cases
from server import hang_connection, make_error, respond_in_sequence

DEFAULT_RUNS = 3
INITIAL_CONCURRENCY = 8
# For --timeout, when calls must succeed before it expires. The first reply takes about 0.1 s.
REPLY_TIMEOUT_SECONDS = 3
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails
PASSING_GRADE = '{"reason": "kind", "pass": true}'


@pytest.mark.parametrize("hung_index", [0, 2], ids=["first request", "later request"])
def test_hung_request_with_one_job_costs_one_run_and_is_not_resent(project, server, hung_index):
    call_count = 4 * DEFAULT_RUNS
    server.handler = respond_in_sequence(*["ok"] * hung_index, hang_connection, "ok")
    project.write_cases(*make_cases(4))

    result = project.run_json("--jobs", 1, "--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["unanswered"] == 1
    assert result["passed"] == call_count - 1
    assert result["abort_reason"] is None
    assert len(server.requests) == call_count


def test_hung_request_at_concurrency_limit_of_one_costs_one_run(project, server):
    call_count = 10 * DEFAULT_RUNS
    barrier = threading.Barrier(INITIAL_CONCURRENCY, timeout=EVENT_TIMEOUT_SECONDS)
    request_indexes = itertools.count()

    def handle_request(request):
        index = next(request_indexes)
        if index < INITIAL_CONCURRENCY:  # rejecting every initial request lowers the limit to 1
            barrier.wait()
            return make_error(429)
        return hang_connection if index == INITIAL_CONCURRENCY else "ok"

    server.handler = handle_request
    project.write_cases(*make_cases(10))

    result = project.run_json("--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["unanswered"] == 1
    assert result["passed"] == call_count - 1
    assert len(server.requests) == INITIAL_CONCURRENCY + call_count


@pytest.mark.parametrize("flags", [[], ["--jobs", 1]], ids=["default jobs", "one job"])
def test_hung_request_does_not_cancel_judge_calls(project, server, flags):
    passing_cases = make_cases(3)

    def handle_request(request):
        if request.body["model"] == "judge":
            return PASSING_GRADE
        return hang_connection if request.prompt == "hang" else request.prompt

    server.handler = handle_request
    project.env["MC_JUDGE_MODEL"] = "judge"
    project.write_cases({"defaults": {"judge": "Kind."}}, *passing_cases, make_case("h", "hang"))

    result = project.run_json("--runs", 1, "--timeout", REPLY_TIMEOUT_SECONDS, *flags)

    assert result["unanswered"] == 1
    assert result["passed"] == len(passing_cases)
    models = [request.body["model"] for request in server.requests]
    assert models.count("judge") == len(passing_cases)


def test_second_timeout_without_reply_aborts_session(project, server):
    responses = ["ok", hang_connection, hang_connection]
    server.handler = respond_in_sequence(*responses)
    project.write_cases(*make_cases(4))

    result = project.run_json("--jobs", 1, "--runs", 1, "--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["exit"] == 2
    assert f"no reply for {REPLY_TIMEOUT_SECONDS} s" in result["abort_reason"]
    assert len(server.requests) == len(responses)


def test_second_timeout_after_reply_does_not_abort_session(project, server):
    server.handler = respond_in_sequence(hang_connection, "ok", hang_connection, "ok")
    project.write_cases(*make_cases(4))

    result = project.run_json("--jobs", 1, "--runs", 1, "--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["abort_reason"] is None
    assert result["unanswered"] == 2


def test_gate_run_closes_hung_connections_while_caller_keeps_running(project, server):
    closed_connections = threading.Semaphore(0)

    def wait_until_closed(connection):
        hang_connection(connection)
        closed_connections.release()

    server.handler = lambda request: wait_until_closed
    project.write_cases(make_case())
    # The program keeps running until its stdin is closed, at the end of the with block.
    program = (
        f"import gate, sys; gate.run(['--timeout', {REPLY_TIMEOUT_SECONDS}]); sys.stdin.read()"
    )

    with subprocess.Popen(
        [sys.executable, "-B", "-c", program],
        cwd=project.path,
        env=project.make_env({"PYTHONPATH": ROOT}),
        stdin=subprocess.PIPE,
    ) as process:
        for _ in range(DEFAULT_RUNS):
            assert closed_connections.acquire(timeout=EVENT_TIMEOUT_SECONDS)
        assert process.poll() is None


def test_case_that_hangs_in_every_run_does_not_abort_session_with_one_job(project, server):
    server.handler = lambda request: hang_connection if request.prompt == "slow" else "ok"
    slow_case = make_case("slow", "slow", must_contain="ok", xfail=True)
    project.write_cases(make_case("a"), slow_case, make_case("b"))

    result = project.run_json("--jobs", 1, "--runs", 2, "--timeout", 3)

    assert result["abort_reason"] is None
    assert result["passed"] == 2 * 2  # cases x runs
