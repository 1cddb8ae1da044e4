"""The `schema` check: it enforces a keyword as in JSON Schema 2020-12, or rejects the schema."""

import calendar
import json
import random
from pathlib import Path

import jsonschema
import pytest

from project import make_case

GENERATED_SCHEMA_DIRECTORY = Path(__file__).parent / "support/schemas"
SCALARS = [None, True, False, 0, 1, 1.0, 2.5, -3, 6, "", "a", "ab", "é1"]
JSON_TYPES = ["string", "number", "integer", "boolean", "array", "object", "null"]
SIZE_KEYWORDS = ["minLength", "minItems", "minProperties", "maxLength", "maxItems", "maxProperties"]
RANGE_KEYWORDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
KEYWORDS_PER_SCHEMA = 3


def run_schema_checks(project, pairs):
    """Return, for each (schema, value) in `pairs`, whether the gate finds the value valid."""
    project.write_cases(
        *(
            make_case(index, json.dumps(value), schema=schema)
            for index, (schema, value) in enumerate(pairs)
        )
    )
    return [case["status"] == "pass" for case in project.run_json("--runs", 1)["cases"]]


def make_random_value(rng, depth=2):
    kind = rng.choice(["scalar", "list", "object"]) if depth else "scalar"
    if kind == "list":
        return [make_random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return {key: make_random_value(rng, depth - 1) for key in rng.sample(["a", "b", "ab"], 2)}
    return rng.choice(SCALARS)


def make_random_schema(rng, depth=2):
    def make_subschema():
        object_weight = 5  # relative to each of the other three choices
        return rng.choice(
            [True, False, {"$ref": "#"}, *[make_random_schema(rng, depth - 1)] * object_weight]
        )

    factories = {
        "type": lambda: rng.choice([rng.choice(JSON_TYPES), rng.sample(JSON_TYPES, 3)]),
        "const": lambda: make_random_value(rng, depth=1),
        "enum": lambda: [make_random_value(rng, depth=1) for _ in range(6)],
        "multipleOf": lambda: rng.choice([2, 0.5, 3]),
        "pattern": lambda: rng.choice(["^a", "b$", "[0-9]"]),
        "uniqueItems": lambda: rng.random() < 0.8,
        "required": lambda: rng.sample(["a", "b"], 1),
        **dict.fromkeys(SIZE_KEYWORDS + RANGE_KEYWORDS, lambda: rng.randrange(3)),
    }
    if depth:
        factories |= {
            "not": lambda: make_random_schema(rng, depth - 1),
            "prefixItems": lambda: [make_subschema()],
            "properties": lambda: {"a": make_subschema()},
            "patternProperties": lambda: {"^a": make_subschema()},
            **dict.fromkeys(
                ["items", "contains", "additionalProperties", "propertyNames"], make_subschema
            ),
            **dict.fromkeys(
                ["allOf", "anyOf", "oneOf"],
                lambda: [make_random_schema(rng, depth - 1) for _ in range(2)],
            ),
        }
    keywords = rng.sample(sorted(factories), KEYWORDS_PER_SCHEMA)
    return {keyword: factories[keyword]() for keyword in keywords}


@pytest.mark.parametrize("seed", range(2))
def test_random_schemas_validate_as_in_jsonschema_package(project, seed):
    rng = random.Random(seed)
    pair_count = 1000
    pairs = [(make_random_schema(rng), make_random_value(rng)) for _ in range(pair_count)]
    expected_validity = [
        jsonschema.Draft202012Validator(schema).is_valid(value) for schema, value in pairs
    ]

    actual_validity = run_schema_checks(project, pairs)

    mismatched_pairs = [
        pair
        for pair, actual, expected in zip(pairs, actual_validity, expected_validity)
        if actual != expected
    ]
    assert mismatched_pairs == []
    # Guards against a vacuous pass: both valid and invalid values are common in the sample.
    assert 0.2 < sum(expected_validity) / pair_count < 0.8


def test_keyword_edge_cases_follow_specification_rather_than_python(project):
    """Patterns have JavaScript semantics, decimals are exact, and true does not equal 1."""
    examples = [  # (schema, value, is_valid)
        ({"pattern": "^a$"}, "a\n", False),
        ({"pattern": r"^\d$"}, "٣", False),
        ({"pattern": r"^\w$"}, "é", False),
        ({"pattern": r"^\s[\s]\S$"}, "\xa0\u2003x", True),
        ({"pattern": r"^[$.]\$[^]$"}, ".$\n", True),
        ({"pattern": "^.$"}, "\r", False),
        ({"multipleOf": 0.01}, 19.99, True),
        ({"multipleOf": 0.01}, 19.991, False),
        ({"type": "integer"}, 1e300, True),
        ({"uniqueItems": True}, [1, True, [0], [False]], True),
        ({"format": "hostname"}, "only an annotation", True),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}}, 2, False),
    ]

    validity = run_schema_checks(project, [(schema, value) for schema, value, _ in examples])

    assert validity == [is_valid for _, _, is_valid in examples]


FORMAT_EXAMPLES = {  # format: (valid strings, invalid strings)
    "date": (["2027-01-02"], ["next Friday", "2027-1-2", "20270102", "2027-01-02\n", "٢٠٢٧-01-02"]),
    "date-time": (
        ["2027-01-02T09:30:00Z", "2027-01-02T09:30:00.5+01:00", "2027-01-02T09:30:00"],
        ["2027-01-02", "2027-01-02T09:30:00+1", "2027-02-30T09:30:00Z", "2027-01-02T24:00:00Z"],
    ),
    "email": (
        ["a@example.com", "o'neil+a.b@mail.example.org", "zoë@bücher.example"],
        ["none", "a@example", "a b@example.com", "a..b@example.com", "Al <a@example.com>"],
    ),
    "time": (["09:30", "09:30:00.5Z", "23:59:59-05:00"], ["noon", "24:00:00", "09:60", "9:30"]),
    "uri": (
        ["https://example.com/a?b=c", "mailto:a@example.com"],
        ["none", "example.com/a", "https://", "https://example.com/a b"],
    ),
    "uuid4": (
        ["123e4567-e89b-42d3-a456-426614174000"],
        ["123", "123e4567-e89b-12d3-a456-426614174000", "123e4567-e89b-42d3-c456-426614174000"],
    ),
    "uuid": (["123E4567-e89b-12d3-a456-426614174000"], ["123", "123e4567e89b12d3a456426614174000"]),
}


@pytest.mark.parametrize("format_name", FORMAT_EXAMPLES)
def test_supported_format_is_enforced_on_strings_only(project, format_name):
    valid_strings, invalid_strings = FORMAT_EXAMPLES[format_name]
    non_string_value = 7
    valid_values = [*valid_strings, non_string_value]
    pairs = [({"format": format_name}, value) for value in valid_values + invalid_strings]

    validity = run_schema_checks(project, pairs)

    assert validity == [True] * len(valid_values) + [False] * len(invalid_strings)


def test_date_format_accepts_only_calendar_dates(project):
    # Months 0 and 13 are out of range. The years include the centuries 1900, 2000 and 2100.
    dates = [(2027, month, day) for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]
    dates += [(year, 2, 29) for year in range(1896, 2110)]
    pairs = [({"format": "date"}, f"{year}-{month:02}-{day:02}") for year, month, day in dates]

    validity = run_schema_checks(project, pairs)

    assert validity == [
        1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        for year, month, day in dates
    ]


def test_openai_wrappers_tuple_items_and_nullable_are_supported(project):
    list_schema = {"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}}
    wrapped_schema = {"name": "x", "strict": True, "schema": list_schema}
    tuple_schema = {"items": [{"type": "string"}, {"type": "integer"}], "additionalItems": False}
    examples = [  # (schema, valid value, invalid value)
        (wrapped_schema, [1], ["a"]),
        ({"type": "json_schema", "json_schema": wrapped_schema}, [1], ["a"]),
        ({"type": "json_schema", **wrapped_schema}, [1], ["a"]),
        ({"properties": {"schema": {"const": 1}}}, {"schema": 1}, {"schema": 2}),
        (tuple_schema, ["a", 1], [1, "a"]),
        (tuple_schema, ["a"], ["a", 1, 2]),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, 1),
        ({"type": "string", "nullable": False}, "a", None),
    ]
    pairs = [(schema, value) for schema, *values in examples for value in values]

    validity = run_schema_checks(project, pairs)

    assert validity == [True, False] * len(examples)


def test_conditionals_pydantic_bounds_and_javascript_patterns_are_enforced(project):
    conditional = {"if": {"type": "string"}, "then": {"minLength": 2}, "else": {"minimum": 5}}
    examples = [  # (schema, valid value, invalid value)
        (conditional, "ab", "a"),
        (conditional, 5, 4),
        ({"if": {"type": "string"}, "then": False}, 1, "a"),
        ({"ge": 1}, 1, 0),
        ({"le": 1}, 1, 2),
        ({"gt": 1}, 2, 1),
        ({"lt": 1}, 0, 1),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"pattern": r"^[.-\w]+$"}, "a-b.c", "a/b"),
        ({"pattern": r"^(?<year>\d{4})$"}, "2027", "27"),
        ({"pattern": "(?<=a)b(?<!cb)"}, "ab", "cb"),
    ]
    pairs = [(schema, value) for schema, *values in examples for value in values]

    validity = run_schema_checks(project, pairs)

    assert validity == [True, False] * len(examples)


def test_multiple_of_terminates_on_huge_negative_exponent(project):
    project.write_cases(make_case(prompt="1e-9999999999", schema={"multipleOf": 0.5}))

    result = project.run_json("--runs", 1)

    assert result["ok"]


def test_recursive_any_of_terminates_on_deeply_nested_value(project):
    branch = {"properties": {"next": {"$ref": "#"}}}
    schema = {"type": "object", "anyOf": [branch, branch]}
    depth = 60  # a naive validator would visit 2**depth branches
    value = 1
    for _ in range(depth):
        value = {"next": value}

    validity = run_schema_checks(project, [(schema, value)])

    assert validity == [False]


@pytest.mark.parametrize("library", ["pydantic", "zod3", "zod4"])
def test_schema_generated_by_library_is_enforced(project, library):
    schema_path = GENERATED_SCHEMA_DIRECTORY / f"{library}.json"
    project.write_file("cases/s.json", schema_path.read_bytes())
    valid_reply = {
        "order": 7,
        "email": "a@example.com",
        "intent": "refund",
        "sku": "AB-12",
        "price": 19.99,
        "place": [1.5, 2],
        "counts": {"tent": 1},
        "payment": {"kind": "card", "last4": "1234"},
        "followups": [],
    }
    # Each key is both the case ID and the expected start of the violation message.
    invalid_fields = {
        "order is 0": {"order": 0},
        "intent is": {"intent": "other"},
        "sku is": {"sku": "ab"},
        "price is": {"price": 0.001},
        "place is": {"place": [1]},
        "counts.tent is true": {"counts": {"tent": True}},
        "payment.last4 is": {"payment": {"kind": "card", "last4": "1"}},
        "followups[0].extra is not allowed": {"followups": [{**valid_reply, "extra": 1}]},
    }
    if library == "zod3":
        del valid_reply["place"]
        del invalid_fields["place is"]
        del invalid_fields["followups[0].extra is not allowed"]
    replies = {"valid": valid_reply}
    replies |= {case_id: {**valid_reply, **fields} for case_id, fields in invalid_fields.items()}
    project.write_cases(
        *(
            make_case(case_id, json.dumps(reply), schema="s.json")
            for case_id, reply in replies.items()
        )
    )

    valid_case, *invalid_cases = project.run_json("--runs", 1)["cases"]

    assert valid_case["reasons"] == []
    for case in invalid_cases:
        assert case["reasons"][0].startswith(f"schema:{case['id']}")


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        ({"dependentSchemas": {}}, 'unsupported JSON Schema keyword "dependentSchemas"'),
        ({"properties": {"a": {"nullable": 1}}}, 'invalid value 1 for "nullable"'),
        ({"$defs": {"a": {"minContains": 2}}}, 'unsupported JSON Schema keyword "minContains"'),
        ({"requird": ["a"]}, 'unsupported JSON Schema keyword "requird"'),
        ({"type": "json_object"}, 'invalid value "json_object" for "type"'),
        ({"items": {"$id": "x"}}, 'unsupported JSON Schema keyword "$id"'),
        ({"name": "f", "parameters": {}}, 'only its "parameters"'),
        ({"items": [[]]}, "expected a schema"),
        ({"exclusiveMinimum": True}, 'invalid value true for "exclusiveMinimum"'),
        ({"type": "str"}, 'invalid value "str" for "type"'),
        ({"required": "a"}, 'for "required"'),
        ({"anyOf": {}}, 'for "anyOf"'),
        ({"pattern": r"\p{L}"}, "regex"),
        ({"$ref": "http://x.test/s.json"}, "is not in this schema"),
        ({"$ref": "#/$defs/none"}, "is not in this schema"),
        ({"anyOf": [{"$ref": "#"}]}, "refers to itself"),
    ],
)
def test_unsupported_or_invalid_schema_is_rejected_with_cause(project, schema, expected_message):
    project.write_file("cases/s.json", json.dumps(schema))
    project.write_cases(make_case("a", schema=schema), make_case("b", schema="s.json"))

    inline_error, file_error = project.run_json()["error"].splitlines()

    assert inline_error.startswith("cases/a.jsonl:1: ")
    assert expected_message in inline_error
    assert "cases/s.json:1: " in file_error
    assert expected_message in file_error


@pytest.mark.parametrize("schema", [{"requird": ["a"]}, {"name": "f", "parameters": {}}])
def test_unsupported_keyword_error_does_not_suggest_removal(project, schema):
    """Removing each rejected keyword would end in a schema that accepts any reply."""
    project.write_cases(make_case(schema=schema))

    error = project.run_json()["error"]

    assert "unsupported JSON Schema keyword" in error
    assert "remove" not in error
