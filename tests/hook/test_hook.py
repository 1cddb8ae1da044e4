"""The pre-push hook, tested with real pushes to a local remote."""

import os
import sys

import pytest

from pages import get_sample
from project import GATE_PATH, NO_ENDPOINT_ENV, ROOT, Project, make_case
from pushes import (
    assert_hook_blocks_regression,
    commit_prompt,
    configure_hook,
    is_blocked_by_regression,
)
from server import make_error
from tools import require_tool


def run_hook_installer(project):
    return project.run_command("sh", "hooks/pre-push", "--install")


def write_executable(project, name, content):
    project.write_file(name, content).chmod(0o755)


def replace_in_file(project, name, old_text, new_text):
    project.write_file(name, project.read_file(name).replace(old_text, new_text))


def test_hook_tests_commit_and_ignores_working_tree(repo):
    commit_prompt(repo, "no")
    repo.write_file("app/my prompt.txt", "ok, fixed but not committed")

    assert is_blocked_by_regression(repo.push_refs())

    repo.commit_all()
    repo.write_file("app/my prompt.txt", "no")
    repo.write_file("cases/b.jsonl", "{invalid")

    assert repo.push_refs().returncode == 0


def test_push_of_several_refs_tests_each_commit_once(repo):
    commit_prompt(repo, "ok, good")
    repo.run_git("tag", "-a", "v1", "-m", "v1")
    repo.run_git("branch", "same")
    repo.run_git("checkout", "-q", "-b", "bad")
    commit_prompt(repo, "no")

    process = repo.push_refs("main", "bad", "same", "v1")

    assert is_blocked_by_regression(process)
    assert process.stdout.count("pass rate:") == 2  # main, same and v1 are one commit


def test_gitignored_case_file_prints_warning(repo):
    repo.write_file(".gitignore", "made.jsonl")
    repo.write_cases(make_case("y", "no"), name="cases/made.jsonl")
    repo.commit_all()

    process = repo.push_refs()

    assert "cases/made.jsonl is not in" in process.stderr


def test_tag_with_regression_is_blocked(repo):
    commit_prompt(repo, "no")
    repo.run_git("tag", "-a", "v1", "-m", "v1")

    process = repo.push_refs("v1")

    assert is_blocked_by_regression(process)


def test_push_without_case_changes_needs_no_endpoint(repo):
    repo.write_file("notes.txt", "hello")
    repo.commit_all()

    # In order: a new commit, an up-to-date branch, a new branch, and a deletion.
    for refspec in ("main", "main", "main:topic", ":topic"):
        assert repo.push_refs(refspec, env=NO_ENDPOINT_ENV).returncode == 0


def test_moved_cases_directory_blocks_push(repo):
    repo.run_git("mv", "cases", "evals")
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode != 0
    assert "for another path, set --cases" in process.stderr


@pytest.mark.parametrize("cause", ["missing flag", "mistyped flag", "only other files", "ignored"])
def test_hook_that_finds_no_cases_blocks_with_hint(project, cause):
    case_file = "cases/a.jsonl" if cause == "ignored" else "evals/a.jsonl"
    project.write_cases(make_case(), name=case_file)
    project.write_file(".gitignore", "*.jsonl" if cause == "ignored" else "")
    if cause == "only other files":
        project.write_file("cases/README.md", "")
    project.install_hook()
    configure_hook(project, flags="--cases evlas" if cause == "mistyped flag" else "")

    for _ in range(2):  # the first push, then a push after one with --no-verify
        project.commit_all()

        process = project.push_refs()

        assert process.returncode != 0
        assert "commit it; for another path, set --cases" in process.stderr

        project.push_refs("main", "--no-verify")


def test_commit_that_predates_cases_passes_untested(project):
    project.install_hook()
    project.run_git("tag", "v0")
    project.write_cases(make_case())
    project.commit_all()

    process = project.push_refs("v0")

    assert process.returncode == 0
    assert "Passed: untested" in process.stdout


@pytest.mark.parametrize(
    ("name_in_git", "name_on_disk"), [("Cases", "cases"), ("Caf\xe9", "Cafe\u0301")]
)
def test_cases_directory_is_found_by_equivalent_name(repo, name_in_git, name_on_disk):
    """The symlink simulates a file system that ignores case or Unicode normalization."""
    repo.run_git("mv", "cases", name_in_git)
    repo.write_file(".git/info/exclude", name_on_disk)
    (repo.path / name_on_disk).symlink_to(name_in_git)
    configure_hook(repo, flags=f"--cases {name_on_disk}")
    repo.commit_all()
    repo.push_refs("main", "--no-verify")

    assert_hook_blocks_regression(repo)


def test_absolute_cases_path_is_accepted_only_inside_project(repo):
    configure_hook(repo, flags=f"--cases '{repo.path}/cases'")

    assert_hook_blocks_regression(repo)

    replace_in_file(repo, "gate.flags", "my project", "elsewhere")
    repo.commit_all()

    assert "outside the project" in repo.push_refs().stderr


@pytest.mark.parametrize("in_linked_worktree", [False, True])
@pytest.mark.parametrize("directory", ["svc/bot", "the bot's home"])
def test_hook_in_monorepo_subdirectory_blocks_regression(
    repo, server, directory, in_linked_worktree
):
    (repo.path / ".git/hooks/pre-push").unlink()
    (repo.path / directory).mkdir(parents=True)
    repo.run_git("mv", "gate.py", "cases", "hooks", "app", directory)
    repo.commit_all()
    repo.push_refs("main", "main:topic")
    worktree_root = repo.path
    if in_linked_worktree:
        worktree_root = repo.path.with_name("linked")
        repo.run_git("worktree", "add", "-q", "-b", "topic", worktree_root)
    subproject = Project(worktree_root / directory, server.url)
    # Project.commit_all would initialize a nested repository.
    subproject.commit_all = lambda: subproject.run_git("commit", "-qam", "Edit")

    first_install = run_hook_installer(subproject)
    second_install = run_hook_installer(subproject)

    assert first_install.returncode == 0
    assert "already installed" in second_install.stderr
    assert_hook_blocks_regression(subproject)


def test_sparse_checkout_runs_hook_from_commit(repo):
    repo.run_git("sparse-checkout", "set", "app")
    assert not (repo.path / "hooks").exists()

    assert_hook_blocks_regression(repo)


STUB_PREFIX = '[ -f hooks/pre-push ] && exec sh hooks/pre-push "$@"\n'
GIT_HOOK_BODIES = {  # name: the content of .git/hooks/pre-push after the shebang
    "0.1.0 stub": STUB_PREFIX + 'echo "pre-push: nothing was tested" >&2',
    "0.2.0 stub": STUB_PREFIX + 'text=$(git show HEAD:hooks/pre-push) && exec sh -c "$text"',
    "handwritten call": 'sh hooks/pre-push "$@"',
    "line printed by --install": 'f=$(mktemp); cat >"$f"; exec <"$f" 3<"$f"; rm "$f"; '
    'sh hooks/pre-push "$@" <&3 || exit',
    "copy of the hook": (ROOT / "hooks/pre-push").read_text(),
}


@pytest.mark.parametrize("name", GIT_HOOK_BODIES)
def test_up_to_date_push_runs_no_cases(repo, server, name):
    repo.write_file(".git/hooks/pre-push", f"#!/bin/sh\n{GIT_HOOK_BODIES[name]}\n")
    assert_hook_blocks_regression(repo)
    repo.run_git("checkout", "-q", "-b", "draft")
    repo.run_git("branch", "-f", "main", "origin/main")
    commit_prompt(repo, "no, not yet")
    server.pop_requests()

    process = repo.push_refs("main")

    assert process.returncode == 0
    assert process.stdout == ""
    assert server.requests == []


@pytest.mark.parametrize("separator", ["\n", " && exec "])
def test_ref_list_consumed_by_earlier_command_still_blocks_regression(repo, separator):
    repo.write_file(
        ".git/hooks/pre-push", f'#!/bin/sh\ncat >/dev/null{separator}sh hooks/pre-push "$@"\n'
    )

    assert_hook_blocks_regression(repo)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_hook_from_earlier_release_blocks_regression(repo, release):
    repo.write_file("hooks/pre-push", (ROOT / "tests/stored" / release / "pre-push").read_bytes())
    (repo.path / ".git/hooks/pre-push").unlink()

    process = run_hook_installer(repo)

    assert process.returncode == 0
    assert_hook_blocks_regression(repo)


def test_hook_uses_first_working_python(repo):
    for name in ("python3", "python"):
        write_executable(repo, f"../bin/{name}", "#!/bin/sh\nexit 49\n")  # like the Windows stub
    repo.env["PATH"] = f"{repo.path.with_name('bin')}{os.pathsep}{repo.env['PATH']}"
    commit_prompt(repo, "ok, first")

    assert "none of python3, python and py" in repo.push_refs().stderr

    write_executable(repo, "../bin/py", f'#!/bin/sh\nexec "{sys.executable}" "$@"')

    assert_hook_blocks_regression(repo)


def test_documented_dotenv_line_loads_environment_variables(repo, server):
    dotenv_line = get_sample("sh", ".env")
    repo.write_file("hooks/pre-push.conf", dotenv_line)
    repo.write_file(".git/info/exclude", ".env")
    repo.write_file(".env", f"MC_BASE_URL={server.url}\r\nMC_MODEL=m\r\n")

    assert_hook_blocks_regression(repo, env=NO_ENDPOINT_ENV)


def test_shell_scripts_pass_shellcheck(project):
    require_tool(project, "shellcheck")

    process = project.run_command(
        "shellcheck", "-s", "sh", ROOT / "hooks/pre-push", ROOT / "tests/run"
    )

    assert process.returncode == 0
    assert process.stdout == ""


def test_push_from_linked_worktree_subdirectory_blocks_regression(repo, server):
    repo.run_git("worktree", "add", "-q", "-b", "topic", "../linked tree")
    worktree = Project(repo.path.with_name("linked tree"), server.url)
    commit_prompt(worktree, "no")

    process = worktree.push_refs(cwd=worktree.path / "app")

    assert is_blocked_by_regression(process)


def test_hook_installed_in_fresh_clone_blocks_regression(repo, server):
    repo.run_git("clone", "-q", "../remote.git", "../clone")
    clone = Project(repo.path.with_name("clone"), server.url)
    assert run_hook_installer(clone).returncode == 0
    commit_prompt(clone, "no")

    process = clone.push_refs("HEAD:refs/heads/topic")

    assert is_blocked_by_regression(process)


def test_push_after_passing_session_sends_no_requests(repo, server):
    repo.write_file("app/my prompt.txt", "ok, better")
    assert repo.run_gate().returncode == 0
    server.pop_requests()
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode == 0
    assert not server.requests


def test_blocked_push_stays_blocked_with_hint_until_replies_are_refreshed(repo, server):
    commit_prompt(repo, "no")
    assert is_blocked_by_regression(repo.push_refs())
    server.pop_requests()
    server.handler = lambda request: "ok"

    second_push = repo.push_refs()

    assert is_blocked_by_regression(second_push)
    assert not server.requests
    assert "xfail" in second_push.stderr
    assert "without --reuse" in second_push.stderr

    gate_process = repo.run_gate()
    third_push = repo.push_refs()

    assert gate_process.returncode == 0
    assert third_push.returncode == 0


def test_low_pass_rate_suggests_min_pass_only_if_baseline_also_fails(repo):
    replace_in_file(repo, "cases/a.jsonl", '"ok ', '"no ')
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode != 0
    assert "below 90%" in process.stdout
    assert "--min-pass" not in process.stdout

    repo.push_refs("main", "--no-verify")
    replace_in_file(repo, "cases/a.jsonl", '"no ', '"still no ')
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode != 0
    assert "lower --min-pass in gate.flags" in process.stdout


def test_endpoint_error_blocks_push_without_verdict(repo, server):
    server.handler = lambda request: make_error(401)
    commit_prompt(repo, "ok, better")

    process = repo.push_refs()

    assert process.returncode != 0
    assert "no verdict on the prompt" in process.stderr


@pytest.mark.parametrize("flags", ["--cases 'my evals'", "--runs 3 --cases='my evals'"])
def test_hook_passes_quoted_flags_to_gate_on_path(repo, flags):
    configure_hook(repo, flags=flags)
    repo.run_git("mv", "cases", "my evals")
    repo.run_git("rm", "-q", "gate.py")
    write_executable(repo, "../bin/gate", f'#!/bin/sh\nexec "{sys.executable}" "{GATE_PATH}" "$@"')
    repo.env["PATH"] += os.pathsep + str(repo.path.with_name("bin"))
    repo.commit_all()

    assert repo.push_refs().returncode == 0

    commit_prompt(repo, "no")

    assert is_blocked_by_regression(repo.push_refs())


@pytest.mark.parametrize("directory", [".git/hooks", ".husky"])
def test_install_preserves_existing_hook_and_prints_working_command(repo, directory):
    if directory == ".husky":
        repo.run_git("config", "core.hooksPath", directory)
    hook_path, existing_hook = f"{directory}/pre-push", "#!/bin/sh\n# mine\n"
    write_executable(repo, hook_path, existing_hook)
    original_config = repo.read_file(".git/config")

    process = run_hook_installer(repo)

    assert process.returncode == 1
    assert repo.read_file(".git/config") == original_config
    assert repo.read_file(hook_path) == existing_hook

    suggested_command = process.stderr.splitlines()[-1].removeprefix("pre-push: ")
    repo.write_file(hook_path, f"#!/bin/sh\n{suggested_command}\ncat >../ref-list\n")
    commit_prompt(repo, "ok, better")

    assert repo.push_refs().returncode == 0
    assert "refs/heads/main" in repo.read_file("../ref-list")

    commit_prompt(repo, "no")

    assert is_blocked_by_regression(repo.push_refs())
    assert "already installed" in run_hook_installer(repo).stderr


def test_install_succeeds_if_hooks_path_is_the_tracked_directory(repo):
    repo.run_git("config", "core.hooksPath", "hooks")

    assert run_hook_installer(repo).returncode == 0

    commit_prompt(repo, "no")

    assert is_blocked_by_regression(repo.push_refs())


def test_checkout_without_hook_file_blocks_push(repo):
    repo.run_git("rm", "-q", "hooks/pre-push")
    commit_prompt(repo, "no")

    process = repo.push_refs()

    assert process.returncode != 0
    assert "nothing was tested" in process.stderr


def test_install_rejects_global_hooks_path(repo):
    global_hooks_path = repo.path.with_name("shared")
    repo.run_git("config", "--global", "core.hooksPath", global_hooks_path)

    process = run_hook_installer(repo)

    assert process.returncode == 1
    assert not global_hooks_path.exists()
