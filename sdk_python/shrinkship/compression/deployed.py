"""A network as the exporters take it."""

from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.grid import codes_of
from shrinkship.compression.network import Network, Node, Ref, as_tuple

_FP16_MAX = 6e4


class Deployed(nn.Module):
    """A module with the network's softmax back, and its tables stored as int8."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        graph = self.network = network.copy()
        self.fp16 = network.quantization.precision == "fp16"
        if graph.tail:
            graph.outputs[0] = graph.insert(None, f"{graph.tail}.int", self=Ref(graph.outputs[0]), dim=-1)
        for table in [n for n in graph.layers if n.kind == "embedding" and n.args["weight"] in network.scales]:
            codes, steps = (
                graph.insert(table, table.op, weight=self.stored(name, rows), indices=table.args["indices"])
                for name, rows in quantized_parts(network, table.args["weight"]).items()
            )
            floats = graph.insert(table, "_to_copy.default", self=codes, dtype=torch.float32)
            graph.redirect(table.name, graph.insert(table, "mul.Tensor", self=floats, other=steps))
        graph.drop_unused()
        for node in graph.nodes:
            if self.fp16 and node.args.get("dtype") == torch.float32:
                node.args["dtype"] = torch.float16
        for name, tensor in graph.tensors.items():
            self.stored(name, tensor)

    def stored(self, name: str, tensor: Tensor) -> Ref:
        if self.fp16 and tensor.is_floating_point():
            tensor = tensor.clamp(-_FP16_MAX, _FP16_MAX).half()
        self.network.tensors[name] = tensor
        self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        return Ref(name)

    def after(self, node: Node, value: Any) -> Any:
        """What takes the place of a node's result."""
        return value

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = {name: getattr(self, name) for name in self.network.tensors}
        narrow = (each.half() if self.fp16 and each.is_floating_point() else each for each in inputs)
        outputs = as_tuple(self.network(*narrow, tensors=tensors, hook=self.after))
        return tuple(each.float() if each.dtype == torch.float16 else each for each in outputs)


def quantized_parts(network: Network, name: str) -> dict[str, Tensor]:
    """A weight's codes and its column of steps, under names that tied uses share."""
    return {f"{name}_codes": codes_of(network, name), f"{name}_steps": network.scales[name][:, None]}
