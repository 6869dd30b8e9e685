"""Which operators of a quantized file work on int8 values. Both exporters follow this one choice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.mixed_scales import find_mixed_scales, is_layer
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node

MAX_OUTPUT_SCALE_RATIO = 32  # of a last layer's largest channel to its 10th-percentile channel
_FUSED = ("relu", "relu6", "hardtanh")
# Operators that do not amplify rounding: an error of one step in the input is about one step in the output.
_TOLERANT = (
    *(*_FUSED, "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "sigmoid", "tanh"),
    *("add", "sub", "mul", "mean", "clamp", "cat", "pad", "pixel_shuffle"),
    *("reshape", "permute", "slice", "squeeze", "unsqueeze"),
)


def int8_nodes(network: Network, rows: Sequence[Tensor]) -> set[str]:
    """The names of the nodes that run in int8: the layers and, in static int8, the operators between them.

    What comes before the first layer or after the last stays float, and so does what leads only to a softmax, a
    logarithm or the like: there int8 saves little time, and loses the small values that matter.
    """
    quantization, mixed = network.quantization, find_mixed_scales(network, rows)
    static = quantization.precision == "int8"
    kept_float = {*mixed.sensitive_layers, *(_mixed_scale_last_layers(network, rows) if static else ())}
    layers = {n.name for n in network.nodes if is_layer(n) and n.args["weight"] not in quantization.wide} - kept_float
    layers -= {node.name for node in network.nodes if is_layer(node) and node.args["weight"] not in network.tensors}
    if not static:
        return layers
    after_layer: set[str] = set()
    for node in network.nodes:
        if is_layer(node) or node.kind == "embedding" or after_layer.intersection(node.refs):
            after_layer.add(node.name)
    chosen, read_as_int8 = set(layers), set[str]()
    for node in reversed(network.nodes):
        tolerant = node.kind in _TOLERANT or "pool" in node.kind or node.kind.startswith("upsample")
        one_scale = not any(name in mixed.ratios for name in (node.name, *node.refs))
        between = (
            tolerant
            and one_scale
            and node.name in read_as_int8
            and node.name in after_layer
            and not quantization.layers_only
        )
        if between or (node.kind in _FUSED and node.args["self"] in layers):
            chosen.add(node.name)
        if node.name in chosen:
            read_as_int8.update(node.refs)
    return chosen


@torch.no_grad()
def _mixed_scale_last_layers(network: Network, rows: Sequence[Tensor]) -> set[str]:
    """The last layers whose output channels, such as boxes and scores, differ too much to share one int8 range."""
    before_layer: set[str] = set()
    for node in reversed(network.nodes):
        if is_layer(node) or node.name in before_layer:
            before_layer.update(node.refs)
    found = set()

    def record(node: Node, value: Any) -> Any:
        if is_layer(node) and node.name not in before_layer:
            peaks = value.abs().movedim(-1 if node.kind == "linear" else 1, 0).flatten(1).amax(1)
            if peaks.any() and peaks.max() > MAX_OUTPUT_SCALE_RATIO * peaks[peaks > 0].quantile(
                0.1, interpolation="lower"
            ):
                found.add(node.name)
        return value

    network(*(each[:16] for each in rows), hook=record)
    return found
