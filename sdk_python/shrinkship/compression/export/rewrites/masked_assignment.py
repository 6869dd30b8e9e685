"""Rewrites `x[mask] = f(x[mask])` as a `torch.where`, since a file's shapes cannot depend on its values."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from shrinkship.compression.graph.node import Node, apply


@dataclass(frozen=True)
class Selection:
    """A deferred `whole[indices]`, where the last index is a boolean mask."""

    whole: Tensor
    indices: list[Tensor | None]


def call_on_selections(node: Node, args: dict[str, Any]) -> Selection | Tensor | None:
    """Run a call that is part of a masked assignment on whole tensors.

    For any other call it returns None, after replacing each `Selection` in `args` with the tensor that it stands for.
    """
    chosen = {key: each for key, each in args.items() if isinstance(each, Selection)}
    masks = {id(each.indices[-1]) for each in chosen.values()}
    if node.op == "index.Tensor" and not chosen and _is_mask(args["indices"]):
        return Selection(args["self"], args["indices"])
    if node.op == "index_put.default" and "self" not in chosen and _is_mask(args["indices"]):
        target, (*before, mask), values = args["self"], args["indices"], args["values"]
        after = target.ndim - len(before) - mask.ndim
        if masks == {id(mask)} or (not chosen and (values.ndim <= after or values.shape[-after - 1] == 1)):
            values = values.whole if chosen else values
            values = target + values if args["accumulate"] else values
            return torch.where(mask[(..., *[None] * after)], values.to(target.dtype), target)
    if len(masks) == 1 and node.pointwise and not any(isinstance(each, Tensor) and each.ndim for each in args.values()):
        whole = apply(node.op, args | {key: each.whole for key, each in chosen.items()})
        return Selection(whole, next(iter(chosen.values())).indices)
    # a mixture's expert then runs on every row, not only its own
    if node.kind == "linear" and list(chosen) == ["input"]:
        rows = chosen["input"]
        if len(rows.indices) - 1 + cast(Tensor, rows.indices[-1]).ndim < rows.whole.ndim:
            return Selection(apply(node.op, args | {"input": rows.whole}), rows.indices)
    args |= {key: torch.ops.aten.index(each.whole, each.indices) for key, each in chosen.items()}
    return None


def _is_mask(indices: list[Any]) -> bool:
    *before, last = indices
    return all(each is None for each in before) and isinstance(last, Tensor) and last.dtype == torch.bool
