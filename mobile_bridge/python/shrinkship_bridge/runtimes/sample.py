"""The trial's sample. Its inputs are generated from seeds, so they cost no download and hold no user data."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.manifest import Bound, Probe, Sample
from shrinkship_bridge.runtimes.inputs import Array

KEPT_VALUES = 16

Ranges = Sequence[tuple[float, float] | None]


def sample_inputs(contract: Contract, seed: int) -> list[Array]:
    return probe_inputs(contract, Probe(seed, 1), ())


def probe_inputs(contract: Contract, probe: Probe, ranges: Ranges) -> list[Array]:
    return [
        _noise(replace(spec, low=span[0], high=span[1]), probe.seed + index, probe.run)
        if index < len(ranges) and (span := ranges[index])
        else _noise(spec, probe.seed + index, 1)
        for index, spec in enumerate(contract.inputs)
    ]


def kept_values(output: Array) -> Array:
    """The evenly spaced values of an output that a manifest keeps."""
    return output.reshape(-1)[:: max(output.size // KEPT_VALUES, 1)][:KEPT_VALUES].astype(np.float64)


def passes(sample: Sample, contract: Contract, outputs: list[Array], run: Callable[[list[Array]], list[Array]]) -> bool:
    """Whether a model that gave `outputs` for the sample's seed is correct. `run` calls it on each probe."""
    return matches(sample, outputs, (run(probe_inputs(contract, each, sample.ranges)) for each in sample.probes))


def matches(sample: Sample, outputs: list[Array], probed: Iterable[list[Array]] = ()) -> bool:
    """`outputs` are for the sample's seed. Those for its probes are read one call at a time, as they may be large."""
    if not len(outputs) == len(sample.outputs) == len(sample.tolerances) or not all(
        len(got) == len(expected) and bool((np.abs(got - expected) <= tolerance).all())
        for got, expected, tolerance in zip(map(kept_values, outputs), sample.outputs, sample.tolerances, strict=True)
    ):
        return False
    allowed = [check.misses for check in sample.checks]
    for call, given in enumerate(itertools.chain([outputs], probed)):
        for place, check in enumerate(sample.checks):
            allowed[place] -= sum(not _holds(each, given, check.output) for each in check.bounds if each.call == call)
    return all(left >= 0 for left in allowed)


def _holds(bound: Bound, outputs: list[Array], output: int) -> bool:
    return (
        output < len(outputs)
        and bound.index < outputs[output].size
        and bound.low <= outputs[output].item(bound.index) <= bound.high
    )


def _noise(spec: TensorSpec, seed: int, run: int) -> Array:
    """MurmurHash3's 32-bit finaliser over a counter, spread across the input's range."""
    bits = np.arange(math.prod(spec.shape), dtype=np.uint32) // np.uint32(run) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    low = spec.low if spec.low is not None else 0.0 if spec.high is None else spec.high - 1
    high = spec.high if spec.high is not None else low + 1
    share = bits / 2**32
    values = low + share * (high - low) if spec.dtype.startswith("float") else np.floor(low + share * (high - low + 1))
    return values.astype(spec.dtype).reshape(spec.shape)
