"""What a `.pte` or `.onnx` file says of itself: the names of its inputs and outputs, and what it needs to run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import runtime_of
from shrinkship_registry.delta.flatbuffer import Buffer
from shrinkship_registry.delta.tensor import UnreadableError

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
_OTHER_DOMAINS_OPSET = 22  # stands for the release that has the fused and quantized operators that common tools write
# Fields of ExecuTorch's `program.fbs`: a program's plans, and then a plan's own.
_PLANS, _NAME, _CONTAINERS, _DELEGATES = 1, 0, 1, 7


@dataclass(frozen=True)
class ModelFile:
    """Names are in the file's order, and empty if it has none. `runtime_version` is None if it does not say."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    backends: tuple[str, ...] = ()
    runtime_version: str | None = None


def describe(path: Path) -> ModelFile:
    """Raises ExportError if the file is damaged."""
    return _describe_onnx(read_onnx(path)) if runtime_of(path) == "onnxruntime" else _describe_pte(path)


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


def _describe_onnx(model: onnx.ModelProto) -> ModelFile:
    weights = {each.name for each in model.graph.initializer}  # which older exporters also list as inputs
    standard = ("", "ai.onnx")
    opset = max((each.version for each in model.opset_import if each.domain in standard), default=0)
    known = {*standard, *(each.domain for each in model.functions)}
    if any(node.domain not in known for graph in onnx_graphs(model) for node in graph.node):
        opset = max(opset, _OTHER_DOMAINS_OPSET)
    able = (version for version, ir, newest in _ONNX_RUNTIMES if ir >= model.ir_version and newest >= opset)
    inputs = tuple(each.name for each in model.graph.input if each.name not in weights)
    return ModelFile(inputs, tuple(each.name for each in model.graph.output), (), next(able, None))


def _describe_pte(path: Path) -> ModelFile:
    try:
        [plan] = [each for each in Buffer(path.read_bytes()).root(0).tables(_PLANS) if each.key(_NAME) == b"forward"]
        backends = {each.key(0).decode().lower().removesuffix("backend") for each in plan.tables(_DELEGATES)}
        inputs, outputs = (plan.table(_CONTAINERS).text(field) if plan.has(_CONTAINERS) else b"" for field in (0, 1))
    except (UnreadableError, ValueError) as error:
        raise ExportError("it is damaged, or is no ExecuTorch program with a method named forward") from error
    return ModelFile(_leaf_names(inputs), _leaf_names(outputs), tuple(sorted(backends)))


def _leaf_names(tree: bytes) -> tuple[str, ...]:
    """From torch's record of how a call's tensors were nested. Empty unless each was passed by a name."""

    def names(node: dict[str, Any], name: str) -> Iterator[str]:
        if node["type"] is None:
            yield name
        keys = json.loads(node["context"]) if node["type"] in ("builtins.dict", "collections.OrderedDict") else None
        for index, child in enumerate(node["children_spec"]):
            key = keys[index] if keys else index if name else ""
            yield from names(child, f"{name}.{key}" if name else str(key))

    try:
        found = tuple(names(json.loads(tree)[1], ""))
    except (ValueError, LookupError, TypeError, RecursionError):  # no exporter but torch's need write one
        return ()
    return found if all(found) else ()
