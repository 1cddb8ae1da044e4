"""Count the prompt tokens that real Ollama and llama.cpp servers evaluate for each tool."""

import json
import random
import re
import runpy
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import gate
from bench import peers
from bench.measure import BenchmarkResult, make_gate_command
from project import ROOT, Project, make_case
from real_servers import CHAT_TEMPLATE, run_ollama

CASE_COUNT = 12
PROMPT_WORD_COUNT = 970  # with the chat template, about 1,000 tokens
MAX_TOKENS = 8
VOCABULARY = ["red", "blue", "green", "old", "new", "shop", "order", "day", "box", "price"]


def make_prompt(seed):
    """Return a prompt that shares no long prefix with that of another `seed`."""
    words = random.Random(seed).choices(VOCABULARY, k=PROMPT_WORD_COUNT)
    return f"{' '.join(words)}. Describe a tent."


def make_long_cases(seed):
    keys = {"params": {"max_tokens": MAX_TOKENS}, "allow_truncated": True, "min_words": 2}
    return [make_case(f"c{n}", make_prompt(f"{seed} {n}"), **keys) for n in range(CASE_COUNT)]


def get_minimum_tokens(project):
    """Return the tokens of the distinct prompts in the newest run directory."""
    run_directory = max(project.path.glob("runs/2*"))
    records = [json.loads(path.read_bytes()) for path in run_directory.glob("**/*-0.json")]
    return sum(record["reply"]["usage"]["prompt_tokens"] for record in records)


def count_evaluated_tokens(project, command, get_token_total):
    """Run `command`, and return the increase of `get_token_total()` and the finished process."""
    tokens_before = get_token_total()
    process = project.run_command(*command, timeout=1200)
    return get_token_total() - tokens_before, process


def compare_with_peers(server_name, project, get_token_total):
    """Run each tool with its default flags, on prompts that the server has not seen."""
    project.write_cases(*make_long_cases("gate"))
    tokens, process = count_evaluated_tokens(project, make_gate_command(), get_token_total)
    minimum = get_minimum_tokens(project)
    measured = f"**{tokens / minimum:.2f}x the minimum**: {tokens:,} of {minimum:,} tokens"

    peer_commands = {
        **peers.make_promptfoo_commands(job_counts=[4], use_cache=False),
        **peers.make_pydantic_commands(run_count=3, job_counts=[0]),
    }
    for label, command in peer_commands.items():
        prompts = [case["prompt"] for case in make_long_cases(label)]
        peers.write_suite(project, prompts, max_tokens=MAX_TOKENS)
        peer_tokens, _ = count_evaluated_tokens(project, command, get_token_total)
        measured += f"; {label} {peer_tokens / minimum:.2f}x"
    return BenchmarkResult(
        workload=f"{server_name}, {CASE_COUNT} prompts of 1,000 tokens x 3",
        measured=measured,
        target="1.1x",
        is_met=0.9 <= tokens / minimum <= 1.1 and process.returncode == 0,
    )


def measure_regression(project, get_token_total):
    """Edit every prompt, and make one case fail by limiting its reply to one token."""
    project.write_cases(*make_long_cases("baseline"))
    project.commit_all()
    regressed_case, *other_cases = make_long_cases("current")
    project.write_cases({**regressed_case, "params": {"max_tokens": 1}}, *other_cases)

    command = make_gate_command("--baseline", "HEAD")
    tokens, process = count_evaluated_tokens(project, command, get_token_total)

    minimum = get_minimum_tokens(project)
    return BenchmarkResult(
        workload="Ollama, the same with a baseline and one regression",
        measured=f"**{tokens / minimum:.2f}x the minimum**: {tokens:,} of {minimum:,} tokens",
        target="1.25x",
        is_met=0.9 <= tokens / minimum <= 1.25 and "c0 regressed" in process.stdout,
    )


def measure_ollama(directory):
    """Serve on Ollama's default port, by which the gate recognizes it."""

    def get_token_total():
        log_text = (directory / "ollama.log").read_text(errors="replace")
        return sum(map(int, re.findall(r"loading cache slot.* remaining=(\d+)", log_text)))

    modelfiles = {"m": f"{CHAT_TEMPLATE}PARAMETER num_predict {MAX_TOKENS}"}
    with run_ollama(directory, gate.OLLAMA_PORT, modelfiles) as url:
        project = Project(directory / "ollama/project", url)
        peers.configure_peers(project, url)
        yield compare_with_peers("Ollama", project, get_token_total)
        yield measure_regression(project, get_token_total)


def measure_llama_cpp(directory):
    with_model = runpy.run_path(str(ROOT / "tests/with-model"))
    with ExitStack() as exit_stack:
        options = f"-c 8192 -n {MAX_TOKENS} --metrics"
        port = with_model["start_server"](
            with_model["install_server"](), "smollm2", options, exit_stack
        )

        def get_token_total():
            with build_opener(ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/metrics"
            ) as response:
                metrics = response.read().decode()
            return int(float(re.search(r"(?m)^llamacpp:prompt_tokens_total (\S+)", metrics)[1]))

        url = f"http://127.0.0.1:{port}/v1"
        project = Project(directory / "llama.cpp/project", url)
        peers.configure_peers(project, url)
        yield compare_with_peers("llama.cpp with default slots", project, get_token_total)


def run_benchmarks(directory):
    peers.install_peers()
    yield from measure_ollama(directory)
    yield from measure_llama_cpp(directory)
