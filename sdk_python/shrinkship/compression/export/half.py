"""A network in float16, apart from the steps whose values float16 cannot hold."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.mixed_scales import has_huge_constant, is_layer
from shrinkship.compression.graph.network import LOGARITHMS, Network
from shrinkship.compression.graph.node import Node, Ref, renamed

_LARGEST, _SMALLEST = 6e4, 6e-5  # smaller numbers lose digits, and are zero from 3e-8
_HEADROOM = 4  # for rows that have not been seen
_ROWS = 16
# Their results outgrow float16, or a runtime has no float16 kernel for them.
_WIDE = (
    *("pow", "square", "exp", "sum", "cumsum", "prod", "var", "std", "linalg_", "rms_norm", "cdist", "grid_sampler"),
    *("fft_", "stft", "istft", "polar", "complex", "view_as_complex", "scatter_add", "scatter_reduce", "index_add"),
)


@torch.no_grad()
def out_of_range(network: Network, rows: Sequence[Tensor]) -> set[str]:
    """The nodes that read or give values near or past float16's largest, on some rows of real data."""
    found: set[str] = set()

    def note(name: str, value: Any) -> Any:
        if _is_float(value) and (value.abs() > _LARGEST / _HEADROOM).any():
            found.add(name)
        return value

    few = [note(name, each[:_ROWS]) for name, each in zip(network.inputs, rows, strict=True)]
    network(*few, hook=lambda node, value: note(node.name, value))
    return {node.name for node in network.nodes if node.name in found or found.intersection(node.refs)}


@torch.no_grad()
def in_float16(network: Network, inputs: Sequence[Tensor], kept: Collection[str] = ()) -> Network:
    """Layers work in float16, and so does each step that reads nothing wider.

    Masks, front ends and the nodes in `kept` stay float32.
    """
    graph = network.copy()
    floats = {
        name for name, each in [*graph.tensors.items(), *zip(graph.inputs, inputs, strict=True)] if _is_float(each)
    }

    def note(node: Node, value: Any) -> Any:
        if _is_float(value):
            floats.add(node.name)
        return value

    graph(*inputs, hook=note)
    before_logarithm: set[str] = set()  # it reads a small probability's digits, which float16 drops
    for node in reversed(graph.nodes):
        if node.kind in LOGARITHMS or (
            node.name in before_logarithm and not is_layer(node) and node.kind != "sym_size"
        ):
            before_logarithm.update(node.refs)
    narrow: set[str] = set()
    casts: dict[str, Ref] = {}

    def cast(name: str, before: Node | None) -> Ref:
        if name in network.tensors and name not in casts:
            casts[name] = graph.add_tensor(name, graph.tensors[name].clamp(-_LARGEST, _LARGEST).half())
        elif name not in casts:
            dtype = torch.float32 if name in narrow else torch.float16
            casts[name] = graph.insert(before, "_to_copy.default", self=Ref(name), dtype=dtype)
        return casts[name]

    for node in list(graph.nodes):
        live = [ref for ref in node.refs if ref in floats and ref not in network.tensors]
        wide = (node.kind.startswith(_WIDE) and node.kind != "expand") or has_huge_constant(network, node)
        wide = wide or _has_epsilon(network, node) or node.name in before_logarithm
        follows = narrow.issuperset(live) and not wide if live else node.kind == "getitem" and node.args["0"] in narrow
        if (is_layer(node) or node.kind == "embedding" or follows) and node.name not in kept:
            narrow.add(node.name)
            if node.args.get("dtype") == torch.float32:
                node.args["dtype"] = torch.float16
        for ref in node.refs if node.kind != "sym_size" else ():
            if ref in floats and (ref in narrow) != (node.name in narrow):
                node.args = {key: renamed(value, ref, cast(ref, node)) for key, value in node.args.items()}
    graph.outputs = [cast(name, None) if name in narrow and name in floats else name for name in graph.outputs]
    graph.drop_unused()
    return graph


def _has_epsilon(network: Network, node: Node) -> bool:
    """Whether it adds, or clamps at, a number that is there to keep a divisor or a logarithm from zero."""
    if node.kind not in ("add", "clamp", "clamp_min", "maximum"):
        return False
    numbers = [each for each in node.args.values() if isinstance(each, float)]
    numbers += [
        float(each) for ref in node.refs if (each := network.tensors.get(ref)) is not None and each.numel() == 1
    ]
    return any(0 < abs(each) < _SMALLEST for each in numbers)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
