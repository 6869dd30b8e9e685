"""Get the most out of DEFLATE: choose where its blocks end, and whether each looks for repeats."""

import zlib
from collections.abc import Iterator

_WINDOW = 1 << 15
_PROBE = 1 << 13
# From this size on, a Huffman table is a negligible part of a block, so joining more to it gains nothing.
_FULL_BLOCK = 1 << 14
_STRATEGIES = [zlib.Z_HUFFMAN_ONLY, zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED]


def _compress(data: bytes, strategy: int, history: bytes = b"", last: bool = True, level: int = 4) -> bytes:
    compressor = zlib.compressobj(level, zlib.DEFLATED, -15, 9, strategy, history)
    return compressor.compress(data) + compressor.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)


def _has_repeats(data: bytes) -> bool:
    """Whether searching for repeats pays, on a sample. In weights they are chance, and cost more than they save."""
    step = max(len(data) // 4, _PROBE // 2)
    probe = b"".join(data[start : start + _PROBE // 2] for start in range(0, len(data), step))
    return len(_compress(probe, zlib.Z_FILTERED)) < 0.99 * len(_compress(probe, zlib.Z_HUFFMAN_ONLY))


def _smallest(data: bytes, history: bytes = b"", last: bool = True) -> bytes:
    strategies = _STRATEGIES if _has_repeats(data) else [zlib.Z_HUFFMAN_ONLY]
    return min((_compress(data, strategy, history, last) for strategy in strategies), key=len)


def deflated_size(data: bytes) -> int:
    return len(_smallest(data))


def _runs(pieces: list[bytes]) -> Iterator[bytes]:
    """Join neighbours for as long as one Huffman table serves them better than two."""

    def size(data: bytes) -> int:
        return len(_compress(data, zlib.Z_HUFFMAN_ONLY, last=False))

    run = b""
    for piece in pieces:
        if run and (len(run) >= _FULL_BLOCK or size(run) + size(piece[:_FULL_BLOCK]) < size(run + piece[:_FULL_BLOCK])):
            yield run
            run = b""
        run += piece
    yield run


def deflate_numbers(pieces: list[bytes]) -> bytes:
    """One raw DEFLATE stream of pieces whose statistics may differ."""
    runs, history, parts = list(_runs(pieces)), b"", []
    for index, run in enumerate(runs):
        parts.append(_smallest(run, history, last=index == len(runs) - 1))
        history = (history + run[-_WINDOW:])[-_WINDOW:]
    return b"".join(parts)


def deflate_text(pieces: list[bytes]) -> bytes:
    """One raw DEFLATE stream of pieces that repeat each other."""
    data = b"".join(pieces)
    # Level 9 can take seconds a megabyte on bytes with few distinct values.
    level = 9 if len(data) <= 1 << 18 else 6
    return min((_compress(data, strategy, level=level) for strategy in _STRATEGIES), key=len)
