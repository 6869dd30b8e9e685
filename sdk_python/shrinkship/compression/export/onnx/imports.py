"""Prepares an imported ONNX file for devices: weights embedded, inputs in order, debug metadata removed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_model

from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.export.onnx.read import onnx_graphs, read_onnx


def write_self_contained(source: Path, target: Path, inputs: Sequence[str]) -> None:
    """Copy `source` with its external weights embedded, and the named `inputs` in the order that bridges feed them."""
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
    strip_debug_info(model)
    try:
        target.write_bytes(model.SerializeToString())
    except OSError:
        raise
    except Exception as error:  # protobuf's own error type comes from whichever of its builds is installed
        raise ExportError("with its weights it is over 2 GB, which is more than one ONNX file can hold") from error


def strip_debug_info(model: onnx.ModelProto) -> None:
    """Remove an exporter's doc strings and metadata, which hold stack traces with the publisher's paths.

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
