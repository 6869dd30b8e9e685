"""What a network costs to run, estimated from its shapes. It guides the search; published figures are measured."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node

Floats = NDArray[np.float64]

# Costs, in units of one multiply-add of an int8 convolution whose tiles are full.
_PER_OPERATOR = 40_000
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
    _kernel: Floats  # elements in each layer's kernel
    _positions: Floats  # output positions for one row, which is how often each weight is used
    _depthwise: NDArray[np.bool_]
    _first_use: Floats  # 0 for a later use of a tied weight, which is stored once
    _elementwise: Floats  # cost of the operators up to the next layer, for each output channel
    _overhead: float  # cost that does not depend on the widths

    @classmethod
    def of(cls, network: Network, shapes: Shapes) -> "Costs":
        """`shapes` are those of a batch of two, since a size of one cannot be told from a broadcast."""
        layers = network.layers
        weights = [shapes[layer.args["weight"]] for layer in layers]
        positions = [
            math.prod(shapes[n.name]) / 2 / w[0] * (n.kind != "embedding") for n, w in zip(layers, weights, strict=True)
        ]
        first_use = {layer.args["weight"]: layer for layer in reversed(layers)}
        # Element-wise work is charged to the layer before it, since it shrinks when that layer is pruned.
        elementwise, index = np.zeros(len(layers) + 1), -1
        costly_nodes = [node for node in network.nodes if node.kind not in _FREE and node.name in shapes]
        for node in costly_nodes:
            if node in layers:
                index = layers.index(node)
            else:
                elementwise[index] += (
                    _PER_ELEMENT * max(math.prod(shapes.get(ref, ())) for ref in [node.name, *node.refs[:1]]) / 2
                )
        widths = np.array([weight[:2] for weight in weights], float).reshape(-1, 2)
        return cls(
            layers,
            widths,
            np.array([math.prod(weight[2:]) for weight in weights], float),
            np.array(positions, float),
            np.array(
                [layer.args.get("groups", 1) > 1 and w[1] == 1 for layer, w in zip(layers, weights, strict=True)], bool
            ),
            np.array([first_use[layer.args["weight"]] is layer for layer in layers], float),
            elementwise[:-1] / widths[:, 0],
            elementwise[-1] + _PER_OPERATOR * len(costly_nodes),
        )

    def time(self, widths: Floats) -> Floats:
        """Estimated latency. Kernels work on tiles of 16 outputs by 8 inputs, so narrower is not always faster."""
        outputs, inputs = widths[..., 0], widths[..., 1]
        depth = self._kernel * np.where(self._depthwise, _DEPTHWISE, _round_up(inputs, 8)) + _PER_ELEMENT
        uses = np.where(self._positions > 0, self._positions + _UNSHARED_WEIGHT, 0)
        work = (uses * _round_up(outputs, 16) * depth + self._elementwise * outputs).sum(-1)
        # Pruning cannot reduce the overhead. Uncapped, it would dominate a tiny network's time, and pruning to a cost
        # target would remove nearly every channel.
        total: Floats = work + np.minimum(self._overhead, work / 2) + 1
        return total

    def weights(self, widths: Floats) -> Floats:
        total: Floats = (self._first_use * (widths.prod(-1) * self._kernel + 8 * widths[..., 0])).sum(-1) + 1
        return total

    def overall(self, widths: Floats | None = None) -> Floats:
        """The cost that pruning reduces: a weighted geometric mean of time and weight count.

        Time counts for more, since fewer bits can also shrink the download, but only pruning saves time.
        """
        widths = self.widths if widths is None else widths
        return self.time(widths) ** 0.7 * self.weights(widths) ** 0.3


def _round_up(sizes: Floats, tile: int) -> Floats:
    """Sizes rounded up to whole tiles, mixed with the exact size so that no added channel looks free."""
    return 0.8 * np.ceil(sizes / tile) * tile + 0.2 * sizes
