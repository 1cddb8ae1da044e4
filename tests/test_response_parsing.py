"""Classification of error responses: a failure of the run, or an error of the call."""

import itertools
import json

import pytest

from project import Project, get_statuses, make_case, make_cases
from server import Response, Server, make_completion, make_error, respond_in_sequence


def test_nested_openrouter_error_message_is_reported(project, server):
    provider_error = json.dumps({"error": {"message": "Invalid schema for f"}})
    server.handler = lambda request: make_error(
        400, "Provider returned error", metadata={"raw": provider_error}
    )
    project.write_cases(make_case())

    result = project.run_json()

    assert "Invalid schema for f" in result["error"]


@pytest.mark.parametrize(
    ("response", "exit_code"),
    [
        (make_error(400), 2),
        (make_error(400, code="output_parse_failed", failed_generation="temperature"), 1),
        (make_error(500, "error parsing tool call: raw='{\"temperature\": '"), 1),
        (make_error(500, "The model produced output that does not match the expected format"), 1),
        (make_error(500, "The model produced invalid content. Consider modifying your prompt"), 1),
        (make_error(500, "Failed to parse input at pos 12: </tool_call>"), 1),
        ({"error": {"code": 502, "message": "Upstream error: see 'failed_generation'"}}, 1),
        ({"choices": [{"finish_reason": "error", "native_finish_reason": "MALFORMED_CALL"}]}, 1),
        ({**make_completion("", "stop"), "usage": {"completion_tokens": 0}}, 1),
        ({**make_completion("", None), "usage": {"completion_tokens": 9}}, 1),
        ({**make_completion("no", None), "usage": {"completion_tokens": 0}}, 1),
    ],
)
def test_rejection_or_invalid_output_on_every_third_call_is_not_retried(
    project, server, response, exit_code
):
    case_count = 5
    responses = itertools.cycle(["ok", "ok", response])
    server.handler = lambda request: next(responses)
    project.write_cases(*make_cases(case_count))

    result = project.run_json("--jobs", 1)

    assert result["exit"] == exit_code
    assert result["passed"] == 2 * case_count
    assert len(server.requests) == 3 * case_count

    replay_result = project.run_json("--replay", result["run"])

    assert replay_result["exit"] == exit_code


@pytest.mark.parametrize(
    ("response", "expected_reason", "expected_message"),
    [
        (make_error(400, "Flagged", code="invalid_prompt"), "refused", "Flagged"),
        (
            make_error(400, "Could not finish the message because max_tokens"),
            "refused",
            "max_tokens",
        ),
        (
            make_completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL"),
            "refused",
            "MALFORMED",
        ),
    ],
)
def test_content_rejection_fails_case_and_reports_cause(
    project, server, response, expected_reason, expected_message
):
    server.handler = lambda request: response
    project.write_cases(make_case())

    process = project.run_gate()

    assert process.returncode == 1
    assert f"`{expected_reason}`" in process.stdout
    assert expected_message in process.stdout


CALL_ERRORS = {  # name: (response, expected message, expected attempt count)
    "context length": (make_error(400, "Too long", code="context_length_exceeded"), "Too long", 1),
    "context length as 500": (make_error(500, "Big", type="exceed_context_size_error"), "Big", 1),
    "context length as 429": (make_error(429, "Request too large for m"), "too large", 1),
    "Mistral error format": (Response(422, {"message": {"detail": "extra"}}), "extra", 1),
    "echoed schema": (make_error(400, "Bad", schema={"reasons": {}, "refusal": {}}), "Bad", 1),
    "plain text": (Response(400, "Bad thing"), "HTTP 400: Bad thing", 1),
    "persistent 500": (make_error(500, "Boom", ["Retry-After: 0.1"]), "HTTP 500: Boom", 6),
}


@pytest.mark.parametrize("name", CALL_ERRORS)
def test_call_error_affects_only_its_own_case(project, server, name):
    response, expected_message, attempt_count = CALL_ERRORS[name]
    server.handler = lambda request: response if request.prompt == "bad" else "ok"
    project.write_cases(make_case(), make_case("b", "bad"))

    result = project.run_json("--runs", 1, "--jobs", 1)

    assert result["exit"] == 2
    assert result["passed"] == 1
    assert result["total"] == 1
    assert get_statuses(result) == {"a": "pass", "b": "error"}
    assert expected_message in result["cases"][1]["reasons"][0]
    assert len(server.requests) == result["passed"] + attempt_count


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (Response(400, [{"error": {"message": "Bad key"}}]), "HTTP 400: Bad key;"),
        ({"error": {"code": 400, "message": "Bad"}}, "HTTP 400: Bad;"),
        (make_error(404, "Gone", code=401), "HTTP 404: Gone;"),
        ({"error": {"code": 1113, "message": "Low credit balance"}}, "HTTP 200: Low credit"),
        (Response(402, "Pay"), "spending cap is exhausted"),
        (Response(429, "Only 20 per day"), "daily quota is exhausted"),
        *((Response(status, "No"), "which usually ends in /v1") for status in (300, 405, 407)),
    ],
)
def test_error_response_is_reported_with_status_or_hint(
    project, server, response, expected_message
):
    server.handler = lambda request: response
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert expected_message in result["error"]


def test_long_error_message_is_truncated(project, server):
    server.handler = lambda request: make_error(400, "word " * 200)
    project.write_cases(make_case())

    result = project.run_json()

    # The limit of 400 characters holds the HTTP status and just under 80 repetitions.
    assert 70 < result["error"].count("word") < 80


def test_partial_reply_text_does_not_affect_error_classification(project, server):
    # In an error message, "The model produced" would indicate a content rejection.
    choice = {**make_completion("The model produced it.")["choices"][0], "error": {"code": 502}}
    server.handler = respond_in_sequence(
        {"choices": [choice]}, {"choices": [{"finish_reason": "stop"}]}, "ok"
    )
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert result["ok"]


def test_content_rejection_without_output_has_empty_reply(project, server):
    server.handler = lambda request: make_error(400, code="content_filter")
    project.write_cases(make_case())

    result = project.run_json()

    assert result["cases"][0]["reply"] == ""


def test_model_named_in_response_is_reported(project, server):
    server.handler = lambda request: {**make_completion("ok"), "model": "fallback"}
    project.write_cases(make_case())

    process = project.run_gate()

    assert "model: fallback," in process.stdout


# --- One row for each alternative of the patterns that classify a response

SHORT_RETRY_HEADERS = ("Retry-After: 0.001",)
ALIBABA_RATE_LIMIT_MESSAGE = (
    "You exceeded your current quota, please check your plan and billing details. For details, "
    "see: https://help.aliyun.com/zh/model-studio/error-code#token-limit"
)


def make_ollama_error(message):
    return make_error(500, message, SHORT_RETRY_HEADERS, type="api_error", param=None, code=None)


def make_ollama_completion(finish_reason):
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    completion = make_completion("ok ok ok", finish_reason)
    return {**completion, "system_fingerprint": "fp_ollama", "usage": usage}


def make_finish_responses(*finish_reasons):
    return {
        f"finish_reason {reason}": Response(200, make_completion("ok", reason), SHORT_RETRY_HEADERS)
        for reason in finish_reasons
    }


RESPONSES_BY_OUTCOME = {  # (status, reason prefix, attempt count): {name: first response}
    ("fail", "refused", 1): {
        "content_filter": make_error(400, code="content_filter"),
        "content_policy code": make_error(400, code="content_policy_violation"),
        "invalid_prompt": make_error(400, code="invalid_prompt"),
        "content_policy type": make_error(400, metadata={"error_type": "content_policy_violation"}),
        "refusal type": make_error(400, metadata={"error_type": "refusal"}),
        "moderation": make_error(403, metadata={"reasons": ["violence"]}),
        "guardrail": make_error(403, metadata={"patterns": ["ignore all"]}),
        "failed_generation": make_error(400, failed_generation="{"),
        "json_validate_failed": make_error(400, code="json_validate_failed"),
        "tool_use_failed": make_error(400, code="tool_use_failed"),
        "token limit": make_error(400, "Could not finish the message because max_tokens"),
        "model produced": make_error(500, "The model produced invalid content"),
        "model generated": make_error(500, "The model generated invalid output"),
        "llama.cpp parser": make_error(500, "Failed to parse input at pos 12"),
        "Ollama tool call": make_ollama_error("error parsing tool call: raw='{'"),
        "Ollama XML syntax": make_ollama_error("XML syntax error on line 1: unexpected EOF"),
        "Ollama XML element": make_ollama_error("expected element type <function> but have <x>"),
        "Ollama repetition": make_ollama_error("prediction aborted, token repeat limit reached"),
        "Ollama EOF": make_ollama_error("EOF"),
        "Ollama JSON": make_ollama_error("failed to parse JSON: unexpected end of JSON input"),
        **make_finish_responses("content_filter", "stopped_by_filter"),
    },
    ("fail", "truncated", 1): {
        "Ollama without finish_reason": make_ollama_completion(None),
        **make_finish_responses(
            "length", "model_length", "MAX_TOKENS", "model_context_window_exceeded"
        ),
    },
    ("error", "", 1): {
        # Without its pattern, each of these statuses is retried.
        "context_length_exceeded": make_error(500, code="context_length_exceeded"),
        "request too large": make_error(429, "Request too large for m"),
        "exceed_context_size": make_error(500, type="exceed_context_size_error"),
        "Ollama unknown 500": make_ollama_error("unknown parser state"),
        "Ollama 500 that ends in EOF": make_ollama_error("Post completion: EOF"),
    },
    ("pass", "", 1): {
        "Ollama with finish_reason": make_ollama_completion("stop"),
        **make_finish_responses(None, "stop", "stop_sequence", "eos", "eos_token", "end_turn"),
        **make_finish_responses("COMPLETE", "tool_calls", "tool_use", "function_call"),
    },
    ("pass", "", 2): {
        "Alibaba rate limit": make_error(
            429, ALIBABA_RATE_LIMIT_MESSAGE, type="insufficient_quota", code="insufficient_quota"
        ),
        "OpenAI 500": make_error(
            500, "Boom", SHORT_RETRY_HEADERS, type="server_error", param=None, code=None
        ),
        "EOF from another server": make_error(500, "EOF", SHORT_RETRY_HEADERS),
        "daily in a 500": make_error(500, "Daily maintenance", SHORT_RETRY_HEADERS),
        **make_finish_responses("error", "network_error", "abort", "insufficient_system_resource"),
    },
}
EXPECTED_OUTCOMES = {
    name: outcome for outcome, responses in RESPONSES_BY_OUTCOME.items() for name in responses
}


@pytest.fixture(scope="module")
def actual_outcomes(tmp_path_factory):
    """Run one case for each response in one test session. A retry gets a passing reply."""
    pending_responses = {}
    for responses in RESPONSES_BY_OUTCOME.values():
        pending_responses.update(responses)
    with Server(lambda request: pending_responses.pop(request.prompt, "ok")) as server:
        project = Project(tmp_path_factory.mktemp("outcomes"), server.url)
        # One case passes first, so the startup error budget does not apply.
        project.write_cases(make_case(), *(make_case(name, name) for name in EXPECTED_OUTCOMES))
        result = project.run_json("--runs", 1, "--jobs", 1)
    assert "cases" in result, result
    prompts = [request.prompt for request in server.requests]
    outcomes = {}
    for case in result["cases"]:
        reason_prefix = case["reasons"][0].partition(":")[0] if case["status"] == "fail" else ""
        outcomes[case["id"]] = (case["status"], reason_prefix, prompts.count(case["id"]))
    return outcomes


@pytest.mark.parametrize("name", EXPECTED_OUTCOMES)
def test_known_response_is_classified_with_expected_outcome(actual_outcomes, name):
    assert actual_outcomes[name] == EXPECTED_OUTCOMES[name]


@pytest.mark.parametrize(
    ("response", "expected_hint"),
    [
        (make_error(429, code="insufficient_quota"), "spending cap"),
        (make_error(400, "Your credit balance is too low"), "spending cap"),
        (make_error(400, type="budget_exceeded"), "spending cap"),
        (make_error(400, "ExceededBudget: Crossed budget for team"), "spending cap"),
        (make_error(400, code="spend_limit_reached"), "spending cap"),
        (make_error(403, "Monthly spending limit reached"), "spending cap"),
        (make_error(429, "Limit on requests per day"), "daily quota"),
        (make_error(429, "GenerateRequestsPerDayPerProject"), "daily quota"),
        (make_error(429, "Daily limit reached"), "daily quota"),
    ],
)
def test_exhausted_quota_is_classified_as_fatal(project, server, response, expected_hint):
    server.handler = respond_in_sequence(response, "ok")
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert f"{expected_hint} is exhausted" in result.get("error", "")
    assert len(server.requests) == 1


def test_masked_key_and_organization_id_are_classified_as_credentials(project, server):
    message = "Key ab-12***yz of org-AbCd1234 or org_01hx2y3z4, not org-chart or 2**8"
    server.handler = lambda request: make_error(400, message)
    project.write_cases(make_case())

    result = project.run_json("--runs", 1)

    assert "Key [key] of [key] or [key], not org-chart or 2**8" in result["error"]


def test_server_that_sends_only_unknown_ollama_500s_gets_at_most_20_requests(project, server):
    server.handler = lambda request: make_ollama_error("unknown parser state")
    project.write_cases(*make_cases(100))

    result = project.run_json()

    assert result["exit"] == 2
    assert "unknown parser state" in result["error"]
    assert len(server.requests) <= 20


@pytest.mark.parametrize(
    ("baseline_response", "expected_exit_code"),
    [(make_ollama_error("unknown parser state"), 2), (make_error(400), 1)],
)
def test_failing_case_is_new_if_baseline_is_rejected_but_not_after_unknown_ollama_500(
    project, server, baseline_response, expected_exit_code
):
    server.handler = lambda request: baseline_response if request.prompt == "v1" else request.prompt
    project.write_cases(make_case(), make_case("b", "v1"))
    project.commit_all()
    project.write_cases(make_case(), make_case("b", "v2"))

    result = project.run_json("--baseline", "HEAD", "--min-pass", 0, "--jobs", 1)

    # A new case that fails gives 1; a baseline without a reply gives 2.
    assert result["exit"] == expected_exit_code
