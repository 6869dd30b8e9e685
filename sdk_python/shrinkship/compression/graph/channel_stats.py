"""The mean and variance of each convolution's channels: what batch normalisation knew before it was folded in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import CONVOLUTIONS, Network
from shrinkship.compression.graph.node import Node

Moments = dict[str, tuple[Tensor, Tensor]]  # by node: variance, mean


def unshared_convolutions(network: Network) -> list[Node]:
    """Those that share their weights with no other node, and so can be rescaled."""
    layers = [node for node in network.layers if node.kind in CONVOLUTIONS and node.name not in network.outputs]
    return [
        n for n in layers if len(network.users(n.args["weight"])) == 1 and n.args["bias"] in (None, *network.tensors)
    ]


@torch.no_grad()
def measure_moments(network: Network, inputs: Sequence[Tensor]) -> Moments:
    layers, moments = unshared_convolutions(network), {}

    def note(node: Node, value: Any) -> Any:
        if node in layers:
            moments[node.name] = _moments(value)
        return value

    if layers:
        network(*_few(inputs), hook=note)
    return moments


@torch.no_grad()
def restore_moments(network: Network, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Rescale and shift each channel in place. With its inputs pruned, many a channel would never fire again."""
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
        network(*_few(inputs), hook=fix)
    for layer, (gain, offset) in fixes.items():
        rescale(network, layer, gain, offset)
    network.drop_unused()


@torch.no_grad()
def restore_means(network: Network, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Shift the biases alone. Inputs after a ReLU are all positive, so a row's rounding errors add up to an offset."""
    layers = [layer for layer in unshared_convolutions(network) if layer.name in wanted]

    def shift(node: Node, value: Any) -> Any:
        if node not in layers:
            return value
        offset = wanted[node.name][1] - _moments(value)[1]
        node.args["bias"] = network.add_tensor("bias", network.tensors.get(node.args["bias"], 0) + offset)
        return (value.movedim(1, -1) + offset).movedim(-1, 1)

    if layers:
        network(*_few(inputs), hook=shift)
    network.drop_unused()


def rescale(network: Network, layer: Node, gain: Tensor, offset: Tensor) -> None:
    """Make the layer give `gain` times what it gave, plus `offset`, channel by channel."""
    weight = network.tensors[layer.args["weight"]]
    network.tensors[layer.args["weight"]] = weight * gain.view(-1, *[1] * (weight.ndim - 1))
    layer.args["bias"] = network.add_tensor("bias", network.tensors.get(layer.args["bias"], 0) * gain + offset)


def _moments(value: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(value.transpose(0, 1).flatten(1), 1)


def _few(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [each[: max(2**20 // max(inputs[0][0].numel(), 1), 8)] for each in inputs]
