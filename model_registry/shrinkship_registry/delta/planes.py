"""Split a residual into byte planes, and choose the cheapest coding for each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shrinkship_bridge.patch import DIGITS_PER_BYTE, FILL, LONG_GAP, PACKED, RAW, SPARSE, Bytes, sign_bits
from shrinkship_registry.delta.deflate import deflated_size

# A shorter plane shares a Huffman table with its neighbours in the lane.
_SHORT = 96
_LONG = 1 << 15


@dataclass(frozen=True)
class Plane:
    coding: int
    arguments: bytes
    payload: bytes
    values: "Plane | None" = None

    @cached_property
    def cost(self) -> float:
        """The expected bytes in the patch. It compresses, so it is computed only if there is a choice."""
        if self.coding == FILL:
            return 0.5
        if self.coding == RAW and len(self.payload) < _SHORT:
            counts = np.bincount(np.frombuffer(self.payload, np.uint8))
            counts = counts[counts > 0]
            return float(counts @ np.log2(len(self.payload) / counts)) / 8 + len(counts) / 2
        return len(self.arguments) + deflated_size(self.payload) + (1 + self.values.cost if self.values else 0)


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def split_planes(data: Bytes, prediction: Bytes, width: int) -> list[Bytes]:
    """The difference as signed base-256 digits, lowest first, so that small ones of either sign leave zeros on top."""
    word, signs = f"<u{width}", sign_bits(width)
    digits = (data.view(word) - prediction.view(word) + signs) ^ signs
    return list(np.ascontiguousarray(digits.view(np.uint8).reshape(-1, width).T))


def code_plane(plane: Bytes, nested: bool = False) -> Plane:
    counts = np.bincount(plane, minlength=256)
    alphabet, commonest = np.flatnonzero(counts).astype(np.uint8), int(counts.argmax())
    if len(alphabet) == 1:
        return Plane(FILL, alphabet.tobytes(), b"")
    if len(plane) < _SHORT:
        return Plane(RAW, b"", plane.tobytes())
    share = counts[commonest] / len(plane)
    options = []
    # A long plane that is mostly one value is slow to try raw, and seldom best that way.
    if nested or share < 0.7 or len(plane) < _LONG:
        options.append(Plane(RAW, b"", plane.tobytes()))
    # Huffman codes spend a whole number of bits on a byte, and at least one. These two get around that.
    if len(alphabet) in DIGITS_PER_BYTE:
        options.append(_packed(plane, alphabet))
    if not nested and share > 0.4:
        options.append(_sparse(plane, commonest))
    return options[0] if len(options) == 1 else min(options, key=lambda option: option.cost)


def _packed(plane: Bytes, alphabet: Bytes) -> Plane:
    radix, per_byte = len(alphabet), DIGITS_PER_BYTE[len(alphabet)]
    digit_of = np.zeros(256, np.uint8)
    digit_of[alphabet] = np.arange(radix)
    digits = np.pad(digit_of[plane], (0, -len(plane) % per_byte)).reshape(-1, per_byte)
    payload = (digits @ (radix ** np.arange(per_byte)).astype(np.uint8)).tobytes()
    return Plane(PACKED, bytes([radix]) + alphabet.tobytes(), payload)


def _sparse(plane: Bytes, fill: int) -> Plane:
    places = np.flatnonzero(plane != fill)
    long_gaps, rest = np.divmod(np.diff(places, prepend=-1) - 1, LONG_GAP)
    ends = np.cumsum(long_gaps + 1)
    gaps = np.full(ends[-1], LONG_GAP, np.uint8)
    gaps[ends - 1] = rest
    values, arguments = code_plane(plane[places], nested=True), bytes([fill]) + varint(len(gaps))
    return Plane(SPARSE, arguments, gaps.tobytes(), values)
