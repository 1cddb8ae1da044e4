"""The verdict with --baseline: which failures block, and which cases are rerun."""

import itertools
import json
import random
import re

import pytest

from project import NO_ENDPOINT_ENV, get_statuses, make_case, make_cases, write_edited_cases
from server import Response, make_completion, make_error, respond_in_sequence

BASELINE_FLAGS = ("--baseline", "HEAD")
DEFAULT_RUNS = 3
FIRST_RERUN_TOTAL = 6  # runs per case after the first batch of reruns
MAX_RUNS = 48  # per case, including reruns
UNCHANGED_CASE_COUNT = 39  # added to both revisions by write_edited_cases
UNCHANGED_RUN_COUNT = UNCHANGED_CASE_COUNT * DEFAULT_RUNS
# A gateway cache hit is an error that is not retried, so it leaves exactly one call unanswered.
CACHE_HIT_RESPONSE = Response(200, make_completion("ok"), ["x-cache: hit"])

# Prompts for the pattern_handler fixture.
ALWAYS_400 = "reject"
ALWAYS_502 = "down"
FAILS_ONCE = "0" + "1" * 50
FAILS_ONCE_IN_43 = "011" + "1" * 40
FAILS_TWICE = "001" + "1" * 50
# Against a baseline that always passes, the p-value is 0.0076 at 6 runs and over 0.018 later.
FAILS_FIVE_TIMES = "00000" + "1" * 50


@pytest.fixture(autouse=True)
def pattern_handler(server):
    """Install a handler that cycles through the first word of each prompt, one character per run.

    "1" passes, "0" fails, "u" leaves the call unanswered, and "r" rejects it with HTTP 400.
    For example, the prompt "110 any words" passes, passes, fails, and then repeats.
    """
    cycles_by_prompt = {}

    def handle_request(request):
        pattern = request.prompt.split()[0]
        if pattern == ALWAYS_400:
            return make_error(400)
        if pattern == ALWAYS_502:
            return make_error(502, headers=["Retry-After: 0.01"])
        outcome = next(cycles_by_prompt.setdefault(request.prompt, itertools.cycle(pattern)))
        if outcome in "ur" and set(pattern) <= set("01ur"):
            return make_error(400) if outcome == "r" else CACHE_HIT_RESPONSE
        return f"{'no' if outcome == '0' else 'ok'} to {request.prompt}"

    server.handler = handle_request
    return handle_request


def make_labeled_cases(count, failing_count, version):
    """Return `count` cases with `version` in each prompt. The first `failing_count` always fail."""
    return [
        make_case(index, f"{int(index >= failing_count)} {index} {version}")
        for index in range(count)
    ]


def make_pattern_cases(patterns, suffix=""):
    """Return one case for each of `patterns`, with its index and `suffix` added to the prompt."""
    return [
        make_case(index, f"{pattern} {index}{suffix}") for index, pattern in enumerate(patterns)
    ]


def make_xfail_cases(count):
    return [make_case(index, "0", one_of="ok", xfail=True) for index in range(count)]


def is_judge_request(request):
    return "requirement" in request.prompt


def fail_baseline_model(error, handler):
    """Wrap `handler` to return `error` for the model "m", which is the value of MC_MODEL."""
    return lambda request: error if request.body["model"] == "m" else handler(request)


EDITS = {  # name: (baseline prompt, current prompt, exit code, status, requests for the case)
    "drops to zero": ("1", "0", 1, "regressed", 12),
    "drops to half": ("1", "01", 1, "regressed", 24),
    "fails once": ("1", FAILS_ONCE_IN_43, 0, "worse", 12),
    "as flaky as baseline": ("011 a", "011 b", 0, "flaky", 6),
    "passes, so baseline is not sent": ("0", "1", 0, "pass", 3),
    "unchanged and flaky": ("001", "001", 0, "flaky", 3),
    "unchanged and always fails": ("0", "0", 0, "fail", 3),
    "always fails in both revisions": ("0 a", "0 b", 0, "fail", 6),
    "always fails, baseline passes once": ("1" + "0" * 40, "0", 0, "fail", 12),
    "always fails, baseline flaky": ("1000", "0", 1, "regressed", 48),
    "new": (None, "1", 0, "new", 3),
    "new and always fails": (None, "0", 1, "fail", 24),
    "new and passes a fifth": (None, "00001", 1, "flaky", 24),
    "new and passes half after reruns": (None, "000111", 0, "flaky", 6),
    "baseline unanswered": (ALWAYS_502, FAILS_ONCE_IN_43, 2, "error", 21),
    "baseline rejected": (ALWAYS_400, FAILS_ONCE_IN_43, 0, "flaky", 9),
    "baseline rejected only once": ("1r1", FAILS_ONCE_IN_43, 2, "error", 6),
    "new and always fails, one rerun unanswered": (None, "0" * 20 + "u", 2, "error", 24),
    "five consecutive failures": ("1", FAILS_FIVE_TIMES, 1, "regressed", 12),
    "always fails, baseline rejected": (ALWAYS_400, "0", 1, "fail", 27),
}


@pytest.mark.parametrize("name", EDITS)
def test_edited_case_determines_exit_code_status_and_request_count(project, server, name):
    baseline_prompt, current_prompt, exit_code, expected_status, request_count = EDITS[name]
    baseline_cases = [make_case("x", baseline_prompt)] if baseline_prompt else []
    write_edited_cases(project, baseline_cases, [make_case("x", current_prompt)])

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert result["exit"] == exit_code
    assert get_statuses(result)["x"] == expected_status
    assert len(server.requests) == UNCHANGED_RUN_COUNT + request_count
    assert result["total"] == UNCHANGED_RUN_COUNT + DEFAULT_RUNS


def test_significance_level_is_divided_among_candidates(project):
    write_edited_cases(
        project,
        [make_case("x", "1 x"), make_case("y", "1 y")],
        [make_case("x", FAILS_FIVE_TIMES), make_case("y", FAILS_ONCE_IN_43)],
    )

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert result["ok"]
    assert result["cases"][-2]["before"]["runs"] == MAX_RUNS


@pytest.mark.parametrize(
    ("baseline_prompt", "current_prompt"), [("1", "0uuuuu"), ("0uuuuu", "0"), ("0uuuuu", "011111")]
)
def test_unanswered_runs_do_not_count_toward_regression(project, baseline_prompt, current_prompt):
    write_edited_cases(project, [make_case("x", baseline_prompt)], [make_case("x", current_prompt)])

    result = project.run_json(*BASELINE_FLAGS, "--runs", 6, "--jobs", 1)

    assert result["exit"] == 2
    assert result["unanswered"] == 5  # one for each "u"
    assert get_statuses(result)["x"] == "error"
    assert result["cases"][-1]["blocks"] is False


@pytest.mark.parametrize(
    ("case_count", "flaky_count", "last_pattern", "exit_code"),
    [(49, 6, "1", 1), (51, 6, "1", 0), (40, 5, "1", 0), (49, 6, "u11", 2)],
    ids=["over both limits", "under 4 points", "under 2.4 standard errors", "one call unanswered"],
)
def test_suite_regression_blocks_only_above_both_limits(
    project, case_count, flaky_count, last_pattern, exit_code
):
    project.write_cases(*make_pattern_cases(["1"] * case_count))
    project.commit_all()
    passing_count = case_count - flaky_count - 1
    patterns = [FAILS_ONCE_IN_43] * flaky_count + ["1"] * passing_count + [last_pattern]
    project.write_cases(*make_pattern_cases(patterns, " new"))

    result = project.run_json(*BASELINE_FLAGS)

    assert result["exit"] == exit_code


def test_reruns_do_not_fail_pass_rate_that_met_threshold(project, server):
    project.write_cases(make_case("x", "111100"))
    project.commit_all()
    project.write_cases(make_case("x", "011100"))

    result = project.run_json(*BASELINE_FLAGS, "--runs", 4, "--min-pass", 0.75, "--jobs", 1)

    assert result["verdict"] == "Passed: the pass rate meets 75%."
    assert len(server.requests) == 2 * FIRST_RERUN_TOTAL  # both revisions


def test_skipped_xfail_cases_do_not_raise_pass_rate(project):
    xfail_cases = make_xfail_cases(20)
    project.write_cases(*xfail_cases, make_case("x", "001 a"))
    project.commit_all()
    project.write_cases(*xfail_cases, make_case("x", "001 b"))

    result = project.run_json(*BASELINE_FLAGS, "--if-changed")

    assert "below 90%" in result["verdict"]


def test_case_with_changed_checks_blocks_if_most_runs_fail(project):
    write_edited_cases(project, [make_case("x", "0001", min_words=1)], [make_case("x", "0001")])

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert result["exit"] == 1
    assert "x failed most runs" in result["verdict"]


@pytest.mark.parametrize(
    ("baseline_system", "current_system", "exit_code", "expected_status"),
    [("1", "01", 1, "regressed"), ("0 a", "0 b", 0, "fail"), ("0 a", "0 a", 0, "fail")],
)
def test_renamed_case_keeps_its_baseline(
    project, server, pattern_handler, baseline_system, current_system, exit_code, expected_status
):
    def handle_system_message(request):
        return pattern_handler(request._replace(body={"messages": request.body["messages"][:1]}))

    server.handler = handle_system_message
    shared_keys = {"prompt": "The same question", "must_contain": "ok"}
    duplicates = [{"id": f"copy {index}", "system": "1", **shared_keys} for index in range(2)]
    baseline_case = {"id": "old", "system": baseline_system, **shared_keys}
    current_case = {"id": "new", "system": current_system, **shared_keys}
    write_edited_cases(project, [baseline_case, duplicates[0]], [current_case, duplicates[1]])

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)
    markdown = project.run_gate(*BASELINE_FLAGS).stdout

    assert result["exit"] == exit_code
    assert get_statuses(result)["new"] == expected_status
    assert get_statuses(result)["copy 1"] == "pass"
    assert "Removed" not in markdown


@pytest.mark.parametrize(
    "current_case",
    [make_case("new", "0 b"), make_case("new", "0 a", one_of="ok")],
    ids=["different prompt", "different checks"],
)
def test_case_with_different_prompt_or_checks_is_not_a_rename(project, current_case):
    write_edited_cases(project, [make_case("old", "0 a")], [current_case])

    process = project.run_gate(*BASELINE_FLAGS)

    assert process.returncode == 1
    assert "Removed: old." in process.stdout


@pytest.mark.parametrize(
    ("baseline_prompt", "current_prompt", "exit_code"),
    [("0", "0 coupon", 1), ("0 rival", "0 rival coupon", 1), ("0 coupon", "0 coupon too", 0)],
)
def test_already_failing_case_blocks_on_new_negative_check_failure(
    project, baseline_prompt, current_prompt, exit_code
):
    checks = {"must_contain": "ok", "must_not_contain": ["rival", "coupon"]}
    write_edited_cases(
        project,
        [make_case("x", baseline_prompt, **checks)],
        [make_case("x", current_prompt, **checks)],
    )

    result = project.run_json(*BASELINE_FLAGS)

    assert result["exit"] == exit_code
    assert get_statuses(result)["x"] == ("regressed" if exit_code else "fail")


@pytest.mark.parametrize(
    ("flags", "request_count"),
    [  # The 18 current cases are sent, and the baselines of the 2 that fail.
        (["--runs", 1], 18 + 2),
        (["--if-changed"], 18 * FIRST_RERUN_TOTAL + 2 * DEFAULT_RUNS),
    ],
    ids=["one run", "default runs"],
)
def test_deterministic_low_pass_rate_is_conclusive_early(project, server, flags, request_count):
    project.write_cases(*make_labeled_cases(18, failing_count=2, version="old"))
    project.commit_all()
    project.write_cases(*make_labeled_cases(18, failing_count=2, version="new"))

    result = project.run_json(*BASELINE_FLAGS, *flags)

    assert result["exit"] == 1
    assert len(server.requests) == request_count


@pytest.mark.parametrize("threshold", [0.5, 0.9])
def test_single_run_marks_regression_without_reruns(project, server, threshold):
    case_count, failing_count = 18, 3
    project.write_cases(*make_labeled_cases(case_count, failing_count - 1, "old"))
    project.commit_all()
    project.write_cases(*make_labeled_cases(case_count, failing_count, "new"))

    result = project.run_json(*BASELINE_FLAGS, "--runs", 1, "--min-pass", threshold)

    assert result["exit"] == 1
    assert len(server.requests) == case_count + failing_count
    statuses = get_statuses(result)
    assert [statuses[case_id] for case_id in "0123"] == ["fail", "fail", "regressed", "pass"]


def test_case_whose_prompt_and_check_both_changed_is_not_marked_fixed(project):
    write_edited_cases(
        project,
        [make_case("x", "1 30", must_contain=30)],
        [make_case("x", "1 14", must_contain=14)],
    )

    markdown = project.run_gate(*BASELINE_FLAGS, "--show").stdout
    result = project.run_json(*BASELINE_FLAGS)

    assert "FIXED" not in markdown
    assert re.search(r"\| x .* 0/3 .*checks changed", markdown)
    assert "the checks changed in x" in result["verdict"]


def test_reruns_with_one_job_are_grouped_by_revision_and_stored(project, server):
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", "0")])

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    rerun_count = FIRST_RERUN_TOTAL - DEFAULT_RUNS
    rerun_prompts = [request.prompt for request in server.requests[-2 * rerun_count :]]
    assert rerun_prompts == ["0"] * rerun_count + ["1"] * rerun_count
    assert (project.path / result["run"] / "baseline/x-5.json").exists()

    replay_result = project.run_json(
        *BASELINE_FLAGS, "--replay", result["run"], env=NO_ENDPOINT_ENV
    )

    assert replay_result["cases"] == result["cases"]


def test_replay_with_show_passes_without_stored_baseline_replies(project):
    write_edited_cases(project, [make_case("x", "1 a")], [make_case("x", "1 b")])
    run_directory = project.run_json(*BASELINE_FLAGS)["run"]

    result = project.run_json(*BASELINE_FLAGS, "--replay", run_directory, "--show")

    assert result["ok"]


def test_one_failing_grade_is_not_reused_for_reruns(project, server):
    judge_handler = respond_in_sequence(
        *(json.dumps({"reason": "", "pass": passed}) for passed in (False, True))
    )
    server.handler = lambda request: (
        judge_handler(request) if is_judge_request(request) else request.prompt
    )
    write_edited_cases(
        project, [make_case("x", "old", judge="Kind.")], [make_case("x", "new", judge="Kind.")]
    )

    result = project.run_json(*BASELINE_FLAGS)
    replay_result = project.run_json(*BASELINE_FLAGS, "--replay", result["run"])

    assert result["ok"]
    assert get_statuses(result)["x"] == "worse"
    assert replay_result["cases"] == result["cases"]


def test_conclusive_low_pass_rate_prevents_reruns(project, server):
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", "0")])

    result = project.run_json(*BASELINE_FLAGS, "--only", "x")

    assert get_statuses(result) == {"x": "fail"}
    assert len(server.requests) == 2 * DEFAULT_RUNS  # both revisions


def test_current_checks_apply_to_both_revisions(project):
    write_edited_cases(
        project, [make_case("x", "1 a")], [make_case("x", "1 b", must_contain="tighter")]
    )

    case_result = project.run_json(*BASELINE_FLAGS)["cases"][-1]

    assert case_result["status"] == "fail"
    assert case_result["blocks"] is True
    assert case_result["before"]["passed"] == 0


@pytest.mark.parametrize("prompt", ["0", ALWAYS_400])
def test_xfail_case_is_reported_and_does_not_block(project, server, prompt):
    write_edited_cases(
        project, [make_case("x", "1")], [make_case("x", prompt, one_of="ok", xfail="known bug")]
    )

    process = project.run_gate(*BASELINE_FLAGS, "--min-pass", 1)

    assert process.returncode == 0
    assert len(server.requests) == UNCHANGED_RUN_COUNT + DEFAULT_RUNS
    assert "3 XFAIL" in process.stdout
    assert "known bug" in process.stdout
    assert f"({UNCHANGED_RUN_COUNT}/{UNCHANGED_RUN_COUNT})" in process.stdout


def test_session_without_replies_has_no_verdict_even_if_all_cases_are_xfail(project):
    project.write_cases(make_case("x", ALWAYS_502, one_of="ok", xfail=True))

    result = project.run_json()

    assert result["exit"] == 2


def test_improved_suite_with_old_failures_passes_until_a_case_regresses(project, server):
    case_count, failing_count = 100, 15
    project.write_cases(*make_labeled_cases(case_count, failing_count=20, version="old"))
    project.commit_all()
    improved_cases = make_labeled_cases(case_count, failing_count, "new")
    project.write_cases(*improved_cases)

    process = project.run_gate(*BASELINE_FLAGS, "--min-pass", 0.8)

    assert process.returncode == 0
    assert len(server.requests) == (case_count + failing_count) * DEFAULT_RUNS
    assert "pass rate: 85.00% (255/300)" in process.stdout

    project.write_cases(*improved_cases[:-1], make_case(99, "0"))

    process = project.run_gate(*BASELINE_FLAGS, "--min-pass", 0.8)

    assert process.returncode == 1
    assert process.stdout.split("Reply to ")[1].startswith("99")


def test_baseline_without_cases_applies_only_threshold(project, server):
    case_count = 100
    project.commit_all()
    project.write_cases(*make_labeled_cases(case_count, failing_count=20, version="new"))

    result = project.run_json(*BASELINE_FLAGS, "--min-pass", 0.8)

    assert result["ok"]
    assert len(server.requests) == case_count * DEFAULT_RUNS

    default_threshold_result = project.run_json(*BASELINE_FLAGS)

    assert not default_threshold_result["ok"]


def test_pass_rate_excludes_xfail_cases(project):
    project.write_cases(make_case("a", "1"), *make_xfail_cases(2))

    process = project.run_gate()

    assert "(3/3) tokens: 90" in process.stdout  # 9 calls of 10 tokens


@pytest.mark.parametrize(
    ("pattern", "exit_code", "expected_message"),
    [
        (FAILS_TWICE, 0, "meets 90% (93.33% with reruns"),
        ("001", 1, "(16/48 with reruns)"),
    ],
    ids=["recovers", "stays low"],
)
def test_low_pass_rate_is_rerun_only_with_baseline(project, pattern, exit_code, expected_message):
    project.write_cases(*make_cases(4), make_case("x", pattern))
    project.commit_all()

    process = project.run_gate(*BASELINE_FLAGS, "--jobs", 1)

    assert process.returncode == exit_code
    assert expected_message in process.stdout
    assert "(13/15)" in process.stdout

    project.write_cases(*make_cases(4), make_case("x", f"{pattern} again"))

    result_without_baseline = project.run_json("--jobs", 1)

    assert result_without_baseline["exit"] == 1


@pytest.mark.parametrize(("improved_count", "exit_code"), [(0, 1), (8, 0)])
def test_suite_regression_blocks_unless_other_cases_improved(project, improved_count, exit_code):
    case_count, flaky_count = 40, 10
    baseline_patterns = ["1"] * (case_count - improved_count) + [FAILS_ONCE] * improved_count
    current_patterns = [FAILS_ONCE] * flaky_count + ["1"] * (case_count - flaky_count)
    project.write_cases(*make_pattern_cases(baseline_patterns))
    project.commit_all()
    project.write_cases(*make_pattern_cases(current_patterns, " new"))

    process = project.run_gate(*BASELINE_FLAGS)

    assert process.returncode == exit_code
    assert ("the suite as a whole regressed" in process.stdout) == bool(exit_code)


@pytest.mark.parametrize(
    ("case_count", "prompt", "exit_code", "expected_message"),
    [
        (100, "1 b", 0, "Unchanged cases skipped: 99."),
        (100, "011 b", 0, "meets 90% (99.67% with reruns and skipped cases)"),
        (2, "001 b", 1, "the pass rate is below 90%"),
    ],
    ids=["passes", "flaky in large suite", "flaky in small suite"],
)
def test_if_changed_sends_only_changed_cases(
    project, server, case_count, prompt, exit_code, expected_message
):
    unchanged_cases = make_cases(case_count - 1)
    project.write_cases(*unchanged_cases, make_case("x", prompt.replace("b", "a")))
    project.commit_all()
    project.write_cases(*unchanged_cases, make_case("x", prompt))

    dry_run_result = project.run_json(*BASELINE_FLAGS, "--if-changed", "--dry-run")
    process = project.run_gate(*BASELINE_FLAGS, "--if-changed")

    assert dry_run_result["calls"] == DEFAULT_RUNS
    assert process.returncode == exit_code
    assert expected_message in process.stdout
    revision_count = 1 if prompt == "1 b" else 2  # the baseline is sent only after a failure
    assert len(server.requests) == revision_count * DEFAULT_RUNS


def test_report_lists_regressed_fixed_new_and_removed_cases(project):
    invalid_case = {"id": "old", "prompt": "1", "typo": 1}
    write_edited_cases(
        project,
        [make_case("broke", "1 a"), make_case("repaired", "0 a"), make_case("gone"), invalid_case],
        [make_case("broke", "0 b"), make_case("repaired", "1 b"), make_case("old", "1")],
    )

    markdown = project.run_gate(*BASELINE_FLAGS, "--show").stdout

    lines = [" ".join(line.split()) for line in markdown.splitlines()]
    assert "| case | passed | runs | before | why |" in lines
    assert "| c0 | 3 | 3 | same request | |" in lines
    assert "| broke | 0 | 3 REGRESSED | 6/6 | `missing:ok` (0/6 with reruns) |" in lines
    assert "| repaired | 3 | 3 FIXED | 0/3 | |" in lines
    assert "| old | 3 | 3 NEW | new | |" in lines
    assert "Failed: broke regressed." in lines
    assert "Removed: gone." in lines
    assert "counts as new: `cases/a.jsonl:43: unknown key" in markdown
    assert f"`HEAD ({project.run_git('rev-parse', 'HEAD')[:7]})`" in markdown
    assert "before:\n```\nok to 1 a\n```\nand after:\n```\nno to 0 b\n```" in markdown


def test_stored_baseline_replies_mark_case_fixed_without_requests(project, server):
    project.write_cases(make_case("x", "0"))
    project.commit_all()
    project.run_gate()
    project.write_cases(make_case("x", "1"))

    result = project.run_json(*BASELINE_FLAGS)

    assert get_statuses(result) == {"x": "fixed"}
    assert len(server.requests) == 2 * DEFAULT_RUNS  # the current case of each session


def test_model_flag_with_baseline_compares_two_models(project, server):
    server.handler = lambda request: "ok" if request.body["model"] == "m" else "no"
    write_edited_cases(project, [make_case("x")], [make_case("x")])
    flags = [*BASELINE_FLAGS, "--model", "other", "--only", "x", "--min-pass", 0, "--if-changed"]

    result = project.run_json(*flags)
    replay_result = project.run_json(*flags, "--replay", result["run"])

    assert get_statuses(result) == {"x": "regressed"}
    assert replay_result["cases"] == result["cases"]


def test_failing_case_blocks_when_baseline_model_is_retired(project, server):
    server.handler = fail_baseline_model(make_error(404), lambda request: "no")
    write_edited_cases(project, [make_case("x")], [make_case("x")])

    result = project.run_json(*BASELINE_FLAGS, "--only", "x", "--model", "new")

    assert result["exit"] == 1
    assert result["cases"][0]["reasons"] == ["missing:ok"]


@pytest.mark.parametrize("status_code", [400, 403, 404])
def test_replacing_retired_model_passes_and_lists_rejected_cases(
    project, server, pattern_handler, status_code
):
    server.handler = fail_baseline_model(make_error(status_code, "Retired"), pattern_handler)
    project.write_cases(*make_pattern_cases([FAILS_ONCE_IN_43] * 20))
    project.commit_all()

    process = project.run_gate(*BASELINE_FLAGS, "--model", "new", "--min-pass", 0.6)

    assert process.returncode == 0
    assert "Aborted" not in process.stdout
    assert re.search("rejects the baseline request: 0, 1, .* 10 more", process.stdout)


def test_rejection_of_both_revisions_gives_no_verdict(project, server, pattern_handler):
    def reject_after_first_runs(request):
        if len(server.requests) <= DEFAULT_RUNS:
            return pattern_handler(request)
        return make_error(400, "Spent")

    server.handler = reject_after_first_runs
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", FAILS_ONCE_IN_43)])

    result = project.run_json(*BASELINE_FLAGS, "--only", "x", "--min-pass", 0)

    assert result["exit"] == 2


def test_current_judge_model_grades_both_revisions(project, server):
    judge_reply = '{"reason": "", "pass": true}'
    server.handler = lambda request: judge_reply if is_judge_request(request) else str(request.body)
    write_edited_cases(
        project,
        [make_case("x", params={"model": "old"}, judge="Kind.")],
        [make_case("x", params={"model": "new"}, judge="Kind.")],
    )

    project.run_json(*BASELINE_FLAGS, "--only", "x", "--show", env={"MC_MODEL": None})

    judge_requests = filter(is_judge_request, server.requests)
    assert [request.body["model"] for request in judge_requests] == ["new", "new"]


def test_overloaded_baseline_is_retried_and_regression_is_detected(
    project, server, pattern_handler
):
    overload_errors = iter([make_error(498)] * DEFAULT_RUNS)

    def handle_request(request):
        if request.prompt == "1" and (error := next(overload_errors, None)):
            return error
        return pattern_handler(request)

    server.handler = handle_request
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", "01")])

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert get_statuses(result)["x"] == "regressed"


def test_retired_baseline_model_does_not_abort_session_with_reused_replies(
    project, server, pattern_handler
):
    server.handler = fail_baseline_model(make_error(404), pattern_handler)
    project.write_cases(*make_pattern_cases([FAILS_ONCE_IN_43] * 20))
    project.commit_all()
    flags = ("--model", "new", "--min-pass", 0.6, "--reuse")
    assert project.run_json(*flags)["ok"]

    result = project.run_json(*BASELINE_FLAGS, *flags)

    assert result["ok"]


@pytest.mark.parametrize("seed", range(4))
def test_replay_matches_live_exit_code_despite_random_errors(project, server, seed):
    rng = random.Random(seed)
    case_count = 6
    error_probability, fatal_error_probability, judge_pass_probability = 0.03, 0.3, 0.8

    def handle_request(request):
        if len(server.requests) > case_count * DEFAULT_RUNS and rng.random() < error_probability:
            return make_error(402) if rng.random() < fatal_error_probability else CACHE_HIT_RESPONSE
        if is_judge_request(request):
            return json.dumps({"reason": "", "pass": rng.random() < judge_pass_probability})
        return "ok" if rng.random() < float(request.prompt.split()[0]) else "no"

    def make_judged_cases(pass_probability):
        return [
            make_case(index, f"{pass_probability} {index}", must_contain="ok", judge="Kind.")
            for index in range(case_count)
        ]

    server.handler = handle_request
    project.write_cases(*make_judged_cases(0.99))
    project.commit_all()
    common_flags = [*BASELINE_FLAGS, "--min-pass", 0.6, "--jobs", 1]
    for pass_probability, extra_flags in [(0.9, []), (0.8, ["--show"]), (0.7, [])]:
        project.write_cases(*make_judged_cases(pass_probability))
        server.pop_requests()
        flags = [*common_flags, "--out", pass_probability, *extra_flags]

        live_result = project.run_json(*flags)
        replay_result = project.run_json(*flags, "--replay", live_result["run"])

        assert replay_result["exit"] == live_result["exit"]


def test_rejected_rerun_gives_no_verdict_live_and_in_replay(project, server, pattern_handler):
    run_indexes = itertools.count()
    rejected_index = DEFAULT_RUNS + 1  # the second rerun

    def handle_request(request):
        if request.prompt == "01" and next(run_indexes) == rejected_index:
            return make_error(400)
        return pattern_handler(request)

    server.handler = handle_request
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", "01")])

    live_result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)
    replay_result = project.run_json(*BASELINE_FLAGS, "--replay", live_result["run"])

    assert live_result["exit"] == 2
    assert replay_result["exit"] == 2


def test_error_in_baseline_sent_only_for_show_does_not_affect_verdict(project):
    write_edited_cases(project, [make_case("x", ALWAYS_502)], [make_case("x", "1")])

    result = project.run_json(*BASELINE_FLAGS, "--show")

    assert result["ok"]


def test_significant_regression_blocks_despite_unanswered_baseline_runs(project):
    """The 7 runs with a reply in both revisions are significant, and the other 5 are excluded."""
    write_edited_cases(
        project, [make_case("x", "1" * 7 + "u" * 5)], [make_case("x", "0" * 7 + "1" * 5)]
    )

    result = project.run_json(*BASELINE_FLAGS, "--runs", 12, "--jobs", 1)

    assert result["exit"] == 1
    assert get_statuses(result)["x"] == "regressed"


@pytest.mark.parametrize(
    ("baseline_prompt", "request_count"),
    [("1", 2 * FIRST_RERUN_TOTAL), ("01111", 2 * 5)],  # both revisions
    ids=["drop of a fifth", "no drop"],
)
def test_drop_of_one_fifth_triggers_reruns(project, server, baseline_prompt, request_count):
    project.write_cases(make_case("x", baseline_prompt))
    project.commit_all()
    project.write_cases(make_case("x", "011111 new"))

    result = project.run_json(*BASELINE_FLAGS, "--runs", 5, "--min-pass", 0, "--jobs", 1)

    assert result["ok"]
    assert len(server.requests) == request_count


@pytest.mark.parametrize("baseline_prompt", [None, ALWAYS_400])
def test_case_without_baseline_replies_is_not_a_candidate(project, baseline_prompt):
    """If y were a candidate, it would halve the significance level, and x would not regress."""
    baseline_cases = [make_case("x", "1")]
    if baseline_prompt:
        baseline_cases.append(make_case("y", baseline_prompt))
    current_cases = [make_case("x", FAILS_FIVE_TIMES), make_case("y", FAILS_ONCE_IN_43)]
    write_edited_cases(project, baseline_cases, current_cases)

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert get_statuses(result)["x"] == "regressed"


@pytest.mark.parametrize(
    ("case_count", "run_count", "request_count"),
    [(100, 5, 100 * 5), (99, 5, 99 * FIRST_RERUN_TOTAL), (1, 3, MAX_RUNS)],
    ids=["500 runs in total", "just under 500 runs", "48 runs per case"],
)
def test_pass_rate_just_below_threshold_is_conclusive_at_run_limit(
    project, server, case_count, run_count, request_count
):
    flaky_count = 52  # just over 10% of 500 runs fail
    if case_count == 1:
        project.write_cases(make_case(0, "01111111"))
    else:
        patterns = ["011111"] * flaky_count + ["1"] * (case_count - flaky_count)
        project.write_cases(*make_pattern_cases(patterns))
    project.commit_all()
    job_count = 1 if case_count == 1 else 8

    result = project.run_json(*BASELINE_FLAGS, "--runs", run_count, "--jobs", job_count)

    assert len(server.requests) == request_count
    assert result["ok"] == (case_count == 99)  # only this suite meets the threshold after reruns


def test_low_pass_rate_at_max_runs_fails_despite_unanswered_call(project):
    last_run_unanswered = "1" * (MAX_RUNS - 1) + "u"
    project.write_cases(make_case("x", "0" + "1110" * 12), make_case("y", last_run_unanswered))
    project.commit_all()

    result = project.run_json(*BASELINE_FLAGS, "--jobs", 1)

    assert result["exit"] == 1
    assert result["unanswered"] == 1


def test_reruns_of_one_case_do_not_raise_pass_rate(project):
    """Reruns count only if every case has them, because a missing run would count as passed."""
    project.write_cases(make_case("a", "1 a"), make_case("b", "0"))
    project.commit_all()
    project.write_cases(make_case("a", FAILS_TWICE), make_case("b", "0"))

    result = project.run_json(*BASELINE_FLAGS, "--min-pass", 0.6, "--jobs", 1)

    assert "below 60%" in result["verdict"]


def test_suite_below_threshold_is_not_also_reported_as_regressed(project):
    """Only the baselines of failing cases are sent, so improvements in other cases are unknown."""
    project.write_cases(*make_pattern_cases(["1"] * 10))
    project.commit_all()
    project.write_cases(*make_pattern_cases(["011"] * 10))

    result = project.run_json(*BASELINE_FLAGS)

    assert result["verdict"] == "Failed: the pass rate is below 90%."


@pytest.mark.parametrize(("run_count", "expected_status"), [(1, "regressed"), (2, "fail")])
def test_inconclusive_drop_is_marked_regressed_only_if_reruns_are_disabled(
    project, run_count, expected_status
):
    write_edited_cases(project, [make_case("x", "1")], [make_case("x", "0")])

    result = project.run_json(*BASELINE_FLAGS, "--only", "x", "--runs", run_count)

    assert get_statuses(result) == {"x": expected_status}


def test_passing_case_with_rejected_baseline_is_not_rerun(project, server):
    # The 6 flaky cases suggest a suite regression, so every baseline is sent, including that of x.
    baseline_patterns = ["1"] * 39 + ["0"]
    current_patterns = [FAILS_ONCE] * 6 + ["1"] * 34
    project.write_cases(*make_pattern_cases(baseline_patterns), make_case("x", ALWAYS_400))
    project.commit_all()
    project.write_cases(*make_pattern_cases(current_patterns, " new"), make_case("x", "1"))

    result = project.run_json(*BASELINE_FLAGS)

    assert get_statuses(result)["x"] == "new"
    assert sum(request.prompt == "1" for request in server.requests) == DEFAULT_RUNS
