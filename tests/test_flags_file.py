"""Default flags in gate.flags."""

import json
import sys

import pytest

from project import GATE_PATH, make_case, make_cases


@pytest.fixture(autouse=True)
def write_default_case(project):
    project.write_cases(make_case())


@pytest.mark.parametrize(
    "content",
    [
        "# Don't use --model\n--runs '2' # comment\n",
        "--runs\n2\n",
        "\ufeff--runs=2\r\n--jobs 1\r\n--timeout 60\r\n",
        "--runs 2\r\n".encode("utf-16"),
    ],
)
def test_supported_syntax_or_encoding_sets_run_count(project, content):
    project.write_file("gate.flags", content)

    assert project.run_json()["total"] == 2


def test_run_function_applies_cases_threshold_and_output_directory(project):
    project.write_cases(make_case("b"), make_case("c", "no"), name="my cases/a.jsonl")
    project.write_file("gate.flags", '--cases "my cases" --min-pass 0.5 --out output')
    program = (
        f"import json, sys; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate\n"
        "print(json.dumps(gate.run()))"
    )

    result = json.loads(project.run_command(sys.executable, "-B", "-c", program).stdout)

    assert result["pass_rate"] == 0.5
    assert result["ok"] is True
    assert (project.path / "output").is_dir()


def test_command_line_overrides_file(project):
    project.write_file("gate.flags", "--runs 2")

    assert project.run_json("--runs", 1)["total"] == 1


def test_rev_reads_committed_file(project):
    project.write_file("gate.flags", "--runs 2")
    project.commit_all()
    project.write_file("gate.flags", "--runs 1")

    assert project.run_json("--rev", "HEAD")["total"] == 2


def test_rev_warns_if_commit_lacks_file(project):
    project.commit_all()
    project.write_file("gate.flags", "--runs 1")

    assert "gate.flags" in project.run_gate("--rev", "HEAD").stderr


@pytest.mark.parametrize("line", ["--model m", "--dry-run", "--runs 0", "--cases 'a"])
def test_disallowed_flag_or_invalid_value_is_reported_with_location(project, line):
    project.write_file("gate.flags", f"--jobs 1\n{line}\n")

    assert "gate.flags:2: " in project.run_json()["error"]


def test_help_works_with_invalid_file(project):
    project.write_file("gate.flags", "--nope")

    assert project.run_gate("--help").returncode == 0


def test_baseline_with_identical_requests_is_reported(project):
    project.commit_all()

    process = project.run_gate("--baseline", "HEAD")

    assert "No request differs from the baseline" in process.stdout + process.stderr


def test_cases_moved_through_flags_file_are_still_compared_with_baseline(project):
    project.write_cases(*make_cases(11), make_case("x", "ok"))
    project.commit_all()
    project.run_git("mv", "cases", "evals")
    project.write_cases(*make_cases(11), make_case("x", "no"), name="evals/a.jsonl")
    project.write_file("gate.flags", "--cases evals")

    result = project.run_json("--baseline", "HEAD")

    assert result["verdict"] == "Failed: x regressed."
