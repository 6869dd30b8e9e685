"""What a network costs to run, worked out from its shapes. The search steers by this; the record is measured."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node

Floats = NDArray[np.float64]

# In the time of one multiply-add inside a well-filled int8 convolution.
_PER_CALL = 40_000
_PER_ELEMENT = 24
_UNSHARED_WEIGHT = 6  # a weight that is fetched for a single use
_DEPTHWISE = 10
_FREE = ("relu", "hardtanh", "relu6", "reshape", "sym_size")


def count_macs(network: Network, shapes: Shapes) -> int:
    """Multiply-adds for the batch that `shapes` came from."""

    def macs(node: Node) -> int:
        results = math.prod(shapes.get(node.name, (0,)))
        if node.kind in ("linear", "conv1d", "conv2d", "conv3d"):
            return results * math.prod(shapes[node.args["weight"]][1:])
        if node.kind.startswith("conv_transpose"):
            return math.prod(shapes[node.args["input"]]) * math.prod(shapes[node.args["weight"]][1:])
        if node.kind in ("matmul", "bmm", "mm"):
            return results * shapes[node.args["self"]][-1]
        if node.kind == "scaled_dot_product_attention":
            return (math.prod(shapes[node.args["query"]]) + results) * shapes[node.args["key"]][-2]
        return 0

    return sum(map(macs, network.nodes))


@dataclass
class Costs:
    """Time and weight count as functions of each layer's widths, so that pruning can try widths cheaply."""

    layers: list[Node]
    widths: Floats  # [layer, (outputs, inputs)]
    _kernel: Floats
    _pixels: Floats
    _depthwise: NDArray[np.bool_]
    _stored: Floats
    _trailing: Floats
    _fixed: float

    @classmethod
    def of(cls, network: Network, shapes: Shapes) -> "Costs":
        """`shapes` are those of a batch of two, since a size of one cannot be told from a broadcast."""
        layers = network.layers
        weights = [shapes[layer.args["weight"]] for layer in layers]
        pixels = [
            math.prod(shapes[n.name]) / 2 / w[0] * (n.kind != "embedding") for n, w in zip(layers, weights, strict=True)
        ]
        first_use = {layer.args["weight"]: layer for layer in reversed(layers)}
        # Element-wise work shrinks with the layer that it follows.
        trailing, index = np.zeros(len(layers) + 1), -1
        working = [node for node in network.nodes if node.kind not in _FREE and node.name in shapes]
        for node in working:
            if node in layers:
                index = layers.index(node)
            else:
                trailing[index] += (
                    _PER_ELEMENT * max(math.prod(shapes.get(ref, ())) for ref in [node.name, *node.refs[:1]]) / 2
                )
        widths = np.array([weight[:2] for weight in weights], float).reshape(-1, 2)
        return cls(
            layers,
            widths,
            np.array([math.prod(weight[2:]) for weight in weights], float),
            np.array(pixels, float),
            np.array(
                [layer.args.get("groups", 1) > 1 and w[1] == 1 for layer, w in zip(layers, weights, strict=True)], bool
            ),
            np.array([first_use[layer.args["weight"]] is layer for layer in layers], float),
            trailing[:-1] / widths[:, 0],
            trailing[-1] + _PER_CALL * len(working),
        )

    def time(self, widths: Floats) -> Floats:
        """Kernels work on tiles of 16 outputs by 8 inputs, so a narrower layer is not always a faster one."""
        outputs, inputs = widths[..., 0], widths[..., 1]
        depth = self._kernel * np.where(self._depthwise, _DEPTHWISE, _round_up(inputs, 8)) + _PER_ELEMENT
        uses = np.where(self._pixels > 0, self._pixels + _UNSHARED_WEIGHT, 0)
        work = (uses * _round_up(outputs, 16) * depth + self._trailing * outputs).sum(-1)
        # No cut removes the calls themselves. Counted in full, they would drive a tiny network down to nothing.
        total: Floats = work + np.minimum(self._fixed, work / 2) + 1
        return total

    def weights(self, widths: Floats) -> Floats:
        total: Floats = (self._stored * (widths.prod(-1) * self._kernel + 8 * widths[..., 0])).sum(-1) + 1
        return total

    def overall(self, widths: Floats | None = None) -> Floats:
        """Time counts for more than weights, since coarse codes cut the download but nothing else cuts the time."""
        widths = self.widths if widths is None else widths
        return self.time(widths) ** 0.7 * self.weights(widths) ** 0.3


def _round_up(sizes: Floats, tile: int) -> Floats:
    """Mostly whole tiles. The rest of the slope keeps a step inside a tile from looking free."""
    return 0.8 * np.ceil(sizes / tile) * tile + 0.2 * sizes
