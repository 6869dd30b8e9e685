"""Choosing what to prune: whole units, which saves time, or single weights, which saves only download."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.cost import Costs, Floats
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.node import Node
from shrinkship.compression.techniques.channel_groups import Units, find_units, magnitudes, remove_units
from shrinkship.compression.techniques.refit import refit

Importance = Literal["l1", "bn"]


def prune_share(network: Network, inputs: Sequence[Tensor], share: float, by: Importance = "l1") -> Network:
    """Remove the same share of the units from every layer."""
    units = find_units(network, network.shapes([each[:2] for each in inputs]))
    worth, keep = _worth(network, units, inputs, by), np.ones(units.count, bool)
    for group in units.groups(network):
        keep[group[np.argsort(worth[group])[: min(round(share * len(group)), len(group) - 1)]]] = False
    return _without(network, inputs, units, keep)


def prune_to_cost(network: Network, inputs: Sequence[Tensor], target: float) -> Network:
    """Narrow the layers until `Costs.overall` is near `target`, always where the most cost goes for the least worth."""
    shapes = network.shapes([each[:2] for each in inputs])
    units, costs = find_units(network, shapes), Costs.of(network, shapes)
    worth = _worth(network, units, inputs, "l1")
    groups = [group[np.argsort(-worth[group])] for group in units.groups(network)]
    if not groups:
        return network
    # How much of each layer's two widths one unit of each group is.
    spans = np.array(
        [
            [
                [0 if each is None else (each == group[0]).sum() for each in units.of[n.args["weight"]][:2]]
                for n in costs.layers
            ]
            for group in groups
        ]
    )
    size = [int(span[span > 0].min(initial=2**31)) for span in spans]
    reach = [
        len({layer.args["weight"] for layer, both in zip(costs.layers, span, strict=True) if both.any()})
        for span in spans
    ]
    held = [np.r_[0, (np.cumsum(worth[group]) + 1e-9) / (worth[group].sum() + 1e-9)] for group in groups]
    kept, widths = np.array([len(group) for group in groups]), costs.widths
    while (now := costs.overall(widths)) > target:
        # Looking a few steps ahead finds the next whole tile.
        moves = [(at, count) for at in range(len(groups)) for count in _narrower(int(kept[at]), size[at])]
        if not moves:
            break
        trials = np.array([widths - (kept[at] - count) * spans[at] for at, count in moves])
        saved = np.log(now / np.maximum(costs.overall(trials), 0.95 * target))
        # The harm grows ever faster as a layer thins, or every other layer would become a bottleneck.
        # It also counts once for each layer that the units run through.
        lost = np.array([reach[at] * (1 / held[at][count] - 1 / held[at][kept[at]]) for at, count in moves])
        best = int(np.argmax(saved / (lost + 1e-9)))
        widths, kept[moves[best][0]] = trials[best], moves[best][1]
    keep = np.ones(units.count, bool)
    for group, count in zip(groups, kept, strict=True):
        keep[group[count:]] = False
    return _without(network, inputs, units, keep)


def prune_weights(network: Network, sparsity: float | None = None, threshold: float | None = None) -> Network:
    """Zero the weights under `threshold`, or the smallest `sparsity` of each row of each layer."""
    pruned = network.copy()
    for name, weight in network.weights.items():
        sizes = weight.flatten(1).abs()
        small = (
            sizes < threshold
            if threshold is not None
            else sizes.argsort(1).argsort(1) < round((sparsity or 0) * sizes.shape[1])
        )
        pruned.tensors[name] = weight.masked_fill(small.view_as(weight), 0)
    return pruned


def _without(network: Network, inputs: Sequence[Tensor], units: Units, keep: NDArray[np.bool_]) -> Network:
    keep = units.leaving_none_empty(keep)
    pruned, moments = remove_units(network, units, keep), measure_moments(network, inputs)
    for name, (variance, mean) in moments.items():
        if (channels := units.of[name][1]) is not None:
            kept = torch.from_numpy(keep[channels])
            moments[name] = variance[kept], mean[kept]
    restore_moments(pruned, inputs, moments)

    def kept_of(layer: Node, result: Tensor) -> Tensor:
        channels = units.of[layer.args["weight"]][0]
        if channels is None:
            return result
        return result.index_select(
            1 if layer.kind == "conv2d" else -1, torch.from_numpy(np.flatnonzero(keep[channels]))
        )

    refit(pruned, network, inputs, kept_of)
    return pruned


def _narrower(count: int, size: int) -> list[int]:
    """The next smaller widths, for a group of `count` units of `size` channels each."""
    step = max(1, (4 if count * size <= 16 else 8 if count * size <= 96 else 16 * (count * size // 256 + 1)) // size)
    first = (count - 1) // step * step
    return [each for each in (first, first - step) if each > 0 and each * size >= 4]


def _worth(network: Network, units: Units, inputs: Sequence[Tensor], by: Importance) -> Floats:
    """Each unit's size beside its neighbours', as a geometric mean over the places where it appears."""
    places = [
        magnitudes(units, name, dim, weight.abs().transpose(0, dim).flatten(1).mean(1))
        for name, weight in network.weights.items()
        for dim in (0, 1)
    ]
    worth = _geometric_mean(places, units.count)
    if by == "l1":
        return worth
    # Normalisation is folded into the layers by now. Its scale lives on as the spread of each output channel.
    moments = measure_moments(network, inputs)
    spreads = [magnitudes(units, name, 1, variance.sqrt()) for name, (variance, _) in moments.items()]
    scales = _geometric_mean(spreads, units.count)
    return np.where(scales > 0, scales, worth)


def _geometric_mean(places: Sequence[Floats], count: int) -> Floats:
    logs, seen = np.zeros(count), np.zeros(count)
    for sizes in places:
        if (present := sizes > 0).any():
            logs[present] += np.log(sizes[present] / sizes[present].mean())
            seen += present
    return np.where(seen > 0, np.exp(logs / np.maximum(seen, 1)), 0)
