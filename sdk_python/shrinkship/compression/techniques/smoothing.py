"""Activation smoothing: evens out the inputs of linear layers for dynamic int8, without changing their results.

In a language model a few channels have means a thousand times the others'. They would use up the int8 range, and
multiply the rounding error of the weights that they meet.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node

OUTLIER_RATIO = 6  # an input is smoothed if its largest channel is this many times its median one


@torch.no_grad()
def smoothed(network: Network, inputs: Sequence[Tensor]) -> Network:
    result = network.copy()
    layers = [n for n in result.layers if n.kind == "linear" and n.args["bias"] in (None, *result.tensors)]
    layers = [n for n in layers if sum(user.kind != "embedding" for user in result.users(n.args["weight"])) == 1]
    sources, moments = {layer.args["input"] for layer in layers}, {}

    def record(node: Node, value: Any) -> Any:
        if node.name in sources:
            moments[node.name] = torch.std_mean(value.reshape(-1, value.shape[-1]), 0)
        return value

    result(*inputs, hook=record)
    for layer in layers:
        source = result.producer(layer.args["input"])
        if source is None or source.kind in ("relu", "relu6", "hardtanh"):  # dead neurons would lower the median
            continue
        std, mean = moments[source.name]
        if (size := std.hypot(mean)).max() > OUTLIER_RATIO * size.median():
            _smooth(result, layer, std, mean)
    result.drop_unused()
    return result


def _smooth(network: Network, layer: Node, std: Tensor, mean: Tensor) -> None:
    """Move the means into the bias, and half of each channel's excess size into its weights."""
    name = layer.args["weight"]
    weight = network.tensors[name]
    scale = (std.clamp(min=1e-6) / weight.square().mean(0).sqrt().clamp(min=1e-6)).sqrt()
    scale = (scale / scale.median()).clamp(1 / 16, 16)
    network.tensors[name] = weight * scale
    network.shift_bias(layer, weight @ mean)
    inverse = network.add_tensor("balance", 1 / scale)
    centred = network.insert(layer, "sub.Tensor", self=layer.args["input"], other=network.add_tensor("mean", mean))
    layer.args["input"] = network.insert(layer, "mul.Tensor", self=centred, other=inverse)
    for table in [user for user in network.users(name) if user.kind == "embedding"]:  # a tied table stays tied
        rows = network.insert(table, table.op, **table.args)
        network.redirect(table.name, network.insert(table, "mul.Tensor", self=rows, other=inverse))
