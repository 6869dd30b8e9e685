"""Students derived from a network by changing its structure. Each starts from the weights that it can keep.

Every function returns None if the network has nothing that it applies to.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref, defaults
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.techniques.refit import refit

LEAST_RESIZED_SIDE = 64
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "elu", "tanh")


def strided(network: Network, shapes: Shapes) -> Network | None:
    """A convolution that is pooled at once computes four values to keep one. Let it stride instead."""
    student = network.copy()
    for layer in student.layers:
        last = _through_activation(student, layer)
        pool = student.sole_user(last.name)
        if layer.op != "conv2d.default" or pool is None or pool.kind not in ("max_pool2d", "avg_pool2d"):
            continue
        before, after = shapes[layer.name][2:], shapes[pool.name][2:]
        if tuple(math.ceil(size / 2) for size in before) == after:
            layer.args["stride"] = [2 * step for step in layer.args["stride"]]
            student.redirect(pool.name, last.name)
    return _if_changed(network, student)


def early_stride(network: Network, shapes: Shapes) -> Network | None:
    """Halve the image in the first convolution, not at the first pooling. The layers between cost a quarter."""
    student = network.copy()
    first = next((layer for layer in student.layers if layer.op == "conv2d.default"), None)
    if first is None or set(first.args["stride"]) != {1}:
        return None
    node: Node | None = first
    while node and shapes.get(node.name, ())[2:] == shapes[first.name][2:]:
        node = student.sole_user(node.name)
    if node is None or shapes.get(node.name, ())[2:] != tuple(math.ceil(size / 2) for size in shapes[first.name][2:]):
        return None
    if node.kind in ("max_pool2d", "avg_pool2d"):
        student.redirect(node.name, node.args["self"])
    elif node.op == "conv2d.default" and shapes[node.name][2:] != (1, 1):
        node.args["stride"] = [1, 1]
    else:
        return None
    first.args["stride"] = [2, 2]
    student.drop_unused()
    return student


def shallower(network: Network, shapes: Shapes) -> Network | None:
    """Drop every other residual branch or, in a plain stack, the costliest convolution that feeds another."""
    student = network.copy()
    branches = [
        (node, skip) for node in student.nodes if node.op == "add.Tensor" and (skip := _skip(student, node, shapes))
    ]
    # A transformer's branches alternate between attention and feed-forward, and go in pairs.
    per_block = 2 if student.has_attention else 1
    for index, (node, skip) in enumerate(branches):
        if (len(branches) - 1 - index) // per_block % 2 == 0 and (per_block == 1 or len(branches) > 2):
            student.redirect(node.name, node.args[skip])
    if not branches:
        _merge_convolutions(student, shapes)
    return _if_changed(network, student)


def depthwise(network: Network, shapes: Shapes) -> Network | None:
    """Each wide convolution becomes the depthwise and pointwise pair that is nearest to it."""
    student = network.copy()
    for layer in student.layers:
        weight = student.tensors[layer.args["weight"]]
        if (
            layer.op != "conv2d.default"
            or layer.args["groups"] > 1
            or weight[0, 0].numel() == 1
            or min(weight.shape[:2]) < 24
        ):
            continue
        mix, filters = _factors(weight.flatten(2).transpose(0, 1), 1)
        spatial = {
            "weight": student.add_tensor("filters", filters.view(-1, 1, *weight.shape[2:])),
            "groups": len(filters),
        }
        _split_layer(student, layer, spatial, mix.permute(1, 0, 2)[..., None])
    return _if_changed(network, student)


def low_rank(network: Network, shapes: Shapes) -> Network | None:
    """Each large matrix becomes the product of two thin ones, with half its weights or fewer."""
    student, total = network.copy(), network.parameters
    for name, weight in network.weights.items():
        users, matrix = student.users(name), weight.flatten(1)
        rank = int(matrix.numel() / sum(matrix.shape) / 2) // 8 * 8
        plain = all(
            n.op in ("linear.default", "conv2d.default", "embedding.default") and n.args.get("groups", 1) == 1
            for n in users
        )
        if not plain or rank < 8 or weight.numel() < total / max(2 * len(network.weights), 5):
            continue
        outer, inner = _factors(matrix, rank)
        outer_ref = student.add_tensor("outer", outer.view(*outer.shape, *[1] * (weight.ndim - 2)))
        inner_ref = student.add_tensor("inner", inner.view(rank, *weight.shape[1:]))
        for user in users:
            if user.kind == "embedding":  # a table that is tied to the head shares the head's factor
                rows = student.insert(user, user.op, **user.args | {"weight": outer_ref})
                wide = student.insert(user, "linear.default", input=rows, weight=student.add_tensor("widen", inner.T))
                student.redirect(user.name, wide)
            else:
                _split_layer(student, user, {"weight": inner_ref}, outer_ref)
    return _if_changed(network, student)


def lower_resolution(network: Network, shapes: Shapes, share: float = 3 / 4) -> Network | None:
    """Resize the image inside the network, so that it takes the same input and its layers work on fewer pixels.

    If the last layers need their size as it was, the image is halved, and the last strided convolution strides no more.
    """
    first = next((layer for layer in network.layers if layer.op == "conv2d.default"), None)
    source = shapes[first.args["input"]] if first else ()
    if first is None or len(source) != 4 or min(source[2:]) < LEAST_RESIZED_SIDE:
        return None

    def resized(op: str, image: str, **args: object) -> Network:
        student = network.copy()
        layer = student.nodes[network.nodes.index(first)]
        layer.args["input"] = student.insert(layer, op, **{image: layer.args["input"]}, **args)
        return student

    size = [round(share * side / 8) * 8 for side in source[2:]]
    smaller = resized("upsample_bilinear2d.vec", "input", output_size=size, align_corners=False, scale_factors=None)
    halved = resized("avg_pool2d.default", "self", kernel_size=[2, 2], stride=[2, 2])
    strided = [layer for layer in halved.layers if layer.op == "conv2d.default" and set(layer.args["stride"]) == {2}]
    for layer in strided:  # a residual block may stride on both of its branches
        if shapes[layer.name][2:] == shapes[strided[-1].name][2:]:
            layer.args["stride"] = [1, 1]
    options = [smaller, halved] if len(strided) > 1 else [smaller]
    return next((each for each in options if _keeps_outputs(each, shapes)), None)


def derive(network: Network, inputs: Sequence[Tensor], kind: str) -> Network | None:
    """The student of one of the `STUDENTS` kinds, with its layers refitted to the network's results on `inputs`."""
    student = STUDENTS[kind](network, network.shapes([each[:2] for each in inputs]))
    if student:
        restore_moments(student, inputs, measure_moments(network, inputs))
        refit(student, network, inputs)
    return student


STUDENTS: dict[str, Callable[[Network, Shapes], Network | None]] = {
    "strided": strided,
    "early-stride": early_stride,
    "shallower": shallower,
    "depthwise": depthwise,
    "low-rank": low_rank,
    "lower-resolution": lower_resolution,
}


def _if_changed(network: Network, student: Network) -> Network | None:
    student.drop_unused()
    return None if [node.name for node in student.nodes] == [node.name for node in network.nodes] else student


def _keeps_outputs(network: Network, shapes: Shapes) -> bool:
    try:
        after = network.shapes([torch.zeros(shapes[name]) for name in network.inputs])
    except (RuntimeError, IndexError):
        return False
    return all(after[name] == shapes[name] for name in network.outputs)


def _through_activation(network: Network, layer: Node) -> Node:
    user = network.sole_user(layer.name)
    return user if user and user.kind in _ACTIVATIONS else layer


def _skip(network: Network, add: Node, shapes: Shapes) -> str | None:
    """Which argument of `add` is the skip connection: the one from which the other is computed, through weights."""
    for skip, branch in (("self", "other"), ("other", "self")):
        source = add.args[skip]
        if isinstance(source, Ref) and shapes.get(source) == shapes[add.name]:
            plain, weighted = {str(source)}, set[str]()
            for node in network.nodes:
                if weighted.intersection(node.refs) or (plain.intersection(node.refs) and "weight" in node.args):
                    weighted.add(node.name)
                elif plain.intersection(node.refs):
                    plain.add(node.name)
            if add.args[branch] in weighted:
                return skip
    return None


def _merge_convolutions(network: Network, shapes: Shapes) -> None:
    """Merge the costliest convolution into the one before it, with its kernel summed to 1x1."""
    pairs = []
    for first in network.layers:
        second = network.sole_user(_through_activation(network, first).name)
        if second and all(
            n.op == "conv2d.default" and n.args["groups"] == 1 and n in network.layers for n in (first, second)
        ):
            steps = zip(shapes[first.name][2:], second.args["stride"], strict=True)
            if tuple(math.ceil(size / step) for size, step in steps) == shapes[second.name][2:]:
                pairs.append(
                    (math.prod(shapes[second.name]) * math.prod(shapes[second.args["weight"]][1:]), first, second)
                )
    if pairs:
        _, first, second = max(pairs, key=lambda pair: pair[0])
        mix = network.tensors[second.args["weight"]].sum((2, 3)) / 2  # about half passes the activation between
        weight = network.add_tensor("merged", torch.einsum("om,mihw->oihw", mix, network.tensors[first.args["weight"]]))
        stride = [one * two for one, two in zip(first.args["stride"], second.args["stride"], strict=True)]
        second.args = first.args | {"weight": weight, "bias": second.args["bias"], "stride": stride}


def _factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    count_work(macs=10 * matrix.numel() * min(matrix.shape[-2:]))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    root = values[..., :rank].sqrt()
    return (left[..., :rank] * root[..., None, :]).contiguous(), (root[..., None] * right[..., :rank, :]).contiguous()


def _split_layer(network: Network, layer: Node, first: dict[str, object], mix: Tensor | Ref) -> None:
    """Replace `layer` by a copy with the arguments `first`, then a pointwise layer with `mix` and the bias."""
    inner = network.insert(layer, layer.op, **layer.args | first | {"bias": None})
    weight = mix if isinstance(mix, Ref) else network.add_tensor("mix", mix)
    layer.args = defaults(layer.op) | {"input": inner, "weight": weight, "bias": layer.args["bias"]}
