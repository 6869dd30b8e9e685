"""The check that keeps input outside the contract away from native code."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.contract import Contract, TensorSpec

Array = NDArray[Any]
Engine = Callable[[list[Array]], list[Array]]


def check_inputs(contract: Contract, values: Sequence[object]) -> list[Array]:
    if len(values) != len(contract.inputs):
        names = ", ".join(spec.name for spec in contract.inputs)
        raise InputError(f"the model takes {len(contract.inputs)} input(s) ({names}), and got {len(values)}")
    return list(map(check_input, contract.inputs, values))


def check_input(spec: TensorSpec, value: object) -> Array:
    """`value` as a contiguous array that the runtime can safely take."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"input {spec.name!r} is no array ({error}); the model takes {spec}") from error
    if array.shape != spec.shape and not _allows(spec, array.shape):
        raise InputError(f"input {spec.name!r} has shape {array.shape}; the model takes {spec}")
    # Casting within a kind only: pixels given as uint8 to a float model were most likely never scaled.
    if array.dtype != spec.dtype and not _takes(spec, array):
        raise InputError(f"input {spec.name!r} is {array.dtype}; the model takes {spec}")
    # Written so that NaN fails too. On a small array, argmin takes a fifth of the time of min.
    if array.size and (
        (spec.low is not None and not array.item(array.argmin()) >= spec.low)
        or (spec.high is not None and not array.item(array.argmax()) <= spec.high)
    ):
        raise InputError(f"input {spec.name!r} runs from {array.min()} to {array.max()}; the model takes {spec}")
    return np.asarray(array, dtype=spec.dtype, order="C")


def _allows(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    return (
        spec.min_shape is not None
        and len(shape) == len(spec.shape)
        and all(low <= size <= high for low, size, high in zip(spec.min_shape, shape, spec.shape, strict=True))
    )


def _takes(spec: TensorSpec, array: Array) -> bool:
    kind = np.dtype(spec.dtype).kind
    if kind in "iu":
        return array.dtype.kind in "iu" and bool((array.astype(spec.dtype) == array).all())
    return array.dtype.kind == kind
