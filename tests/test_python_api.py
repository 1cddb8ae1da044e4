"""The Python API: gate.run, called from another program."""

import json
import sys

from project import GATE_PATH, make_case, make_cases

DEFAULT_RUNS = 3
TOKENS_PER_REPLY = 10  # the total_tokens of make_completion


def test_run_returns_json_report_without_printing_or_exiting(project):
    project.write_cases(make_case(), make_case("b", "no"))
    program = (
        f"import sys, json; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate, threading\n"
        "assert threading.active_count() == 1\n"
        "print(json.dumps([gate.run(argv) for argv in (['--runs', '1'], ['--nope'], ['--help'])]))"
    )

    process = project.run_command(sys.executable, "-B", "-c", program)
    command_result = project.run_json("--runs", 1)

    api_result, invalid_flag_result, help_result = json.loads(process.stdout)
    assert process.stderr == ""
    assert invalid_flag_result["exit"] == 2
    assert help_result["exit"] == 0
    assert api_result.keys() == command_result.keys()
    assert api_result["cases"] == command_result["cases"]
    assert api_result["ok"] is False
    assert api_result["pass_rate"] == 0.5
    assert api_result["total"] == 2
    assert api_result["tokens"] == 2 * TOKENS_PER_REPLY


def test_concurrent_run_calls_pass_and_leave_thread_stack_size_unchanged(project):
    session_count = 8
    default_stack_size = 0
    project.write_cases(*make_cases(20))
    program = (
        f"import sys, threading; sys.path[0] = {str(GATE_PATH.parent)!r}; import gate\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        f"results = ThreadPoolExecutor({session_count}).map(gate.run, [[]] * {session_count})\n"
        "print([result['passed'] for result in results], threading.stack_size())"
    )

    process = project.run_command(sys.executable, "-B", "-c", program)

    expected_passed_counts = [20 * DEFAULT_RUNS] * session_count
    assert process.stdout == f"{expected_passed_counts} {default_stack_size}\n"
