"""Measure a subprocess: its wall time, its peak memory and the requests that it sends."""

import os
import sys
import venv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from project import GATE_PATH

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gate"
# A child inherits its parent's peak RSS, so a small intermediate process spawns the command.
LAUNCHER_SOURCE = """
import os, sys, time
discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start_time = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=discard_stdout)
_, status, usage = os.wait4(pid, 0)
peak_mib = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
print(time.perf_counter() - start_time, peak_mib, os.waitstatus_to_exitcode(status))
"""


class BenchmarkResult(NamedTuple):
    """One row of the benchmark's table."""

    workload: str
    measured: str
    target: str  # empty if the workload has no numeric target
    is_met: bool


class Measurement(NamedTuple):
    """One execution of a command. `seconds` is the first field, so measurements sort by time."""

    seconds: float
    peak_mib: float
    exit_code: int
    served_count: int
    rate_limited_count: int

    def __str__(self):
        text = f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB, {self.served_count} calls"
        if self.rate_limited_count:
            text += f", {self.rate_limited_count} rate-limited"
        if self.exit_code:
            text += f", exit {self.exit_code}"
        return text


@cache
def get_python_path():
    """Return the interpreter of an empty virtual environment, creating it on first use.

    As in the peer's environment, no site-wide startup hook runs there.
    """
    if not (CACHE_DIRECTORY / "bare/bin/python").exists():
        venv.create(CACHE_DIRECTORY / "bare", symlinks=True, clear=True)
    return CACHE_DIRECTORY / "bare/bin/python"


def make_gate_command(*flags):
    return [get_python_path(), GATE_PATH, *flags]


def measure_command(project, server, command, env=None):
    """Run `command` in `project` and return its Measurement, counting requests to `server`."""
    server.requests, server.rejections = [], []
    launcher = [sys.executable, "-S", "-c", LAUNCHER_SOURCE]
    process = project.run_command(*launcher, *command, env=env, timeout=600)
    seconds, peak_mib, exit_code = process.stdout.split()
    return Measurement(
        seconds=float(seconds),
        peak_mib=float(peak_mib),
        exit_code=int(exit_code),
        served_count=len(server.requests) - len(server.rejections),
        rate_limited_count=len(server.rejections),
    )


def measure_medians(repeat_count, *measure_functions):
    """Call each of `measure_functions` `repeat_count` times, and return the median of each.

    The calls are interleaved, so that a load spike affects all functions equally.
    """
    rounds = [[measure() for measure in measure_functions] for _ in range(repeat_count)]
    return [sorted(measurements)[repeat_count // 2] for measurements in zip(*rounds)]
