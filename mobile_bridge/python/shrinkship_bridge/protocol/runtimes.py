"""The table of inference runtimes. It is plain data, so the server and the command line can read it too.

To add a runtime, add its row here and in the Kotlin twin of this file, an engine in each bridge's `runtimes` folder,
and an exporter in `shrinkship.compression.export`.
"""

from pathlib import PurePath
from typing import NamedTuple

from shrinkship_bridge.errors import InputError


class RuntimeSpec(NamedTuple):
    """A runtime's file `suffix`, the `abis` that it is built for, and the `name_tag` that ends its variants' names."""

    suffix: str
    abis: tuple[str, ...]
    name_tag: str


RUNTIMES = {
    "executorch": RuntimeSpec(".pte", ("arm64-v8a", "x86_64"), ""),
    "onnxruntime": RuntimeSpec(".onnx", ("arm64-v8a", "x86_64", "armeabi-v7a", "x86"), "-onnx"),
}
DEFAULT_RUNTIME = "executorch"
ABIS = tuple(dict.fromkeys(abi for spec in RUNTIMES.values() for abi in spec.abis))


def runtime_of(path: PurePath) -> str:
    """The runtime that loads a file, by its suffix. Raises InputError if there is none."""
    for runtime, spec in RUNTIMES.items():
        if path.suffix.lower() == spec.suffix:
            return runtime
    raise InputError(f"{path.name} must end in {' or '.join(spec.suffix for spec in RUNTIMES.values())}")
