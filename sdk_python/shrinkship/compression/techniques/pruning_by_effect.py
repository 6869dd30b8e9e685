"""Structure that needs little training: remove what moves the outputs least, and refit the layers that read it.

The effect of removing neurons, heads or channels is what least squares cannot make up from the others, weighted by the
curvature of the outputs. A residual branch that loses them all is dropped whole.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shrinkship.compression.graph.cost import Floats
from shrinkship.compression.graph.network import Network, Shapes
from shrinkship.compression.graph.node import Node, Ref
from shrinkship.compression.graph.products import product
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.techniques.channel_groups import Ids, Units, find_units, remove_units
from shrinkship.compression.techniques.curvature import Curvature, Curvatures, cholesky
from shrinkship.compression.techniques.pruning import counts_to_keep


def prune_by_effect(network: Network, curvatures: Curvatures, inputs: Sequence[Tensor], target: float) -> Network:
    """A copy whose `Costs.overall` is near `target`, or the network itself if nothing can be removed."""
    shapes = network.shapes([each[:2] for each in inputs])
    units = find_units(network, shapes)
    groups, readers, losses = [], [], []
    for group in units.groups(network):
        if layers := _readers(network, units, curvatures, group):
            ranked, loss = _ranked(network, units, curvatures, group, layers)
            is_whole_input = len(layers) == 1 and np.isin(_column_units(network, units, layers[0]), group).all()
            droppable = is_whole_input and _residual_sum(network, layers[0], shapes)
            groups.append(ranked)
            readers.append(layers)
            losses.append(loss if droppable else np.r_[np.inf, loss[1:]])
    if not groups:
        return network
    counts, keep = counts_to_keep(network, shapes, units, groups, losses, target), np.ones(units.count, bool)
    for group, count in zip(groups, counts, strict=True):
        keep[group[count:]] = not count  # a branch with no units left is cut off below
    keep, result = units.leaving_none_empty(keep), network.copy()
    for name in dict.fromkeys(layer.name for layers in readers for layer in layers):
        layer = result.producer(Ref(name))
        assert layer is not None
        kept = torch.from_numpy(keep[_column_units(network, units, layer)])
        _make_up_for(result, layer, curvatures[layer.args["weight"]], kept)
        units.of[layer.args["bias"]] = units.of[layer.args["weight"]][:1]
    for layers, count in zip(readers, counts, strict=True):
        if not count:
            _drop_branch(result, layers[0].name, curvatures[layers[0].args["weight"]], shapes, units)
    result.drop_unused()
    return remove_units(result, units, keep)


def _readers(network: Network, units: Units, curvatures: Curvatures, group: Ids) -> list[Node]:
    """The layers that take the group's units as inputs. There are none if any of them cannot be refitted."""

    def has(name: str, dim: int) -> bool:
        along = units.of[name][dim]
        return along is not None and bool(np.isin(group[0], along))

    if any("normalized_shape" in node.args and has(node.name, -1) for node in network.nodes):
        return []  # every other channel of the norm would change too
    layers = [each for each in network.layers if each.kind != "embedding" and has(each.args["weight"], 1)]
    refittable = all(
        curvatures[each.args["weight"]].means is not None and len(network.users(each.args["weight"])) == 1
        for each in layers
    )
    return layers if refittable else []


def _column_units(network: Network, units: Units, layer: Node) -> Ids:
    along = units.of[layer.args["weight"]][1]
    assert along is not None
    return along.repeat(network.tensors[layer.args["weight"]].shape[2:].numel())


def _ranked(
    network: Network, units: Units, curvatures: Curvatures, group: Ids, readers: Sequence[Node]
) -> tuple[Ids, Floats]:
    """The group's units, the most important first, and for each count of them the loss from removing the rest."""
    importance, found = np.zeros(units.count), []
    for layer in readers:
        curvature, columns = curvatures[layer.args["weight"]], _column_units(network, units, layer)
        weight, covariance = _in_output_metric(network.tensors[layer.args["weight"]], curvature), curvature.damped()[0]
        count_work(macs=len(covariance) ** 3)
        alone = weight.square().sum(0) / torch.cholesky_inverse(cholesky(covariance)).diagonal()  # as in OBS
        importance += np.bincount(columns, alone.numpy(), units.count)
        found.append((columns, weight, covariance))
    ranked, losses = group[np.argsort(-importance[group], kind="stable")], np.zeros(units.count)
    place = np.full(units.count, -1)
    place[ranked] = np.arange(len(ranked))
    for columns, weight, covariance in found:
        # A column of the Cholesky factor is what its input adds to those before it, so correlated units count once.
        order = np.argsort(place[columns], kind="stable")
        added = product(weight[:, order], cholesky(covariance[order][:, order])).square().sum(0)
        losses += np.bincount(columns[order], added.numpy(), units.count)
    return ranked, np.r_[np.cumsum(losses[ranked][::-1])[::-1], 0]


def _in_output_metric(weight: Tensor, curvature: Curvature) -> Tensor:
    """The weight as a matrix, with its rows mixed so that a squared error in them is the loss."""
    if curvature.outputs is None:
        return weight.flatten(1) * curvature.rows.sqrt()[:, None]
    outputs = curvature.outputs.clone()
    outputs.diagonal().add_(curvature.rows.median() / 4 + 1e-30)
    return product(cholesky(outputs).T, weight.flatten(1))


def _make_up_for(network: Network, layer: Node, curvature: Curvature, kept: Tensor) -> None:
    """Change the layer's weight and bias, in place, to predict what the columns that are not `kept` gave."""
    if kept.all():
        return
    assert curvature.means is not None
    weight, covariance, means = network.tensors[layer.args["weight"]], curvature.damped()[0], curvature.means[0, 0]
    matrix = weight.flatten(1).clone()
    removed = matrix[:, ~kept]
    count_work(macs=2 * matrix.numel() * len(covariance))
    change = torch.cholesky_solve(covariance[kept][:, ~kept] @ removed.T, cholesky(covariance[kept][:, kept])).T
    matrix[:, kept] += change
    network.tensors[layer.args["weight"]] = matrix.view(weight.shape)
    network.shift_bias(layer, removed @ means[~kept] - change @ means[kept])


def _residual_sum(network: Network, layer: Node, shapes: Shapes) -> Node | None:
    """The sum that alone reads the layer, if its other term has the same shape."""
    add = network.sole_user(layer.name)
    if add is None or add.op != "add.Tensor" or add.args["alpha"] != 1:
        return None
    others = [ref for ref in add.refs if ref != layer.name]
    return add if others and shapes[others[0]] == shapes[add.name] and network.varies_with_data(others[0]) else None


def _drop_branch(network: Network, name: str, curvature: Curvature, shapes: Shapes, units: Units) -> None:
    """Add the layer's mean output in place of the layer."""
    layer = network.producer(Ref(name))
    assert layer is not None
    assert curvature.means is not None
    if add := _residual_sum(network, layer, shapes):  # not if the sum's other term has just been dropped
        weight = network.tensors[layer.args["weight"]]
        mean = weight.flatten(1) @ curvature.means[0, 0] + network.tensors.get(layer.args["bias"], 0)
        [other] = [ref for ref in add.refs if ref != name]
        add.args |= {"self": other, "other": network.add_tensor("mean", mean.view(-1, *[1] * (weight.ndim - 2)))}
        units.of[add.args["other"]] = [units.of[layer.args["weight"]][0], *[None] * (weight.ndim - 2)]
