"""When `make` requires a clean working tree, and how the hook reports each cause of a mismatch."""

import pytest

from pushes import MAKE_COMMAND, is_blocked_by_regression, regenerate_cases

OVERRIDE_GENERATOR_SOURCE = """
import json, pathlib
paths = [pathlib.Path("override.txt"), pathlib.Path("prompt.txt")]
text = next(path for path in paths if path.exists()).read_text()
print(json.dumps({"id": "made", "prompt": text, "must_contain": "ok"}))
"""


@pytest.fixture
def override_repo(generated_cases_repo):
    """Return a pushed repository whose generator prefers override.txt to prompt.txt."""
    generated_cases_repo.write_file("make.py", OVERRIDE_GENERATOR_SOURCE)
    generated_cases_repo.commit_all()
    assert generated_cases_repo.push_refs().returncode == 0
    return generated_cases_repo


def run_generator(repo):
    assert repo.run_command("sh", "-c", MAKE_COMMAND).returncode == 0


def read_file_states(repo):
    """Return the content and modification time of the index and of each file outside runs/."""
    paths = [repo.path / ".git/index"]
    for path in repo.path.rglob("*"):
        if path.is_file() and path.relative_to(repo.path).parts[0] not in (".git", "runs"):
            paths.append(path)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def push_without_side_effects(repo):
    """Push HEAD, and assert that the hook changes no file."""
    expected_states = read_file_states(repo)
    process = repo.push_refs()
    assert read_file_states(repo) == expected_states
    return process


@pytest.mark.parametrize("index_flag", ["--no-assume-unchanged", "--assume-unchanged"])
def test_uncommitted_fix_in_second_file_blocks_push(override_repo, index_flag):
    repo = override_repo
    repo.write_file("prompt.txt", "no")
    repo.commit_all()
    repo.run_git("update-index", index_flag, "make.py")
    repo.write_file("make.py", OVERRIDE_GENERATOR_SOURCE.replace(": text", ': text + ", ok"'))
    run_generator(repo)
    repo.run_git("commit", "-m", "Regenerate", "cases/made.jsonl")

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert "Commit or stash: make.py\n" in process.stderr


def test_new_file_omitted_by_commit_all_blocks_until_committed(override_repo):
    repo = override_repo
    repo.write_file("prompt.txt", "no")
    repo.write_file("override.txt", "ok, fixed")
    run_generator(repo)
    repo.run_git("commit", "-am", "Edit")

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert "Commit or stash: override.txt\n" in process.stderr

    repo.commit_all()

    assert push_without_side_effects(repo).returncode == 0


def test_unrelated_dirty_file_is_allowed_if_generated_file_is_unchanged(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("README.md", "text")
    repo.commit_all()
    repo.write_file("notes.txt", "draft")

    assert push_without_side_effects(repo).returncode == 0


def test_regression_in_clean_tree_is_blocked_without_side_effects(generated_cases_repo):
    regenerate_cases(generated_cases_repo, "no")

    assert is_blocked_by_regression(push_without_side_effects(generated_cases_repo))


@pytest.mark.parametrize("source", ["", "print(open('cases/made.jsonl').read(), end='')"])
def test_nonzero_exit_code_is_reported_as_make_failure(generated_cases_repo, source):
    repo = generated_cases_repo
    repo.write_file("make.py", f"{source}\nraise SystemExit('generator error')")
    repo.commit_all()

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert "generator error" in process.stderr
    assert "make failed: python3 make.py" in process.stderr
    assert "stale" not in process.stderr


def test_committed_prompt_change_is_reported_as_stale_file(generated_cases_repo):
    repo = generated_cases_repo
    repo.write_file("prompt.txt", "ok, better")
    repo.commit_all()

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert f"cases/made.jsonl is stale. Run and commit: {MAKE_COMMAND}" in process.stderr
    assert "make failed" not in process.stderr


@pytest.mark.parametrize("draft_name", ["prompt.txt", "override.txt"])
def test_uncommitted_draft_is_named_without_advice_to_commit(override_repo, draft_name):
    repo = override_repo
    repo.write_file("README.md", "text")
    repo.commit_all()
    repo.write_file(draft_name, "ok, draft")
    run_generator(repo)

    process = push_without_side_effects(repo)

    assert process.returncode != 0
    assert f"after you stash: {draft_name}\n" in process.stderr
    assert "Run and commit" not in process.stderr
