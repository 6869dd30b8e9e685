"""Per-channel weight quantization: each row of a weight is integer codes times that row's step (its scale).

Codes are stored as int8 whatever the step. A coarser step leaves the file's size and speed alone, but uses fewer
distinct codes, so the file compresses to a much smaller download.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.work import count_work

# Gaussian weights rounded to a step of `std * _GAUSSIAN / 2**bits` have an entropy of about `bits` each.
_GAUSSIAN = math.sqrt(2 * math.pi * math.e)
# An x86 core without VNNI adds pairs of products in 16 bits, which overflows, silently, past 7-bit weights.
MAX_SAFE_CODE = 64


@dataclass(frozen=True)
class Grid:
    """How finely weights are rounded.

    Attributes:
        bits: About how many bits a code compresses to.
        limit: The largest code, of either sign.
        by_weight: For the weights that it names, each row's step as a share of its spread, in place of `bits`.
        row_shares: One such entry, in a weight's own grid.
    """

    bits: float = 8
    limit: int = 127
    by_weight: Mapping[str, Tensor] = field(default_factory=dict)
    row_shares: Tensor | None = None

    def for_weights(self, network: Network) -> dict[str, "Grid"]:
        """A grid for each weight. Small layers get up to 2 more bits: they cost few bytes, and matter as much."""
        sizes = {name: weight.numel() for name, weight in network.weights.items()}
        mean_size = sum(sizes.values()) / max(len(sizes), 1)
        extra = {name: min(max(math.log2(mean_size / size) / 3, 0), 2) for name, size in sizes.items()}
        return {name: Grid(self.bits + extra[name], self.limit, row_shares=self.by_weight.get(name)) for name in sizes}

    def steps(self, rows: Tensor) -> Tensor:
        spread = rows.square().mean(1, keepdim=True).sqrt()
        finest = rows.abs().amax(1, keepdim=True) / self.limit
        if self.limit <= 7:  # with so few codes, clipping the largest weights loses less than spanning them
            finest = torch.minimum(finest, 3.5 * spread / self.limit)
        share = _GAUSSIAN / 2**self.bits * (self.bits < 8) if self.row_shares is None else self.row_shares.to(rows)
        return torch.maximum(finest, spread * share).clamp(min=1e-12)

    def storable(self, steps: Tensor) -> Tensor:
        """The steps of one weight, as a file will hold them."""
        # A row of near-zero weights would get so small a step that its int32 bias would overflow.
        steps = torch.maximum(steps, steps.median() / 1024)
        # A step rounded to bfloat16 has two zero bytes, so it compresses to half the size.
        return steps.bfloat16().float() if self.bits < 8 else steps

    def codes(self, rows: Tensor, steps: Tensor) -> Tensor:
        return (rows / steps).round().clamp(-self.limit, self.limit)

    def simulate(self, rows: Tensor) -> Tensor:
        """Fake quantization with a straight-through estimator: rounds the values, and passes gradients unchanged."""
        plain = rows.detach()
        steps = self.steps(plain)
        return rows + (self.codes(plain, steps) * steps - plain)


def on_grid(network: Network, grid: Grid, wide: Collection[str] = ()) -> Network:
    """A copy of the network with each weight rounded to the nearest step, apart from those named in `wide`."""
    grids = {name: each for name, each in grid.for_weights(network).items() if name not in wide}
    rows = {name: network.tensors[name].flatten(1) for name in grids}
    steps = {name: grid.storable(each.steps(rows[name])) for name, each in grids.items()}
    return with_codes(network, {name: grid.codes(rows[name], steps[name]) for name in grids}, steps, grid)


def with_codes(network: Network, codes: Mapping[str, Tensor], steps: Mapping[str, Tensor], grid: Grid) -> Network:
    """A copy whose weights are these codes times these steps, both by row. Its other tensors are stored compactly."""
    result = network.copy()
    count_work(elements=12 * sum(each.numel() for each in codes.values()), calls=30 * len(codes))
    for name, each in steps.items():
        result.tensors[name] = (codes[name] * each).reshape(network.tensors[name].shape).contiguous()
        result.scales[name] = each.flatten()
    for name in result.scales if grid.limit > 7 else ():
        # Multiply the codes by 2 or 4 if they stay within 7 bits. They compress as well as before, and an update can
        # then move a weight by a fraction of the original step.
        largest = int(codes[name].abs().max())
        result.scales[name] = result.scales[name] / next(
            factor for factor in (4, 2, 1) if factor * largest <= MAX_SAFE_CODE or factor == 1
        )
    if grid.bits < 8:
        for name, tensor in network.tensors.items():
            if name not in result.scales and tensor.is_floating_point() and _fits_fp16(tensor):
                result.tensors[name] = tensor.half().float()
    return result


def _fits_fp16(tensor: Tensor) -> bool:
    """False for a scalar, which may be an epsilon that would round to zero, and for a mask that would overflow."""
    return tensor.numel() > 1 and bool(tensor.abs().lt(6e4).all())


def codes_of(network: Network, name: str) -> Tensor:
    weight = network.tensors[name]
    return (weight.flatten(1) / network.scales[name][:, None]).round().view_as(weight).to(torch.int8)


def fake_int8(value: Tensor) -> Tensor:
    """Activations rounded to 256 levels over their own range, with a straight-through gradient."""
    low, high = value.detach().float().aminmax()
    step = (high.clamp(min=0) - low.clamp(max=0)).clamp(min=1e-8) / 255
    return value + ((value / step).round() * step - value).detach().to(value.dtype)
