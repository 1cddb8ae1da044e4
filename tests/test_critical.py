"""A critical case fails the gate on any failed run."""

import pytest

from project import make_case, make_cases, write_edited_cases
from server import respond_in_sequence

BASELINE_FLAGS = ("--baseline", "HEAD")


def make_refund_case(prompt="refund", **keys):
    return make_case("refund", prompt, must_contain="ok", **keys)


def script_refund_replies(server, *replies):
    """Return `replies` in order for the prompt "refund", and "ok" for any other prompt."""
    get_reply = respond_in_sequence(*replies)
    server.handler = lambda request: get_reply(request) if request.prompt == "refund" else "ok"


def get_refund_result(result):
    return next(case for case in result["cases"] if case["id"] == "refund")


@pytest.mark.parametrize("flags", [(), BASELINE_FLAGS], ids=["no baseline", "baseline"])
@pytest.mark.parametrize(
    ("is_critical", "first_reply", "expected_exit_code"),
    [(True, "bad", 1), (True, "ok", 0), (False, "bad", 0)],
)
def test_one_failed_run_blocks_only_critical_case(
    project, server, flags, is_critical, first_reply, expected_exit_code
):
    script_refund_replies(server, first_reply, "ok")
    write_edited_cases(
        project,
        [make_refund_case("old", critical=is_critical)],
        [make_refund_case(critical=is_critical)],
    )

    result = project.run_json(*flags)

    assert result["exit"] == expected_exit_code
    assert bool(get_refund_result(result).get("blocks")) == bool(expected_exit_code)


def test_report_names_failed_critical_case(project, server):
    script_refund_replies(server, "bad", "ok")
    project.write_cases(*make_cases(39), make_refund_case(critical=True))

    report = project.run_gate().stdout

    assert "(critical)" in report
    assert "failed a run" in report


def test_critical_failure_blocks_although_baseline_fails_too(project, server):
    script_refund_replies(server, "bad")
    cases = [make_refund_case(critical=True)]
    write_edited_cases(project, cases, cases)

    result = project.run_json(*BASELINE_FLAGS)

    assert result["exit"] == 1


@pytest.mark.parametrize(("is_critical", "expected_exit_code"), [(True, 1), (False, 0)])
def test_failure_before_passing_reruns_blocks_only_critical_case(
    project, server, is_critical, expected_exit_code
):
    script_refund_replies(server, "bad", "bad", "ok")
    write_edited_cases(project, [make_refund_case("old")], [make_refund_case(critical=is_critical)])

    result = project.run_json(*BASELINE_FLAGS)

    assert result["exit"] == expected_exit_code


@pytest.mark.parametrize(("was_critical", "expected_exit_code"), [(False, 1), (True, 0)])
def test_if_changed_runs_case_only_if_it_became_critical(
    project, server, was_critical, expected_exit_code
):
    script_refund_replies(server, "bad", "ok")
    write_edited_cases(
        project, [make_refund_case(critical=was_critical)], [make_refund_case(critical=True)]
    )

    result = project.run_json(*BASELINE_FLAGS, "--if-changed")

    assert result["exit"] == expected_exit_code
    assert bool(server.requests) == (not was_critical)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"critical": True, "xfail": "known"}, '"critical" contradicts "xfail"'),
        ({"critical": "true"}, "true or false"),
    ],
)
def test_invalid_use_of_critical_is_rejected(project, keys, expected_message):
    project.write_cases(make_refund_case(**keys))

    error = project.run_json()["error"]

    assert error.startswith("cases/a.jsonl:1: ")
    assert expected_message in error


def test_xfail_case_can_override_default_critical(project):
    project.write_cases(
        {"defaults": {"critical": True}}, make_case(), make_refund_case(critical=False, xfail=True)
    )

    result = project.run_json()

    assert result["exit"] == 0


@pytest.mark.parametrize(("is_critical", "expected_exit_code"), [(True, 1), (False, 0)])
def test_failure_in_rerun_blocks_only_critical_case(
    project, server, is_critical, expected_exit_code
):
    # The failure of "flaky" makes the pass rate inconclusive, so both cases are rerun.
    handlers = {
        "refund": respond_in_sequence("ok", "ok", "ok", "bad", "ok"),
        "flaky": respond_in_sequence("bad", "ok"),
    }
    server.handler = lambda request: handlers[request.prompt](request)
    project.write_cases(make_refund_case(critical=is_critical), make_case("flaky", "flaky"))
    project.commit_all()

    result = project.run_json(*BASELINE_FLAGS, "--runs", 3, "--min-pass", 0.9)

    assert result["exit"] == expected_exit_code
    assert bool(get_refund_result(result).get("blocks")) == is_critical
