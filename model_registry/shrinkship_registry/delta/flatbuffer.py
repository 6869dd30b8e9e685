"""Read fields of a flatbuffer that may be damaged, with every access checked and the total work bounded."""

import struct
from dataclasses import dataclass

from shrinkship_registry.delta.tensor import UnreadableError

_MAX_READS = 5_000_000


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets can point at one table again and again, so a small file could otherwise take hours.
        self._reads_left = min(1000 + 4 * len(data), _MAX_READS)

    def read(self, code: str, position: int) -> int:
        self._reads_left -= 1
        if self._reads_left < 0 or not 0 <= position <= len(self.data) - struct.calcsize(code):
            raise UnreadableError
        return int(struct.unpack_from("<" + code, self.data, position)[0])

    def follow(self, position: int) -> int:
        return position + self.read("I", position)

    def root(self, position: int) -> "Table":
        return Table(self, self.follow(position))


@dataclass(frozen=True)
class Table:
    """Fields go by their index in the schema. A union takes two: its type, then its value."""

    buffer: Buffer
    position: int

    def _field(self, index: int) -> int | None:
        vtable = self.position - self.buffer.read("i", self.position)
        slot = 4 + 2 * index
        offset = self.buffer.read("H", vtable + slot) if slot < self.buffer.read("H", vtable) else 0
        return self.position + offset if offset else None

    def _vector(self, index: int, stride: int) -> range:
        field = self._field(index)
        if field is None:
            return range(0)
        start = self.buffer.follow(field) + 4
        return range(start, start + stride * self.buffer.read("I", start - 4), stride)

    def number(self, index: int, code: str) -> int:
        field = self._field(index)
        return 0 if field is None else self.buffer.read(code, field)

    def numbers(self, index: int, code: str) -> list[int]:
        return [self.buffer.read(code, position) for position in self._vector(index, struct.calcsize(code))]

    def table(self, index: int) -> "Table":
        field = self._field(index)
        if field is None:
            raise UnreadableError
        return self.buffer.root(field)

    def has(self, index: int) -> bool:
        return self._field(index) is not None

    def tables(self, index: int) -> list["Table"]:
        return [self.buffer.root(position) for position in self._vector(index, 4)]

    def key(self, index: int) -> bytes:
        """The first 256 bytes of a string."""
        return self.text(index, 256)

    def text(self, index: int, limit: int | None = None) -> bytes:
        span = self._vector(index, 1)[:limit]
        return self.buffer.data[span.start : span.stop]
