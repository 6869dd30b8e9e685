"""Values whose parts differ too much in size to share one int8 range, such as boxes in pixels beside scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node, Ref

UNEVEN = 8  # the largest part of a join, over the smallest
HUGE = 1e4  # a constant of this size is a mask, whether or not the rows at hand are masked anywhere
HARMFUL = 0.05  # the error that one range for a layer's input adds to some slice of its result
_JOINS = (
    *("cat", "stack", "hstack", "vstack", "dstack", "column_stack", "concat", "concatenate", "where", "index_put"),
    *("slice_scatter", "select_scatter", "scatter", "index_copy", "masked_scatter"),
)
_BOUNDED = (
    *("softmax", "_softmax", "sigmoid", "tanh", "sin", "cos", "scaled_dot_product_attention"),
    *("layer_norm", "rms_norm", "group_norm"),
)
_NUMBERS = ("self", "other", "value", "fill_value", "s", "min", "max")


@dataclass
class Mixtures:
    """`ratios` has, for each value that holds uneven parts, the largest part's size over the smallest's.

    `harmed` has the layers that such a value would ruin in int8, with the peak of each of their input channels.
    """

    ratios: dict[str, float] = field(default_factory=dict)
    harmed: dict[str, Tensor] = field(default_factory=dict)


def is_layer(node: Node) -> bool:
    return node.kind == "linear" or node.kind.startswith("conv")


def has_huge_constant(network: Network, node: Node) -> bool:
    numbers = [node.args[key] for key in _NUMBERS if isinstance(node.args.get(key), int | float)]
    tensors = [network.tensors[ref] for ref in node.refs if ref in network.tensors and not is_layer(node)]
    return any(size >= HUGE for size in (*map(abs, numbers), *(_peak(t) for t in tensors if t.is_floating_point())))


@torch.no_grad()
def find_mixtures(network: Network, inputs: Sequence[Tensor]) -> Mixtures:
    found = Mixtures()
    masks = {node for node in network.nodes if has_huge_constant(network, node)}
    if not masks and not any(node.kind in _JOINS for node in network.nodes):
        return found

    def call(node: Node, values: Any, device: torch.device) -> Any:
        result = node.call(values, device)
        ratio = max((found.ratios.get(ref, 1) for ref in node.refs), default=1)
        if node in masks and isinstance(result, Tensor) and result.is_floating_point():
            ratio = math.inf
        elif node.kind in _JOINS:
            parts = [ref for ref in node.refs if isinstance(values[ref], Tensor) and values[ref].is_floating_point()]
            peaks = [(peak, found.ratios.get(ref, 1)) for ref in parts if (peak := _peak(values[ref]))]
            if peaks and ratio < math.inf:
                ratio = max(peak for peak, _ in peaks) / min(peak / inner for peak, inner in peaks)
        elif is_layer(node) and ratio > UNEVEN:
            if _harm(node, values, result) > HARMFUL:
                source = values[node.args["input"]].abs()
                found.harmed[node.name] = source.movedim(-1 if node.kind == "linear" else 1, 0).flatten(1).amax(1)
            else:
                ratio = 1
        if not ratio <= UNEVEN and node.kind not in _BOUNDED:
            found.ratios[node.name] = ratio
        return result

    network(*(each[: max(2**20 // max(inputs[0][0].numel(), 1), 8)] for each in inputs), call=call)
    return found


@torch.no_grad()
def equalize_channels(network: Network, inputs: Sequence[Tensor]) -> tuple[Network, set[str]]:
    """The same function, with the large channels of a join scaled down ahead of each layer that they would ruin.

    The layer's weights for them are scaled up to match, which also keeps those from being rounded to zero. Also
    returns the layers for which that cannot be done, whose results are as uneven as their inputs.
    """
    result, found = network.copy(), find_mixtures(network, inputs)
    left = set(found.harmed)
    for layer in network.layers:
        peaks, name = found.harmed.get(layer.name), layer.args["weight"]
        ratio = found.ratios.get(layer.args.get("input", ""), math.inf)
        if peaks is None or ratio == math.inf or len(network.users(name)) > 1:
            continue
        factors = (peaks * ratio / peaks.max()).clamp(min=1)
        if factors.max() < UNEVEN * factors.min():
            continue  # the parts lie along another dimension
        weight, groups, node = network.tensors[name], layer.args.get("groups", 1), result.producer(Ref(layer.name))
        assert node is not None
        ones = [1] * (weight.ndim - 2)
        result.tensors[name] = (weight.unflatten(0, (groups, -1)) * factors.view(groups, 1, -1, *ones)).flatten(0, 1)
        down = result.add_tensor("even", 1 / factors.view(-1, *ones))
        node.args["input"] = result.insert(node, "mul.Tensor", self=node.args["input"], other=down)
        left.remove(layer.name)
    return result, left


def _peak(value: Tensor) -> float:
    return float(value.abs().max()) if value.numel() else 0


def _harm(layer: Node, values: Any, result: Tensor) -> float:
    source = values[layer.args["input"]]
    step = (source.max().clamp(min=0) - source.min().clamp(max=0)).clamp(min=1e-12) / 255
    error = layer.call({**values, layer.args["input"]: (source / step).round() * step}, source.device) - result

    def worst(dim: int) -> float:
        wrong, right = (each.transpose(0, dim).flatten(1).norm(dim=1) for each in (error, result))
        return float((wrong / right.clamp(min=1e-12)).nan_to_num(math.inf).quantile(0.9))

    return max(map(worst, range(1, result.ndim)), default=0)
