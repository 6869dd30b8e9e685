"""Large matrix products, in bfloat16 where the CPU has it, which is several times as fast."""

import torch
from torch import Tensor

from shrinkship.compression.graph.run import has_bfloat16
from shrinkship.compression.graph.work import count_work, product_seconds

LEAST_BFLOAT16_MACS = 2**28  # a smaller product takes little time in float32, which is exact


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32, good to about three digits."""
    macs = left.numel() * right.shape[-1]
    dtype = _dtype(left.device, macs)
    result = (left.to(dtype) @ right.to(dtype)).float()
    count_work(product_seconds(macs, dtype), elements=left.numel() + right.numel() + 3 * result.numel(), calls=2)
    return result


def _dtype(device: torch.device, macs: int) -> torch.dtype:
    return torch.bfloat16 if macs >= LEAST_BFLOAT16_MACS and has_bfloat16(device) else torch.float32


class Gram:
    """The sum of `x.T @ x` over all the `x` that are added, each of shape [group, position, column]."""

    def __init__(self, groups: int, width: int) -> None:
        self._total, self._waiting = torch.zeros(groups, width, width), list[Tensor]()

    def add(self, positions: Tensor) -> None:
        # With few positions, writing the result would take longer than the product.
        self._waiting.append(positions.to(_dtype(positions.device, self._total.numel() * self._total.shape[1])))
        if sum(each.shape[1] for each in self._waiting) >= min(self._total.shape[1], 3072):
            self.total()

    def total(self) -> Tensor:
        if self._waiting:
            joined, self._waiting = torch.cat(self._waiting, 1), []
            self._total += product(joined.mT, joined)
        return self._total
