"""Helpers shared by the tests of the pre-push hook."""

MAKE_COMMAND = "python3 make.py > cases/made.jsonl"
GENERATOR_SOURCE = """
import json, pathlib, helper
text = pathlib.Path("prompt.txt").read_text()
print(json.dumps({"id": "made", "prompt": text, "must_contain": "ok"}))
"""


def regenerate_cases(project, text):
    project.write_file("prompt.txt", text)
    assert project.run_command("sh", "-c", MAKE_COMMAND).returncode == 0
    project.commit_all()


def commit_prompt(project, text):
    project.write_file("app/my prompt.txt", text)
    return project.commit_all()


def is_blocked_by_regression(process):
    output = process.stdout + process.stderr
    return process.returncode != 0 and "REGRESSED" in output and "prompt failed" in output


def assert_hook_blocks_regression(project, edit=commit_prompt, **options):
    """Assert that the hook tests and allows a harmless edit, then blocks a regression.

    `edit(project, text)` must commit `text` as the prompt. `options` go to `push_refs`.
    """
    edit(project, "ok, better")
    process = project.push_refs(**options)
    assert process.returncode == 0, process
    assert "pass rate: 100" in process.stdout + process.stderr, process

    edit(project, "no")
    process = project.push_refs(**options)
    assert is_blocked_by_regression(process), process


def configure_hook(project, *, make=None, flags=None):
    """Write `make` to hooks/pre-push.conf and `flags` to gate.flags, each unless it is None."""
    if make is not None:
        project.write_file("hooks/pre-push.conf", f'make="{make}"\n')
    if flags is not None:
        project.write_file("gate.flags", f"{flags}\n")
