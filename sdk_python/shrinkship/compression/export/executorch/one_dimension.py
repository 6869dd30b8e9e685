"""Runs 1-D convolutions as 2-D ones of height one.

XNNPACK has only the latter. Left to it, every 1-D convolution is reshaped and transposed before and after, which takes
longer than a small layer itself.
"""

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref, renamed

# The 2-D operator of each, and for its arguments the value that they take along the height.
_IN_TWO_DIMENSIONS = {
    "conv1d.default": ("conv2d.default", {"stride": 1, "padding": 0, "dilation": 1}),
    "adaptive_avg_pool1d.default": ("adaptive_avg_pool2d.default", {"output_size": 1}),
}
_BETWEEN = ("relu", "relu6", "hardtanh", "add")


def lift_convolutions(graph: Network, shapes: Shapes) -> None:
    """Rewrite in place, keeping the nodes' names. Only the batch size may differ from that in `shapes`."""
    lifted: set[str] = set()

    def reshaped(before: Node | None, value: str, *height: int) -> Ref:
        _, channels, length = shapes[value]
        return graph.insert(before, "reshape.default", self=Ref(value), shape=[-1, channels, *height, length])

    weights = {n.args["weight"] for n in graph.layers if n.op == "conv1d.default" and len(shapes[n.name]) == 3}
    weights = {name for name in weights if all(user.op == "conv1d.default" for user in graph.users(name))}
    as_images: dict[str, Ref] = {}
    for node in list(graph.nodes):
        is_layer = node.op == "conv1d.default" and node.args["weight"] in weights
        reads_lifted = bool(node.refs) and lifted.issuperset(node.refs)
        if is_layer and (source := node.args["input"]) not in lifted:
            node.args["input"] = as_images[source] = as_images.get(source) or reshaped(node, source, 1)
        if is_layer or (reads_lifted and node.op in _IN_TWO_DIMENSIONS):
            node.op, heights = _IN_TWO_DIMENSIONS[node.op]
            node.args |= {key: [height, _only(node.args[key])] for key, height in heights.items()}
        elif not (reads_lifted and node.kind in _BETWEEN):
            for ref in [each for each in dict.fromkeys(node.refs) if each in lifted]:
                plain = reshaped(node, ref)
                node.args = {key: renamed(value, ref, plain) for key, value in node.args.items()}
            continue
        lifted.add(node.name)
    graph.outputs = [reshaped(None, name) if name in lifted else name for name in graph.outputs]
    graph.tensors |= {name: graph.tensors[name].unsqueeze(2) for name in weights}


def _only(sizes: int | list[int]) -> int:
    return sizes if isinstance(sizes, int) else sizes[0]
