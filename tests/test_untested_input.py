"""Input that would go untested is rejected, and similar correct input is accepted."""

import pytest

from project import make_case, write_edited_cases

SYSTEM_DEFAULTS = {"defaults": {"system": "Be brief."}}
LIMIT_DEFAULTS = {"defaults": {"max_words": 5}}
NO_CASE_MESSAGE = "expected a case before the end of the file"
DROPPED_PROMPT_MESSAGE = 'the case has no "prompt_file" or "system"'
CHECK_LIKE_NAMES = ["expected", "expected_team", "__expected", "ideal", "should_say", "system"]


def make_variable_case(case_id, prompt, **variables):
    return make_case(case_id, prompt, vars=variables, must_contain="ok")


INVALID_FILES = {  # name: (lines, line_number, expected_message)
    "defaults drop system": (
        [SYSTEM_DEFAULTS, make_case(), LIMIT_DEFAULTS, make_case("b")],
        4,
        DROPPED_PROMPT_MESSAGE,
    ),
    "defaults drop prompt_file": (
        [{"defaults": {"prompt_file": "p.txt"}}, make_case(), LIMIT_DEFAULTS, make_case("b")],
        4,
        DROPPED_PROMPT_MESSAGE,
    ),
    "empty file": ([], 1, NO_CASE_MESSAGE),
    "trailing defaults": ([make_case(), LIMIT_DEFAULTS], 2, NO_CASE_MESSAGE),
    "variable of another case": (
        [make_variable_case("a", "ok {{rival}}", rival="X"), make_case("b", "ok {{rival}}")],
        2,
        'undefined variable "rival"',
    ),
    "variable of a later case in a check": (
        [make_case(must_not_contain="{{rival}}"), make_variable_case("b", "{{rival}}", rival="X")],
        1,
        'undefined variable "rival"',
    ),
    "empty fields": ([make_case(fields={})], 1, "a nonempty object"),
    "dataset column as a key": ([make_case(question="x")], 1, '"vars"'),
    **{
        f"unused {name}": ([make_variable_case("a", "ok", **{name: "x"})], 1, f'variable "{name}"')
        for name in [*CHECK_LIKE_NAMES, "contains", "not_contain"]
    },
}
VALID_FILES = {
    "empty defaults": [SYSTEM_DEFAULTS, make_case(), {"defaults": {}}, make_case("b")],
    "null system": [
        SYSTEM_DEFAULTS,
        make_case(),
        {"defaults": {"system": None, "max_words": 5}},
        make_case("b"),
    ],
    "case has its own system": [
        SYSTEM_DEFAULTS,
        make_case(),
        LIMIT_DEFAULTS,
        make_case("b", system="Hi.", must_contain="ok"),
    ],
    "no earlier prompt": [LIMIT_DEFAULTS, make_case(), LIMIT_DEFAULTS, make_case("b")],
    "unused ordinary variable": [make_variable_case("a", "ok", source="x")],
    "expected is used by one case": [
        make_variable_case("a", "ok", expected="ok"),
        make_case("b", vars={"expected": "ok"}, must_contain="{{expected}}"),
    ],
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_untested_input_is_rejected_with_location(project, server, name):
    lines, line_number, expected_message = INVALID_FILES[name]
    project.write_file("cases/p.txt", "Be brief.")
    project.write_cases(make_case("other"), name="cases/other.jsonl")
    project.write_cases(*lines)

    result = project.run_json()

    assert result["exit"] == 2
    assert result["error"].startswith(f"cases/a.jsonl:{line_number}: ")
    assert expected_message in result["error"]
    assert server.requests == []


@pytest.mark.parametrize("name", VALID_FILES)
def test_similar_correct_input_passes(project, name):
    project.write_cases(*VALID_FILES[name])

    assert project.run_json("--runs", 1)["exit"] == 0


def test_name_that_no_case_in_file_defines_stays_literal_with_warning(project, server):
    project.write_cases(make_case(prompt="ok {{rival}}"))
    project.write_cases(make_variable_case("b", "ok {{rival}}", rival="X"), name="cases/b.jsonl")

    process = project.run_gate("--runs", 1)

    assert process.returncode == 0
    assert "{{rival}} is not a defined variable" in process.stderr
    assert {request.prompt for request in server.requests} == {"ok {{rival}}", "ok X"}


def test_baseline_with_lint_error_is_still_compared(project):
    baseline_cases = [make_variable_case("x", "ok", expected="unused"), LIMIT_DEFAULTS]
    write_edited_cases(project, baseline_cases, [make_case("x", "bad")])

    result = project.run_json("--baseline", "HEAD")

    assert result["exit"] == 1
    assert result["cases"][-1]["status"] == "regressed"


def write_prompt_case(project, template):
    project.write_file("cases/p.txt", template)
    variables = {"task": "pack", "amount": 5}
    project.write_cases(make_case(prompt=None, prompt_file="p.txt", vars=variables, max_words=9))


def test_shell_style_placeholder_is_rejected(project):
    write_prompt_case(project, "Hello.\nDo ${task}")

    assert "cases/p.txt:2: ${task} is ambiguous" in project.run_json()["error"]


@pytest.mark.parametrize(
    ("template", "expected_prompt"),
    [
        ("{task} costs ${amount}", "pack costs $5"),
        ("Pay ${amount!s}", "Pay $5"),
        ("Pay ${amount:.2f}", "Pay $5.00"),
        ("{{task}} {{amount}} in ${HOME}", "pack 5 in ${HOME}"),
    ],
)
def test_unambiguous_dollar_sign_is_sent(project, server, template, expected_prompt):
    write_prompt_case(project, template)

    project.run_json("--runs", 1)

    assert [request.prompt for request in server.requests] == [expected_prompt]


@pytest.mark.parametrize(
    ("mode", "reply", "expected_reasons"),
    [
        (True, "<think>Hm</think>{}", ["invalid_json"]),
        (True, '{"tag": "<think>"}', []),
        ("fenced", "<think>Hm</think>{}", []),
    ],
)
def test_think_block_before_json_needs_fenced_mode(project, mode, reply, expected_reasons):
    project.write_cases(make_case(prompt=reply, json=mode))

    assert project.run_json("--runs", 1)["cases"][0]["reasons"] == expected_reasons


def test_case_judge_is_concatenated_with_default_judge(project, server):
    server.handler = lambda request: '{"reason": "Fine.", "pass": true}'
    project.write_cases({"defaults": {"judge": "Is polite"}}, make_case(judge="Is short"))

    project.run_json("--runs", 1)

    request_text = str([request.body for request in server.requests])
    assert "Is polite" in request_text
    assert "Is short" in request_text


def test_dry_run_with_show_prints_parameters_and_tools(project):
    params = {"max_tokens": 77, "tools": [{"type": "function", "function": {"name": "refund"}}]}
    project.write_cases(make_case(params=params, must_contain="ok"))

    report = project.run_gate("--dry-run", "--show").stdout
    result = project.run_json("--dry-run", "--show")

    assert '"max_tokens": 77' in report
    assert '"name": "refund"' in report
    assert result["cases"][0]["params"] == {"model": "m", "temperature": 0, **params}


@pytest.mark.parametrize(
    ("text", "expected_hint"),
    [
        *((marker * 7, "resolve the merge conflict") for marker in "<=>"),
        ("```json", "remove the code fence"),
        ('{"id": "a", # note\n}', "move the comment"),
        ('{"id": "a", // note\n}', "move the comment"),
        ('{"id": "a",}', "remove the trailing comma"),
        ('{"id": ["a", ]}', "remove the trailing comma"),
        *((f'{{"json": {word}}}', "in lower case") for word in ("True", "False", "None", "NULL")),
        (r'{"must_match": "\d"}', "write a backslash"),
        (r'{"prompt": "C:\users"}', "write a backslash"),
        ("{'id': 'a'}", "straight double quotes"),
        ("{‘id’: 1}", "straight double quotes"),
        ("{“id”: 1}", "straight double quotes"),
        ('{"id": "a”, "prompt": "ok"}', "straight double quotes"),
        ('{"id": "a\n"}', "close the string"),
        ('{"id": "a"\n{"id": "b"}', "add the missing closing bracket"),
        ('{"id": "a"', "add the missing closing bracket"),
    ],
)
def test_json_syntax_error_has_hint_for_its_cause(project, text, expected_hint):
    project.write_file("cases/a.jsonl", text)

    error = project.run_json()["error"]

    assert error.startswith("cases/a.jsonl:1: invalid JSON at column ")
    assert expected_hint in error
