"""Writes `old`, `new` and the real encoder's `patch` between them: patch_files.py FOLDER KIND MEGABYTES."""

import sys
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from shrinkship_registry.delta import make_patch

folder, kind, megabytes = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
rng = np.random.default_rng(0)


def moved(dtype):
    """2.5 MB of normal weights, each of which moves by a twentieth of their spread."""
    old = 25 * rng.standard_normal((1000, 2500 // np.dtype(dtype).itemsize), "f")
    pair = old, old + 1.25 * rng.standard_normal(old.shape, "f")
    return [(each.round().clip(-127, 127) if dtype == "int8" else each).astype(dtype) for each in pair]


def mixed():
    """Each width, alphabets of each size, and a few changes far apart."""
    yield from map(moved, ("float16", "float64"))
    for radix in range(2, 17):
        old = rng.integers(-100, 100, (301, 1000 + radix), np.int8)
        yield old, old + rng.integers(radix, size=old.shape, dtype=np.int8)
    for share in (0.001, 0.05):
        old = rng.integers(-100, 100, (600, 1000), np.int8)
        yield old, old + np.int8(32) * (rng.random(old.shape) < share)


pairs = list(mixed()) if kind == "mixed" else [moved(kind) for _ in range(megabytes * 2 // 5)]
for side, name in enumerate(("old", "new")):
    layers = [numpy_helper.from_array(pair[side], f"layer{index}") for index, pair in enumerate(pairs)]
    (folder / name).write_bytes(helper.make_model(helper.make_graph([], kind, [], [], layers)).SerializeToString())
make_patch(folder / "old", folder / "new", folder / "patch")
