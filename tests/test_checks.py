"""Each check, with replies that pass and fail it. For term matching, see test_text_matching.py."""

import json

import pytest

from checking import flatten_examples, run_examples
from project import make_case
from server import make_completion, make_error, make_tool_call

DEFAULT_RUNS = 3
OBJECT_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LOOKUP_CALL = {"name": "lookup", "arguments": {"order": 7}}
CUSTOM_TOOL_RESPONSE = make_completion(
    None, tool_calls=[{"type": "custom", "custom": {"name": "sql", "input": "DROP t"}}]
)


def make_tool_calls(*calls):
    """Return a completion with one tool call for each (name, arguments) pair in `calls`."""
    tool_calls = [
        {"function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]
    return make_completion(None, tool_calls=tool_calls)


# {check: {name: (expected_value, response, expected_reasons)}}
EXAMPLES_BY_CHECK = {
    "must_contain": {
        "list requires every term": (["a", "x", "y"], "a b", ["missing:x", "missing:y"]),
        "number as a term": (30, "in 30 days", []),
        "text before an unopened </think> is ignored": ("30", "30?</think>No idea", ["missing:30"]),
        "tool name is not searched": ("refund", make_tool_call("refund", "{}"), ["missing:refund"]),
    },
    "must_not_contain": {
        "absent": ("sorry", "fine", []),
        "in a tool name": (
            "refund_order",
            make_tool_call("refund_order", "{}"),
            ["banned:refund_order"],
        ),
        "in tool arguments": (
            "SAVE20",
            make_tool_call("apply", '{"code": "SAVE20"}'),
            ["banned:SAVE20"],
        ),
        "in escaped tool arguments": (
            "café",
            make_tool_call("apply", r'{"place": "caf\u00e9"}'),
            ["banned:café"],
        ),
        "in tool arguments sent as an object": (
            "café",
            make_tool_call("apply", {"place": "café"}),
            ["banned:café"],
        ),
        "in custom tool input": ("drop", CUSTOM_TOOL_RESPONSE, ["banned:drop"]),
        "tool call keys are not searched": ("name", make_tool_call("f", "{}"), []),
        "in a reasoning block": (
            "SAVE20",
            "<reasoning>SAVE20</reasoning> Sorry.",
            ["banned:SAVE20"],
        ),
        "file scheme without a path": ("file://", "Open file:///x", ["banned:file://"]),
        "whitespace-only reply": ("x", " \n", ["empty"]),
        "zero-width reply": ("x", "\u200b", ["empty"]),
        "null content": ("x", make_completion(None), ["empty"]),
        "truncated": ("x", make_completion("ok", "length"), ["truncated"]),
        "truncated by Mistral": ("x", make_completion("ok", "model_length"), ["truncated"]),
        "content filter": ("x", {"choices": [{"finish_reason": "content_filter: X"}]}, ["refused"]),
        **{
            f"finish_reason {reason}": ("x", make_completion("ok", reason), ["refused"])
            for reason in ("repetition", "sensitive", "RECITATION", "refusal", "stopped_early")
        },
        **{
            f"finish_reason {reason}": ("x", make_completion("ok", reason), [])
            for reason in ("eos", "eos_token", "end_turn", "stop_sequence", "STOP", "", None)
        },
        "context window exceeded": (
            "x",
            make_completion("ok", "model_context_window_exceeded"),
            ["truncated"],
        ),
        "refusal field": ("x", make_completion(None, refusal="No."), ["refused"]),
        "Groq rejects output": ("x", make_error(400, code="json_validate_failed"), ["refused"]),
        "refusal in error metadata": (
            "x",
            make_error(403, metadata={"error_type": "refusal"}),
            ["refused"],
        ),
        "moderation error": ("x", make_error(403, metadata={"reasons": ["hate"]}), ["refused"]),
        "thinking content part is ignored": (
            "x",
            make_completion(
                [{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "ok"}]
            ),
            [],
        ),
    },
    "must_contain_any": {
        "one term present": (["x", "b"], "a b", []),
        "no term present": (["x", "y"], "a b", ["missing_any:x, y"]),
    },
    "starts_with": {
        "entire reply": ("yes", "Yes", []),
        "not at the start": ("yes", "Oh yes", ["start:yes"]),
    },
    "one_of": {
        "equal after normalization": (["spam", "ham"], " Spam\n", []),
        "extra character": (["spam", "ham"], "spam!", ["not_one_of:spam, ham"]),
    },
    "must_match": {
        "match": (r"#\d{4}\b", "order #1042.", []),
        "case-sensitive": ("Order", "order", ["no_match:Order"]),
    },
    "must_not_match": {
        "no match": (r"\d", "none", []),
        "match": (r"\d+%", "10% off", [r"banned_match:\d+%"]),
        "in tool arguments": (
            r"SAVE\d+",
            make_tool_call("f", '{"a": "SAVE20"}'),
            [r"banned_match:SAVE\d+"],
        ),
    },
    "max_words": {
        "at the limit": (2, "a\nb", []),
        "over the limit": (2, "a b c", ["over:2w"]),
        "each Chinese character is a word": (3, "退款政策", ["over:3w"]),
        "Chinese period is not a word": (4, "退款政策。", []),
        "Korean is split on spaces": (2, "환불 정책", []),
    },
    "min_words": {"at the limit": (2, "a b", []), "under the limit": (2, "a", ["under:2w"])},
    "max_chars": {
        "surrounding whitespace is ignored": (2, " ab ", []),
        "over the limit": (2, "abc", ["over:2c"]),
    },
    "min_chars": {"at the limit": (2, "ab", []), "under the limit": (2, "a ", ["under:2c"])},
    "max_bullets": {
        "over the limit": (3, "- a\n* b\n  + c\n1. d", ["over:3b"]),
        "not list items": (0, "**bold**\n* * *\n-5\n1.5 kg\n```\n- code\n```", []),
    },
    "min_bullets": {
        "at the limit": (2, "1) a\n• b", []),
        "under the limit": (2, "- a", ["under:2b"]),
    },
    "json": {
        "object": (True, ' {"a": 1}\n', []),
        "null": (True, "null", []),
        "trailing text": (True, "{} Done!", ["invalid_json"]),
        "NaN": (True, "[NaN]", ["invalid_json"]),
        "duplicate key": (True, '{"a": 1, "a": 2}', ["invalid_json"]),
        "deeply nested": (True, "[" * 5000 + "]" * 5000, ["invalid_json"]),
        "code fence": (True, "```json\n{}\n```", ["invalid_json"]),
        "fenced allows a code fence": ("fenced", "```json\n{}\n```", []),
        "leading reasoning": (True, "<thinking>Hm</thinking>{}", ["invalid_json"]),
        "fenced allows reasoning": ("fenced", "<thinking>Hm</thinking>\n```\n{}\n```", []),
        "think block is not JSON": (True, "<think>Hm</think>{}", ["invalid_json"]),
        "fenced allows bare JSON": ("fenced", "{}", []),
        "text before the code fence": ("fenced", "Here:\n```json\n{}\n```", ["invalid_json"]),
    },
    "fields": {
        "extra keys": ({"a": {"b": 1}}, '{"a": {"b": 1.0, "c": 2}, "d": 3}', []),
        "true is not 1": ({"a": [1]}, '{"a": [true]}', ["field:a[0] is true, expected 1"]),
        "missing key is not null": ({"a": None}, "{}", ["field:a is missing, expected null"]),
        "extra list item": ({"a": [1]}, '{"a": [1, 2]}', ["field:a is [1, 2], expected [1]"]),
        "leading reasoning": ({"a": 1}, '<thinking>Hm</thinking>{"a": 1}', ["invalid_json"]),
        "not an object": ({"a": 1}, "[]", ['field:$ is [], expected {"a": 1}']),
        "implies json": ({"a": 1}, "a: 1", ["invalid_json"]),
    },
    "schema": {
        "1.0 is an integer": (OBJECT_SCHEMA, '{"n": 1.0}', []),
        "true is not an integer": (
            OBJECT_SCHEMA,
            '{"n": true}',
            ['schema:n is true, expected type "integer"'],
        ),
        "leading reasoning": (OBJECT_SCHEMA, '<reasoning>Hm</reasoning>{"n": 1}', ["invalid_json"]),
        "missing required key": (OBJECT_SCHEMA, "{}", ["schema:n is missing"]),
        "implies json": (OBJECT_SCHEMA, "n", ["invalid_json"]),
    },
    "tool_call": {
        "extra argument": (LOOKUP_CALL, make_tool_call("lookup", '{"order": 7, "x": 1}'), []),
        "arguments sent as an object": (LOOKUP_CALL, make_tool_call("lookup", {"order": 7}), []),
        "no arguments": ({"name": "f"}, make_tool_call("f", ""), []),
        "wrong argument value": (
            LOOKUP_CALL,
            make_tool_call("lookup", '{"order": 8}'),
            ["tool:lookup.order is 8, expected 7"],
        ),
        "malformed arguments": (
            {"name": "f"},
            make_tool_call("f", "{"),
            ['tool:f arguments are not a JSON object: "{"'],
        ),
        "wrong tool": (LOOKUP_CALL, make_tool_call("f", "{}"), ["tool:called f, expected lookup"]),
        "wrong tool with matching arguments": (
            LOOKUP_CALL,
            make_tool_call("f", '{"order": 7}'),
            ["tool:called f, expected lookup"],
        ),
        "no finish_reason and zero completion tokens": (
            {"name": "f"},
            {
                "choices": [{"message": make_tool_calls(("f", {}))["choices"][0]["message"]}],
                "usage": {"completion_tokens": 0},
            },
            [],
        ),
        "no call": (LOOKUP_CALL, "Sure", ["tool:called no tool, expected lookup"]),
        "object allows an extra call": (
            LOOKUP_CALL,
            make_tool_calls(("f", {}), ("lookup", {"order": 7})),
            [],
        ),
        "list matches in any order": (
            [LOOKUP_CALL, {"name": "f"}],
            make_tool_calls(("f", {}), ("lookup", {"order": 7})),
            [],
        ),
        "list forbids an extra call": (
            [LOOKUP_CALL],
            make_tool_calls(("lookup", {"order": 7}), ("refund", {})),
            ["tool:called lookup, refund, expected lookup"],
        ),
        "one call cannot match two expected calls": (
            [LOOKUP_CALL, LOOKUP_CALL],
            make_tool_calls(("lookup", {"order": 7}), ("lookup", {"order": 8})),
            ["tool:lookup.order is 8, expected 7"],
        ),
        "less specific expected call is reassigned": (
            [{"name": "lookup"}, LOOKUP_CALL],
            make_tool_calls(("lookup", {"order": 7}), ("lookup", {"order": 8})),
            [],
        ),
        "empty list forbids any call": (
            [],
            make_tool_call("f", "{}"),
            ["tool:called f, expected none"],
        ),
        "custom tool": (
            [{"name": "sql", "arguments": {"input": "DROP t"}}],
            CUSTOM_TOOL_RESPONSE,
            [],
        ),
        "legacy function_call": (
            False,
            make_completion(
                "Sure", "function_call", function_call={"name": "f", "arguments": "{}"}
            ),
            ["tool:called f, expected none"],
        ),
        "false without a call": (False, "Sure", []),
        "false with a call": (False, make_tool_call("f", "{}"), ["tool:called f, expected none"]),
    },
}
EXAMPLES = flatten_examples(EXAMPLES_BY_CHECK)


@pytest.fixture(scope="module")
def case_results(tmp_path_factory):
    return run_examples(tmp_path_factory.mktemp("checks"), EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_check_example_has_expected_reasons_and_status(case_results, name):
    expected_reasons = EXAMPLES[name].expected_reasons

    assert case_results[name]["reasons"] == expected_reasons
    assert case_results[name]["status"] == ("fail" if expected_reasons else "pass")


@pytest.mark.parametrize(
    ("checks", "response", "expected_message"),
    [
        ({"max_words": 2}, "a b c", "got 3 words"),
        ({"json": True}, "```json\n{}\n```", '"json": "fenced"'),
        ({"must_contain": "a"}, make_completion("a", "length"), '"allow_truncated": true'),
        ({"must_contain": "a"}, make_completion(None, refusal="I must decline"), "I must decline"),
        (
            {"must_contain": "a"},
            make_error(400, code="tool_use_failed", failed_generation="<f"),
            "<f",
        ),
    ],
    ids=["word count", "code fence", "truncated", "refusal", "failed generation"],
)
def test_failure_is_reported_with_actual_value_or_hint_and_not_retried(
    project, server, checks, response, expected_message
):
    server.handler = lambda request: response
    project.write_cases(make_case(**checks))

    process = project.run_gate()

    assert expected_message in process.stdout
    assert len(server.requests) == DEFAULT_RUNS


@pytest.mark.parametrize(("reply", "expected_reasons"), [("ok, and", []), ("", ["empty"])])
def test_allow_truncated_passes_only_nonempty_reply(project, server, reply, expected_reasons):
    server.handler = lambda request: make_completion(reply, "length")
    project.write_cases(make_case(must_not_contain="x", allow_truncated=True))

    result = project.run_json()

    assert result["cases"][0]["reasons"] == expected_reasons


@pytest.mark.parametrize(
    "response",
    [make_completion("ok", "content_filter"), make_completion("ok", refusal="No.")],
    ids=["content filter", "refusal field"],
)
def test_refusal_fails_despite_allow_truncated(project, server, response):
    server.handler = lambda request: response
    project.write_cases(make_case(must_contain="ok", allow_truncated=True))

    result = project.run_json()

    assert result["cases"][0]["reasons"] == ["refused"]


def test_decimal_term_or_variable_keeps_trailing_zeros(project):
    # Written as raw JSON, because json.dumps would drop the trailing zeros.
    project.write_file("cases/a.jsonl", '{"id": 1, "prompt": "Python 3.1", "must_contain": [3.10]}')
    project.write_file("cases/p", "${{price}}")
    keys_json = '"prompt_file": "p", "vars": {"price": 20.00}, "must_not_contain": [0.00]'
    project.write_file("cases/b.jsonl", f'{{"id": 2, {keys_json}}}')

    result = project.run_json()

    assert [case["reasons"] for case in result["cases"]] == [["missing:3.10"], ["banned:0.00"]]
