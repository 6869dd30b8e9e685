"""Split a file into tensors, the container around them, and the hashes of tensors that the container spells out."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shrinkship_bridge.patch import MAX_BLOCK, Bytes
from shrinkship_registry.delta.readers import read_tensors
from shrinkship_registry.delta.tensor import Tensor

# A smaller tensor costs less as part of the container, unless it has a stamp that the patch can then leave out.
_MIN_TENSOR = 32
_HEX_DIGEST = re.compile(rb"[0-9a-f]{64}")


@dataclass(frozen=True)
class Layout:
    """A file, divided into tensors and gaps. A stamp is a tensor's SHA-256 in hex, which a decoder can compute."""

    data: Bytes
    tensors: list[Tensor]
    """In file order, and disjoint."""
    gaps: list[range]
    """The bytes before each tensor, and after the last."""
    stamps: dict[Tensor, list[int]]
    """The earlier places at which the file holds a tensor's SHA-256 in hex."""

    def of(self, tensor: Tensor) -> Bytes:
        return self.data[tensor.offset : tensor.end]


def read_layout(data: bytes) -> Layout:
    tensors = _disjoint(read_tensors(data), len(data))
    stamps = _stamps(data, tensors)
    tensors = [tensor for tensor in tensors if tensor.size >= _MIN_TENSOR or tensor in stamps]
    return Layout(np.frombuffer(data, np.uint8), tensors, _gaps(tensors, len(data)), stamps)


def _disjoint(tensors: list[Tensor], size: int) -> list[Tensor]:
    """The tensors that lie inside the file and do not overlap, in file order. Of overlapping ones, the first stays."""
    kept: list[Tensor] = []
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        inside = (kept[-1].end if kept else 0) <= tensor.offset < tensor.end <= size
        if inside and tensor.size % tensor.width == 0:
            kept.append(tensor._replace(rows=max(tensor.rows, 1)))
    return kept


def _gaps(tensors: list[Tensor], size: int) -> list[range]:
    starts, stops = [0, *(tensor.end for tensor in tensors)], [*(tensor.offset for tensor in tensors), size]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]


def _stamps(data: bytes, tensors: list[Tensor]) -> dict[Tensor, list[int]]:
    places: dict[bytes, list[int]] = defaultdict(list)
    stamps = {}
    for gap, tensor in zip(_gaps(tensors, len(data)), tensors, strict=False):
        for match in _HEX_DIGEST.finditer(data, gap.start, gap.stop):
            places[match[0]].append(match.start())
        if places and tensor.size <= MAX_BLOCK:
            digest = hashlib.sha256(data[tensor.offset : tensor.end]).hexdigest().encode()
            if digest in places:
                stamps[tensor] = places.pop(digest)
    return stamps
