"""Match the bytes outside tensors (all of a file that is not a model) with the base's, by bsdiff."""

import bz2
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import bsdiff4
import numpy as np

from shrinkship_bridge.patch import HEX_DIGEST, Bytes
from shrinkship_registry.delta.layout import Layout

_MIN_MATCH = 16
# bsdiff needs 17 bytes of memory for each byte of its base, and worse than linear time, so it sees a window.
_WINDOW, _MARGIN = 1 << 22, 1 << 20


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
    for start in range(0, len(target), _WINDOW):
        position, source = start, max(min(start - _MARGIN, len(base) - _WINDOW - 2 * _MARGIN), 0)
        old, new = base[source : source + _WINDOW + 2 * _MARGIN], target[start : start + _WINDOW]
        if np.array_equal(base[start : start + len(new)], new):
            yield Match(start, start, len(new))
        elif len(old):
            for similar, fresh, jump in _bsdiff_steps(old, new):
                yield Match(position, source, similar)
                position += similar + fresh
                source += similar + jump


def _bsdiff_steps(old: Bytes, new: Bytes) -> Iterator[tuple[int, int, int]]:
    """The control triples of a BSDIFF40 patch: a 32-byte header, then bzip2 of sign-and-magnitude numbers."""
    control = bz2.BZ2Decompressor().decompress(bsdiff4.diff(old.tobytes(), new.tobytes())[32:])
    for similar, fresh, jump in struct.iter_unpack("<3q", control):
        yield similar, fresh, jump if jump >= 0 else -(jump + 2**63)
