"""Front matter is not applied, so a request setting in it must also be in "params"."""

import pytest

from project import make_case

TOOLS = [{"type": "function", "function": {"name": "refund"}}]
# name: (suffix, front matter in which VALUE is edited, old value, new value, matching params)
EDITED_SETTINGS = {
    "model": (".md", "model: VALUE", "small", "large", {"model": "large"}),
    "provider prefix": (".prompt", "model: openai/VALUE", "small", "large", {"model": "large"}),
    "temperature": (".md", "temperature: VALUE", "0.2", "1.0", {"temperature": 1}),
    "config block": (".prompt", "config:\n  maxOutputTokens: VALUE", "5", "9", {"max_tokens": 9}),
    "flow style": (".prompt", "config: {seed: 1, topP: VALUE}", "0.5", "0.9", {"top_p": 0.9}),
    "quoted key": (".prompt", 'config: {"temperature": VALUE}', ".2", ".9", {"temperature": 0.9}),
    "nested parameter": (
        ".md",
        "reasoning_effort: VALUE",
        "low",
        "high",
        {"reasoning": {"effort": "high"}},
    ),
    "stop": (".prompt", "config:\n  stopSequences: VALUE", "A", "B", {"stop": ["B"]}),
    "output": (".prompt", "output:\n  format: VALUE", "text", "json", {"response_format": {}}),
    "model id": (".prompty", 'model:\n  id: "VALUE"', "small", "large", {"model": "large"}),
    "model options": (
        ".prompty",
        "model:\n  id: m\n  options:\n    temperature: VALUE",
        "0.2",
        "0.7",
        {"temperature": 0.7},
    ),
}


def write_prompt(project, suffix, front_matter, params=None):
    project.write_file(f"cases/p{suffix}", f"---\n{front_matter}\n---\nok")
    project.write_cases(
        make_case(prompt=None, prompt_file=f"p{suffix}", params=params or {}, must_contain="ok")
    )


def run_with_baseline(project):
    return project.run_json("--baseline", "HEAD", "--if-changed", "--runs", 1)


@pytest.mark.parametrize("name", EDITED_SETTINGS)
def test_edited_setting_is_rejected_until_params_match(project, name):
    suffix, front_matter, old_value, new_value, params = EDITED_SETTINGS[name]
    write_prompt(project, suffix, front_matter.replace("VALUE", old_value))
    project.commit_all()

    write_prompt(project, suffix, front_matter.replace("VALUE", new_value))
    unmatched_result = run_with_baseline(project)
    write_prompt(project, suffix, front_matter.replace("VALUE", new_value), params)
    matched_result = run_with_baseline(project)

    assert unmatched_result["exit"] == 2
    assert unmatched_result["error"].startswith(f"cases/p{suffix}:2: ")
    assert f'{new_value}", but not in the request' in unmatched_result["error"]
    assert matched_result["exit"] == 0


@pytest.mark.parametrize(
    "front_matter",
    [
        "input:\n  default:\n    temperature: VALUE",
        "inputs: {temperature: VALUE}",
        "model: other\nversion: VALUE",
        "parameters:\n- name: tone_VALUE",
        "model:\n  id: other\n  connection:\n    name: host_VALUE",
        "config:\n  seed: 1  # temperature: VALUE",
    ],
)
def test_edit_outside_request_settings_is_accepted(project, front_matter):
    write_prompt(project, ".prompt", front_matter.replace("VALUE", "20"))
    project.commit_all()
    write_prompt(project, ".prompt", front_matter.replace("VALUE", "30"))

    assert run_with_baseline(project)["exit"] == 0


def test_setting_without_baseline_only_warns(project):
    write_prompt(project, ".prompt", "temperature: 0.7")

    process = project.run_gate("--runs", 1)

    assert process.returncode == 0
    assert 'cases/p.prompt:2: "temperature" is ignored' in process.stderr


@pytest.mark.parametrize(
    "front_matter",
    ["tools: [refund]", "tools:\n- name: refund", "model:\n  parameters:\n    tools: ${file:t}"],
)
def test_tools_only_in_front_matter_are_rejected(project, front_matter):
    write_prompt(project, ".prompt", front_matter)

    assert project.run_json()["error"].startswith('cases/p.prompt:2: "tools" is not sent')


@pytest.mark.parametrize(
    ("front_matter", "params"),
    [("tools: [refund]", {"tools": TOOLS}), ("tools: []  # none", {}), ("tools: null", {})],
)
def test_tools_that_params_also_declare_are_accepted(project, front_matter, params):
    write_prompt(project, ".prompt", front_matter, params)

    assert project.run_json("--runs", 1)["exit"] == 0


@pytest.mark.parametrize(("tool_count", "expected_exit_code"), [(1, 2), (2, 0)])
def test_edited_tools_need_edited_params(project, tool_count, expected_exit_code):
    tools = [*TOOLS, {"type": "function", "function": {"name": "track"}}]
    write_prompt(project, ".prompt", "tools: [refund]", {"tools": TOOLS})
    project.commit_all()
    write_prompt(project, ".prompt", "tools: [refund, track]", {"tools": tools[:tool_count]})

    assert run_with_baseline(project)["exit"] == expected_exit_code


def test_prompt_file_that_opens_with_divider_is_sent_whole(project, server):
    text = "--- RULES ---\nBe brief.\n---\nok"
    project.write_file("cases/p.prompt", text)
    project.write_cases(make_case(prompt=None, prompt_file="p.prompt", must_contain="ok"))

    project.run_json("--runs", 1)

    assert [request.prompt for request in server.requests] == [text]
