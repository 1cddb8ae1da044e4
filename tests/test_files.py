"""Reading files from disk and from a commit: the content matches a checkout, or it is an error."""

import os
import shutil
import sys

import pytest

from project import MIB, ROOT, Project, get_statuses, limit_memory, make_case, write_edited_cases
from pushes import assert_hook_blocks_regression, commit_prompt
from tools import has_recent_git, require_recent_git, require_tool

DEFAULT_RUNS = 3
REPO_CASE_COUNT = 10  # in the repo fixture


def assert_blocked_without_verdict(process, expected_message):
    assert process.returncode != 0
    assert expected_message in process.stderr
    assert "no verdict" in process.stderr


@pytest.mark.parametrize("in_linked_worktree", [False, True])
def test_cases_in_submodule_are_tested_and_require_initialization(repo, server, in_linked_worktree):
    def commit_submodule_prompt(project, text):
        project.write_file("cases/shared/p.txt", text)
        project.run_git("-C", "cases/shared", "commit", "-qam", "Edit")
        project.commit_all()

    submodule = Project(repo.path.with_name("shared"))
    submodule.write_cases(
        make_case("s", None, prompt_file="p.txt", must_contain="ok"), name="s.jsonl"
    )
    submodule.write_file("p.txt", "ok")
    submodule.commit_all()
    repo.run_git("config", "--global", "protocol.file.allow", "always")
    repo.run_git("submodule", "add", submodule.path, "cases/shared")
    repo.commit_all()
    assert repo.push_refs().returncode == 0
    if in_linked_worktree:
        repo.run_git("worktree", "add", "-q", "-b", "topic", "../linked")
        repo = Project(repo.path.with_name("linked"), server.url)
        repo.run_git("submodule", "update", "--init")

    assert_hook_blocks_regression(repo, commit_submodule_prompt)

    repo.run_git("submodule", "deinit", "-f", "cases/shared")

    assert_blocked_without_verdict(repo.push_refs(), "git submodule update --init")


def commit_prompt_with_filter(repo, filter_name):
    """Commit app/* through the git filter `filter_name`, and assert that it changed the blob."""
    repo.write_file(".gitattributes", f"app/* filter={filter_name}\n")
    repo.run_git("add", "--renormalize", ".")
    repo.commit_all()
    assert repo.run_git("show", "HEAD:app/my prompt.txt", errors="replace") != "ok"


def test_prompt_in_git_lfs_is_tested_and_requires_its_object(repo):
    require_tool(repo, "git-lfs")
    repo.run_git("lfs", "install", "--local", "--skip-repo")
    commit_prompt_with_filter(repo, "lfs")

    assert_hook_blocks_regression(repo)
    assert_blocked_without_verdict(repo.push_refs(env={"GIT_LFS_SKIP_SMUDGE": 1}), "LFS pointer")

    shutil.rmtree(repo.path / ".git/lfs/objects")

    assert_blocked_without_verdict(repo.push_refs(), 'filter "lfs" failed on app/my prompt.txt')

    lfs_pointer = repo.run_git("show", "HEAD:app/my prompt.txt")
    repo.write_file("app/my prompt.txt", lfs_pointer)

    assert "run git lfs pull" in repo.run_json()["error"]


@pytest.mark.parametrize("is_recent_git", [True, False])
def test_prompt_moved_out_of_git_lfs_is_unchanged_or_requires_recent_git(repo, is_recent_git):
    require_tool(repo, "git-lfs")
    if is_recent_git:
        require_recent_git(repo)
    elif has_recent_git(repo):
        pytest.skip("the installed git is 2.41 or later")
    repo.run_git("lfs", "install", "--local", "--skip-repo")
    commit_prompt_with_filter(repo, "lfs")
    assert repo.push_refs().returncode == 0
    repo.write_file(".gitattributes", "")
    repo.run_git("add", "--renormalize", ".")
    repo.commit_all()

    result = repo.run_json("--baseline", "HEAD~", "--if-changed")

    if is_recent_git:
        assert len(result["unchanged"]) == REPO_CASE_COUNT
    else:
        assert "git 2.41" in result["error"]


def test_prompt_in_git_crypt_is_tested_and_requires_unlock(repo):
    require_tool(repo, "git-crypt")
    repo.run_git("crypt", "init")
    commit_prompt_with_filter(repo, "git-crypt")

    assert_hook_blocks_regression(repo)

    repo.run_git("crypt", "lock")

    assert_blocked_without_verdict(repo.push_refs(), 'requires the git filter "git-crypt"')
    assert "git-crypt unlock" in repo.run_json()["error"]


def test_prompt_with_custom_filter_is_tested_and_requires_smudge_to_succeed(repo):
    for direction in ("clean", "smudge"):
        repo.run_git("config", f"filter.rot13.{direction}", "tr a-z n-za-m")
    commit_prompt_with_filter(repo, "rot13")

    assert_hook_blocks_regression(repo)

    repo.run_git("config", "filter.rot13.smudge", "false")

    assert_blocked_without_verdict(repo.push_refs(), 'filter "rot13" failed on')


@pytest.mark.parametrize("edited_file", ["app/my prompt.txt", "cases/a.jsonl"])
def test_blobless_clone_fetches_baseline_files_or_reports_error(repo, server, edited_file):
    repo.write_file(edited_file, repo.read_file(edited_file).replace("ok", "ok ok", 1))
    repo.commit_all()
    repo.push_refs("main", "--no-verify")
    remote_path = repo.path.with_name("remote.git")
    repo.run_git("-C", remote_path, "config", "uploadpack.allowFilter", "true")
    repo.run_git("clone", "-q", "--filter=blob:none", remote_path.as_uri(), "../partial")
    partial_clone = Project(repo.path.with_name("partial"), server.url)

    moved_path = remote_path.rename(remote_path.with_name("moved"))
    offline_result = partial_clone.run_json("--baseline", "HEAD~")
    moved_path.rename(remote_path)
    online_result = partial_clone.run_json("--baseline", "HEAD~")

    assert f"git cannot read {edited_file}" in offline_result["error"]
    assert online_result["ok"]

    partial_clone.run_command("sh", "hooks/pre-push", "--install")

    assert_hook_blocks_regression(partial_clone, commit_prompt)


def test_missing_git_executable_is_named_in_error(repo):
    result = repo.run_json("--baseline", "HEAD", env={"PATH": "/nowhere"})

    assert "'git'" in result["error"]


def test_aliased_working_directory_is_resolved(repo):
    """Simulate Windows, where the working directory can be an 8.3 short name or a junction."""
    alias = repo.path.with_name("alias")
    alias.symlink_to(repo.path)
    program = (
        f"import gate, pathlib; pathlib.Path.cwd = lambda: pathlib.Path({str(alias)!r})\n"
        "print([gate.run(flags)['exit'] for flags in ([], ['--rev', 'HEAD'])])"
    )

    process = repo.run_command(sys.executable, "-B", "-c", program)

    assert process.stdout == "[0, 0]\n"


def test_rev_reads_commit_when_run_from_subdirectory(project):
    project.write_file("app/p.txt", "ok")
    project.write_cases(
        make_case("x", None, prompt_file="../p.txt", starts_with="ok"), name="app/e/a.jsonl"
    )
    project.commit_all()
    project.run_git("tag", "-a", "v1", "-m", "v1")
    project.write_file("app/p.txt", "no")
    subdirectory = project.path / "app"

    tag_result = project.run_json("--cases", "e", "--rev", "v1", cwd=subdirectory)
    head_result = project.run_json("--cases", subdirectory / "e", "--rev", "HEAD", cwd=subdirectory)
    working_tree_result = project.run_json("--cases", "e", cwd=subdirectory)

    assert tag_result["ok"]
    assert head_result["ok"]
    assert not working_tree_result["ok"]


def test_rev_includes_case_file_with_export_ignore(project):
    project.write_file(".gitattributes", "cases/b.jsonl export-ignore\n")
    project.write_cases(make_case("a"))
    project.write_cases(make_case("b", "no"), name="cases/b.jsonl")
    project.commit_all()

    result = project.run_json("--rev", "HEAD")

    assert get_statuses(result) == {"a": "pass", "b": "fail"}


@pytest.mark.parametrize("revision", ["nope", "HEAD~9", "0" * 40, "HEAD\nHEAD", "HEAD:cases"])
def test_unknown_revision_is_rejected(project, revision):
    write_edited_cases(project, [], [])

    result = project.run_json("--baseline", revision)

    assert "unknown git revision" in result["error"]


def test_baseline_outside_repository_is_rejected(project):
    project.write_cases(make_case())

    result = project.run_json("--baseline", "HEAD")

    assert "not a git repository" in result["error"]


@pytest.mark.parametrize(("name", "limit_mib"), [("a.jsonl", 32), ("p.txt", 4)])
def test_oversized_file_is_rejected_within_memory_limit(project, name, limit_mib):
    project.write_cases(make_case(prompt_file="p.txt", json=True))
    with project.write_file(f"cases/{name}", "").open("wb") as file:
        file.truncate(3000 * MIB)  # a sparse file, about twice the memory limit

    result = project.run_json(preexec_fn=limit_memory)

    assert f"cases/{name}:1: the file is larger than {limit_mib} MiB" in result["error"]


def test_oversized_file_in_commit_is_rejected_without_affecting_next_file(project):
    project.write_cases(
        make_case("a", prompt_file="big", json=True), make_case("b", prompt_file="p", json=True)
    )
    project.write_file("cases/big", "x" * 7 * MIB)
    project.write_file("cases/p", "fine")
    project.commit_all()

    result = project.run_json("--rev", "HEAD")

    (error,) = result["error"].splitlines()
    assert "larger than 4 MiB" in error


def test_case_file_just_below_32_mib_is_read(project):
    project.write_file("cases/a.jsonl", " " * 31 * MIB + '{"id": 1, "prompt": "1", "json": true}')

    result = project.run_json(preexec_fn=limit_memory)

    assert result["ok"]


@pytest.mark.parametrize("flags", [[], ["--rev", "HEAD"]], ids=["disk", "git"])
@pytest.mark.parametrize(
    "target", ["../.env", "../.ENV.local", "../.git/config", "../../outside", "/etc/passwd"]
)
def test_secret_or_external_file_is_rejected_even_through_symlink(project, server, target, flags):
    for name in (".env", ".ENV.local", "../outside"):
        project.write_file(name, "{}")
    cases = [
        make_case("a", prompt_file=target, json=True),
        make_case("b", prompt_file="link", json=True),
        make_case("c", schema="link"),
        make_case("d", snapshot=True),
    ]
    project.write_cases(*cases)
    (project.path / "cases/snapshots").mkdir()
    os.symlink(target, project.path / "cases/link")
    os.symlink("../link", project.path / "cases/snapshots/d.txt")
    project.commit_all()

    errors = project.run_json(*flags)["error"].splitlines()

    assert len(errors) == len(cases)
    for error in errors:
        assert "secrets" in error or "outside the project" in error
    assert not server.requests


@pytest.mark.parametrize("flags", [[], ["--rev", "HEAD"]], ids=["disk", "git"])
def test_symlinks_inside_project_are_followed(project, server, flags):
    project.write_file("app/prompts/p.txt", "ok")
    project.write_cases(make_case(prompt=None, prompt_file="prompts/p.txt", one_of="ok"))
    os.symlink("../app/prompts", project.path / "cases/prompts")
    os.symlink(".", project.path / "cases/loop")
    project.commit_all()

    result = project.run_json(*flags)

    assert result["passed"] == DEFAULT_RUNS


@pytest.mark.parametrize("unc_path", ["//host/share/x", "\\\\host\\share\\x", "\\??\\UNC\\host\\x"])
def test_unc_path_is_rejected_before_it_is_resolved(project, unc_path):
    """On Windows, resolving a UNC path sends the user's credentials to its host."""
    project.write_cases(make_case(prompt_file=unc_path, json=True))
    program = (
        "import gate, os; resolve = os.path.realpath\n"
        "os.path.realpath = lambda path, **options: print(path) or resolve(path, **options)\n"
        "print(gate.run()['error'])"
    )

    process = project.run_command(sys.executable, "-B", "-c", program, env={"PYTHONPATH": ROOT})

    *resolved_paths, error = process.stdout.splitlines()
    assert "outside the project" in error
    assert not [path for path in resolved_paths if "/host/" in path]
