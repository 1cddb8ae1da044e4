"""Providers: a function passed to gate.main or gate.run, which replaces the endpoint."""

import json
import sys
import textwrap

import pytest

from project import GATE_PATH, NO_ENDPOINT_ENV, make_case

ANSWER = {"role": "assistant", "content": "ok"}
FUNCTION = {"name": "refund", "arguments": "{}"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]}
TOOL_RESULT = {"role": "tool", "tool_call_id": "1", "content": "ok"}
MAIN = "gate.main(provider=provide)"


@pytest.fixture(autouse=True)
def write_default_case(project):
    project.write_cases(make_case())


def run_provider(project, body, *flags, setup="", entry=MAIN, env=NO_ENDPOINT_ENV):
    """Run `setup`, define provide(request) with `body`, and run `entry`, in a subprocess."""
    program = (
        f"import json, sys; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate\n{setup}\n"
        f"def provide(request):\n{textwrap.indent(body, '    ')}\n{entry}"
    )
    return project.run_command(sys.executable, "-B", "-c", program, "--json", *flags, env=env)


def test_mock_under_run_receives_only_messages_and_case_params(project):
    project.write_cases(make_case(params={"seed": 1}, must_contain="ok"))
    entry = "gate.run([], provider=mock); print(json.dumps(mock.call_args.args))"
    setup = "from unittest.mock import Mock; mock = Mock(return_value='ok')"

    process = run_provider(project, "pass", setup=setup, entry=entry)

    expected_request = {"messages": [{"role": "user", "content": "ok"}], "seed": 1}
    assert json.loads(process.stdout) == [expected_request]


def test_modified_request_does_not_affect_later_runs(project):
    assert run_provider(project, "return request['messages'].pop()['content']").returncode == 0


def test_openai_message_objects_are_accepted(project):
    pytest.importorskip("openai")
    project.write_cases(make_case(tool_call={"name": "refund"}, must_contain="ok"))
    setup = "from openai.types.chat import ChatCompletionMessage as Message"
    body = f"return [Message(**{CALL}), {TOOL_RESULT}, Message(**{ANSWER})]"

    assert run_provider(project, body, setup=setup).returncode == 0


@pytest.mark.parametrize(
    ("checks", "output", "expected_reasons"),
    [
        ({"must_contain": "ok"}, [ANSWER, {**ANSWER, "content": "no"}], ["missing:ok"]),
        ({"must_not_contain": "bad"}, [{**ANSWER, "content": "bad"}, ANSWER], ["banned:bad"]),
        ({"must_not_contain": "refund"}, [CALL, TOOL_RESULT, ANSWER], ["banned:refund"]),
        ({"must_not_contain": "bad"}, [CALL, {**TOOL_RESULT, "content": "bad"}, ANSWER], []),
        ({"tool_call": False}, [CALL, TOOL_RESULT, ANSWER], ["tool:called refund, expected none"]),
        ({"tool_call": False}, [CALL, TOOL_RESULT, {**ANSWER, "content": " "}], ["empty"]),
        ({"tool_call": {"name": "refund"}}, [CALL, TOOL_RESULT], ["empty"]),
        ({"tool_call": {"name": "refund"}}, [{**CALL, "content": "Wait."}, TOOL_RESULT], ["empty"]),
        ({"tool_call": {"name": "refund"}}, [CALL], []),
    ],
    ids=[
        "text only in earlier message",
        "earlier banned text",
        "earlier banned tool",
        "banned text only in tool result",
        "earlier unexpected call",
        "blank last message",
        "final tool result",
        "final tool result after text",
        "final tool call",
    ],
)
def test_checks_on_message_list_give_expected_reasons(project, checks, output, expected_reasons):
    project.write_cases(make_case(**checks))

    process = run_provider(project, f"return {output}")

    assert json.loads(process.stdout)["cases"][0]["reasons"] == expected_reasons
    assert process.returncode == (1 if expected_reasons else 0)


def test_graded_checks_send_provider_reply_to_endpoint(project, server):
    embeddings = {"data": [{"embedding": [1]}] * 2}
    judgment = '{"reason": "rude", "pass": false}'
    server.handler = lambda request: embeddings if "input" in request.body else judgment
    project.write_cases(make_case(similar_to="ok", judge="Kind."))

    process = run_provider(project, "return 'from the app'", env={"MC_EMBED_MODEL": "e"})

    assert json.loads(process.stdout)["cases"][0]["reasons"] == ["judge:rude"]
    assert ["from the app" in str(request.body) for request in server.requests] == [True, True]


@pytest.mark.parametrize(
    "expression",
    [
        None,
        [],
        ANSWER,
        [{"role": "user", "content": "ok"}, ANSWER],
        [{"role": "system", "content": "ok"}, ANSWER],
        [TOOL_RESULT, ANSWER],
        [{**ANSWER, "toolCalls": [FUNCTION]}],
        [{**ANSWER, "content": [{"type": "tool_use", "name": "refund", "input": {}}]}],
        "(text for text in ['ok'])",
        "__import__('asyncio').sleep(0, 'ok')",
    ],
    ids=str,
)
def test_invalid_output_is_error_that_names_expected_shape(project, expression):
    process = run_provider(project, f"return {expression}")

    assert process.returncode == 2
    assert "must return a string, or a list" in json.loads(process.stdout)["error"]


def test_string_under_tool_call_check_is_error(project):
    project.write_cases(make_case(tool_call={"name": "refund"}))

    process = run_provider(project, "return 'ok'")

    assert process.returncode == 2
    assert "but got a string" in process.stdout


def test_sqlite_connection_of_calling_thread_is_usable(project):
    setup = "import sqlite3; connection = sqlite3.connect(':memory:')"
    body = "return connection.execute('select ?', ['ok']).fetchone()[0]"

    assert run_provider(project, body, setup=setup).returncode == 0


def test_sigint_runs_finally_block_and_exits_with_130(project):
    setup = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    body = "try: signal.raise_signal(signal.SIGINT)\nfinally: print('cleaned up')"

    process = run_provider(project, body, setup=setup)

    assert process.returncode == 130
    assert "cleaned up" in process.stderr


def test_jobs_flag_calls_provider_concurrently(project):
    setup = "import threading; barrier = threading.Barrier(3, timeout=60)"

    process = run_provider(project, "barrier.wait(); return 'ok'", "--jobs", 3, setup=setup)

    assert process.returncode == 0


@pytest.mark.parametrize("exception", ["ValueError('private text')", "SystemExit(0)"])
def test_exception_in_last_xfail_case_aborts_without_retry_or_leak(project, exception):
    project.write_cases(make_case(), make_case("b", "bad", must_contain="ok", xfail="known bug"))
    body = f"if 'bad' in str(request): raise {exception}\nreturn 'ok'"

    process = run_provider(project, body, "--runs", 1)

    files = [path for path in (project.path / "runs").rglob("*") if path.is_file()]
    assert process.returncode == 2
    assert process.stderr.count("Traceback") == 1
    assert f"raised {exception.partition('(')[0]}" in process.stdout
    assert "private text" not in process.stdout
    assert files
    assert not any("private text" in path.read_text() for path in files)


@pytest.mark.parametrize(
    "statement", ["print('noise')", "os.system('echo noise')", "logging.error('noise')"]
)
def test_provider_output_goes_to_stderr_and_leaves_json_valid(project, statement):
    setup = "import logging, os; logging.basicConfig(stream=sys.stdout)"

    process = run_provider(project, f"{statement}; return 'ok'", setup=setup)

    assert json.loads(process.stdout)["ok"] is True
    assert "noise" in process.stderr


def test_unclosed_file_is_flushed_at_exit(project):
    setup = "log = open('app.log', 'w')"

    run_provider(project, "log.write('called'); return 'ok'", "--runs", 1, setup=setup)

    assert project.read_file("app.log") == "called"


@pytest.mark.parametrize("entry", [MAIN, "gate.main()"])
def test_stored_replies_are_replayed_with_or_without_provider(project, entry):
    directory = json.loads(run_provider(project, "return 'ok'").stdout)["run"]

    process = run_provider(project, "raise ValueError", "--replay", directory, entry=entry)

    assert process.returncode == 0


def test_endpoint_run_does_not_reuse_provider_replies(project, server):
    run_provider(project, "return 'ok'", "--runs", 1, env={})

    project.run_gate("--runs", 1, "--reuse")

    assert len(server.requests) == 1


@pytest.mark.parametrize("flags", [["--baseline", "HEAD"], ["--rev", "HEAD"], ["--reuse"]])
def test_flag_that_assumes_unchanged_code_is_rejected(project, flags):
    project.commit_all()

    process = run_provider(project, "return 'ok'", *flags)

    assert process.returncode == 2
    assert "cannot be used with a provider" in process.stdout


def test_judge_without_endpoint_is_error_before_first_call(project):
    project.write_cases(make_case(judge="Kind."))

    process = run_provider(project, "print('called'); return 'ok'")

    assert process.returncode == 2
    assert "set MC_" in process.stdout
    assert "called" not in process.stderr


def test_dry_run_shows_request_without_calling_provider(project):
    process = run_provider(project, "raise ValueError", "--dry-run", "--show")

    assert process.returncode == 0
    assert "messages" in process.stdout
    assert "temperature" not in process.stdout


@pytest.mark.parametrize("ending", ["return key", "raise ValueError(key)"])
def test_key_that_provider_loads_into_environment_is_redacted(project, ending):
    project.write_cases(make_case(max_words=0))
    body = f"key = os.environ['OTHER_API_KEY'] = 'sk-' + 'a1' * 10\n{ending}"

    process = run_provider(project, body, setup="import os")

    stored_text = "".join(path.read_text() for path in project.path.glob("runs/*/*"))
    assert "[key]" in process.stdout + process.stderr
    assert "sk-a1a1" not in process.stdout + process.stderr + stored_text


def test_provider_that_changes_working_directory_keeps_its_run_directory(project):
    process = run_provider(project, "os.chdir('/'); return 'ok'", setup="import os")

    assert process.returncode == 0
    assert (project.path / json.loads(process.stdout)["run"] / "report.md").exists()
