"""The gate against a real model, which tests/with-model installs and serves."""

import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from project import ROOT, Project, get_statuses, make_case

pytestmark = [pytest.mark.model, pytest.mark.xdist_group("model")]
WITH_MODEL_PATH = ROOT / "tests/with-model"
WITH_MODEL_COMMAND = [sys.executable, WITH_MODEL_PATH]
HANG_TIMEOUT_SECONDS = 600  # expires only if the test fails


def start_with_model():
    """Start tests/with-model, and return its process and the MC_* variables that it sets.

    The process runs until its stdin is closed.
    """
    command = ["sh", "-c", "env | grep ^MC_; echo; exec cat"]
    process = subprocess.Popen(
        [*WITH_MODEL_COMMAND, *command],
        text=True,
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    env = dict(line.split("=") for line in iter(lambda: process.stdout.readline().strip(), ""))
    if not env and process.wait() == os.EX_UNAVAILABLE and not os.environ.get("CI"):
        pytest.skip("the model cannot be installed; run `tests/with-model true` to see the error")
    assert env, "tests/with-model could not serve the model"
    return process, env


@pytest.fixture(scope="module")
def model_env():
    process, env = start_with_model()
    with process:
        yield env


@pytest.fixture
def project(tmp_path, model_env):
    project = Project(tmp_path / "project")
    project.env.update(model_env)
    for directory in ("cases", "tests/support/bot"):
        shutil.copytree(ROOT / directory, project.path / directory)
    return project


def replace_in_file(project, name, old_text, new_text):
    assert old_text in project.read_file(name)
    project.write_file(name, project.read_file(name).replace(old_text, new_text))


def test_sample_cases_pass_and_hook_blocks_regression(project):
    project.install_hook()

    assert "(15/15)" in project.run_gate().stdout
    assert project.push_refs().returncode == 0

    replace_in_file(project, "cases/prompts/support.txt", "30 days", "14 days")
    project.commit_all()

    process = project.push_refs()

    assert process.returncode != 0
    assert "`missing_any:30, thirty`" in process.stdout
    assert "14 days" in process.stdout


BOT_CASE_FILE = "tests/support/bot/bot.jsonl"
BREAKING_EDITS = {  # case id: (file, old text, new text, expected reason prefix)
    "prompt-file": ("cases/prompts/support.txt", "30 days", "14 days", "missing:30 days"),
    "snapshot": ("cases/prompts/support.txt", "5 business", "9 business", "drift"),
    "similar": (
        BOT_CASE_FILE,
        'return an item for a refund?", "sim',
        'wait for delivery?", "sim',
        "similar",
    ),
    "schema": ("cases/prompts/ticket.txt", '"intent"', '"topic"', "schema:intent is missing"),
    "multi-turn": (BOT_CASE_FILE, "green kayak", "red kayak", "missing:green"),
    "tool": (
        BOT_CASE_FILE,
        "Where is order 1042?",
        "Where is order 2288?",
        "tool:track_order.order is 2288",
    ),
}


def test_unedited_support_bot_passes_every_case(project):
    result = project.run_json("--cases", BOT_CASE_FILE, "--runs", 1)

    assert get_statuses(result) == dict.fromkeys(BREAKING_EDITS, "pass")


@pytest.mark.parametrize("case_id", BREAKING_EDITS)
def test_breaking_edit_fails_case_with_expected_reason(project, case_id):
    file_name, old_text, new_text, reason_prefix = BREAKING_EDITS[case_id]
    replace_in_file(project, file_name, old_text, new_text)

    result = project.run_json("--cases", BOT_CASE_FILE, "--runs", 1, "--only", case_id)

    assert result["exit"] == 1
    assert result["cases"][0]["reasons"][0].startswith(reason_prefix)


def test_overflow_of_shared_context_is_retried_until_all_runs_pass(project):
    """The server's slots share 1,024 tokens of context, and each prompt has about 450 tokens.

    A third concurrent request makes the server fail all requests in flight.
    """
    with_model = runpy.run_path(str(WITH_MODEL_PATH))
    prompt = "The shop sells tents and boots. " * 60 + "What does it sell?"
    keys = {"params": {"max_tokens": 8}, "allow_truncated": True, "min_words": 1}
    cases = [make_case(index, f"{index}. {prompt}", **keys) for index in range(5)]
    project.write_cases(*cases, name="long.jsonl")

    with ExitStack() as cleanup:
        port = with_model["start_server"](
            with_model["install_server"](), "smollm2", "-c 1024", cleanup
        )
        env = {"MC_BASE_URL": f"http://127.0.0.1:{port}/v1"}
        process = project.run_gate("--cases", "long.jsonl", env=env, timeout=HANG_TIMEOUT_SECONDS)

    assert "Context size has been exceeded" in process.stderr
    assert "(15/15)" in process.stdout


def test_sigint_stops_model_servers():
    process, env = start_with_model()

    with process:
        os.killpg(process.pid, signal.SIGINT)
        exit_code = process.wait(HANG_TIMEOUT_SECONDS)

    assert exit_code == 128 + signal.SIGINT
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(env["MC_BASE_URL"]).port))


def test_missing_llama_server_is_reported_in_one_line(tmp_path):
    project = Project(tmp_path / "project")

    process = project.run_command(*WITH_MODEL_COMMAND, sys.executable, env={"PATH": tmp_path})

    assert process.returncode == os.EX_UNAVAILABLE
    assert process.stderr.count("\n") == 1
    assert "needs llama-server" in process.stderr
