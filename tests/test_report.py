"""The markdown report: in a pipe, on a terminal, and as GitHub renders it."""

import html
import os
import pty
import random
import re
import sys
import threading
from contextlib import suppress

import cmarkgfm
import pytest

from project import GATE_PATH, make_case, make_cases
from server import make_completion, make_error, respond_in_sequence

MAX_EXCERPTS = 10
GITHUB_BODY_LIMIT = 65_536
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails
INJECTION_STRINGS = [
    *("a|b", "a\\|b", "`x`", "``` ", "\n```\n# up", "<img src=x>", "<!--", "![i](http://x.test/i)"),
    *("@name", "fixes #1", "GH-1", "www.x.test", "a@x.test", "__init__", "*x*", "~~x~~", ":tada:"),
    *("\x1b[2J", "\x9b2J", "\r", "\u202e", "\ud83d", "&lt;", "</details>", "\\", "\n\n- [ ] x"),
    *("$x$", "[^1]"),
]
ALLOWED_HTML_TAGS = {
    *("table", "thead", "tbody", "tr", "th", "td"),
    *("p", "pre", "code", "ul", "li", "details", "summary"),
}


def test_report_distinguishes_flaky_from_failing_cases(project, server):
    handlers_by_prompt = {
        "ok": lambda request: "ok",
        "flaky": respond_in_sequence("ok", "no", "ok"),
        "bad": lambda request: "never",
    }
    server.handler = lambda request: handlers_by_prompt[request.prompt](request)
    project.write_cases(make_case("solid"), make_case("café", "flaky"), make_case("broken", "bad"))

    process = project.run_gate()

    assert process.returncode == 1
    assert process.stderr == ""
    assert re.sub(r"run: .*", "...", process.stdout) == (
        "| case   | passed | runs    | why          |\n"
        "|--------|--------|---------|--------------|\n"
        "| solid  | 3      | 3       |              |\n"
        "| café   | 2      | 3 FLAKY | `missing:ok` |\n"
        "| broken | 0      | 3 FAIL  | `missing:ok` |\n\n"
        "pass rate: 55.56% (5/9) tokens: 90\n\n"
        "Failed: the pass rate is below 90%; broken failed every run.\n\n"
        "model: m, ...\n\n"
        "<details><summary>Replies</summary>\n\n"
        'Reply to broken:\n- input: `bad`\n- expected: `{"must_contain": ["ok"]}`\n'
        "- failed: `missing:ok`\n```\nnever\n```\n\n"
        'Reply to café:\n- input: `flaky`\n- expected: `{"must_contain": ["ok"]}`\n'
        "- failed: `missing:ok`\n```\nno\n```\n\n"
        "</details>\n"
    )


def test_large_suite_omits_passing_rows_and_limits_excerpts(project):
    case_count, failing_count = 100, 15
    failing_cases = [make_case(f"bad-{index}", "no") for index in range(failing_count)]
    project.write_cases(*make_cases(case_count - failing_count), *failing_cases)

    markdown = project.run_gate().stdout
    full_markdown = project.run_gate("--show").stdout
    result = project.run_json()

    assert markdown.count("\n| ") == failing_count
    assert "85 of the cases passed every run" in markdown
    assert markdown.count("Reply to ") == MAX_EXCERPTS
    assert full_markdown.count("\n| ") == case_count
    assert full_markdown.count("Reply to ") == case_count
    assert len(result["cases"]) == case_count

    project.write_cases(*make_cases(case_count))

    markdown = project.run_gate().stdout

    assert markdown.startswith("100 of the cases passed every run")


def test_edited_cases_are_always_listed_and_precede_old_failures(project):
    old_failures = [make_case(f"old-{index}", "no") for index in range(3)]
    unchanged_cases = [*old_failures, *make_cases(60)]
    known_failure = make_case("known", "no 3")
    baseline_cases = [
        make_case("loosened", "no 1"),
        make_case("fixed", "no 2"),
        known_failure,
        make_case("broke"),
    ]
    current_cases = [
        make_case("loosened", "no 1", min_words=1),
        make_case("fixed", "ok 2"),
        {**known_failure, "xfail": "later"},
        make_case("broke", "no 4"),
        make_case("added", "ok 5"),
    ]
    project.write_cases(*unchanged_cases, *baseline_cases)
    project.commit_all()
    project.run_gate()  # stores the baseline replies
    project.write_cases(*unchanged_cases, *current_cases)

    markdown = project.run_gate("--baseline", "HEAD").stdout

    row_ids = re.findall(r"(?m)^\| (\S+)", markdown)[1:]
    assert row_ids == ["broke", "fixed", "known", "added", "loosened", "old-0", "old-1", "old-2"]
    assert "60 of the cases passed every run" in markdown


def test_reply_equal_to_baseline_reply_is_shown_once(project, server):
    server.handler = lambda request: "the same"
    project.write_cases(make_case(prompt="old"))
    project.commit_all()
    project.write_cases(make_case(prompt="new"))

    markdown = project.run_gate("--baseline", "HEAD").stdout

    assert markdown.count("the same") == 1


def test_reused_tokens_are_counted_separately(project):
    """Each case uses 30 tokens: 3 runs of 10 tokens."""
    project.write_cases(*make_cases(2))
    project.run_gate("--only", "c0")

    markdown = project.run_gate("--reuse").stdout

    assert "tokens: 30\n" in markdown
    assert "reuse" not in markdown

    result = project.run_json("--reuse")

    assert result["tokens"] == 0
    assert result["tokens_reused"] == 60


@pytest.mark.parametrize(("min_pass", "exit_code"), [(0.9, 0), (0.91, 1)])
def test_threshold_is_inclusive_and_always_failing_case_is_named(project, min_pass, exit_code):
    project.write_cases(*make_cases(9), make_case("dead", "no"))

    process = project.run_gate("--min-pass", min_pass)

    assert process.returncode == exit_code
    assert "dead failed every run" in process.stdout


@pytest.mark.parametrize(
    ("usage", "expected_message"),
    [
        (None, "tokens: unknown"),
        ({"total_tokens": "many"}, "tokens: unknown"),
        ({"prompt_tokens": 2, "completion_tokens": 3}, "tokens: 15"),
        ({"total_tokens": -1}, "tokens: unknown"),
        ({"total_tokens": 10**15}, "tokens: unknown"),
        ({"prompt_tokens": 0}, "tokens: 0"),
        ({"cost": 0.001}, "cost: 0.003"),
    ],
)
def test_usage_is_summed_over_runs_if_valid(project, server, usage, expected_message):
    server.handler = lambda request: {**make_completion("ok"), "usage": usage}
    project.write_cases(make_case())

    markdown = project.run_gate().stdout

    assert expected_message in markdown


@pytest.mark.parametrize("seed", range(3))
def test_untrusted_text_renders_as_plain_text_on_github(project, server, seed):
    """Seed 0 uses each of INJECTION_STRINGS alone; other seeds use random concatenations."""
    rng = random.Random(seed)
    texts = INJECTION_STRINGS
    if seed:
        texts = sorted({"".join(rng.sample(INJECTION_STRINGS, 3)) for _ in range(30)})
    texts = [text for text in texts if text.strip()]

    def handle_request(request):
        """Echo the prompt after its prefix: as an error for "e", else as the reply and model."""
        prefix, text = request.prompt[0], request.prompt[1:]
        if prefix == "e":
            return make_error(400, text)
        return {**make_completion(text), "model": text}

    server.handler = handle_request
    plain_case, removed_case = make_case("plain_id-1.a"), make_case(texts[0] * 2)
    project.write_cases(plain_case, *(make_case(text, "o" + text) for text in texts), removed_case)
    project.commit_all()
    variants = [("e", False), ("n", False), ("n", rng.choice(texts))]  # (prompt prefix, xfail)
    cases = []
    for index, text in enumerate(texts):
        prefix, xfail = variants[index % len(variants)]
        cases.append(make_case(text, prefix + text, must_contain=text + "!", xfail=xfail))
    project.write_cases(plain_case, *cases)

    markdown = project.run_gate("--baseline", "HEAD", "--show", "--runs", 1).stdout
    page = cmarkgfm.github_flavored_markdown_to_html(markdown, cmarkgfm.Options.CMARK_OPT_UNSAFE)

    assert "| plain_id-1.a " in markdown
    assert all(character.isprintable() or character == "\n" for character in markdown)
    assert page.count("<details>") == 1
    assert page.count("</details>") == 1
    assert set(re.findall(r"</?([^ >]+)", page)) <= ALLOWED_HTML_TAGS
    row_count = len(cases) + 1  # including plain_case
    assert page.count("<tr>") == row_count + 1  # including the header
    assert len(re.findall(r"</td>\n<td>\d</td>\n<td>1 [A-Z]+</td>", page)) == row_count
    text_outside_code = html.unescape(re.sub(r"(?s)<code>.*?</code>|<[^>]*>", "", page))
    assert not re.search(r"[@#$`|\\]|GH-|:tada:", text_outside_code)


@pytest.mark.parametrize("failing_count", [5, 4000])
def test_report_of_4000_cases_is_truncated_to_github_limit_and_keeps_failures(
    project, failing_count
):
    failing_cases = [make_case(f"bad-{index}", "né " * 200) for index in range(failing_count)]
    project.write_cases(*make_cases(4000 - failing_count), *failing_cases)

    markdown = project.run_gate("--runs", 1, "--show").stdout

    assert len(markdown.encode()) < GITHUB_BODY_LIMIT
    assert "Omitted for size" in markdown
    assert "| bad-4 " in markdown
    assert "Reply to bad-4:" in markdown
    assert "pass rate" in markdown


def test_report_with_long_common_id_prefix_is_truncated_to_github_limit(project):
    project.write_cases(*(make_case(f"{'x' * 100}{index}", "no") for index in range(1000)))

    markdown = project.run_gate("--runs", 1).stdout

    assert len(markdown.encode()) < GITHUB_BODY_LIMIT
    assert "Omitted for size" in markdown


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}], ids=["color", "NO_COLOR"])
def test_terminal_output_has_progress_and_color_unless_disabled(project, server, env):
    initial_progress = b"\r0/3 calls"
    progress_printed = threading.Event()
    output = bytearray()
    controller_fd, terminal_fd = pty.openpty()

    def read_terminal():
        with suppress(OSError):  # Linux raises EIO once terminal_fd is closed
            while chunk := os.read(controller_fd, 4096):
                output.extend(chunk)
                if initial_progress in output:
                    progress_printed.set()

    def respond_after_progress(request):
        progress_printed.wait(EVENT_TIMEOUT_SECONDS)
        return request.prompt

    server.handler = respond_after_progress
    project.write_cases(make_case("a", "no"))
    command = ["sh", "-c", '"$@" 2>&1', "sh", sys.executable, GATE_PATH]
    reader = threading.Thread(target=read_terminal, daemon=True)
    reader.start()

    project.run_command(*command, stdout=terminal_fd, env=env)
    os.close(terminal_fd)
    reader.join()
    os.close(controller_fd)

    assert b"a failed every run." in output.splitlines()[-1]
    assert output.index(b"Reply to") < output.index(b"| case") < output.index(b"pass rate: ")
    assert b"<details>" not in output
    assert initial_progress in output
    expects_color = "NO_COLOR" not in env
    assert (b"\x1b[31mFailed" in output) == expects_color
    assert (b"\x1b" in output) == expects_color


def test_closed_stdout_pipe_keeps_exit_code_and_prints_no_error(project):
    project.write_cases(make_case("a", "no"))
    read_fd, write_fd = os.pipe()
    os.close(read_fd)

    process = project.run_gate(stdout=write_fd)

    assert process.returncode == 1
    assert process.stderr == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_write_error_on_stdout_gives_no_verdict(project):
    project.write_cases(make_case())

    with open("/dev/full", "w") as full_device:
        process = project.run_gate(stdout=full_device)

    assert process.returncode == 2
    assert "No space left" in process.stderr
