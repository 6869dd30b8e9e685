"""The mean and variance of each convolution's output channels.

Batch normalisation is folded away at capture, so these statistics are measured before pruning or quantization and
restored afterwards, in place of re-estimating its running statistics.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import CONVOLUTIONS, Network
from shrinkship.compression.graph.node import Node

Moments = dict[str, tuple[Tensor, Tensor]]  # by node: variance, mean


def unshared_convolutions(network: Network) -> list[Node]:
    """The inner convolutions that share their weights with no other node, and so can be rescaled."""
    layers = [node for node in network.layers if node.kind in CONVOLUTIONS and node.name not in network.outputs]
    return [
        n for n in layers if len(network.users(n.args["weight"])) == 1 and n.args["bias"] in (None, *network.tensors)
    ]


@torch.no_grad()
def measure_moments(network: Network, inputs: Sequence[Tensor]) -> Moments:
    layers, moments = unshared_convolutions(network), {}

    def record(node: Node, value: Any) -> Any:
        if node in layers:
            moments[node.name] = _moments(value)
        return value

    if layers:
        network(*first_rows(inputs), hook=record)
    return moments


@torch.no_grad()
def restore_moments(network: Network, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Rescale and shift each output channel, in place, to its `wanted` variance and mean.

    Pruning a layer's inputs shifts its outputs, which can leave a channel below zero, and so dead after a ReLU.
    """
    layers = [layer for layer in unshared_convolutions(network) if layer.name in wanted]
    fixes: dict[Node, tuple[Tensor, Tensor]] = {}

    def fix(node: Node, value: Any) -> Any:
        if node not in layers:
            return value
        (variance, mean), (wanted_variance, wanted_mean) = _moments(value), wanted[node.name]
        gain = ((wanted_variance + 1e-8) / (variance + 1e-8)).sqrt().clamp(max=100)
        fixes[node] = gain, wanted_mean - mean * gain
        return (value.movedim(1, -1) * gain + fixes[node][1]).movedim(-1, 1)

    if layers:
        network(*first_rows(inputs), hook=fix)
    for layer, (gain, offset) in fixes.items():
        rescale(network, layer, gain, offset)
    network.drop_unused()


@torch.no_grad()
def restore_means(network: Network, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Bias correction: shift each bias, in place, so that its channel has the `wanted` mean.

    Inputs after a ReLU are all positive, so the rounding errors of a channel's weights add up to an offset.
    """
    layers = [layer for layer in unshared_convolutions(network) if layer.name in wanted]

    def shift(node: Node, value: Any) -> Any:
        if node not in layers:
            return value
        offset = wanted[node.name][1] - _moments(value)[1]
        network.shift_bias(node, offset)
        return (value.movedim(1, -1) + offset).movedim(-1, 1)

    if layers:
        network(*first_rows(inputs), hook=shift)
    network.drop_unused()


def rescale(network: Network, layer: Node, gain: Tensor, offset: Tensor) -> None:
    """Change the layer's weight and bias so that each output channel becomes `gain * output + offset`."""
    weight = network.tensors[layer.args["weight"]]
    network.tensors[layer.args["weight"]] = weight * gain.view(-1, *[1] * (weight.ndim - 1))
    layer.args["bias"] = network.add_tensor("bias", network.tensors.get(layer.args["bias"], 0) * gain + offset)


def _moments(value: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(value.transpose(0, 1).flatten(1), 1)


def first_rows(inputs: Sequence[Tensor]) -> list[Tensor]:
    """The first rows of the inputs: about a million elements, and at least 8 rows."""
    return [each[: max(2**20 // max(inputs[0][0].numel(), 1), 8)] for each in inputs]
