"""A network as the exporters take it, with as little as possible left outside the runtime's fast kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shrinkship.compression.grid import codes_of
from shrinkship.compression.network import Network, Node, Ref, as_tuple, renamed

_MASKED = -3e4  # an attention score that counts for nothing, and fits in fp16


class Deployed(nn.Module):
    """Its softmax is back, and its tables are int8. Given `fixed` inputs, it takes only others of their shapes."""

    def __init__(self, network: Network, fixed: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.network, self.fp16 = network.copy(), network.quantization.precision == "fp16"
        graph = self.network
        if graph.tail:
            graph.outputs[0] = graph.insert(None, f"{graph.tail}.int", self=Ref(graph.outputs[0]), dim=-1)
        if fixed:
            _spell_out(graph, fixed)
            _precompute(graph, fixed)
        for table in [n for n in graph.layers if n.kind == "embedding" and n.args["weight"] in network.scales]:
            _store_as_codes(graph, table, network)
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


def _store_as_codes(graph: Network, table: Node, network: Network) -> None:
    name = table.args["weight"]
    codes, steps = (
        graph.insert(table, table.op, weight=graph.add_tensor(hint, rows), indices=table.args["indices"])
        for hint, rows in (("codes", codes_of(network, name)), ("steps", network.scales[name][:, None]))
    )
    floats = graph.insert(table, "_to_copy.default", self=codes, dtype=torch.float32)
    graph.redirect(table.name, graph.insert(table, "mul.Tensor", self=floats, other=steps))


@torch.no_grad()
def _spell_out(graph: Network, inputs: Sequence[Tensor]) -> None:
    """Attention and cubes, as products. Left to the exporter, they become operators that XNNPACK lacks."""
    known: dict[str, Any] = {**graph.tensors, **dict(zip(graph.inputs, inputs, strict=True))}
    graph(*inputs, hook=lambda node, value: known.setdefault(node.name, value))
    for node in list(graph.nodes):
        if node.op == "pow.Tensor_Scalar" and node.args["exponent"] == 3:
            square = graph.insert(node, "mul.Tensor", self=node.args["self"], other=node.args["self"])
            plain = graph.insert(node, "mul.Tensor", self=square, other=node.args["self"])
        elif node.kind == "scaled_dot_product_attention" and not node.args["enable_gqa"]:
            plain = _attention(graph, node, known)
        else:
            continue
        known[plain] = known[node.name]
        graph.redirect(node.name, plain)
    graph.drop_unused()


def _attention(graph: Network, node: Node, known: dict[str, Any]) -> Ref:
    args, mask = node.args, node.args["attn_mask"]
    query, key = known[args["query"]], known[args["key"]]
    scaled = graph.insert(node, "mul.Tensor", self=args["query"], other=args["scale"] or query.shape[-1] ** -0.5)
    turned = graph.insert(node, "transpose.int", self=args["key"], dim0=key.ndim - 2, dim1=key.ndim - 1)
    scores = graph.insert(node, "matmul.default", self=scaled, other=turned)
    if args["is_causal"]:
        mask = graph.add_tensor("causal", torch.full((query.shape[-2], key.shape[-2]), _MASKED).triu(1))
    elif mask and known[mask].dtype == torch.bool:
        hidden = graph.insert(node, "logical_not.default", self=mask)
        hidden = graph.insert(node, "_to_copy.default", self=hidden, dtype=torch.float32)
        mask = graph.insert(node, "mul.Tensor", self=hidden, other=_MASKED)
    elif mask:
        mask = graph.insert(node, "clamp.default", self=mask, min=_MASKED)
    if mask:
        scores = graph.insert(node, "add.Tensor", self=scores, other=mask)
    shares = graph.insert(node, "softmax.int", self=scores, dim=-1)
    return graph.insert(node, "matmul.default", self=shares, other=args["value"])


@torch.no_grad()
def _precompute(graph: Network, inputs: Sequence[Tensor]) -> None:
    """Work out now what depends on the inputs' shapes alone: sizes, positions, masks and initial states."""
    constant, weights, values = set(graph.tensors), graph.weights, {}

    def note(node: Node, value: Any) -> Any:
        # A float copy of most of a table would outweigh the table's codes.
        bulky = any(4 * value.numel() > weights[ref].numel() for ref in node.refs if ref in weights and node in layers)
        if node.kind == "sym_size" or (constant.issuperset(node.refs) and not bulky):
            constant.add(node.name)
            values[node.name] = value
        return value

    layers = graph.layers
    graph(*inputs, hook=note)
    for node in list(graph.nodes):
        value = values.get(node.name)
        if isinstance(value, Tensor) and node.name not in graph.outputs:
            graph.tensors[node.name] = value.clone(memory_format=torch.contiguous_format)
            graph.nodes.remove(node)
        elif isinstance(value, int | float):
            for user in graph.users(node.name):
                user.args = {key: renamed(each, node.name, value) for key, each in user.args.items()}
