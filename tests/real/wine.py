"""The gate on Windows Python under Wine. Only tests/run-wine runs these tests.

Git for Windows is not installed, so they cover neither --baseline nor the hook.
"""

import json
import shutil
import subprocess

import pytest

from installers import CACHE, CONDA
from project import GATE_PATH, ROOT, get_statuses, make_case, make_cases

DEFAULT_RUNS = 3
HANG_TIMEOUT_SECONDS = 300  # expires only if the test fails
WINDOWS_PYTHON_PATH = CACHE / "windows/python.exe"
WINE_ENV = {
    "WINEPREFIX": CACHE / "wine",
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=",  # disables the prompts to download Mono and Gecko
    "LANG": "C.UTF-8",
}


@pytest.fixture(scope="module", autouse=True)
def windows_python():
    """Install Windows Python if it is missing, and stop wineserver after the last test."""
    if not WINDOWS_PYTHON_PATH.exists():
        create_command = [part.format(WINDOWS_PYTHON_PATH.parent) for part in CONDA]
        subprocess.run([*create_command, "--platform", "win-64", "python=3.11"], check=True)
    yield
    subprocess.run(["wineserver", "-k"], env={name: str(value) for name, value in WINE_ENV.items()})


def run_windows_python(project, *arguments):
    command = ["wine", WINDOWS_PYTHON_PATH, *arguments]
    return project.run_command(*command, env=WINE_ENV, input="", timeout=HANG_TIMEOUT_SECONDS)


def run_windows_json(project, *flags):
    """Run the gate with --json and `flags` on Windows Python, and return the parsed result."""
    process = run_windows_python(project, GATE_PATH, "--json", *flags)
    result = json.loads(process.stdout)
    assert result["exit"] == process.returncode
    return result


def test_replay_of_example_passes(project):
    for directory in ("cases", "runs/example"):
        shutil.copytree(ROOT / directory, project.path / directory)

    result = run_windows_json(project, "--replay", "runs/example")

    assert result["passed"] == 5 * DEFAULT_RUNS  # the example has 5 cases


def test_live_session_stores_replies_for_reuse(project, server):
    passing_cases = make_cases(20)
    project.write_cases(*passing_cases, make_case("bad", "no"))
    call_count = (len(passing_cases) + 1) * DEFAULT_RUNS

    result = run_windows_json(project)

    assert result["passed"] == len(passing_cases) * DEFAULT_RUNS
    assert get_statuses(result)["bad"] == "fail"
    assert len(server.pop_requests()) == call_count

    reuse_result = run_windows_json(project, "--reuse")

    assert reuse_result["reused"] == call_count
    assert not server.requests


def test_non_ascii_paths_ids_and_replies_are_preserved(project):
    project.write_file("cases/案例/提示 é.txt", "→ ✓\r\n")
    keys = {"prompt_file": ".\\提示 é.txt", "snapshot": True}
    project.write_cases(make_case("退款", None, **keys), name="cases/案例/a.jsonl")

    update_result = run_windows_json(project, "--update-snapshots", "--out", "прогоны")
    process = run_windows_python(project, GATE_PATH, "--show", "--reuse", "--out", "прогоны")

    assert update_result["ok"]
    assert process.returncode == 0
    assert "退款" in process.stdout
    assert "→ ✓" in process.stdout


def test_console_output_has_no_color_codes(project):
    project.write_cases(make_case())
    isatty_patch = "import os, runpy, sys; os.isatty = lambda _: True; "
    program = f"{isatty_patch}runpy.run_path(sys.argv.pop(), run_name='__main__')"

    output = run_windows_python(project, "-c", program, GATE_PATH).stdout

    assert output.endswith("Passed: the pass rate meets 90%.\n")
    assert "\x1b" not in output


def test_refused_connection_is_reported_with_hint(project, server):
    project.write_cases(make_case())
    server.__exit__()

    result = run_windows_json(project)

    assert "is the server running" in result["error"]
