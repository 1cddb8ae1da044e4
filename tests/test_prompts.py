"""Building the request of a case: prompt files, variable interpolation and file references."""

import base64
import json
import random
import re
import sys

import pytest

import gate
from project import GATE_PATH, MIB, get_statuses, limit_memory, make_case
from server import make_tool_call

MAX_FILE_BYTES = 4 * MIB


def capture_request_body(project, server, *flags, **case_keys):
    """Run one case with `case_keys`, and return the body of its request.

    With `flags`, the project is committed first, so that they can refer to HEAD.
    """
    project.write_cases({"id": "a", "min_words": 0, **case_keys})
    if flags:
        project.commit_all()
    server.handler = lambda request: "ok"
    assert project.run_json("--runs", 1, *flags).get("error") is None
    return server.pop_requests()[0].body


def capture_error(project, **case_keys):
    """Run one invalid case with `case_keys`, and return the error message."""
    project.write_cases({"id": "a", "min_words": 0, **case_keys})
    return project.run_json()["error"]


def get_message_contents(body):
    return [message["content"] for message in body["messages"]]


@pytest.mark.parametrize("flags", [[], ["--rev", "HEAD"]], ids=["working tree", "commit"])
def test_file_reference_is_replaced_with_file_content(project, server, flags):
    image_bytes = b"\x89PNG\r\n\0\xff"
    image_part = {"type": "image_url", "image_url": {"url": "file://my cat.PNG"}}
    messages = [
        {"role": "user", "content": [image_part]},
        {"role": "tool", "content": "file://data.json"},
    ]
    files = {
        "system.md": "---\na: b\n---\nuser:\n{{ a || b }} {{doc}} {{data.n}} {{data}}\r\n",
        "doc.txt": "{{data}} file://doc.txt",
        "data.json": '{ "n": 2.0 }',
        "chat.json": json.dumps(messages),
        "tools.json": '[{"function": {"parameters": "file://data.json"}}]',
        "my cat.PNG": image_bytes,
    }
    for file_name, content in files.items():
        project.write_file(f"cases/{file_name}", content)

    body = capture_request_body(
        project,
        server,
        *flags,
        system="file://system.md",
        messages="file://chat.json",
        prompt="file:///etc/hostname",
        vars={"doc": "file://doc.txt", "data": "file://data.json"},
        params={"tools": "file://tools.json", "user": "see file://doc.txt"},
    )

    data_url = f"data:image/png;base64,{base64.b64encode(image_bytes).decode()}"
    assert get_message_contents(body) == [
        '---\na: b\n---\nuser:\n{{ a || b }} {{data}} file://doc.txt 2.0 { "n": 2.0 }\n',
        [{"type": "image_url", "image_url": {"url": data_url}}],
        '{ "n": 2.0 }',
        "file:///etc/hostname",
    ]
    assert body["tools"] == [{"function": {"parameters": {"n": 2}}}]
    assert body["user"] == "see file://doc.txt"


def test_baseline_reads_referenced_file_from_its_own_revision(project, server):
    project.write_cases(
        make_case(prompt="{{doc}}", vars={"doc": "file://doc.md"}, must_contain="ok")
    )
    project.write_file("cases/doc.md", "ok")
    project.commit_all()
    project.write_file("cases/doc.md", "no")

    result = project.run_json("--baseline", "HEAD", "--if-changed", "--min-pass", 0)

    assert get_statuses(result) == {"a": "regressed"}


@pytest.mark.parametrize(
    ("reference", "expected_message"),
    [
        ("file://none.txt", "file not found in the working tree: cases/none.txt"),
        ("file://../.env", "may contain secrets"),
        ("file://../prod.env", "may contain secrets"),
        ("file://../PROD.ENV.bak", "may contain secrets"),
        ("file://../../outside", "outside the project"),
        ("file://secret.json", "may contain secrets"),
        ("file://big.png", "larger than 4 MiB"),
        (["file://wide.txt"] * 40, "exceed 32 MiB"),  # 1 MiB each
        ("file://loop.json", "refers to itself"),
        ("file://bad.json", "cases/bad.json:2: invalid JSON at column"),
        ("file://word.json", "expected an array or an object"),
    ],
)
def test_unsafe_oversized_or_invalid_file_reference_is_rejected(
    project, server, reference, expected_message
):
    files = {
        "../.env": "KEY=1",
        "../../outside": "x",
        "secret.json": '["file://../.env"]',
        "big.png": b"x" * (MAX_FILE_BYTES + 1),
        "wide.txt": b"x" * MIB,
        "loop.json": '["file://loop.json"]',
        "bad.json": '[\n"a",]',
        "word.json": '"a"',
    }
    for file_name, content in files.items():
        project.write_file(f"cases/{file_name}", content)

    error = capture_error(project, prompt="hi", params={"x": reference})

    assert error.startswith('cases/a.jsonl:1: "params": ')
    assert expected_message in error
    assert not server.requests


def test_file_referenced_by_many_cases_is_opened_once(project):
    file_names = ["p.txt", "s.json", "doc.md", "tools.json"]
    for file_name in file_names:
        project.write_file(f"cases/{file_name}", "{}")
    case_keys = {
        "prompt_file": "p.txt",
        "schema": "s.json",
        "params": {"tools": "file://tools.json"},
    }
    project.write_cases(
        *(make_case(case_id, "file://doc.md", **case_keys) for case_id in range(1000))
    )
    program = (
        f"import sys; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate\n"
        "sys.addaudithook(lambda event, args: event == 'open' and print(args[0]))\n"
        "assert gate.run(['--dry-run'])['ok']"
    )

    opened_paths = project.run_command(sys.executable, "-B", "-c", program).stdout.split()

    open_counts = [opened_paths.count(f"cases/{file_name}") for file_name in file_names]
    assert open_counts == [1] * len(file_names)


def test_variables_are_interpolated_once_in_every_message(project, server):
    body = capture_request_body(
        project,
        server,
        system="{{a}} {{ b.c }} {{b.d}} {{none}}",
        messages=[{"role": "user", "content": [{"type": "text", "text": "{{a}}"}]}],
        prompt="{{b}}",
        vars={"a": "{{b}}", "b": {"c": 1}},
    )

    expected_parts = [{"type": "text", "text": "{{b}}"}]
    assert get_message_contents(body) == ["{{b}} 1 {{b.d}} {{none}}", expected_parts, '{"c": 1}']


CHECK_VARIABLES = {"code": "SAVE.20", "n": 2, "yes": True, "list": ["x", "y"], "tool": "f"}
INTERPOLATED_CHECKS = {  # name: (check, passing_response, failing_response)
    "negative check": ({"must_not_contain": "{{code}}"}, "{{code}}", "Use SAVE.20"),
    "list in negative check": ({"must_not_contain": ["{{list}}", "z"]}, "a", "y"),
    "undefined variable": ({"must_not_contain": "{{other}}"}, "a", "{{other}}"),
    "boolean as a term": ({"one_of": "{{yes}}"}, "true", "1"),
    "regex": ({"must_match": r"^{{code}} \d{{{n}}}$"}, "SAVE.20 12", "SAVEx20 12"),
    "word limit": ({"max_words": "{{n}}"}, "a b", "a b c"),
    "integer field": ({"fields": {"a": "{{n}}"}}, '{"a": 2}', '{"a": "2"}'),
    "string field": ({"fields": {"a": "n{{n}}"}}, '{"a": "n2"}', '{"a": "n{{n}}"}'),
    "schema": (
        {"schema": {"pattern": "^{{code}}", "minLength": "{{n}}"}},
        '"SAVE.20"',
        '"SAVEx20"',
    ),
    "tool call": (
        {"tool_call": {"name": "{{tool}}", "arguments": {"a": "{{list}}"}}},
        make_tool_call("f", '{"a": ["x", "y"]}'),
        make_tool_call("f", '{"a": "x"}'),
    ),
}


@pytest.mark.parametrize("name", INTERPOLATED_CHECKS)
def test_default_check_is_interpolated_with_case_variables(project, server, name):
    check, passing_response, failing_response = INTERPOLATED_CHECKS[name]
    responses = {"good": passing_response, "bad": failing_response}
    server.handler = lambda request: responses[request.prompt]
    cases = [
        {"id": case_id, "vars": {"which": case_id, **CHECK_VARIABLES}} for case_id in responses
    ]
    project.write_cases({"defaults": {"prompt": "{{which}}", **check}}, *cases)

    result = project.run_json("--runs", 1)

    assert get_statuses(result) == {"good": "pass", "bad": "fail"}


def test_extended_default_is_interpolated_and_overridden_default_is_not(project):
    defaults = {"must_contain": "{{a}}", "max_words": "{{none}}"}
    project.write_cases(
        {"defaults": defaults}, make_case(vars={"a": "x"}, must_contain="y", max_words=9)
    )

    result = project.run_json()

    assert result["cases"][0]["reasons"] == ["missing:x", "missing:y"]


def test_negative_check_with_misspelled_variable_is_rejected(project):
    error = capture_error(project, must_not_contain="{{secert}}", prompt="hi", vars={"secret": "x"})

    assert 'the variable "secret"' in error


def test_negative_check_with_file_reference_is_rejected(project):
    project.write_file("cases/terms.txt", "x")

    error = capture_error(
        project, must_not_contain="file://terms.txt", prompt="hi", vars={"secret": "x"}
    )

    assert 'load it in "vars"' in error


def test_negative_check_with_undefined_variable_prints_warning(project):
    project.write_cases(
        make_case(vars={"a": 1}, must_not_contain="{{banned}}", must_not_match="file:/{2}")
    )

    process = project.run_gate()

    assert process.returncode == 0
    assert "{{banned}} is not a defined variable" in process.stderr


def test_judge_requirement_is_interpolated(project, server):
    project.write_cases(make_case(vars={"topic": "tents"}, judge="It is about {{topic}}."))

    project.run_gate("--runs", 1)

    judge_request = server.requests[1]
    assert json.loads(judge_request.prompt)["requirement"] == "It is about tents."


@pytest.mark.parametrize("value", ["", " ", None])
def test_blank_or_null_variable_in_must_contain_is_rejected(project, value):
    error = capture_error(project, prompt="hi", vars={"a": value}, must_contain="{{a}}")

    assert error.startswith('cases/a.jsonl:1: "must_contain": ')


@pytest.mark.parametrize("seed", range(2))
def test_random_format_string_renders_like_str_format(project, seed):
    rng = random.Random(seed)
    variables = {"a": "{b} {{a}}", "b": [1, None], "on": True, "price": 2.0}
    tokens = [
        "{a}",
        "{b}",
        "{on}",
        "{price}",
        "{price:.2f}",
        "{price:>6,}",
        "{a!r}",
        "{{",
        "}}",
        '"k": ',
        "{{x|y}}",
    ]
    template_count = 100

    for _ in range(template_count):
        template = "".join(["{a}", *rng.choices(tokens, k=6), "."])

        (message,) = gate.render(project.write_file("p.txt", template), variables)

        assert message["content"] == template.format(**variables), template


@pytest.mark.parametrize(
    "field",
    ["{a.__class__}", "{a[0]}", "{0}", "{}", "{none}", '{"k": 1}', "}", "{a:d}", "{a:>9999999999}"],
)
def test_invalid_format_string_field_is_rejected_with_location(project, field):
    project.write_file("cases/p.txt", f"system:\nS\nuser:\n\n{{a}}\n{field}")

    error = capture_error(project, prompt_file="p.txt", vars={"a": "x"})

    assert "cases/p.txt:6: " in error


def test_single_braces_are_literal_in_file_with_double_brace_placeholder(project, server):
    project.write_file("cases/p.txt", "{{a}} {a}")

    body = capture_request_body(project, server, prompt_file="p.txt", vars={"a": 1})

    assert get_message_contents(body) == ["1 {a}"]


@pytest.mark.parametrize(
    ("file_name", "template", "expected_content"),
    [
        ("p.md", "---\n# why\nmodel: {{x|y}}\n---\nHi", "Hi"),
        ("p.prompty", "---\nname: {{x|y}}\n---\nuser:\nHi", "Hi"),
        ("p.prompt", "---\nconfig: {{x|y}}\n---\nHi", "Hi"),
        ("p.md", "---\nA rule above and below\n---\nHi", "---\nA rule above and below\n---\nHi"),
        ("p.txt", "---\na: b\n---\nHi", "---\na: b\n---\nHi"),
    ],
)
def test_front_matter_is_stripped_from_supported_file_types(
    project, server, file_name, template, expected_content
):
    project.write_file(f"cases/{file_name}", template)

    body = capture_request_body(project, server, prompt_file=file_name)

    assert get_message_contents(body) == [expected_content]


@pytest.mark.parametrize("file_name", ["p.prompt", "p.prompty", "p.md"])
@pytest.mark.parametrize(
    ("front_matter", "warning_count"), [("a: b\nmodel: big", 1), ("a: model", 0)]
)
def test_model_key_in_front_matter_prints_one_warning(
    project, file_name, front_matter, warning_count
):
    project.write_file(f"cases/{file_name}", f"---\n{front_matter}\n---\nmodel: ok")
    project.write_cases(
        *(make_case(case_id, prompt_file=file_name, min_words=1) for case_id in range(3))
    )

    process = project.run_gate("--runs", 1)

    expected_message = '"model" is ignored: the gate does not apply front matter'
    assert process.returncode == 0
    assert process.stderr.count(f"gate: cases/{file_name}:3: {expected_message}") == warning_count
    assert process.stderr.count("\n") == warning_count


def test_validation_terminates_on_200_000_unresolved_placeholders(project):
    """A quadratic algorithm would far exceed the subprocess timeout on this input."""
    project.write_cases(
        {"defaults": {"system": "GET /a/{id} " * 200_000, "vars": {"a": 1}}}, make_case()
    )

    result = project.run_json("--dry-run")

    assert result["ok"]


@pytest.mark.parametrize(
    "extension", ["json", "yaml", "YML", "toml", "py", "js", "ts", "mjs", "cjs", "jsx", "tsx"]
)
def test_prompt_file_with_data_or_code_extension_is_rejected_with_hint(project, extension):
    project.write_file(f"p.{extension}", "expected: 30 days")

    error = capture_error(project, prompt_file=f"../p.{extension}")

    assert "cases/recipes/" in error
    assert '"messages": "file://' in error


def test_template_syntax_error_suggests_file_reference(project):
    project.write_file("cases/p.txt", "{{ a || b }}")

    error = capture_error(project, prompt_file="p.txt")

    assert '"system": "file://' in error


@pytest.mark.parametrize(
    "placeholder", ["{{qestion}}", "{question}", "{q}", "${q}", "$question", "<QUESTION>", "%(q)s"]
)
def test_unused_variable_with_unresolved_placeholder_is_rejected(project, placeholder):
    error = capture_error(project, prompt=f"Answer: {placeholder}", vars={"question": "Why?"})

    assert error.startswith("cases/a.jsonl:1: ")
    assert re.search(f"(:1:| in) {re.escape(placeholder)}[ ;]", error)
    assert '"question"' in error


UNRESOLVED_PLACEHOLDERS = {  # name: (defaults, case_keys)
    "in a variable": ({}, {"prompt": "{{q}}", "vars": {"q": "On {{topic}}?", "topic": "x"}}),
    "in system": ({"prompt_file": "f.txt"}, {"system": "In {topic}", "vars": {"topic": "x"}}),
    "in a negative check": (
        {"prompt_file": "f.txt", "must_not_contain": "{topic}"},
        {"vars": {"topic": "x"}},
    ),
    "in a tool description": (
        {"prompt_file": "f.txt", "vars": {"topic": "x"}},
        {"params": {"tools": [{"description": "On {topic}"}]}},
    ),
    "name with a suffix": ({"vars": {"topic": "x"}}, {"prompt": "On {{topic_name}}"}),
    "dollar syntax": ({"vars": {"topic": "x"}}, {"prompt": "On $topic."}),
}


@pytest.mark.parametrize("name", UNRESOLVED_PLACEHOLDERS)
def test_unresolved_placeholder_resembling_variable_is_rejected(project, name):
    defaults, case_keys = UNRESOLVED_PLACEHOLDERS[name]
    project.write_file("cases/f.txt", "Write on {topic}.")
    project.write_cases({"defaults": defaults}, {"id": "a", "min_words": 0, **case_keys})

    result = project.run_json()

    assert re.match('cases/a.jsonl:2: .*topic.* the variable "topic"', result["error"])


def test_single_brace_error_is_fixed_without_editing_format_string_file(project, server):
    project.write_file("cases/f.txt", "Write on {topic}.")
    case_keys = {"prompt_file": "f.txt", "vars": {"topic": "x"}}

    error = capture_error(project, system="{topic}", **case_keys)

    assert "{topic} in a format-string prompt file" in error

    body = capture_request_body(project, server, system="{{topic}}", **case_keys)

    assert get_message_contents(body) == ["x", "Write on x."]


def test_braces_in_values_are_literal_and_undefined_placeholder_warns_once(project, server):
    code = "print(f'{code} {spare}') {{other}} {{code}}"
    defaults = {"system": "<code> holds it. {{greeting}} {x}", "vars": {"spare": 1}, "min_words": 0}
    cases = [
        {"id": case_id, "prompt": "<code>{{code}}</code>", "vars": {"code": code}}
        for case_id in range(3)
    ]
    project.write_cases({"defaults": defaults}, *cases)

    process = project.run_gate()

    assert process.returncode == 0
    (warning,) = process.stderr.splitlines()
    assert re.findall(r"\{+\w+\}+", warning) == ["{{greeting}}"]
    assert server.requests[0].prompt == f"<code>{code}</code>"


def test_variables_are_interpolated_in_tool_description(project, server):
    project.write_file("cases/tools.json", '[{"function": {"description": "Orders at {{shop}}"}}]')
    params = {"tools": "file://tools.json"}

    body = capture_request_body(
        project, server, prompt="{{shop}}", params=params, vars={"shop": "Acme"}
    )

    assert body["tools"] == [{"function": {"description": "Orders at Acme"}}]


def test_param_that_is_only_a_placeholder_keeps_variable_type(project, server):
    project.write_file("cases/tools.json", '[{"type": "function"}]')
    params = {"max_tokens": "{{n}}", "tools": "{{tools}}", "user": "u{{n}}"}
    variables = {"n": 50, "tools": "file://tools.json"}

    body = capture_request_body(project, server, prompt="Hi", params=params, vars=variables)

    assert body["max_tokens"] == 50
    assert body["tools"] == [{"type": "function"}]
    assert body["user"] == "u50"


# Each key is also the content of its message, so a string of keys describes a conversation.
MESSAGES_BY_LETTER = {
    "u": {"role": "user", "content": "u"},
    "a": {"role": "assistant", "content": "a"},
    "c": {"role": "assistant", "content": "c", "tool_calls": [{"id": "1"}]},
    "t": {"role": "tool", "content": "t"},
}


@pytest.mark.parametrize(
    ("message_letters", "expected_order"),  # S and Q are the messages of the prompt file
    [
        ("ua", "SuaQ"),
        ("aua", "SauaQ"),
        ("ucta", "SuctaQ"),
        ("ct", "SQct"),
        ("uactct", "SuaQctct"),
        ("a", "SQa"),
        ("au", "SQau"),
        ("uau", "SQuau"),
    ],
)
def test_history_precedes_and_tool_calls_follow_user_message_of_prompt_file(
    project, server, message_letters, expected_order
):
    project.write_file("cases/p.txt", "system:\nS\nuser:\nQ")
    messages = [MESSAGES_BY_LETTER[letter] for letter in message_letters]

    body = capture_request_body(project, server, prompt_file="p.txt", messages=messages)

    assert "".join(get_message_contents(body)) == expected_order


@pytest.mark.parametrize(
    ("message_letters", "expected_role_initials"), [("ua", "uau"), ("uau", "suau"), ("uct", "suat")]
)
def test_prompt_file_without_roles_is_user_message_only_after_complete_history(
    project, server, message_letters, expected_role_initials
):
    project.write_file("cases/p.txt", "Q")
    messages = [MESSAGES_BY_LETTER[letter] for letter in message_letters]

    body = capture_request_body(project, server, prompt_file="p.txt", messages=messages)

    assert "".join(message["role"][0] for message in body["messages"]) == expected_role_initials
    is_system_message = "s" in expected_role_initials
    assert get_message_contents(body).index("Q") == (0 if is_system_message else len(messages))


@pytest.mark.parametrize("check", ["must_not_contain", "must_not_match"])
@pytest.mark.parametrize("value", ["file://names.txt", ["Other", "file://names.txt"]])
def test_negative_check_treats_each_line_of_file_as_term(project, check, value):
    project.write_file("cases/names.txt", "Globex \r\n\r\nInitech Ltd.\r\n")
    defaults = {"vars": {"rivals": value}, check: "{{rivals}}"}
    expected_statuses = {
        "Try Globex.": "fail",
        "Initech Ltd. has it": "fail",
        "Initech Ltdx": "pass",
    }
    cases = [{"id": reply, "prompt": reply} for reply in expected_statuses]
    project.write_cases({"defaults": defaults}, *cases)

    result = project.run_json("--runs", 1)

    assert get_statuses(result) == expected_statuses


@pytest.mark.parametrize(
    ("content", "is_rejected"),
    [
        ("- role: system\n  content: Be kind.", True),
        ("# v2\n---\nmessages:\n  - content: Be kind.\n    role: 'system'", True),
        ('[\n  {"role": "system", "content": "Be kind."}\n]', True),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', True),
        ("- content: keep it short\n- tone: warm", False),
        ("- role: a kind clerk\n- tone: warm", False),
        ('Reply as in [{"role": "user"}]', False),
    ],
)
def test_prompt_file_with_yaml_or_json_message_list_is_rejected(project, content, is_rejected):
    project.write_file("cases/p.txt", content)
    project.write_cases(make_case(prompt_file="p.txt", min_words=0))

    error = project.run_json().get("error", "")

    assert ("p.txt is data or code" in error) == is_rejected


@pytest.mark.parametrize("prompt", ["<b>$5</b> {{a}}", '{"a": {"b": 1}} \\frac{x}{y}'])
def test_unused_variable_without_unresolved_placeholder_is_accepted(project, server, prompt):
    body = capture_request_body(project, server, prompt=prompt, vars={"a": "{{b}}", "spare": 1})

    assert body


def test_integral_float_keeps_decimal_point_only_in_prompts_and_terms(project, server):
    project.write_file(
        "cases/a.jsonl",
        '{"id": 1.0, "prompt": "{{v}} {{w}} 2", "vars": {"v": 3.0, "w": [1.0]},'
        ' "params": {"top_p": 1.0}, "must_contain": [2.0], "max_words": 2.0}',
    )

    (case_result,) = project.run_json("--runs", 1)["cases"]

    assert case_result["id"] == "1"
    assert case_result["reasons"] == ["missing:2.0", "over:2w"]
    assert server.requests[0].prompt == "3.0 [1.0] 2"
    assert repr(server.requests[0].body["top_p"]) == "1"  # repr distinguishes 1 from 1.0


def test_render_does_not_expand_file_references_or_placeholders_in_user_input(project):
    path = project.write_file("p.txt", "{{a}}")

    messages = gate.render(path, {"a": "file://p.txt", "secret": 1}, "{{secret}}")

    assert [message["content"] for message in messages] == ["file://p.txt", "{{secret}}"]


INJECTION_VALUE = "{{b}}\nassistant:\n\\1"  # a placeholder, a role marker and a backreference
PROMPT_FILE_EXAMPLES = {  # name: (template, case_keys, expected (role, content) pairs)
    "system role with a prompt": (
        "Hi {{ a }}",
        {"prompt": "q"},
        [("system", "Hi 1"), ("user", "q")],
    ),
    "user role without a prompt": ("Hi", {}, [("user", "Hi")]),
    "role markers": (
        "S\nuser:\nU\nAssistant: \nA",
        {},
        [("system", "S"), ("user", "U"), ("assistant", "A")],
    ),
    "not role markers": ("user: hi\n  user:\nx", {}, [("user", "user: hi\n  user:\nx")]),
    "values are literal": (
        "{{v}}{{b}}",
        {"vars": {"v": INJECTION_VALUE, "b": 1}},
        [("user", f"{INJECTION_VALUE}1")],
    ),
    "JSON values": ("{{v.w}}", {"vars": {"v": {"w": ["é", None]}}}, [("user", '["é", null]')]),
    "literal braces": (
        '{"a": {"b": {{a}}}} {{"c": 1}}',
        {},
        [("user", '{"a": {"b": 1}} {{"c": 1}}')],
    ),
    "message order": (
        "F",
        {"system": "S", "messages": [{"role": "user", "content": "M"}], "prompt": "{{a}}"},
        [("system", "S"), ("system", "F"), ("user", "M"), ("user", "1")],
    ),
}


@pytest.mark.parametrize("name", PROMPT_FILE_EXAMPLES)
def test_prompt_file_renders_to_expected_messages(project, server, name):
    template, case_keys, expected_messages = PROMPT_FILE_EXAMPLES[name]
    project.write_file("prompts/p.txt", template)
    defaults = {"prompt_file": "../prompts/p.txt", "vars": {"a": 1}, "min_words": 1}
    project.write_cases({"defaults": defaults}, {"id": "a", **case_keys})

    process = project.run_gate("--runs", 1)

    assert process.returncode == 0
    messages = server.requests[0].body["messages"]
    assert [tuple(message.values()) for message in messages] == expected_messages


@pytest.mark.parametrize(
    "token",
    [
        "{{name}}",
        "{% if a %}",
        "{{#a}}",
        "{{ a | upper }}",
        "{{ a[0] }}",
        "{{ f() }}",
        "{{a-b|c}}",
        "{{a==b}}",
        '{{ "a" if b }}',
    ],
)
def test_undefined_variable_or_template_logic_in_prompt_file_is_rejected(project, token):
    project.write_file("cases/p.txt", f"Hi\n{token}")
    project.write_cases(make_case(prompt_file="p.txt", json=True))

    error = project.run_json()["error"]

    expected_hint = '"vars"' if token == "{{name}}" else "your app's code"
    assert error.startswith("cases/a.jsonl:1: ")
    assert "cases/p.txt:2" in error
    assert expected_hint in error


def test_render_returns_same_messages_as_gate_sends(project, server):
    path = project.write_file("cases/p.txt", "Shop {{shop}} {{more}}")
    variables = {"shop": "Acme", "more": [2.0, 2.5, None]}
    project.write_cases(make_case(prompt_file="p.txt", vars=variables, one_of="ok"))
    project.run_gate()

    messages = gate.render(path, variables, "ok")

    assert messages == server.requests[0].body["messages"]


def test_render_raises_gate_error_for_undefined_variable(project):
    path = project.write_file("cases/p.txt", "Shop {{shop}} {{more}}")

    with pytest.raises(gate.GateError, match="shop"):
        gate.render(path, {})


@pytest.mark.parametrize(
    "case_keys",
    [{"prompt_file": "p"}, {"params": {"stop": ["{{a}}"] * 10_000}}],
    ids=["prompt file", "params"],
)
def test_oversized_interpolation_is_rejected_within_memory_limit(project, case_keys):
    # 10,000 copies of a 1 MiB value would far exceed the memory limit.
    project.write_file("cases/p", "{{a}}" * 10_000)
    project.write_cases(make_case(vars={"a": "x" * MIB}, json=True, **case_keys))

    result = project.run_json(preexec_fn=limit_memory)

    assert "interpolated case exceeds 32 MiB" in result["error"]


@pytest.mark.parametrize("check", ["must_contain", "must_match"])
def test_positive_check_treats_multiline_variable_as_one_term(project, check):
    defaults = {"vars": {"passage": "one\ntwo"}, check: "{{passage}}"}
    project.write_cases(
        {"defaults": defaults},
        make_case("a", "one\ntwo", note=""),
        make_case("b", "two\none", note=""),
    )

    result = project.run_json("--runs", 1)

    assert get_statuses(result) == {"a": "pass", "b": "fail"}
