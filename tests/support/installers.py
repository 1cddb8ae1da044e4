"""Finds external tools, and installs a missing one in the user's cache directory."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gate" / "tools"
CONDA = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", "{}"]
INSTALLERS = {  # tool name: (install command, subdirectory that contains the executable)
    "actionlint": ([*CONDA, "actionlint=1.7.12"], "bin"),
    "git": ([*CONDA, "git>=2.41"], "bin"),
    "git-lfs": ([*CONDA, "git-lfs=3.7.1"], "bin"),
    "ollama": ([*CONDA, "ollama=0.24.0=cpu*"], "bin"),
    "python3.12": ([*CONDA, "python=3.12", "pip"], "bin"),
    "shellcheck": ([*CONDA, "shellcheck=0.11.0"], "bin"),
    "zsh": ([*CONDA, "zsh"], "bin"),
    "husky": (["npm", "install", "--silent", "--prefix", "{}", "husky@9.1.7"], "node_modules/.bin"),
}


def find_tool(name):
    """Return the path of the tool `name`, installing it if needed, or None if unavailable."""
    if name not in INSTALLERS or shutil.which(name):
        return shutil.which(name)
    return install_tool(name)


def install_tool(name):
    """Install `name` in CACHE once, and return its path, or None if its installer is missing."""
    command, bin_directory = INSTALLERS[name]
    executable = CACHE / name / bin_directory / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not executable.exists() and shutil.which(command[0]):
            subprocess.run([part.format(CACHE / name) for part in command], check=True)
    return executable if executable.exists() else None
