"""Retries, backoff, the concurrency limit, dropped keys, gateway caches and truncated prompts."""

import bisect
import itertools
import json
import threading
import time
from contextlib import suppress

import pytest

from project import get_statuses, make_case, make_cases
from server import (
    Response,
    drop_connection,
    echo_prompt,
    encode_response,
    limit_concurrency,
    limit_rate,
    make_completion,
    make_error,
    make_tool_call,
    respond_after_delay,
    respond_in_sequence,
)

DEFAULT_RUNS = 3
INITIAL_CONCURRENCY = 8
MAX_ATTEMPTS = 6  # per call, once the endpoint has returned a reply
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails
PASSING_GRADE = '{"reason": "kind", "pass": true}'

TRANSIENT_ERRORS = {
    **{str(status): make_error(status) for status in (408, 409, 429, 498, 500, 502, 503, 529)},
    "dropped connection": drop_connection,
    "truncated body": lambda connection: connection.sendall(encode_response("no")[:-5]),
    "not HTTP": lambda connection: connection.sendall(b"hello\r\n"),
    "error in HTTP 200": {"error": {"code": 502, "message": "upstream"}},
    "error in choice with content": {
        "choices": [{**make_completion("no")["choices"][0], "error": {"code": 500}}]
    },
    "finish_reason error": make_completion("no", "error"),
    "HTML body": Response(200, "<html>ok</html>"),
    "whitespace body": Response(200, "\n\n"),
    "no choices": {"choices": []},
    "numeric content": make_completion(5),
    "deeply nested JSON": Response(
        200, json.dumps(make_tool_call("f", "X")).replace('"X"', "[" * 900 + "]" * 900)
    ),
    "402 with Retry-After": make_error(402, headers=["Retry-After: 0"]),
    "cold start": {**make_completion("", None), "usage": {"completion_tokens": 0}},
    "X-RateLimit-Reset with requests remaining": make_error(
        429, headers=["X-RateLimit-Remaining: 7", "X-RateLimit-Reset: 9999999999999"]
    ),
    "Retry-After date": make_error(429, headers=["Retry-After: Mon, 04 Jan 2027 12:00:00 GMT"]),
    "invalid Retry-After": make_error(429, headers=["Retry-After: nan"]),
    "per-minute limit with quota message": make_error(
        429, "exceeded your current quota, check billing"
    ),
}


@pytest.mark.parametrize("name", TRANSIENT_ERRORS)
def test_transient_error_is_retried(project, server, name):
    server.handler = respond_in_sequence(TRANSIENT_ERRORS[name], "ok")
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert result["passed"] == 1
    assert len(server.requests) == 2


def make_reset_timestamp():
    """Return an X-RateLimit-Reset value 1.1 seconds from now, in epoch milliseconds."""
    return str(int(time.time() * 1000) + 1100)


# Each factory returns a response that requests a backoff of at least 1 second.
BACKOFF_RESPONSE_FACTORIES = {
    "Retry-After on 429": lambda: make_error(429, headers=["Retry-After: 1"]),
    "Retry-After on 503": lambda: make_error(503, headers=["Retry-After: 1"]),
    "Retry-After on 408": lambda: make_error(408, headers=["Retry-After: 1"]),
    "Retry-After with retry-after-ms": lambda: make_error(
        429, headers=["retry-after-ms: 900", "Retry-After: 1"]
    ),
    "retryDelay in body": lambda: Response(429, [{"error": {"details": [{"retryDelay": "1s"}]}}]),
    "X-RateLimit-Reset header": lambda: make_error(
        429, headers=[f"X-RateLimit-Reset: {make_reset_timestamp()}"]
    ),
    "X-RateLimit-Reset in body": lambda: make_error(
        429, metadata={"headers": {"X-RateLimit-Reset": make_reset_timestamp()}}
    ),
}


@pytest.mark.parametrize("name", BACKOFF_RESPONSE_FACTORIES)
def test_server_requested_backoff_is_applied_with_warning(project, server, name):
    make_response = BACKOFF_RESPONSE_FACTORIES[name]
    server.handler = lambda request: make_response() if len(server.requests) == 1 else "ok"
    project.write_cases(make_case())

    process = project.run_gate("--runs", 1)

    assert process.returncode == 0
    assert "gate: retrying" in process.stderr
    assert server.requests[1].time - server.requests[0].time >= 1


@pytest.mark.parametrize(
    "response", [make_error(500), make_error(502), drop_connection], ids=["500", "502", "dropped"]
)
@pytest.mark.parametrize("jobs", [1, 32])
def test_temporary_outage_during_session_loses_no_call(project, server, response, jobs):
    outage_start_index = 40
    outage_seconds = 5
    call_count = 40 * DEFAULT_RUNS

    def handle_request(request):
        is_down = (
            len(server.requests) > outage_start_index
            and request.time < server.requests[outage_start_index].time + outage_seconds
        )
        return response if is_down else "ok"

    server.handler = handle_request
    project.write_cases(*make_cases(40))

    result = project.run_json("--jobs", jobs)

    assert result["passed"] == call_count
    assert len(server.requests) <= call_count + (MAX_ATTEMPTS - 1) * jobs
    assert all(request.body["temperature"] == 0 for request in server.requests)


def test_persistent_http_500_exhausts_retries_without_aborting_session(project, server):
    server_error = make_error(500, headers=["Retry-After: 0.01"])
    server.handler = lambda request: server_error if "bad" in request.prompt else "ok"
    failing_cases = [make_case("b", "bad"), make_case("c", "bad too")]
    # One case passes first, so MAX_ATTEMPTS applies rather than the lower startup limit.
    project.write_cases(make_case(), *failing_cases, *make_cases(5))

    result = project.run_json("--runs", 1, "--jobs", 1)

    assert result["passed"] == 6
    assert result["unanswered"] == len(failing_cases)
    assert len(server.requests) == result["passed"] + len(failing_cases) * MAX_ATTEMPTS


def test_concurrency_limit_recovers_after_initial_rate_limiting(project, server):
    rate_limited_seconds = 2
    recovery_reply_count = 80
    # After recovery_reply_count replies, the next 4 requests must be in flight simultaneously.
    barrier = threading.Barrier(4, timeout=EVENT_TIMEOUT_SECONDS)
    reply_indexes = itertools.count()

    def handle_request(request):
        if request.time < server.requests[0].time + rate_limited_seconds:
            return make_error(429)
        if 0 <= next(reply_indexes) - recovery_reply_count < barrier.parties:
            with suppress(threading.BrokenBarrierError):
                barrier.wait()
        return request.prompt

    server.handler = handle_request
    project.write_cases(*make_cases(40))

    result = project.run_json()

    assert result["passed"] == 40 * DEFAULT_RUNS
    assert not barrier.broken
    assert [path.name for path in project.path.glob("runs/.*")] == [".gitignore"]


def test_http_503_is_retried_until_model_has_loaded(project, server):
    loading_seconds = 4
    loading_error = make_error(503, "Loading model", type="unavailable_error")
    server.handler = lambda request: (
        loading_error if request.time < server.requests[0].time + loading_seconds else "ok"
    )
    project.write_cases(*make_cases(5))

    process = project.run_gate()

    assert process.returncode == 0
    assert "Loading model" in process.stderr


def make_concurrency_limited_handler(overload_response=None):
    """Return a handler that accepts 4 concurrent requests and rejects any more.

    A rejected request gets `overload_response`, or HTTP 429 by default. Accepted requests block
    until the first rejection, so that a slow client also exceeds the limit.
    """
    has_rejected = threading.Event()

    def respond_after_first_rejection(request):
        has_rejected.wait(EVENT_TIMEOUT_SECONDS)
        return respond_after_delay(0.05)(request)

    limited_handler = limit_concurrency(4, respond_after_first_rejection, overload_response)

    def handle_request(request):
        response = limited_handler(request)
        has_rejected.set()  # only a rejection can return before the event is set
        return response

    return handle_request


def make_rate_limited_handler(server):
    """Return a handler that accepts 20 requests per 0.5 seconds, counting rejected ones.

    Its clock starts at the first of `server.rejections`, so that a slow client also exceeds
    the limit.
    """
    limited_handler = limit_rate(20, 0.5, echo_prompt, count_rejections=True)

    def handle_request(request):
        elapsed_seconds = request.time - server.rejections[0].time if server.rejections else 0
        return limited_handler(request._replace(time=elapsed_seconds))

    return handle_request


@pytest.mark.parametrize(
    "make_handler",
    [lambda server: make_concurrency_limited_handler(), make_rate_limited_handler],
    ids=["concurrency limit", "rate limit"],
)
def test_http_429_does_not_change_verdict(project, server, make_handler):
    server.handler = make_handler(server)
    project.write_cases(*make_cases(19), make_case("bad", "no"))

    result = project.run_json()

    assert result["exit"] == 0
    assert result["passed"] == 19 * DEFAULT_RUNS
    assert result["total"] == 20 * DEFAULT_RUNS
    assert len(server.requests) - len(server.rejections) == result["total"]
    assert server.rejections


@pytest.mark.parametrize(
    ("flags", "batch_sizes"), [([], [8, 16, 32, 4]), (["--jobs", 25], [25, 25, 10])]
)
def test_concurrency_limit_doubles_unless_jobs_is_set(project, server, flags, batch_sizes):
    """Block each batch of requests until it is complete, then check that no other one arrives."""
    expected_request_counts = list(itertools.accumulate(batch_sizes))
    actual_request_counts = []
    request_indexes = itertools.count()

    def record_request_count():
        time.sleep(0.2)  # lets a request beyond the concurrency limit arrive
        actual_request_counts.append(len(server.requests))

    barriers = [
        threading.Barrier(size, record_request_count, EVENT_TIMEOUT_SECONDS) for size in batch_sizes
    ]

    def handle_request(request):
        batch_index = bisect.bisect(expected_request_counts, next(request_indexes))
        return f"ok {barriers[batch_index].wait()}"

    server.handler = handle_request
    project.write_cases(*make_cases(20))

    result = project.run_json(*flags)

    assert result["passed"] == 20 * DEFAULT_RUNS
    assert actual_request_counts == expected_request_counts


OVERLOAD_RESPONSES = {
    **{str(status): make_error(status) for status in (429, 498, 503, 529)},
    "dropped": drop_connection,
    "llama.cpp": make_error(500, "Context size has been exceeded."),
}


@pytest.mark.parametrize("name", OVERLOAD_RESPONSES)
def test_overload_lowers_concurrency_limit_and_session_passes(project, server, name):
    call_count = 20 * DEFAULT_RUNS
    retry_limit = 40
    server.handler = make_concurrency_limited_handler(OVERLOAD_RESPONSES[name])
    project.write_cases(*make_cases(20))

    result = project.run_json()

    assert result["passed"] == call_count
    assert call_count < len(server.requests) < call_count + retry_limit


def test_error_on_every_initial_attempt_does_not_abort_session_with_many_jobs(project, server):
    jobs = 32
    # The barrier gives each initial call exactly one error, however slowly the threads start.
    barrier = threading.Barrier(jobs, timeout=EVENT_TIMEOUT_SECONDS)
    request_indexes = itertools.count()

    def handle_request(request):
        if next(request_indexes) >= jobs:
            return "ok"
        barrier.wait()
        return make_error(502, headers=["Retry-After: 0.01"])

    server.handler = handle_request
    project.write_cases(*make_cases(20))

    result = project.run_json("--jobs", jobs)

    assert result["passed"] == 20 * DEFAULT_RUNS


@pytest.mark.parametrize("name", [name for name in OVERLOAD_RESPONSES if name != "dropped"])
def test_overload_is_retried_beyond_attempt_limit(project, server, name):
    max_startup_attempts = 4
    server.handler = respond_in_sequence(*[OVERLOAD_RESPONSES[name]] * max_startup_attempts, "ok")
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert result["ok"]


def test_persistent_http_429_uses_few_requests_of_daily_quota(project, server):
    timeout_seconds = 3  # the first response must arrive within it, even on a slow machine
    server.handler = lambda request: make_error(429, "Rate-limited upstream")
    project.write_cases(*make_cases(40))

    result = project.run_json("--timeout", timeout_seconds)

    assert "Rate-limited upstream" in result["error"]
    assert len(server.requests) < 2 * INITIAL_CONCURRENCY


def test_rejected_temperature_is_sent_only_in_initial_requests(project, server):
    call_count = 40 * DEFAULT_RUNS
    rejection = make_error(400, "Unsupported value", param="temperature")
    server.handler = lambda request: (
        rejection if "temperature" in request.body else respond_after_delay(0.02)(request)
    )
    project.write_cases(*make_cases(40))

    result = project.run_json()

    assert result["passed"] == call_count
    assert len(server.requests) <= call_count + INITIAL_CONCURRENCY


def test_rejected_temperature_is_kept_for_other_models_and_explicit_params(project, server):
    def handle_request(request):
        is_rejected = request.body["model"] == "m" and request.body.get("temperature") == 0
        return make_error(400, "No such temperature") if is_rejected else str(request.body)

    server.handler = handle_request
    project.write_cases(
        make_case("a", must_not_contain="temperature"),
        make_case("b", params={"model": "other"}, must_contain="'temperature': 0"),
        make_case("c", params={"temperature": 1}, must_contain="'temperature': 1"),
    )

    result = project.run_json("--jobs", 1)

    assert result["passed"] == 3 * DEFAULT_RUNS
    assert len(server.requests) == result["passed"] + 1  # only the first attempt is rejected


@pytest.mark.parametrize(
    "error_response",
    [
        make_error(500, "error parsing tool call: raw='{\"temperature'"),
        make_error(500, "temperature"),
    ],
)
def test_http_500_quoting_model_output_does_not_drop_temperature(project, server, error_response):
    server.handler = respond_in_sequence(error_response, "ok", error_response, PASSING_GRADE)
    project.write_cases(make_case(judge="Kind."))

    project.run_gate("--runs", 2, "--jobs", 1)

    assert len(server.requests) > 3  # at least one request follows the second error
    assert all("temperature" in request.body for request in server.requests)


@pytest.mark.parametrize(("params", "exit_code"), [({}, 0), ({"temperature": 0}, 2)])
def test_rejected_temperature_is_dropped_unless_case_sets_it(project, server, params, exit_code):
    rejection = make_error(400, "Unsupported value", param="temperature")
    server.handler = lambda request: rejection if "temperature" in request.body else "ok"
    project.write_cases(make_case(params=params, one_of="ok"))

    processes = [project.run_gate(), project.run_gate("--reuse")]

    for process in processes:
        assert process.returncode == exit_code
        assert ("rejected the gate's default temperature" in process.stdout) == (exit_code == 0)
    assert len(server.requests) <= 2 * DEFAULT_RUNS


def get_temperatures(server, prompt):
    """Return the temperature of each request that `server` received with `prompt`."""
    return [request.body["temperature"] for request in server.requests if request.prompt == prompt]


def test_unrelated_error_mentioning_temperature_does_not_drop_it(project, server):
    rejection = make_error(400, "Invalid schema for the property 'temperature'")
    server.handler = lambda request: rejection if request.prompt == "bad" else "ok"
    project.write_cases(make_case("b", "bad"), make_case())

    process = project.run_gate("--jobs", 1)

    assert "dropped" not in process.stdout
    assert get_temperatures(server, "ok") == [0] * DEFAULT_RUNS


def make_completion_with_usage(prompt_tokens, fingerprint="fp_ollama"):
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 1,
        "total_tokens": prompt_tokens + 1,
    }
    return {**make_completion("ok"), "system_fingerprint": fingerprint, "usage": usage}


LONG_TEXT = "The shop sells tents and boots. " * 100
LONG_SYSTEM = {"system": LONG_TEXT}
LONG_HISTORY = {
    "messages": [{"role": "user", "content": LONG_TEXT}, {"role": "assistant", "content": "ok"}]
}
# name: (case keys, prompt_tokens of the request, prompt_tokens of the probe or None if no probe
# is expected, system_fingerprint, expected status)
TRUNCATION_SCENARIOS = {
    "common context length": (LONG_SYSTEM, 4096, 4096, "fp_ollama", "error"),
    "uncommon context length": (LONG_SYSTEM, 600, 600, "fp_ollama", "error"),
    "all earlier messages dropped": (LONG_HISTORY, 17, 17, "fp_ollama", "error"),
    "some earlier messages dropped": (LONG_HISTORY, 548, 548, "fp_ollama", "error"),
    "behind a gateway": (LONG_SYSTEM, 4096, 4096, None, "error"),
    "constant count from a gateway": (LONG_HISTORY, 17, None, None, "pass"),
    "constant count equal to a context length": ({}, 4096, None, None, "pass"),
    "not truncated": (LONG_SYSTEM, 710, 718, "fp_ollama", "pass"),
    "true count equal to a context length": (LONG_SYSTEM, 2048, 2056, None, "pass"),
    "only the probe is truncated": (LONG_HISTORY, 598, 17, "fp_ollama", "pass"),
    "short prompt is not probed": ({}, 10, None, "fp_ollama", "pass"),
    "other server is not probed": (LONG_SYSTEM, 710, None, None, "pass"),
}


@pytest.mark.parametrize("name", TRUNCATION_SCENARIOS)
def test_case_is_error_only_if_server_truncated_prompt(project, server, name):
    keys, prompt_tokens, probe_tokens, fingerprint, expected_status = TRUNCATION_SCENARIOS[name]
    probe_count = 1 if probe_tokens else 0
    server.handler = lambda request: make_completion_with_usage(
        probe_tokens if request.body.get("max_tokens") else prompt_tokens, fingerprint
    )
    project.write_cases(make_case(must_contain="ok", **keys))

    result = project.run_json()

    assert get_statuses(result) == {"a": expected_status}
    assert len(server.pop_requests()) == DEFAULT_RUNS + probe_count
    assert ("OLLAMA_CONTEXT_LENGTH" in str(result["cases"])) == (expected_status == "error")

    reuse_result = project.run_json("--reuse")

    assert reuse_result["reused"] == (DEFAULT_RUNS if expected_status == "pass" else 0)


def test_error_on_truncation_probe_gives_no_verdict(project, server):
    server_error = make_error(502, headers=["Retry-After: 0.01"])
    server.handler = lambda request: (
        server_error if "max_tokens" in request.body else make_completion_with_usage(4096)
    )
    project.write_cases(make_case(must_contain="ok", **LONG_SYSTEM))

    result = project.run_json()

    assert result["exit"] == 2


def test_litellm_cache_hit_is_resent_with_no_cache(project, server):
    cache_hit = Response(200, make_completion("ok"), ["x-litellm-cache-key: 134884a040aa"])
    server.handler = lambda request: (
        "no" if request.body.get("cache") == {"no-cache": True} else cache_hit
    )
    project.write_cases(make_case())

    result = project.run_json()

    assert result["passed"] == 0


@pytest.mark.parametrize(
    ("header", "exit_code"),
    [
        ("x-litellm-cache-key: 1", 2),
        ("X-OpenRouter-Cache-Status: HIT", 2),
        ("cf-aig-cache-status: HIT", 2),
        ("Helicone-Cache: HIT", 2),
        ("cf-aig-cache-status: MISS", 0),
        ("x-prompt-cache: hit", 0),
    ],
)
def test_persistent_gateway_cache_hit_gives_no_verdict(project, server, header, exit_code):
    server.handler = lambda request: Response(200, make_completion("ok"), [header])
    project.write_cases(make_case())

    process = project.run_gate()

    assert process.returncode == exit_code
    assert ("a cached response" in process.stderr) == bool(exit_code)


OPENROUTER_PARAMETERS_ERROR = make_error(
    404, "No endpoints found that can handle the requested parameters."
)
RESPONSE_FORMAT_REJECTIONS = {
    "400": make_error(400, "response_format is not supported"),
    "500 naming the key": make_error(500, "'loc': ('body', 'response_format', 'type')"),
    "500 naming no key": make_error(500, "Boom"),
    "DeepInfra": make_error(405, "json_schema response format is not supported for model: m"),
    "OpenRouter": OPENROUTER_PARAMETERS_ERROR,
}


def make_judge_handler(rejection=None):
    """Return a handler that passes every reply, and returns any `rejection` for response_format."""

    def handle_request(request):
        if rejection and "response_format" in request.body:
            return rejection
        return PASSING_GRADE if "requirement" in request.prompt else request.prompt

    return handle_request


@pytest.mark.parametrize("name", RESPONSE_FORMAT_REJECTIONS)
def test_rejected_judge_response_format_is_sent_only_once(project, server, name):
    case_count = 5
    server.handler = make_judge_handler(RESPONSE_FORMAT_REJECTIONS[name])
    project.write_cases({"defaults": {"judge": "Kind."}}, *make_cases(case_count))

    process = project.run_gate("--jobs", 1, "--runs", 1)

    assert process.returncode == 0
    assert "default response_format" in process.stdout
    judge_bodies = [request.body for request in server.requests if "requirement" in request.prompt]
    assert ["response_format" in body for body in judge_bodies] == [True] + [False] * case_count
    assert all(body["temperature"] == 0 for body in judge_bodies)


def test_rejected_judge_response_format_does_not_change_digest(project, server):
    def list_judge_digests(result):
        return {path.stem for path in project.path.glob(f"{result['run']}/judge/*.json")}

    project.write_cases({"defaults": {"judge": "Kind."}}, *make_cases(2))
    server.handler = make_judge_handler()
    expected_digests = list_judge_digests(project.run_json())
    server.handler = make_judge_handler(RESPONSE_FORMAT_REJECTIONS["400"])

    result = project.run_json("--jobs", 1)

    assert len(expected_digests) == 2
    assert list_judge_digests(result) == expected_digests


def test_openrouter_404_for_parameters_drops_default_temperature(project, server):
    params = {"provider": {"require_parameters": True}}
    server.handler = lambda request: (
        OPENROUTER_PARAMETERS_ERROR if "temperature" in request.body else "ok"
    )
    project.write_cases(make_case(params=params, one_of="ok"))

    process = project.run_gate("--jobs", 1)

    assert process.returncode == 0
    assert "default temperature" in process.stdout
    assert len(server.requests) == DEFAULT_RUNS + 1  # only the first attempt is rejected
    assert server.requests[-1].body["provider"] == params["provider"]


def test_openrouter_404_for_parameters_does_not_drop_explicit_temperature(project, server):
    server.handler = lambda request: (
        OPENROUTER_PARAMETERS_ERROR if "temperature" in request.body else "ok"
    )
    project.write_cases(make_case(params={"temperature": 0}, one_of="ok"))

    result = project.run_json()

    assert "No endpoints found" in result["error"]
    assert all("temperature" in request.body for request in server.requests)


@pytest.mark.parametrize(
    ("server_message", "expected_passed"),
    [
        ("top_p must be 1 when using greedy sampling.", 3),
        ("Give temperature or top_p, not both", 6),
    ],
)
def test_default_temperature_is_dropped_only_for_request_whose_error_names_it(
    project, server, server_message, expected_passed
):
    def handle_request(request):
        has_both_keys = {"top_p", "temperature"} <= request.body.keys()
        return make_error(400, server_message) if has_both_keys else "ok"

    server.handler = handle_request
    project.write_cases(make_case("b", "b", params={"top_p": 0.9}, one_of="ok"), make_case())

    result = project.run_json("--jobs", 1)

    assert result["passed"] == expected_passed
    assert get_temperatures(server, "ok") == [0] * DEFAULT_RUNS
