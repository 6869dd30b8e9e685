"""Stores a tied table once in a `.pte` file. The exporter writes it for the lookup, and again for XNNPACK.

A file is a program, then segments that the program finds by offset and size. The first holds the constants that
stay outside the delegate. Field numbers follow ExecuTorch's `program.fbs`.
"""

import struct

from shrinkship_registry.delta.flatbuffer import Buffer

_SEGMENTS, _CONSTANTS = 4, 5
_BASE_AT, _SIZE_AT = 24, 32  # in the header: where the segments start, and their total size
_ALIGNMENT = 128
_MIN_SHARED_BYTES = 1024


def without_repeats(data: bytes) -> bytes:
    """Point each segment that repeats a constant at that constant, and close the gap."""
    buffer = Buffer(data)
    program = buffer.root(0)
    segments = program.tables(_SEGMENTS)
    if len(segments) < 2 or not program.has(_CONSTANTS) or not segments[0].number(1, "Q"):
        return data
    base = buffer.read("Q", _BASE_AT)
    starts = [base + offset for offset in program.table(_CONSTANTS).numbers(1, "Q")]
    result = bytearray(data[: base + segments[0].number(1, "Q")])
    for segment in segments[1:]:
        start, size = base + segment.number(0, "Q"), segment.number(1, "Q")
        content = memoryview(data)[start : start + size]
        place = next((at for at in starts if size >= _MIN_SHARED_BYTES and data.startswith(content, at)), None)
        if place is None:
            result += bytes(-len(result) % _ALIGNMENT)
            place = len(result)
            result += content
        field = segment._field(0)
        assert field is not None  # only an offset of zero is left out, and that is the first segment's
        struct.pack_into("<Q", result, field, place - base)
    struct.pack_into("<Q", result, _SIZE_AT, len(result) - base)
    return bytes(result)
