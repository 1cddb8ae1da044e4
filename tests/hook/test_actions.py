"""The GitHub Actions workflow in the manual."""

import os
import re

import pytest
import yaml

from pages import get_sample
from project import make_cases
from pushes import MAKE_COMMAND, regenerate_cases
from tools import require_tool


def run_workflow(repo, event="pull_request", **env):
    """Run the workflow's steps after the checkout, with GitHub's bash options, until one fails.

    Return the process of the last step that ran, and the job summary.
    """
    job = yaml.safe_load(get_sample("yaml", "jobs:"))["jobs"]["gate"]
    summary_path = repo.write_file("../summary", "")
    step_env = {
        "GITHUB_EVENT_NAME": event,
        "GITHUB_STEP_SUMMARY": summary_path,
        "MAKE_CASES": MAKE_COMMAND,
        "RUNNER_TEMP": summary_path.parent,
        **env,
    }
    for step in job["steps"][1:]:
        process = repo.run_command("bash", "-eo", "pipefail", "-c", step["run"], env=step_env)
        if process.returncode:
            break
    return process, summary_path.read_text()


def merge_pull_request(repo, apply_edit):
    """Commit `apply_edit()` on a branch, add cases on main, then merge the branch into main."""
    repo.run_git("checkout", "-q", "-b", "topic")
    apply_edit()
    repo.commit_all()
    repo.run_git("checkout", "-q", "main")
    repo.write_cases(*make_cases(12))
    repo.commit_all()
    repo.run_git("merge", "-q", "--no-ff", "-m", "Merge", "topic")


def test_unchanged_cases_are_skipped_on_pull_request_and_run_on_schedule(
    generated_cases_repo, server
):
    repo = generated_cases_repo
    merge_pull_request(repo, lambda: repo.write_file("notes.txt", "hello"))
    server.pop_requests()

    process, summary = run_workflow(repo)

    assert process.returncode == 0
    assert "no request or check" in summary
    assert not server.requests

    process, summary = run_workflow(repo, "schedule")

    assert process.returncode == 0
    assert "(39/39)" in summary  # 3 runs each of 12 handwritten cases and 1 generated case


def test_regression_appears_in_summary_and_in_log_with_commands_disabled(generated_cases_repo):
    repo = generated_cases_repo
    merge_pull_request(repo, lambda: regenerate_cases(repo, "no\n::error::injected"))

    process, summary = run_workflow(repo)

    assert process.returncode == 1
    assert "REGRESSED" in summary
    assert "REGRESSED" in process.stdout
    assert process.stdout.index("::stop-commands::") < process.stdout.index("::error::injected")


@pytest.mark.parametrize(("prompt", "exit_code"), [("ok", 0), ("ok, better", 2)])
def test_fork_without_secrets_or_vars_passes_only_if_no_case_changed(
    generated_cases_repo, prompt, exit_code
):
    repo = generated_cases_repo
    merge_pull_request(repo, lambda: regenerate_cases(repo, prompt))
    empty_variables = re.findall(r"(\w+): \$\{\{ (?:vars|secrets)\.", get_sample("yaml", "jobs:"))

    process, summary = run_workflow(repo, **dict.fromkeys(empty_variables, ""))

    assert process.returncode == exit_code
    assert summary.startswith("    set MC_BASE_URL") == bool(exit_code)


def test_stale_generated_file_fails_workflow(generated_cases_repo):
    repo = generated_cases_repo
    merge_pull_request(repo, lambda: repo.write_file("prompt.txt", "no"))

    process, _ = run_workflow(repo)

    assert process.returncode == 1
    assert "cases/made.jsonl" in process.stdout


@pytest.mark.parametrize("make_command", ["", MAKE_COMMAND])
def test_unnormalized_crlf_file_does_not_fail_workflow(generated_cases_repo, make_command):
    repo = generated_cases_repo
    repo.write_file("old.txt", "a\r\n")
    repo.commit_all()
    repo.write_file(".gitattributes", "* text\n")
    repo.run_git("add", ".gitattributes")
    repo.run_git("commit", "-qm", "Normalize new files")
    os.utime(repo.path / "old.txt", (0, 0))  # makes git compare the content again
    assert "old.txt" in repo.run_git("status", "--short")

    process, _ = run_workflow(repo, MAKE_CASES=make_command)

    assert process.returncode == 0


def test_pull_request_and_weekly_workflows_pass_actionlint(project):
    require_tool(project, "actionlint")
    require_tool(project, "shellcheck")
    pull_request_yaml = get_sample("yaml", "jobs:")
    weekly_yaml = pull_request_yaml.replace("on: pull_request\n", get_sample("yaml", "cron"))
    assert "cron" not in pull_request_yaml
    assert "pull_request" not in weekly_yaml
    paths = [
        project.write_file("gate.yml", pull_request_yaml),
        project.write_file("weekly.yml", weekly_yaml),
    ]

    process = project.run_command("actionlint", *paths)

    assert process.returncode == 0
    assert process.stdout == ""
