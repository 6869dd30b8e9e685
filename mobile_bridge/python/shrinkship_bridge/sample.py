"""The trial's sample. Its input is grown from a seed, so it costs no download and holds none of the user's data."""

import math

import numpy as np

from shrinkship_bridge.arrays import Array
from shrinkship_bridge.contract import Contract, TensorSpec
from shrinkship_bridge.manifest import Sample

KEPT_VALUES = 16


def sample_inputs(contract: Contract, seed: int) -> list[Array]:
    return [_noise(spec, seed + index) for index, spec in enumerate(contract.inputs)]


def kept_values(output: Array) -> Array:
    """The evenly spaced values of an output that a manifest keeps."""
    return output.reshape(-1)[:: max(output.size // KEPT_VALUES, 1)][:KEPT_VALUES].astype(np.float64)


def matches(sample: Sample, outputs: list[Array]) -> bool:
    return len(outputs) == len(sample.outputs) == len(sample.tolerances) and all(
        len(got) == len(expected) and bool((np.abs(got - expected) <= tolerance).all())
        for got, expected, tolerance in zip(map(kept_values, outputs), sample.outputs, sample.tolerances, strict=True)
    )


def _noise(spec: TensorSpec, seed: int) -> Array:
    """MurmurHash3's 32-bit finaliser over a counter, spread across the input's range."""
    bits = np.arange(math.prod(spec.shape), dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    low = spec.low if spec.low is not None else 0.0 if spec.high is None else spec.high - 1
    high = spec.high if spec.high is not None else low + 1
    share = bits / 2**32
    values = low + share * (high - low) if spec.dtype.startswith("float") else np.floor(low + share * (high - low + 1))
    return values.astype(spec.dtype).reshape(spec.shape)
