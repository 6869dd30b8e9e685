"""Last rewrites for ExecuTorch, so that as little as possible runs outside XNNPACK."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.export.executorch.one_dimension import lift_convolutions
from shrinkship.compression.export.rewrites.attention_masks import MASKED, MaskTerms, mask_terms
from shrinkship.compression.graph.network import CONVOLUTIONS, Network
from shrinkship.compression.graph.node import Node, Ref, renamed


@torch.no_grad()
def for_xnnpack(network: Network, inputs: Sequence[Tensor], dynamic: bool) -> Network:
    """An equivalent network for XNNPACK. Unless `dynamic`, it takes only the shapes of `inputs`.

    Static int8 keeps its batch size free even then, since it is calibrated in batches.
    """
    fixed = not dynamic and network.quantization.precision != "int8"
    graph = dataclasses.replace(network.copy(), scales=dict(network.scales), quantization=network.quantization)
    examples: dict[str, Any] = {**graph.tensors, **dict(zip(graph.inputs, inputs, strict=True))}
    graph(*inputs, hook=lambda node, value: examples.setdefault(node.name, value))
    masks: dict[str, MaskTerms] = {}
    for node in list(graph.nodes):
        if replacement := _rewrite_for_any_shape(graph, node, examples) or (
            fixed and _rewrite_for_fixed_shape(graph, node, examples, masks)
        ):
            examples[replacement] = examples[node.name]
            graph.redirect(node.name, replacement)
    graph.drop_unused()
    if fixed:
        _fold_constants(graph, inputs)
    _unshare(graph)
    if not dynamic and graph.quantization.precision == "int8":
        lift_convolutions(graph, graph.shapes(inputs))
    return graph


def _unshare(graph: Network) -> None:
    """Give each call its own copy of a shared tensor. The file still stores equal tensors once.

    The quantizer skips a convolution whose weight it has already seen, and an int32 bias depends on its input's scale.
    """
    seen = set()
    biases = ("bias",) if graph.quantization.precision == "int8" else ()
    for layer in graph.layers:
        for key in ("weight", "bias") if layer.kind in CONVOLUTIONS else biases:
            if (name := layer.args.get(key, "")) in seen:
                layer.args[key] = graph.add_tensor(name, graph.tensors[name].clone())
                if name in graph.scales:
                    graph.scales[layer.args[key]] = graph.scales[name]
            elif name in graph.tensors:
                seen.add(name)


def _rewrite_for_any_shape(graph: Network, node: Node, examples: dict[str, Any]) -> Ref | None:
    source = node.args.get("self")
    if node.op == "pow.Tensor_Scalar" and node.args["exponent"] == 3:
        scores_shape = graph.insert(node, "mul.Tensor", self=source, other=source)
        return graph.insert(node, "mul.Tensor", self=scores_shape, other=source)
    if node.kind == "hardsigmoid":  # the exporter's own form casts two integers at every call
        sixth = graph.insert(node, "div.Tensor", self=source, other=6.0)
        shifted = graph.insert(node, "sub.Tensor", self=sixth, other=-0.5)
        return graph.insert(node, "clamp.default", self=shifted, min=0.0, max=1.0)
    if node.kind == "prelu" and (rank := examples[node.name].ndim) != 4:  # XNNPACK accepts it, and then fails
        slope = graph.add_tensor("slope", examples[node.args["weight"]].view(-1, *[1] * (rank - 2)))
        above = graph.insert(node, "relu.default", self=source)
        below = graph.insert(node, "sub.Tensor", self=source, other=above)
        leak = graph.insert(node, "mul.Tensor", self=below, other=slope)
        return graph.insert(node, "add.Tensor", self=above, other=leak)
    return None


def _rewrite_for_fixed_shape(
    graph: Network, node: Node, examples: dict[str, Any], masks: dict[str, MaskTerms]
) -> Ref | None:
    args = node.args
    if node.op == "select.int" and len(node.refs) == 1 and examples[node.name].is_floating_point():
        dim = args["dim"] % examples[args["self"]].ndim
        start = args["index"] % examples[args["self"]].shape[dim]
        piece = graph.insert(node, "slice.Tensor", self=args["self"], dim=dim, start=start, end=start + 1)
        return graph.insert(node, "reshape.default", self=piece, shape=list(examples[node.name].shape))
    if node.kind == "layer_norm" and len(args["normalized_shape"]) == 1 and graph.quantization.precision != "fp16":
        return _layer_norm(graph, node, list(examples[node.name].shape))
    if (
        node.kind == "scaled_dot_product_attention"
        and examples[args["query"]].shape[:-2] == examples[args["key"]].shape[:-2]
    ):
        return _attention(graph, node, examples, masks)
    return None


def _layer_norm(graph: Network, node: Node, shape: list[int]) -> Ref:
    """Layer normalisation from operators that XNNPACK has, so that a transformer stays in one delegate."""

    def step(op: str, value: Ref, **args: Any) -> Ref:
        return graph.insert(node, op, self=value, **args)

    def mean(value: Ref) -> Ref:  # XNNPACK's only mean is over the pixels of an image
        image = step("reshape.default", value, shape=[1, -1, shape[-1], 1])
        return step("reshape.default", step("mean.dim", image, dim=[2, 3], keepdim=True), shape=[*shape[:-1], 1])

    centred = step("sub.Tensor", node.args["input"], other=mean(node.args["input"]))
    variance = step("add.Tensor", mean(step("mul.Tensor", centred, other=centred)), other=node.args["eps"])
    result = step("mul.Tensor", centred, other=step("rsqrt.default", variance))
    for op, key in (("mul.Tensor", "weight"), ("add.Tensor", "bias")):
        result = step(op, result, other=node.args[key]) if node.args[key] else result
    return result


def _attention(graph: Network, node: Node, examples: dict[str, Any], masks: dict[str, MaskTerms]) -> Ref:
    """Attention as bmm and softmax. The exporter's form checks for masked rows with operators that XNNPACK lacks."""
    args, mask, factor = node.args, node.args["attn_mask"], None
    query, key = examples[args["query"]], examples[args["key"]]
    scaled = graph.insert(node, "mul.Tensor", self=args["query"], other=args["scale"] or query.shape[-1] ** -0.5)

    def stacked(value: Ref, *matrix: int) -> Ref:
        return graph.insert(node, "reshape.default", self=value, shape=[-1, *matrix])

    key_transposed = graph.insert(node, "permute.default", self=stacked(args["key"], *key.shape[-2:]), dims=[0, 2, 1])
    scores = graph.insert(node, "bmm.default", self=stacked(scaled, *query.shape[-2:]), mat2=key_transposed)
    scores_shape = [*query.shape[:-1], key.shape[-2]]
    if args["is_causal"]:
        mask = graph.add_tensor("causal", torch.full((query.shape[-2], key.shape[-2]), MASKED).triu(1))
    elif mask:
        if mask not in masks:
            masks[mask] = mask_terms(graph, node, examples[mask])
        mask, factor = masks[mask]
    if mask:
        scores = graph.insert(node, "reshape.default", self=scores, shape=scores_shape)
        scores = stacked(graph.insert(node, "add.Tensor", self=scores, other=mask), *scores_shape[-2:])
    probabilities = graph.insert(node, "softmax.int", self=scores, dim=-1)
    attended = graph.insert(
        node, "bmm.default", self=probabilities, mat2=stacked(args["value"], *examples[args["value"]].shape[-2:])
    )
    result = graph.insert(node, "reshape.default", self=attended, shape=list(examples[node.name].shape))
    return graph.insert(node, "mul.Tensor", self=result, other=factor) if factor else result


@torch.no_grad()
def _fold_constants(graph: Network, inputs: Sequence[Tensor]) -> None:
    """Work out now what depends on the inputs' shapes alone: sizes, positions, masks and initial states."""
    constant, values = set(graph.tensors), {}

    def record(node: Node, value: Any) -> Any:
        if node.kind == "sym_size" or (constant.issuperset(node.refs) and not _would_enlarge_file(graph, node, value)):
            constant.add(node.name)
            values[node.name] = value
        return value

    graph(*inputs, hook=record)
    for node in list(graph.nodes):
        value = values.get(node.name)
        if isinstance(value, Tensor) and node.name not in graph.outputs and not value.is_complex():
            graph.tensors[node.name] = value.clone(memory_format=torch.contiguous_format)
            graph.nodes.remove(node)
        elif isinstance(value, int | float):
            for user in graph.users(node.name):
                user.args = {key: renamed(each, node.name, value) for key, each in user.args.items()}


def _would_enlarge_file(graph: Network, node: Node, value: Any) -> bool:
    """Whether the result takes more bytes than the float tensors that it is computed from. Layer weights are int8."""
    learned = [graph.tensors[ref] for ref in node.refs if ref in graph.tensors]
    count = sum(each.numel() for each in learned if each.is_floating_point() and each.numel() > 1)
    return bool(count) and isinstance(value, Tensor) and value.numel() * (4 if "weight" in node.args else 1) > count
