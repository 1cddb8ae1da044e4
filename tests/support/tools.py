"""Adds external tools to a project's PATH, or skips the test that requires them."""

import fcntl
import os
import subprocess

import pytest

from installers import CACHE, find_tool, install_tool


def require_tool(project, name):
    """Add the tool `name` to the PATH of `project`, or skip the test if it is unavailable."""
    executable = find_tool(name)
    if not executable:
        pytest.skip(f"{name} is not installed")
    project.env["PATH"] += os.pathsep + os.path.dirname(executable)


def require_prompt_ninja(project):
    """Install prompt-ninja, and put the Python 3.12 it requires first on the PATH of `project`."""
    python = install_tool("python3.12")
    if not python:
        pytest.skip("micromamba is required to install Python 3.12")
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not python.with_name("prompt-ninja").exists():
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "prompt-ninja==1.0.5"], check=True
            )
    project.env["PATH"] = f"{python.parent}{os.pathsep}{project.env['PATH']}"


def has_recent_git(project):
    """Return whether git supports --attr-source, which reads .gitattributes from a commit."""
    return project.run_command("git", "--attr-source=HEAD", "version").returncode == 0


def require_recent_git(project):
    if not has_recent_git(project):
        executable = install_tool("git") or pytest.skip("git 2.41 or later is not installed")
        project.env["PATH"] = f"{executable.parent}{os.pathsep}{project.env['PATH']}"
