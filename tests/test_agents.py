"""The sample agent, and the manual's samples of providers."""

import contextlib
import json
import re
import shutil
import sqlite3
import sys

import pytest
import yaml

from pages import get_sample
from project import GATE_PATH, ROOT, get_statuses, make_case
from server import make_tool_call
from tools import require_tool

AGENT_PATH = "cases/recipes/agent.py"
ECHO_AGENT = """
def respond(messages):
    open("../agent-calls", "a").write("x")
    return open("prompts/reply.txt").read()
"""


def respond_as_support_model(request):
    """Call the tool that the user asks for, with the declared parameter, then repeat its result."""
    last_message = request.body["messages"][-1]
    if last_message["role"] == "tool":
        return last_message["content"]
    name = "refund_order" if "Refund" in request.prompt else "track_order"
    (parameter,) = request.body["tools"][0]["function"]["parameters"]["properties"]
    order = int(re.search(r"\d+", request.prompt)[0])
    return make_tool_call(name, json.dumps({parameter: order}))


@pytest.fixture
def sample_project(project, server):
    server.handler = respond_as_support_model
    shutil.copy(GATE_PATH, project.path)
    shutil.copytree(ROOT / "cases/recipes", project.path / "cases/recipes")
    return project


def run_sample_agent(project):
    process = project.run_command(sys.executable, AGENT_PATH, "--json", "--runs", 1)
    return json.loads(process.stdout)


def edit_agent(project, old_text, new_text):
    source = project.read_file(AGENT_PATH)
    assert old_text in source
    project.write_file(AGENT_PATH, source.replace(old_text, new_text))


def test_documented_command_passes_sample_agent(sample_project):
    process = sample_project.run_command("sh", "-c", get_sample("sh", "agent.py"))

    assert process.returncode == 0, process
    assert "(9/9)" in process.stdout


def test_edit_that_breaks_only_second_turn_fails_only_that_case(sample_project):
    edit_agent(sample_project, "[*PREAMBLE, *messages,", "[*PREAMBLE, *messages[:1],")

    result = run_sample_agent(sample_project)

    assert result["exit"] == 1
    assert get_statuses(result) == {
        "tracks": "pass",
        "no-unrequested-refund": "pass",
        "refunds-in-second-turn": "fail",
    }


def test_edit_that_breaks_tool_signature_aborts_session(sample_project):
    edit_agent(sample_project, "def refund_order(order: int)", "def refund_order(order, /)")

    result = run_sample_agent(sample_project)

    assert result["exit"] == 2
    assert "TypeError" in result["error"]


def test_step_limit_that_ends_loop_before_final_message_fails_as_empty(sample_project):
    edit_agent(sample_project, "MAX_STEPS = 4", "MAX_STEPS = 1")

    result = run_sample_agent(sample_project)

    assert result["exit"] == 1
    assert [case["reasons"] for case in result["cases"]] == [["empty"]] * 3


def run_with_provider(project, function_name):
    """Run the manual's sample that defines `function_name` as the provider."""
    source = get_sample("python", f"def {function_name}")
    project.write_file("main.py", f"{source}\nimport gate\ngate.main(provider={function_name})")
    process = project.run_command(sys.executable, "main.py", "--json", env={"PYTHONPATH": ROOT})
    return json.loads(process.stdout)


def test_subprocess_sample_exchanges_json_with_node(project):
    require_tool(project, "node")
    project.write_file(
        "agent.js",
        'const request = JSON.parse(require("fs").readFileSync(0, "utf8"));\n'
        'console.log(JSON.stringify([{role: "assistant", content: request.messages[0].content}]));',
    )
    project.write_cases(make_case("a", "ok"), make_case("b", "no"))

    result = run_with_provider(project, "run_node_agent")

    assert get_statuses(result) == {"a": "pass", "b": "fail"}


def test_state_sample_checks_rows_of_executed_sql(project):
    with contextlib.closing(sqlite3.connect(project.path / "shop.db")) as database:
        database.executescript("create table t (name); insert into t values ('Ann'), ('Bo')")
    project.write_file("app.py", "def write_sql(messages): return messages[-1]['content']")
    expected_statuses = {"select count(*) from t": "pass", "select 3": "fail", "selct": "fail"}
    project.write_cases(*(make_case(sql, sql, fields={"rows": [[2]]}) for sql in expected_statuses))

    result = run_with_provider(project, "run_query")

    assert get_statuses(result) == expected_statuses


@pytest.fixture
def agent_repo(project):
    """Return a pushed repository with the README's gate_agent.py, and no git hook."""
    project.write_file("gate_agent.py", get_sample("python", "# gate_agent.py"))
    project.write_file("agent.py", ECHO_AGENT)
    project.write_file("prompts/reply.txt", "ok")
    project.write_file(".gitignore", "__pycache__/\n")
    project.write_cases(make_case(), name="agent_cases/a.jsonl")
    project.install_hook()
    (project.path / ".git/hooks/pre-push").unlink()
    project.push_refs()
    return project


def test_pre_commit_runs_provider_only_for_push_that_matches_file_filter(agent_repo):
    hooks = yaml.safe_load(get_sample("yaml", "id: agent"))
    config = {"repos": [{"repo": "local", "hooks": hooks}]}
    agent_repo.write_file(".pre-commit-config.yaml", yaml.safe_dump(config))
    agent_repo.write_file("README.md", "Documentation only.")
    agent_repo.commit_all()
    assert agent_repo.run_command("pre-commit", "install", "-t", "pre-push").returncode == 0

    assert agent_repo.push_refs().returncode == 0
    assert not agent_repo.path.with_name("agent-calls").exists()

    for reply, expected_verdict in [("ok, better", "Passed: "), ("no", "Failed: ")]:
        agent_repo.write_file("prompts/reply.txt", reply)
        agent_repo.commit_all()

        process = agent_repo.push_refs()

        assert expected_verdict in process.stdout
        assert (process.returncode == 0) == (expected_verdict == "Passed: ")


@pytest.mark.parametrize(("reply", "expected_exit_code"), [("ok", 0), ("no", 1)])
def test_actions_step_has_exit_code_of_gate_and_writes_summary(
    agent_repo, reply, expected_exit_code
):
    (step,) = yaml.safe_load(get_sample("yaml", "name: Agent"))
    agent_repo.write_file("prompts/reply.txt", reply)
    summary_path = agent_repo.write_file("../summary", "")

    process = agent_repo.run_command(
        "bash", "-eo", "pipefail", "-c", step["run"], env={"GITHUB_STEP_SUMMARY": summary_path}
    )

    assert process.returncode == expected_exit_code
    assert "pass rate:" in summary_path.read_text()
