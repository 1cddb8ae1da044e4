"""Measure how time and memory scale with run directories, calls, repository size and reply size."""

import json
import random
import subprocess
import sys
import time
import timeit
from functools import partial

import gate
from bench.measure import (
    BenchmarkResult,
    get_python_path,
    make_gate_command,
    measure_command,
    measure_medians,
)
from pages import get_sample
from project import MIB, NO_ENDPOINT_ENV, ROOT, Project, make_case, make_cases
from pushes import configure_hook
from server import Server, echo_prompt, make_error, respond_after_delay

REPLY_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
}
CHECK_VALUES = {
    "must_contain": "30",
    "must_not_contain": "sorry",
    "must_contain_any": ["no", "never"],
    "starts_with": "[",
    "one_of": ["yes", "no"],
    "must_match": r"\d{4}",
    "must_not_match": r"\d+%",
    "max_words": 20,
    "max_chars": 20,
    "max_bullets": 3,
    "json": True,
    "fields": {"n": 1},
    "schema": REPLY_SCHEMA,
    "tool_call": False,
    "snapshot": "old",
}


def measure_old_run_directories(project, server):
    """Compare an output directory that has 2,000 run directories with one that starts empty.

    All are less than 24 hours old and hold other requests, so --reuse must read every index.
    """
    project.write_cases(*make_cases(40))
    rng = random.Random(0)
    for index in range(2000):
        created_at = time.gmtime(time.time() - 60 - 30 * index)
        timestamp = time.strftime(gate.TIMESTAMP_FORMAT, created_at)
        entries = [f"{rng.getrandbits(96):024x}-0@0123456789ab c{n}-0.json\n" for n in range(120)]
        project.write_file(f"large/{timestamp}/index.txt", "format 1\n" + "".join(entries))

    def measure_session(output_directory, flags, edits_case):
        if edits_case:
            project.write_cases(*make_cases(39), make_case("edited", f"ok {rng.random()}"))
        command = make_gate_command("--out", output_directory, *flags)
        return measure_command(project, server, command)

    server.handler = respond_after_delay(0.3)
    for name, flags, edits_case, max_ratio in [
        ("no reuse", [], False, 1.1),
        ("reused", ["--reuse"], False, 4),
        ("reused, one case edited", ["--reuse"], True, 2),
    ]:
        small, large = measure_medians(
            5,
            partial(measure_session, "small", flags, edits_case),
            partial(measure_session, "large", flags, edits_case),
        )
        ratio = large.seconds / small.seconds
        yield BenchmarkResult(
            workload=f"2,000 old run directories, {name}",
            measured=f"**{ratio:.2f}x**: {large}",
            target=f"{max_ratio}x",
            is_met=ratio <= max_ratio,
        )


def measure_large_suites(project, server):
    project.write_file("cases/p.txt", "You help the customers of {{shop}}. " * 50)
    project.write_file("cases/s.json", json.dumps(REPLY_SCHEMA))
    defaults = {"prompt_file": "p.txt", "vars": {"shop": "Acme"}, "schema": "s.json"}
    commands = []
    for case_count in (1000, 10_000):
        cases = [{"id": n, "prompt": json.dumps([{"n": n}])} for n in range(case_count)]
        project.write_cases({"defaults": defaults}, *cases, name=f"cases/{case_count}.jsonl")
        commands.append(make_gate_command("--cases", f"cases/{case_count}.jsonl"))

    small, large = measure_medians(
        3, *(partial(measure_command, project, server, command) for command in commands)
    )

    yield BenchmarkResult(
        workload="1,000 x 3, one prompt file and schema",
        measured=str(small),
        target="50 MiB",
        is_met=small.peak_mib <= 50,
    )
    time_ratio = large.seconds / small.seconds
    memory_ratio = large.peak_mib / small.peak_mib
    yield BenchmarkResult(
        workload="10,000 x 3, one prompt file and schema",
        measured=f"**{time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory**: {large}",
        target="12x",
        is_met=max(time_ratio, memory_ratio) <= 12 and large.exit_code == 0,
    )


def get_stored_mib(project):
    """Return the size of the files in the run directories, counting hard links once."""
    sizes = {path.stat().st_ino: path.stat().st_size for path in project.path.glob("runs/*/*")}
    return sum(sizes.values()) / MIB


def measure_long_prompts(project, server):
    project.write_file("cases/p.txt", "We sell tents and boots. " * 4000 + "{{question}}")
    cases = [{"id": n, "vars": {"question": n}} for n in range(3000)]
    project.write_cases({"defaults": {"prompt_file": "p.txt", "must_contain": "ok"}}, *cases)
    project.commit_all()
    server.handler = lambda request: "ok"
    measure = partial(measure_command, project, server)

    unchanged = measure(make_gate_command("--baseline", "HEAD", "--if-changed"))
    yield BenchmarkResult(
        workload="3,000 cases share a 100 KB prompt, none changed",
        measured=str(unchanged),
        target="60 MiB",
        is_met=unchanged.peak_mib <= 60 and unchanged.exit_code == 0,
    )

    measure(make_gate_command("--runs", 1))
    stored_mib = get_stored_mib(project)
    reused = measure(make_gate_command("--runs", 1, "--reuse"))
    added_mib = get_stored_mib(project) - stored_mib
    yield BenchmarkResult(
        workload="3,000 cases share a 100 KB prompt, reused",
        measured=f"**{added_mib:.1f} MiB** added to {stored_mib:.0f} MiB: {reused}",
        target="1 MiB",
        is_met=added_mib <= 1 and reused.served_count == 0,
    )


def measure_shared_image(project, server):
    project.write_file("cases/photo.png", random.Random(0).randbytes(3 * MIB))
    image_part = {"type": "image_url", "image_url": {"url": "file://photo.png"}}
    defaults = {"messages": [{"role": "user", "content": [image_part]}]}
    project.write_cases({"defaults": defaults}, *make_cases(40))

    measurement = measure_command(project, server, make_gate_command())

    stored_mib = get_stored_mib(project)
    yield BenchmarkResult(
        workload="40 x 3 share a 3 MiB image",
        measured=f"**{stored_mib:.1f} MiB on disk**: {measurement}",
        target="one copy, 4 MiB",
        is_met=stored_mib <= 4 and measurement.exit_code == 0,
    )


def measure_oversized_file(project, server):
    project.write_cases(make_case(prompt="file://large.txt"))
    project.write_file("cases/large.txt", b"x" * 600_000_000)
    project.commit_all()
    capped_command = ["sh", "-c", 'ulimit -v 262144; "$@" 2>errors', "sh"]  # KiB

    measurement = measure_command(
        project, server, [*capped_command, *make_gate_command("--rev", "HEAD")]
    )

    yield BenchmarkResult(
        workload="a 600 MB file under --rev",
        measured=str(measurement),
        target="rejected under a 256 MiB cap",
        is_met="larger than 4 MiB" in project.read_file("errors"),
    )


def measure_pytest_sample(project, server):
    """Each gate.run that sends requests creates one run directory."""
    project.write_cases(*make_cases(400))
    project.write_file("test_prompts.py", get_sample("python", "test_prompts.py"))
    server.handler = respond_after_delay(0.5)
    environment = subprocess.check_output([ROOT / "tests/run", "--where"], text=True).strip()
    command = [f"{environment}/bin/pytest", "-q"]

    everything = measure_command(project, server, command, {"PYTHONPATH": ROOT})
    session_count = len(list(project.path.glob("runs/2*")))
    filtered = measure_command(project, server, [*command, "-k", "c399"], {"PYTHONPATH": ROOT})

    yield BenchmarkResult(
        workload="the manual's pytest sample, 400 x 3, 0.5 s per call",
        measured=f"**{session_count} session**: {everything}; with -k for one case {filtered}",
        target="1 session; 3 calls with -k",
        is_met=(session_count, filtered.served_count, everything.exit_code) == (1, 3, 0),
    )


def measure_provider(project, server):
    project.write_cases(*make_cases(40))
    source = (
        f"import sys, time; sys.path[0] = {str(ROOT)!r}; import gate\n"
        "gate.main(['--jobs', 8], provider=lambda request: time.sleep(0.5) or 'ok')"
    )
    lower_bound_seconds = 40 * 3 * 0.5 / 8

    measurement = measure_command(project, server, [get_python_path(), "-c", source])

    ratio = measurement.seconds / lower_bound_seconds
    yield BenchmarkResult(
        workload="40 x 3 provider calls of 0.5 s, --jobs 8",
        measured=f"**{ratio:.2f}x the lower bound**: {measurement.seconds:.2f} s",
        target="1.1x",
        is_met=ratio <= 1.1 and measurement.exit_code == 0,
    )


def measure_parameterized_cases(project, server):
    """Measure cases that combine variables in prompts and checks, file:// values and a baseline."""
    tool = {"type": "function", "function": {"name": "f", "parameters": REPLY_SCHEMA}}
    project.write_file("cases/tools.json", json.dumps([tool] * 20))
    project.write_file("cases/doc.md", "Refunds take 30 days. " * 200)
    defaults = {
        "system": "Answer from: {{doc}}",
        "prompt": "Is order **{{n}}** 1,450 days late?",
        "vars": {"doc": "file://doc.md"},
        "params": {"tools": "file://tools.json"},
        "must_contain": ["order {{n}}", "1450 days"],
        "must_not_match": "{{n}}%",
    }
    source = f"import sys; sys.path[0] = {str(ROOT)!r}; import gate; gate.run(sys.argv[1:])"
    for case_count in (5, 5000):
        cases = [{"id": n, "vars": {"n": n}} for n in range(case_count)]
        project.write_cases({"defaults": defaults}, *cases)
        project.commit_all()
        project.write_file("cases/doc.md", project.read_file("cases/doc.md") + "More.")
        flags = ["--baseline", "HEAD", "--if-changed", "--out", case_count]

        command_line, python_api = measure_medians(
            3,
            partial(measure_command, project, server, make_gate_command(*flags)),
            partial(measure_command, project, server, [get_python_path(), "-c", source, *flags]),
        )

        yield BenchmarkResult(
            workload=f"{case_count:,} x 3, with variables, files and a baseline",
            measured=f"{command_line}; gate.run {python_api.seconds:.2f} s",
            target="",
            is_met=command_line.exit_code == 0,
        )


def measure_invalid_api_key(project, server):
    project.write_cases(*make_cases(334))
    server.handler = lambda request: make_error(401)

    (median,) = measure_medians(5, partial(measure_command, project, server, make_gate_command()))

    yield BenchmarkResult(
        workload="invalid API key, 1,002 pending calls",
        measured=str(median),
        target="2 s",
        is_met=median.seconds <= 2,
    )


def measure_hook(project, server):
    project.write_cases(*make_cases(40))
    project.install_hook()
    blob_id = project.run_git("hash-object", "-w", "--stdin", input="pass")
    index_info = "".join(f"100644 {blob_id}\tsrc/{n // 100}/{n}.py\n" for n in range(50_000))
    project.run_git("update-index", "--index-info", input=index_info)
    project.run_git("commit", "-qm", "Grow")
    project.push_refs("main", "--no-verify")

    def measure_push(*flags):
        project.run_git("commit", "-q", "--allow-empty", "-m", "Edit")
        command = ["git", "push", "-q", *flags, "origin", "main"]
        return measure_command(project, server, command, NO_ENDPOINT_ENV)

    with_hook, without_hook = measure_medians(9, measure_push, partial(measure_push, "--no-verify"))
    yield BenchmarkResult(
        workload="push with no changed case, 50,000 files",
        measured=f"{with_hook.seconds:.2f} s; without the hook {without_hook.seconds:.2f} s",
        target="0.3 s",
        is_met=with_hook.seconds < 0.3 and with_hook.exit_code == 0,
    )

    project.run_git("checkout", "-q", "--", "src")
    configure_hook(project, make="cat cases/a.jsonl > cases/a.jsonl")
    project.run_git("add", "hooks")
    project.run_git("commit", "-qam", "Make")
    (with_make,) = measure_medians(3, measure_push)
    yield BenchmarkResult(
        workload="push with no changed case, 50,000 files, with a make command",
        measured=f"{with_make.seconds:.2f} s",
        target="",
        is_met=with_make.exit_code == 0,
    )


def measure_python_api(project, server):
    project.write_cases(*make_cases(5))
    source = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; import gate\n"
        "for _ in range(100): assert gate.run(['--runs', 1])['ok']"
    )

    measurement = measure_command(project, server, [sys.executable, "-c", source])

    yield BenchmarkResult(
        workload="gate.run 100 times, 5 x 1",
        measured=str(measurement),
        target="",
        is_met=measurement.exit_code == 0,
    )


def measure_negative_checks(project, server):
    """Compare a negative check that has 400 terms with one that has 1, on replies of 1 KB."""
    server.handler = lambda request: f"{request.prompt}: a **fine** café, open 9–5. " * 30

    def measure_session(check_name, term_count):
        defaults = {check_name: [f"rival{n}" for n in range(term_count)]}
        project.write_cases({"defaults": defaults}, *make_cases(300))
        return measure_command(project, server, make_gate_command("--jobs", 2))

    for check_name in ("must_not_contain", "must_not_match"):
        small, large = measure_medians(
            3, partial(measure_session, check_name, 1), partial(measure_session, check_name, 400)
        )
        ratio = large.seconds / small.seconds
        yield BenchmarkResult(
            workload=f"300 x 3, 400 terms in {check_name}",
            measured=f"**{ratio:.1f}x the time of 1 term**: {large}",
            target="4x",
            is_met=ratio <= 4,
        )


def measure_placeholders(project, server):
    def measure_dry_run(placeholder_count):
        defaults = {"system": "GET /a/{id} " * placeholder_count, "vars": {"a": 1}}
        project.write_cases({"defaults": defaults}, *make_cases(100))
        return measure_command(project, server, make_gate_command("--dry-run"))

    small, large = measure_medians(3, partial(measure_dry_run, 300), partial(measure_dry_run, 3000))
    ratio = large.seconds / small.seconds
    yield BenchmarkResult(
        workload="3,000 {id} placeholders in a system prompt",
        measured=f"**{ratio:.1f}x the time of 300**: {large}",
        target="10x",
        is_met=ratio <= 10,
    )


def clear_variant_caches():
    gate.get_reply_variants.cache_clear()
    gate.get_regex_variants.cache_clear()


def time_checks(case, reply_text):
    """Return the best of three times of `gate.run_checks`, in seconds, with cold variant caches."""
    run_checks = partial(gate.run_checks, case, gate.Reply(reply_text))
    return min(timeit.repeat(run_checks, setup=clear_variant_caches, number=1, repeat=3))


def measure_each_check(project, server):
    small_reply = '[{"n":30}]'
    large_reply = json.dumps([{"n": 300, "t": "café au lait"}] * 33_000, ensure_ascii=False)
    for name, raw_value in CHECK_VALUES.items():
        if name == "snapshot":  # a loaded case holds the snapshot's text, not the parsed boolean
            expected = raw_value
        else:
            expected = gate.CHECKS[name].parse(raw_value, gate.Interpolator({}))
        case = gate.Case("a", "a", ROOT, None, {name: expected}, False, "m")

        small_seconds = time_checks(case, small_reply)
        large_seconds = time_checks(case, large_reply)

        yield BenchmarkResult(
            workload=f"{name}: 10 bytes, 1 MB",
            measured=f"{small_seconds * 1e6:.0f} µs, {large_seconds * 1e3:.1f} ms",
            target="",
            is_met=True,
        )


def run_benchmarks(directory):
    for benchmark in (
        measure_old_run_directories,
        measure_large_suites,
        measure_long_prompts,
        measure_shared_image,
        measure_oversized_file,
        measure_pytest_sample,
        measure_provider,
        measure_parameterized_cases,
        measure_invalid_api_key,
        measure_hook,
        measure_python_api,
        measure_negative_checks,
        measure_placeholders,
        measure_each_check,
    ):
        with Server(echo_prompt) as server:
            project = Project(directory / benchmark.__name__ / "project", server.url)
            yield from benchmark(project, server)
