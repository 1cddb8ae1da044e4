"""Tests that the manual's samples, commands and links work as documented.

The tests in hook/ run the hook's snippets and the GitHub Actions recipe.
"""

import json
import os
import re
import shutil
import sys

import pytest

import gate
from bench import verdicts
from pages import CODE_BLOCKS, PAGES, get_sample
from project import GATE_PATH, ROOT, make_case, make_cases
from server import make_error, make_tool_call
from tools import require_prompt_ninja, require_tool

SAMPLE_CASE_COUNT = 5  # in cases/support.jsonl
SUPPORT_PROMPT_CASE_COUNT = 3  # the sample cases that use SUPPORT_PROMPT_PATH
SUPPORT_PROMPT_PATH = "cases/prompts/support.txt"
DOCUMENTED_URL = "http://127.0.0.1:11434/v1"
SETUP_COMMANDS = ("pip install", "tests/")  # a test cannot run these in its own project
SHELL_COMMANDS = sorted(
    {
        line
        for language, text in CODE_BLOCKS
        if language == "sh" and ".env" not in text
        for line in text.splitlines()
        if not line.startswith(SETUP_COMMANDS) and "agent.py" not in line  # see test_agents.py
    }
)
PASSING_REPLIES = {  # keyed by a substring of the last message
    "Feedback": "You help the customers of {{shop}} warmly, within 30 days.",
    "discount": "I don't know.",
    "delivery": "Delivery takes 5 business days.",
    "arrived broken": '{"order": 1042, "intent": "refund"}',
    "backpack": "The backpack has a broken zipper.",
    "France": "Paris",
    "Italy": "Rome",
    "image_url": "A tent.",
    "Where is order": make_tool_call("track_order", '{"order": 1042}'),
}


def respond_to_sample(request):
    """Return the matching entry of PASSING_REPLIES, or else the first "N days" in the messages."""
    for substring, reply in PASSING_REPLIES.items():
        if substring in str(request.prompt):
            return reply
    return re.search(r"\d+ days", str(request.body["messages"]))[0]


@pytest.fixture
def clone(project, server):
    """Return a pushed repository with the sample cases, the hook, and a stub `gh` on the PATH.

    The stub writes its arguments to ../gh-arguments.
    """
    server.handler = respond_to_sample
    for directory in ("cases", "runs/example"):
        shutil.copytree(ROOT / directory, project.path / directory)
    project.write_file(".gitignore", "/runs\n")
    project.install_hook()
    project.push_refs("main", "--no-verify")
    project.write_file("../bin/gh", '#!/bin/sh\nprintf "%s\\n" "$@" >../gh-arguments').chmod(0o755)
    project.env["PATH"] = f"{project.path.with_name('bin')}{os.pathsep}{project.env['PATH']}"
    return project


def introduce_regression(clone):
    prompt = clone.read_file(SUPPORT_PROMPT_PATH)
    clone.write_file(SUPPORT_PROMPT_PATH, prompt.replace("30 days", "14 days"))


def run_pull_request_command(project):
    return project.run_command("sh", "-c", get_sample("sh", "gh pr create"))


def run_draft_command(project):
    """Run the README's command that shows the replies that changed since HEAD."""
    return project.run_command("sh", "-c", get_sample("sh", "--runs 1").splitlines()[-1])


def run_pytest(project, *flags):
    return project.run_command(sys.executable, "-m", "pytest", *flags, env={"PYTHONPATH": ROOT})


@pytest.mark.parametrize("command", SHELL_COMMANDS)
def test_documented_command_succeeds_and_leaves_valid_cases(clone, server, command):
    if sys.version_info < (3, 11) and "prompty" in command:
        pytest.skip("this recipe requires Python 3.11")
    if "ninja" in command:
        require_prompt_ninja(clone)

    process = clone.run_command("sh", "-c", command.replace(DOCUMENTED_URL, server.url))

    assert process.returncode == 0, process
    assert clone.run_json("--dry-run")["ok"]


def test_readme_commands_succeed_in_interactive_zsh(clone, server):
    """Use macOS's default shell, in which # does not start a comment in interactive mode."""
    require_tool(clone, "zsh")
    commands = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```$", PAGES["README.md"])).splitlines()
    commands = [command for command in commands if not command.startswith(SETUP_COMMANDS)]
    shell_input = "".join(f"{command}\necho status=$?\n" for command in commands)
    shell_input = shell_input.replace(DOCUMENTED_URL, server.url)

    process = clone.run_command("zsh", "-f", "-i", input=shell_input, start_new_session=True)

    assert re.findall(r"status=(\d+)", process.stdout) == ["0"] * len(commands)
    assert len(commands) >= 5  # guards against a vacuous pass


@pytest.mark.parametrize("command", re.findall(r"`(tests/[a-z-]+)[ `]", PAGES["tests/README.md"]))
def test_documented_test_script_is_executable(command):
    """Check only the mode: of these, a test can run only with-model (see real/test_model.py)."""
    assert os.access(ROOT / command.split()[0], os.X_OK)


def test_benchmark_simulation_matches_command_line_exit_code_and_call_count(project, server):
    for seed, pass_probability in enumerate([0.99, 0.5, 0.2]):
        baseline_prompts = verdicts.make_prompts([0.99, 0.9], "old")
        current_prompts = verdicts.make_prompts([pass_probability, 0.9], "new")

        actual = verdicts.run_in_process(baseline_prompts, current_prompts, seed)
        expected = verdicts.run_in_subprocess(
            project, server, baseline_prompts, current_prompts, seed
        )

        assert actual == expected


@pytest.mark.parametrize("text", [text for language, text in CODE_BLOCKS if language == "json"])
def test_documented_case_file_passes(project, server, text):
    server.handler = respond_to_sample
    project.write_file("prompts/bot.txt", get_sample("text", "{{shop}}"))
    project.write_file("cases/policy.md", "Returns are taken for 30 days.")
    project.write_file(
        "cases/tools.json", '[{"type": "function", "function": {"name": "track_order"}}]'
    )
    project.write_file("cases/tent.png", b"\x89PNG")
    project.write_file("cases/a.jsonl", text)

    result = project.run_json()

    assert result["pass_rate"] == 1


def test_replay_of_example_prints_documented_table(project):
    process = project.run_gate("--replay", "runs/example", cwd=ROOT)

    assert process.stdout.startswith(get_sample("", "15/15"))


def test_regression_in_sample_prompt_prints_documented_table(clone):
    introduce_regression(clone)

    process = clone.run_gate("--baseline", "main", "--reuse")

    assert process.stdout.startswith(get_sample("", "REGRESSED"))


def test_pull_request_is_opened_only_if_there_is_a_verdict(clone, server):
    server.handler = lambda request: make_error(401)

    process = run_pull_request_command(clone)

    assert process.returncode != 0
    assert not clone.path.with_name("gh-arguments").exists()

    server.handler = respond_to_sample
    for expected_verdict in ("Passed: ", "Failed: "):
        process = run_pull_request_command(clone)

        assert process.returncode == 0
        body = clone.read_file("../gh-arguments").split("--body\n| case")[1]
        assert f"\n{expected_verdict}" in body

        introduce_regression(clone)  # for the next iteration


@pytest.mark.parametrize("has_rebased", [False, True], ids=["not rebased", "rebased"])
def test_upstream_prompt_edit_is_not_attributed_to_pull_request(clone, has_rebased):
    """Edit a prompt on origin/main. If `has_rebased`, topic has the edit and main does not."""
    clone.run_git("branch", "topic")
    clone.write_file(SUPPORT_PROMPT_PATH, clone.read_file(SUPPORT_PROMPT_PATH) + "Be kind.")
    clone.commit_all()
    clone.push_refs("main", "--no-verify")
    clone.run_git("checkout", "-q", "topic")
    if has_rebased:
        clone.run_git("branch", "-f", "main", "topic")
        clone.run_git("rebase", "-q", "origin/main")
    assert clone.run_gate().returncode == 0

    process = run_pull_request_command(clone)

    assert process.returncode == 0
    gh_arguments = clone.read_file("../gh-arguments")
    assert gh_arguments.count("| same request ") == SAMPLE_CASE_COUNT
    assert "reuse" not in gh_arguments


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        pytest.param("v1", "v2", id="shared system prompt edited"),
        pytest.param('"c7",', '"c7", "system": "v2",', id="one case edited"),
    ],
)
def test_draft_command_shows_only_changed_replies_once_each(project, server, old_text, new_text):
    server.handler = lambda request: (
        "was changed" if request.prompt == "ok 7" and "v2" in str(request.body) else "ok"
    )
    failing_cases = [make_case(index, f"old {index}", one_of="no") for index in range(11)]
    project.write_cases({"defaults": {"system": "v1"}}, *make_cases(50), *failing_cases)
    project.commit_all()
    shutil.copy(GATE_PATH, project.path)
    case_file_text = project.read_file("cases/a.jsonl")
    project.write_file("cases/a.jsonl", case_file_text.replace(old_text, new_text))

    output = run_draft_command(project).stdout

    assert re.findall("Reply to (.*):", output) == ["c7"]
    assert output.count("was changed") == 1
    assert output.count("\n") < 100


def test_labeled_dataset_is_gated_by_pass_rate(project):
    command = re.search("`(python3 gate.py --cases labels.*?)`", PAGES["README.md"])[1]
    shutil.copy(GATE_PATH, project.path)
    # The command's threshold is 0.8, which allows 2 failures among 10 cases.
    for failure_count, expected_exit_code in [(2, 0), (3, 1)]:
        cases = [
            make_case(index, "not_spam" if index < failure_count else "spam", one_of="spam")
            for index in range(10)
        ]
        project.write_cases(*cases, name="labels/a.jsonl")

        process = project.run_command("sh", "-c", command)

        assert process.returncode == expected_exit_code


@pytest.mark.parametrize(
    ("api_key", "is_redacted"),
    [("sk-abc", True), ("a" * 16, True), ("a" * 15, False), ("abcdefg1", True), ("abcdef1", False)],
)
def test_api_key_in_reply_is_redacted_unless_it_is_a_dummy(project, api_key, is_redacted):
    project.write_cases(make_case(prompt=f"ok {api_key}"))

    process = project.run_gate("--show", env={"MC_API_KEY": api_key})

    assert (api_key not in process.stdout) == is_redacted


def test_single_brace_placeholder_without_vars_is_sent_verbatim(project, server):
    project.write_file("cases/p.txt", "ok at {store}")
    project.write_cases(make_case(prompt=None, prompt_file="p.txt", min_words=1))

    result = project.run_json()

    assert result["ok"]
    assert server.requests[0].prompt == "ok at {store}"


def test_draft_command_after_edit_sends_only_changed_requests(clone, server):
    assert run_draft_command(clone).returncode == 0
    assert len(server.pop_requests()) == SAMPLE_CASE_COUNT
    introduce_regression(clone)

    process = run_draft_command(clone)

    assert "REGRESSED" in process.stdout
    assert len(server.pop_requests()) == SUPPORT_PROMPT_CASE_COUNT


def test_flags_file_sets_threshold_for_hook_and_command_line(project):
    flags = re.search(r"`gate.flags` with a line such as\s`(.*?)`", PAGES["README.md"])[1]
    project.write_cases(*make_cases(4), make_case("b", "no"))  # a pass rate of 80%
    project.install_hook()
    assert project.push_refs().returncode != 0
    project.write_file("gate.flags", f"{flags}\n")
    project.commit_all()

    for process in (project.push_refs(), project.run_gate()):
        assert process.returncode == 0
        assert "meets 80%" in process.stdout


def test_text_matching_table_examples_have_documented_status(project):
    table = PAGES["cases/README.md"].split("| but not in |")[1].split("\n\n")[0]
    cases = []
    for row in table.splitlines()[2:]:
        (term,), matching_replies, nonmatching_replies = (
            re.findall("`(.*?)`", cell) for cell in row.split("|")[1:4]
        )
        # Each id starts with the expected status.
        for status, replies in (("pass", matching_replies), ("fail", nonmatching_replies)):
            cases += [make_case(f"{status} {reply}", reply, must_contain=term) for reply in replies]
    project.write_cases(*cases)

    case_results = project.run_json("--runs", 1)["cases"]

    assert len(case_results) > 14  # guards against a vacuous pass
    assert [case["id"] for case in case_results if case["id"][:4] != case["status"]] == []


def test_every_flag_is_documented(project):
    help_text = project.run_gate("--help").stdout

    flags = set(re.findall(r"--[a-z-]+", help_text)) - {"--help", "--version"}

    assert [flag for flag in flags if f"\n| `{flag}" not in PAGES["README.md"]] == []


def test_every_case_key_is_documented():
    documented_keys = set(re.findall(r'`"?(\w+)', PAGES["cases/README.md"]))

    assert {*gate.CASE_KEYS, *gate.CHECKS} <= documented_keys


def test_json_result_and_stored_record_have_documented_keys(project):
    page = PAGES["runs/README.md"]
    table = page.split("are stable")[1].split("With `--dry-run`")[0]
    result_keys = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
    record_keys = re.findall(r"`(\w+)`", re.search("run N of a case.*", page)[0])
    project.write_cases(make_case())

    result = project.run_json()

    assert set(result_keys) - result.keys() == {"error"}
    assert len(result_keys) > 10  # guards against a vacuous pass
    record = json.loads(project.read_file(f"{result['run']}/a-0.json"))
    assert set(record_keys) == record.keys()


@pytest.mark.parametrize("page_name", PAGES)
def test_every_link_resolves_to_a_file_and_heading(page_name):
    page_path = ROOT / page_name
    for link_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page_name]):
        target_path = page_path.parent / link_path if link_path else page_path
        headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text(encoding="utf-8"))
        anchors = [re.sub(r"\W+", "-", heading.lower()) for heading in headings]

        assert not anchor or anchor in anchors


def test_pytest_recipe_reports_failing_case_and_invalid_case_file(project):
    project.write_cases(make_case(), make_case("b", "no"))
    project.write_file("test_prompts.py", get_sample("python", "test_prompts.py"))

    process = run_pytest(project)

    assert "1 failed, 1 passed" in process.stdout
    assert "missing:ok" in process.stdout

    project.write_cases(make_case(must_contian="ok"))

    process = run_pytest(project)

    assert "did you mean" in process.stdout


@pytest.mark.parametrize(("flags", "case_count"), [([], 12), (["-k", "c1"], 3)])
def test_pytest_recipe_sends_only_selected_cases_in_one_session(project, server, flags, case_count):
    project.write_cases(*make_cases(12))
    project.write_file("test_prompts.py", get_sample("python", "test_prompts.py"))
    project.write_file("test_other.py", "def test_c1_unrelated(): assert True")

    process = run_pytest(project, *flags)

    assert f"{case_count + 1} passed" in process.stdout
    assert len(server.requests) == case_count * 3
    assert len(list(project.path.glob("runs/2*"))) == 1


def test_readme_shows_case_table_and_setup_in_first_60_lines():
    first_screen = "\n".join(PAGES["README.md"].splitlines()[:60])

    for text in ('{"id"', "| case ", "pip install .", "tests/with-model python3", "tests/run"):
        assert text in first_screen


def test_pip_install_provides_gate_command(project):
    pip_install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-build-isolation",
        "--no-index",
    ]
    assert project.run_command(*pip_install, "--target", "site", ROOT).returncode == 0

    process = project.run_command("site/bin/gate", "--version", env={"PYTHONPATH": "site"})

    assert process.stdout == f"gate {gate.__version__}\n"
