"""Lowers a network to a `.pte` file for XNNPACK."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from shrinkship.compression.export.activations import int8_nodes
from shrinkship.compression.export.contract import dynamic_dims, example
from shrinkship.compression.export.executorch.calibration import calibrate
from shrinkship.compression.export.executorch.shared_segments import without_repeats
from shrinkship.compression.export.executorch.xnnpack import for_xnnpack
from shrinkship.compression.export.exporter import Written
from shrinkship.compression.export.half import in_float16, out_of_range
from shrinkship.compression.export.module import INT8_SCOPE, ExportModule
from shrinkship.compression.export.rewrites.substitutes import FOR_EXECUTORCH
from shrinkship.compression.graph.dynamic_shapes import resized
from shrinkship.compression.graph.network import CONVOLUTIONS, LAYERS, Network
from shrinkship_bridge.protocol.contract import Contract

_SAFE_AFTER_DEQUANTIZE = (
    *("hardswish", "silu", "sigmoid", "gelu", "tanh", "leaky_relu", "softmax", "layer_norm", "mean", "div"),
    *("max_pool1d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d", "reshape", "permute", "cat"),
)


def write_pte(network: Network, contract: Contract, calibration: Sequence[Tensor], path: Path) -> Written:
    quantization, inputs, dims = network.quantization, example(contract), dynamic_dims(contract)
    graph = for_xnnpack(network, inputs, dynamic=any(dims))
    int8 = int8_nodes(network, calibration) if quantization.integer else ()
    if quantization.precision == "fp16":
        graph = in_float16(graph, inputs, out_of_range(network, calibration))
    module: nn.Module = ExportModule(graph, FOR_EXECUTORCH, int8)
    ranges = network.ranges
    if quantization.integer:
        rows, shapes = inputs, dims
        if quantization.precision == "int8":  # calibrated in batches, whatever the file will take
            rows = tuple(resized(each, {0: max(len(each), 2)}) for each in inputs)
            shapes = tuple(dict.fromkeys((0, *(each or ())), Dim.AUTO) for each in dims)
        exported = torch.export.export(module, rows, dynamic_shapes=(shapes,))
        module, ranges = _quantized(exported, graph, ranges, calibration)
    program = torch.export.export(module, inputs, dynamic_shapes=dims if quantization.integer else (dims,))
    # ExecuTorch's dim-order copy kernel works element by element: on an embedding's rows it takes as long as a GRU
    # step. So it is used only in networks with convolutions.
    skip_dim_order = all(layer.kind not in CONVOLUTIONS for layer in network.layers)
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=skip_dim_order)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=config)
    counts = get_delegation_info(edge.exported_program().graph_module)
    path.write_bytes(without_repeats(edge.to_executorch().buffer))
    operators = counts.num_delegated_nodes + counts.num_non_delegated_nodes
    return Written(ranges, float(counts.num_delegated_nodes / max(operators, 1)))


def _quantized(
    program: ExportedProgram, network: Network, ranges: list[tuple[float, float]], calibration: Sequence[Tensor]
) -> tuple[nn.Module, list[tuple[float, float]]]:
    prepared = prepare_pt2e(program.module(check_guards=False), _quantizer(network))
    observed = [
        (node.args[0], prepared.get_submodule(node.target)) for node in prepared.graph.find_nodes(op="call_module")
    ]
    activations = list(dict.fromkeys(each for _, each in observed if isinstance(each, MinMaxObserver)))
    if len(ranges) != len(activations):  # an update keeps the shipped ranges, or every int32 bias would change
        ranges = calibrate(prepared, activations, calibration)
    for observer, bounds in zip(activations, ranges, strict=True):
        observer.reset_min_max_vals()
        observer(torch.tensor(bounds))
    for source, observer in observed:
        if isinstance(observer, _GridObserver):
            observer.steps = network.scales[source.target]
    converted: fx.GraphModule = convert_pt2e(prepared)
    _separate_float_readers(converted)
    return converted, ranges


def _separate_float_readers(module: fx.GraphModule) -> None:
    """Insert a multiplication by one between a dequantized value and the float operators that read it.

    Otherwise XNNPACK takes a clamp, a pad or a 1-D convolution there for a quantized one, and fails. And if several
    operators read the value, it changes the layout for all when one needs that, so the others silently give wrong
    numbers.
    """
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    for value in module.graph.find_nodes(op="call_function", target=dequantize):
        readers = [
            user for user in value.users if not getattr(user.meta.get(Q_ANNOTATION_KEY), "input_qspec_map", None)
        ]
        if len(value.users) == 1 and all(map(_is_safe_after_dequantize, readers)):
            continue
        with module.graph.inserting_after(value):
            copy = module.graph.call_function(torch.ops.aten.mul.Tensor, (value, 1.0))
        for reader in readers:
            reader.replace_input_with(value, copy)
    module.graph.eliminate_dead_code()
    module.recompile()


def _is_safe_after_dequantize(node: fx.Node) -> bool:
    if _kind(node) == "pad":
        return all(_kind(user) == "quantize_per_tensor" for user in node.users)
    return node.op == "output" or _kind(node) in _SAFE_AFTER_DEQUANTIZE


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _quantizer(network: Network) -> Any:
    quantization = network.quantization
    limits = {"weight_qmin": -8, "weight_qmax": 7} if quantization.precision == "int4" else {}
    config = get_symmetric_quantization_config(
        is_per_channel=True, is_dynamic=quantization.precision != "int8", **limits
    )
    changes = {"weight": dataclasses.replace(config.weight, observer_or_fake_quant_ctr=_GridObserver)}
    if quantization.precision == "int8":
        activation_spec = dataclasses.replace(
            config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver.with_args(eps=2**-20)
        )
        changes |= {"input_activation": activation_spec, "output_activation": activation_spec}

    def wanted(node: fx.Node) -> bool:
        kind = _kind(node)
        scopes = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
        if node.op == "call_function" and INT8_SCOPE not in scopes:
            return False
        if not kind.startswith(("conv", "linear")):
            return True
        weight = getattr(node.args[1], "target", None)
        # XNNPACK has no 4-bit convolution, and says so only when the file is loaded.
        return kind in (("linear",) if limits else LAYERS) and weight in network.scales

    quantizer = XNNPACKQuantizer()
    # Batch normalisation is folded away by now, and tracing its patterns would take half of a small export's time.
    quantizer.SUPPORTED_PATTERNS = [each for each in quantizer.SUPPORTED_PATTERNS if "_bn" not in each.name]
    return quantizer.set_global(dataclasses.replace(config, **changes)).set_filter_function(wanted)


class _GridObserver(PerChannelMinMaxObserver):  # type: ignore[misc]
    """Reports the scales that the weights were already rounded to, so that their codes reach the file unchanged."""

    steps: Tensor

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.steps, torch.zeros(len(self.steps), dtype=torch.int64)
