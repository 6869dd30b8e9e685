"""Attention masks that hide a whole row, as left padding does under a causal mask.

PyTorch gives zeros for a row that is all False or all -inf, and uniform attention for one that is all `finfo.min`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node, Ref

MASKED = -3e4  # added to a score, it gives an attention weight of zero, and it fits in fp16

# What to add to the scores, and the factor that zeroes the fully masked rows of the result, if there can be any.
MaskTerms = tuple[Ref, Ref | None]


def mask_terms(graph: Network, attention: Node, example: Tensor) -> MaskTerms:
    """Insert the nodes that compute an attention mask's `MaskTerms`. `example` is a value of the mask.

    They read only the mask, which is smaller than the scores and is shared by all the layers.
    """

    def step(op: str, **args: Any) -> Ref:
        return graph.insert(attention, op, **args)

    mask = attention.args["attn_mask"]
    guarded = _may_hide_row(graph, mask, example)
    if example.dtype == torch.bool:
        visible = step("_to_copy.default", self=mask, dtype=torch.float32)
        added = step("mul.Tensor", self=step("sub.Tensor", self=visible, other=1.0), other=-MASKED)
        return added, step("amax.default", self=visible, dim=[-1], keepdim=True) if guarded else None
    if not guarded:
        return step("clamp.default", self=mask, min=MASKED), None
    row_visible = step("ne.Scalar", self=step("amax.default", self=mask, dim=[-1], keepdim=True), other=-math.inf)
    # A row of -inf becomes one of zeros, which keeps NaN out of the softmax.
    added = step("where.self", condition=row_visible, self=mask, other=graph.add_tensor("zero", torch.zeros(1)))
    return added, step("_to_copy.default", self=row_visible, dtype=torch.float32)


@torch.no_grad()
def with_masked_rows_zeroed(network: Network, inputs: Sequence[Tensor]) -> Network:
    """An equivalent network that zeroes fully masked rows itself, where an exporter would give NaN or a mean."""
    graph = dataclasses.replace(network.copy(), scales=network.scales, quantization=network.quantization)
    masked = [n for n in graph.nodes if n.kind == "scaled_dot_product_attention" and n.args["attn_mask"]]
    if not masked:
        return network
    values: dict[str, Any] = {**graph.tensors, **dict(zip(graph.inputs, inputs, strict=True))}
    graph(*inputs, hook=lambda node, value: values.setdefault(node.name, value))
    terms: dict[str, MaskTerms] = {}
    for node in masked:
        if _may_hide_row(graph, mask := node.args["attn_mask"], values[mask]):
            added, factor = terms[mask] = terms.get(mask) or mask_terms(graph, node, values[mask])
            attended = graph.insert(node, node.op, **node.args | {"attn_mask": added})
            graph.redirect(node.name, graph.insert(node, "mul.Tensor", self=attended, other=factor))
    graph.drop_unused()
    return graph


def _may_hide_row(graph: Network, mask: Ref, example: Tensor) -> bool:
    visible = example if example.dtype == torch.bool else example > MASKED / 3
    return graph.varies_with_data(mask) or not visible.any(-1).all()
