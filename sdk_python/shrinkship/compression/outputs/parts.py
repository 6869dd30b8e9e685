"""The parts of a model's outputs. One tensor may join numbers of different sizes, such as pixel boxes and scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GAP = 4  # columns are in different parts if their largest values differ by this factor, with no column in between
DEAD = 1e-6  # of the largest column: what is left of a channel that training has switched off
LEAST_SPREAD = 0.05  # of a part's size: one that hardly varies need not be matched to the last digit
_DISCRETE = (torch.bool, torch.int32, torch.int64)  # class numbers and masks, of which a near miss is a miss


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
        """The part, with the spread that it has in `outputs`."""
        values = cls(output, dim, tuple(columns)).of(outputs).double()
        spread = max(_rms(values - values.mean(0)), LEAST_SPREAD * _rms(values), 1e-6)
        return cls(output, dim, tuple(columns), outputs[output].dtype in _DISCRETE, spread)

    def of(self, outputs: Sequence[Tensor]) -> Tensor:
        whole = outputs[self.output]
        return whole if self.dim is None else whole.index_select(self.dim, torch.tensor(self.columns).to(whole.device))

    def deviation(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """The root-mean-square difference between two models' values for this part, as a share of its spread.

        For class numbers it is half the root of the share that differ, so that 5% stands for one in a hundred.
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
    """Each output that has values, split along the dimension in which their sizes differ most."""
    parts = []
    for output, tensor in enumerate(outputs):
        if not tensor.numel():
            continue
        dims = [dim for dim in range(1, tensor.ndim) if tensor.shape[dim] > 1 and tensor.is_floating_point()]
        gap, dim, groups = max(((*_by_size(tensor, dim),) for dim in dims), default=(0, 0, []))
        if gap < GAP:
            parts.append(Part.measured(outputs, output))
        else:
            parts += [Part.measured(outputs, output, dim, columns) for columns in groups]
    return parts


def parts_among(outputs: Sequence[Tensor], columns: Sequence[int]) -> list[Part]:
    """The parts that some `columns` of a flat first output make."""
    found = parts_of([outputs[0][:, list(columns)]]) if columns else []
    return [Part.measured(outputs, 0, 1, [columns[at] for at in each.columns] or columns) for each in found]


def worst_part(parts: Sequence[Part], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> tuple[float, Part]:
    """The greatest deviation among the parts, and the part that has it. NaN counts as infinitely far."""
    found = [(float(part.deviation(part.of(ours), part.of(theirs)).nan_to_num(torch.inf)), part) for part in parts]
    return max(found, key=lambda pair: pair[0])


def _by_size(tensor: Tensor, dim: int) -> tuple[float, int, list[list[int]]]:
    """The widest gap between the columns' sizes, `dim`, and the columns in groups of about one size."""
    low, high = tensor.movedim(dim, 0).flatten(1).float().aminmax(dim=1)
    sizes = torch.maximum(high, -low)
    # A rare class's probability is no smaller a kind of number than a common one's, and a dead channel is no kind.
    sizes = torch.where((low >= 0) & (high <= 1) & (high > 0), 1, sizes)
    sizes, order = torch.where(sizes > DEAD * sizes.max(), sizes, sizes.max().clamp(min=1e-30)).sort()
    gaps = sizes[1:] / sizes[:-1]
    groups = order.tensor_split(((gaps >= GAP).nonzero().flatten() + 1).tolist())
    return float(gaps.max()), dim, sorted(sorted(each.tolist()) for each in groups)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
