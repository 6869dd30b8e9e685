"""Quantizing a network, and finding which layers suffer most for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.channel_stats import measure_moments, restore_means
from shrinkship.compression.graph.mixed_scales import equalize_channels
from shrinkship.compression.graph.network import CONVOLUTIONS, LAYERS, Network, as_tuple
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.precision import Precision, Quantization
from shrinkship.compression.graph.weight_grid import MAX_SAFE_CODE, Grid, fake_int8, on_grid
from shrinkship.compression.outputs.parts import parts_of, worst_part
from shrinkship.compression.techniques.curvature import Curvatures
from shrinkship.compression.techniques.rounding import second_order_rounded
from shrinkship.compression.techniques.smoothing import smoothed
from shrinkship.compression.techniques.tables import centre_tables


def quantized(
    network: Network, quantization: Quantization, grid: Grid, inputs: Sequence[Tensor], trained: bool = False
) -> Network:
    """The network with each weight rounded to the nearest step. Activations are calibrated when it is written.

    The biases are corrected for the rounding, unless the network was `trained` for its grid and so has done that.
    """
    network, uneven = _balanced(network, quantization, inputs)
    result = on_grid(network, grid, quantization.wide) if quantization.integer else network.copy()
    if quantization.integer and not trained:
        # Not where channels of very different scales meet: a correction for the large ones would swamp the small.
        moments = measure_moments(network, inputs)
        restore_means(result, inputs, {name: each for name, each in moments.items() if name not in uneven})
    result.quantization = quantization
    return result


class SecondOrder:
    """Quantizes one network to second order, on any number of grids. `measure` gives a network's curvatures."""

    def __init__(
        self, network: Network, precision: Precision, inputs: Sequence[Tensor], measure: Callable[[Network], Curvatures]
    ) -> None:
        self._network = centre_tables(_balanced(network, Quantization(precision), inputs)[0])
        self._curvatures = measure(self._network)

    def quantized(self, quantization: Quantization, bits: float) -> Network:
        grid = grid_for(quantization, bits)
        if quantization.precision == "int8":  # or the ONNX file would need other steps, and lose its small download
            grid = dataclasses.replace(grid, limit=MAX_SAFE_CODE)
        result = second_order_rounded(self._network, self._curvatures, grid, quantization.wide)
        result.quantization = quantization
        return result


def _balanced(network: Network, quantization: Quantization, inputs: Sequence[Tensor]) -> tuple[Network, set[str]]:
    """An equivalent network whose activations suit the precision, and the layers whose inputs remain uneven."""
    network, uneven = equalize_channels(network, inputs) if quantization.integer else (network, set())
    return smoothed(network, inputs) if quantization.precision in ("dynamic", "int4") else network, uneven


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
        def in_int8(node: Node, value: Any) -> Any:
            return fake_int8(value) if node is layer or node.name == layer.args["input"] else value

        named = zip(network.inputs, inputs, strict=True)
        given = (fake_int8(each) if name == layer.args["input"] else each for name, each in named)
        return worst_part(parts, as_tuple(network(*given, hook=in_int8)), reference)[0]

    layers = [layer for layer in network.layers if layer.kind in LAYERS]
    return list(dict.fromkeys(layer.args["weight"] for layer in sorted(layers, key=deviation, reverse=True)))
