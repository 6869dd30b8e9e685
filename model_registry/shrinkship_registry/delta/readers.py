"""The table of tensor readers, by runtime. A runtime with no row still gets patches, as plain bytes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shrinkship_registry.delta.onnx import is_onnx, onnx_tensors
from shrinkship_registry.delta.pte import is_pte, pte_tensors
from shrinkship_registry.delta.tensor import Tensor, UnreadableError


class Reader(NamedTuple):
    """Stored files have no suffix, so a reader `recognizes` its format by the first bytes."""

    recognizes: Callable[[bytes], bool]
    tensors: Callable[[bytes], Iterator[Tensor]]


# They are tried in order. ONNX has no magic number and is recognized by one byte, so it stays last.
READERS = {
    "executorch": Reader(is_pte, pte_tensors),
    "onnxruntime": Reader(is_onnx, onnx_tensors),
}


def read_tensors(data: bytes) -> list[Tensor]:
    """A file's tensors, or none if it is damaged or in an unknown format."""
    reader = next((each for each in READERS.values() if each.recognizes(data)), None)
    try:
        return list(reader.tensors(data)) if reader else []
    except UnreadableError:
        return []
