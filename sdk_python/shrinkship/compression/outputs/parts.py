"""Splits a model's outputs into parts of one scale each. One tensor may hold both pixel boxes and scores, say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Sorted by magnitude, columns are split into parts wherever two neighbours differ by this factor.
MIN_SCALE_GAP = 4
DEAD_COLUMN_SHARE = 1e-6  # a column this much smaller than the largest is a channel that training switched off
MIN_SPREAD = 0.05  # of a part's RMS value, so that a nearly constant part need not match to the last digit
_DISCRETE = (torch.bool, torch.int32, torch.int64)  # class numbers and masks, which are either equal or wrong


@dataclass(frozen=True)
class Part:
    """An output, or its `columns` along dimension `dim`. `spread` is how much its values vary from row to row."""

    output: int
    dim: int | None = None
    columns: tuple[int, ...] = ()
    discrete: bool = False
    spread: float = 1

    @classmethod
    def measured(
        cls, outputs: Sequence[Tensor], output: int, dim: int | None = None, columns: Sequence[int] = ()
    ) -> "Part":
        """A part whose `spread` and `discrete` are measured on `outputs`."""
        values = cls(output, dim, tuple(columns)).of(outputs).double()
        spread = max(_rms(values - values.mean(0)), MIN_SPREAD * _rms(values), 1e-6)
        return cls(output, dim, tuple(columns), outputs[output].dtype in _DISCRETE, spread)

    def of(self, outputs: Sequence[Tensor]) -> Tensor:
        whole = outputs[self.output]
        return whole if self.dim is None else whole.index_select(self.dim, torch.tensor(self.columns).to(whole.device))

    def deviation(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """The root-mean-square difference between two models' values for this part, as a share of its spread.

        For a discrete part it is half the square root of the share that differ, so a 5% limit allows one in a hundred.
        """
        if self.discrete:
            return (ours != theirs).float().mean().sqrt() / 2
        difference: Tensor = torch.linalg.vector_norm(ours.float() - theirs.float())
        return difference / (math.sqrt(max(ours.numel(), 1)) * self.spread)

    def describe(self, names: Sequence[str] = ()) -> str:
        name = f"output {names[self.output]!r}" if names else f"output {self.output}"
        if self.dim is None:
            return name
        first, last = self.columns[0], self.columns[-1]
        if first == last:
            return f"column {first} of {name}"
        return f"columns {first} to {last} of {name}" if last - first < len(self.columns) else f"some columns of {name}"


def parts_of(outputs: Sequence[Tensor]) -> list[Part]:
    """The parts of every non-empty output, which is split along the dimension in which its scales differ most."""
    parts = []
    for output, tensor in enumerate(outputs):
        if not tensor.numel():
            continue
        dims = [dim for dim in range(1, tensor.ndim) if tensor.shape[dim] > 1 and tensor.is_floating_point()]
        gap, dim, groups = max(((*_group_by_scale(tensor, dim),) for dim in dims), default=(0, 0, []))
        if gap < MIN_SCALE_GAP:
            parts.append(Part.measured(outputs, output))
        else:
            parts += [Part.measured(outputs, output, dim, columns) for columns in groups]
    return parts


def parts_among(outputs: Sequence[Tensor], columns: Sequence[int]) -> list[Part]:
    """Like `parts_of`, for only these `columns` of a two-dimensional first output."""
    found = parts_of([outputs[0][:, list(columns)]]) if columns else []
    return [Part.measured(outputs, 0, 1, [columns[at] for at in each.columns] or columns) for each in found]


def worst_part(parts: Sequence[Part], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> tuple[float, Part]:
    """The greatest deviation among the parts, and the part that has it. NaN counts as infinitely far."""
    found = [(float(part.deviation(part.of(ours), part.of(theirs)).nan_to_num(torch.inf)), part) for part in parts]
    return max(found, key=lambda pair: pair[0])


def _group_by_scale(tensor: Tensor, dim: int) -> tuple[float, int, list[list[int]]]:
    """The greatest ratio between neighbouring column magnitudes, `dim`, and the columns grouped by magnitude."""
    low, high = tensor.movedim(dim, 0).flatten(1).float().aminmax(dim=1)
    sizes = torch.maximum(high, -low)
    # Columns within [0, 1] all count as magnitude 1, so that a rare class's probability is not split from a common
    # one's. Dead columns join the largest group, and so form no part of their own.
    sizes = torch.where((low >= 0) & (high <= 1) & (high > 0), 1, sizes)
    sizes, order = torch.where(sizes > DEAD_COLUMN_SHARE * sizes.max(), sizes, sizes.max().clamp(min=1e-30)).sort()
    gaps = sizes[1:] / sizes[:-1]
    groups = order.tensor_split(((gaps >= MIN_SCALE_GAP).nonzero().flatten() + 1).tolist())
    return float(gaps.max()), dim, sorted(sorted(each.tolist()) for each in groups)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
