"""Load a model file, and measure it on this machine. Devices and the compressor both measure here."""

import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from shrinkship_bridge import engines
from shrinkship_bridge.contract import Array

WARM_UP = 2
MIN_RUNS, MAX_RUNS = 20, 400


@dataclass(frozen=True)
class Trial:
    engine: engines.Engine
    outputs: list[Array]
    peak_memory_bytes: int
    p50_ms: float
    p95_ms: float


def run_trial(runtime: str, path: Path, inputs: list[Array], seconds: float = 0.2) -> Trial:
    """Time at least `MIN_RUNS` calls, and more for up to `seconds`. Memory is what the model adds to the runtime's."""
    engines.start(runtime)
    process = psutil.Process()
    before, old_peak = process.memory_info().rss, _peak_resident()
    engine = engines.load(runtime, path)
    for _ in range(WARM_UP):
        outputs = engine(inputs)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < MIN_RUNS or (len(times) < MAX_RUNS and time.perf_counter() < deadline):
        started = time.perf_counter()
        engine(inputs)
        times.append((time.perf_counter() - started) * 1000)
    # The process's high-water mark is this model's only if it rose meanwhile.
    new_peak = _peak_resident()
    peak = new_peak if new_peak > old_peak else process.memory_info().rss
    p50, p95 = np.percentile(times, [50, 95])
    return Trial(engine, outputs, max(peak - before, 0), float(p50), float(p95))


def _peak_resident() -> int:
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
