"""Match the bytes outside tensors (all of a file that is not a model) with the base's, by HDiffPatch."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import hdiffpatch
import numpy as np

from shrinkship_bridge.patch import HEX_DIGEST, Bytes
from shrinkship_registry.delta.layout import Layout

_MIN_MATCH = 16


class Match(NamedTuple):
    """Bytes of the target that are mostly the same as those at `source` in the base."""

    offset: int
    source: int
    size: int


class Container:
    """A file's gaps end to end, less those that are only padding, and with zeros where stamps will go."""

    def __init__(self, layout: Layout) -> None:
        self._spans = [gap for gap in layout.gaps if layout.data[gap.start : gap.stop].any()]
        self._starts = list(accumulate(map(len, self._spans), initial=0))
        self._offsets = [span.start for span in self._spans]
        self.data = np.concatenate([layout.data[:0], *(layout.data[span.start : span.stop] for span in self._spans)])
        self._stamped = np.zeros(len(self.data), np.bool_)
        for places in layout.stamps.values():
            for place in places:
                self._stamped[self._slice(place, HEX_DIGEST)] = True
        self.data[self._stamped] = 0

    def _slice(self, offset: int, size: int) -> slice:
        index = bisect_right(self._offsets, offset) - 1
        start = self._starts[index] + offset - self._offsets[index]
        return slice(start, start + size)

    def locate(self, position: int) -> range:
        """The bytes of the file from a position in `data` to the end of its gap."""
        index = bisect_right(self._starts, position) - 1
        return self._spans[index][position - self._starts[index] :]

    def residual(self, offset: int, prediction: Bytes) -> Bytes:
        """What to add to `prediction` for the file's bytes at `offset`. A stamp will overwrite its place anyway."""
        part = self._slice(offset, len(prediction))
        return np.where(self._stamped[part], np.uint8(0), self.data[part] - prediction)


def match_bytes(base: Container, target: Container) -> Iterator[Match]:
    """Matches by their offsets in the files, in the target's order. None crosses the edge of a gap."""
    for position, source, size in _similar_runs(base.data, target.data):
        done = 0
        while done < size:
            here, there = target.locate(position + done), base.locate(source + done)
            step = min(size - done, len(here), len(there))
            if step >= _MIN_MATCH:
                yield Match(here.start, there.start, step)
            done += step


def _similar_runs(base: Bytes, target: Bytes) -> Iterator[Match]:
    """The "covers" of an uncompressed HDiffPatch diff, each of which counts from the end of the one before."""
    if not len(base) or not len(target):
        return
    diff = io.BytesIO(hdiffpatch.diff(base.tobytes(), target.tobytes(), validate=False))
    diff.seek(len(b"HDIFF13&\0"))
    # The header: the sizes of both files, the count of covers, and two lengths for each of four sections.
    count = [_number(diff) for _ in range(11)][2]
    position = source = 0
    for _ in range(count):
        source += _number(diff, signed=True)
        position += _number(diff)
        size = _number(diff)
        yield Match(position, source, size)
        position, source = position + size, source + size


def _number(diff: io.BytesIO, signed: bool = False) -> int:
    """Seven bits a byte, highest first, under a bit that says that more follow. A sign takes the very first bit."""
    byte, flag = diff.read(1)[0], 64 if signed else 128
    negative, value, more = signed and byte >= 128, byte % flag, byte & flag
    while more:
        more, bits = divmod(diff.read(1)[0], 128)
        value = value << 7 | bits
    return -value if negative else value
