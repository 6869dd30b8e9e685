"""A signed manifest as it travels. docs/reference/protocol.md has the format. No I/O."""

import base64
import zlib

from msgspec import Struct

from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.basics import decode


class _Envelope(Struct):
    payload: bytes


def pack(signed: bytes, held: bytes) -> bytes:
    """`held` is a signed manifest that the device has, or is empty."""
    payload = payload_in(signed)
    before, found, after = signed.partition(base64.b64encode(payload))
    deflater = zlib.compressobj(9, zdict=_dictionary(held))
    return deflater.compress(b"\0".join((before, payload if found else b"", after))) + deflater.flush()


def unpack(packed: bytes, held: bytes, size: int) -> bytes:
    """The envelope, which has `size` bytes."""
    inflater = zlib.decompressobj(zdict=_dictionary(held))
    try:
        text = inflater.decompress(packed, size + 3)
    except zlib.error as error:
        raise FormatError(f"the packed manifest is damaged: {error}") from error
    if not inflater.eof or len(text) > size + 2 or text.count(0) != 2:
        raise FormatError("the packed manifest does not have three parts of the right length")
    before, payload, after = text.split(b"\0")
    return before + base64.b64encode(payload) + after


def payload_in(signed: bytes) -> bytes:
    return decode(signed, _Envelope, "the signed manifest").payload


def _dictionary(held: bytes) -> bytes:
    return held and held + payload_in(held)
