"""Command-line flags and environment variables."""

import json

import pytest

import gate
from project import NO_ENDPOINT_ENV, make_case, make_cases


def test_help_lists_every_case_key_without_endpoint(project):
    process = project.run_gate("--help", env=NO_ENDPOINT_ENV)

    case_keys = {**gate.CASE_KEYS, **gate.CHECKS}
    missing_keys = [key for key in case_keys if f"\n  {key} " not in process.stdout]
    assert missing_keys == []


def test_version_flag_prints_module_version(project):
    process = project.run_gate("--version")

    assert process.stdout == f"gate {gate.__version__}\n"


@pytest.mark.parametrize(
    ("flags", "env", "expected_message"),
    [
        (["--min-pass", 90], {}, "write 0.9 for 90%"),
        (["--min-pass", "nan"], {}, "from 0 to 1"),
        (["--runs", 0], {}, "integer"),
        (["--runs", 1.5], {}, "integer"),
        (["--jobs", 0], {}, "integer"),
        (["--timeout", 0], {}, "seconds"),
        (["--up"], {}, "unrecognized"),
        (["--only", "a", "--only", "b*"], {}, '"b*" matches no id'),
        (["--cases", "nowhere"], {}, "nowhere: no cases"),
        (["--baseline", ""], {}, "--baseline is empty"),
        (["--if-changed"], {}, "requires --baseline"),
        (["--cases", "-", "--baseline", "HEAD"], {}, "--cases -"),
        (["--rev", "HEAD", "--update-snapshots"], {}, "cannot be used with --rev"),
        ([], {"MC_MODEL": " "}, "set MC_MODEL"),
        ([], {"MC_BASE_URL": None, "OPENAI_API_KEY": "k"}, "set OPENAI_BASE_URL"),
        ([], {"MC_BASE_URL": "localhost:1"}, "set MC_BASE_URL"),
        ([], {"MC_BASE_URL": "http://localhost:x"}, "set MC_BASE_URL"),
        ([], {"MC_BASE_URL": "http://u:secret@localhost"}, "use MC_API_KEY"),
        ([], {"MC_BASE_URL": "http://:secret@localhost"}, "use MC_API_KEY"),
        ([], {"MC_API_KEY": "secret\u200b"}, "not printable ASCII"),
    ],
)
def test_invalid_flag_or_environment_variable_is_rejected(
    project, server, flags, env, expected_message
):
    project.write_cases(make_case())
    project.commit_all()

    result = project.run_json(*flags, env=env)

    assert result == {"ok": False, "exit": 2, "error": result["error"]}
    assert expected_message in result["error"]
    assert "secret" not in result["error"]
    assert not server.requests
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize(
    ("checks", "env", "expected_message"),
    [
        ({"similar_to": "x"}, {}, "set MC_EMBED_MODEL"),
        ({"judge": "x"}, {"MC_JUDGE_API_KEY": "k"}, "set MC_JUDGE_BASE_URL"),
    ],
)
def test_missing_variable_for_graded_check_is_reported_before_first_request(
    project, server, checks, env, expected_message
):
    project.write_cases(make_case(**checks))

    result = project.run_json(env=env)

    assert expected_message in result["error"]
    assert not server.requests


@pytest.mark.parametrize(
    ("flags", "expected_models"), [([], ["m", "own"]), (["--model", "f"], ["f", "f"])]
)
def test_model_precedence_is_flag_then_params_then_environment(
    project, server, flags, expected_models
):
    project.write_cases(make_case(), make_case("b", params={"model": "own"}, one_of="ok"))

    project.run_gate("--runs", 1, "--jobs", 1, *flags)

    assert [request.body["model"] for request in server.requests] == expected_models


def test_only_flag_selects_cases_by_glob_or_exact_id(project):
    project.write_cases(*make_cases(12), make_case("a[1]"))

    result = project.run_json("--only", "c1*", "--only", "a[1]")

    assert [case["id"] for case in result["cases"]] == ["c1", "c10", "c11", "a[1]"]


def test_dry_run_prints_call_count_and_messages_without_writing_files(project):
    stdin = json.dumps(make_case(system="Be kind", judge="Kind."))

    process = project.run_gate(
        "--dry-run", "--show", "--cases", "-", input=stdin, env=NO_ENDPOINT_ENV
    )

    assert process.returncode == 0
    assert "Requests to send: 3" in process.stdout
    assert "system:\nBe kind\n\nuser:\nok" in process.stdout
    assert list(project.path.iterdir()) == []
