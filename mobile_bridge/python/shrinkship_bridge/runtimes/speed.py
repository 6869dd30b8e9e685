"""A short probe of one core's speed. DEFLATE is native code on every platform, so its timings compare."""

import math
import time
import zlib

import numpy as np

from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.runtimes.sample import sample_inputs

_PROBE = TensorSpec("probe", "uint8", (65_536,), low=0, high=15)


def measure_speed() -> float:
    """Twice the binary logarithm of the megabytes deflated in a second. A profile's speed class is this, rounded."""
    data = np.ascontiguousarray(sample_inputs(Contract((_PROBE,), ()), seed=0)[0]).tobytes()
    best = math.inf
    for _ in range(7):
        started = time.perf_counter()
        zlib.compress(data, 6)
        best = min(best, time.perf_counter() - started)
    return 2 * math.log2(len(data) / 1e6 / best)


def slowdown(speed: float, lab_speed: float) -> float:
    """How many times longer a device of `speed` should take than the machine that measured a variant."""
    return math.pow(2, (lab_speed - speed) / 2)
