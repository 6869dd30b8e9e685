"""Apply a patch, from disk to disk and in bounded memory. `docs/reference/patches.md` gives the format."""

import hashlib
import io
import os
import shutil
import zlib
from contextlib import ExitStack
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.disk import atomic_write
from shrinkship_bridge.errors import PatchError
from shrinkship_bridge.protocol.basics import EMPTY, File

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PATCH_FORMAT = 1
MAGIC = b"SSP"
BASE_HASH_BYTES = 8
MAX_BLOCK = 1 << 18
MAX_LANES = 32
HEX_DIGEST = 64
LONG_GAP = 255

# A block's first byte: its source, plus WIDTH_UNIT times its width, plus STAMPED.
ZEROS, BASE, OUTPUT, SWAPPED = range(4)
WIDTH_UNIT, STAMPED = 4, 64
WIDTHS = (0, 1, 2, 4, 8)
# A plane's first byte: its coding, plus CODING_UNIT times its lane.
FILL, RAW, PACKED, SPARSE = range(4)
CODING_UNIT = 4
DIGITS_PER_BYTE = {2: 8, 3: 5, 4: 4, 5: 3, 6: 3} | dict.fromkeys(range(7, 17), 2)

Bytes = NDArray[np.uint8]
_READ_AHEAD = 1 << 15


def swap_nibbles(data: Bytes) -> Bytes:
    return (data << 4 | data >> 4).view(np.uint8)


def sign_bits(width: int) -> np.generic:
    """The word with 0x80 in each byte: `(x ^ s) - s` is the sum of x's bytes, each read as signed."""
    word: np.generic = np.frombuffer(b"\x80" * width, f"<u{width}")[0]
    return word


def apply_patch(base: Path | None, patch: Path, out: Path, expected: File | None = None) -> File:
    """Apply a patch, in bounded memory.

    Args:
        base: The file that the patch was made from, or None for a full download.
        patch: The patch.
        out: Where to write the result, which appears whole and verified or not at all. It may be `base`.
        expected: The hash and size that the result must have.

    Returns:
        The hash and size of the result.

    Raises:
        PatchError: If the patch is damaged, or is for another base or result.
        OSError: If the result cannot be written.
    """
    with ExitStack() as stack:
        try:
            source = stack.enter_context(base.open("rb")) if base else io.BytesIO()
            stream = stack.enter_context(patch.open("rb"))
        except OSError as error:
            raise PatchError(f"cannot read {error.filename}: {error.strerror}") from error
        base_hash, target, lanes = _read_header(stream)
        if expected not in (None, target):
            raise PatchError("the patch makes another file than the expected one")
        if not (File.of(base) if base else EMPTY).sha256.startswith(base_hash):
            raise PatchError(f"the patch was made for another base file, whose SHA-256 starts with {base_hash}")
        if target.size > shutil.disk_usage(out.parent).free:
            raise PatchError(f"the patch makes a file of {target.size:,} bytes, more than the disk has free")

        with atomic_write(out) as output:
            _Decoder(lanes, source, output).run(target.size)
            output.flush()
            if File.of(Path(output.name)) != target:
                raise _damaged("the result has the wrong hash")
            stack.close()  # `out` may be the base
    return target


def _damaged(reason: str) -> PatchError:
    return PatchError(f"the patch is damaged: {reason}")


def _exactly(stream: BinaryIO, count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise _damaged("it ends early")
    return data


def _number(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 49, 7):
        byte = _exactly(stream, 1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise _damaged("a number is too long")


def _signed(stream: BinaryIO) -> int:
    value = _number(stream)
    return (value >> 1) ^ -(value & 1)


class _Inflater(io.RawIOBase):
    """One DEFLATE stream, which fills a range of the patch file."""

    def __init__(self, patch: BinaryIO, start: int, end: int) -> None:
        self._patch, self._position, self._end = patch, start, end
        self._zlib = zlib.decompressobj(-15)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        while not self._zlib.eof:
            compressed = self._zlib.unconsumed_tail
            if not compressed:
                self._patch.seek(self._position)
                compressed = _exactly(self._patch, min(_READ_AHEAD, self._end - self._position))
                self._position += len(compressed)
            try:
                data = self._zlib.decompress(compressed, len(view))
            except zlib.error as error:
                raise _damaged("a lane is not valid DEFLATE") from error
            if data:
                view[: len(data)] = data
                return len(data)
            if not compressed and not self._zlib.eof:
                raise _damaged("it ends early")
        if self._zlib.unused_data or self._position < self._end:
            raise _damaged("a lane has bytes after its end")
        return 0


def _read_header(patch: BinaryIO) -> tuple[str, File, list[BinaryIO]]:
    if patch.read(len(MAGIC)) != MAGIC:
        raise PatchError("the file is not a Shrinkship patch")
    version = _exactly(patch, 1)[0]
    if version != PATCH_FORMAT:
        raise PatchError(f"the patch has format {version}, and this Shrinkship reads format {PATCH_FORMAT}")
    base_hash = _exactly(patch, BASE_HASH_BYTES).hex()
    target = File(_exactly(patch, 32).hex(), _number(patch))
    count = _number(patch)
    if not 1 <= count <= MAX_LANES:
        raise _damaged(f"it has {count} lanes")
    lengths = [_number(patch) for _ in range(count)]
    edges = list(accumulate(lengths, initial=patch.tell()))
    if edges[-1] != patch.seek(0, os.SEEK_END):
        raise _damaged("its length is not the one in its header")
    return base_hash, target, [io.BufferedReader(_Inflater(patch, start, end)) for start, end in pairwise(edges)]


class _Decoder:
    def __init__(self, lanes: list[BinaryIO], base: BinaryIO, output: BinaryIO) -> None:
        self._lanes, self._control, self._base, self._output = lanes, lanes[0], base, output
        self._written = 0
        self._shifts = [0, 0]  # from a block to its source: in the base, in the output
        self._places = [0, 0]  # of a stamp: its first place, its later places
        self._stamps = 0

    def run(self, size: int) -> None:
        blocks_left = 64 + size // 8
        while self._written < size:
            if blocks_left == 0:
                raise _damaged("it has too many blocks")
            blocks_left -= 1
            self._block(size - self._written)
        if any(lane.read(1) for lane in self._lanes):
            raise _damaged("it goes on past its declared length")

    def _block(self, room: int) -> None:
        flags, length = _exactly(self._control, 1)[0], _number(self._control)
        source, width = flags % WIDTH_UNIT, flags % STAMPED // WIDTH_UNIT
        if length > room:
            raise _damaged("it would write past its declared length")
        if flags >= 2 * STAMPED or width not in WIDTHS or not 1 <= length <= MAX_BLOCK or length % (width or 1):
            raise _damaged("a block is not valid")
        block = self._source(source, length)
        if width == 1:
            block = block + self._plane(length)
        elif width:
            planes = np.stack([self._plane(length // width) for _ in range(width)], axis=1)
            word, signs = f"<u{width}", sign_bits(width)
            block = (block.view(word) + ((planes.view(word).ravel() ^ signs) - signs)).view(np.uint8)
        self._output.seek(self._written)
        self._output.write(block.data)
        if flags & STAMPED:
            self._stamp(hashlib.sha256(block.data).hexdigest().encode())
        self._written += length

    def _source(self, source: int, length: int) -> Bytes:
        if source == ZEROS:
            return np.zeros(length, np.uint8)
        file = self._base if source == BASE else self._output
        self._shifts[source != BASE] += _signed(self._control)
        start = self._written + self._shifts[source != BASE]
        if not 0 <= start <= file.seek(0, os.SEEK_END) - length:
            raise _damaged("a block reads outside its source")
        file.seek(start)
        data = np.frombuffer(_exactly(file, length), np.uint8)
        return swap_nibbles(data) if source == SWAPPED else data

    def _plane(self, count: int, nested: bool = False) -> Bytes:
        lane, coding = divmod(_exactly(self._control, 1)[0], CODING_UNIT)
        if coding == FILL and lane == 0:
            return np.full(count, _exactly(self._control, 1)[0], np.uint8)
        if coding == FILL or not 1 <= lane < len(self._lanes) or (nested and coding == SPARSE):
            raise _damaged("a plane is not valid")
        if coding == RAW:
            return self._take(lane, count)
        return self._packed(lane, count) if coding == PACKED else self._sparse(lane, count)

    def _take(self, lane: int, count: int) -> Bytes:
        return np.frombuffer(_exactly(self._lanes[lane], count), np.uint8)

    def _packed(self, lane: int, count: int) -> Bytes:
        radix = _exactly(self._control, 1)[0]
        if radix not in DIGITS_PER_BYTE:
            raise _damaged(f"an alphabet has {radix} values")
        alphabet, digits = self._take(0, radix), DIGITS_PER_BYTE[radix]
        table = alphabet[np.arange(256)[:, None] // radix ** np.arange(digits) % radix]
        return table.take(self._take(lane, -(-count // digits)), axis=0).ravel()[:count]

    def _sparse(self, lane: int, count: int) -> Bytes:
        plane = np.full(count, _exactly(self._control, 1)[0], np.uint8)
        gap_count = _number(self._control)
        if not 1 <= gap_count <= count:
            raise _damaged("a sparse plane has a wrong number of gaps")
        gaps = self._take(lane, gap_count)
        marks = gaps != LONG_GAP
        ends = np.cumsum(gaps + marks, dtype=np.intp)
        if ends[-1] > count:
            raise _damaged("a sparse plane runs past its block")
        places = ends[marks] - 1
        plane[places] = self._plane(len(places), nested=True)
        return plane

    def _stamp(self, digest: bytes) -> None:
        count = _number(self._control)
        self._stamps += count
        if self._stamps * HEX_DIGEST > self._written:
            raise _damaged("it has too many stamps")
        for index in range(count):
            self._places[index > 0] += _signed(self._control)
            place = self._places[index > 0]
            if not 0 <= place <= self._written - HEX_DIGEST:
                raise _damaged("a stamp lies outside the earlier output")
            self._output.seek(place)
            self._output.write(digest)
