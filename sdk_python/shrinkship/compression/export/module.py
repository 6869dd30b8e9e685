"""Wraps a network as the `nn.Module` that the exporters trace."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.errors import MissingOperatorError
from shrinkship.compression.export.rewrites.complex_numbers import call_complex, is_complex
from shrinkship.compression.export.rewrites.masked_assignment import call_on_selections
from shrinkship.compression.export.rewrites.sizes import call_on_sizes, with_tensors_for_sizes
from shrinkship.compression.export.rewrites.substitutes import Substitutes
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.node import Node, Ref, apply
from shrinkship.compression.graph.weight_grid import codes_of

INT8_SCOPE = "in_int8"


class ExportModule(nn.Module):
    """The network with its final softmax, its embedding tables as int8, and only operators that the runtime has.

    The nodes named in `int8` run inside a submodule, `INT8_SCOPE`, by which a quantizer knows them in the traced graph.
    """

    def __init__(self, network: Network, substitutes: Substitutes, int8: Collection[str] = ()) -> None:
        super().__init__()
        graph = self.network = network.copy()
        self.substitutes, self.int8 = substitutes, int8
        self.add_module(INT8_SCOPE, _Scope())
        if graph.final_softmax:
            graph.outputs[0] = graph.insert(None, f"{graph.final_softmax}.int", self=Ref(graph.outputs[0]), dim=-1)
        for table in [n for n in graph.layers if n.kind == "embedding" and n.args["weight"] in network.scales]:
            codes, steps = (
                graph.insert(table, table.op, weight=self.add_parameter(name, rows), indices=table.args["indices"])
                for name, rows in quantized_parts(network, table.args["weight"]).items()
            )
            floats = graph.insert(table, "_to_copy.default", self=codes, dtype=torch.float32)
            graph.redirect(table.name, graph.insert(table, "mul.Tensor", self=floats, other=steps))
        graph.drop_unused()
        for name, tensor in graph.tensors.items():
            self.add_parameter(name, tensor)

    def add_parameter(self, name: str, tensor: Tensor) -> Ref:
        self.network.tensors[name] = tensor
        self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        return Ref(name)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = {name: getattr(self, name) for name in self.network.tensors}
        outputs = as_tuple(self.network(*inputs, tensors=tensors, call=self.call))
        return tuple(each.float() if each.dtype == torch.float16 else each for each in outputs)

    def call(self, node: Node, values: Mapping[str, Any], device: torch.device) -> Any:
        run = functools.partial(self._lowered, node, node.arguments(values, device))
        result = getattr(self, INT8_SCOPE)(run) if node.name in self.int8 else run()
        if result is None:  # a substitute gives only its operator's first result
            source = self.network.producer(node.args["0"])
            raise MissingOperatorError(f"the indices of {source.kind if source else node.kind}")
        return result

    def _lowered(self, node: Node, args: dict[str, Any]) -> Any:
        if node.op.startswith("python."):
            result = self.substitutes[node.op](**args) if node.op in self.substitutes else None
            return call_on_sizes(node, args) if result is None else result
        if is_complex(node, args):
            return call_complex(node, args)
        if (result := call_on_selections(node, args)) is not None:
            return result
        substitute = self.substitutes.get(node.op) or self.substitutes.get(node.kind)
        if substitute and (result := substitute(**args)) is not None:
            return result
        return apply(*with_tensors_for_sizes(node, args))


class _Scope(nn.Module):
    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def quantized_parts(network: Network, name: str) -> dict[str, Tensor]:
    """A weight's int8 codes and per-row steps. They are named after the weight, so tied layers share one copy."""
    return {f"{name}_codes": codes_of(network, name), f"{name}_steps": network.scales[name][:, None]}
