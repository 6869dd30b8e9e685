"""An ONNX file that was made elsewhere, as devices will get it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_model

from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.export.onnx.read import onnx_graphs, read_onnx


def write_self_contained(source: Path, target: Path, inputs: Sequence[str]) -> None:
    """Write `source` with its weights folded in, and the named `inputs` in the order in which bridges feed them."""
    model = read_onnx(source)
    try:
        load_external_data_for_model(model, str(source.resolve().parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ExportError(
            f"its weights are in another file, which must be beside it and be no link: {first_line(error)}"
        ) from error
    places = [index for index, each in enumerate(model.graph.input) if each.name in inputs]
    ordered = sorted((model.graph.input[at] for at in places), key=lambda each: inputs.index(each.name))
    for place, content in zip(places, [each.SerializeToString() for each in ordered], strict=True):
        model.graph.input[place].ParseFromString(content)
    strip_notes(model)
    try:
        target.write_bytes(model.SerializeToString())
    except OSError:
        raise
    except Exception as error:  # protobuf's own error type comes from whichever of its builds is installed
        raise ExportError("with its weights it is over 2 GB, which is more than one ONNX file can hold") from error


def strip_notes(model: onnx.ModelProto) -> None:
    """Remove an exporter's notes, which hold stack traces with the paths of the publisher's machine.

    The model's own `metadata_props` stay, as they may hold its licence.
    """
    model.ClearField("doc_string")
    for graph in onnx_graphs(model):
        values: list[Any] = [*graph.value_info, *graph.node, graph]
        if isinstance(graph, onnx.GraphProto):
            values += [*graph.input, *graph.output, *graph.initializer]
        for each in values:
            each.ClearField("metadata_props")
            each.ClearField("doc_string")
