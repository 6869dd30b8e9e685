"""Finds tensors whose parts differ too much in scale to share one int8 range.

They come from joins (cat, stack, where, scatter and the like), as of pixel boxes with scores, and from masks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.channel_stats import first_rows
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node, Ref

MAX_SCALE_RATIO = 8  # between the largest and the smallest part of a tensor that has one int8 range
MASK_MAGNITUDE = 1e4  # a constant this large is taken for a mask, even if no calibration row is masked
MAX_LAYER_ERROR = 0.05  # the relative error that quantizing a layer's input may add to slices of its result
_JOINS = (
    *("cat", "stack", "hstack", "vstack", "dstack", "column_stack", "concat", "concatenate", "where", "index_put"),
    *("slice_scatter", "select_scatter", "scatter", "index_copy", "masked_scatter"),
)
_BOUNDED_OUTPUT = (
    *("softmax", "_softmax", "sigmoid", "tanh", "sin", "cos", "scaled_dot_product_attention"),
    *("layer_norm", "rms_norm", "group_norm"),
)
_SCALAR_ARGUMENTS = ("self", "other", "value", "fill_value", "s", "min", "max")


@dataclass
class MixedScales:
    """The tensors of a network that mix scales, and the layers that suffer from it.

    Attributes:
        ratios: For each such tensor, its largest part's magnitude over its smallest's. It is infinite after a mask.
        sensitive_layers: The layers whose results would be wrong if they read such a tensor as int8, with the absolute
            maximum of each of their input channels.
    """

    ratios: dict[str, float] = field(default_factory=dict)
    sensitive_layers: dict[str, Tensor] = field(default_factory=dict)


def is_layer(node: Node) -> bool:
    return node.kind == "linear" or node.kind.startswith("conv")


def has_huge_constant(network: Network, node: Node) -> bool:
    numbers = [node.args[key] for key in _SCALAR_ARGUMENTS if isinstance(node.args.get(key), int | float)]
    tensors = [network.tensors[ref] for ref in node.refs if ref in network.tensors and not is_layer(node)]
    return any(
        size >= MASK_MAGNITUDE
        for size in (*map(abs, numbers), *(_abs_max(t) for t in tensors if t.is_floating_point()))
    )


@torch.no_grad()
def find_mixed_scales(network: Network, inputs: Sequence[Tensor]) -> MixedScales:
    found = MixedScales()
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
            peaks = [(peak, found.ratios.get(ref, 1)) for ref in parts if (peak := _abs_max(values[ref]))]
            if peaks and ratio < math.inf:
                ratio = max(peak for peak, _ in peaks) / min(peak / inner for peak, inner in peaks)
        elif is_layer(node) and ratio > MAX_SCALE_RATIO:
            if _int8_input_error(node, values, result) > MAX_LAYER_ERROR:
                source = values[node.args["input"]].abs()
                found.sensitive_layers[node.name] = (
                    source.movedim(-1 if node.kind == "linear" else 1, 0).flatten(1).amax(1)
                )
            else:
                ratio = 1
        if not ratio <= MAX_SCALE_RATIO and node.kind not in _BOUNDED_OUTPUT:
            found.ratios[node.name] = ratio
        return result

    network(*first_rows(inputs), call=call)
    return found


@torch.no_grad()
def equalize_channels(network: Network, inputs: Sequence[Tensor]) -> tuple[Network, set[str]]:
    """An equivalent network in which each sensitive layer's input channels are scaled to a similar range.

    Large channels are divided by a factor ahead of the layer, and their weights multiplied by it, which also keeps
    those weights from being rounded to zero. Also returns the names of the sensitive layers for which this cannot be
    done.
    """
    result, found = network.copy(), find_mixed_scales(network, inputs)
    remaining = set(found.sensitive_layers)
    for layer in network.layers:
        peaks, name = found.sensitive_layers.get(layer.name), layer.args["weight"]
        ratio = found.ratios.get(layer.args.get("input", ""), math.inf)
        if peaks is None or ratio == math.inf or len(network.users(name)) > 1:
            continue
        factors = (peaks * ratio / peaks.max()).clamp(min=1)
        if factors.max() < MAX_SCALE_RATIO * factors.min():
            continue  # the scales differ along another dimension than the channels
        weight, groups, node = network.tensors[name], layer.args.get("groups", 1), result.producer(Ref(layer.name))
        assert node is not None
        ones = [1] * (weight.ndim - 2)
        result.tensors[name] = (weight.unflatten(0, (groups, -1)) * factors.view(groups, 1, -1, *ones)).flatten(0, 1)
        inverse = result.add_tensor("even", 1 / factors.view(-1, *ones))
        node.args["input"] = result.insert(node, "mul.Tensor", self=node.args["input"], other=inverse)
        remaining.remove(layer.name)
    return result, remaining


def _abs_max(value: Tensor) -> float:
    return float(value.abs().max()) if value.numel() else 0


def _int8_input_error(layer: Node, values: Any, result: Tensor) -> float:
    """The relative error that an int8 input causes in slices of the result: 90th percentile, worst dimension."""
    source = values[layer.args["input"]]
    step = (source.max().clamp(min=0) - source.min().clamp(max=0)).clamp(min=1e-12) / 255
    error = layer.call({**values, layer.args["input"]: (source / step).round() * step}, source.device) - result

    def worst(dim: int) -> float:
        error_norm, result_norm = (each.transpose(0, dim).flatten(1).norm(dim=1) for each in (error, result))
        return float((error_norm / result_norm.clamp(min=1e-12)).nan_to_num(math.inf).quantile(0.9))

    return max(map(worst, range(1, result.ndim)), default=0)
