"""Reads an `.onnx` file's input and output names, and the oldest runtime that can load it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export.exporter import ModelFile

# Releases of ONNX Runtime, each with the newest IR version that it reads and operator set that it has kernels for.
_ONNX_RUNTIMES = (
    ("1.17", 9, 19),
    ("1.18", 10, 20),
    ("1.20", 10, 21),
    ("1.21", 10, 22),
    ("1.23", 11, 23),
    ("1.24", 13, 25),
    ("1.25", 13, 26),
    ("1.32", 14, 28),
)
# Assumed for operators outside the standard domain. It selects a release that has the fused and quantized operators
# that common tools write.
_OTHER_DOMAINS_OPSET = 22


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model, without any weights that it keeps in other files."""
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # protobuf's own error type comes from whichever of its builds is installed
        raise ExportError("it is damaged, or is no ONNX file") from error


def onnx_graphs(model: onnx.ModelProto) -> Iterator[Any]:
    """The main graph, the functions, and the branches and loops inside them."""
    waiting: list[Any] = [model.graph, *model.functions]
    while waiting:
        yield (graph := waiting.pop())
        for attribute in (each for node in graph.node for each in node.attribute):
            waiting += [*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])]


def describe_onnx(path: Path) -> ModelFile:
    model = read_onnx(path)
    weights = {each.name for each in model.graph.initializer}  # which older exporters also list as inputs
    standard = ("", "ai.onnx")
    opset = max((each.version for each in model.opset_import if each.domain in standard), default=0)
    known = {*standard, *(each.domain for each in model.functions)}
    if any(node.domain not in known for graph in onnx_graphs(model) for node in graph.node):
        opset = max(opset, _OTHER_DOMAINS_OPSET)
    capable = (version for version, ir, newest in _ONNX_RUNTIMES if ir >= model.ir_version and newest >= opset)
    inputs = tuple(each.name for each in model.graph.input if each.name not in weights)
    return ModelFile(inputs, tuple(each.name for each in model.graph.output), (), next(capable, None))
