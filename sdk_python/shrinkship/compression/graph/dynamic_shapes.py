"""Dimensions that may vary. This is not in `capture`, whose tracer takes seconds to import."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# For each input, the least and greatest size of each dimension that may vary.
Dynamic = Sequence[Mapping[int, tuple[int, int]]]


def resized(rows: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """The tensor, truncated or repeated along each dimension in `sizes` to the size given for it."""
    for dim, size in sizes.items():
        if rows.shape[dim]:
            rows = rows.index_select(dim, torch.arange(size, device=rows.device) % rows.shape[dim])
        else:
            rows = rows.new_zeros(*rows.shape[:dim], size, *rows.shape[dim + 1 :])
    return rows.contiguous()
