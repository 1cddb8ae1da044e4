"""usage: from_prompty.py PROMPT.prompty TESTS.yaml > cases/prompty.jsonl

Generate cases with the request that the prompty package builds: its model, options, tools and
template logic. Each test is a case with "inputs" instead of a prompt. Requires
prompty[jinja2,openai] 2.1 and Python 3.11.
"""

import json
import sys
from pathlib import Path

import prompty
import yaml
from prompty.providers.openai.executor import OpenAIExecutor


class UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a duplicate key, which YAML parsers otherwise resolve by dropping a value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key_node.value for key_node, _ in node.value]
        for index, (key_node, _) in enumerate(node.value):
            if key_node.value in keys[:index]:
                problem = f'duplicate key "{key_node.value}"; merge the two, or add a missing "-"'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
        return super().construct_mapping(node, deep)


def main(prompt_path: str, tests_path: str) -> None:
    agent = prompty.load(Path(prompt_path).resolve())
    try:
        with open(tests_path, "rb") as file:
            cases = yaml.load(file, Loader=UniqueKeyLoader)
    except yaml.YAMLError as error:
        sys.exit(f"{tests_path}: {error}")
    for case in cases:
        messages = prompty.prepare(agent, inputs=case.pop("inputs"))
        # The package has no public way to build a request without sending it.
        params = OpenAIExecutor()._build_chat_args(agent, messages)
        case["messages"] = params.pop("messages")
        case["params"] = {"temperature": None, **params}  # null: send no default
        print(json.dumps(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
