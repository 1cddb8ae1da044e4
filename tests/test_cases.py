"""Case files: parsing, defaults, encodings, and the input that is rejected before any request."""

import json
import random
import re

import pytest

import gate
from project import limit_memory, make_case, make_cases

VALID_CASE_JSON = '{"id": "a", "prompt": "ok", "must_contain": "ok"}'
DEFAULT_RUNS = 3
MAX_CALLS = 100_000
MAX_ERROR_LINES = 20


def format_case(**overrides):
    """Return the JSON text of a valid case with the ID "b", with `overrides` applied."""
    return json.dumps({"id": "b", "prompt": "ok", "must_contain": "ok", **overrides})


INVALID_LINES = {  # name: (line, expected_message)
    "misspelled key": (
        format_case(max_word=3),
        'unknown key "max_word"; did you mean "max_words"?',
    ),
    "request parameter at top level": (format_case(max_tokens=3), 'in "params"'),
    "misspelled prompt": (format_case(promt="x"), 'did you mean "prompt"?'),
    "misspelled defaults": ('{"default": {}}', 'did you mean "defaults"?'),
    "messages in params": (format_case(params={"messages": []}), 'without "messages"'),
    "n of 2 in params": (format_case(params={"n": 2}), "--runs"),
    "min_similarity above 1": (format_case(similar_to="x", min_similarity=1.5), "from 0 to 1"),
    "only allow_truncated": (format_case(must_contain=None, allow_truncated=True), "no check"),
    "unknown key with no close match": (format_case(expected="x"), "--help lists the keys"),
    "duplicate key": ('{"id": "b", "json": true, "json": true}', 'duplicate key "json"'),
    "duplicate key in uppercase": (format_case(ID="c"), 'duplicate key "id"'),
    "duplicate id": (VALID_CASE_JSON, 'duplicate id "a", first at cases/a.jsonl:1'),
    "no id": ('{"prompt": "ok", "json": true}', 'no "id"'),
    "boolean id": (format_case(id=True), "a unique string or integer"),
    "no check": (format_case(must_contain=None), "no check"),
    "all checks disabled": (format_case(must_contain=[], json=False, snapshot=False), "no check"),
    "only min_similarity": (format_case(must_contain=None, min_similarity=0.9), "no check"),
    "absolute file URL": (format_case(system="file:///srv/p.txt"), '"file://PATH"'),
    "no prompt": (format_case(prompt=None, system="s"), 'add a "prompt"'),
    "empty term": (format_case(must_contain=["a", ""]), "a nonempty string"),
    "zero-width term": (format_case(must_not_contain="\u200b"), "blank"),
    "empty one_of": (format_case(one_of=[]), "at least one"),
    "string for an integer": (
        format_case(max_words="twenty"),
        '"max_words": expected an unquoted integer such as 20, got "twenty"',
    ),
    "boolean for an integer": (format_case(max_words=True), "integer"),
    "quoted true": (format_case(json="true"), 'true or "fenced"'),
    "quoted false": (format_case(xfail="false"), "true or a reason"),
    **{
        f"xfail {value}": (format_case(xfail=value), "true or a reason")
        for value in ("N", "none", "N/A", "-", "off", " ", "\u2717")
    },
    "misspelled variable in negative check": (
        format_case(prompt="{{secret}}", vars={"secret": "x"}, must_not_contain="{{secert}}"),
        'did you mean "secret"?',
    ),
    "wrong-case variable in negative check": (
        format_case(prompt="{{Code}}", vars={"Code": "x"}, must_not_contain="{{CODE}}"),
        'undefined variable "CODE" in {{CODE}}',
    ),
    "undefined nested key in negative check": (
        format_case(prompt="{{a.b}}", vars={"a": {"b": 1}}, must_not_match="{{a.password}}"),
        'did you mean "a"?',
    ),
    "file reference in must_not_contain": (
        format_case(must_not_contain=["file://none.txt"]),
        'load it in "vars"',
    ),
    "file reference in must_not_match": (
        format_case(must_not_match="file://none.txt"),
        "txt; write each regex inline",
    ),
    **{
        f"{check} of {term} with {value}": (
            format_case(vars={"v": value}, **{check: term}),
            "expected a variable that is a string",
        )
        for check in ("must_not_contain", "must_not_match")
        for term, value in [
            ("{{v}}", {"a": "x"}),
            ("{{v}}", {}),
            ("{{v}}", ["x", ["y"]]),
            ("{{v}}", ["x", None]),
            ("Try {{v}}", ["x", "y"]),
            ("Try {{v}}", None),
        ]
    },
    "blank lines in negative check": (
        format_case(vars={"v": " \n "}, must_not_contain="{{v}}"),
        "blank",
    ),
    **{
        f"{check} with {value!r}": (
            format_case(vars={"v": value}, **{check: "Agrees with: {{v}}"}),
            "a variable with a nonblank value",
        )
        for check in ("judge", "similar_to")
        for value in (None, "", " \n")
    },
    "check in params": (
        format_case(params={"must_not_contain": "x"}),
        '"must_not_contain" has no effect',
    ),
    "check in vars": (format_case(vars={"Must_Match": "x"}), '"Must_Match" has no effect'),
    "UNC path": (format_case(prompt_file="\\\\host\\share\\x"), "outside the project"),
    "invalid regex": (format_case(must_match="("), "invalid Python regex"),
    "backspace in regex": (format_case(must_not_match="\bx"), "backspace"),
    "misspelled tool_call key": (format_case(tool_call={"name": "f", "args": {}}), '"arguments"'),
    "min_similarity as a percentage": (
        format_case(similar_to="x", min_similarity=80),
        "from 0 to 1",
    ),
    "stream in params": (format_case(params={"stream": True}), "stream"),
    "n of 3 in params": (format_case(params={"n": 3}), "--runs"),
    "string as a message": (format_case(messages=["hi"]), '"role"'),
    "defaults inside a case": (format_case(defaults={}), "its own line"),
    "not an object": ('"hello"', "expected an object"),
    "curly quotes": ("{“id”: “b”}", "column 2; use straight double quotes"),
    "curly closing quote": ('{"id": "b”, "prompt": "ok"}', "use straight double quotes"),
    "trailing comma": ('{"id": "b",}', "column 12; remove the trailing comma"),
    "trailing comma in a list": ('{"id": "b", "one_of": ["a", ]}', "remove the trailing comma"),
    "code fence": ("```json", "column 1; remove the code fence"),
    "Python boolean": ('{"json": True}', "column 10; write true, false or null in lower case"),
    "unescaped backslash": (r'{"must_match": "\d"}', "column 17; write a backslash"),
    "trailing comment": (format_case() + " # why", "move the comment"),
    "unclosed object": ('{"id": "b"', "column 11; add the missing closing bracket"),
    "NaN": ('{"max_words": NaN}', "finite"),
    "nested past the depth limit": ('{"note": ' + "[" * 65 + "]" * 65 + "}", "nested more than 64"),
    "nested past the recursion limit": ('{"note": ' + "[" * 100_000, "nested more than 64"),
    "missing prompt file": (
        format_case(prompt_file="no.txt"),
        "file not found in the working tree: cases/no.txt",
    ),
    "directory as prompt file": (format_case(prompt_file="."), "directory"),
    "NUL in a path": (format_case(prompt_file="a\0"), "null"),
}


@pytest.mark.parametrize("name", INVALID_LINES)
def test_invalid_line_is_rejected_with_location_and_cause(project, server, name):
    line, expected_message = INVALID_LINES[name]
    project.write_file("cases/a.jsonl", f"{VALID_CASE_JSON}\n\n{line}\n{format_case(id='z')}\n")

    process = project.run_gate()

    assert process.returncode == 2
    assert process.stdout == ""
    assert server.requests == []
    (error,) = process.stderr.splitlines()
    assert error.startswith("cases/a.jsonl:3: ")
    assert expected_message in error


VALID_EDGE_CASES = {  # case ID: overridden keys
    **{f"stream {value}": {"params": {"stream": value}} for value in (False, None)},
    **{f"n {value}": {"params": {"n": value}} for value in (1, None)},
    "no model": {"params": {"model": None}},
    "missing file in a note": {"note": "file://none.txt"},
    **{f"xfail {value}": {"xfail": value} for value in (True, "why")},
    "no tool call as the only check": {"must_contain": None, "tool_call": False},
}


def test_valid_edge_cases_are_accepted(project):
    cases = [{**make_case(case_id), **keys} for case_id, keys in VALID_EDGE_CASES.items()]
    project.write_cases(
        {"defaults": {"must_not_contain": None}}, *cases, make_case(must_not_contain="x")
    )

    result = project.run_json("--dry-run")

    assert result.get("error") is None


def test_case_variables_are_merged_with_default_variables(project):
    defaults = {"vars": {"a": "x", "b": "y"}, "prompt": "{{a}} {{b}}"}
    project.write_cases({"defaults": defaults}, {"id": 1, "vars": {"b": "z"}, "one_of": "x z"})

    result = project.run_json()

    assert result["ok"]


def test_json_file_is_loaded_when_passed_to_cases_flag(project):
    project.write_cases(make_case(), name="my.json")

    result = project.run_json("--cases", "my.json")

    assert result["passed"] == DEFAULT_RUNS


def test_errors_in_several_lines_and_files_are_all_reported(project):
    project.write_file(
        "cases/a.jsonl", f"{format_case(a=1, max_words='x')}\n{format_case(id=None)}\n{{oops"
    )
    project.write_file("cases/sub/b.jsonl", f"[\n{VALID_CASE_JSON},\n{format_case(id='c', b=1)}\n]")

    process = project.run_gate()

    locations = [error.split(": ")[0] for error in process.stderr.splitlines()]
    assert locations == [
        "cases/a.jsonl:1",
        "cases/a.jsonl:2",
        "cases/a.jsonl:3",
        "cases/sub/b.jsonl:3",
    ]


def test_invalid_default_check_is_reported_only_for_cases_that_inherit_it(project):
    project.write_cases(
        make_case("a"),
        {"defaults": {"max_words": "x"}},
        make_case("b"),
        make_case("c", max_words=1),
    )

    (error,) = project.run_json()["error"].splitlines()

    assert error.startswith(
        'cases/a.jsonl:3: "max_words": expected an unquoted integer such as 20, got "x"'
    )


@pytest.mark.parametrize(
    ("layout", "is_truncated"),  # in `layout`, A and B each represent a valid case
    [
        ("[\nA,\nB,\n", True),
        ("[\nA,\nB", True),
        ("[A]\n[B", True),
        ("A\n[B,", True),
        ("[A]\nB", False),
        ("[\nA,\nB,\n]\n# the end", False),
    ],
)
def test_array_truncated_between_cases_is_rejected(project, layout, is_truncated):
    content = layout.replace("A", VALID_CASE_JSON).replace("B", format_case(note=[[]]))
    project.write_file("cases/a.jsonl", content)

    error = project.run_json("--dry-run").get("error", "")

    assert bool(re.match(r"cases/a.jsonl:\d: the array has no closing", error)) == is_truncated
    assert bool(error) == is_truncated


def test_variable_named_after_check_is_accepted_if_referenced(project):
    project.write_cases(
        make_case(vars={"must_contain": "ok", "must_be": 1}, must_contain="{{must_contain}}")
    )

    result = project.run_json()

    assert result["ok"]


@pytest.mark.parametrize(
    ("check", "expected_reasons"),
    [
        ("must_not_contain", ["banned:a", "banned:b"]),
        ("must_not_match", ["banned_match:a", "banned_match:b"]),
        ("must_match", ["no_match:a", "no_match:b"]),
        ("must_contain_any", ["missing_any:b"]),
    ],
)
def test_case_check_extends_default_except_for_must_contain_any(project, check, expected_reasons):
    failing_reply = "a b" if check.startswith("must_not_") else "c"
    project.write_cases(
        {"defaults": {check: "a"}}, make_case(prompt=failing_reply, **{check: ["b"]})
    )

    result = project.run_json("--runs", 1)

    assert result["cases"][0]["reasons"] == expected_reasons


def test_error_inside_array_reports_line_of_element(project):
    project.write_file("cases/a.jsonl", f'[\n{VALID_CASE_JSON},\n{{"id": 1, "id": 2}}\n]')

    error = project.run_json()["error"]

    assert error == 'cases/a.jsonl:3: duplicate key "id"; merge the values under one key'


@pytest.mark.parametrize("content", [None, "", "# only a comment", "[]", '{"defaults": {}}'])
def test_project_without_cases_is_rejected(project, content):
    if content is not None:
        project.write_file("cases/a.jsonl", content)

    result = project.run_json()

    assert "cases" in result["error"]


CANONICAL_CASE_FILE = (
    '{"id": 1, "prompt_file": "p é.txt", "prompt": "é\u2028#", "schema": "s.json"}\n'
    '{"id": "b", "prompt": "2", "params": {"max_tokens": 20}, "max_words": 20, "snapshot": true}\n'
)
REFERENCED_FILES = {
    "p é.txt": "Be kind.\nuser:\nä\nb\nassistant:\nc\n",
    "s.json": '{\n"const": "é"\n}\n',
    "snapshots/b.txt": '"é"\n',
}
ENCODING_VARIANTS = {  # applied to every file
    "UTF-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "mixed newlines": lambda text: text.replace("\n", "\r", 1).replace("\n", "\r\n", 1).encode(),
    "no trailing newline": lambda text: text.rstrip().encode(),
}
SYNTAX_VARIANTS = {  # applied to the case file only
    "comments": lambda text: "  # one\n\n\t// two\n" + text.replace("\n", "\n \n"),
    "multiline objects": lambda text: text.replace(", ", ",\n  // why\n  "),
    "array": lambda text: "[\n" + text.replace("\n", ",\n", 1) + "]",
    "commas after cases": lambda text: text.replace("\n", ",\n"),
    "capitalized keys": lambda text: text.replace('"id"', '"ID"').replace('"prompt"', '"Prompt "'),
    "integers as floats": lambda text: text.replace("20", "20.0").replace(": 1,", ": 1.0,"),
    "concatenated files": lambda text: text.replace("\n", "\n\ufeff", 1),
    "Windows path": lambda text: text.replace('"p é', '".\\\\p é'),
}


@pytest.mark.parametrize("variant", [*ENCODING_VARIANTS, *SYNTAX_VARIANTS])
def test_encoding_or_syntax_variant_parses_like_canonical_file(project, server, variant):
    server.handler = lambda request: '"é"'
    encode_text = ENCODING_VARIANTS.get(variant, str.encode)
    rewrite_syntax = SYNTAX_VARIANTS.get(variant, str)
    directory = "cases/мои кейсы"
    project.write_file(f"{directory}/A.JSONL", encode_text(rewrite_syntax(CANONICAL_CASE_FILE)))
    for file_name, content in REFERENCED_FILES.items():
        project.write_file(f"{directory}/{file_name}", encode_text(content))
    project.commit_all()

    for flags in ([], ["--rev", "HEAD"]):
        result = project.run_json("--runs", 1, "--jobs", 1, *flags)

        statuses = [(case["id"], case["status"]) for case in result["cases"]]
        assert statuses == [("1", "pass"), ("b", "pass")]
        first_body, second_body = (request.body for request in server.pop_requests())
        contents = [message["content"] for message in first_body["messages"]]
        assert contents == ["Be kind.", "ä\nb", "c", "é\u2028#"]
        assert repr(second_body["max_tokens"]) == "20"  # repr distinguishes 20 from 20.0


@pytest.mark.parametrize(
    "trailing_bytes",
    ["é".encode("cp1252"), VALID_CASE_JSON.encode("utf-16-le")],
    ids=["cp1252", "UTF-16 after UTF-8"],
)
def test_legacy_or_mixed_encoding_is_rejected_with_location(project, trailing_bytes):
    project.write_file("cases/a.jsonl", f"{VALID_CASE_JSON}\r\n# caf".encode() + trailing_bytes)

    result = project.run_json()

    assert result["error"].startswith("cases/a.jsonl:2: the encoding is not UTF-8")


@pytest.mark.parametrize(
    "env",
    [
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        {"PYTHONIOENCODING": "cp1252"},
    ],
    ids=["C locale", "cp1252"],
)
def test_non_ascii_paths_and_output_work_in_non_utf8_locale(project, env):
    project.write_file("cases/案例/提示.txt", "→ ✓")
    project.write_cases(
        make_case("退款", None, prompt_file="提示.txt", one_of="x"), name="cases/案例/a.jsonl"
    )

    process = project.run_gate(env=env)

    assert process.returncode == 1
    assert "退款" in process.stdout
    assert "→ ✓" in process.stdout


def test_defaults_are_merged_into_cases_until_next_defaults_or_end_of_file(project, server):
    defaults = {"system": "s", "params": {"a": 1, "b": 1}, "must_contain": "x", "max_words": 0}
    project.write_cases(
        {"defaults": defaults},
        make_case("a", params={"b": 2, "temperature": None}, must_contain="y", max_words=None),
        {"defaults": {"system": None, "one_of": "ok"}},
        make_case("b", note="hi"),
    )
    project.write_cases(make_case("c", "ok!"), name="cases/b.jsonl")

    result = project.run_json("--runs", 1, "--jobs", 1)

    assert [case["reasons"] for case in result["cases"]] == [["missing:x", "missing:y"], [], []]
    system_message = {"role": "system", "content": "s"}
    user_message = {"role": "user", "content": "ok"}
    assert [request.body for request in server.requests[:2]] == [
        {"model": "m", "a": 1, "b": 2, "messages": [system_message, user_message]},
        {"model": "m", "temperature": 0, "messages": [user_message]},
    ]


@pytest.mark.parametrize(
    ("content", "contains_cases"),
    [
        (f"[{VALID_CASE_JSON}]", True),
        (VALID_CASE_JSON, True),
        ('// mine\n[{"id": 1, "messages": [{"role": "user"}], "Must_Contain": "x"}]', True),
        ('{"id": "y", "messages": [{"role": "user"}], "fields": {"a": 1}}', True),
        ('{"id": "y", "fields": ["name", "system"]}', False),
        ('{"tests": [{"vars": {"a": 1}, "assert": []}]}', True),
        ('{"name": "x", "strict": true, "schema": {"type": "object"}}', False),
        ('{"type": "object", "properties": {"id": {}, "prompt": {}}}', False),
        ('[{"type": "function", "function": {"name": "f"}}]', False),
        ('[{"role": "user", "content": "hi"}]', False),
        ("{oops", False),
    ],
)
def test_json_file_in_case_directory_is_rejected_if_it_contains_cases(
    project, content, contains_cases
):
    project.write_cases(make_case())
    project.write_file("cases/more.json", content)

    error = project.run_json().get("error", "")

    assert error.startswith("cases/more.json:1: contains cases") == contains_cases
    assert bool(error) == contains_cases


def mutate_bytes(data, rng):
    """Return `data` after one to three random insertions, replacements or deletions."""
    tokens = [b"{", b"}", b"[", b"]", b'"', b",", b"\n", b"\\", b"\0", b"\xff", b"null", b"1e999"]
    tokens += [b"{{", b"}}", b"\\ud83d", b"#", b"\xef\xbb\xbf", b"[]", b"{}", b"-1", b"true", b""]
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(data))
        token = rng.choice(tokens)
        deleted_count = rng.choice([0, 0, 1, 5])
        data = data[:index] + token + data[index + deleted_count :]
    return data


def parse_cases_with_json_module(data):
    """Return the cases in `data`, by joining them into one array and calling json.loads."""
    text = re.sub(r"(?m)^ *#.*", "", data.decode("utf-8-sig"))
    separator_re = r"[][,\s\ufeff]*"
    text = re.sub(rf'(?<=}}){separator_re}(?={{\s*"id")', ",", text)
    return json.loads("[" + re.sub(rf"\A{separator_re}|{separator_re}\Z", "", text) + "]")


@pytest.mark.parametrize("seed", range(3))
def test_mutated_file_parses_like_json_module_or_is_rejected_with_location(
    project, monkeypatch, seed
):
    rng = random.Random(seed)
    monkeypatch.chdir(project.path)
    lines = [format_case(id=case_id, prompt_file="p", vars={"v": [1]}) for case_id in "xyz"]
    valid_cases = "\n".join(lines).encode()
    valid_prompt = b"Be kind {{v}}\nuser:\nHi"
    mutation_count = 200
    accepted_count = 0

    for _ in range(mutation_count):
        case_bytes, prompt_bytes = rng.choice(
            [
                (mutate_bytes(valid_cases, rng), valid_prompt),
                (valid_cases, mutate_bytes(valid_prompt, rng)),
            ]
        )
        project.write_file("cases/a.jsonl", case_bytes)
        project.write_file("cases/p", prompt_bytes)

        result = gate.run(["--dry-run", "--show"])

        if not result["ok"]:
            assert result["error"].startswith("cases/a.jsonl:"), case_bytes
            continue
        accepted_count += 1
        expected = [
            (case["id"], case["prompt"]) for case in parse_cases_with_json_module(case_bytes)
        ]
        actual = [(case["id"], case["messages"][-1]["content"]) for case in result["cases"]]
        assert actual == expected, case_bytes

    # Guards against a vacuous pass, in which nearly every mutated file is rejected.
    assert accepted_count > mutation_count // 10


def make_random_value(rng, depth=2):
    """Return a JSON value of any type, with at most `depth` levels of non-empty containers."""
    strings = ["", "x", "\ud83d", "role", "name", "model", "type", "$ref", "#", "items", "pattern"]
    choices = [None, True, False, 0, -1, 1.5, 10**400, [], {}, *strings]
    if depth:
        nested_list = [make_random_value(rng, depth - 1)]
        nested_object = {rng.choice(strings): make_random_value(rng, depth - 1)}
        container_weight = 4
        choices += [nested_list, nested_object] * container_weight
    return rng.choice(choices)


@pytest.mark.parametrize("seed", range(2))
def test_random_value_for_any_key_is_accepted_or_rejected_with_location(project, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.chdir(project.path)
    case_count = 400

    for _ in range(case_count):
        key = rng.choice([*gate.CASE_KEYS, *gate.CHECKS])
        line = format_case(**{key: make_random_value(rng)})
        project.write_file("cases/a.jsonl", line)

        result = gate.run(["--dry-run", "--show"])

        assert result["ok"] or result["error"].startswith("cases/a.jsonl:1: "), line


def test_call_count_is_rejected_only_above_limit(project, server):
    case_count = 2
    project.write_cases(*make_cases(case_count))
    max_runs = MAX_CALLS // case_count

    over_limit_result = project.run_json("--runs", max_runs + 1)

    assert "exceed the limit of 100,000" in over_limit_result["error"]
    assert not server.requests

    at_limit_result = project.run_json("--runs", max_runs, "--dry-run")

    assert at_limit_result["calls"] == MAX_CALLS


@pytest.mark.parametrize("invalid_line", ['{"id": 1, "promt": "x"}\n', "7\n"])
def test_error_output_is_truncated_for_200_000_invalid_lines(project, invalid_line):
    project.write_file("cases/a.jsonl", invalid_line * 200_000)

    process = project.run_gate(preexec_fn=limit_memory)

    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == MAX_ERROR_LINES
