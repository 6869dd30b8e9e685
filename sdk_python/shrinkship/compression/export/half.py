"""Converts a network to float16, apart from the operators whose values float16 cannot hold."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.mixed_scales import has_huge_constant, is_layer
from shrinkship.compression.graph.network import LOGARITHMS, Network
from shrinkship.compression.graph.node import Node, Ref, renamed

_FP16_MAX, _FP16_MIN_NORMAL = 6e4, 6e-5  # roughly; smaller numbers lose digits, and are zero below 3e-8
_HEADROOM = 4  # a factor to spare, for data with larger values than the calibration rows
_ROWS = 16
# Their results outgrow float16, or a runtime has no float16 kernel for them.
_FLOAT32_OPS = (
    *("pow", "square", "exp", "sum", "cumsum", "prod", "var", "std", "linalg_", "rms_norm", "cdist", "grid_sampler"),
    *("fft_", "stft", "istft", "polar", "complex", "view_as_complex", "scatter_add", "scatter_reduce", "index_add"),
)


@torch.no_grad()
def out_of_range(network: Network, rows: Sequence[Tensor]) -> set[str]:
    """The nodes that read or give values near or past float16's largest, on some rows of real data."""
    found: set[str] = set()

    def record(name: str, value: Any) -> Any:
        if _is_float(value) and (value.abs() > _FP16_MAX / _HEADROOM).any():
            found.add(name)
        return value

    first_rows = [record(name, each[:_ROWS]) for name, each in zip(network.inputs, rows, strict=True)]
    network(*first_rows, hook=lambda node, value: record(node.name, value))
    return {node.name for node in network.nodes if node.name in found or found.intersection(node.refs)}


@torch.no_grad()
def in_float16(network: Network, inputs: Sequence[Tensor], keep_float32: Collection[str] = ()) -> Network:
    """A copy in which layers run in float16, as does each operator whose activations are all float16 already.

    Masks, epsilons, preprocessing before the first layer and the nodes in `keep_float32` stay float32.
    """
    graph = network.copy()
    floats = {
        name for name, each in [*graph.tensors.items(), *zip(graph.inputs, inputs, strict=True)] if _is_float(each)
    }

    def record(node: Node, value: Any) -> Any:
        if _is_float(value):
            floats.add(node.name)
        return value

    graph(*inputs, hook=record)
    before_logarithm: set[str] = set()  # a logarithm needs the small values that float16 rounds to zero
    for node in reversed(graph.nodes):
        if node.kind in LOGARITHMS or (
            node.name in before_logarithm and not is_layer(node) and node.kind != "sym_size"
        ):
            before_logarithm.update(node.refs)
    in_half: set[str] = set()
    casts: dict[str, Ref] = {}

    def cast(name: str, before: Node | None) -> Ref:
        if name in network.tensors and name not in casts:
            casts[name] = graph.add_tensor(name, graph.tensors[name].clamp(-_FP16_MAX, _FP16_MAX).half())
        elif name not in casts:
            dtype = torch.float32 if name in in_half else torch.float16
            casts[name] = graph.insert(before, "_to_copy.default", self=Ref(name), dtype=dtype)
        return casts[name]

    for node in list(graph.nodes):
        activations = [ref for ref in node.refs if ref in floats and ref not in network.tensors]
        needs_float32 = (node.kind.startswith(_FLOAT32_OPS) and node.kind != "expand") or has_huge_constant(
            network, node
        )
        needs_float32 = needs_float32 or _has_epsilon(network, node) or node.name in before_logarithm
        inputs_in_half = (
            in_half.issuperset(activations) and not needs_float32
            if activations
            else node.kind == "getitem" and node.args["0"] in in_half
        )
        if (is_layer(node) or node.kind == "embedding" or inputs_in_half) and node.name not in keep_float32:
            in_half.add(node.name)
            if node.args.get("dtype") == torch.float32:
                node.args["dtype"] = torch.float16
        for ref in node.refs if node.kind != "sym_size" else ():
            if ref in floats and (ref in in_half) != (node.name in in_half):
                node.args = {key: renamed(value, ref, cast(ref, node)) for key, value in node.args.items()}
    graph.outputs = [cast(name, None) if name in in_half and name in floats else name for name in graph.outputs]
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
    return any(0 < abs(each) < _FP16_MIN_NORMAL for each in numbers)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
