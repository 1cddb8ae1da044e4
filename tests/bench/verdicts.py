"""Measure how often --baseline blocks an edit that changes every request, on a simulated model.

Thousands of edits run in process through gate.run_suite(), with seeded random replies. The first
CROSS_CHECK_COUNT edits of each scenario also run through the command line, a server and git, and
must give the same exit code and call count.
"""

import json
import os
import random
import shutil
from collections import Counter
from typing import Callable, NamedTuple

import gate
from bench.measure import BenchmarkResult
from project import ROOT, Project, make_case
from server import Server

CROSS_CHECK_COUNT = 15
OPTIONS = gate.parse_options(["--baseline", "HEAD"])

# A simulated suite is a list of pass probabilities, one per case. An edit maps a suite to another.


def make_deterministic_suite(case_count, rng):
    return [1.0] * case_count


def make_stable_suite(case_count, rng):
    """Return a suite in which 10% of the cases pass 90% of runs, 5% pass 60%, and the rest 99%."""
    flaky_cases = {5: [0.8], 15: [0.9, 0.6]}.get(case_count)
    if not flaky_cases:
        flaky_cases = [0.9] * (case_count // 10) + [0.6] * (case_count // 20)
    return [0.99] * (case_count - len(flaky_cases)) + flaky_cases


def make_near_threshold_suite(case_count, rng):
    """Return a suite with a mean of 92%, sampled from Beta(0.7, 0.1).

    Probabilities below 25% are excluded, on the assumption that such cases are marked xfail.
    """
    while True:
        samples = (rng.betavariate(0.7, 0.1) for _ in range(4 * case_count))
        probabilities = [sample for sample in samples if sample >= 0.25][:case_count]
        if abs(sum(probabilities) / case_count - 0.92) < 0.003:
            return probabilities


def apply_harmless_edit(probabilities):
    return probabilities


def make_case_regression(probability):
    """Return an edit that sets the pass probability of the first case to `probability`."""
    return lambda probabilities: [probability, *probabilities[1:]]


def make_case_addition(probability):
    """Return an edit that appends a case that passes with `probability`."""
    return lambda probabilities: [*probabilities, probability]


def make_suite_regression(percentage_points):
    """Return an edit that lowers every pass probability by `percentage_points`."""
    return lambda probabilities: [value - percentage_points / 100 for value in probabilities]


class Scenario(NamedTuple):
    make_suite: Callable
    case_count: int
    apply_edit: Callable
    edit_count: int
    min_block_rate: float = 0
    max_block_rate: float = 1


SCENARIOS = {
    **{
        f"harmless, {case_count} stable cases": Scenario(
            make_stable_suite, case_count, apply_harmless_edit, edit_count, max_block_rate=0.01
        )
        for case_count, edit_count in [(5, 10_000), (15, 10_000), (40, 10_000), (200, 2000)]
    },
    # The name seeds make_near_threshold_suite, so renaming these changes their suites.
    **{
        f"harmless, {case_count} cases at 92%": Scenario(
            make_near_threshold_suite,
            case_count,
            apply_harmless_edit,
            edit_count,
            max_block_rate=0.02,
        )
        for case_count, edit_count in [(15, 10_000), (40, 40_000), (200, 6000)]
    },
    "1 of 40 stable cases regresses to 20%": Scenario(
        make_stable_suite, 40, make_case_regression(0.2), edit_count=4000, min_block_rate=0.98
    ),
    "1 of 40 stable cases regresses to 50%": Scenario(
        make_stable_suite, 40, make_case_regression(0.5), edit_count=4000, min_block_rate=0.78
    ),
    "a case that passes 20% is added to 40": Scenario(
        make_stable_suite, 40, make_case_addition(0.2), edit_count=4000, min_block_rate=0.8
    ),
    "a case that passes 80% is added to 40": Scenario(
        make_stable_suite, 40, make_case_addition(0.8), edit_count=20_000, max_block_rate=0.01
    ),
    "40 cases at 100% regress by 10 points": Scenario(
        make_deterministic_suite,
        40,
        make_suite_regression(10),
        edit_count=2000,
        min_block_rate=0.95,
    ),
    "200 stable cases regress by 5 points": Scenario(
        make_stable_suite, 200, make_suite_regression(5), edit_count=2000, min_block_rate=0.75
    ),
}
MAX_EXTRA_CALLS = {"harmless, 40 stable cases": 45}  # mean per edit, beyond 3 per case


class SimulatedModel:
    """Replies "ok" with the probability that the prompt starts with, and otherwise "wrong".

    Each prompt has its own random sequence, so results do not depend on the order of requests.
    """

    def __init__(self, seed):
        self.seed = seed
        self.call_counts = Counter()

    def generate_reply(self, prompt):
        self.call_counts[prompt] += 1
        digest = gate.compute_digest(f"{self.seed} {prompt} {self.call_counts[prompt]}")
        uniform_sample = int(digest, 16) / 16**24
        return "ok" if uniform_sample < float(prompt.split()[0]) else "wrong"


def make_prompts(probabilities, revision):
    """Return one prompt for SimulatedModel per probability, unique to its index and `revision`."""
    return [f"{probability} {index} {revision}" for index, probability in enumerate(probabilities)]


class SimulatedSession(gate.Session):
    """A session that gets its replies from a SimulatedModel, with no endpoint and no threads."""

    def __init__(self, model):
        super().__init__([], OPTIONS, gate.Console(silent=True))
        self.model = model

    def fetch_reply(self, call):
        if call.stored_only:
            return None
        return gate.Reply(self.model.generate_reply(call.request.digest))

    def run_tasks(self, tasks, service, stored_only):
        return {path: task() for path, task in tasks.items()}


def iter_cases(prompts):
    """Yield one gate.Case per prompt. The request's digest holds the prompt itself."""
    for index, prompt in enumerate(prompts):
        request = gate.Request("chat", "m", dict, {}, (), digest=prompt)
        yield gate.Case(str(index), str(index), ROOT, request, {"max_chars": 2}, False, "m")


def run_in_process(baseline_prompts, current_prompts, seed):
    """Test an edit with gate.run_suite(), and return the exit code and the call count."""
    baseline_cases = {case.id: case for case in iter_cases(baseline_prompts)}
    case_results = [
        gate.attach_baseline(baseline_cases.get(case.id), gate.CaseResult(case, []))
        for case in iter_cases(current_prompts)
    ]
    suite = gate.Suite(case_results, [], (), True)
    session = SimulatedSession(SimulatedModel(seed))
    return gate.run_suite(suite, session, OPTIONS).verdict.exit_code, len(session.reply_cache)


def run_against_head(project, *flags):
    """Run the gate with --baseline HEAD, delete its run directories, and return its JSON result."""
    result = project.run_json("--baseline", "HEAD", *flags, timeout=600)
    shutil.rmtree(project.path / "runs")
    assert result["exit"] in (0, 1), result
    return result


def run_in_subprocess(project, server, baseline_prompts, current_prompts, seed):
    """Test an edit through the command line, and return the exit code and the call count."""
    project.write_cases(*(make_case(index, text) for index, text in enumerate(baseline_prompts)))
    project.commit_all()
    project.write_cases(*(make_case(index, text) for index, text in enumerate(current_prompts)))
    model = SimulatedModel(seed)
    server.handler = lambda request: model.generate_reply(request.prompt)
    # With --jobs 1, run N of a case gets sample N of its prompt's random sequence.
    return run_against_head(project, "--jobs", 1)["exit"], len(server.pop_requests())


def run_scenario(project, server, name, scenario):
    rng = random.Random(name)
    suites = [scenario.make_suite(scenario.case_count, rng) for _ in range(2000)]
    block_rate = mean_extra_calls = 0
    for seed in range(scenario.edit_count):
        probabilities = suites[seed % len(suites)]
        baseline_prompts = make_prompts(probabilities, "before")
        current_prompts = make_prompts(scenario.apply_edit(probabilities), "after")
        exit_code, call_count = run_in_process(baseline_prompts, current_prompts, seed)
        if seed < CROSS_CHECK_COUNT:
            expected = run_in_subprocess(project, server, baseline_prompts, current_prompts, seed)
            assert (exit_code, call_count) == expected, (name, seed)
        block_rate += exit_code / scenario.edit_count
        mean_extra_calls += (call_count - 3 * len(current_prompts)) / scenario.edit_count

    measured = (
        f"**{block_rate:.1%} blocked** of {scenario.edit_count:,}; "
        f"{mean_extra_calls:.0f} extra calls"
    )
    if scenario.min_block_rate:
        target = f"at least {scenario.min_block_rate:.0%}"
    else:
        target = f"at most {scenario.max_block_rate:.0%}"
    is_met = scenario.min_block_rate <= block_rate <= scenario.max_block_rate
    if name in MAX_EXTRA_CALLS:
        target += f", and {MAX_EXTRA_CALLS[name]} calls"
        is_met = is_met and mean_extra_calls <= MAX_EXTRA_CALLS[name]
    return BenchmarkResult(name, measured, target, is_met)


def run_benchmarks(directory):
    with Server() as server:
        project = Project(directory / "project", server.url)
        for name, scenario in SCENARIOS.items():
            yield run_scenario(project, server, name, scenario)


def run_real_model_benchmark(directory, edit_count=100):
    """Count the blocked edits among `edit_count` that change only params.user.

    The suite is the sample cases and one case that is flaky because its temperature is 1.
    """
    project = Project(directory / "project")
    project.env.update({name: value for name, value in os.environ.items() if name[:3] == "MC_"})
    shutil.copytree(ROOT / "cases", project.path / "cases")
    flaky_case = make_case("flaky", "Name a colour.", must_contain="colo", allow_truncated=True)
    project.write_cases({**flaky_case, "params": {"max_tokens": 20, "temperature": 1}})
    case_files = {path: path.read_text() for path in project.path.glob("cases/*.jsonl")}
    project.commit_all()

    blocked_count, mean_pass_rate, status_counts = 0, 0, Counter()
    for edit_index in range(edit_count):
        for path, text in case_files.items():
            entries = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
            for entry in entries:
                if "id" in entry:
                    entry["params"] = {**entry.get("params", {}), "user": f"u{edit_index}"}
            project.write_cases(*entries, name=path)
        result = run_against_head(project)
        blocked_count += result["exit"]
        mean_pass_rate += result["pass_rate"] / edit_count
        status_counts.update(case["status"] for case in result["cases"])

    yield BenchmarkResult(
        workload="harmless, with a threshold of 90%",
        measured=(
            f"**{blocked_count} blocked** of {edit_count}, at a pass rate of {mean_pass_rate:.1%}; "
            f"statuses: {dict(status_counts)}"
        ),
        target="at most 2",
        is_met=blocked_count <= 2,
    )
