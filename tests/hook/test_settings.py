"""The hook's settings in gate.flags and hooks/pre-push.conf, and upgrades from earlier hooks."""

import pytest

from project import NO_ENDPOINT_ENV, ROOT
from pushes import (
    GENERATOR_SOURCE,
    MAKE_COMMAND,
    assert_hook_blocks_regression,
    commit_prompt,
    configure_hook,
    is_blocked_by_regression,
    regenerate_cases,
)

CONFIG_PATH = "hooks/pre-push.conf"
MAKE_LINE = f'make="{MAKE_COMMAND}"'
DOTENV_LINE = "if [ -f .env ]; then set -a; . ./.env; set +a; fi"
STALE_MESSAGE = "cases/made.jsonl is stale"
RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.4.0"]
OLD_FLAGS = "--runs 2 --min-pass 0.5"


def read_stored_hook(version):
    return (ROOT / "tests/stored" / version / "pre-push").read_text()


def copy_current_hook(repo):
    repo.write_file("hooks/pre-push", (ROOT / "hooks/pre-push").read_bytes())


def set_inline_flags(repo, flags):
    text = repo.read_file("hooks/pre-push")
    repo.write_file("hooks/pre-push", text.replace('\nflags=""', f'\nflags="{flags}"'))


def write_dotenv(repo):
    repo.write_file(".git/info/exclude", ".env\n")
    repo.write_file(".env", "".join(f"{name}={repo.env[name]}\n" for name in NO_ENDPOINT_ENV))


def commit_prompt_without_regenerating(repo):
    repo.write_file("prompt.txt", "no")
    repo.commit_all()


def run_installer(repo):
    return repo.run_command("sh", "hooks/pre-push", "--install")


def test_committed_flags_file_overrides_working_tree_copy(repo, server):
    configure_hook(repo, flags="--runs 2")
    commit_prompt(repo, "ok, better")
    configure_hook(repo, flags="--runs 4")

    process = repo.push_refs()

    assert process.returncode == 0
    assert len(server.requests) == 2  # the committed --runs, for the one changed case


def test_model_in_flags_file_blocks_push(repo):
    configure_hook(repo, flags="--model other")
    commit_prompt(repo, "no")

    process = repo.push_refs()

    assert process.returncode != 0
    assert "gate.flags:1: --model" in process.stderr


@pytest.mark.parametrize("flags", ["--model other", "--runs 2 --model=other"])
def test_model_in_inline_flags_blocks_push_and_names_params_model(repo, flags):
    set_inline_flags(repo, flags)
    commit_prompt(repo, "no")

    process = repo.push_refs()

    assert process.returncode != 0
    assert "Set params.model" in process.stderr


def test_config_loads_endpoint_from_dotenv(repo):
    write_dotenv(repo)
    repo.write_file(CONFIG_PATH, DOTENV_LINE)

    assert_hook_blocks_regression(repo, env=NO_ENDPOINT_ENV)


def test_config_without_dotenv_file_uses_environment(repo):
    repo.write_file(CONFIG_PATH, DOTENV_LINE)

    assert_hook_blocks_regression(repo)


def test_sparse_checkout_reads_config_from_head(generated_cases_repo):
    repo = generated_cases_repo
    repo.run_git("sparse-checkout", "set", "app", "cases")
    assert not (repo.path / CONFIG_PATH).exists()
    commit_prompt_without_regenerating(repo)

    process = repo.push_refs()

    assert STALE_MESSAGE in process.stderr


@pytest.mark.parametrize(
    "text",
    [
        f"# comment\r\n{MAKE_LINE}\r\n{DOTENV_LINE}\r\n",
        f"\ufeff{MAKE_LINE}\n",
        f"make='{MAKE_COMMAND}' # comment",
        'make="python3 \\"make.py\\" > cases/made.jsonl"',
    ],
    ids=["CRLF", "BOM", "single quotes", "escaped quotes"],
)
def test_config_variant_sets_make(generated_cases_repo, text):
    repo = generated_cases_repo
    repo.write_file(CONFIG_PATH, text)
    commit_prompt_without_regenerating(repo)

    process = repo.push_refs()

    assert STALE_MESSAGE in process.stderr


@pytest.mark.parametrize(
    "line",
    [
        f'make = "{MAKE_COMMAND}"',
        f'make= "{MAKE_COMMAND}"',
        f'make: "{MAKE_COMMAND}"',
        f'MAKE="{MAKE_COMMAND}"',
        f"make={MAKE_COMMAND}",
        'make="python3 make.py" > cases/made.jsonl',
    ],
)
def test_mistyped_make_blocks_push_and_preserves_file(generated_cases_repo, line):
    repo = generated_cases_repo
    repo.write_file(CONFIG_PATH, f"# comment\n{line}\n")
    commit_prompt_without_regenerating(repo)

    process = repo.push_refs()

    assert repo.run_git("status", "--porcelain") == ""
    assert process.returncode != 0
    assert f'{CONFIG_PATH}:2: expected make="COMMAND > FILE"' in process.stderr


def test_config_with_syntax_error_blocks_push(repo):
    repo.write_file(CONFIG_PATH, "if [ -f .env ]; then\n")
    repo.commit_all()

    process = repo.push_refs()

    assert process.returncode != 0
    assert f"{CONFIG_PATH} has a shell syntax error" in process.stderr


@pytest.fixture
def old_repo(repo):
    """Return a pushed repository with the 0.4.0 hook and stub, which set flags, make and .env."""
    text = read_stored_hook("0.4.0").replace('\nmake=""', f"\n{MAKE_LINE}")
    repo.write_file("hooks/pre-push", text.replace(f"# {DOTENV_LINE}", DOTENV_LINE))
    set_inline_flags(repo, OLD_FLAGS)
    (repo.path / ".git/hooks/pre-push").unlink()
    assert run_installer(repo).returncode == 0
    write_dotenv(repo)
    repo.env = repo.make_env(NO_ENDPOINT_ENV)
    repo.write_file("make.py", GENERATOR_SOURCE)
    repo.write_file("helper.py", "")
    repo.write_file(".gitignore", "__pycache__/\n")
    regenerate_cases(repo, "ok")
    assert repo.push_refs("main", "--no-verify").returncode == 0
    return repo


def upgrade_hook(repo, flags=OLD_FLAGS, config_lines=(MAKE_LINE, DOTENV_LINE)):
    copy_current_hook(repo)
    configure_hook(repo, flags=flags)
    repo.write_file(CONFIG_PATH, "\n".join(config_lines))
    repo.commit_all()


def test_old_hook_blocks_regression_with_current_gate(old_repo):
    assert_hook_blocks_regression(old_repo, regenerate_cases)


def test_complete_upgrade_keeps_make_and_dotenv(old_repo):
    upgrade_hook(old_repo)

    assert_hook_blocks_regression(old_repo, regenerate_cases)

    old_repo.write_file("prompt.txt", "ok, not regenerated")
    old_repo.commit_all()

    assert STALE_MESSAGE in old_repo.push_refs().stderr


def test_upgrade_with_cases_flag_is_compared_with_old_baseline(repo):
    repo.write_file("hooks/pre-push", read_stored_hook("0.4.0"))
    set_inline_flags(repo, "--cases evals")
    repo.run_git("mv", "cases", "evals")
    repo.commit_all()
    repo.push_refs("main", "--no-verify")
    upgrade_hook(repo, flags="--cases evals", config_lines=[])
    commit_prompt(repo, "no")

    assert is_blocked_by_regression(repo.push_refs())
    assert is_blocked_by_regression(repo.push_refs("HEAD:refs/heads/topic"))


@pytest.mark.parametrize("uncommitted_flags", [None, OLD_FLAGS])
def test_upgrade_without_committed_flags_is_blocked(old_repo, uncommitted_flags):
    upgrade_hook(old_repo, flags=None)
    configure_hook(old_repo, flags=uncommitted_flags)

    process = old_repo.push_refs()

    assert process.returncode != 0
    assert "set flags. Commit their value in gate.flags." in process.stderr


@pytest.mark.parametrize("uncommitted_make", [None, MAKE_COMMAND])
def test_upgrade_without_committed_make_is_blocked(old_repo, uncommitted_make):
    upgrade_hook(old_repo, config_lines=[f"# {MAKE_LINE}", DOTENV_LINE])
    configure_hook(old_repo, make=uncommitted_make)

    process = old_repo.push_refs()

    assert process.returncode != 0
    assert f"Commit that line in {CONFIG_PATH}" in process.stderr


def test_upgrade_without_dotenv_line_blocks_prompt_change(old_repo):
    upgrade_hook(old_repo, config_lines=[MAKE_LINE])
    regenerate_cases(old_repo, "ok, better")

    process = old_repo.push_refs()

    assert process.returncode != 0
    assert "no verdict on the prompt" in process.stderr


def test_upgrade_with_explicitly_empty_settings_is_allowed(old_repo):
    upgrade_hook(old_repo, flags="", config_lines=['make=""'])

    assert old_repo.push_refs().returncode == 0


@pytest.mark.parametrize("version", RELEASES)
def test_stub_of_earlier_release_runs_current_hook(repo, version):
    repo.write_file("hooks/pre-push", read_stored_hook(version))
    (repo.path / ".git/hooks/pre-push").unlink()
    assert run_installer(repo).returncode == 0
    copy_current_hook(repo)

    assert_hook_blocks_regression(repo)


def test_installer_accepts_old_stub(old_repo):
    upgrade_hook(old_repo)

    process = run_installer(old_repo)

    assert process.returncode == 0
    assert "already installed" in process.stderr


@pytest.mark.parametrize("version", RELEASES)
def test_installer_reports_outdated_copy_and_preserves_it(repo, version):
    repo.write_file(".git/hooks/pre-push", read_stored_hook(version))

    process = run_installer(repo)

    assert process.returncode != 0
    assert "is an outdated copy" in process.stderr
    assert repo.read_file(".git/hooks/pre-push") == read_stored_hook(version)
