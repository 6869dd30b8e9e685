"""ONNX Runtime's `.onnx` files."""

from shrinkship.compression.export.exporter import Exporter, Writer
from shrinkship.compression.export.onnx.imports import write_self_contained
from shrinkship.compression.export.onnx.read import describe_onnx


def _import_writer() -> Writer:
    from shrinkship.compression.export.onnx.write import write_onnx

    return write_onnx


ONNX = Exporter(_import_writer, describe_onnx, write_self_contained, reorders_inputs=True)
