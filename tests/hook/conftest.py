import pytest

from pushes import GENERATOR_SOURCE, MAKE_COMMAND, configure_hook, regenerate_cases


@pytest.fixture
def generated_cases_repo(repo):
    """Return a pushed repository in which make.py generates one of the case files."""
    configure_hook(repo, make=MAKE_COMMAND)
    repo.write_file("make.py", GENERATOR_SOURCE)
    repo.write_file(".gitignore", "helper.py\n__pycache__/\n")
    repo.write_file("helper.py", "")  # ignored by git, like a package installed in .venv
    regenerate_cases(repo, "ok")
    assert repo.push_refs().returncode == 0
    return repo
