"""The test session: concurrent calls, the shared timeout, and the errors that abort it."""

import itertools
import socket
import sys
import threading
import time

import pytest

from project import API_KEY, GATE_PATH, MIB, limit_memory, make_case, make_cases
from server import (
    Response,
    drop_connection,
    hang_connection,
    make_error,
    respond_after_delay,
    respond_in_sequence,
)

DEFAULT_RUNS = 3
INITIAL_CONCURRENCY = 8
MAX_STARTUP_REQUESTS = 20  # INITIAL_CONCURRENCY plus the startup error budget
LARGE_CASE_COUNT = 334  # about 1,000 calls
SHORT_TIMEOUT_SECONDS = 0.5  # for --timeout, when no call has to succeed
# For --timeout, when calls must succeed before it expires. The first reply takes about 0.1 s.
REPLY_TIMEOUT_SECONDS = 3
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails


def stream_whitespace(connection):
    """Send HTTP 200, then keep `connection` active with newlines for 30 seconds."""
    connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
    for _ in range(600):
        connection.sendall(b"\n")
        time.sleep(0.05)


DAILY_QUOTA_MESSAGE = "the daily quota is exhausted; after it resets, resume with --reuse"
SPENDING_CAP_MESSAGE = "spending cap is exhausted; raise it, then use --reuse"
GEMINI_DAILY_QUOTA_DETAILS = [
    {"violations": [{"quotaId": "RequestsPerDayPerModel"}]},
    {"retryDelay": "34s"},
]
FATAL_ERRORS = {  # name: (response, expected message)
    "invalid key": (
        make_error(401, f"Incorrect key {API_KEY[:9]}...{API_KEY[-4:]}"),
        "check MC_API_KEY",
    ),
    "invalid key as HTTP 400": (
        Response(400, [{"error": {"message": "API key not valid"}}]),
        "MC_API_KEY",
    ),
    "unknown model": (make_error(404, "no such model"), "no such model"),
    "unknown model as HTTP 400": (make_error(400, "m is not a valid model ID"), "MC_MODEL"),
    "no credit": (make_error(402), "exhausted"),
    "insufficient quota": (make_error(429, type="insufficient_quota"), "exhausted"),
    "OpenRouter daily quota": (
        make_error(429, "Rate limit exceeded: free-models-per-day"),
        DAILY_QUOTA_MESSAGE,
    ),
    "Groq daily quota": (
        make_error(429, "Limit of requests per day (RPD)", ["retry-after: 87"]),
        DAILY_QUOTA_MESSAGE,
    ),
    "Gemini daily quota": (
        Response(429, [{"error": {"details": GEMINI_DAILY_QUOTA_DETAILS}}]),
        DAILY_QUOTA_MESSAGE,
    ),
    "Anthropic spending cap": (
        make_error(429, "", ["retry-after: 9"], type="enforced_spend_limit_reached"),
        SPENDING_CAP_MESSAGE,
    ),
    "xAI spending cap": (
        make_error(429, "You have reached your monthly spending limit"),
        SPENDING_CAP_MESSAGE,
    ),
    "Retry-After exceeds timeout": (make_error(429, headers=["Retry-After: 3600"]), "3600 s"),
    "redirect": (Response(307, "", ["Location: http://127.0.0.1:1/v2"]), "http://127.0.0.1:1/v2"),
    "wrong path": ({"error": "Unexpected endpoint or method."}, "ends in /v1"),
    "no response": (hang_connection, "--timeout"),
    "whitespace stream": (stream_whitespace, "--timeout"),
}


@pytest.mark.parametrize("name", FATAL_ERRORS)
def test_fatal_error_aborts_session_with_one_message(project, server, name):
    response, expected_message = FATAL_ERRORS[name]
    timeout_seconds = SHORT_TIMEOUT_SECONDS if callable(response) else 60
    server.handler = lambda request: response
    project.write_cases(*make_cases(LARGE_CASE_COUNT))

    process = project.run_gate("--timeout", timeout_seconds, env={"MC_API_KEY": API_KEY})

    (message,) = process.stderr.splitlines()
    assert process.returncode == 2
    assert process.stdout == ""
    assert expected_message in message
    assert API_KEY[:9] not in message
    max_requests = MAX_STARTUP_REQUESTS if "HTTP 40" in message else INITIAL_CONCURRENCY
    assert len(server.requests) <= max_requests


def test_closed_port_aborts_session_with_url_and_hint(project):
    project.write_cases(*make_cases(LARGE_CASE_COUNT))
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"

        result = project.run_json(env={"MC_BASE_URL": url})

    assert url in result["error"]
    assert "is the server running" in result["error"]


@pytest.mark.parametrize(
    ("response", "flags"),
    [
        (drop_connection, []),
        (make_error(500), []),
        (make_error(429), ["--timeout", SHORT_TIMEOUT_SECONDS]),
    ],
)
def test_transient_error_on_every_attempt_aborts_session(project, server, response, flags):
    server.handler = lambda request: response
    project.write_cases(*make_cases(LARGE_CASE_COUNT))

    result = project.run_json(*flags)

    assert result["error"]
    assert len(server.requests) <= MAX_STARTUP_REQUESTS


@pytest.mark.parametrize(("reply", "exit_code"), [("ok", 2), ("no", 1)])
def test_http_402_during_session_appears_once_in_report(project, server, reply, exit_code):
    responses = [reply, reply, make_error(402, "Top up")]
    server.handler = respond_in_sequence(*responses)
    project.write_cases(*make_cases(4))

    process = project.run_gate("--jobs", 1)

    assert process.returncode == exit_code
    assert len(server.requests) == len(responses)
    assert process.stdout.count("Top up") == 1
    assert "10 of the calls got no reply" in process.stdout


def test_json_gives_reason_for_abort(project, server):
    server.handler = respond_in_sequence("ok", make_error(402, "Top up"))
    project.write_cases(make_case())

    result = project.run_json("--jobs", 1)

    assert "HTTP 402: Top up" in result["abort_reason"]


def test_json_abort_reason_is_null_if_session_completes(project):
    project.write_cases(make_case())

    result = project.run_json()

    assert result["abort_reason"] is None


def test_replies_in_flight_are_stored_when_quota_is_exhausted(project, server):
    in_flight_count = 3
    request_indexes = itertools.count()
    quota_exhausted = threading.Event()

    def handle_request(request):
        if next(request_indexes) < in_flight_count:
            quota_exhausted.wait(EVENT_TIMEOUT_SECONDS)
            return respond_after_delay(0.3)(request)
        quota_exhausted.set()
        return make_error(429, "per day")

    server.handler = handle_request
    project.write_cases(*make_cases(4))

    result = project.run_json()
    server.handler = lambda request: "ok"
    reuse_result = project.run_json("--reuse")

    assert result["passed"] == in_flight_count
    assert reuse_result["reused"] == in_flight_count


def get_model_sequence(server):
    """Return the models requested from `server` in order, without consecutive duplicates."""
    models = (request.body["model"] for request in server.requests)
    return [model for model, _ in itertools.groupby(models)]


def test_calls_are_grouped_by_service_so_each_model_loads_once(project, server):
    embeddings = {"data": [{"embedding": [1]}] * 2}
    responses = {"embed": embeddings, "judge": '{"reason": "", "pass": true}'}
    server.handler = lambda request: responses.get(request.body["model"]) or request.prompt
    project.env.update(MC_JUDGE_MODEL="judge", MC_EMBED_MODEL="embed")
    project.write_cases({"defaults": {"judge": "Kind.", "similar_to": "ok"}}, *make_cases(100))

    result = project.run_json()

    assert result["passed"] == 100 * DEFAULT_RUNS
    assert get_model_sequence(server) == ["m", "embed", "judge"]


@pytest.mark.parametrize("judge_error", [make_error(402), make_error(400, "No such model")])
def test_unavailable_judge_preserves_replies_and_certain_failure(project, server, judge_error):
    server.handler = lambda request: (
        judge_error if request.body["model"] == "judge" else request.prompt
    )
    project.env["MC_JUDGE_MODEL"] = "judge"
    judged_cases = make_cases(60)
    failing_cases = [make_case(index, "no") for index in range(10)]
    project.write_cases({"defaults": {"judge": "Kind."}}, *judged_cases, *failing_cases)
    chat_call_count = (len(judged_cases) + len(failing_cases)) * DEFAULT_RUNS
    judge_request_limit = 50

    result = project.run_json()

    assert result["exit"] == 1
    assert result["total"] == len(failing_cases) * DEFAULT_RUNS
    assert result["unanswered"] == len(judged_cases) * DEFAULT_RUNS
    assert len(list(project.path.glob("runs/*/*.json"))) == chat_call_count
    assert len(server.requests) < chat_call_count + judge_request_limit


@pytest.mark.parametrize("status_code", [403, 404])
def test_one_rejected_case_does_not_abort_session(project, server, status_code):
    server.handler = lambda request: (
        make_error(status_code) if request.prompt == "bad" else respond_after_delay(0.1)(request)
    )
    project.write_cases(make_case("b", "bad", json=True, xfail=True), *make_cases(5))

    result = project.run_json()
    reuse_result = project.run_json("--reuse")

    assert result["passed"] == 5 * DEFAULT_RUNS
    assert reuse_result["passed"] == 5 * DEFAULT_RUNS


@pytest.mark.parametrize(
    "response", [hang_connection, stream_whitespace, make_error(429), make_error(404)]
)
def test_call_without_reply_does_not_block_other_calls(project, server, response):
    server.handler = lambda request: response if request.prompt == "bad" else "ok"
    project.write_cases(make_case("b", "bad", params={"model": "other"}, json=True), *make_cases(5))

    result = project.run_json("--runs", 1, "--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["exit"] == 2
    assert result["passed"] == 5
    assert result["unanswered"] == 1


def test_timed_out_call_is_not_resent(project, server):
    server.handler = respond_in_sequence("ok", hang_connection, "ok")
    project.write_cases(make_case())

    result = project.run_json("--timeout", REPLY_TIMEOUT_SECONDS)

    assert result["exit"] == 2
    assert result["passed"] == DEFAULT_RUNS - 1
    assert len(server.requests) == DEFAULT_RUNS


def test_call_may_exceed_timeout_while_other_calls_get_replies(project, server):
    fast_cases = make_cases(12)
    # The slow call holds one of two slots until all fast calls, in series, have used the other.
    fast_call_seconds = 1.2 * REPLY_TIMEOUT_SECONDS / len(fast_cases)
    fast_calls_finished = threading.Event()

    def handle_request(request):
        if request.prompt == "ok":
            fast_calls_finished.wait(EVENT_TIMEOUT_SECONDS)
        else:
            time.sleep(fast_call_seconds)
        if request.prompt == fast_cases[-1]["prompt"]:
            fast_calls_finished.set()
        return request.prompt

    server.handler = handle_request
    project.write_cases(make_case(), *fast_cases)

    result = project.run_json("--timeout", REPLY_TIMEOUT_SECONDS, "--runs", 1, "--jobs", 2)

    assert result["passed"] == 1 + len(fast_cases)
    assert len(server.requests) == 1 + len(fast_cases)


@pytest.mark.parametrize(("min_pass", "exit_code"), [(0.9, 1), (0.6, 2)])
def test_call_error_gives_no_verdict_only_if_threshold_is_reachable(
    project, server, min_pass, exit_code
):
    server.handler = respond_in_sequence("ok", "no", make_error(400))
    project.write_cases(make_case())

    result = project.run_json("--min-pass", min_pass)

    assert result["exit"] == exit_code


def test_outage_longer_than_timeout_aborts_session_with_partial_report(project, server):
    outage_start_index = 40
    server.handler = lambda request: (
        "ok" if len(server.requests) <= outage_start_index else make_error(502, "Gone")
    )
    project.write_cases(*make_cases(40))

    process = project.run_gate("--timeout", REPLY_TIMEOUT_SECONDS)

    assert process.returncode == 2
    assert "Aborted early" in process.stdout
    assert "Gone" in process.stdout


def make_gemini_error(message):
    """Return HTTP 400 with `message` in a JSON array, as Gemini sends it."""
    return Response(400, [{"error": {"message": message}}])


STARTUP_ERRORS = {  # name: (response, expected message)
    "Gemini invalid key": (make_gemini_error("Please pass a valid API key"), "valid API key"),
    "Gemini missing key": (make_gemini_error("Missing Authorization header."), "MC_API_KEY"),
    "DeepSeek unknown model": (make_error(400, "Model Not Exist"), "MC_MODEL"),
    "LiteLLM without database": (make_error(400, "No connected db."), "MC_API_KEY"),
    "transformers serve": (make_error(500, "No model", ["Retry-After: 0.01"]), "No model"),
    "key budget exceeded": (make_error(422, type="budget_exceeded"), "exhausted"),
    "deployment budget exceeded": (
        make_error(429, "No deployments available - crossed budget"),
        "exhausted",
    ),
}


@pytest.mark.parametrize("name", STARTUP_ERRORS)
def test_error_on_every_initial_request_aborts_session(project, server, name):
    response, expected_message = STARTUP_ERRORS[name]
    server.handler = lambda request: response
    project.write_cases(*make_cases(100))

    result = project.run_json()

    assert expected_message in result["error"]
    assert len(server.requests) <= MAX_STARTUP_REQUESTS


def test_rejections_before_first_reply_do_not_affect_other_cases(project, server):
    server.handler = lambda request: (
        make_error(413) if "big" in request.prompt else respond_after_delay(1)(request)
    )
    rejected_cases = [
        make_case(index, f"big {index}", json=True, xfail=True) for index in range(50)
    ]
    project.write_cases(make_case(), *rejected_cases)

    result = project.run_json()

    assert result["passed"] == DEFAULT_RUNS


def test_rejected_xfail_cases_do_not_abort_session(project, server):
    server.handler = lambda request: make_error(413) if request.prompt == "big" else "ok"
    rejected_cases = [make_case(index, "big", json=True, xfail=True) for index in range(5)]
    project.write_cases(*rejected_cases, make_case())

    result = project.run_json("--jobs", 1)

    assert result["ok"]


@pytest.mark.parametrize("limit", ["-n 64", "-n 20"])
@pytest.mark.parametrize("flags", ["", "--jobs 200"])
def test_low_file_descriptor_limit_reduces_concurrency(project, server, limit, flags):
    server.handler = respond_after_delay(0.01)
    project.write_cases(*make_cases(100))

    process = project.run_command(
        "sh", "-c", f'ulimit {limit}; "$0" "$1" {flags}', sys.executable, GATE_PATH
    )

    assert process.returncode == 0
    assert process.stderr == ""
    assert len(server.requests) == 100 * DEFAULT_RUNS


def test_thread_start_failure_reduces_concurrency(project):
    """Exhaust the address space with 400 MiB stacks, because ulimit -u does not apply to root."""
    project.write_cases(*make_cases(100))
    program = (
        f"import sys, threading; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate\n"
        f"threading.stack_size({400 * MIB}); print(gate.run()['passed'])"
    )

    process = project.run_command(sys.executable, "-B", "-c", program, preexec_fn=limit_memory)

    assert process.stdout == f"{100 * DEFAULT_RUNS}\n"
