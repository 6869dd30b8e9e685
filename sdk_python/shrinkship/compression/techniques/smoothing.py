"""Evens out the inputs of linear layers ahead of dynamic int8, without changing what the network computes.

In a language model a few channels have means a thousand times the others'. They would use up the int8 range, and
multiply the rounding error of the weights that they meet.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node

LOPSIDED = 6  # the largest channel, over the median one


@torch.no_grad()
def balanced(network: Network, inputs: Sequence[Tensor]) -> Network:
    result = network.copy()
    layers = [n for n in result.layers if n.kind == "linear" and n.args["bias"] in (None, *result.tensors)]
    layers = [n for n in layers if sum(user.kind != "embedding" for user in result.users(n.args["weight"])) == 1]
    sources, moments = {layer.args["input"] for layer in layers}, {}

    def note(node: Node, value: Any) -> Any:
        if node.name in sources:
            moments[node.name] = torch.std_mean(value.reshape(-1, value.shape[-1]), 0)
        return value

    result(*inputs, hook=note)
    for layer in layers:
        source = result.producer(layer.args["input"])
        if source is None or source.kind in ("relu", "relu6", "hardtanh"):  # idle neurons are no outliers
            continue
        spread, mean = moments[source.name]
        if (size := spread.hypot(mean)).max() > LOPSIDED * size.median():
            _balance(result, layer, spread, mean)
    result.drop_unused()
    return result


def _balance(network: Network, layer: Node, spread: Tensor, mean: Tensor) -> None:
    """Move the means into the bias, and half of each channel's excess size into its weights."""
    name = layer.args["weight"]
    weight = network.tensors[name]
    scale = (spread.clamp(min=1e-6) / weight.square().mean(0).sqrt().clamp(min=1e-6)).sqrt()
    scale = (scale / scale.median()).clamp(1 / 16, 16)
    network.tensors[name] = weight * scale
    layer.args["bias"] = network.add_tensor("bias", network.tensors.get(layer.args["bias"], 0) + weight @ mean)
    undo = network.add_tensor("balance", 1 / scale)
    centred = network.insert(layer, "sub.Tensor", self=layer.args["input"], other=network.add_tensor("mean", mean))
    layer.args["input"] = network.insert(layer, "mul.Tensor", self=centred, other=undo)
    for table in [user for user in network.users(name) if user.kind == "embedding"]:  # a tied table stays tied
        rows = network.insert(table, table.op, **table.args)
        network.redirect(table.name, network.insert(table, "mul.Tensor", self=rows, other=undo))
