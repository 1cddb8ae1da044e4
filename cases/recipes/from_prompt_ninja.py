"""usage: from_prompt_ninja.py NAME.prompt.toml > cases/ninja.jsonl

Convert the [[tests]] of a prompt-ninja file, with the messages that the package builds. A string
expectation becomes "judge", and a table becomes "fields". Requires prompt-ninja 1.0.5 and
Python 3.12.

The package uses the Responses API. The gate sends the same messages and schema as a chat request.
"""

import json
import sys

from openai.lib._parsing import type_to_response_format_param
from prompt_ninja import BigIntOutput, JsonArrayOutput, JsonObjectOutput, PromptNinja


def main(path: str) -> None:
    prompt = PromptNinja.from_file(path)
    params = {"model": prompt.spec.model.name, "temperature": None}  # null: send no default
    output = BigIntOutput if prompt.output_format == "integer" else prompt.output_model
    if output not in (None, JsonObjectOutput, JsonArrayOutput):  # for these it sends no schema
        params["response_format"] = type_to_response_format_param(output)
    for number, test in enumerate(prompt.tests, start=1):
        prepared = prompt.prepare(test.variable)
        case = {
            "id": test.name or f"{prompt.name}-{number}",
            "system": prepared.system,
            "prompt": prepared.user,
            "params": params,
            "judge" if isinstance(test.expected_output, str) else "fields": test.expected_output,
        }
        print(json.dumps(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
