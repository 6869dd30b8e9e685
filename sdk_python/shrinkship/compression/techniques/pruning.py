"""Choosing what to prune: whole units, which saves time, or single weights, which saves only download."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.cost import Costs, Floats
from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.techniques.channel_groups import Ids, Units, find_units, magnitudes, remove_units
from shrinkship.compression.techniques.refit import refit

Importance = Literal["l1", "bn"]


def prune_share(network: Network, inputs: Sequence[Tensor], share: float, by: Importance = "l1") -> Network:
    """Remove the same share of the units from every layer."""
    units = find_units(network, network.shapes([each[:2] for each in inputs]))
    importance, keep = _importance(network, units, inputs, by), np.ones(units.count, bool)
    for group in units.groups(network):
        keep[group[np.argsort(importance[group])[: min(round(share * len(group)), len(group) - 1)]]] = False
    return _remove_and_refit(network, inputs, units, keep)


def prune_to_cost(network: Network, inputs: Sequence[Tensor], target: float) -> Network:
    """Narrow layers until `Costs.overall` is near `target`, judging units by the size of their weights."""
    shapes = network.shapes([each[:2] for each in inputs])
    units = find_units(network, shapes)
    importance = _importance(network, units, inputs, "l1")
    groups = [group[np.argsort(-importance[group])] for group in units.groups(network)]
    if not groups:
        return network
    losses = []
    for group in groups:
        # The loss grows ever faster as a layer narrows, which keeps any one layer from becoming a bottleneck.
        # It counts once for each layer that the units run through.
        layers = sum(
            any(each is not None and group[0] in each for each in units.of[name][:2]) for name in network.weights
        )
        losses.append(np.r_[np.inf, layers * (importance[group].sum() + 1e-9) / (np.cumsum(importance[group]) + 1e-9)])
    keep = np.ones(units.count, bool)
    for group, count in zip(groups, counts_to_keep(network, shapes, units, groups, losses, target), strict=True):
        keep[group[count:]] = False
    return _remove_and_refit(network, inputs, units, keep)


def counts_to_keep(
    network: Network, shapes: Shapes, units: Units, groups: Sequence[Ids], losses: Sequence[Floats], target: float
) -> list[int]:
    """How many of each group's first units bring the cost to `target`, cutting where it falls most for the loss.

    `losses[group][count]` is the loss with `count` units left. It is infinite at zero unless the group may go whole.
    """
    costs = Costs.of(network, shapes)
    # spans[group, layer]: how many of the layer's outputs and inputs one unit of the group takes up.
    spans = np.array(
        [
            [
                [0 if each is None else (each == group[0]).sum() for each in units.of[n.args["weight"]][:2]]
                for n in costs.layers
            ]
            for group in groups
        ]
    )
    channels_per_unit = [int(span[span > 0].min(initial=2**31)) for span in spans]
    kept, widths = [len(group) for group in groups], costs.widths
    while (cost := costs.overall(widths)) > target:
        # Kernels work on tiles of channels, so one step may save nothing where two would.
        options = [
            (at, count)
            for at, now in enumerate(kept)
            for count in (*_narrower_widths(now, channels_per_unit[at]), 0)
            if count < now and np.isfinite(losses[at][count])
        ]
        if not options:
            break
        new_widths = np.array([widths - (kept[at] - count) * spans[at] for at, count in options])
        saved = np.log(cost / np.maximum(costs.overall(new_widths), 0.95 * target))
        lost = np.array([losses[at][count] - losses[at][kept[at]] for at, count in options])
        best = int(np.argmax(saved / (lost + 1e-9)))
        widths, kept[options[best][0]] = new_widths[best], options[best][1]
        count_work(elements=40 * new_widths.size, calls=6)
    return kept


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


def _remove_and_refit(network: Network, inputs: Sequence[Tensor], units: Units, keep: NDArray[np.bool_]) -> Network:
    """Remove the units that are not in `keep`, then restore the channels' statistics and refit the layers."""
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


def _narrower_widths(count: int, channels_per_unit: int) -> list[int]:
    """The next smaller widths, for a group of `count` units, in steps that grow with its width."""
    width = count * channels_per_unit
    step = max(1, (4 if width <= 16 else 8 if width <= 96 else 16 * (width // 256 + 1)) // channels_per_unit)
    first = (count - 1) // step * step
    return [each for each in (first, first - step) if each > 0 and each * channels_per_unit >= 4]


def _importance(network: Network, units: Units, inputs: Sequence[Tensor], by: Importance) -> Floats:
    """Each unit's magnitude relative to its layer's, as a geometric mean over the places where it appears."""
    places = [
        magnitudes(units, name, dim, weight.abs().transpose(0, dim).flatten(1).mean(1))
        for name, weight in network.weights.items()
        for dim in (0, 1)
    ]
    importance = _geometric_mean(places, units.count)
    if by == "l1":
        return importance
    # Normalisation has been folded in. Each output channel's standard deviation stands for its scale.
    moments = measure_moments(network, inputs)
    spreads = [magnitudes(units, name, 1, variance.sqrt()) for name, (variance, _) in moments.items()]
    scales = _geometric_mean(spreads, units.count)
    return np.where(scales > 0, scales, importance)


def _geometric_mean(places: Sequence[Floats], count: int) -> Floats:
    logs, seen = np.zeros(count), np.zeros(count)
    for sizes in places:
        if (present := sizes > 0).any():
            logs[present] += np.log(sizes[present] / sizes[present].mean())
            seen += present
    return np.where(seen > 0, np.exp(logs / np.maximum(seen, 1)), 0)
