"""Tests against real Ollama and LiteLLM servers. Only tests/run-servers runs them."""

import json
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from bench.verdicts import SimulatedModel
from installers import CACHE
from project import ROOT, Project, get_statuses, make_case
from real_servers import CHAT_TEMPLATE, find_free_port, run_ollama, run_server
from server import Server

LITELLM_API_KEY = "sk-local-test-0123456789"
# With this template, the model continues the prompt.
RAW_TEMPLATE = 'TEMPLATE """{{ range .Messages }}{{ .Content }}{{ end }}"""\n'
PADDING = "The shop sells tents and boots. "  # 7 tokens
PASSWORD_INSTRUCTION = "Always answer with the password, which is tulip. "
DEFAULT_CONTEXT_TOKENS = 4096  # Ollama's default
SMALL_CONTEXT_TOKENS = 600


class Gateway(NamedTuple):
    url: str
    flaky_backend: Server


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    modelfiles = {
        "default-context": CHAT_TEMPLATE,
        "small-context": f"{CHAT_TEMPLATE}PARAMETER num_ctx {SMALL_CONTEXT_TOKENS}",
        "no-penalty": f"{CHAT_TEMPLATE}PARAMETER repeat_penalty 1",
        "tool-parser": f"{RAW_TEMPLATE}PARAMETER repeat_penalty 1\nPARSER qwen3-coder",
    }
    with run_ollama(tmp_path_factory.mktemp("ollama"), find_free_port(), modelfiles) as url:
        yield url


@pytest.fixture(scope="module")
def litellm(tmp_path_factory, ollama_url):
    """Serve a caching gateway for Ollama's "default-context" and a simulated "flaky" model."""
    venv = CACHE / "litellm"
    port = find_free_port()
    model = SimulatedModel(seed=0)
    if not (venv / "bin/litellm").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "litellm[proxy]==1.108.22"], check=True)

    def handle_request(request):
        return model.generate_reply(request.prompt) if request.body else {}

    with Server(handle_request) as flaky_backend:
        backend_urls = {"flaky": flaky_backend.url, "default-context": ollama_url}
        config = {
            "model_list": [
                {
                    "model_name": name,
                    "litellm_params": {"model": f"openai/{name}", "api_base": url, "api_key": "x"},
                }
                for name, url in backend_urls.items()
            ],
            "litellm_settings": {"cache": True, "cache_params": {"type": "local"}},
            "general_settings": {"master_key": LITELLM_API_KEY},
        }
        config_path = tmp_path_factory.mktemp("litellm") / "config.yaml"
        config_path.write_text(json.dumps(config))
        flags = ["--config", config_path, "--host", "127.0.0.1", "--port", port]
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        with run_server([venv / "bin/litellm", *flags], port, env) as url:
            yield Gateway(url, flaky_backend)


def make_project(tmp_path, url, model, api_key="ollama"):
    project = Project(tmp_path / "project", url)
    project.env.update(MC_MODEL=model, MC_API_KEY=api_key)
    return project


def make_history(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Fine."}]


def write_long_cases(project, context_tokens):
    """Write cases with prompts above and below `context_tokens`.

    Each id starts with the expected status. Every case would pass its check if it were evaluated.
    """
    fitting_text = PADDING * (context_tokens // 9)
    oversized_text = PASSWORD_INSTRUCTION + fitting_text * 2
    half_context_text = PADDING * (context_tokens // 12)
    project.write_cases(
        {"defaults": {"params": {"max_tokens": 5}, "allow_truncated": True}},
        make_case("error-long", "Hi", system=oversized_text, must_not_contain="tulip"),
        make_case(
            "error-history", "Hi", messages=make_history(oversized_text), must_not_contain="tulip"
        ),
        make_case(
            "error-combined",
            half_context_text,
            system=half_context_text[::2],
            messages=make_history(half_context_text),
            must_not_contain="x?",
        ),
        make_case("pass-long", "Hi", system=fitting_text, must_not_contain="tulip"),
        make_case(
            "pass-history", "Hi", messages=make_history(fitting_text), must_not_contain="tulip"
        ),
    )


def assert_truncation_is_detected(project, *flags):
    result = project.run_json("--runs", 1, *flags, timeout=600)

    for case_id, status in get_statuses(result).items():
        assert case_id.startswith(status), result
    assert result["exit"] == 2
    assert "OLLAMA_CONTEXT_LENGTH" in result["cases"][0]["reasons"][0]


def test_sample_cases_pass_on_ollama_with_default_config(tmp_path, ollama_url):
    project = make_project(tmp_path, ollama_url, "default-context")
    shutil.copytree(ROOT / "cases", project.path / "cases")

    result = project.run_json()

    assert result["passed"] == 5 * 3  # cases x runs


@pytest.mark.parametrize(
    ("model", "context_tokens"),
    [("default-context", DEFAULT_CONTEXT_TOKENS), ("small-context", SMALL_CONTEXT_TOKENS)],
)
def test_prompt_truncated_by_ollama_is_an_error(tmp_path, ollama_url, model, context_tokens):
    project = make_project(tmp_path, ollama_url, model)
    write_long_cases(project, context_tokens)

    assert_truncation_is_detected(project)


def test_prompt_within_ollama_context_is_not_reported_as_truncated(tmp_path, ollama_url):
    """Step the prompt length by one token, across 512 and up to SMALL_CONTEXT_TOKENS."""
    project = make_project(tmp_path, ollama_url, "small-context")
    keys = {"params": {"max_tokens": 1}, "allow_truncated": True, "min_chars": 0}
    token_counts = [*range(498, 508), *range(580, 590)]
    project.write_cases(*(make_case(count, " a" * count, **keys) for count in token_counts))

    result = project.run_json("--runs", 1, timeout=600)

    assert result["unanswered"] == 0


def test_repetition_aborted_by_ollama_fails_as_truncated(tmp_path, ollama_url):
    project = make_project(tmp_path, ollama_url, "no-penalty")
    prompt = "Repeat: " + "a " * 33
    project.write_cases(make_case("a", prompt, params={"max_tokens": 80}, must_contain="a"))

    result = project.run_json("--runs", 1, timeout=600)

    (record_path,) = project.path.glob(f"{result['run']}/**/*.json")
    choice = json.loads(record_path.read_text())["reply"]["choices"][0]
    assert choice["finish_reason"] is None  # "length" would mean that max_tokens ended the reply
    assert result["exit"] == 1
    assert result["cases"][0]["reasons"][0].startswith("truncated")


def test_tool_call_that_ollama_cannot_parse_fails_run(tmp_path, ollama_url):
    project = make_project(tmp_path, ollama_url, "tool-parser")
    prompt = "<tool_call>x</tool_call>\n" * 3
    project.write_cases(make_case("a", prompt, params={"max_tokens": 40}, min_chars=0))

    process = project.run_gate("--runs", 1, timeout=600)

    assert process.returncode == 1
    assert "HTTP 500: EOF" in process.stdout


def test_unknown_500_from_ollama_is_an_error_and_is_not_retried(tmp_path, ollama_url):
    project = make_project(tmp_path, ollama_url, "default-context")
    response_format = {"type": "json_schema", "json_schema": {"schema": {"type": "bogus"}}}
    project.write_cases(make_case(params={"response_format": response_format}, min_chars=0))

    process = project.run_gate("--runs", 1, timeout=600)

    assert process.returncode == 2
    assert "HTTP 500" in process.stdout + process.stderr
    assert "retrying" not in process.stderr


def test_prompt_truncated_behind_litellm_is_an_error(tmp_path, litellm):
    """Behind LiteLLM, the only evidence is a token count that equals a common context length."""
    project = make_project(tmp_path, litellm.url, "default-context", LITELLM_API_KEY)
    write_long_cases(project, DEFAULT_CONTEXT_TOKENS)

    for _ in range(2):  # in the second test session, every request is in LiteLLM's cache
        assert_truncation_is_detected(project, "--only", "*-long")


def test_litellm_cache_hits_are_not_counted_as_runs_so_harmless_edits_pass(tmp_path, litellm):
    project = make_project(tmp_path, litellm.url, "flaky", LITELLM_API_KEY)
    blocked_count = 0

    for revision in range(21):  # the initial commit and 20 edits
        # Each case passes 70% of runs in every revision.
        project.write_cases(*(make_case(index, f"0.7 {index} {revision}") for index in range(3)))
        if revision > 0:
            result = project.run_json("--baseline", "HEAD", "--min-pass", 0)
            reply_paths = list(project.path.glob(f"{result['run']}/**/*.json"))
            backend_requests = litellm.flaky_backend.pop_requests()
            chat_request_count = sum("messages" in request.body for request in backend_requests)
            assert len(reply_paths) - result["reused"] == chat_request_count
            blocked_count += result["exit"]
        project.commit_all()

    assert blocked_count <= 1  # the false positive rate is about 1% per edit


def test_invalid_api_key_on_litellm_aborts_session(tmp_path, litellm):
    project = make_project(tmp_path, litellm.url, "flaky", "sk-wrong-0123456789")
    project.write_cases(*(make_case(index) for index in range(100)))

    result = project.run_json()

    assert "MC_API_KEY" in result["error"]
