"""How much each change to a weight would move a network's outputs, to second order.

For a weight with rows r, a change d costs about the sum of `rows[r] * d[r] @ columns @ d[r]`, in nats of divergence for
each example. This is the Kronecker-factored Fisher information, and is comparable between layers.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from shrinkship.compression.graph.work import count_work

DAMPING = 0.01  # of each column's own variance


@dataclass
class Curvature:
    """One weight's part of the Fisher information.

    Attributes:
        rows: Each row's sensitivity.
        columns: For each group of a grouped layer, the covariance of its inputs, with more weight on the positions that
            matter, and so none on padding. For a table, that of its rows' gradients. None if the layer is too wide.
        means: The mean input, by group, if it has been taken out of `columns`. The layer's bias must then make up for
            a change to the weight.
        outputs: The covariance of the output's gradients, whose diagonal is `rows`, where that is small enough.
        positions: How many positions `columns` is in effect estimated from.
    """

    rows: Tensor
    columns: Tensor | None
    means: Tensor | None
    outputs: Tensor | None
    positions: float

    @functools.cached_property
    def order(self) -> Tensor:
        """The columns by rising variance."""
        assert self.columns is not None
        return self.columns.diagonal(dim1=1, dim2=2).sum(0).argsort(stable=True)

    @functools.cached_property
    def pivots(self) -> Tensor:
        """For each group, the mean variance that is left of a column once those before it in `order` are known."""
        return self.factor().diagonal(dim1=1, dim2=2).square().mean(1)

    def factor(self) -> Tensor:
        """The Cholesky factor of the damped columns in `order`."""
        return cholesky(self.damped()[:, self.order[:, None], self.order])

    def damped(self) -> Tensor:
        """`columns`, with a ridge that grows where there were few positions, as new inputs will differ from those."""
        assert self.columns is not None
        result = self.columns.clone()
        variances, scarcity = result.diagonal(dim1=1, dim2=2), min(result.shape[1] / self.positions, 8) / 8
        typical = torch.maximum(variances.median(1, keepdim=True).values, 1e-2 * variances.mean(1, keepdim=True))
        variances += (DAMPING + scarcity) * (variances.clamp(max=10 * typical) + typical) / 2
        variances += DAMPING * variances + 1e-12
        return result


Curvatures = dict[str, Curvature]  # by the weight's name


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor. Where rounding has left the matrix indefinite, its diagonal is raised until it is not."""
    extra = DAMPING
    while True:
        count_work(macs=matrix.numel() * matrix.shape[-1] / 4, elements=4 * matrix.numel())
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return factor  # type: ignore[no-any-return]
        variances = matrix.nan_to_num(0, 0, 0).diagonal(dim1=-2, dim2=-1).abs() + 1e-12
        matrix, extra = matrix.nan_to_num(0, 0, 0) + torch.diag_embed(extra * variances), 4 * extra
