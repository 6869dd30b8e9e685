"""Finds which outputs a task's metric reads, and which are embeddings, by perturbing them and scoring again."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from shrinkship.compression.outputs.parts import Part, parts_of
from shrinkship.compression.tasks.base import Task

# A part counts as unread if shuffling it moves the metric by less than this fraction of an equal share of what
# shuffling all the outputs does.
MIN_EFFECT_SHARE = 0.5
MAX_COLUMNS = 128  # a longer dimension is taken for positions and not searched, unless it is the only one
SINGLE_COLUMNS, BLOCKS = 8, 8  # columns tested singly at each end of a dimension, and blocks in between
# The second is for an embedding that is recognised by its values alone: a shorter unit vector is more likely a
# direction in space.
MIN_EMBEDDING_WIDTH, MIN_UNNAMED_WIDTH = 3, 16


class MetricProbe:
    """Perturbs a reference model's `outputs`, for rows with these `labels`, and sees how far the metric moves."""

    def __init__(self, task: Task, outputs: Sequence[Tensor], labels: Tensor) -> None:
        self.task, self.outputs, self.labels = task, tuple(outputs), labels
        self._random = torch.Generator().manual_seed(0)
        self._order = torch.randperm(len(labels), generator=self._random)
        self._metric = self._score({})

    def unread_parts(self) -> list[Part]:
        """The parts that could go wrong while the metric stayed over its floor."""
        total_effect = self._effect({index: each[self._order] for index, each in enumerate(self.outputs)})
        parts, unread = parts_of(self.outputs), []
        for part in parts:
            if part.output == 0 and self.task.scores_first_output:
                continue
            effect = self._effect(self._replaced(part, part.of(self.outputs)[self._order]))
            if not effect or effect < MIN_EFFECT_SHARE * total_effect / len(parts):
                unread.append(part)
            elif ignored := self._ignored_columns(part):
                unread.append(ignored)
        return unread

    def embeddings(self, names: Sequence[str] = ()) -> tuple[int, ...]:
        """The positions of the outputs that are embeddings: vectors that compare only with the same model's."""
        if self.task.embeddings is not None:
            return tuple(self.task.embeddings)
        widths = {
            index: each.shape[-1]
            for index, each in enumerate(map(_as_vectors, self.outputs))
            if each.dtype not in (torch.int32, torch.int64) and each.ndim > 1 and each.shape[-1] >= MIN_EMBEDDING_WIDTH
            if index or not self.task.scores_first_output
        }
        found = {index for index in widths if self._looks_like_embedding(index, names[index] if names else "")}
        # The two towers of a retrieval model share their axes, so they are also tried together.
        towers = {tuple(index for index in widths if widths[index] == width) for width in widths.values()}
        for group in sorted({(index,) for index in widths} | towers, key=len):
            if not found.issuperset(group) and self._compares_vectors(group):
                found.update(group)
        return tuple(sorted(found))

    def _compares_vectors(self, group: Sequence[int]) -> bool:
        """Whether the metric survives one permutation of all the vectors' axes, but not a different one for each."""
        order = torch.randperm(_as_vectors(self.outputs[group[0]]).shape[-1], generator=self._random)
        same_permutation = self._effect_on_vectors(group, lambda each: each[..., order.argsort().roll(1)[order]])
        own_permutations = self._effect_on_vectors(group, lambda each: each.gather(-1, self._noise(each).argsort(-1)))
        return (
            math.isfinite(own_permutations)
            and same_permutation < 0.02 * own_permutations
            and own_permutations > 1e-3 * abs(self._metric)
        )

    def _looks_like_embedding(self, index: int, name: str) -> bool:
        """Whether its name says so, its vectors have unit norm, or the metric reads only their direction."""
        vectors = _as_vectors(self.outputs[index])
        if "embed" in name.lower():
            return True
        if vectors.shape[-1] < MIN_UNNAMED_WIDTH or not vectors.is_floating_point():
            return False
        one_hot = vectors.amax(-1).mean() > 0.9  # as a confident softmax nearly is
        if (vectors.norm(dim=-1) - 1).abs().max() < 0.05 and not one_hot:
            return True
        rescaled = self._effect_on_vectors([index], lambda each: each * self._noise(each[..., :1]).exp())
        # This rotates each vector towards its largest axis, but keeps the signs and rankings that a classifier reads.
        largest = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-9)
        rotated = self._effect_on_vectors([index], lambda each: each * (0.02 + (each / largest) ** 8))
        return math.isfinite(rotated) and rescaled < 0.02 * rotated and rotated > 0.01 * abs(self._metric)

    def _ignored_columns(self, part: Part) -> Part | None:
        """The columns of a part that can be replaced with noise without moving the metric."""
        whole = self.outputs[part.output]
        if not whole.is_floating_point():
            return None
        searched = [dim for dim in range(1, whole.ndim) if 1 < whole.shape[dim] <= MAX_COLUMNS or whole.ndim == 2]
        for dim in sorted(searched, key=whole.size) if part.dim is None else [part.dim]:
            columns = part.columns or tuple(range(whole.shape[dim]))
            ignored = [column for block in _blocks(columns) if self._ignores(part, dim, block) for column in block]
            if ignored:
                return Part.measured(self.outputs, part.output, dim, ignored)
        return None

    def _ignores(self, part: Part, dim: int, columns: tuple[int, ...]) -> bool:
        block, size = Part(part.output, dim, columns), part.of(self.outputs).abs().max()
        return not self._effect(self._replaced(block, 10 * size * self._noise(block.of(self.outputs))))

    def _replaced(self, part: Part, values: Tensor) -> dict[int, Tensor]:
        if part.dim is None:
            return {part.output: values}
        return {part.output: self.outputs[part.output].index_copy(part.dim, torch.tensor(part.columns), values)}

    def _effect_on_vectors(self, group: Sequence[int], change: Callable[[Tensor], Tensor]) -> float:
        outputs = self.outputs
        return self._effect({at: change(_as_vectors(outputs[at])).reshape(outputs[at].shape) for at in group})

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random)

    def _effect(self, changes: Mapping[int, Tensor]) -> float:
        """How far the metric moves with these outputs replaced. Infinite if it fails, since it must then read them."""
        try:
            effect = abs(self._score(changes) - self._metric)
        except Exception:  # a user's metric may insist on anything, such as probabilities that add up to one
            return math.inf
        return math.inf if math.isnan(effect) else effect

    def _score(self, changes: Mapping[int, Tensor]) -> float:
        outputs = tuple(changes.get(index, each).clone() for index, each in enumerate(self.outputs))
        return float(self.task.metric(self.task.answer(outputs if len(outputs) > 1 else outputs[0]), self.labels))


def _as_vectors(output: Tensor) -> Tensor:
    """The output without the trailing dimensions of size one that global pooling leaves."""
    return _as_vectors(output[..., 0]) if output.ndim > 2 and output.shape[-1] == 1 else output


def _blocks(columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The groups of columns to test: single ones at each end, and blocks in between.

    Models put their few special columns, such as a box, before or after the many that are alike, such as classes.
    """
    head, rest = columns[:SINGLE_COLUMNS], columns[SINGLE_COLUMNS:]
    middle, tail = rest[:-SINGLE_COLUMNS], rest[-SINGLE_COLUMNS:]
    size = math.ceil(len(middle) / BLOCKS) or 1
    yield from ((column,) for column in head)
    yield from (middle[start : start + size] for start in range(0, len(middle), size))
    yield from ((column,) for column in tail)
