"""The hook compares a new branch with the main branch, whichever standard name that has."""

import pytest

from project import NO_ENDPOINT_ENV
from pushes import commit_prompt, is_blocked_by_regression

MAIN_BRANCHES = ["main", "master", "trunk", "develop", "dev"]


def push_unverified(repo, branch):
    assert repo.push_refs(f"HEAD:refs/heads/{branch}", "--no-verify").returncode == 0


@pytest.mark.parametrize("main_branch", MAIN_BRANCHES)
def test_new_branch_at_unverified_regression_is_blocked(unpushed_repo, main_branch):
    push_unverified(unpushed_repo, main_branch)
    commit_prompt(unpushed_repo, "no")
    push_unverified(unpushed_repo, "wip")

    process = unpushed_repo.push_refs("HEAD:refs/heads/topic")

    assert is_blocked_by_regression(process)


def test_new_branch_descended_from_unverified_regression_is_blocked(repo):
    commit_prompt(repo, "no")
    push_unverified(repo, "wip")
    repo.commit_all()

    process = repo.push_refs("HEAD:refs/heads/topic")

    assert is_blocked_by_regression(process)


def test_new_branch_at_tip_of_main_needs_no_endpoint(repo):
    commit_prompt(repo, "no")
    push_unverified(repo, "main")

    process = repo.push_refs("HEAD:refs/heads/topic", env=NO_ENDPOINT_ENV)

    assert process.returncode == 0


@pytest.mark.parametrize("main_branch", ["trunk", "dev"])
def test_regression_inherited_from_main_branch_does_not_block(unpushed_repo, main_branch):
    push_unverified(unpushed_repo, "topic")
    commit_prompt(unpushed_repo, "no")
    push_unverified(unpushed_repo, main_branch)
    unpushed_repo.commit_all()

    assert unpushed_repo.push_refs("HEAD:refs/heads/topic").returncode == 0
    assert unpushed_repo.push_refs("HEAD:refs/heads/new").returncode == 0


def test_regression_already_on_dev_blocks_push_to_trunk(unpushed_repo):
    push_unverified(unpushed_repo, "trunk")
    commit_prompt(unpushed_repo, "no")
    push_unverified(unpushed_repo, "dev")

    process = unpushed_repo.push_refs("HEAD:refs/heads/trunk")

    assert is_blocked_by_regression(process)
