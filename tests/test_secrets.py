"""API keys are sent only to their own endpoint, and are redacted in output and stored files."""

from functools import partial
from urllib.parse import quote, unquote

import pytest

from project import API_KEY, get_statuses, make_case
from server import Response, Server, encode_response, make_completion, make_error

DEFAULT_RUNS = 3


@pytest.mark.parametrize("error_code", [None, "content_filter"])
def test_organization_id_in_error_is_redacted_in_report(project, server, error_code):
    rejection = make_error(400, "Too large for organization org-Abc123Def456", code=error_code)
    server.handler = lambda request: rejection if request.prompt == "big" else "ok"
    project.write_cases(make_case(), make_case("b", "big"))

    process = project.run_gate()

    assert "Too large" in process.stdout
    assert "Abc123" not in process.stdout


@pytest.mark.parametrize(
    "response",
    [
        f"ok {API_KEY}",
        make_error(400, f"bad {API_KEY}"),
        make_error(403, f"bad {API_KEY[:9]}****{API_KEY[-4:]}"),
        Response(400, "x" * 135 + API_KEY),
        Response(200, encode_response(API_KEY).decode().split("\n")[-1].replace("/", "\\/")),
        Response(302, "", [f"Location: /login?auth=Bearer%20{API_KEY}"]),
    ],
    ids=["reply", "error", "partly redacted", "end of long error", "JSON-escaped", "redirect"],
)
def test_key_echoed_by_server_is_redacted_in_output_and_files(project, server, response):
    server.handler = lambda request: response
    project.write_cases(make_case())

    process = project.run_gate("--show", env={"MC_API_KEY": f"{API_KEY}\r\n"})

    stored_texts = [path.read_text() for path in project.path.glob("runs/*/*")]
    assert "[key]" in process.stdout + process.stderr
    assert API_KEY[:7] not in "".join([process.stdout, process.stderr, *stored_texts])
    assert server.requests[0].headers["authorization"] == f"Bearer {API_KEY}"


@pytest.mark.parametrize("env_template", ["{}", '"{}"', "Bearer {}"])
@pytest.mark.parametrize("encode_key", [str, partial(quote, safe="")], ids=["plain", "URL-encoded"])
def test_quoted_prefixed_or_url_encoded_key_is_redacted(project, server, env_template, encode_key):
    key = "a/b+c=Zz19283746"
    server.handler = lambda request: make_error(400, f"bad {encode_key(key)}")
    project.write_cases(make_case())

    process = project.run_gate(env={"MC_API_KEY": env_template.format(key)})

    assert "bad [key]" in process.stderr


@pytest.mark.parametrize("secret", ["zq", "hunter2", "anything", "s3cr%2Bet", API_KEY])
@pytest.mark.parametrize("source", ["key", "query"])
def test_secret_of_any_length_is_redacted_outside_reply(project, server, secret, source):
    server_text = f"token {secret}, or {unquote(secret) if source == 'query' else ''}"
    responses = {
        "ok": {**make_completion("ok"), "debug": server_text, "model": server_text},
        "bad": make_error(400, server_text),
        "filtered": make_error(400, server_text, code="content_filter"),
    }
    server.handler = lambda request: responses[request.prompt]
    project.write_cases(*(make_case(name, name) for name in responses))
    env = {"MC_API_KEY": secret} if source == "key" else {"MC_BASE_URL": f"{server.url}?k={secret}"}

    process = project.run_gate("--show", env=env)

    stored_texts = [path.read_text() for path in project.path.glob("runs/*/*")]
    all_output = "".join([process.stdout, process.stderr, *stored_texts])
    assert "token [key]" in process.stdout
    assert secret not in all_output
    assert "s3cr" not in all_output  # also matches the URL-decoded secret


@pytest.mark.parametrize("key", ["anything", "lm-studio", "12345678", "stop", "x"])
def test_dummy_key_does_not_alter_replies(project, key):
    project.write_cases(make_case(prompt=f"{key} else?", must_not_contain=key))

    result = project.run_json(env={"MC_API_KEY": key})

    assert result["exit"] == 1


def read_run_files(project):
    """Return the concatenated text of every file under the runs directory of `project`."""
    return "".join(path.read_text() for path in project.path.glob("**/*.*") if "runs" in path.parts)


@pytest.mark.parametrize(
    ("secret", "substring", "make_env"),
    [
        ("llama3.1-8b", "llama", lambda url: {"MC_BASE_URL": f"{url}?deployment=llama3.1-8b"}),
        ("llama3.1-8b", "llama", lambda url: {"MC_BASE_URL": f"{url}?code=llama3.1-8b"}),
        ("lm-studio", "studio", lambda url: {"MC_API_KEY": "lm-studio"}),
        (API_KEY, "sk-", lambda url: {"MC_API_KEY": API_KEY}),
    ],
)
def test_checks_use_unredacted_reply_whether_live_or_stored(
    project, server, secret, substring, make_env
):
    server.handler = lambda request: f"I am {secret}."
    cases = [make_case(must_not_contain=substring), make_case("b", must_contain=substring)]
    project.write_cases(*cases)
    project.env.update(make_env(server.url))

    live_result = project.run_json()

    assert get_statuses(live_result) == {"a": "fail", "b": "pass"}

    for flags in (["--reuse"], ["--replay", live_result["run"]]):
        stored_result = project.run_json(*flags)

        assert stored_result["cases"] == live_result["cases"]
        assert len(server.requests) == len(cases) * DEFAULT_RUNS


def test_replay_of_redacted_reply_without_key_gives_no_verdict(project, server):
    server.handler = lambda request: API_KEY
    project.write_cases(make_case(must_not_contain="sk-"))
    run_directory = project.run_json(env={"MC_API_KEY": API_KEY})["run"]

    result = project.run_json("--replay", run_directory)

    assert result["exit"] == 2


@pytest.mark.parametrize("padding_length", [0, 65, 145, 285])
def test_key_in_prompt_is_sent_to_model_but_redacted_elsewhere(project, server, padding_length):
    """Use each nonzero `padding_length` to position the key across a truncation boundary."""
    failing_grade = '{"reason": "no", "pass": false}'
    prompt = "x" * padding_length + API_KEY
    project.env["MC_API_KEY"] = API_KEY
    project.write_cases(
        make_case("a", prompt, must_not_contain=prompt),
        make_case("b", prompt, judge=f"It has no {API_KEY}."),
        make_case("c", f'"{prompt}"', schema={"const": 1}),
        make_case("d", prompt, snapshot=True),
    )
    flag_lists = [["--update-snapshots"], ["--show"], ["--json", "--show"], ["--dry-run", "--show"]]

    with Server(lambda request: failing_grade) as judge_server:
        project.env["MC_JUDGE_BASE_URL"] = judge_server.url
        processes = [project.run_gate(*flags) for flags in flag_lists]

    output = "".join(process.stdout + process.stderr for process in processes)
    key_prefix = API_KEY[:5]
    assert "[key]" in output
    assert key_prefix not in output
    assert key_prefix not in read_run_files(project)
    assert key_prefix not in project.read_file("cases/snapshots/d.txt")
    assert key_prefix not in str(judge_server.requests)
    assert judge_server.requests
    assert all(API_KEY in request.prompt for request in server.requests)


def test_key_is_sent_only_to_url_with_same_env_prefix(project, server):
    project.write_cases(make_case())
    with Server() as openai_server:
        project.env.update(OPENAI_BASE_URL=openai_server.url, OPENAI_API_KEY="theirs")

        mc_url_result = project.run_json()

        assert mc_url_result["ok"]
        assert "authorization" not in server.requests[0].headers

        mc_key_result = project.run_json(env={"MC_BASE_URL": None, "MC_API_KEY": "ours"})

        assert not mc_key_result["ok"]
        assert not openai_server.requests

        openai_result = project.run_json(env={"MC_BASE_URL": None})

        assert openai_result["ok"]
        assert openai_server.requests[0].headers["authorization"] == "Bearer theirs"


def test_base_url_query_is_sent_but_not_stored_or_printed(project, server):
    project.write_cases(make_case())

    result = project.run_json(env={"MC_BASE_URL": f"{server.url}/?code=secret"})

    assert server.requests[0].target == "/v1/chat/completions?code=secret"
    assert "secret" not in project.read_file(f"{result['run']}/a-0.json")

    server.handler = lambda request: make_error(400, "Bad code secret-code")

    process = project.run_gate(env={"MC_BASE_URL": f"{server.url}?code=secret-code"})

    assert "secret" not in process.stdout
    assert "secret" not in process.stderr
