"""Cheaper forms of a large embedding table: without its mean row, or as a narrower table and a linear layer."""

import torch
from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.products import product
from shrinkship.compression.graph.work import count_work
from shrinkship.compression.techniques.curvature import Curvatures, cholesky

LEAST_SHARE = 0.1  # of the network's weights: a smaller table is left as it is
LEAST_MEAN_SHARE = 0.1  # of a row's squared length: taking out a smaller mean saves under a tenth of a bit
RANK = 0.5  # of the table's width. Later rounds of pruning lower it further
DAMPING = 0.5  # of the mean curvature, so that no direction of a row counts as free


def centre_tables(network: Network) -> Network:
    """An equivalent network that stores each table's mean row once, in place of coding it again in every row."""
    result = network.copy()
    for name, table in _large_tables(network).items():
        users, mean = result.users(name), table.mean(0)
        plain = all(user in result.layers and user.kind in ("embedding", "linear") for user in users)
        if not plain or mean.square().sum() < LEAST_MEAN_SHARE * table.square().sum(1).mean():
            continue
        result.tensors[name] = table - mean
        for user in users:
            if user.kind == "embedding":
                added = result.add_tensor("mean", mean)
            else:  # a head that is tied to the table
                row = result.add_tensor("mean", mean[None].clone())
                added = result.insert(user, user.op, input=user.args["input"], weight=row, bias=None)
            centred = result.insert(user, user.op, **user.args)
            result.redirect(user.name, result.insert(user, "add.Tensor", self=centred, other=added))
    result.drop_unused()
    return result


def factor_tables(network: Network, curvatures: Curvatures) -> Network | None:
    """A copy in which each table that only one look-up reads keeps the directions that matter most. None if none is."""
    result = network.copy()
    for name, table in _large_tables(network).items():
        users, curvature, rank = result.users(name), curvatures[name], int(RANK * table.shape[1]) // 16 * 16
        # The curvature has other columns if the table has been pruned since it was measured.
        if not rank or len(users) > 1 or curvature.columns is None or curvature.columns.shape[1] != table.shape[1]:
            continue
        metric = curvature.damped()[0]
        metric.diagonal().add_(DAMPING * metric.diagonal().mean())
        root, weights = cholesky(metric), (curvature.rows / curvature.rows.sum().clamp(min=1e-30) + 1e-12).sqrt()
        mean = weights @ table / weights.sum()
        whitened = (table - mean) @ root
        axes = torch.linalg.eigh(product(whitened.T * weights, whitened)).eigenvectors[:, -rank:]
        narrow, widen = whitened @ axes, torch.linalg.solve_triangular(root.T, axes, upper=True)
        count_work(macs=1.5 * table.numel() * table.shape[1] + 10 * table.shape[1] ** 3, elements=8 * table.numel())
        [lookup], scale = users, table.std() / narrow.std()
        rows = result.insert(lookup, lookup.op, **lookup.args | {"weight": result.add_tensor("table", narrow * scale)})
        layer = {"weight": result.add_tensor("widen", widen / scale), "bias": result.add_tensor("bias", mean)}
        result.redirect(lookup.name, result.insert(lookup, "linear.default", input=rows, **layer))
    result.drop_unused()
    return result if len(result.nodes) > len(network.nodes) else None


def _large_tables(network: Network) -> dict[str, Tensor]:
    names = [layer.args["weight"] for layer in network.layers if layer.kind == "embedding"]
    least = LEAST_SHARE * network.parameters
    tables = {name: network.tensors[name] for name in names}
    return {name: each for name, each in tables.items() if each.numel() >= least and len(each) > 4 * each.shape[1]}
