"""Writes a network as an `.onnx` file, for the phones that ExecuTorch is not built for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from shrinkship.compression.deployed import Deployed
from shrinkship.compression.errors import ExportError
from shrinkship.compression.grid import codes_of
from shrinkship.compression.network import Network
from shrinkship.compression.signature import calls, example, varying
from shrinkship_bridge import engines
from shrinkship_bridge.contract import Array, Contract

# An x86 core without VNNI adds pairs of products in 16 bits, which overflows, silently, past 7-bit weights.
_SAFE_CODE = 64


def write_onnx(network: Network, contract: Contract, calibration: Sequence[torch.Tensor], path: Path) -> None:
    how = network.quantization
    if how.precision == "int4":
        raise ExportError("4-bit weights are for ExecuTorch only")
    names = [spec.name for spec in contract.inputs]
    program = torch.onnx.export(
        Deployed(network).eval(),
        example(contract),
        input_names=names,
        output_names=[spec.name for spec in contract.outputs],
        dynamic_shapes=(varying(contract),),
        opset_version=18,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    if how.integer:
        _quantize(
            _stripped(model),
            network,
            (dict(zip(names, call, strict=True)) for call in calls(contract, calibration)),
            path,
        )
        model = onnx.load(path)
    onnx.save(_stripped(model), path)


def _quantize(model: onnx.ModelProto, network: Network, feeds: Any, path: Path) -> None:
    engines.start("onnxruntime")  # which turns its telemetry off
    from onnxruntime import quantization

    how = network.quantization
    wide = [node.name for node in model.graph.node if how.wide.intersection(node.input)]
    options = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": wide}
    if how.precision == "dynamic":
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], **options)
        return

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    direct = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    coarse = {  # keep the grid that the weights are on, and with it the small download
        name: [{"axis": 0, "scale": np.array(step), "zero_point": np.zeros((), np.int8)} for step in steps.numpy()]
        for name, steps in network.scales.items()
        if name in direct and codes_of(network, name).abs().max() <= _SAFE_CODE
    }
    quantization.quantize_static(
        model,
        path,
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "Gemm", "MatMul", "Relu", "Clip"] if how.layers_only else None,
        extra_options={"TensorQuantOverrides": coarse},
        **options,
    )


def _stripped(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without the exporter's notes, which hold stack traces with the paths of the publisher's machine."""
    graph = model.graph
    del graph.value_info[:]
    for each in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del each.metadata_props[:]
        each.ClearField("doc_string")
    return model
