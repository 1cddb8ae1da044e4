"""The sample agent against a real model, which tests/with-model installs and serves."""

import os
import sys

import pytest

from project import ROOT, Project

pytestmark = [pytest.mark.model, pytest.mark.xdist_group("model")]


def test_sample_agent_passes_on_real_model(tmp_path):
    project = Project(tmp_path / "project")
    command = [sys.executable, ROOT / "cases/recipes/agent.py", "--runs", 1]

    process = project.run_command(
        ROOT / "tests/with-model", *command, env={**os.environ, "PYTHONPATH": ROOT}, timeout=900
    )

    if process.returncode == os.EX_UNAVAILABLE and not os.environ.get("CI"):
        pytest.skip("the model cannot be installed here; run `tests/with-model true` to see why")
    assert process.returncode == 0, process
    assert "(3/3)" in process.stdout
