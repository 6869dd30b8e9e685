"""Least squares after a cut: each layer makes the best use of the inputs that it has left."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.work import count_work

ROWS = 256  # the size of the sample to refit on
HELD_ELEMENTS = 2**25  # of the layers' results in memory at once: past it, fewer rows are used
MOST_INPUTS = 2048  # of a layer: the work grows with their cube
EQUATIONS = 16  # for each unknown, where the rows give that many
RIDGE = 0.02  # regularisation towards the weights as they were


@torch.no_grad()
def refit(
    network: Network,
    original: Network,
    inputs: Sequence[Tensor],
    kept: Callable[[Node, Tensor], Tensor] = lambda _, result: result,
) -> None:
    """Fit each layer of `network`, in place and from first to last, to the same layer's result in `original`.

    `kept` picks from that result the channels that the cut has left.
    """
    layers, shapes = _refittable(network), original.shapes([each[:2] for each in inputs])
    elements = sum(math.prod(shapes.get(name, (0,))) for name in layers) // 2
    inputs = [each[: max(HELD_ELEMENTS // max(elements, 1), 2)] for each in inputs]
    sources = {layer.args["input"] for layer in layers.values()}
    values, targets = dict(zip(network.inputs, inputs, strict=True)), {}

    def record(node: Node, value: Any) -> Any:
        if node.name in layers:
            targets[node.name] = kept(node, value)
        return value

    def fit(node: Node, value: Any) -> Any:
        if (
            node.name in targets
            and (target := targets.pop(node.name)).shape == value.shape
            and node.args["input"] in values
        ):
            weight = network.tensors[node.args["weight"]]
            change, offset = _solve(*_equations(node, weight, values[node.args["input"]], target - value))
            network.tensors[node.args["weight"]] = weight + change.view_as(weight)
            network.shift_bias(node, offset)
            value = node.call(values | network.tensors, value.device)
        if node.name in sources:
            values[node.name] = value
        return value

    original(*inputs, hook=record)
    network(*inputs, hook=fit)
    network.drop_unused()


def _refittable(network: Network) -> dict[str, Node]:
    """Plain convolutions and linear layers, with weights of their own."""
    return {
        layer.name: layer
        for layer in network.layers
        if layer.op in ("conv2d.default", "linear.default")
        and layer.args.get("groups", 1) == 1
        and network.tensors[layer.args["weight"]][0].numel() <= MOST_INPUTS
        and len(network.users(layer.args["weight"])) == 1
        and layer.args["bias"] in (None, *network.tensors)
    }


def _equations(layer: Node, weight: Tensor, source: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's inputs and its errors as two matrices, with a row for each position in each image or sequence."""
    count = max(EQUATIONS * weight[0].numel() * len(weight) // error[0].numel(), 16) if error.ndim > 2 else None
    source, error = source[:count], error[:count]
    if layer.kind == "conv2d":
        geometry = {key: layer.args[key] for key in ("dilation", "padding", "stride")}
        source, error = F.unfold(source, (weight.shape[2], weight.shape[3]), **geometry).mT, error.flatten(2).mT
    return source.flatten(0, -2), error.flatten(0, -2)


def _solve(features: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression for the change to the weights and the bias. Fewer equations get a stronger ridge."""
    count_work(macs=features.numel() * (features.shape[1] + error.shape[1]), elements=8 * features.numel(), calls=20)
    mean = features.mean(0)
    centred = features - mean
    gram = centred.T @ centred
    gram.diagonal().add_(gram.diagonal().mean() * (RIDGE + len(gram) / len(features)) + 1e-8)
    change = torch.linalg.solve(gram, centred.T @ error).T.contiguous()
    return change, error.mean(0) - change @ mean
