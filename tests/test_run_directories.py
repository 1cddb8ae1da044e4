"""Run directories: what a test session stores, and what --reuse and --replay load."""

import base64
import json
import re
import resource
import shutil
import signal
import sys
import threading
import time

import pytest

from project import MIB, NO_ENDPOINT_ENV, ROOT, get_statuses, make_case, make_cases
from server import Server, echo_prompt, hang_connection, make_error, respond_in_sequence

DEFAULT_RUNS = 3
SECONDS_PER_HOUR = 3600
EVENT_TIMEOUT_SECONDS = 30  # expires only if the test fails
SAFE_FILE_NAME_RE = r"(?!con[.-]|nul\.)\w[\w.~-]{0,110}"


def test_run_directory_is_complete_and_ignored_by_git(project):
    project.write_cases(make_case())
    project.commit_all()

    process = project.run_gate("--runs", 2)

    (run_directory,) = project.path.glob("runs/2*")
    assert re.fullmatch(r"\d{8}-\d{6}", run_directory.name)
    file_names = {path.name for path in run_directory.iterdir()}
    assert file_names == {"a-0.json", "a-1.json", "index.txt", "report.md"}
    record = json.loads((run_directory / "a-1.json").read_bytes())
    assert record["text"] == "ok"
    assert record["tokens"] == 10  # the total_tokens of make_completion
    assert record["request"]["model"] == "m"
    assert record["reply"]["choices"]
    assert record["latency"] >= 0
    assert (run_directory / "report.md").read_text() == process.stdout
    assert project.run_git("status", "--porcelain") == ""


def test_existing_output_directory_gets_no_gitignore(project):
    project.write_cases(make_case())

    project.run_gate("--out", "cases")

    assert not (project.path / "cases/.gitignore").exists()


def test_every_case_id_gets_unique_safe_file_name(project):
    case_ids = ["Plain-1", "plain-1", "../up", "a/b", "a_b", "con", "NUL.x", ".", "é", "e\u0301"]
    case_ids += ["x" * 300, "x" * 301, "\ud83d", "a b", "a\nb", "-rf"]
    project.write_cases(*(make_case(case_id, snapshot=True) for case_id in case_ids))

    result = project.run_json("--runs", 1, "--update-snapshots")

    run_directory = project.path / result["run"]
    for paths in (run_directory.glob("*.json"), project.path.glob("cases/snapshots/*")):
        file_names = {path.name.lower() for path in paths}
        assert len(file_names) == len(case_ids)
        assert all(re.fullmatch(SAFE_FILE_NAME_RE, name) for name in file_names)
    assert (run_directory / "Plain-1-0.json").exists()

    reuse_result = project.run_json("--runs", 1, "--reuse")

    assert reuse_result["reused"] == len(case_ids)


@pytest.mark.parametrize(
    ("second_case", "flags", "expected_request_count"),
    [
        (make_case("b", "ok b"), [], 6),
        (make_case("b", "ok b"), ["--reuse"], 0),
        (make_case("b", "ok, edited"), ["--reuse"], 3),
        (make_case("b", "ok b", max_words=1), ["--reuse"], 0),
        (make_case("renamed", "ok b"), ["--reuse"], 0),
        (make_case("b", "ok b"), ["--reuse", "--runs", 4], 2),
        (make_case("b", "ok b"), ["--reuse", "--model", "other"], 6),
        (make_case("b", "ok b"), ["--reuse", 0], 6),
    ],
)
def test_reuse_sends_only_requests_without_stored_reply(
    project, server, second_case, flags, expected_request_count
):
    project.write_cases(make_case(), make_case("b", "ok b"))
    project.run_gate()
    server.pop_requests()
    project.write_cases(make_case(), second_case)

    result = project.run_json(*flags)

    assert len(server.requests) == expected_request_count
    assert result["ok"] == ("max_words" not in second_case)
    assert len(list(project.path.glob(f"{result['run']}/*.json"))) == result["total"]


def test_reused_reply_is_hard_linked_and_survives_deletion_of_original(project):
    project.write_cases(make_case())
    first_directory = project.path / project.run_json()["run"]

    second_directory = project.path / project.run_json("--reuse")["run"]

    assert (first_directory / "a-0.json").samefile(second_directory / "a-0.json")

    shutil.rmtree(first_directory)
    replay_result = project.run_json("--replay", second_directory)
    reuse_result = project.run_json("--reuse")

    assert replay_result["passed"] == DEFAULT_RUNS
    assert reuse_result["reused"] == DEFAULT_RUNS


def test_reply_from_different_base_url_is_not_reused(project):
    project.write_cases(make_case())
    project.run_gate()

    with Server() as other_server:
        result = project.run_json("--reuse", env={"MC_BASE_URL": other_server.url})

    assert result["reused"] == 0


def test_reuse_loads_newest_replies_and_preserves_flaky_status(project, server):
    older_session_count = 11
    project.write_cases(make_case(), make_case("twin"))
    for _ in range(older_session_count):
        project.run_gate("--reuse")
    server.handler = respond_in_sequence("no", "ok")

    live_result = project.run_json("--jobs", 1)
    reuse_result = project.run_json("--reuse")

    assert get_statuses(live_result) == {"a": "flaky", "twin": "pass"}
    assert reuse_result["cases"] == live_result["cases"]


def test_reused_reply_keeps_original_timestamp(project):
    project.write_cases(make_case())
    (record_path,) = project.path.glob(project.run_json("--runs", 1)["run"] + "/*.json")
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps({**record, "time": time.time() - 2 * SECONDS_PER_HOUR}))

    default_age_result = project.run_json("--runs", 1, "--reuse")
    one_hour_result = project.run_json("--runs", 1, "--reuse", 1)

    assert default_age_result["reused"] == 1
    assert one_hour_result["reused"] == 0


def test_call_error_is_not_reused(project, server):
    server.handler = respond_in_sequence(make_error(413), "ok")
    project.write_cases(make_case())

    first_result = project.run_json()
    reuse_result = project.run_json("--reuse")

    assert first_result["exit"] == 2
    assert reuse_result["passed"] == DEFAULT_RUNS
    assert len(server.requests) == DEFAULT_RUNS + 1


RECORD_CORRUPTIONS = {
    "empty": lambda text: "",
    "truncated": lambda text: text[:50],
    "array": lambda text: "[]",
    "null bytes": lambda text: "\0" * 50,
    "deeply nested": lambda text: "[" * 100_000,
    "no choices": lambda text: text.replace('"choices"', '"other"'),
    "null time": lambda text: text.replace('"time": ', '"time": null, "x": '),
}


@pytest.mark.parametrize("name", RECORD_CORRUPTIONS)
def test_reuse_resends_request_for_corrupt_record(project, server, name):
    project.write_cases(make_case())
    record_path = project.path / project.run_json()["run"] / "a-1.json"
    record_path.write_text(RECORD_CORRUPTIONS[name](record_path.read_text()))

    result = project.run_json("--reuse")

    assert result["passed"] == DEFAULT_RUNS
    assert len(server.requests) == DEFAULT_RUNS + 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_replies_received_before_signal_are_reusable(project, server, signal_number):
    call_count = 3 * DEFAULT_RUNS
    received_count = 4
    is_hanging = threading.Event()

    def handle_request(request):
        if len(server.requests) <= received_count:
            return "ok"
        is_hanging.set()
        return hang_connection

    server.handler = handle_request
    project.write_cases(*make_cases(3))

    with project.start_gate("--jobs", 1) as process:
        assert is_hanging.wait(EVENT_TIMEOUT_SECONDS)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=EVENT_TIMEOUT_SECONDS)

    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert re.fullmatch(r"interrupted; --reuse .*\n", stderr)

    server.handler = echo_prompt
    server.pop_requests()

    result = project.run_json("--reuse")

    assert result["passed"] == call_count
    assert len(server.requests) == call_count - received_count


def test_write_failure_exits_with_os_error_message(project):
    max_file_bytes = 100
    project.write_cases(make_case())

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    process = project.run_gate(preexec_fn=limit_file_size)

    assert process.returncode == 2
    assert "File too large" in process.stderr


def test_invalid_output_directory_is_rejected_before_first_request(project, server):
    project.write_cases(make_case())

    result = project.run_json("--out", "cases/a.jsonl")

    assert "cases/a.jsonl" in result["error"]
    assert not server.requests


def test_concurrent_sessions_use_separate_run_directories(project):
    session_count = 4
    call_count = 10 * DEFAULT_RUNS
    project.write_cases(*make_cases(10))

    processes = [project.start_gate("--json", "--reuse") for _ in range(session_count)]
    results = [json.loads(process.communicate()[0]) for process in processes]

    assert [result["passed"] for result in results] == [call_count] * session_count
    assert len(list(project.path.glob("runs/*/*.json"))) == call_count * session_count


def test_replay_needs_no_endpoint_and_reports_edited_case_as_error(project, server):
    call_count = 2 * DEFAULT_RUNS
    project.write_cases(make_case(), make_case("b", "ok b"))
    run_directory = project.run_json("--model", "other")["run"]

    unedited_result = project.run_json("--replay", run_directory, env=NO_ENDPOINT_ENV)
    project.write_cases(make_case(), make_case("b", "ok, edited"))
    edited_result = project.run_json("--replay", run_directory)

    assert unedited_result["passed"] == call_count
    assert edited_result["exit"] == 2
    assert get_statuses(edited_result) == {"a": "pass", "b": "error"}
    assert len(server.requests) == call_count
    assert len(list(project.path.glob("runs/2*"))) == 1


def test_replay_does_not_use_reply_from_different_model(project, server):
    server.handler = lambda request: "ok" if request.body["model"] == "m" else make_error(400)
    project.write_cases(make_case(), make_case("b", params={"model": "other"}, one_of="ok"))
    run_directory = project.run_json()["run"]

    result = project.run_json("--replay", run_directory)

    assert get_statuses(result) == {"a": "pass", "b": "error"}


def test_replay_reports_error_after_case_model_changes(project):
    project.write_cases(make_case(params={"model": "a"}, one_of="ok"))
    run_directory = project.run_json()["run"]

    unedited_result = project.run_json("--replay", run_directory, env={"MC_MODEL": "other"})

    assert unedited_result["ok"]

    project.write_cases(make_case(params={"model": "b"}, one_of="ok"))
    for env in (NO_ENDPOINT_ENV, {"MC_MODEL": "b"}):
        edited_result = project.run_json("--replay", run_directory, env=env)

        assert "no stored reply" in edited_result["error"]


def test_replay_rejects_unknown_index_format(project):
    project.write_cases(make_case())
    project.write_file("later/index.txt", "format 2\n")

    result = project.run_json("--replay", "later")

    assert "cannot replay later" in result["error"]


def test_example_run_directory_matches_sample_cases(project):
    record_paths = list(ROOT.glob("runs/example/*.json"))
    hint = "runs/example does not match the sample cases; record it again"

    result = project.run_json("--replay", "runs/example", cwd=ROOT, env=NO_ENDPOINT_ENV)

    assert result["ok"], hint
    assert result["passed"] == len(record_paths), hint


def write_image_case(project, image_bytes):
    image_part = {"type": "image_url", "image_url": {"url": "file://cat.png"}}
    messages = [{"role": "user", "content": [image_part]}]
    project.write_file("cases/cat.png", image_bytes)
    project.write_cases({"id": "a", "messages": messages, "must_contain": "ok"})


def get_image_url(request_body):
    return request_body["messages"][0]["content"][0]["image_url"]["url"]


def test_image_is_sent_in_full_but_stored_as_digest(project, server):
    image_bytes = b"cat" * 1000
    payload = base64.b64encode(image_bytes).decode()
    server.handler = lambda request: "ok"
    write_image_case(project, image_bytes)

    result = project.run_json()

    sent_urls = [get_image_url(request.body) for request in server.requests]
    assert sent_urls == [f"data:image/png;base64,{payload}"] * DEFAULT_RUNS
    record = json.loads(project.read_file(f"{result['run']}/a-0.json"))
    assert re.fullmatch(r"data:image/png;base64,\[digest \w+\]", get_image_url(record["request"]))
    assert not any(payload in path.read_text() for path in project.path.glob("runs/*/*"))


def test_reply_to_image_is_replayed(project, server):
    server.handler = lambda request: "ok"
    write_image_case(project, b"cat")
    run_path = project.run_json()["run"]

    result = project.run_json("--replay", run_path, env=NO_ENDPOINT_ENV)

    assert result["passed"] == DEFAULT_RUNS


@pytest.mark.parametrize(("image_bytes", "expected_reused"), [(b"cat", DEFAULT_RUNS), (b"dog", 0)])
def test_reply_to_image_is_reused_only_if_image_is_unchanged(
    project, server, image_bytes, expected_reused
):
    server.handler = lambda request: "ok"
    write_image_case(project, b"cat")
    project.run_gate()
    write_image_case(project, image_bytes)

    result = project.run_json("--reuse")

    assert result["passed"] == DEFAULT_RUNS
    assert result["reused"] == expected_reused


ADDRESS_SPACE_BYTES = 256 * MIB
OVERSIZED_FILE_BYTES = 300 * MIB


def limit_address_space():
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))


@pytest.mark.parametrize("uses_filter", [False, True], ids=["plain", "git filter"])
def test_oversized_file_in_revision_is_rejected_within_memory_limit(project, server, uses_filter):
    project.write_cases(make_case("a", None, prompt_file="big.txt", must_contain="ok"))
    project.write_cases(
        make_case("b", None, prompt_file="later.txt", must_contain="ok"), name="cases/b.jsonl"
    )
    project.write_file("cases/later.txt", "ok from the commit")
    big_path = project.write_file("cases/big.txt", "pointer")
    if uses_filter:  # as with Git LFS, the blob is small and the filter's output is large
        project.write_file(".gitattributes", "big.txt filter=expand\n")
    else:
        with big_path.open("wb") as file:
            file.truncate(OVERSIZED_FILE_BYTES)
    project.commit_all()
    project.run_git("config", "filter.expand.smudge", f"head -c {OVERSIZED_FILE_BYTES} /dev/zero")
    big_path.write_text("ok")
    project.write_file("cases/later.txt", "no")

    # git itself buffers a filter's whole output, so the limit applies only without a filter.
    set_limit = None if uses_filter else limit_address_space

    result = project.run_json("--rev", "HEAD", preexec_fn=set_limit)

    assert result["exit"] == 2
    assert "big.txt:1: the file is larger than 4 MiB" in result["error"]

    # In a baseline the oversized file is not fatal, so the files after it are read too.
    project.run_gate("--baseline", "HEAD", "--jobs", 1, preexec_fn=set_limit)

    assert "ok from the commit" in [request.prompt for request in server.requests]
