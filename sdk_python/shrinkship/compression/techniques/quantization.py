"""Quantizing a network, and finding which layers suffer most for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.channel_stats import measure_moments, restore_means
from shrinkship.compression.graph.mixed_scales import equalize_channels
from shrinkship.compression.graph.network import CONVOLUTIONS, LAYERS, Network, as_tuple
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.precision import Precision, Quantization
from shrinkship.compression.graph.weight_grid import Grid, fake_int8, on_grid
from shrinkship.compression.outputs.parts import parts_of, worst_part
from shrinkship.compression.techniques.smoothing import smoothed


def quantized(
    network: Network, quantization: Quantization, bits: float, inputs: Sequence[Tensor], trained: bool
) -> Network:
    """The network with its weights as the file will hold them. Activations are calibrated when it is written.

    The biases are corrected for the rounding, unless the network was `trained` for its grid and so has done that.
    """
    network, uneven = equalize_channels(network, inputs) if quantization.integer else (network, set())
    if quantization.precision in ("dynamic", "int4"):
        network = smoothed(network, inputs)
    result = (
        on_grid(network, grid_for(quantization, bits), quantization.wide) if quantization.integer else network.copy()
    )
    if quantization.integer and not trained:
        # Not where channels of very different scales meet: a correction for the large ones would swamp the small.
        moments = measure_moments(network, inputs)
        restore_means(result, inputs, {name: each for name, each in moments.items() if name not in uneven})
    result.quantization = quantization
    return result


def grid_for(quantization: Quantization, bits: float) -> Grid:
    return Grid(bits, limit=7 if quantization.precision == "int4" else 127)


def natural_precision(network: Network) -> Precision:
    """Static int8 suits convolutions and plain stacks. Tables, attention and recurrence want dynamic ranges."""
    kinds = {node.kind for node in network.nodes}
    shared = len(network.weights) < len(network.layers)
    sequential = shared or kinds & {"embedding", "scaled_dot_product_attention", "matmul", "bmm"}
    mostly_convolutions = 2 * sum(layer.kind in CONVOLUTIONS for layer in network.layers) > len(network.layers)
    return "dynamic" if sequential and not mostly_convolutions else "int8"


@torch.no_grad()
def by_sensitivity(network: Network, inputs: Sequence[Tensor]) -> list[str]:
    """The layers' weights, by how far an int8 input and output of that layer move any output: furthest first."""
    reference = as_tuple(network(*inputs))
    parts = parts_of(reference)

    def deviation(layer: Node) -> float:
        def rounded(node: Node, value: Any) -> Any:
            return fake_int8(value) if node is layer or node.name == layer.args["input"] else value

        named = zip(network.inputs, inputs, strict=True)
        given = (fake_int8(each) if name == layer.args["input"] else each for name, each in named)
        return worst_part(parts, as_tuple(network(*given, hook=rounded)), reference)[0]

    layers = [layer for layer in network.layers if layer.kind in LAYERS]
    return list(dict.fromkeys(layer.args["weight"] for layer in sorted(layers, key=deviation, reverse=True)))
