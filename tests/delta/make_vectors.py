"""Write `mobile_bridge/conformance/patches/`. Run it only to add a vector: the ones there are promises.

    python -m tests.delta.make_vectors

All but the model vectors are assembled byte by byte from `docs/reference/patches.md`, with no help from the encoder.
"""

import hashlib
import json
import struct
import zlib
from pathlib import Path

from shrinkship_registry.delta import make_patch

FOLDER = Path(__file__).parents[2] / "mobile_bridge" / "conformance" / "patches"
FIXTURES = Path(__file__).parent / "fixtures"
BASE = bytes(range(256))


def number(value):
    return bytes([value]) if value < 128 else bytes([128 + value % 128]) + number(value // 128)


def assemble(target, control, *lanes, base=BASE, size=None, edit=lambda lane: lane):
    streams = [edit(zlib.compress(bytes(lane), 9, -15)) for lane in (control, *lanes)]
    numbers = [len(target) if size is None else size, len(streams), *map(len, streams)]
    hashes = hashlib.sha256(base).digest()[:8] + hashlib.sha256(target).digest()
    return b"SSP\x01" + hashes + b"".join([*map(number, numbers), *streams])


def good():
    """Name, target, control lane, other lanes."""
    yield "empty", b"", []
    yield "literal", b"hello", [4, 5, 5], b"hello"
    yield "zeros-and-fill", b"\0\0\0aaaa", [0, 3, 4, 4, 0, 97]
    yield "largest-block", bytes(1 << 18), [0, *number(1 << 18)]
    yield "copy-base", bytes([10, 11, 12, 13, 14, 1, 2]), [1, 3, 20, 1, 2, 0, 1, 2, 27]
    yield "copy-output", bytes([0x12, 0x13, 0x12, 0x13, 0x21, 0x31]), [1, 2, 36, 2, 2, 3, 3, 2, 0]
    yield "add-wraps", bytes([255, 2, 129]), [5, 3, 0, 5], [255, 1, 127]
    yield "add-16", struct.pack("<2H", 0x0100 - 1, 0x0302 + 511), [9, 4, 0, 5, 9], [255, 255], [0, 2]
    yield "add-32", struct.pack("<I", (0x03020100 - 128 - (4 << 24)) % 2**32), [17, 4, 0, 0, 128, 0, 0, 0, 0, 0, 252]
    yield "add-64", struct.pack("<q", -2 + (1 << 56)), [32, 8, *[5] * 8], [254, 0, 0, 0, 0, 0, 0, 1]
    yield "packed-3", b"cabbcba", [4, 7, 6, 3, *b"abc"], [2 + 0 * 3 + 9 + 27 + 2 * 81, 1]
    yield "packed-2-and-16", b"yxxxxxxyyBP", [4, 9, 6, 2, *b"xy", 4, 2, 6, 16, *b"ABCDEFGHIJKLMNOP"], [129, 1, 0xF1]
    sparse = b".a" + b"." * 255 + b"bc" + b"." * 41
    yield "sparse", sparse, [4, *number(300), 7, 46, 4, 9], [1, 255, 0, 0], b"abc"
    yield "sparse-packed", b"\0x\0\0y", [4, 5, 7, 0, 2, 6, 2, *b"xy"], [1, 2, 2]
    one, two = (hashlib.sha256(data).hexdigest().encode() for data in (b"one", b"two"))
    stamps = [68, 3, 5, 2, 0, *number(256), 68, 3, 5, 2, *number(128), *number(128)]
    yield "stamps", one + two + one + two + b"onetwo", [0, *number(256), *stamps], b"onetwo"


def bad():
    """Name, a part of the Python decoder's message, patch."""
    hello = (b"hello", [4, 5, 5], b"hello")
    whole = assemble(*hello)
    yield "not-a-patch", "not a Shrinkship patch", b"BSDIFF40" + whole
    yield "newer-format", "format 2", b"SSP\x02" + whole[4:]
    yield "short-header", "ends early", whole[:30]
    yield "cut-short", "length is not", whole[:-1]
    yield "extra-byte", "length is not", whole + b"\0"
    yield "other-base", "another base", assemble(*hello, base=b"other")
    yield "wrong-result", "wrong hash", assemble(b"jello", *hello[1:])
    yield "too-many-lanes", "33 lanes", assemble(*hello, *[b""] * 31)
    yield "not-deflate", "DEFLATE", assemble(*hello, edit=lambda lane: b"\x07" + lane)
    yield "unfinished-lane", "ends early", assemble(*hello, edit=lambda lane: lane[:-2])
    yield "bytes-after-lane", "after its end", assemble(*hello, edit=lambda lane: lane + b"\0")
    yield "lane-runs-out", "ends early", assemble(b"hello", [4, 5, 5], b"hell")
    yield "lane-left-over", "goes on past", assemble(b"hello", [4, 5, 5], b"hello!")
    yield "past-declared-length", "write past", assemble(*hello, size=4)
    yield "long-number", "too long", assemble(b"x", [0, *[128] * 7, 0])
    yield "empty-block", "block is not", assemble(b"\0", [0, 0, 0, 1])
    yield "oversized-block", "block is not", assemble(bytes(262145), [0, *number(262145)])
    yield "too-many-blocks", "too many blocks", assemble(bytes(100), [0, 1] * 100)
    yield "reserved-flag", "block is not", assemble(b"\0", [128, 1])
    yield "width-3", "block is not", assemble(bytes(3), [12, 3, 0, 0, 0, 0, 0, 0])
    yield "ragged-words", "block is not", assemble(bytes(3), [8, 3, 0, 0, 0, 0])
    yield "before-base", "outside its source", assemble(b"x", [1, 1, 1])
    yield "past-base", "outside its source", assemble(b"xx", [1, 2, *number(510)])
    yield "unwritten-output", "outside its source", assemble(bytes(3), [0, 1, 2, 2, 1])
    yield "missing-lane", "plane is not", assemble(b"x", [4, 1, 9], b"x")
    yield "control-as-data", "plane is not", assemble(b"x", [4, 1, 1, 120])
    yield "alphabet-of-17", "alphabet", assemble(b"\0", [4, 1, 6, 17, *range(17)], [0])
    yield "sparse-in-sparse", "plane is not", assemble(b"x", [4, 1, 7, 0, 1, 7, 0, 1, 5], [0, 0, 120])
    yield "more-gaps-than-bytes", "number of gaps", assemble(b"x", [4, 1, 7, 0, 2, 0, 120], [0, 0])
    yield "gap-past-block", "past its block", assemble(b"xx", [4, 2, 7, 0, 1, 0, 120], [2])
    yield "stamp-on-own-block", "stamp lies", assemble(bytes(65), [0, 64, 64, 1, 1, 2])
    yield "too-many-stamps", "too many stamps", assemble(bytes(65), [0, 64, 64, 1, 2, 0, 0])


def describe(name, base, target):
    return {"patch": f"{name}.patch", "base": base, "sha256": hashlib.sha256(target).hexdigest(), "size": len(target)}


if __name__ == "__main__":
    index = {"good": [], "bad": []}
    (FOLDER / "counting.base").write_bytes(BASE)
    for name, target, *lanes in good():
        (FOLDER / f"{name}.patch").write_bytes(assemble(target, *lanes))
        index["good"].append(describe(name, "counting.base", target))
    old, new = FIXTURES / "int4_old.pte", FIXTURES / "int4_new.pte"
    (FOLDER / "model.base").write_bytes(old.read_bytes())
    for name, base in (("model-full", None), ("model-update", old)):
        if not (FOLDER / f"{name}.patch").exists():
            make_patch(base, new, FOLDER / f"{name}.patch")
        index["good"].append(describe(name, base and "model.base", new.read_bytes()))
    for name, error, patch in bad():
        (FOLDER / f"bad-{name}.patch").write_bytes(patch)
        index["bad"].append({"patch": f"bad-{name}.patch", "base": "counting.base", "error": error})
    (FOLDER / "vectors.json").write_text(json.dumps(index, indent=1) + "\n")
