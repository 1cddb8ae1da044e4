"""Which commit the hook selects as the baseline of a push."""

import pytest

from project import Project, make_case
from pushes import commit_prompt, is_blocked_by_regression

REPO_CASE_COUNT = 10  # in the unpushed_repo fixture


def test_first_push_marks_every_case_new(unpushed_repo):
    unpushed_repo.write_cases(make_case("y", "no"), name="cases/b.jsonl")
    commit_prompt(unpushed_repo, "no")

    process = unpushed_repo.push_refs()

    assert process.returncode != 0
    assert "x, y failed every run" in process.stdout

    unpushed_repo.run_git("rm", "cases/b.jsonl")
    commit_prompt(unpushed_repo, "ok")

    process = unpushed_repo.push_refs()

    assert process.returncode == 0
    assert process.stdout.count("NEW") == REPO_CASE_COUNT
    assert "only --min-pass was applied" in process.stdout


@pytest.mark.parametrize("default_branch", ["main", "trunk"])
def test_new_branch_is_compared_with_its_fork_point(unpushed_repo, default_branch):
    unpushed_repo.push_refs(f"HEAD:refs/heads/{default_branch}", "--no-verify")
    commit_prompt(unpushed_repo, "no")
    unpushed_repo.commit_all()

    # The local ref contains spaces, which the hook must parse in git's ref list.
    process = unpushed_repo.push_refs("HEAD@{0 seconds ago}:refs/heads/topic")

    assert is_blocked_by_regression(process)


def test_force_push_over_unfetched_commit_blocks_regression(repo):
    repo.run_git("clone", "-q", "../remote.git", "../clone")
    clone = Project(repo.path.with_name("clone"))
    commit_prompt(clone, "ok, theirs")
    assert clone.push_refs().returncode == 0
    commit_prompt(repo, "no")

    process = repo.push_refs("main", "--force")

    assert is_blocked_by_regression(process)


def test_commit_pushed_to_two_refs_is_tested_against_each_baseline(repo):
    commit_prompt(repo, "no")
    repo.push_refs("main:wip", "--no-verify")
    repo.commit_all()

    process = repo.push_refs("main:wip", "main:refs/tags/v1")

    assert is_blocked_by_regression(process)


def commit_on_branch(repo, branch, start_point="HEAD"):
    """Check out `branch` at `start_point`, and add a commit that changes no case."""
    repo.run_git("checkout", "-q", "-B", branch, start_point)
    repo.write_file(f"{branch}.txt", repo.run_git("rev-parse", "HEAD"))
    repo.commit_all()


def add_upstream(repo):
    """Add the remote "upstream" with HEAD as its main, so that origin is an outdated fork."""
    repo.run_git("init", "-q", "--bare", "../upstream.git")
    repo.run_git("remote", "add", "upstream", "../upstream.git")
    repo.run_git("push", "--no-verify", "upstream", "HEAD:refs/heads/main")


@pytest.mark.parametrize("mainline", ["main", "develop"])
@pytest.mark.parametrize("git_command", ["merge", "rebase"])
def test_regression_inherited_from_mainline_does_not_block_branch(repo, git_command, mainline):
    commit_on_branch(repo, "topic")
    assert repo.push_refs().returncode == 0
    commit_on_branch(repo, mainline, "main")
    commit_prompt(repo, "no")
    repo.push_refs(mainline, "--no-verify")
    repo.run_git("checkout", "-q", "topic")
    repo.run_git(git_command, mainline)

    for branch in ("topic", "renamed"):
        assert repo.push_refs("--force", "--dry-run", f"topic:refs/heads/{branch}").returncode == 0

    repo.write_file("cases/a.jsonl", repo.read_file("cases/a.jsonl").replace("ok 1", "no 1"))
    repo.commit_all()

    process = repo.push_refs("--force", "topic")

    assert process.returncode != 0
    assert "c1 regressed" in process.stdout


@pytest.fixture
def repo_without_cases_on_main(unpushed_repo):
    """Return a repository whose pushed main has no cases. The branch "with-cases" adds them."""
    unpushed_repo.run_git("branch", "-m", "work")
    unpushed_repo.run_git("checkout", "-q", "-b", "main")
    unpushed_repo.run_git("rm", "-rq", "cases")
    unpushed_repo.run_git("commit", "-q", "--amend", "-m", "Start")
    unpushed_repo.push_refs("main", "--no-verify")
    unpushed_repo.run_git("checkout", "-q", "-b", "with-cases")
    unpushed_repo.run_git("checkout", "work", "--", "cases")
    unpushed_repo.commit_all()
    return unpushed_repo


@pytest.mark.parametrize("parent_branch", ["develop", "a-teammates-branch"])
def test_new_ref_is_compared_with_parent_branch_if_main_has_no_cases(
    repo_without_cases_on_main, parent_branch
):
    repo = repo_without_cases_on_main
    assert repo.push_refs(f"HEAD:refs/heads/{parent_branch}").returncode == 0
    commit_prompt(repo, "no")

    assert is_blocked_by_regression(repo.push_refs("HEAD:refs/heads/topic"))
    assert is_blocked_by_regression(repo.push_refs("HEAD:refs/tags/v1"))


def test_merging_main_without_cases_keeps_baseline(repo_without_cases_on_main):
    repo = repo_without_cases_on_main
    assert repo.push_refs().returncode == 0
    commit_on_branch(repo, "main", "main")
    repo.push_refs("main", "--no-verify")
    repo.run_git("checkout", "-q", "with-cases")
    commit_prompt(repo, "no")
    repo.run_git("merge", "main")

    assert is_blocked_by_regression(repo.push_refs())
    assert is_blocked_by_regression(repo.push_refs("HEAD:refs/heads/renamed"))


@pytest.mark.parametrize("branch", ["main", "topic"])
def test_push_to_outdated_fork_is_compared_with_upstream(repo_without_cases_on_main, branch):
    repo = repo_without_cases_on_main
    add_upstream(repo)
    commit_prompt(repo, "no")

    process = repo.push_refs(f"HEAD:refs/heads/{branch}")

    assert is_blocked_by_regression(process)


@pytest.mark.parametrize("other_branch", ["wip", "develop"])
def test_regression_already_on_other_branch_blocks_push_to_main(repo, other_branch):
    commit_prompt(repo, "no")
    repo.push_refs(f"main:refs/heads/{other_branch}", "--no-verify")

    process = repo.push_refs("main")

    assert is_blocked_by_regression(process)


def test_regression_already_on_contributor_remote_blocks_push_to_origin(repo):
    repo.push_refs("main:topic")
    repo.run_git("init", "-q", "--bare", "../theirs.git")
    repo.run_git("remote", "add", "theirs", "../theirs.git")
    commit_prompt(repo, "no")
    repo.run_git("push", "--no-verify", "theirs", "main")

    assert is_blocked_by_regression(repo.push_refs("main"))
    assert is_blocked_by_regression(repo.push_refs("main:topic"))
    assert is_blocked_by_regression(repo.push_refs("main:refs/heads/new"))


@pytest.mark.parametrize("branch", ["develop", "topic"])
@pytest.mark.parametrize("main_prompt", ["ok", "no"])
def test_merging_commit_without_case_changes_keeps_baseline(repo, branch, main_prompt):
    """The pushed tip of `branch`, whose result is the opposite of main's, stays the baseline."""
    fails_on_main = main_prompt == "no"
    commit_prompt(repo, main_prompt)
    repo.push_refs("main", "--no-verify")
    commit_on_branch(repo, branch)
    commit_prompt(repo, "ok, fixed" if fails_on_main else "no")
    repo.push_refs(branch, "--no-verify")
    commit_on_branch(repo, "main", "main")
    assert repo.push_refs().returncode == 0
    repo.run_git("checkout", "-q", branch)
    repo.run_git("merge", "main")
    commit_prompt(repo, "no")

    process = repo.push_refs()

    if fails_on_main:
        assert is_blocked_by_regression(process)
    else:
        assert process.returncode == 0


def test_first_cases_pushed_to_main_are_compared_with_develop(repo_without_cases_on_main):
    repo = repo_without_cases_on_main
    assert repo.push_refs("HEAD:refs/heads/develop").returncode == 0
    commit_prompt(repo, "no")

    process = repo.push_refs("HEAD:main")

    assert is_blocked_by_regression(process)


def test_tag_on_pushed_commit_with_invalid_cases_is_allowed(repo):
    repo.write_file("cases/b.jsonl", "{oops")
    repo.run_git("tag", "v1", repo.commit_all())
    repo.run_git("rm", "-q", "cases/b.jsonl")
    repo.commit_all()

    assert repo.push_refs("main").returncode == 0
    assert repo.push_refs("--tags").returncode == 0
