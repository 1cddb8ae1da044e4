"""A project directory in which the tests and the benchmark run gate.py and git as subprocesses."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GATE_PATH = ROOT / "gate.py"
NO_ENDPOINT_ENV = {"MC_BASE_URL": None, "MC_MODEL": None}
API_KEY = "sk-test/0123456789abcdef"
MIB = 1 << 20
MEMORY_LIMIT_BYTES = 1_500_000_000


def limit_memory():
    """Limit the address space to MEMORY_LIMIT_BYTES on Linux. Pass this as `preexec_fn`."""
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


def restore_default_sigint():
    """Reset SIGINT, which a process started with nohup or & may inherit as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def make_case(case_id="a", prompt="ok", **keys):
    """Return a case with `keys`. Without `keys`, it checks that the reply contains "ok"."""
    return {"id": case_id, "prompt": prompt, **(keys or {"must_contain": "ok"})}


def make_cases(count):
    """Return `count` distinct cases that pass against a server that echoes the prompt."""
    return [make_case(f"c{index}", f"ok {index}") for index in range(count)]


class Project:
    def __init__(self, path, url=None):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        # Not copied from os.environ, to exclude the host's API keys, proxies and git config.
        self.env = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "HOME": str(self.path.parent),
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "test@example.com" for role in ("AUTHOR", "COMMITTER")},
            **({"MC_BASE_URL": url, "MC_MODEL": "m"} if url else {}),
        }

    def write_file(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read_file(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def write_cases(self, *cases, name="cases/a.jsonl"):
        return self.write_file(name, "".join(f"{json.dumps(case)}\n" for case in cases))

    def make_env(self, overrides):
        """Return `self.env` with `overrides` applied. A value of None unsets the variable."""
        merged = {**self.env, **(overrides or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def run_command(self, *command, env=None, **options):
        options = {"cwd": self.path, "stdout": subprocess.PIPE, "timeout": 120, **options}
        return subprocess.run(
            list(map(str, command)),
            env=self.make_env(env),
            stderr=subprocess.PIPE,
            encoding="utf-8",
            **options,
        )

    def run_gate(self, *flags, **options):
        process = self.run_command(sys.executable, GATE_PATH, *flags, **options)
        output = f"{process.stderr}{process.stdout}"
        assert not re.search("Traceback|internal error in gate.py", output), process
        return process

    def run_json(self, *flags, **options):
        process = self.run_gate("--json", *flags, **options)
        result = json.loads(process.stdout)
        assert result["exit"] == process.returncode
        return result

    def start_gate(self, *flags):
        return subprocess.Popen(
            [sys.executable, GATE_PATH, *map(str, flags)],
            cwd=self.path,
            env=self.env,
            preexec_fn=restore_default_sigint,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run_git(self, *arguments, **options):
        process = self.run_command("git", *arguments, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    def commit_all(self):
        if not (self.path / ".git").exists():
            self.run_git("init", "-q", "-b", "main")
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", "Edit")
        return self.run_git("rev-parse", "HEAD")

    def install_hook(self):
        """Commit copies of gate.py and the hook, add an empty remote, and install the hook."""
        shutil.copy(GATE_PATH, self.path)
        self.write_file("hooks/pre-push", (ROOT / "hooks/pre-push").read_bytes())
        self.commit_all()
        self.run_git("init", "-q", "--bare", "-b", "main", self.path.with_name("remote.git"))
        self.run_git("remote", "add", "origin", self.path.with_name("remote.git"))
        assert self.run_command("sh", "hooks/pre-push", "--install").returncode == 0

    def push_refs(self, *arguments, **options):
        return self.run_command("git", "push", "origin", *(arguments or ["HEAD"]), **options)


def get_statuses(result):
    return {case["id"]: case["status"] for case in result["cases"]}


def write_edited_cases(project, baseline_cases, current_cases):
    """Commit `baseline_cases`, then replace them with `current_cases` in the working tree.

    Both revisions also contain the same 39 passing cases.
    """
    project.write_cases(*make_cases(39), *baseline_cases)
    project.commit_all()
    project.write_cases(*make_cases(39), *current_cases)
