"""Run a table of check examples in one test session, instead of one process per example."""

from typing import NamedTuple

from project import Project, make_case
from server import Server


class CheckExample(NamedTuple):
    check: str
    expected_value: object  # the value of the check in the case
    response: object  # what the mock server returns
    expected_reasons: list  # empty if the reply passes


def flatten_examples(examples_by_check):
    """Return a CheckExample, keyed by "check: name", for each entry of `examples_by_check`.

    The input has the form {check: {name: (expected_value, response, expected_reasons)}}.
    """
    return {
        f"{check}: {name}": CheckExample(check, *fields)
        for check, examples in examples_by_check.items()
        for name, fields in examples.items()
    }


def run_examples(directory, examples):
    """Run each of `examples` once in a project in `directory`; return the case results by name."""
    cases = [
        make_case(name, prompt=name, **{example.check: example.expected_value})
        for name, example in examples.items()
    ]
    with Server(lambda request: examples[request.prompt].response) as server:
        project = Project(directory, server.url)
        project.write_cases(*cases)
        result = project.run_json("--runs", 1)
    return {case_result["id"]: case_result for case_result in result["cases"]}
