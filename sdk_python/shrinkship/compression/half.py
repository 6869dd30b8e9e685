"""A network in float16, apart from the steps whose values float16 cannot hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.joins import has_huge_constant, is_layer
from shrinkship.compression.network import Network, Node, Ref, renamed

_LARGEST = 6e4
# Their results outgrow float16, or a runtime has no float16 kernel for them.
_WIDE = (
    *("pow", "square", "exp", "sum", "cumsum", "prod", "var", "std", "linalg_", "rms_norm", "cdist", "grid_sampler"),
    *("fft_", "stft", "istft", "polar", "complex", "view_as_complex", "scatter_add", "scatter_reduce", "index_add"),
)


@torch.no_grad()
def in_float16(network: Network, inputs: Sequence[Tensor]) -> Network:
    """Layers work in float16, and so does each step that reads nothing wider. Masks and front ends stay float32."""
    graph = network.copy()
    floats = {
        name for name, each in [*graph.tensors.items(), *zip(graph.inputs, inputs, strict=True)] if _is_float(each)
    }

    def note(node: Node, value: Any) -> Any:
        if _is_float(value):
            floats.add(node.name)
        return value

    graph(*inputs, hook=note)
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
        follows = narrow.issuperset(live) and not wide if live else node.kind == "getitem" and node.args["0"] in narrow
        if is_layer(node) or node.kind == "embedding" or follows:
            narrow.add(node.name)
            if node.args.get("dtype") == torch.float32:
                node.args["dtype"] = torch.float16
        for ref in node.refs if node.kind != "sym_size" else ():
            if ref in floats and (ref in narrow) != (node.name in narrow):
                node.args = {key: renamed(value, ref, cast(ref, node)) for key, value in node.args.items()}
    graph.outputs = [cast(name, None) if name in narrow and name in floats else name for name in graph.outputs]
    graph.drop_unused()
    return graph


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
