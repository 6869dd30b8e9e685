"""Choose what a tensor might be predicted from: its counterpart in the base, or a twin earlier in the target."""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shrinkship_bridge.patch import BASE, OUTPUT, SWAPPED, Bytes, swap_nibbles
from shrinkship_registry.delta.layout import Layout
from shrinkship_registry.delta.tensor import Tensor

_MAX_CANDIDATES = 64
# A file of countless tiny tensors gets fewer candidates for each, or a few megabytes would take many minutes.
_ALL_CANDIDATES = 1 << 16
_SAMPLE = 1024


class Source(NamedTuple):
    kind: int
    offset: int
    data: Bytes
    """As it lies in its file; it may be shorter or longer than the tensor."""

    def prediction(self, start: int, stop: int) -> Bytes:
        part = self.data[start:stop]
        return swap_nibbles(part) if self.kind == SWAPPED else part


def _shape(tensor: Tensor) -> Hashable:
    return tensor.width, tensor.floating, tensor.rows, tensor.size


def _row(tensor: Tensor) -> Hashable:
    """The type and length of a tensor's rows, which stay the same when a vocabulary or a list of classes grows."""
    return tensor.width, tensor.floating, tensor.size // tensor.rows


def _distance(data: Bytes, source: Source, width: int) -> float:
    """Roughly the bits in each number's difference, over a sample."""
    word, count = f"<i{width}", min(len(data), len(source.data)) // width
    # An odd step does not keep to one column of a matrix whose rows are a power of two long.
    sample = slice(0, count, count // _SAMPLE | 1)
    predicted = source.data.view(word)[sample]
    if source.kind == SWAPPED:
        predicted = swap_nibbles(predicted.view(np.uint8)).view(word)
    return float(np.frexp(data.view(word)[sample] - predicted)[1].mean())


def pair_tensors(base: Layout, target: Layout) -> dict[Tensor, list[Source]]:
    """For each target tensor, the likeliest source in the base and the likeliest in the target, if there are any.

    Names cannot pair tensors, since they are hashes. Type and shape narrow the choice, the values decide, and
    the order in the file breaks ties, so that added and removed layers do no harm.
    """
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in base.tensors:
        groups[_shape(tensor)].append(tensor)
        groups[_row(tensor)].append(tensor)
    earlier: dict[Hashable, list[Tensor]] = defaultdict(list)
    pairs, most = {}, min(_MAX_CANDIDATES, _ALL_CANDIDATES // (len(target.tensors) + 1) + 1)
    for tensor in target.tensors:
        twins = earlier[_shape(tensor)]
        alike = groups[_shape(tensor)] or groups[_row(tensor)]
        rank = min(len(twins), len(alike))
        window = range(max(rank - most, 0), min(rank + most, len(alike)))
        nearest = [alike[index] for _, index in heapq.nsmallest(most, ((abs(i - rank), i) for i in window))]
        # Runtimes disagree on which half of a byte holds the first int4, so tied copies can differ in just that.
        kinds = (OUTPUT, SWAPPED) if tensor.width == 1 else (OUTPUT,)
        choices = (
            [Source(BASE, other.offset, base.of(other)) for other in nearest],
            [Source(kind, twin.offset, target.of(twin)) for twin in twins[-most:] for kind in kinds],
        )
        pairs[tensor] = [_closest(target.of(tensor), sources, tensor.width) for sources in choices if sources]
        twins.append(tensor)
    return pairs


def _closest(data: Bytes, sources: list[Source], width: int) -> Source:
    return min(sources, key=lambda source: _distance(data, source, width))
