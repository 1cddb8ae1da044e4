"""A recipe or the gate rejects a dataset that would lose a case or a check."""

import json
import sys

import pytest

from project import ROOT

RECIPE_DIRECTORY = ROOT / "cases/recipes"
YAML_PROMPT = "model: m\nsystem: Hi\ntest_cases:\n  - input: ok\n    expected_contains: [ok]\n"
JSONL_DEFAULTS = '{"prompt": "{{question}}", "must_contain": "{{answer}}"}'
JSONL_ROWS = ['{"question": "Paris?", "answer": "Paris"}', '{"question": "Hm?", "answer": "Rome"}']


def run_recipe(project, recipe, content, *arguments):
    """Convert `content`, stored as the file "data", and store the output as a case file."""
    project.write_file("data", content)
    project.write_file("cases/p.txt", "{{q}}")
    process = project.run_command(sys.executable, RECIPE_DIRECTORY / f"{recipe}.py", *arguments)
    assert "Traceback" not in process.stderr
    project.write_file("cases/a.jsonl", process.stdout)
    return process


ARGUMENTS = {
    "from_sheet": ("data", "p.txt"),
    "from_yaml": ("data",),
    "from_jsonl": ("data", JSONL_DEFAULTS),
}
INVALID_DATASETS = {  # name: (recipe, content, expected_message)
    "unclosed quote": ("from_sheet", 'q,must_contain\na,a\nb,"b\nc,c\n', "data:3: invalid CSV"),
    "extra cell": ("from_sheet", "q,must_contain\na,b,c\n", "data:2: more cells than columns"),
    "not UTF-8": ("from_sheet", b"q,must_contain\n\xe9,a\n", "data:1: the encoding is not UTF-8"),
    "duplicate key": ("from_yaml", YAML_PROMPT + "    input: b\n", 'duplicate key "input"'),
    "duplicate list": ("from_yaml", YAML_PROMPT + "test_cases: []\n", 'duplicate key "test_cases"'),
    "missing key": ("from_yaml", "model: m\n", "missing key 'test_cases'"),
    "invalid YAML": ("from_yaml", "model: [m\n", "line 1"),
    "empty YAML": ("from_yaml", "", "data: "),
    "invalid JSON": ("from_jsonl", f"{JSONL_ROWS[0]}\n\n{{\n", "data:3: invalid JSON"),
}


@pytest.mark.parametrize("name", INVALID_DATASETS)
def test_invalid_dataset_is_rejected_without_output(project, name):
    recipe, content, expected_message = INVALID_DATASETS[name]

    process = run_recipe(project, recipe, content, *ARGUMENTS[recipe])

    assert process.returncode == 1
    assert process.stdout == ""
    assert expected_message in process.stderr


@pytest.mark.parametrize(
    ("recipe", "content"),
    [
        ("from_sheet", 'q,must_contain,source\n"a ""b""\nok",ok,email\n'),
        ("from_yaml", YAML_PROMPT),
        ("from_jsonl", f"\ufeff{JSONL_ROWS[0]}\r\n"),
    ],
)
def test_valid_dataset_passes_gate(project, recipe, content):
    run_recipe(project, recipe, content, *ARGUMENTS[recipe])

    assert project.run_json("--runs", 1)["passed"] == 1


@pytest.mark.parametrize("column", ["should_not_contain", "system", "expected_team"])
def test_sheet_column_that_would_be_ignored_is_rejected(project, column):
    process = run_recipe(project, "from_sheet", f"q,max_words,{column}\na,5,b\n", "data", "p.txt")

    result = project.run_json()

    assert result["exit"] == 2
    assert f'"{column}"' in process.stderr + result["error"]


def test_jsonl_columns_become_variables(project):
    run_recipe(project, "from_jsonl", "\n".join(JSONL_ROWS), "data", JSONL_DEFAULTS)

    result = project.run_json("--runs", 1)

    assert [case["reasons"] for case in result["cases"]] == [[], ["missing:Rome"]]


def test_jsonl_ids_do_not_depend_on_row_order_or_duplicates(project):
    def convert_to_ids(rows):
        process = run_recipe(project, "from_jsonl", "\n".join(rows), "data", JSONL_DEFAULTS)
        return sorted(json.loads(line)["id"] for line in process.stdout.splitlines()[1:])

    assert convert_to_ids(JSONL_ROWS[::-1] * 2) == convert_to_ids(JSONL_ROWS)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="prompty needs Python 3.11")
@pytest.mark.parametrize(("prefix", "expected_case_count"), [("- ", 2), ("  ", 0)])
def test_prompty_test_without_list_marker_is_rejected(project, prefix, expected_case_count):
    inputs = "  inputs: {question: Hi}\n"
    prompt_path = RECIPE_DIRECTORY / "samples/orders.prompty"

    process = run_recipe(
        project, "from_prompty", f"- id: a\n{inputs}{prefix}id: b\n{inputs}", prompt_path, "data"
    )

    assert len(process.stdout.splitlines()) == expected_case_count
    assert ('duplicate key "id"' in process.stderr) == (expected_case_count == 0)
