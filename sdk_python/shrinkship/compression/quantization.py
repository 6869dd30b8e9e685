"""Quantizing a network, and finding which layers suffer most for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.balance import balanced
from shrinkship.compression.grid import Grid, codes_of, on_grid
from shrinkship.compression.network import CONVOLUTIONS, LAYERS, Network, Node, Ref, as_tuple
from shrinkship.compression.precision import Precision, Quantization
from shrinkship.compression.training import fake_int8


def quantized(network: Network, how: Quantization, bits: float, inputs: Sequence[Tensor]) -> Network:
    """The network with its weights as the file will hold them. Activations are calibrated when it is written."""
    if how.precision in ("dynamic", "int4"):
        network = balanced(network, inputs)
    result = on_grid(network, grid_for(how, bits), how.wide) if how.integer else network.copy()
    result.quantization = how
    return result


def grid_for(how: Quantization, bits: float) -> Grid:
    return Grid(bits, limit=7 if how.precision == "int4" else 127)


def natural_precision(network: Network) -> Precision:
    """Static int8 suits convolutions and plain stacks. Tables, attention and recurrence want ranges found at each call."""
    kinds = {node.kind for node in network.nodes}
    shared = len(network.weights) < len(network.layers)
    sequential = shared or kinds & {"embedding", "scaled_dot_product_attention", "matmul", "bmm"}
    mostly_convolutions = 2 * sum(layer.kind in CONVOLUTIONS for layer in network.layers) > len(network.layers)
    return "dynamic" if sequential and not mostly_convolutions else "int8"


@torch.no_grad()
def by_sensitivity(network: Network, inputs: Sequence[Tensor]) -> list[str]:
    """The layers' weights, from the layer whose int8 input and output move the result most to the one that moves it least."""
    reference = as_tuple(network(*inputs))[0].float()

    def harm(layer: Node) -> float:
        def rounded(node: Node, value: Any) -> Any:
            return fake_int8(value) if node is layer or node.name == layer.args["input"] else value

        return float((as_tuple(network(*inputs, hook=rounded))[0] - reference).square().mean())

    layers = [layer for layer in network.layers if layer.kind in LAYERS]
    return list(dict.fromkeys(layer.args["weight"] for layer in sorted(layers, key=harm, reverse=True)))


class Deployed(nn.Module):
    """A network as the exporters take it: a module, with its softmax back and its tables stored as int8."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.fp16 = network.copy(), network.quantization.precision == "fp16"
        graph = self.network
        for table in [n for n in graph.layers if n.kind == "embedding" and n.args["weight"] in network.scales]:
            name, indices = table.args["weight"], table.args["indices"]
            codes = graph.insert(
                table, table.op, weight=graph.add_tensor("codes", codes_of(network, name)), indices=indices
            )
            steps = graph.insert(
                table, table.op, weight=graph.add_tensor("steps", network.scales[name][:, None]), indices=indices
            )
            floats = graph.insert(table, "_to_copy.default", self=codes, dtype=torch.float32)
            graph.redirect(table.name, graph.insert(table, "mul.Tensor", self=floats, other=steps))
        if graph.tail:
            graph.outputs[0] = graph.insert(None, f"{graph.tail}.int", self=Ref(graph.outputs[0]), dim=-1)
        graph.drop_unused()
        for node in graph.nodes:
            if self.fp16 and node.args.get("dtype") == torch.float32:
                node.args["dtype"] = torch.float16
        for name, tensor in graph.tensors.items():
            self.register_parameter(name, nn.Parameter(self._narrow(tensor), requires_grad=False))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = {name: getattr(self, name) for name in self.network.tensors}
        outputs = as_tuple(self.network(*map(self._narrow, inputs), tensors=tensors))
        return tuple(each.float() if each.dtype == torch.float16 else each for each in outputs)

    def _narrow(self, tensor: Tensor) -> Tensor:
        return tensor.half() if self.fp16 and tensor.is_floating_point() else tensor
