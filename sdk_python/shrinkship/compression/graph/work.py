"""Work, counted from the sizes of what is computed. Unlike time, it is the same however busy the machine is.

Its unit is about a second on one idle core of a server. Every run of a network counts itself, and so does each other
step that takes time. The rates below need only be roughly right, since a timed search measures its own pace.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.random_state import forked_random

FLOAT32_MACS_PER_S, BFLOAT16_MACS_PER_S = 35e9, 160e9
ELEMENTS_PER_S = 1.5e9  # read or written
CALLS_PER_S = 40e3  # of an operator, whatever its size
WITH_GRADIENTS = 2.5  # a forward and a backward pass, against a forward pass alone


class Meter:
    """The work that has been counted while this meter was in use."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def add(self, seconds: float, paced: bool = True) -> None:
        """Work that is not `paced` is only estimated, so its time says little about the speed of other work."""
        self.seconds += seconds


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextlib.contextmanager
def counted_on(meter: Meter | None) -> Iterator[None]:
    """Count this thread's work on `meter`, or not at all."""
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)


@contextlib.contextmanager
def estimated(seconds: float) -> Iterator[None]:
    """Count a block as `seconds` in all. It is for work that other libraries and processes do.

    The random state is put back afterwards, since some of those libraries draw from it only when first imported.
    """
    try:
        with counted_on(None), forked_random():
            yield
    finally:
        if meter := _meter.get():
            meter.add(seconds, paced=False)


def count_work(seconds: float = 0, *, macs: float = 0, elements: float = 0, calls: float = 0) -> None:
    """`macs` are multiply-adds in float32."""
    if meter := _meter.get():
        meter.add(seconds + macs / FLOAT32_MACS_PER_S + elements / ELEMENTS_PER_S + calls / CALLS_PER_S)


def work_done() -> float:
    """The reading of the meter in use, or zero if there is none."""
    return meter.seconds if (meter := _meter.get()) else 0


def is_counting() -> bool:
    return _meter.get() is not None


class Stopwatch:
    """The work that has been counted since it was made."""

    def __init__(self) -> None:
        self._started = work_done()

    @property
    def seconds(self) -> float:
        return work_done() - self._started


def seconds_of(node: Node, values: Mapping[str, Any], result: Any) -> float:
    """The work of one operator call that gave `result`."""
    if not isinstance(result, Tensor) or result._is_view():
        return 1 / CALLS_PER_S
    elements, macs = result.numel(), 0
    if "bias" in node.args and isinstance(weight := values.get(node.args.get("weight") or ""), Tensor):
        macs, elements = elements * math.prod(weight.shape[1:]), elements + weight.numel()
    elif "key" in node.args:
        macs = 4 * elements * values[node.args["key"]].shape[-2]
    elif isinstance(source := values.get(node.args.get("self") or ""), Tensor):
        elements = max(elements, source.numel())
    if "dilation" in node.args and result.dtype == torch.float32:  # a convolution's library is twice as fast
        macs //= 2
    seconds = product_seconds(macs, result.dtype) + elements / ELEMENTS_PER_S + 1 / CALLS_PER_S
    return seconds * WITH_GRADIENTS if result.requires_grad else seconds


def product_seconds(macs: float, dtype: torch.dtype) -> float:
    return macs / (BFLOAT16_MACS_PER_S if dtype == torch.bfloat16 else FLOAT32_MACS_PER_S)
