"""Compare the gate with pydantic-evals and promptfoo, on the same cases and the same endpoint."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.measure import (
    CACHE_DIRECTORY,
    BenchmarkResult,
    get_python_path,
    make_gate_command,
    measure_command,
    measure_medians,
)
from project import ROOT, Project, make_case
from server import Server, echo_prompt, respond_after_delay

PYDANTIC_PREFIX = CACHE_DIRECTORY / "pydantic-evals-2.85.0"
PROMPTFOO_PREFIX = CACHE_DIRECTORY / "promptfoo-0.123.1"
MAX_PEAK_MIB = 50
DISABLED_FEATURES = ("TELEMETRY", "UPDATE", "SHARING", "REMOTE_GENERATION")  # of promptfoo


def install_peers():
    if not (PYDANTIC_PREFIX / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", PYDANTIC_PREFIX], check=True)
        packages = ["pydantic-evals==2.85.0", "openai"]
        subprocess.run([PYDANTIC_PREFIX / "bin/pip", "install", "-q", *packages], check=True)
        (PYDANTIC_PREFIX / "installed").touch()
    if not (PROMPTFOO_PREFIX / "installed").exists():
        if not shutil.which("micromamba"):
            sys.exit("benchmark: micromamba is not on the PATH; it installs Node.js for promptfoo")
        conda_command = ["micromamba", "create", "-qy", "-p", PROMPTFOO_PREFIX, "-c", "conda-forge"]
        subprocess.run([*conda_command, "nodejs=24"], check=True, stdout=sys.stderr)
        npm_command = [
            "npm",
            "install",
            "--silent",
            "--ignore-scripts",
            "--prefix",
            PROMPTFOO_PREFIX,
        ]
        env = {**os.environ, "PATH": f"{PROMPTFOO_PREFIX}/bin:{os.environ['PATH']}"}
        subprocess.run([*npm_command, "promptfoo@0.123.1"], check=True, env=env)
        (PROMPTFOO_PREFIX / "installed").touch()


def configure_peers(project, url):
    project.env.update({f"PROMPTFOO_DISABLE_{feature}": "1" for feature in DISABLED_FEATURES})
    project.env.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
    # promptfoo posts one event even with telemetry disabled. An unreachable proxy blocks it.
    project.env.update(HTTPS_PROXY="http://127.0.0.1:1", NO_PROXY="127.0.0.1")


def write_suite(project, prompts, **promptfoo_params):
    """Write a case for each of `prompts`, both in a case file and in a promptfoo config."""
    checks = {"must_not_contain": "sorry", "max_words": 20}
    cases = [
        make_case(f"c{n}", prompt, must_contain=f"order {n}", **checks)
        for n, prompt in enumerate(prompts)
    ]
    project.write_cases(*cases)
    tests = [
        {
            "vars": {"input": case["prompt"]},
            "assert": [
                {"type": "contains", "value": case["must_contain"]},
                {"type": "not-contains", "value": case["must_not_contain"]},
                {"type": "word-count", "value": {"max": case["max_words"]}},
            ],
        }
        for case in cases
    ]
    provider = {"id": "openai:chat:m", "config": promptfoo_params}
    config = {"prompts": ["{{input}}"], "providers": [provider], "tests": tests}
    project.write_file("promptfooconfig.json", json.dumps(config))


def make_pydantic_commands(run_count, job_counts):
    """Return a command by label for each of `job_counts`. 0 is the default, which is unlimited."""
    script_path = Path(__file__).with_name("pydantic_suite.py")
    command = [PYDANTIC_PREFIX / "bin/python", script_path, "cases/a.jsonl", run_count]
    return {f"pydantic-evals (jobs {jobs or 'unlimited'})": [*command, jobs] for jobs in job_counts}


def make_promptfoo_commands(job_counts, use_cache=True):
    """Return a command by label for each of `job_counts`. promptfoo's default is 4.

    With `use_cache`, only the first execution sends requests.
    """
    script_path = PROMPTFOO_PREFIX / "node_modules/.bin/promptfoo"
    command = [PROMPTFOO_PREFIX / "bin/node", script_path, "eval"]
    command += [] if use_cache else ["--no-cache"]
    return {
        f"promptfoo (jobs {jobs})": [*command, "--repeat", 3, "-j", jobs] for jobs in job_counts
    }


def make_gate_commands(*flags, job_counts=()):
    """Return a command by label for each of `job_counts`, or else one without --jobs."""
    if not job_counts:
        return {"gate (default)": make_gate_command(*flags)}
    return {f"gate (jobs {jobs})": make_gate_command(*flags, "--jobs", jobs) for jobs in job_counts}


def make_installed_gate_commands(*flags):
    """Return a command by label that imports gate, as the installed entry point does."""
    source = f"import sys; sys.path[0] = {str(ROOT)!r}; import gate; gate.main()"
    return {"gate (default)": [get_python_path(), "-c", source, *flags]}


class Comparison(NamedTuple):
    """A workload on which the fastest gate command is compared with the fastest peer command."""

    case_count: int
    latency_seconds: float
    gate_commands: dict  # by label
    peer_commands: dict
    min_speedup: float = 0  # 0 means no target


COMPARISONS = {
    "draft: 5 x 1, 0.3 s per call": Comparison(
        case_count=5,
        latency_seconds=0.3,
        gate_commands=make_gate_commands("--runs", 1),
        peer_commands=make_pydantic_commands(run_count=1, job_counts=[0]),
        min_speedup=3,
    ),
    "40 x 3, 0.5 s per call": Comparison(
        case_count=40,
        latency_seconds=0.5,
        gate_commands=make_gate_commands(job_counts=[60, 120]),
        peer_commands=make_pydantic_commands(run_count=3, job_counts=[0, 60, 120]),
        min_speedup=2.7,
    ),
    "1,000 x 3, no latency": Comparison(
        case_count=1000,
        latency_seconds=0,
        gate_commands=make_gate_commands(job_counts=[2, 4, 8, 16, 32]),
        peer_commands=make_pydantic_commands(run_count=3, job_counts=[2, 4, 8, 16, 32]),
        min_speedup=2.5,
    ),
    "40 x 3, reused": Comparison(
        case_count=40,
        latency_seconds=0,
        gate_commands=make_gate_commands("--reuse"),
        peer_commands=make_promptfoo_commands(job_counts=[4, 32, 120]),
        min_speedup=15,
    ),
    "40 x 3, reused, gate installed": Comparison(
        case_count=40,
        latency_seconds=0,
        gate_commands=make_installed_gate_commands("--reuse"),
        peer_commands=make_promptfoo_commands(job_counts=[4, 32, 120]),
        min_speedup=15,
    ),
    "defaults: 40 x 3, 0.5 s per call": Comparison(
        case_count=40,
        latency_seconds=0.5,
        gate_commands=make_gate_commands(),
        peer_commands=make_promptfoo_commands(job_counts=[4], use_cache=False),
        min_speedup=6,
    ),
    "defaults: 40 x 3, 0.5 s per call, unlimited peer concurrency": Comparison(
        case_count=40,
        latency_seconds=0.5,
        gate_commands=make_gate_commands(),
        peer_commands=make_pydantic_commands(run_count=3, job_counts=[0]),
    ),
    "defaults: 1,000 x 3, no latency, peer at its best setting": Comparison(
        case_count=1000,
        latency_seconds=0,
        gate_commands=make_gate_commands(),
        peer_commands=make_pydantic_commands(run_count=3, job_counts=[2, 4, 8, 16, 32]),
        min_speedup=2,
    ),
}


def select_fastest(commands, measure):
    """Return the label of the fastest of `commands`, by the best of two measurements."""
    measure(next(iter(commands.values())))  # a warm-up, which also stores the replies to reuse
    if len(commands) == 1:
        return next(iter(commands))
    return min(commands, key=lambda label: min(measure(commands[label]) for _ in range(2)))


def run_comparison(project, server, name, comparison, fastest_peers):
    """Run one comparison. `fastest_peers` caches the peer's best setting for each workload."""
    write_suite(
        project, [f"Refund order {n} within 30 days." for n in range(comparison.case_count)]
    )
    latency_seconds = comparison.latency_seconds
    server.handler = respond_after_delay(latency_seconds) if latency_seconds else echo_prompt
    measure = partial(measure_command, project, server)

    gate_label = select_fastest(comparison.gate_commands, measure)
    workload = (comparison.case_count, latency_seconds, *comparison.peer_commands)
    if workload not in fastest_peers:
        fastest_peers[workload] = select_fastest(comparison.peer_commands, measure)
    peer_label = fastest_peers[workload]
    gate, peer = measure_medians(
        5,
        partial(measure, comparison.gate_commands[gate_label]),
        partial(measure, comparison.peer_commands[peer_label]),
    )

    speedup = peer.seconds / gate.seconds
    target = f"{MAX_PEAK_MIB} MiB"
    is_met = gate.peak_mib <= MAX_PEAK_MIB
    if comparison.min_speedup:
        is_comparable = (
            gate.served_count == peer.served_count and gate.exit_code == peer.exit_code == 0
        )
        target = f"{comparison.min_speedup}x, {target}"
        is_met = is_met and is_comparable and speedup >= comparison.min_speedup
    measured = f"**{speedup:.1f}x**: {gate_label} {gate}; {peer_label} {peer}"
    return BenchmarkResult(name, measured, target, is_met)


def run_benchmarks(directory):
    install_peers()
    with Server() as server:
        project = Project(directory / "project", server.url)
        configure_peers(project, server.url)
        fastest_peers = {}
        for name, comparison in COMPARISONS.items():
            yield run_comparison(project, server, name, comparison, fastest_peers)
