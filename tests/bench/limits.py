"""Compare a test session's duration with the lower bound that an endpoint's limit imposes."""

import math
import random
import threading
from functools import partial
from typing import Callable, NamedTuple, Optional

from bench.measure import BenchmarkResult, make_gate_command, measure_command, measure_medians
from project import Project, make_cases
from server import Server, limit_concurrency, limit_rate, make_error, respond_after_delay


class Workload(NamedTuple):
    make_handler: Callable
    lower_bound_seconds: float
    max_ratio: float  # of the duration to lower_bound_seconds
    max_rate_limited_count: Optional[int] = None


WORKLOADS = {
    "8 in flight, 0.5 s per call": Workload(
        partial(limit_concurrency, 8, respond_after_delay(0.5)),
        lower_bound_seconds=7.5,
        max_ratio=1.15,
        max_rate_limited_count=45,
    ),
    "8 in flight, 0.5 s per call, rejected with 503": Workload(
        partial(limit_concurrency, 8, respond_after_delay(0.5), make_error(503)),
        lower_bound_seconds=7.5,
        max_ratio=1.15,
        max_rate_limited_count=45,
    ),
    "10 per second, 0.5 s per call": Workload(
        partial(limit_rate, 10, 1, respond_after_delay(0.5)),
        lower_bound_seconds=12,
        max_ratio=1.3,
        max_rate_limited_count=100,
    ),
    "10 per second, 0.05 s per call": Workload(
        partial(limit_rate, 10, 1, respond_after_delay(0.05)),
        lower_bound_seconds=12,
        max_ratio=1.3,
        max_rate_limited_count=100,
    ),
    "20 per minute, including rate-limited attempts (clock x10)": Workload(
        partial(limit_rate, 20, 6, respond_after_delay(0.1), count_rejections=True),
        lower_bound_seconds=30,
        max_ratio=1.8,
    ),
}


def make_random_error_handler(status, probability, seed=0):
    """Return a handler that responds with `status` with `probability`, or else after 0.5 s."""
    rng = random.Random(seed)
    return lambda request: (
        make_error(status) if rng.random() < probability else respond_after_delay(0.5)(request)
    )


def make_per_minute_handler(max_requests):
    """Return a handler with a sliding window of 60 s, whose 429 has an accurate Retry-After."""
    accepted_times, lock = [], threading.Lock()

    def handle_request(request):
        with lock:
            recent_times = [time for time in accepted_times if time > request.time - 60]
            if len(recent_times) >= max_requests:
                delay = math.ceil(recent_times[0] + 60 - request.time)
                return make_error(429, headers=[f"Retry-After: {delay}"])
            accepted_times.append(request.time)
        return respond_after_delay(0.5)(request)

    return handle_request


def make_initial_429_handler(server, seconds):
    """Return a handler that responds with 429 for `seconds` after the first request."""
    return lambda request: (
        make_error(429) if request.time < server.requests[0].time + seconds else "ok"
    )


def run_benchmarks(directory):
    with Server() as server:
        project = Project(directory / "project", server.url)

        def measure_session(make_handler):
            server.handler = make_handler()
            return measure_command(project, server, make_gate_command())

        project.write_cases(*make_cases(40))
        for name, workload in WORKLOADS.items():
            (median,) = measure_medians(3, partial(measure_session, workload.make_handler))
            ratio = median.seconds / workload.lower_bound_seconds
            target = f"{workload.max_ratio}x"
            is_met = median.seconds <= workload.lower_bound_seconds * workload.max_ratio
            if workload.max_rate_limited_count:
                target += f", {workload.max_rate_limited_count} rate-limited"
                is_met = is_met and median.rate_limited_count <= workload.max_rate_limited_count
            yield BenchmarkResult(
                workload=name,
                measured=f"**{ratio:.2f}x the lower bound**: {median}",
                target=target,
                is_met=is_met and median.exit_code == 0,
            )

        measurement = measure_session(partial(make_initial_429_handler, server, 30))
        yield BenchmarkResult(
            workload="all attempts rate-limited for the first 30 s",
            measured=f"**{measurement.seconds / 30:.2f}x the lower bound**: {measurement}",
            target="",
            is_met=measurement.exit_code == 0,
        )

        unlimited = measure_session(partial(make_random_error_handler, 503, 0))
        slowest = max(
            measure_session(partial(make_random_error_handler, 503, 0.3, seed)) for seed in range(3)
        )
        ratio = slowest.seconds / unlimited.seconds
        yield BenchmarkResult(
            workload="40 x 3, 30% of attempts rejected with 503, slowest of 3 seeds",
            measured=f"**{ratio:.2f}x the time with no limit**: {slowest}",
            target="6x",
            is_met=ratio <= 6 and slowest.exit_code == 0,
        )

        project.write_cases(*make_cases(12))
        measurement = measure_session(partial(make_per_minute_handler, 20))
        yield BenchmarkResult(
            workload="12 x 3, 20 per minute, with Retry-After",
            measured=f"**{measurement.seconds / 60:.2f}x the lower bound**: {measurement}",
            target="5 rate-limited",
            is_met=measurement.rate_limited_count <= 5 and measurement.exit_code == 0,
        )

        project.write_cases(*make_cases(300))
        unlimited, rate_limited = measure_medians(
            3,
            partial(measure_session, partial(make_random_error_handler, 429, 0)),
            partial(measure_session, partial(make_random_error_handler, 429, 0.1)),
        )
        ratio = rate_limited.seconds / unlimited.seconds
        yield BenchmarkResult(
            workload="300 x 3, 10% of attempts rate-limited",
            measured=f"**{ratio:.2f}x the time with no limit**: {rate_limited}",
            target="2.5x",
            is_met=ratio <= 2.5 and rate_limited.exit_code == 0,
        )
