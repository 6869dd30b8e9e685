"""Exact patches against bsdiff, xdelta3, HDiffPatch and zstd, and the speed and memory of applying them.

    python -m benchmarks.patches [ROW ...]

needs the programs bsdiff, xdelta3 and zstd, and Linux. Times are CPU seconds, user and system, children included.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import hdiffpatch
import numpy as np
from onnx import helper, numpy_helper

from benchmarks.patch_pairs import FOLDER, model_file
from shrinkship_bridge.patch import BASE
from shrinkship_registry.delta import make_patch
from shrinkship_registry.delta.layout import read_layout
from shrinkship_registry.delta.pairing import pair_tensors
from shrinkship_registry.delta.planes import split_planes

# The base, the target, and the aim: how many times fewer bytes than the best peer.
PAIRS = {
    "int8-light": ("cnn-base-int8.pte", "cnn-light-int8.pte", 2.1),
    "int8-full": ("cnn-base-int8.pte", "cnn-full-int8.pte", 1.3),
    "fp32-light": ("cnn-base-fp32.pte", "cnn-light-fp32.pte", 1.25),
    "distilbert": ("distilbert-base.onnx", "distilbert-sst2.onnx", 2),
}
HDIFF_COMPRESSORS = {
    "zlib": hdiffpatch.ZlibConfig(level=9, memory_level=9),
    "bzip2": hdiffpatch.BZip2Config(level=9),
    "lzma2": hdiffpatch.Lzma2Config(level=9, window=27, threads=1),
    "zstd": hdiffpatch.ZStdConfig(level=22, window=27, threads=1),
    "brotli": hdiffpatch.BrotliConfig(level=11, window=24),
}
# Brotli takes over two seconds a megabyte.
BROTLI_LIMIT = 10_000_000
# VmHWM starts afresh in a new program; `ru_maxrss` would inherit this process's peak.
APPLY = """
import re, sys, time
from pathlib import Path
from shrinkship_bridge.patch import apply_patch
def memory(field): return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
before, cpu, wall = memory("VmRSS"), time.process_time(), time.monotonic()
size = apply_patch(*(Path(name) if name else None for name in sys.argv[1:])).size
print(size, time.process_time() - cpu, time.monotonic() - wall, memory("VmHWM") - before)
"""


class Result(NamedTuple):
    size: int
    seconds: float
    name: str


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def run(name: str, out: Path, *command: object) -> Result:
    started = cpu_seconds()
    subprocess.run([*map(str, command), out], check=True, capture_output=True)
    return Result(out.stat().st_size, cpu_seconds() - started, name)


def bsdiff(old: Path, new: Path, out: Path) -> list[Result]:
    return [show(run("bsdiff", out, "bsdiff", old, new))]


def zstd(old: Path, new: Path, out: Path) -> list[Result]:
    strongest = ["--ultra", "-22", "--long", "--single-thread", "--zstd=targetLength=4096,chainLog=28"]
    return [show(run("zstd", out, "zstd", *strongest, "--patch-from", old, new, "-o"))]


def xdelta3(old: Path, new: Path, out: Path) -> list[Result]:
    """Matches are found once, and each secondary compressor is charged for them and for itself."""
    windows, plain = ["-B", max(2 * old.stat().st_size, 1 << 20), "-W", 1 << 24], out.with_suffix(".plain")
    matching = run("", plain, "xdelta3", "-9", "-A", "-S", "none", *windows, "-s", old, new).seconds
    tried = (
        run(f"xdelta3, {secondary}", out, "xdelta3", "recode", "-9", "-f", "-A", "-S", secondary, plain)
        for secondary in ("djw9", "fgk", "lzma")
    )
    return [show(result._replace(seconds=matching + result.seconds)) for result in tried]


def hdiff(old: Path, new: Path, _: Path) -> list[Result]:
    """As for xdelta3."""
    started, results = cpu_seconds(), []
    plain = hdiffpatch.diff(old.read_bytes(), new.read_bytes(), validate=False, big_cache_match=True)
    matching = cpu_seconds() - started
    for name, config in HDIFF_COMPRESSORS.items():
        if name != "brotli" or len(plain) <= BROTLI_LIMIT:
            started = cpu_seconds()
            size = len(hdiffpatch.recompress(plain, config))
            results.append(show(Result(size, matching + cpu_seconds() - started, f"HDiffPatch, {name}")))
    return results


def residual_entropy(old: Path, new: Path) -> int:
    """In bytes, with a distribution of its own for each byte plane of each tensor. The container is left out."""
    target, bits = read_layout(new.read_bytes()), 0.0
    for tensor, sources in pair_tensors(read_layout(old.read_bytes()), target).items():
        [source] = [each for each in sources if each.kind == BASE]
        for plane in split_planes(target.of(tensor), source.data, tensor.width):
            counts = np.bincount(plane)
            bits += counts[counts > 0] @ np.log2(len(plane) / counts[counts > 0])
    return round(bits / 8)


def compare(row: str, folder: Path) -> None:
    *names, aim = PAIRS[row]
    (old, new), out = map(model_file, names), folder / "patch"
    print(f"{row}: {new.stat().st_size:,} bytes, residual entropy {residual_entropy(old, new):,}", flush=True)
    with ProcessPoolExecutor(2) as pool:
        peers = [pool.submit(peer, old, new, folder / peer.__name__) for peer in (hdiff, zstd, bsdiff, xdelta3)]
    ours = show(run("Shrinkship", out, Path(sys.executable).with_name("shrinkship"), "delta", "make", old, new, "-o"))
    best = min(result for peer in peers for result in peer.result())
    print(f"  against {best.name}: {best.size / ours.size:.2f} times fewer bytes (aim {aim}),", end=" ")
    print(f"made {best.seconds / ours.seconds:.1f} times as fast")
    measure_apply("  apply", old, out)


def show(result: Result) -> Result:
    print(f"  {result.name:20}{result.size:12,} bytes {result.seconds:8.2f} s", flush=True)
    return result


def measure_apply(name: str, old: Path | None, patch: Path) -> None:
    """The median of three fresh processes."""
    command = [sys.executable, "-c", APPLY, old or "", patch, patch.with_name("result")]
    size, cpu, wall, memory = np.median([np.array(subprocess.check_output(command).split(), float) for _ in "123"], 0)
    print(f"{name}: {size / 1e6:.1f} MB in {cpu:.3f} s, {size / 1e6 / cpu:.0f} MB/s", end=" ")
    print(f"({size / 1e6 / wall:.0f} by the clock), {memory / 1e6:.1f} MB more memory", flush=True)


def write_random_pair(old: Path, new: Path, dtype: str, megabytes: int) -> None:
    """Matrices of 2.5 MB with normal weights, each of which moves by a twentieth of their spread."""
    rng, shape = np.random.default_rng(0), (1000, 2500 // np.dtype(dtype).itemsize)
    tensors = {old: [], new: []}
    for index in range(megabytes * 2 // 5):
        weights = 25 * rng.standard_normal(shape, "f")
        for path, values in ((old, weights), (new, weights + 1.25 * rng.standard_normal(shape, "f"))):
            values = values.round().clip(-127, 127) if dtype == "int8" else values
            tensors[path].append(numpy_helper.from_array(values.astype(dtype), f"layer{index}"))
    for path, layers in tensors.items():
        path.write_bytes(helper.make_model(helper.make_graph([], "random", [], [], layers)).SerializeToString())


def applying(folder: Path) -> None:
    old, new, patch = folder / "old", folder / "new", folder / "patch"
    for dtype, megabytes in (("int8", 25), ("int8", 100), ("int8", 250), ("float32", 25), ("float32", 250)):
        write_random_pair(old, new, dtype, megabytes)
        for kind, base in (("update", old), ("full download", None))[: 2 if megabytes == 100 else 1]:
            make_patch(base, new, patch)
            measure_apply(f"apply, {dtype} {kind}", base, patch)


if __name__ == "__main__":
    rows = [*PAIRS, "apply"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows, metavar="ROW", help=", ".join(rows))
    chosen = parser.parse_args().rows
    if unknown := set(chosen) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for each in chosen:
        with TemporaryDirectory(dir=FOLDER) as scratch:
            applying(Path(scratch)) if each == "apply" else compare(each, Path(scratch))
