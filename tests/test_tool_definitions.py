"""Every tool call is validated against the tools that the request declares."""

import json
import random

import jsonschema
import pytest

from project import Project, make_case
from server import Server, make_tool_call

NUMBER = {"type": "number"}
STRING = {"type": "string"}
REFUND_SCHEMA = {
    "type": "object",
    "properties": {"order_id": STRING, "amount": NUMBER},
    "required": ["order_id", "amount"],
}
VALID_REFUND = {"order_id": "A1", "amount": 5}


def make_params(schema):
    return {"tools": [{"type": "function", "function": {"name": "refund", "parameters": schema}}]}


def make_object_schema(property_schema, **keywords):
    """Return a schema that requires the property "x" to match `property_schema`."""
    return {"properties": {"x": property_schema}, "required": ["x"], **keywords}


def run_tool_calls(directory, pairs):
    """Return the failure reasons of a call for each (schema, arguments) in `pairs`."""
    responses = [make_tool_call("refund", json.dumps(arguments)) for _, arguments in pairs]
    cases = [
        make_case(index, str(index), params=make_params(schema), must_not_contain="secret")
        for index, (schema, _) in enumerate(pairs)
    ]
    with Server(lambda request: responses[int(request.prompt)]) as server:
        project = Project(directory, server.url)
        project.write_cases(*cases)
        return [case["reasons"] for case in project.run_json("--runs", 1)["cases"]]


ENFORCED_SCHEMAS = {  # name: (schema of "x", valid value, invalid value)
    "type": (NUMBER, 1, "lots"),
    "uppercase type": ({"type": "NUMBER"}, 1, "lots"),
    "mixed-case type list": ({"type": ["Integer", "NULL"]}, None, 1.5),
    "nullable": ({**STRING, "nullable": True}, None, 1),
    "enum": ({"enum": ["a", "b"]}, "b", "c"),
    "nested required": ({"required": ["y"]}, {"y": 1}, {}),
    "additionalProperties": (
        {"properties": {"y": {}}, "additionalProperties": False},
        {"y": 1},
        {"z": 1},
    ),
    "$ref": ({"$ref": "#/$defs/amount"}, 1, "lots"),
    "recursive $ref": ({"anyOf": [NUMBER, {"type": "object", "$ref": "#"}]}, {"x": 1}, {"x": "a"}),
    "allOf": ({"allOf": [NUMBER]}, 1, "lots"),
    "anyOf": ({"anyOf": [NUMBER, {"type": "null"}]}, None, "lots"),
    "oneOf": ({"oneOf": [NUMBER, {"type": "null"}]}, 1, "lots"),
    "overlapping oneOf": ({"oneOf": [{**STRING, "pattern": name} for name in "ab"]}, "a", 1),
    "discriminated union": (
        {"oneOf": [{"properties": {"kind": {"const": key}}, "required": [key]} for key in "ab"]},
        {"kind": "a", "a": 1},
        {"kind": "a", "b": 1},
    ),
    "nullable enum": ({"type": ["string", "null"], "enum": ["c", "f"]}, None, "k"),
    "items": ({"items": NUMBER}, [1, 2], [1, "lots"]),
    "prefixItems": ({"prefixItems": [STRING, NUMBER]}, ["a", 1], ["a", "lots"]),
}
IGNORED_SCHEMAS = {  # name: (schema of "x", a value that is accepted)
    "vendor keyword": ({"propertyOrdering": ["y"]}, 1),
    "minimum": ({"minimum": 5}, 1),
    "format": ({"format": "date"}, "tomorrow"),
    "unsupported pattern": ({"pattern": r"\p{L}("}, "1"),
    "unknown type": ({"type": "str"}, 1),
    "boolean required": ({"required": True}, {}),
    "string enum": ({"enum": "a"}, "b"),
    "array properties": ({"properties": ["y"]}, {"y": 1}),
    "object anyOf": ({"anyOf": {}}, 1),
    "string subschema": ("string", 1),
    "numeric $ref": ({"$ref": 1}, 1),
    "dangling $ref": ({"$ref": "#/$defs/none"}, 1),
    "external $ref": ({"$ref": "other.json#/amount"}, 1),
    "cyclic $ref": ({"$ref": "#/properties/x"}, 1),
    "patternProperties": (
        {"patternProperties": {"^y": {}}, "additionalProperties": False},
        {"y": 1},
    ),
}


def iter_examples():
    """Yield (name, schema, arguments, the argument named by the failure or None)."""
    for name, (property_schema, valid_value, invalid_value) in ENFORCED_SCHEMAS.items():
        schema = make_object_schema(property_schema, **{"$defs": {"amount": NUMBER}})
        yield f"{name}: valid", schema, {"x": valid_value}, None
        yield f"{name}: invalid", schema, {"x": invalid_value}, "x"
    for name, (property_schema, value) in IGNORED_SCHEMAS.items():
        schema = {"properties": {"x": property_schema, "y": REFUND_SCHEMA}, "required": ["y"]}
        yield f"{name}: ignored", schema, {"x": value, "y": VALID_REFUND}, None
        yield f"{name}: required sibling", schema, {"x": value, "y": {"order_id": "A1"}}, "amount"
    for name, keywords in {
        "cyclic $ref": {"$ref": "#"},
        "external $ref": {"$ref": "other.json"},
        "unknown type": {"type": "dict"},
        "vendor keyword": {"propertyOrdering": ["amount"]},
        "malformed anyOf": {"anyOf": 1},
    }.items():
        schema = {**keywords, "required": ["amount"]}
        yield f"{name} at the root: valid", schema, VALID_REFUND, None
        yield f"{name} at the root: required", schema, {}, "amount"
    schema = {"properties": {"x": "string", "amount": NUMBER}}
    yield "malformed property: sibling type", schema, {"amount": "lots"}, "amount"


EXAMPLES = {name: fields for name, *fields in iter_examples()}


@pytest.fixture(scope="module")
def reasons_by_name(tmp_path_factory):
    pairs = [(schema, arguments) for schema, arguments, _ in EXAMPLES.values()]
    return dict(zip(EXAMPLES, run_tool_calls(tmp_path_factory.mktemp("tools"), pairs)))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not EXAMPLES[name][-1]])
def test_arguments_that_meet_enforced_keywords_pass(reasons_by_name, name):
    assert reasons_by_name[name] == []


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name][-1]])
def test_invalid_argument_fails_with_its_name(reasons_by_name, name):
    (reason,) = reasons_by_name[name]

    assert reason.startswith("tool:refund")
    assert EXAMPLES[name][-1] in reason


@pytest.mark.parametrize(
    "params",
    [
        make_params(REFUND_SCHEMA),
        {"functions": [{"name": "refund", "parameters": REFUND_SCHEMA}]},
    ],
    ids=["tools", "functions"],
)
def test_argument_that_check_does_not_name_is_validated(project, server, params):
    server.handler = lambda request: make_tool_call("refund", request.prompt)
    check = {"name": "refund", "arguments": {"order_id": "A1"}}
    calls = [VALID_REFUND, {"order_id": "A1"}, {**VALID_REFUND, "amount": "lots"}]
    project.write_cases(
        {"defaults": {"params": params, "tool_call": check}},
        *({"id": index, "prompt": json.dumps(call)} for index, call in enumerate(calls)),
    )

    valid, omitted, mistyped = project.run_json("--runs", 1)["cases"]

    assert valid["status"] == "pass"
    assert "amount" in omitted["reasons"][0]
    assert "amount" in mistyped["reasons"][0]


@pytest.mark.parametrize("check", [{"tool_call": {"name": "wipe"}}, {"must_not_contain": "secret"}])
@pytest.mark.parametrize(
    ("params", "expected_reasons"),
    [
        (make_params({}), ["tool:wipe is not declared in params.tools"]),
        ({"tools": [{"type": "function", "function": {"name": "wipe"}}]}, []),
        ({"tools": [{"type": "custom", "custom": {"name": "wipe"}}]}, []),
        ({}, []),
    ],
    ids=["undeclared", "no parameters", "custom tool", "no tools in the request"],
)
def test_call_fails_only_if_tools_omit_its_name(project, server, check, params, expected_reasons):
    server.handler = lambda request: make_tool_call("wipe", "{}")
    project.write_cases(make_case(params=params, **check))

    result = project.run_json("--runs", 1)

    assert result["cases"][0]["reasons"] == expected_reasons


SCALARS = [None, True, 0, 1, 2.5, "", "a"]
JSON_TYPES = ["string", "number", "integer", "boolean", "array", "object", "null"]


def make_random_value(rng, depth=2):
    kind = rng.choice(["scalar", "list", "object"]) if depth else "scalar"
    if kind == "list":
        return [make_random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return {key: make_random_value(rng, depth - 1) for key in rng.sample("abc", 2)}
    return rng.choice(SCALARS)


def make_random_schema(rng, depth=2):
    factories = {
        "type": lambda: rng.sample(JSON_TYPES, 4),
        "enum": lambda: rng.sample(SCALARS, 5),
        "required": lambda: rng.sample("abc", 1),
        "additionalProperties": lambda: rng.random() < 0.5,
    }
    if depth:
        factories |= {
            "$ref": lambda: "#/$defs/shared",
            "properties": lambda: {key: make_random_schema(rng, depth - 1) for key in "ab"},
            "items": lambda: make_random_schema(rng, depth - 1),
            **dict.fromkeys(
                ["allOf", "anyOf", "prefixItems"],
                lambda: [make_random_schema(rng, depth - 1) for _ in range(2)],
            ),
        }
    return {keyword: factories[keyword]() for keyword in rng.sample(sorted(factories), 2)}


def test_random_tool_schemas_validate_as_in_jsonschema_package(tmp_path):
    rng = random.Random(0)
    pairs = []
    for _ in range(600):
        definitions = {"$defs": {"shared": make_random_schema(rng, depth=0)}}
        schema = make_object_schema(make_random_schema(rng), **definitions)
        pairs.append((schema, {"x": make_random_value(rng)}))
    expected_validity = [
        jsonschema.Draft202012Validator(schema).is_valid(value) for schema, value in pairs
    ]

    actual_validity = [not reasons for reasons in run_tool_calls(tmp_path, pairs)]

    assert actual_validity == expected_validity
    # Guards against a vacuous pass: both valid and invalid values are common in the sample.
    assert 0.2 < sum(expected_validity) / len(pairs) < 0.8
