"""What earlier releases stored still replays with the same verdict."""

import shutil

import pytest

from project import API_KEY, NO_ENDPOINT_ENV, ROOT, get_statuses

# Each directory in stored/ holds the cases, snapshots and run directory that one release wrote
# against a mock endpoint, with these flags, after the edit in RELEASE_EDITS. Never regenerate them.
REPLAY_FLAGS = ("--baseline", "HEAD", "--min-pass", 0.7, "--replay", "run")
RELEASE_EDITS = {  # release: (file name, baseline text, current text)
    "0.1.0": ("cases/bot.jsonl", '"days": 30', '"days": 14'),
    "0.2.0": ("cases/policy.md", "30 days", "14 days"),
    "0.3.0": ("cases/policy.md", "30 days", "14 days"),
    "0.4.0": ("cases/policy.prompt", "30 days", "14 days"),
}
# The same for every release: of 4 cases with 3 runs each, only "refund" fails.
EXPECTED_TOTALS = {"exit": 1, "passed": 9, "total": 12, "unanswered": 0}


def restore_release(project, release):
    """Copy stored/`release` into `project`, with the baseline committed and the edit applied."""
    shutil.copytree(ROOT / "tests/stored" / release, project.path, dirs_exist_ok=True)
    file_name, baseline_text, current_text = RELEASE_EDITS[release]
    current_content = project.read_file(file_name)
    project.write_file(file_name, current_content.replace(current_text, baseline_text))
    project.commit_all()
    project.write_file(file_name, current_content)


def get_totals(result):
    return {key: result[key] for key in EXPECTED_TOTALS}


def test_run_directory_from_0_1_0_replays_with_same_verdict(project):
    recorded_tokens = 274
    # The regression is now conclusive with two fewer runs each of the baseline and current case.
    unused_tokens = 40
    restore_release(project, "0.1.0")

    result = project.run_json(*REPLAY_FLAGS, env=NO_ENDPOINT_ENV)

    passing_statuses = dict.fromkeys(["judged", "ticket", "tool call"], "pass")
    assert get_statuses(result) == {"refund": "regressed", **passing_statuses}
    assert get_totals(result) == EXPECTED_TOTALS
    assert result["tokens"] == recorded_tokens - unused_tokens


def test_run_directory_from_0_2_0_replays_with_same_verdict(project):
    """Cover a format string, file://, an image, a list of judge checks and reruns."""
    recorded_tokens = 370
    restore_release(project, "0.2.0")

    result = project.run_json(*REPLAY_FLAGS, env=NO_ENDPOINT_ENV)

    passing_statuses = dict.fromkeys(["ticket", "photo", "tool call"], "pass")
    assert get_statuses(result) == {"refund": "regressed", **passing_statuses}
    assert get_totals(result) == EXPECTED_TOTALS
    assert result["tokens"] == recorded_tokens
    assert result["reused"] == len(list(project.path.glob("run/**/*.json")))


def test_run_directory_from_0_3_0_replays_with_same_verdict_only_if_key_is_set(project):
    """Cover a reply, of the case "echo", that was stored with API_KEY redacted."""
    recorded_tokens = 220
    restore_release(project, "0.3.0")

    result = project.run_json(*REPLAY_FLAGS, env={**NO_ENDPOINT_ENV, "MC_API_KEY": API_KEY})
    result_without_key = project.run_json(*REPLAY_FLAGS, env=NO_ENDPOINT_ENV)

    passing_statuses = dict.fromkeys(["echo", "ticket", "judged"], "pass")
    assert get_statuses(result) == {"refund": "regressed", **passing_statuses}
    assert get_totals(result) == EXPECTED_TOTALS
    assert result["tokens"] == recorded_tokens
    assert get_statuses(result_without_key)["echo"] == "error"


def test_run_directory_from_0_4_0_replays_with_same_verdict(project):
    """Cover front matter, a tool definition, an image stored in full, and both graded checks."""
    recorded_tokens = 230
    restore_release(project, "0.4.0")

    result = project.run_json(*REPLAY_FLAGS, env={**NO_ENDPOINT_ENV, "MC_API_KEY": API_KEY})

    passing_statuses = dict.fromkeys(["echo", "photo", "tool call"], "pass")
    assert get_statuses(result) == {"refund": "regressed", **passing_statuses}
    assert get_totals(result) == EXPECTED_TOTALS
    assert result["tokens"] == recorded_tokens


@pytest.mark.parametrize(
    "deleted_glob", ["refund-4.json", "baseline/refund-4.json", "judge/*-8.json"]
)
def test_replay_with_missing_rerun_record_does_not_pass(project, deleted_glob):
    restore_release(project, "0.2.0")
    for path in project.path.glob(f"run/{deleted_glob}"):
        path.unlink()

    result = project.run_json(*REPLAY_FLAGS)

    assert result["exit"] in (1, 2)
    assert result["unanswered"]
