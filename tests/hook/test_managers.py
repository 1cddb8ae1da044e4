"""The hook under pre-commit, lefthook and husky, configured with the samples in the manual."""

import os
import pty
from contextlib import suppress

import pytest

from pages import get_sample
from pushes import assert_hook_blocks_regression, commit_prompt, is_blocked_by_regression
from tools import require_tool

# Lacks use_stdin, so lefthook does not pass git's ref list to the hook.
MINIMAL_LEFTHOOK_CONFIG = "pre-push:\n  commands:\n    gate:\n      run: sh hooks/pre-push\n"


@pytest.fixture
def repo(repo):
    """Return `repo` with its git hook uninstalled."""
    (repo.path / ".git/hooks/pre-push").unlink()
    return repo


def install_manager(repo, *command):
    """Commit the working tree, then run the hook manager's install `command`."""
    repo.commit_all()
    process = repo.run_command(*command)
    assert process.returncode == 0, process


def read_available_bytes(file_descriptor):
    """Return all bytes that can be read from `file_descriptor` without blocking."""
    os.set_blocking(file_descriptor, False)
    output = b""
    with suppress(BlockingIOError):
        while chunk := os.read(file_descriptor, 4096):
            output += chunk
    return output


@pytest.mark.parametrize("passes_filenames", [False, True])
def test_pre_commit_blocks_regression(repo, passes_filenames):
    config = get_sample("yaml", "repo: local")
    if passes_filenames:
        config = config.replace("pass_filenames: false", "pass_filenames: true")
    repo.write_file(".pre-commit-config.yaml", config)
    install_manager(repo, "pre-commit", "install", "-t", "pre-push")

    install_process = repo.run_command("sh", "hooks/pre-push", "--install")

    assert "a hook manager owns" in install_process.stderr
    assert_hook_blocks_regression(repo)

    repo.run_git("checkout", "-q", "-b", "good", "HEAD~")

    assert is_blocked_by_regression(repo.push_refs("main:topic"))


def test_pre_commit_tests_all_cases_on_first_push(unpushed_repo):
    (unpushed_repo.path / ".git/hooks/pre-push").unlink()
    unpushed_repo.write_file(".pre-commit-config.yaml", get_sample("yaml", "repo: local"))
    install_manager(unpushed_repo, "pre-commit", "install", "-t", "pre-push")

    process = unpushed_repo.push_refs()

    assert process.returncode == 0
    assert "(30/30)" in process.stdout  # 3 runs each of 10 cases


def install_lefthook(repo, is_minimal=False):
    """Install lefthook with the manual's config, or MINIMAL_LEFTHOOK_CONFIG if `is_minimal`."""
    config = MINIMAL_LEFTHOOK_CONFIG if is_minimal else get_sample("yaml", "use_stdin")
    repo.write_file("lefthook.yml", config)
    install_manager(repo, "lefthook", "install")


@pytest.mark.parametrize("is_minimal", [False, True])
def test_lefthook_blocks_regression_and_warns_without_ref_list(repo, is_minimal):
    install_lefthook(repo, is_minimal)

    assert_hook_blocks_regression(repo)

    process = repo.push_refs()

    assert ("HEAD is tested" in process.stderr + process.stdout) == is_minimal


@pytest.mark.parametrize("is_minimal", [False, True])
def test_lefthook_on_terminal_blocks_regression(repo, is_minimal):
    install_lefthook(repo, is_minimal)
    controller_fd, terminal_fd = pty.openpty()

    commit_prompt(repo, "ok, better")
    harmless_push = repo.push_refs(stdin=terminal_fd, stdout=terminal_fd)
    commit_prompt(repo, "no")
    regression_push = repo.push_refs(stdin=terminal_fd, stdout=terminal_fd)

    assert harmless_push.returncode == 0
    assert regression_push.returncode != 0
    assert b"REGRESSED" in read_available_bytes(controller_fd)


def test_lefthook_with_git_arguments_but_no_ref_list_blocks_regression(repo):
    repo.write_file("lefthook.yml", MINIMAL_LEFTHOOK_CONFIG.replace("/pre-push", "/pre-push {0}"))
    install_manager(repo, "lefthook", "install")

    assert_hook_blocks_regression(repo)


def test_lefthook_blocks_regression_on_branch_that_is_not_checked_out(repo):
    install_lefthook(repo)
    assert repo.push_refs("-u", "main").returncode == 0
    repo.run_git("checkout", "-q", "-b", "bad")
    commit_prompt(repo, "no")
    repo.run_git("checkout", "-q", "main")

    process = repo.push_refs("bad")

    assert is_blocked_by_regression(process)


def test_lefthook_blocks_push_that_only_deletes_cases(repo):
    install_lefthook(repo)
    assert repo.push_refs("-u", "main").returncode == 0
    repo.run_git("rm", "-rq", "cases")
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode != 0


def test_hook_with_terminal_as_stdin_tests_head_without_waiting_for_input(repo):
    commit_prompt(repo, "no")
    _, terminal_fd = pty.openpty()

    process = repo.run_command("sh", "hooks/pre-push", "a file", "b", stdin=terminal_fd)

    assert is_blocked_by_regression(process)
    assert "HEAD is tested against its branch on origin" in process.stderr


@pytest.mark.parametrize("has_existing_hook", [False, True])
def test_husky_blocks_regression_after_install(repo, has_existing_hook):
    require_tool(repo, "husky")
    install_manager(repo, "husky")
    if has_existing_hook:
        repo.write_file(".husky/pre-push", 'sh hooks/pre-push "$@"\n')

    process = repo.run_command("sh", "hooks/pre-push", "--install")

    assert process.returncode == 0
    assert "installed in .husky/pre-push" in process.stderr

    install_manager(repo, "husky")  # as `npm run prepare` does

    assert_hook_blocks_regression(repo)
