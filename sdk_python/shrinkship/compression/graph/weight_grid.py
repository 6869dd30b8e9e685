"""Weights on a grid: each row holds whole multiples of its own step, as an int8 file stores them.

A coarser step leaves the file's size and speed alone, but its few distinct codes make a much smaller download.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network

_GAUSSIAN = math.sqrt(2 * math.pi * math.e)  # a step of this many deviations, over 2**bits, costs `bits` a weight


@dataclass(frozen=True)
class Grid:
    """Codes take about `bits` each to download, and none is past `limit`."""

    bits: float = 8
    limit: int = 127

    def for_weights(self, network: Network) -> dict[str, "Grid"]:
        """A small layer costs little and matters as much as a large one, so it gets a finer grid."""
        sizes = {name: weight.numel() for name, weight in network.weights.items()}
        usual = sum(sizes.values()) / max(len(sizes), 1)
        return {
            name: Grid(self.bits + min(max(math.log2(usual / size) / 3, 0), 2), self.limit)
            for name, size in sizes.items()
        }

    def steps(self, rows: Tensor) -> Tensor:
        spread = rows.square().mean(1, keepdim=True).sqrt()
        finest = rows.abs().amax(1, keepdim=True) / self.limit
        if self.limit < 127:  # with so few codes, clipping the largest weights loses less than spanning them
            finest = torch.minimum(finest, 3.5 * spread / self.limit)
        return torch.maximum(finest, spread * _GAUSSIAN / 2**self.bits if self.bits < 8 else finest).clamp(min=1e-12)

    def codes(self, rows: Tensor, steps: Tensor) -> Tensor:
        return (rows / steps).round().clamp(-self.limit, self.limit)

    def simulate(self, rows: Tensor) -> Tensor:
        """Rounded on the way forward, and transparent to gradients."""
        plain = rows.detach()
        steps = self.steps(plain)
        return rows + (self.codes(plain, steps) * steps - plain)


def on_grid(network: Network, grid: Grid, wide: Collection[str] = ()) -> Network:
    result = network.copy()
    for name, own in grid.for_weights(network).items():
        if name in wide:
            continue
        rows = network.tensors[name].flatten(1)
        steps = own.steps(rows)
        steps = torch.maximum(steps, steps.median() / 1024)  # or a dead row's int32 bias would overflow
        codes = own.codes(rows, steps)
        # A step with a short mantissa downloads in half the bytes.
        steps = steps.bfloat16().float() if grid.bits < 8 else steps
        result.tensors[name], result.scales[name] = (codes * steps).view_as(network.tensors[name]), steps.flatten()
    for name in result.scales if grid.limit == 127 else ():
        # Spreading the codes out costs no download, and lets an update move a weight by less than a whole step.
        largest = int(codes_of(result, name).abs().max())
        result.scales[name] = result.scales[name] / next(
            room for room in (4, 2, 1) if room * largest <= 64 or room == 1
        )
    if grid.bits < 8:
        for name, tensor in network.tensors.items():
            if name not in result.scales and tensor.is_floating_point() and _survives_fp16(tensor):
                result.tensors[name] = tensor.half().float()
    return result


def _survives_fp16(tensor: Tensor) -> bool:
    """Not a mask of huge values, nor an epsilon."""
    return tensor.numel() > 1 and bool(tensor.abs().lt(6e4).all())


def codes_of(network: Network, name: str) -> Tensor:
    weight = network.tensors[name]
    return (weight.flatten(1) / network.scales[name][:, None]).round().view_as(weight).to(torch.int8)
