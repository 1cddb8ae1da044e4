"""usage: from_yaml.py PROMPT.yaml > cases/yaml.jsonl

Convert the test cases of a YAML prompt file, with its model and parameters. Requires PyYAML.
"""

import hashlib
import json
import sys
from collections.abc import Iterator

import yaml

KEY_NAMES = {
    "name": "id",
    "input": "prompt",
    "expected_contains": "must_contain",
    "reference_output": "similar_to",
}
NUMERIC_PARAMS = ("temperature", "top_p", "max_tokens")


class UniqueKeyLoader(yaml.BaseLoader):
    """Rejects a duplicate key, which YAML parsers otherwise resolve by dropping a value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key_node.value for key_node, _ in node.value]
        for index, (key_node, _) in enumerate(node.value):
            if key_node.value in keys[:index]:
                problem = f'duplicate key "{key_node.value}"; merge the two, or add a missing "-"'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
        return super().construct_mapping(node, deep)


def iter_cases(prompt: dict) -> Iterator[dict[str, object]]:
    # With no temperature in the file the app sends none, and null keeps the gate from adding one.
    params = {"model": prompt["model"], "temperature": None}
    params.update({key: json.loads(prompt[key]) for key in NUMERIC_PARAMS if key in prompt})
    for test in prompt["test_cases"]:
        case_id = hashlib.sha256(test["input"].encode()).hexdigest()[:8]
        case = {"id": case_id, "system": prompt["system"], "params": params}
        for key, value in test.items():  # the gate rejects any unknown key
            case[KEY_NAMES.get(key, key)] = int(value) if key[:4] in ("min_", "max_") else value
        yield case


def main(path: str) -> None:
    try:
        with open(path, "rb") as file:
            # BaseLoader parses every scalar as a string, so that "no" and "3.10" stay as written.
            cases = list(iter_cases(yaml.load(file, Loader=UniqueKeyLoader)))
    except KeyError as error:
        sys.exit(f"{path}: missing key {error}; add it")
    except (yaml.YAMLError, ValueError, TypeError) as error:
        sys.exit(f"{path}: {error}")
    for case in cases:
        print(json.dumps(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
