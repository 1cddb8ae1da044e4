"""The `snapshot` check: updating snapshots and detecting drift."""

import pytest

from project import make_case
from server import make_error, make_tool_call


def test_missing_snapshot_is_rejected_before_any_request(project, server):
    project.write_cases(make_case(snapshot=True))

    result = project.run_json()

    assert "--update-snapshots" in result["error"]
    assert not server.requests


def test_updated_snapshot_passes_until_reply_changes(project, server):
    project.write_cases(make_case(prompt="one  \ntwo", snapshot=True))

    update_process = project.run_gate("--update-snapshots")

    assert update_process.returncode == 0
    assert project.read_file("cases/snapshots/a.txt") == "one\ntwo\n"

    unchanged_process = project.run_gate()

    assert unchanged_process.returncode == 0

    server.handler = lambda request: "one\nthree"
    changed_process = project.run_gate()

    assert changed_process.returncode == 1
    assert "`drift`" in changed_process.stdout
    assert "one\nthree" in changed_process.stdout


@pytest.mark.parametrize(
    "responses",
    [["ok", "ok", "ok too"], ["no"] * 3, ["ok", "ok", make_error(400)]],
    ids=["replies differ", "replies fail another check", "one request is rejected"],
)
def test_snapshot_is_not_updated_unless_all_runs_are_equal_and_pass(project, server, responses):
    remaining_responses = list(responses)
    server.handler = lambda request: remaining_responses.pop()
    project.write_file("cases/snapshots/a.txt", "old")
    project.write_cases(make_case(snapshot=True, must_contain="ok"))

    process = project.run_gate("--update-snapshots")

    assert process.returncode != 0
    assert "was not written" in process.stderr
    assert project.read_file("cases/snapshots/a.txt") == "old"


TOOL_CALL_SNAPSHOT = 'tool call: {"name": "f", "arguments": {"a": 1, "b": 2}}'


@pytest.mark.parametrize(
    ("snapshot", "response", "other_checks", "expects_drift"),
    [
        ('{"a": 1, "b": [2.0]}', '{\n  "b": [2], "a": 1\n}', {"json": True}, False),
        ('```json\n{"a": 1}\n```', '{"a":1}', {"json": "fenced"}, False),
        ('{"a": 1}', '{"a": true}', {"json": True}, True),
        ("[1, 2]", "[2, 1]", {"json": True}, True),
        ('{"a": 1}', '{"a":1}', {}, True),
        (TOOL_CALL_SNAPSHOT, make_tool_call("f", '{"b":2,"a":1}'), {}, False),
        (TOOL_CALL_SNAPSHOT, make_tool_call("f", '{"b":1,"a":2}'), {}, True),
        ("[THINK]Hm[/THINK]Yes", "[THINK]Hm[/THINK]Yes", {}, False),
        ("[THINK]Hm[/THINK]Yes", "[THINK]Hm[/THINK]No", {}, True),
        ("Open with <think> and go on.", "Open with <think> and go on.", {}, False),
        ("Open with <think> and go on.", "Open with", {}, True),
        ("Write <think>a</think> first.", "Write  first.", {}, True),
        ("End with </think> and stop.", "and stop.", {}, True),
    ],
)
def test_drift_ignores_only_json_formatting_and_leading_reasoning(
    project, server, snapshot, response, other_checks, expects_drift
):
    server.handler = lambda request: response
    project.write_file("cases/snapshots/a.txt", snapshot)
    project.write_cases(make_case(snapshot=True, **other_checks))

    result = project.run_json()

    assert result["cases"][0]["reasons"] == (["drift"] if expects_drift else [])


def test_update_writes_only_cases_with_snapshot_check(project, server):
    server.handler = lambda request: make_tool_call("f", '{"place": "café"}')
    project.write_cases(make_case(snapshot=True), make_case("b", tool_call={"name": "f"}))

    process = project.run_gate("--update-snapshots")

    assert process.stderr == "gate: cases/snapshots/a.txt was written\n"
    assert '"café"' in project.read_file("cases/snapshots/a.txt")


def test_snapshot_is_not_written_if_judge_fails_reply(project, server):
    failing_grade = '{"reason": "", "pass": false}'
    # Only the judge's prompt is JSON.
    server.handler = lambda request: failing_grade if "{" in request.prompt else "ok"
    project.write_cases(make_case(snapshot=True, judge="Kind."))

    process = project.run_gate("--update-snapshots")

    assert process.returncode == 1
    assert "was not written" in process.stderr


def test_reply_with_two_reasoning_blocks_matches_its_own_snapshot(project):
    project.write_cases(
        make_case(prompt="<thinking>a</thinking><reasoning>b</reasoning>c", snapshot=True)
    )

    update_result = project.run_json("--update-snapshots")
    check_result = project.run_json()

    assert update_result["ok"]
    assert check_result["ok"]


def test_uppercase_and_long_ids_have_stable_snapshot_file_names(project):
    """Users commit these files, so a change to the names would break their snapshots."""
    project.write_cases(*(make_case(case_id, snapshot=True) for case_id in ("a", "A", "x y" * 20)))

    project.run_gate("--update-snapshots")

    file_stems = {path.stem for path in project.path.glob("cases/snapshots/*")}
    # The long ID is truncated to 40 characters. The suffix after "~" is a digest of the ID.
    assert file_stems == {"a", "A~559aead08264", "x_y" * 13 + "x~dc8da17a2ff5"}
