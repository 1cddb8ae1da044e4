import pytest

from project import Project, make_case, make_cases
from server import Server


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def project(tmp_path, server):
    return Project(tmp_path / "my project", server.url)


@pytest.fixture
def unpushed_repo(project):
    """Return a repository with the hook installed and 10 cases, of which one has a prompt file.

    If that case fails, the pass rate still meets the threshold, so only a baseline detects it.
    """
    project.write_cases(
        *make_cases(9), make_case("x", None, prompt_file="../app/my prompt.txt", must_contain="ok")
    )
    project.write_file("app/my prompt.txt", "ok")
    project.install_hook()
    return project


@pytest.fixture
def repo(unpushed_repo):
    """Return `unpushed_repo` after pushing main without running the hook."""
    assert unpushed_repo.push_refs("main", "--no-verify").returncode == 0
    return unpushed_repo
