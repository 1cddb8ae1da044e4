"""Loading the baseline revision, and detecting which cases differ from it."""

import json

import pytest

from project import NO_ENDPOINT_ENV, get_statuses, make_case, make_cases, write_edited_cases

BASELINE_FLAGS = ("--baseline", "HEAD")
UNCHANGED_CASE_COUNT = 39  # added to both revisions by write_edited_cases
MAX_ERROR_LENGTH = 600


def test_invalid_json_in_baseline_is_reported_with_location(project):
    project.write_file("cases/a.jsonl", "{oops")
    project.commit_all()
    project.write_cases(make_case())

    process = project.run_gate(*BASELINE_FLAGS)

    assert "cases/a.jsonl:1: invalid JSON" in process.stdout


def test_empty_tree_as_baseline_marks_every_case_new(project):
    write_edited_cases(project, [], [])
    empty_tree_id = project.run_git("hash-object", "-t", "tree", "/dev/null")

    result = project.run_json("--baseline", empty_tree_id)

    assert set(get_statuses(result).values()) == {"new"}


CASE_WITH_FILES = make_case(
    "x", prompt_file="p.txt", schema="s.json", snapshot=True, fields={"a": 1}, xfail=True
)


@pytest.mark.parametrize(
    ("edited_keys", "edited_files", "is_changed"),
    [
        ({}, {}, False),
        ({"note": "hi", "xfail": "why"}, {"p.txt": "P\r\n", "s.json": "{ }"}, False),
        ({}, {"p.txt": "Q"}, True),
        ({}, {"s.json": '{"type": "object"}'}, True),
        ({}, {"snapshots/x.txt": "new"}, True),
        ({"fields": {"a": True}}, {}, True),
        ({"params": {"seed": 1}}, {}, True),
        ({"xfail": False}, {}, True),
    ],
)
def test_if_changed_detects_only_changes_to_request_or_checks(
    project, edited_keys, edited_files, is_changed
):
    for name, text in {"p.txt": "P", "s.json": "{}", "snapshots/x.txt": "old"}.items():
        project.write_file(f"cases/{name}", text)
    write_edited_cases(project, [CASE_WITH_FILES], [{**CASE_WITH_FILES, **edited_keys}])
    for name, text in edited_files.items():
        project.write_file(f"cases/{name}", text)

    # Without an endpoint, the gate fails if and only if it has a request to send.
    process = project.run_gate(*BASELINE_FLAGS, "--if-changed", env=NO_ENDPOINT_ENV)

    assert bool(process.returncode) == is_changed
    assert ("set MC_BASE_URL" in process.stderr) == is_changed
    assert ("no request or check changed" in process.stdout) != is_changed


@pytest.mark.parametrize(
    ("baseline_text", "baseline_has_cases"),
    [("", False), ("{oops", True), (json.dumps(make_case("b")), True)],
    ids=["empty file", "invalid case", "different case"],
)
def test_new_failing_case_blocks_only_if_baseline_has_cases(
    project, baseline_text, baseline_has_cases
):
    project.write_file("cases/a.jsonl", baseline_text)
    project.commit_all()
    project.write_cases(*make_cases(19), make_case("failing", "no"))

    process = project.run_gate(*BASELINE_FLAGS, "--runs", 1)

    assert process.returncode == (1 if baseline_has_cases else 0)
    assert ("only --min-pass" in process.stdout) != baseline_has_cases
    assert "Unchanged cases skipped" not in process.stdout


def test_case_file_missing_from_revision_prints_warning(project):
    project.write_cases(make_case())
    project.commit_all()
    project.write_cases(make_case("b"), name="cases/b.jsonl")
    project.write_file("cases/notes.txt", "")

    process = project.run_gate("--rev", "HEAD")

    (warning,) = process.stderr.splitlines()
    assert warning.startswith("gate: cases/b.jsonl is not in HEAD")


def test_revision_without_cases_passes_only_if_it_predates_them(project):
    first_commit = project.commit_all()
    if_changed_flags = ("--if-changed", "--baseline", first_commit)

    assert project.run_json("--rev", first_commit, *if_changed_flags)["exit"] == 2

    project.write_cases(make_case())
    project.commit_all()

    assert project.run_json("--rev", first_commit, *if_changed_flags)["ok"]
    assert project.run_json("--rev", first_commit)["exit"] == 2
    assert project.run_json("--rev", first_commit, "--if-changed", *BASELINE_FLAGS)["exit"] == 2

    project.write_cases()

    assert project.run_json(*if_changed_flags)["exit"] == 2


def test_baseline_uses_model_flag_if_no_other_model_is_set(project):
    write_edited_cases(project, [], [])

    result = project.run_json(
        *BASELINE_FLAGS, "--if-changed", "--model", "new", env={"MC_MODEL": None}
    )

    assert len(result["unchanged"]) == UNCHANGED_CASE_COUNT


def test_long_error_message_is_truncated(project):
    project.write_cases(make_case(prompt_file="a/" * 400, json=True))

    result = project.run_json()

    assert len(result["error"]) == MAX_ERROR_LENGTH
