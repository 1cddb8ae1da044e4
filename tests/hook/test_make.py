"""Generated cases: the hook compares the output of its `make` command with the pushed file."""

import os
import random
import sys

import pytest

from project import Project
from pushes import (
    GENERATOR_SOURCE,
    MAKE_COMMAND,
    assert_hook_blocks_regression,
    configure_hook,
    is_blocked_by_regression,
    regenerate_cases,
)
from tools import require_tool

SHORT_HASH_LENGTH = 12  # as the hook prints a commit


def assert_blocked_as_stale(process):
    assert process.returncode != 0
    assert "cases/made.jsonl is stale. Run and commit: " in process.stderr


def assert_blocked_by_mismatch(process, name):
    """Assert that the hook's only error is that the file `name` differs from the pushed commit."""
    lines = process.stderr.splitlines()
    error, conclusion = (line for line in lines if line.startswith("pre-push:"))
    assert process.returncode != 0
    assert error.startswith("pre-push: make runs in the working tree.")
    assert error.endswith(f": {name}")
    assert conclusion.startswith("pre-push: blocked refs/")


def add_submodule(repo):
    """Commit the submodule "my library", which contains part.txt and made.txt."""
    library = Project(repo.path.with_name("library"))
    library.write_file("part.txt", "ok")
    library.write_file("made.txt", "ok")
    library.commit_all()
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", library.path, "my library")
    repo.run_git("config", "submodule.recurse", "true")
    repo.commit_all()


def read_working_tree_state(repo):
    """Return each path outside runs/ with its mode and content, runs/ symlinks, and the index."""
    entries = {}
    for directory, subdirectories, file_names in os.walk(repo.path):
        if directory == str(repo.path):
            subdirectories[:] = set(subdirectories) - {".git", "runs"}
        for path in (repo.path / directory / name for name in subdirectories + file_names):
            is_file = path.is_file() and not path.is_symlink()
            content = os.readlink(path) if path.is_symlink() else is_file and path.read_bytes()
            entries[path] = (path.lstat().st_mode, content)
    symlinks_in_runs = [path for path in repo.path.glob("runs/**/*") if path.is_symlink()]
    return entries, symlinks_in_runs, (repo.path / ".git/index").read_bytes()


def push_without_side_effects(repo, *refs):
    """Push `refs`, and assert that the working tree is unchanged and no temporary file remains."""
    temporary_directory = repo.path.with_name("temporary")
    temporary_directory.mkdir(exist_ok=True)
    original_state = read_working_tree_state(repo)
    process = repo.push_refs(*refs, env={"TMPDIR": temporary_directory})
    assert read_working_tree_state(repo) == original_state
    assert list(temporary_directory.iterdir()) == []
    return process


def test_regression_in_regenerated_cases_is_blocked(generated_cases_repo):
    assert_hook_blocks_regression(generated_cases_repo, regenerate_cases)


def test_stale_file_blocks_until_regenerated_and_committed(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("prompt.txt", "no")
    repo.commit_all()

    assert_blocked_as_stale(push_without_side_effects(repo))

    repo.run_command("sh", "-c", MAKE_COMMAND)

    assert_blocked_as_stale(push_without_side_effects(repo))

    repo.commit_all()

    assert is_blocked_by_regression(repo.push_refs())


@pytest.mark.parametrize("index_flag", ["", "--assume-unchanged", "--skip-worktree"])
def test_uncommitted_fix_to_pushed_file_blocks(generated_cases_repo, index_flag):
    repo = generated_cases_repo
    repo.write_file("prompt.txt", "no")
    repo.commit_all()
    repo.write_file("prompt.txt", "ok")
    if index_flag:
        repo.run_git("update-index", index_flag, "prompt.txt")

    process = push_without_side_effects(repo)

    assert_blocked_by_mismatch(process, "prompt.txt")


def test_file_deleted_in_commit_but_present_on_disk_blocks(generated_cases_repo):
    repo = generated_cases_repo
    repo.run_git("rm", "-q", "--cached", "prompt.txt")
    repo.run_git("commit", "-qm", "Untrack the prompt")

    process = repo.push_refs()

    assert_blocked_by_mismatch(process, "prompt.txt")


def test_unrelated_edits_do_not_block_push_that_keeps_generated_file(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("README.md", "Documentation only.")
    repo.commit_all()
    for name in ("app/my prompt.txt", "cases/a.jsonl", "notes.txt"):
        repo.write_file(name, "mine")
    os.utime(repo.path / "prompt.txt", (0, 0))

    process = push_without_side_effects(repo)

    assert process.returncode == 0


def test_output_file_missing_from_commit_is_reported(generated_cases_repo):
    repo = generated_cases_repo
    configure_hook(repo, make="python3 make.py > cases/new.jsonl")
    repo.commit_all()

    process = push_without_side_effects(repo)

    assert "does not have ./cases/new.jsonl" in process.stderr


def test_failing_command_blocks_even_if_output_matches(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("make.py", f"{GENERATOR_SOURCE}1 / 0")
    repo.commit_all()

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert "stale" not in process.stderr
    assert "ZeroDivisionError" in process.stderr
    assert "make failed" in process.stderr


@pytest.mark.parametrize(
    "make_command",
    [
        "python3 make.py >cases/made.jsonl",
        "python3 make.py  >  'cases/made.jsonl' ",
        "echo noise; python3 make.py | cat > ./cases/made.jsonl",
        "(cd app && cd .. && python3 make.py) > cases/made.jsonl",
    ],
)
def test_command_with_one_final_redirect_is_accepted(generated_cases_repo, make_command):
    repo = generated_cases_repo
    configure_hook(repo, make=make_command)
    regenerate_cases(repo, "ok, better")

    process = push_without_side_effects(repo)

    assert process.returncode == 0


@pytest.mark.parametrize(
    "make_command",
    [
        "make",
        "python3 writer.py",
        "python3 writer.py >> cases/made.jsonl",
        "python3 writer.py 2> cases/made.jsonl",
        "echo > .env && python3 make.py > cases/made.jsonl",
        "python3 make.py > cases/made.jsonl; make",
    ],
)
def test_command_in_other_form_is_rejected_without_running(generated_cases_repo, make_command):
    """Each command would overwrite an ignored file or uncommitted cases."""
    repo = generated_cases_repo
    repo.write_file("Makefile", ".env: ; cp .env.example .env\n")
    repo.write_file(".env.example", "KEY=")
    repo.write_file(
        "writer.py", "import os; open(os.path.dirname(__file__) + '/cases/made.jsonl', 'w')"
    )
    repo.write_file(".gitignore", repo.read_file(".gitignore") + ".env\n")
    repo.write_file("prompt.txt", "no")
    configure_hook(repo, make=make_command)
    repo.commit_all()
    repo.write_file(".env", "KEY=mine")
    repo.write_file("cases/made.jsonl", "mine")

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert 'must be "COMMAND > FILE", with no other' in process.stderr


def test_up_to_date_makefile_target_is_not_rebuilt(generated_cases_repo):
    repo = generated_cases_repo
    require_tool(repo, "make")
    repo.write_file("Makefile", "print: .env ; @python3 make.py\n.env: ; cp .env.example .env\n")
    repo.write_file(".env.example", "KEY=")
    repo.write_file(".git/info/exclude", ".env")
    repo.write_file(".env", "KEY=mine")
    configure_hook(repo, make="make -s print > cases/made.jsonl")
    regenerate_cases(repo, "ok, better")

    process = push_without_side_effects(repo)

    assert process.returncode == 0


def test_command_that_modifies_tracked_file_blocks_every_push(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("second.txt", "ok")
    repo.commit_all()
    assert repo.push_refs().returncode == 0
    repo.write_file("make.py", f"{GENERATOR_SOURCE}pathlib.Path('second.txt').write_text('no')")
    repo.commit_all()

    for _ in range(2):  # the second push starts with second.txt already modified
        process = repo.push_refs()

        assert process.returncode != 0
        assert "make changed a tracked file" in process.stderr


def test_editable_install_is_used_and_must_match_pushed_commit(generated_cases_repo):
    """Simulate `pip install -e .` with a .pth file that points at this working tree."""
    repo = generated_cases_repo
    repo.run_command(sys.executable, "-m", "venv", "--without-pip", "../venv")
    (site_packages,) = repo.path.parent.glob("venv/lib/*/site-packages")
    (site_packages / "shop.pth").write_text(str(repo.path / "src"))
    repo.write_file("src/shop.py", "text = 'ok'")
    repo.write_file("make.py", GENERATOR_SOURCE.replace("text = ", "from shop import text # "))
    configure_hook(repo, make="../venv/bin/python make.py > cases/made.jsonl")
    repo.commit_all()

    assert push_without_side_effects(repo).returncode == 0

    repo.run_git("checkout", "-q", "-b", "broken")
    repo.write_file("src/shop.py", "text = 'no'")
    repo.commit_all()

    assert_blocked_as_stale(repo.push_refs())

    repo.run_git("checkout", "-q", "main")

    process = repo.push_refs("broken")

    assert_blocked_by_mismatch(process, "src/shop.py")
    assert repo.run_git("rev-parse", "broken")[:SHORT_HASH_LENGTH] in process.stderr


def test_branch_already_merged_into_main_needs_no_checkout(generated_cases_repo):
    repo = generated_cases_repo
    repo.run_git("branch", "old")
    regenerate_cases(repo, "ok, better")

    assert repo.push_refs("main").returncode == 0
    assert repo.push_refs("old").returncode == 0


def test_tags_on_already_pushed_commits_need_no_checkout(generated_cases_repo):
    repo = generated_cases_repo
    repo.run_git("tag", "v1")
    repo.run_git("checkout", "-q", "-b", "release")
    regenerate_cases(repo, "ok, patched")
    repo.run_git("tag", "v1.1")
    assert repo.push_refs().returncode == 0
    repo.run_git("checkout", "-q", "main")
    regenerate_cases(repo, "ok, better")
    repo.run_git("tag", "v2")

    process = repo.push_refs("--tags")

    assert process.returncode == 0


def test_tag_on_stale_commit_pushed_with_no_verify_is_blocked(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("prompt.txt", "no")
    repo.commit_all()
    repo.push_refs("main:wip", "--no-verify")

    process = repo.push_refs("main:refs/tags/v1")

    assert_blocked_as_stale(process)


def test_crlf_output_is_normalized_before_comparison(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file(".gitattributes", "hooks/* eol=lf")
    repo.write_file("make.py", GENERATOR_SOURCE.replace("}))", "}), end='\\r\\n')"))
    repo.run_git("config", "core.autocrlf", "true")
    regenerate_cases(repo, "ok, better")
    assert "\r" in (repo.path / "cases/made.jsonl").read_bytes().decode()

    process = repo.push_refs()

    assert process.returncode == 0


def test_submodule_is_used_and_must_match_pushed_commit(generated_cases_repo):
    repo = generated_cases_repo
    add_submodule(repo)
    repo.write_file("make.py", GENERATOR_SOURCE.replace("prompt.txt", "my library/part.txt"))
    repo.commit_all()

    assert repo.push_refs().returncode == 0

    repo.write_file("my library/part.txt", "no")
    repo.run_git("-C", "my library", "commit", "-qam", "Edit")
    repo.commit_all()

    assert_blocked_as_stale(repo.push_refs())

    repo.run_git("-C", "my library", "checkout", "-q", "HEAD~")

    assert_blocked_by_mismatch(push_without_side_effects(repo), "my library")


def test_dirty_submodule_blocks_even_if_git_status_ignores_it(generated_cases_repo):
    repo = generated_cases_repo
    add_submodule(repo)
    repo.run_git("config", "submodule.my library.ignore", "dirty")
    repo.write_file("my library/part.txt", "mine")

    process = repo.push_refs()

    assert_blocked_by_mismatch(process, "my library")


def test_stale_file_in_monorepo_subdirectory_blocks_until_regenerated(generated_cases_repo):
    repo = generated_cases_repo
    (repo.path / ".git/hooks/pre-push").unlink()
    (repo.path / "bot").mkdir()
    for name in ("gate.py", "cases", "hooks", "app", "make.py", "helper.py", "prompt.txt"):
        (repo.path / name).rename(repo.path / "bot" / name)
    repo.commit_all()
    repo.push_refs("main", "--no-verify")
    assert repo.run_command("sh", "bot/hooks/pre-push", "--install").returncode == 0
    repo.write_file("bot/prompt.txt", "ok, better")
    repo.commit_all()

    assert_blocked_as_stale(repo.push_refs())

    repo.run_command("sh", "-c", f"cd bot && {MAKE_COMMAND}")
    repo.commit_all()

    assert repo.push_refs().returncode == 0


def edit_assume_unchanged_file(repo):
    repo.run_git("update-index", "--assume-unchanged", "cases/a.jsonl")
    repo.write_file("cases/a.jsonl", "mine")


UNCOMMITTED_CHANGES = [
    edit_assume_unchanged_file,
    lambda repo: repo.write_file(".env", "mine"),
    lambda repo: repo.write_file("node_modules/a/b.js", "mine"),
    lambda repo: repo.write_file("cases/made.jsonl", "mine"),
    lambda repo: repo.write_file("my library/made.txt", "mine"),
    lambda repo: repo.write_file("my library/new.txt", "mine"),
    lambda repo: repo.write_file("-n é/'a\" $(b) *.txt", "mine"),
    lambda repo: repo.write_file("-n é/'a\" $(b) *.log", "mine"),
    lambda repo: repo.write_file("logs/old/a.log", "mine"),
    lambda repo: repo.write_file("app/__pycache__/a.pyc", "mine"),
    lambda repo: repo.write_file(".venv/.gitignore", "*"),
    lambda repo: (repo.path / ".venv/empty").mkdir(parents=True),
    lambda repo: (repo.path / "empty").mkdir(),
    lambda repo: (repo.path / "link.log").symlink_to("app"),
    lambda repo: (repo.path / "my library/part.txt").unlink(),
    lambda repo: repo.run_git("mv", "app/my prompt.txt", "moved.txt"),
    lambda repo: repo.run_git("add", repo.write_file("staged.txt", "mine")),
]


@pytest.mark.parametrize("last_statement", ["", "1 / 0"], ids=["passes", "fails"])
@pytest.mark.parametrize("seed", range(5))
def test_push_preserves_uncommitted_and_ignored_files(generated_cases_repo, seed, last_statement):
    repo = generated_cases_repo
    add_submodule(repo)
    repo.write_file(".gitignore", repo.read_file(".gitignore") + "*.log\n.env\nnode_modules/\n")
    regenerate_cases(repo, "ok, better")
    repo.push_refs("main", "--no-verify")
    repo.write_file("make.py", f"{GENERATOR_SOURCE}{last_statement}\n")
    repo.commit_all()
    change_count = 4 * seed  # from none to nearly all of UNCOMMITTED_CHANGES
    for apply_change in random.Random(seed).sample(UNCOMMITTED_CHANGES, change_count):
        apply_change(repo)

    process = push_without_side_effects(repo)

    expected_message = "ZeroDivisionError" if last_statement else "Passed"
    assert expected_message in process.stdout + process.stderr
    assert bool(process.returncode) == bool(last_statement)
