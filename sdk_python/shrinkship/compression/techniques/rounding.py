"""Second-order, rate-aware rounding: fewer bits to download for the same change to the outputs.

Each row gets a step from its sensitivity. Columns are rounded in turn, and each one's error is passed on to those not
yet rounded, as in GPTQ. A dead zone favours the smaller codes, which cost fewer bits.
"""

import dataclasses
import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.products import product
from shrinkship.compression.graph.weight_grid import Grid, with_codes
from shrinkship.compression.graph.work import ELEMENTS_PER_S, FLOAT32_MACS_PER_S, count_work
from shrinkship.compression.techniques.curvature import Curvature, Curvatures
from shrinkship.compression.techniques.fisher import MOST_COLUMNS

BLOCK = 96  # columns whose errors are passed on to the rest in one product
ELEMENTS_AT_ONCE = 2**22  # of a weight. Its rows are independent, and rounding takes several copies of them
DEAD_ZONE = 0.05  # of a step: a weight this near the halfway point takes the smaller code, which costs fewer bits
LEAST_SPARSITY = 0.01  # with fewer zeros, a weight is taken to have them by chance
COARSEST_STEP = 2.5  # times a row's spread. Past it a row is mostly lost, which no second-order estimate covers


def second_order_rounded(network: Network, curvatures: Curvatures, grid: Grid, wide: Collection[str] = ()) -> Network:
    """A copy with its weights on steps that cost about `grid.bits` a weight in all, apart from those in `wide`."""
    weights = {name: weight.flatten(1) for name, weight in network.weights.items() if name not in wide}
    result, codes, steps = network.copy(), {}, _steps(weights, curvatures, grid)
    for name, weight in weights.items():
        curvature = curvatures[name]
        codes[name], steps[name], offset = _rounded(weight, steps[name], curvature, grid)
        if curvature.means is not None:
            [layer] = [each for each in result.layers if each.args["weight"] == name and each.kind != "embedding"]
            result.shift_bias(layer, offset)
    result.drop_unused()
    return with_codes(result, codes, steps, grid)


def by_sensitivity_of_rows(network: Network, curvatures: Curvatures, grid: Grid) -> Grid:
    """The grid with the steps that `second_order_rounded` would use, for training a network whose weights will move."""
    weights = {name: weight.flatten(1) for name, weight in network.weights.items()}
    steps = _steps(weights, curvatures, grid)
    shares = {name: steps[name] / _spreads(weight).clamp(min=1e-12) for name, weight in weights.items()}
    return dataclasses.replace(grid, by_weight={name: each.clamp(max=COARSEST_STEP) for name, each in shares.items()})


def rounding_seconds(network: Network) -> float:
    """About how much work `second_order_rounded` is."""
    sizes = [(each.numel(), min(each[0].numel(), MOST_COLUMNS)) for each in network.weights.values()]
    return sum(
        (2 * count + width**2 / 2) * width / FLOAT32_MACS_PER_S + 50 * count / ELEMENTS_PER_S for count, width in sizes
    )


def _steps(weights: dict[str, Tensor], curvatures: Curvatures, grid: Grid) -> dict[str, Tensor]:
    """The steps at which every row's rounding costs the same for each weight, within the limits of its codes."""
    if not weights:
        return {}
    finest = torch.cat([Grid(8, grid.limit).steps(weight) for weight in weights.values()]).double()
    spreads = torch.cat([_spreads(weight) for weight in weights.values()]).double()
    units = torch.cat([_sensitivity(curvatures[name]) for name in weights]).double().clamp(min=1e-40).rsqrt()[:, None]
    sizes = torch.cat([torch.full((len(each), 1), float(each.shape[1])) for each in weights.values()])
    count_work(elements=4 * float(sizes.sum()) + 400 * len(sizes), calls=500)

    def steps_at(factor: float) -> Tensor:
        return torch.maximum(torch.minimum(factor * units, COARSEST_STEP * spreads), finest)

    low, high = -100.0, 100.0
    for _ in range(40 if grid.bits < 8 else 0):
        middle = (low + high) / 2
        entropy = (1 + 2 * math.pi * math.e * (spreads / steps_at(2**middle)).square()).log2() / 2
        low, high = (middle, high) if (entropy * sizes).sum() > grid.bits * sizes.sum() else (low, middle)
    each = steps_at(2**low).float().split([len(weight) for weight in weights.values()])
    return {name: grid.storable(steps) for name, steps in zip(weights, each, strict=True)}


def _spreads(weight: Tensor) -> Tensor:
    spreads: Tensor = weight.norm(dim=1, keepdim=True) / weight.shape[1] ** 0.5
    return spreads


def _sensitivity(curvature: Curvature) -> Tensor:
    """The cost of a row's squared rounding error, once later columns have made up for what they can.

    A row that did not matter in the sample may on other inputs, so each is mixed with the layer's median.
    """
    rows = (curvature.rows + curvature.rows.median()) / 2
    if curvature.columns is None:
        return rows
    return rows * curvature.pivots.repeat_interleave(len(rows) // len(curvature.pivots))


def _rounded(weight: Tensor, steps: Tensor, curvature: Curvature, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """A weight's codes, its final steps, and the change to its bias that makes up for the mean error."""
    if curvature.columns is None:
        return grid.codes(weight, steps).to(torch.int8), steps, torch.zeros(len(weight))
    feedback = curvature.factor()  # [group, from column, to column]
    feedback /= feedback.diagonal(dim1=1, dim2=2).clone()[:, None]
    groups, parts = len(feedback), []
    means = torch.zeros(groups, 1, weight.shape[1]) if curvature.means is None else curvature.means
    size = len(weight) if groups > 1 else max(ELEMENTS_AT_ONCE // weight.shape[1], 1)
    for rows, own_steps in zip(weight.split(size), steps.split(size), strict=True):
        codes = _codes(rows / own_steps, feedback, curvature.order, grid)
        final = grid.storable(own_steps * _gains(rows, codes * own_steps, curvature.columns))
        offset = (rows - codes * final).unflatten(0, (groups, -1)) @ means.mT
        parts.append((codes.to(torch.int8), final, offset.flatten()))
    codes, steps, offset = map(torch.cat, zip(*parts, strict=True))
    return codes, steps, offset


def _gains(weight: Tensor, rounded: Tensor, columns: Tensor) -> Tensor:
    """The factor that restores each rounded row's response. Unlike noise, a loss of gain adds up over layers."""
    rows = [each.unflatten(0, (len(columns), -1)) for each in (weight, rounded)]
    response = product(rows[0], columns)
    wanted, got = ((response * each).sum(2).flatten() for each in rows)
    return torch.where((got - wanted).abs() < wanted / 2, wanted / got, 1)[:, None]


def _codes(scaled: Tensor, feedback: Tensor, order: Tensor, grid: Grid) -> Tensor:
    """Round from the last column in `order`, which has the most variance, while many are left to make up for it."""
    (groups, width, _), dead_zone = feedback.shape, DEAD_ZONE if grid.bits < 8 else 0
    wanted = scaled[:, order].unflatten(0, (groups, -1)).mT.contiguous()  # [group, column, row]
    targets, errors = wanted.clone(), torch.empty_like(wanted)
    # Weights that were pruned to zero stay so. The others make up for them.
    pruned = wanted == 0 if (wanted == 0).sum() > LEAST_SPARSITY * wanted.numel() else None
    count_work(macs=1.5 * wanted.numel() * width, elements=(BLOCK / 8 + 20) * wanted.numel(), calls=2 * width)
    for end in range(width, 0, -BLOCK):
        start = max(end - BLOCK, 0)
        for at in range(end - 1, start - 1, -1):
            target = targets[:, at : at + 1]
            target.baddbmm_(feedback[:, at + 1 : end, at : at + 1].mT, errors[:, at + 1 : end])
            target.copy_(F.softshrink(target, dead_zone).round_().clamp_(-grid.limit, grid.limit))
            if pruned is not None:
                target.masked_fill_(pruned[:, at : at + 1], 0)
            torch.sub(wanted[:, at], target[:, 0], out=errors[:, at])
        targets[:, :start].baddbmm_(feedback[:, start:end, :start].mT, errors[:, start:end])
    codes: Tensor = targets.mT.flatten(0, 1)[:, order.argsort()]
    return codes
