"""The recipes in cases/recipes. Each runs with its real library, and the gate tests its output."""

import json
import re
import shutil
import sys

import pytest

from gate import get_nested
from project import GATE_PATH, ROOT, get_statuses, make_case, make_cases
from server import make_completion, make_tool_call
from tools import require_prompt_ninja

DEFAULT_RUNS = 3


@pytest.fixture(autouse=True)
def copy_recipes(project):
    shutil.copytree(ROOT / "cases/recipes", project.path / "recipes")


def generate_cases(project, recipe_name, *arguments):
    """Run the recipe `recipe_name`, write its output to a case file, and return the cases."""
    process = project.run_command(sys.executable, f"recipes/{recipe_name}.py", *arguments)
    assert process.returncode == 0, process.stderr
    project.write_file("cases/made.jsonl", process.stdout)
    return [json.loads(line) for line in process.stdout.splitlines()]


def get_message_contents(request):
    return [message["content"] for message in request.body["messages"]]


EXCEL_CSV_TEMPLATE = (  # "|" is replaced with the delimiter
    "\ufeffcustomer name|question|Must_Not_Contain|max_words|must_contain|\r\n"
    'Zoë|"Is it 1,450; or\r\nnot?"|"SAVE20, free shipping\n1,000"|20||\r\n'
    "|||||\r\n"
    "Bo|Any SAVE20?|SAVE20||\r\n"
)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_from_sheet_converts_excel_csv_to_cases_with_stable_ids(project, server, delimiter):
    csv_text = EXCEL_CSV_TEMPLATE.replace("|", delimiter)
    project.write_file("sheet.csv", csv_text)
    project.write_file("p.txt", "{{customer_name}} asks: {{question}}")

    first_case, second_case = generate_cases(project, "from_sheet", "sheet.csv", "../p.txt")
    result = project.run_json("--runs", 1, "--jobs", 1)

    assert first_case["must_not_contain"] == ["SAVE20", "free shipping", "1,000"]
    assert get_message_contents(server.requests[0]) == ["Zoë asks: Is it 1,450; or\nnot?"]
    assert [case_result["reasons"] for case_result in result["cases"]] == [[], ["banned:SAVE20"]]

    header, *_, last_row, _ = csv_text.split("\r\n")
    project.write_file("sheet.csv", f"{header}\r\n{last_row}\r\n")

    remaining_cases = generate_cases(project, "from_sheet", "sheet.csv", "../p.txt")

    assert remaining_cases[0]["id"] == second_case["id"]


@pytest.mark.parametrize(
    ("csv_text", "expected_pattern"),
    [
        ("q,must_contain,Must Contain\na,b,c", ':1: duplicate column "Must Contain"'),
        ("q,must_not_contian,max_words\na,b,2", ':1: .*did you mean "must_not_contain"'),
        ("q,max_word,must_contain\na,2,b", ':1: .*did you mean "max_words"'),
        ("q,max_words\na,2\nb,N/A", ':3: max_words: expected .*, got "N/A"'),
        ("My cases,\nq,max_words\na,2", ":1: no column is a check"),
        ("q,max_words\na,NULL", ':2: max_words: expected .*, got "NULL"'),
    ],
)
def test_from_sheet_rejects_invalid_check_with_location(project, csv_text, expected_pattern):
    project.write_file("s.csv", csv_text)

    process = project.run_command(sys.executable, "recipes/from_sheet.py", "s.csv", "p.txt")

    assert process.returncode == 1
    assert process.stdout == ""
    assert re.match(f"s.csv{expected_pattern}", process.stderr)


def test_from_sheet_splits_on_commas_only_in_negative_checks(project):
    project.write_file("s.csv", 'max_price;one_of;must_not_contain\n5;"Hallo, Welt|Hi";a, b')

    (case,) = generate_cases(project, "from_sheet", "s.csv", "p.txt")

    assert case["one_of"] == ["Hallo, Welt", "Hi"]
    assert case["must_not_contain"] == ["a", "b"]
    assert case["vars"] == {"max_price": "5"}


def test_from_yaml_converts_versioned_prompt_with_checks_and_params(project, server):
    def handle_request(request):
        if "input" in request.body:
            return {"data": [{"embedding": [1, 0]}, {"embedding": [1, 0]}]}
        return "- Ship 3.10, with no beta\n- Post on Monday"

    server.handler = handle_request

    (case,) = generate_cases(project, "from_yaml", "recipes/samples/notes.yaml")
    result = project.run_json("--runs", 1, env={"MC_EMBED_MODEL": "e"})

    assert case["must_contain"] == ["3.10", "no", "Monday"]
    assert case["min_bullets"] == 2
    assert result["ok"]
    chat_body, embedding_body = (request.body for request in server.requests)
    assert chat_body["model"] == "your-model"
    assert chat_body["temperature"] == 0.2
    assert embedding_body["input"][1].startswith("- Ship 3.10 on Friday")


def test_from_code_generates_cases_with_prompt_built_in_python(project, server):
    server.handler = lambda request: get_message_contents(request)[0]

    generate_cases(project, "from_code")
    result = project.run_json()

    assert result["passed"] == 2 * DEFAULT_RUNS  # the recipe prints 2 cases
    first_message = get_message_contents(server.requests[0])[0]
    assert "[1] Refunds are given for 30 days.\n[2] Delivery" in first_message


@pytest.mark.skipif(sys.version_info < (3, 11), reason="prompty requires Python 3.11")
def test_from_prompty_request_equals_library_request(project, server):
    server.handler = lambda request: make_tool_call("track_order", '{"order": 1042}')
    path = "recipes/samples/orders.prompty"
    inputs = {"question": "Where is order 1042?", "vip": True}
    program = f"import os, prompty; prompty.invoke(os.path.abspath({path!r}), inputs={inputs})"

    generate_cases(project, "from_prompty", path, "recipes/samples/orders.tests.yaml")
    result = project.run_json("--runs", 1)
    project.run_command(sys.executable, "-c", program, env={"OPENAI_BASE_URL": server.url})

    assert result["ok"]
    gate_body, library_body = (request.body for request in server.requests)
    assert gate_body == library_body
    assert gate_body["tools"]
    assert "comes first" in str(gate_body["messages"])


PROMPT_NINJA_PROGRAM = """
import asyncio, openai, prompt_ninja
prompt = prompt_ninja.PromptNinja.from_file("p.prompt.toml")
asyncio.run(prompt.run_openrouter(prompt.tests[0].variable, client=openai.AsyncOpenAI()))
"""


@pytest.mark.parametrize("output_type", ["String", "BigInt"])
def test_from_prompt_ninja_request_matches_library_request(project, server, output_type):
    require_prompt_ninja(project)
    judge_reply = '{"reason": "a refund", "pass": false}'
    server.handler = lambda request: judge_reply if "requirement" in str(request.body) else "Sorry."
    toml_text = project.read_file("recipes/samples/apology.prompt.toml")
    project.write_file("p.prompt.toml", toml_text.replace('"String"', f'"{output_type}"'))
    library_env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}

    process = project.run_command("python3", "recipes/from_prompt_ninja.py", "p.prompt.toml")
    project.write_file("cases/made.jsonl", process.stdout)
    result = project.run_json("--runs", 1)
    project.run_command("python3", "-c", PROMPT_NINJA_PROGRAM, env=library_env)

    assert get_statuses(result) == {"promises no refund": "fail"}
    gate_body, judge_body, library_body = (request.body for request in server.requests)
    contents = [message["content"] for message in gate_body["messages"]]
    assert contents == [library_body["instructions"], library_body["input"]]
    assert "a tent, boots" in contents[1]
    assert gate_body["model"] == library_body["model"]
    assert "temperature" not in gate_body
    assert "temperature" not in library_body
    schema = get_nested(gate_body, "response_format", "json_schema", "schema")
    assert schema == get_nested(library_body, "text", "format", "schema")
    assert bool(schema) == (output_type != "String")
    assert "does not promise a refund" in str(judge_body)


@pytest.mark.parametrize(
    ("file_name", "rewrite_reply", "is_kept"),
    [
        ("p.txt", "ok, kindly", True),
        ("p.txt", "<think>Hm, ok.</think>\nok, kindly", True),
        ("p.txt", "no", False),
        ("p.txt", "ok {{unknown}}", False),
        ("p.txt", make_completion("ok, but cut", "length"), False),
        ("unread.txt", "ok, kindly", False),
    ],
)
def test_rewrite_is_kept_only_if_gate_passes(project, server, file_name, rewrite_reply, is_kept):
    server.handler = lambda request: (
        rewrite_reply if "Feedback" in request.prompt else request.prompt
    )
    shutil.copy(GATE_PATH, project.path)
    project.write_file("p.txt", "ok\r\n")
    project.write_file("unread.txt", "ok\r\n")
    project.write_cases(
        *make_cases(9), make_case("x", None, prompt_file="../p.txt", must_contain="ok")
    )
    project.commit_all()

    process = project.run_command(sys.executable, "recipes/rewrite.py", file_name, "Be kind.")

    assert (process.returncode == 0) == is_kept
    assert ("Not kept" in process.stderr) != is_kept
    assert (project.path / file_name).read_bytes() == (b"ok, kindly\n" if is_kept else b"ok\r\n")
