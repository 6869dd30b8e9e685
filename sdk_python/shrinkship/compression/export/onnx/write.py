"""Writes a network as an `.onnx` file, for the phones that ExecuTorch is not built for."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.onnx.ops import symbolic, symbolic_multi_out

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export.activations import int8_nodes
from shrinkship.compression.export.contract import as_calls, dynamic_dims, example
from shrinkship.compression.export.exporter import Written
from shrinkship.compression.export.half import in_float16, out_of_range
from shrinkship.compression.export.module import INT8_SCOPE, ExportModule, quantized_parts
from shrinkship.compression.export.onnx.imports import strip_debug_info
from shrinkship.compression.export.rewrites.attention_masks import with_masked_rows_zeroed
from shrinkship.compression.export.rewrites.masked_assignment import Selection
from shrinkship.compression.export.rewrites.substitutes import FOR_ONNX
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.weight_grid import MAX_SAFE_CODE, codes_of
from shrinkship_bridge import runtimes
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.runtimes.inputs import Array

_LAYERS = ("Conv", "Gemm", "MatMul")


def write_onnx(network: Network, contract: Contract, calibration: Sequence[torch.Tensor], path: Path) -> Written:
    settings = network.quantization
    if settings.precision == "int4":
        raise ExportError("4-bit weights are for ExecuTorch only")
    names = [spec.name for spec in contract.inputs]
    inputs, int8 = example(contract), int8_nodes(network, calibration) if settings.integer else set()
    graph = with_masked_rows_zeroed(network, inputs)
    if settings.precision == "fp16":
        graph = in_float16(graph, inputs, out_of_range(network, calibration))
    program = torch.onnx.export(
        (_DynamicInt8(graph, int8) if settings.precision == "dynamic" else ExportModule(graph, FOR_ONNX, int8)).eval(),
        inputs,
        input_names=names,
        output_names=[spec.name for spec in contract.outputs],
        dynamic_shapes=(dynamic_dims(contract),),
        opset_version=18,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    if settings.precision == "int8":
        feeds = (dict(zip(names, call, strict=True)) for call in as_calls(contract, calibration))
        _calibrate(model, network, int8, feeds, path)
        model = onnx.load(path)
    onnx.save(_stripped(model), path)
    return Written(network.ranges)


def _calibrate(
    model: onnx.ModelProto, network: Network, int8: set[str], feeds: Iterator[dict[str, Array]], path: Path
) -> None:
    runtimes.start("onnxruntime")  # which turns its telemetry off
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    origins = _match_weights(model, network)
    int8_weights = {layer.args["weight"] for layer in network.layers if layer.name in int8}
    weights = {stored for stored, (name, _) in origins.items() if name in int8_weights}
    # Layers are also matched by weight, since the exporter drops the scope metadata of some nodes that it fuses.
    chosen = [
        node
        for node in model.graph.node
        if weights.intersection(node.input) or any(INT8_SCOPE in entry.value for entry in node.metadata_props)
    ]
    if not chosen:
        onnx.save(model, path)
        return
    overrides = {  # keep the weights' own scales, or requantizing would undo their small download
        stored: [
            {"axis": axis, "scale": np.array(step), "zero_point": np.zeros((), np.int8)}
            for step in network.scales[name].numpy()
        ]
        for stored, (name, axis) in origins.items()
        if stored in weights and codes_of(network, name).abs().max() <= MAX_SAFE_CODE
    }
    names, kinds = [node.name for node in chosen], {node.op_type for node in chosen}
    known = {*quantization.registry.QLinearOpsRegistry, *quantization.registry.QDQRegistry}
    quantization.quantize_static(
        _stripped(model),
        path,
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_quantize=names,
        op_types_to_quantize=sorted(kinds & known),
        extra_options={"TensorQuantOverrides": overrides},
    )


def _match_weights(model: onnx.ModelProto, network: Network) -> dict[str, tuple[str, int]]:
    """For each layer's weight in the file: its name in the network, and the axis of its rows.

    They are matched by value, since the exporter transposes some weights and then renames them.
    """
    used = {node.input[1] for node in model.graph.node if node.op_type in _LAYERS}
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name in used}
    return {
        key: (name, axis)
        for key, array in stored.items()
        for name, weight in network.weights.items()
        for axis in (1, 0)
        if np.array_equal(array, weight.transpose(0, axis).numpy())
    }


class _DynamicInt8(ExportModule):
    """Writes linear layers as `MatMulInteger` on the network's own codes, so a tied embedding table is stored once."""

    def __init__(self, network: Network, int8: set[str]) -> None:
        super().__init__(network, FOR_ONNX, int8)
        linear = {node.args["weight"] for node in network.layers if node.kind == "linear"}
        self.parts = {
            name: [self.add_parameter(*part) for part in quantized_parts(network, name).items()]
            for name in network.scales
            if name in linear
        }
        self.full_range = {name for name in self.parts if codes_of(network, name).abs().max() > MAX_SAFE_CODE}

    def call(self, node: Node, values: Mapping[str, Any], device: torch.device) -> Any:
        result = super().call(node, values, device)
        integer = node.kind == "linear" and node.name in self.int8 and node.args["weight"] in self.parts
        if integer and isinstance(source := values[node.args["input"]], Selection) and isinstance(result, Selection):
            product = self._integer_matmul(node, {**values, node.args["input"]: source.whole}, result.whole.shape)
            return Selection(product, result.indices)
        return self._integer_matmul(node, values, result.shape) if integer else result

    def _integer_matmul(self, layer: Node, values: Mapping[str, Any], shape: torch.Size) -> torch.Tensor:
        source, bias = values[layer.args["input"]], values.get(layer.args["bias"])
        codes, steps = (getattr(self, part) for part in self.parts[layer.args["weight"]])
        kinds, shapes = (torch.uint8, torch.float32, torch.uint8), (source.shape, (), ())
        quantized, step, zero = symbolic_multi_out("DynamicQuantizeLinear", [source], dtypes=kinds, shapes=shapes)
        operands = [quantized, codes.T, zero]
        if (
            layer.args["weight"] in self.full_range
        ):  # unsigned products do not overflow; the runtime converts as it loads
            operands = [quantized, (codes.T.int() + 128).byte(), zero, torch.tensor(128, dtype=torch.uint8)]
        sums = symbolic("MatMulInteger", operands, dtype=torch.int32, shape=shape)
        result: torch.Tensor = sums.float() * (step * steps.flatten())
        return result if bias is None else result + bias


def _stripped(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove debug metadata and the shapes of inner values, which the runtime infers again, in place."""
    strip_debug_info(model)
    del model.graph.value_info[:], model.metadata_props[:]
    return model
