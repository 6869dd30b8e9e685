"""Load a model file, and measure it on this machine. Devices and the compressor both measure here."""

import math
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from shrinkship_bridge import runtimes
from shrinkship_bridge.cancellation import stop_if_cancelled
from shrinkship_bridge.runtimes.inputs import Array

WARM_UP = 2
MIN_RUNS, MAX_RUNS = 20, 400
USUAL_S, CLOSE_CALL_S = 0.2, 10


@dataclass(frozen=True)
class Trial:
    engine: runtimes.Engine
    outputs: list[Array]
    peak_memory_bytes: int
    p50_ms: float
    p95_ms: float
    p95_at_most_ms: float


def run_trial(runtime: str, path: Path, inputs: list[Array], max_p95_ms: float | None = None) -> Trial:
    """Memory is what the model adds to the runtime's."""
    runtimes.start(runtime)
    process = psutil.Process()
    before, old_peak = process.memory_info().rss, _peak_resident()
    engine = runtimes.load(runtime, path)
    for _ in range(WARM_UP):
        outputs = engine(inputs)

    def timed_call() -> float:
        stop_if_cancelled()
        started = time.perf_counter()
        engine(inputs)
        return (time.perf_counter() - started) * 1000

    times = sample_times(timed_call, max_p95_ms)
    # The process's high-water mark is this model's only if it rose meanwhile.
    new_peak = _peak_resident()
    peak = new_peak if new_peak > old_peak else process.memory_info().rss
    p50, p95 = np.percentile(times, [50, 95])
    return Trial(engine, outputs, max(peak - before, 0), float(p50), float(p95), p95_at_most(times))


def sample_times(timed_call: Callable[[], float], max_p95_ms: float | None) -> list[float]:
    """A few calls settle most trials. One that is close to its budget goes on, since a few cannot tell."""
    times = [timed_call() for _ in range(MIN_RUNS)]
    while len(times) < MAX_RUNS:
        close = max_p95_ms is not None and np.median(times) <= max_p95_ms < 1.15 * p95_at_most(times)
        if sum(times) > 1000 * (CLOSE_CALL_S if close else USUAL_S):
            break
        times += [timed_call() for _ in range(MIN_RUNS)]
    return times


def p95_at_most(times: Sequence[float]) -> float:
    """What the budget is held against: the true p95 is under this about five times in six."""
    return float(np.quantile(times, min(0.95 + math.sqrt(0.95 * 0.05 / len(times)), 1)))


def _peak_resident() -> int:
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
