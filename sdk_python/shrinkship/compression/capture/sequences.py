"""Rules of `simplify` for sequence models: fewer operators, and no work on positions that nothing reads."""

import torch
from torch.nn import functional as F

from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref

_GELU_NODES = 8  # in the tanh approximation, when it is written out


def skip_flattening(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Run a linear layer on the sequence itself, where GPT-2 flattens the positions first and restores them after."""
    layer = network.producer(node.args["self"]) if node.kind == "reshape" and len(shapes[node.name]) > 2 else None
    flat = network.producer(layer.args["input"]) if layer and layer.kind == "linear" else None
    if layer is None or flat is None or flat.kind != "reshape" or network.sole_user(layer.name) is not node:
        return None
    source = flat.args["self"]
    if len(shapes.get(flat.name, ())) != 2 or shapes.get(source) != (*shapes[node.name][:-1], shapes[flat.name][1]):
        return None
    return network.insert(node, layer.op, **layer.args | {"input": source})


def fuse_gelu(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Replace the tanh approximation of GELU, written out, by the one operator. It is recognised by its values."""
    if node.op != "mul.Tensor" or len(node.refs) != 2:
        return None
    steps, sources = [node], set(node.refs)
    for earlier in reversed(network.nodes[: network.nodes.index(node)]):
        if len(sources) > 1 and earlier.name in sources and earlier.pointwise and len(steps) < _GELU_NODES:
            steps.append(earlier)
            sources = sources - {earlier.name} | set(earlier.refs)
    if len(sources) != 1 or not any(step.kind == "tanh" for step in steps):
        return None
    [source], points = sources, torch.cat([torch.linspace(-8, 8, 257), torch.tensor([-1e4, 1e4])])
    values = {str(source): points}
    for step in reversed(steps):
        values[step.name] = step.call(values, points.device)
    if not torch.allclose(values[node.name].float(), F.gelu(points, approximate="tanh"), atol=1e-6):
        return None
    return network.insert(node, "gelu.default", self=source, approximate="tanh")


def select_early(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Select a position before an operator that treats each position alone, if no other position is read.

    So a language model's head, and all of a transformer after its last attention, work on one position.
    """
    if node.kind != "select" or node.args["dim"] != 1 or len(shapes[node.name]) != 2:
        return None
    source, shape = network.producer(node.args["self"]), shapes.get(node.args["self"])
    readers = [each for each in network.users(node.args["self"]) if each.kind != "sym_size"]
    if (
        source is None
        or shape is None
        or source.name in network.outputs
        or any(each.args != node.args for each in readers)
    ):
        return None
    if readers[0] is not node:
        return Ref(readers[0].name)
    if len(readers) > 1:
        return None
    if source.kind == "reshape" and shapes.get(source.args["self"]) == shape:
        return network.insert(node, node.op, **node.args | {"self": source.args["self"]})
    along_channels = source.kind == "linear" or len(source.args.get("normalized_shape", ())) == 1
    # A value that another rule has just inserted has no shape yet, and so waits for the next pass.
    varying = (
        [source.args["input"]] if along_channels else [ref for ref in source.refs if len(shapes.get(ref, shape)) > 1]
    )
    if not along_channels and not (source.pointwise and varying and all(shapes.get(ref) == shape for ref in varying)):
        return None
    selected = {ref: network.insert(node, node.op, **node.args | {"self": ref}) for ref in varying}
    args = {key: selected.get(each, each) if isinstance(each, Ref) else each for key, each in source.args.items()}
    return network.insert(node, source.op, **args)
