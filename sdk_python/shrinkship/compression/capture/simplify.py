"""Rewrites that leave a network's function unchanged, and bring every library's graph to one canonical form.

Afterwards weights sit directly in `conv2d`, `linear` and `embedding` calls, with normalisation folded in, which is what
pruning, quantization and XNNPACK all look for. A rule gets a node, and returns the value that replaces it, or None if
it does not apply.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.capture.recurrent import expand_cell, unroll
from shrinkship.compression.capture.sequences import fuse_gelu, select_early, skip_flattening
from shrinkship.compression.graph.network import CONVOLUTIONS, LAYERS, LOGARITHMS, Network, Shapes
from shrinkship.compression.graph.node import Node, Ref

_SYNONYMS = {"subtract.Tensor": "sub.Tensor", "multiply.Tensor": "mul.Tensor", "divide.Tensor": "div.Tensor"}
_FIRST_RESULT_ONLY = {
    "max.dim": "amax.default",
    "min.dim": "amin.default",
    "max_pool1d_with_indices.default": "max_pool1d.default",
    "max_pool2d_with_indices.default": "max_pool2d.default",
    "max_pool3d_with_indices.default": "max_pool3d.default",
    "native_layer_norm.default": "layer_norm.default",
}
_BEFORE_LOGARITHM = (  # the operators that can lie between a filter bank and its logarithm
    *("add", "mul", "div", "clamp", "clamp_min", "maximum", "sqrt", "_to_copy", "clone"),
    *("permute", "transpose", "reshape", "view", "_unsafe_view", "slice", "unsqueeze", "squeeze"),
)


def simplify(network: Network, inputs: Sequence[Tensor], fixed_shapes: bool) -> None:
    """Rewrite in place. With `fixed_shapes`, only the batch size may differ from that of `inputs` from now on."""
    rules = [
        _canonicalize,
        _skip_no_op,
        _fold_constant,
        _fold_weight,
        _first_result,
        _merge_comparisons,
        _split_to_slice,
        _expand_batch_norm,
        _to_linear,
        _sink_permute,
    ]
    rules += [_fold_affine, _merge_affine, skip_flattening, fuse_gelu, select_early, expand_cell]
    rules += [unroll, _select_from_cat, _crop_kernel] if fixed_shapes else []
    changed = True
    while changed:
        network.drop_unused()
        shapes, changed = network.shapes(inputs), False
        for node in list(network.nodes):
            if node.kind == "getitem" and node.name not in network.outputs and not network.users(node.name):
                continue  # already replaced, together with another result of the same operator
            replacement = next((found for rule in rules if (found := rule(network, node, shapes))), None)
            if replacement:
                network.redirect(node.name, replacement)
                network.nodes.remove(node)
                shapes[replacement], changed = shapes[node.name], True


def _canonicalize(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    # A view fails on the channels-last tensors that training uses.
    if node.kind in ("view", "_unsafe_view") and "size" in node.args:
        return network.insert(node, "reshape.default", self=node.args["self"], shape=node.args["size"])
    if node.op == "transpose.int" and node.name in shapes:
        order, first, second = list(range(len(shapes[node.name]))), node.args["dim0"], node.args["dim1"]
        order[first], order[second] = order[second], order[first]
        return network.insert(node, "permute.default", self=node.args["self"], dims=order)
    if node.kind in CONVOLUTIONS and isinstance(node.args["padding"], str) and node.args["weight"] in shapes:
        sizes = zip(shapes[node.args["weight"]][2:], itertools.cycle(node.args["dilation"]))
        total_padding = [(size - 1) * dilation * (node.args["padding"] == "same") for size, dilation in sizes]
        changes: dict[str, Any] = {"padding": [each // 2 for each in total_padding]}
        if any(each % 2 for each in total_padding):
            extra = [side for each in reversed(total_padding) for side in (0, each % 2)]
            changes["input"] = network.insert(node, "pad.default", self=node.args["input"], pad=extra)
        return network.insert(node, f"{node.kind}.default", **node.args | changes)
    # Calibration reads every value, so none may be uninitialised.
    if node.op in ("empty.memory_format", "empty_like.default", "new_empty.default"):
        kept = {key: value for key, value in node.args.items() if key != "memory_format"}
        return network.insert(node, f"{node.kind.replace('empty', 'zeros')}.default", **kept)
    if node.kind == "convolution" and not node.args["transposed"]:  # the form that a decomposed program has
        kept = {key: value for key, value in node.args.items() if key not in ("transposed", "output_padding")}
        return network.insert(node, f"conv{len(shapes[node.name]) - 2}d.default", **kept)
    if node.kind == "glu" and node.name in shapes:
        half, args = shapes[node.name][node.args["dim"]], node.args
        value, gate = (network.insert(node, "slice.Tensor", **args, start=at, end=at + half) for at in (0, half))
        return network.insert(node, "mul.Tensor", self=value, other=network.insert(node, "sigmoid.default", self=gate))
    return network.insert(node, _SYNONYMS[node.op], **node.args) if node.op in _SYNONYMS else None


def _skip_no_op(network: Network, node: Node, _: Shapes) -> Ref | None:
    args = node.args
    is_no_op = (
        node.kind in ("clone", "alias", "detach", "contiguous", "lift_fresh_copy")
        or (node.kind == "permute" and args["dims"] == list(range(len(args["dims"]))))
        or (node.kind == "slice" and not args["start"] and args["end"] in (None, 2**63 - 1) and args["step"] == 1)
    )
    return Ref(args["self"]) if is_no_op else None


def _fold_constant(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Precompute a call on stored tensors, unless the result is larger or would untie a weight from an embedding."""
    if node.kind == "full" and not node.args["size"] and not node.refs:  # how Keras writes a scalar constant
        return network.add_tensor("number", node.call({}, torch.device("cpu")))
    # Renormalise every row now, not only those that are looked up.
    if node.kind == "embedding_renorm" and node.args["self"] in network.tensors:
        table = network.tensors[node.args["self"]]
        return network.add_tensor(node.args["self"], table.renorm(node.args["norm_type"], 0, node.args["max_norm"]))
    if not node.refs or node.name not in shapes or any(ref not in network.tensors for ref in node.refs):
        return None
    if node.kind in ("permute", "t") and any(user.kind == "embedding" for user in network.users(node.refs[0])):
        return None
    if math.prod(shapes[node.name]) > sum(network.tensors[ref].numel() for ref in node.refs):
        return None
    value = node.call(network.tensors, torch.device("cpu"))
    return None if value.is_complex() else network.add_tensor(node.refs[0], value)


def _fold_weight(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Precompute a layer's weight that is derived from other weights, as with a LoRA adapter or weight norm."""
    if node.kind not in LAYERS or network.producer(node.args["weight"]) is None:
        return None
    subgraph = network.copy()
    subgraph.outputs = [node.args["weight"]]
    subgraph.drop_unused()
    if any(ref in network.inputs for step in subgraph.nodes for ref in step.refs):
        return None
    if any(user.kind == "embedding" for name in subgraph.tensors for user in network.users(name)):
        return None
    values: dict[str, Any] = dict(subgraph.tensors)
    for step in subgraph.nodes:
        values[step.name] = step.call(values, torch.device("cpu"))
    network.redirect(node.args["weight"], network.add_tensor("weight", values[node.args["weight"]]))
    return network.insert(node, node.op, **node.args)


def _first_result(network: Network, node: Node, _: Shapes) -> Ref | None:
    """If only the first of an operator's results is read, use the operator that gives just that: `amax` for `max`."""
    source = network.producer(node.args["0"]) if node.kind == "getitem" else None
    if source is None or source.op not in _FIRST_RESULT_ONLY or any(n.args["1"] for n in network.users(source.name)):
        return None
    dims = {"dim": [source.args["dim"]]} if "dim" in source.args else {}
    return network.insert(node, _FIRST_RESULT_ONLY[source.op], **source.args | dims)


def _merge_comparisons(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Merge equal comparisons. Export can rewrite `y[choice == 1] = f(x[choice == 1])` only if both use one mask."""
    if node.kind not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return None
    first = next(each for each in network.nodes if each.op == node.op and each.args == node.args)
    return None if first is node or node.op.startswith("python.") or node.name in network.outputs else Ref(first.name)


def _split_to_slice(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    split = network.producer(node.args["0"]) if node.kind == "getitem" else None
    if split is None or split.kind not in ("unbind", "split", "split_with_sizes") or len(split.refs) > 1:
        return None
    source, dim, index = split.args["self"], split.args["dim"], node.args["1"]
    if split.kind == "unbind":
        return network.insert(node, "select.int", self=source, dim=dim, index=index)
    sizes = split.args.get("split_sizes") or [split.args["split_size"]] * (index + 1)
    return network.insert(
        node, "slice.Tensor", self=source, dim=dim, start=sum(sizes[:index]), end=sum(sizes[: index + 1])
    )


def _expand_batch_norm(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    norm = network.producer(node.args["0"]) if node.kind == "getitem" else None
    if norm is None or norm.kind != "_native_batch_norm_legit_no_training":
        return None
    weight, bias, mean, variance = (
        network.tensors.get(norm.args[key], default)
        for key, default in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1))
    )
    scale = weight * torch.rsqrt(variance + norm.args["eps"])
    shape = (-1, *[1] * (len(shapes[node.name]) - 2))
    scaled = network.insert(
        node, "mul.Tensor", self=norm.args["input"], other=network.add_tensor("scale", scale.view(shape))
    )
    return network.insert(
        node, "add.Tensor", self=scaled, other=network.add_tensor("shift", (bias - mean * scale).view(shape))
    )


def _to_linear(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Turn a product with a stored matrix into `linear`, since no quantizer takes a matmul for a layer.

    Keras's `Dense` and GPT-2's `Conv1D` are written that way.
    """
    if node.kind == "addmm" and node.args["alpha"] == node.args["beta"] == 1:
        bias, source, matrix = node.args["self"], node.args["mat1"], node.args["mat2"]
        if bias not in network.tensors or network.tensors[bias].ndim != 1:
            return None
    elif node.kind in ("matmul", "mm"):
        bias, source, matrix = None, node.args["self"], node.args.get("other") or node.args["mat2"]
    else:
        return None
    if matrix in network.tensors and network.tensors[matrix].ndim == 2:
        if network.tensors[matrix].min() >= 0 and _feeds_logarithm(network, node):
            return None  # a mel filter bank: it must not be trained, and its quiet bands would be rounded to zero
        return network.insert(
            node,
            "linear.default",
            input=source,
            weight=network.add_tensor(matrix, network.tensors[matrix].T),
            bias=bias,
        )
    transposed = network.producer(matrix)
    if transposed and transposed.kind in ("permute", "t") and transposed.args["self"] in network.weights:
        return network.insert(node, "linear.default", input=source, weight=transposed.args["self"], bias=bias)
    return None


def _feeds_logarithm(network: Network, node: Node) -> bool:
    return any(
        user.kind in LOGARITHMS or (user.kind in _BEFORE_LOGARITHM and _feeds_logarithm(network, user))
        for user in network.users(node.name)
    )


def _sink_permute(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Move a permute past element-wise operators and means, and merge it with the next permute.

    Keras permutes to channels-last after every convolution and back before the next. Once adjacent, the two cancel.
    """
    activations = [ref for ref in node.refs if ref not in network.tensors]
    if not (node.pointwise or node.kind in ("permute", "mean")) or not activations:
        return None
    permutes = [each for each in map(network.producer, activations) if each and each.kind == "permute"]
    if len(permutes) < len(activations) or any(each.args["dims"] != permutes[0].args["dims"] for each in permutes):
        return None
    source, order = permutes[0].args["self"], [dim % len(permutes[0].args["dims"]) for dim in permutes[0].args["dims"]]
    if node.kind == "permute":
        return network.insert(node, node.op, self=source, dims=[order[dim] for dim in node.args["dims"]])
    if order != [0, 2, 3, 1]:
        return None
    if node.kind == "mean":
        if sorted(dim % 4 for dim in node.args.get("dim") or ()) != [1, 2]:
            return None
        mean = network.insert(node, node.op, **node.args | {"self": source, "dim": [2, 3]})
        return network.insert(node, "permute.default", self=mean, dims=order) if node.args["keepdim"] else mean

    def channels_first(value: Any) -> Any:
        if not isinstance(value, Ref):
            return value
        if value in network.tensors:
            tensor = network.tensors[value]
            return network.add_tensor(value, tensor[(None,) * (4 - tensor.ndim)].permute(0, 3, 1, 2))
        return permutes[activations.index(value)].args["self"]

    inner = network.insert(node, node.op, **{key: channels_first(value) for key, value in node.args.items()})
    return network.insert(node, "permute.default", self=inner, dims=order)


def _fold_affine(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Fold a per-channel factor or offset into the weight and bias of the layer before it."""
    if node.op not in ("mul.Tensor", "add.Tensor", "sub.Tensor", "div.Tensor") or node.args.get("alpha", 1) != 1:
        return None
    layer, constant = network.producer(node.args["self"]), network.tensors.get(node.args["other"])
    if layer is None or constant is None or layer.kind not in LAYERS or network.sole_user(layer.name) is not node:
        return None
    weight = network.tensors.get(layer.args["weight"])
    if weight is None or (layer.args["bias"] and layer.args["bias"] not in network.tensors):
        return None
    after_channels = weight.ndim - 2
    per_channel = constant.ndim > after_channels and constant.numel() == constant.shape[-1 - after_channels]
    if not per_channel or constant.numel() != len(weight) or shapes.get(layer.name) != shapes[node.name]:
        return None
    constant = constant.flatten()
    constant = {"sub": -constant, "div": 1 / constant}.get(node.kind, constant)
    bias = network.tensors.get(layer.args["bias"], torch.zeros(len(weight)))
    if node.kind in ("mul", "div"):
        if len(network.users(layer.args["weight"])) > 1:
            return None
        network.tensors[layer.args["weight"]] = weight * constant.view(-1, *[1] * (weight.ndim - 1))
    layer.args["bias"] = network.add_tensor("bias", bias * constant if node.kind in ("mul", "div") else bias + constant)
    return Ref(layer.name)


def _merge_affine(network: Network, node: Node, _: Shapes) -> Ref | None:
    """Rewrite Keras's normalisation, `(x - mean) * scale + offset`, as one multiply and one add."""
    steps = [node]
    for op in ("mul.Tensor", "sub.Tensor"):
        before = network.producer(steps[-1].args.get("self"))
        if before is None or before.op != op or network.sole_user(before.name) is None:
            return None
        steps.append(before)
    if node.op != "add.Tensor" or any(
        n.args["other"] not in network.tensors or n.args.get("alpha", 1) != 1 for n in steps
    ):
        return None
    offset, scale, mean = (network.tensors[step.args["other"]] for step in steps)
    scaled = network.insert(node, "mul.Tensor", self=steps[2].args["self"], other=steps[1].args["other"])
    return network.insert(node, "add.Tensor", self=scaled, other=network.add_tensor("shift", offset - mean * scale))


def _select_from_cat(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Take one step of an unrolled recurrence directly, not from the concatenation of all its steps."""
    cat = network.producer(node.args["self"]) if node.kind == "select" and len(node.refs) == 1 else None
    if cat is None or cat.kind != "cat" or cat.args["dim"] != node.args["dim"] or node.args["dim"] == 0:
        return None
    if any(piece not in shapes or shapes[piece][cat.args["dim"]] != 1 for piece in cat.args["tensors"]):
        return None
    piece = cat.args["tensors"][node.args["index"]]
    return network.insert(node, "reshape.default", self=piece, shape=[-1, *shapes[node.name][1:]])


def _crop_kernel(network: Network, node: Node, shapes: Shapes) -> Ref | None:
    """Crop the kernel of a convolution with a 1x1 output to the part that overlaps its input.

    On a small image, the deep layers of a large network see one pixel, so most of each kernel only meets padding.
    """
    if node.op != "conv2d.default" or node.args["weight"] not in network.tensors or shapes[node.name][2:] != (1, 1):
        return None
    if not any(node.args["padding"]) or set(node.args["dilation"]) != {1} or node.args["input"] not in shapes:
        return None
    (top, left), (height, width) = node.args["padding"], shapes[node.args["input"]][2:]
    weight = network.tensors[node.args["weight"]][:, :, top : top + height, left : left + width]
    if weight.shape[2:] != (height, width):
        return None
    cropped = {"weight": network.add_tensor(node.args["weight"], weight), "padding": [0, 0], "stride": [1, 1]}
    return network.insert(node, node.op, **node.args | cropped)
