"""Finds what a task's metric makes of each output, by changing the outputs and scoring them again."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from shrinkship.compression.outputs.parts import Part, parts_of
from shrinkship.compression.tasks.base import Task

READ_SHARE = 0.5  # of an even share in what the metric loses when all is shuffled: a part with less is hardly read
MOST_COLUMNS = 128  # a longer dimension holds positions, unless it is the only one
SINGLE_COLUMNS, BLOCKS = 8, 8  # tried at each end of a dimension, and between the ends
LEAST_WIDTH, LEAST_PLAIN_WIDTH = 3, 16  # of an embedding; a shorter vector of length one is more likely a direction


class MetricProbe:
    """`outputs` are a reference model's, for rows with these `labels`."""

    def __init__(self, task: Task, outputs: Sequence[Tensor], labels: Tensor) -> None:
        self.task, self.outputs, self.labels = task, tuple(outputs), labels
        self._random = torch.Generator().manual_seed(0)
        self._order = torch.randperm(len(labels), generator=self._random)
        self._metric = self._score({})

    def unread_parts(self) -> list[Part]:
        """The parts that could go wrong while the metric stayed over its floor."""
        everything = self._effect({index: each[self._order] for index, each in enumerate(self.outputs)})
        parts, unread = parts_of(self.outputs), []
        for part in parts:
            if part.output == 0 and self.task.scores_first_output:
                continue
            effect = self._effect(self._replaced(part, part.of(self.outputs)[self._order]))
            if not effect or effect < READ_SHARE * everything / len(parts):
                unread.append(part)
            elif ignored := self._ignored_columns(part):
                unread.append(ignored)
        return unread

    def embeddings(self, names: Sequence[str] = ()) -> tuple[int, ...]:
        """The outputs whose vectors mean something only beside other vectors from the same model."""
        if self.task.embeddings is not None:
            return tuple(self.task.embeddings)
        widths = {
            index: each.shape[-1]
            for index, each in enumerate(map(_as_vectors, self.outputs))
            if each.dtype not in (torch.int32, torch.int64) and each.ndim > 1 and each.shape[-1] >= LEAST_WIDTH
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
        """Whether the metric needs all vectors to share their axes, but does not care which axis is which."""
        order = torch.randperm(_as_vectors(self.outputs[group[0]]).shape[-1], generator=self._random)
        together = self._changed(group, lambda each: each[..., order.argsort().roll(1)[order]])
        apart = self._changed(group, lambda each: each.gather(-1, self._noise(each).argsort(-1)))
        return math.isfinite(apart) and together < 0.02 * apart and apart > 1e-3 * abs(self._metric)

    def _looks_like_embedding(self, index: int, name: str) -> bool:
        """By its name, by its length of one, or by a metric that reads its direction alone, as a cosine does."""
        vectors = _as_vectors(self.outputs[index])
        if "embed" in name.lower():
            return True
        if vectors.shape[-1] < LEAST_PLAIN_WIDTH or not vectors.is_floating_point():
            return False
        one_hot = vectors.amax(-1).mean() > 0.9  # as a confident softmax nearly is
        if (vectors.norm(dim=-1) - 1).abs().max() < 0.05 and not one_hot:
            return True
        stretched = self._changed([index], lambda each: each * self._noise(each[..., :1]).exp())
        # This turns each vector towards its largest value, but keeps the signs and rankings that a classifier reads.
        largest = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-9)
        bent = self._changed([index], lambda each: each * (0.02 + (each / largest) ** 8))
        return math.isfinite(bent) and stretched < 0.02 * bent and bent > 0.01 * abs(self._metric)

    def _ignored_columns(self, part: Part) -> Part | None:
        """The columns that can hold anything at all without moving the metric."""
        whole = self.outputs[part.output]
        if not whole.is_floating_point():
            return None
        searched = [dim for dim in range(1, whole.ndim) if 1 < whole.shape[dim] <= MOST_COLUMNS or whole.ndim == 2]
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

    def _changed(self, group: Sequence[int], change: Callable[[Tensor], Tensor]) -> float:
        outputs = self.outputs
        return self._effect({at: change(_as_vectors(outputs[at])).reshape(outputs[at].shape) for at in group})

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random)

    def _effect(self, changes: Mapping[int, Tensor]) -> float:
        """How far the metric moves. One that cannot score the changed outputs at all must be reading them."""
        try:
            effect = abs(self._score(changes) - self._metric)
        except Exception:  # a user's metric may insist on anything, such as probabilities that add up to one
            return math.inf
        return math.inf if math.isnan(effect) else effect

    def _score(self, changes: Mapping[int, Tensor]) -> float:
        outputs = tuple(changes.get(index, each).clone() for index, each in enumerate(self.outputs))
        return float(self.task.metric(self.task.answer(outputs if len(outputs) > 1 else outputs[0]), self.labels))


def _as_vectors(output: Tensor) -> Tensor:
    """Without the dimensions of size one that a global pooling leaves at the end."""
    return _as_vectors(output[..., 0]) if output.ndim > 2 and output.shape[-1] == 1 else output


def _blocks(columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Models put their few odd columns, such as a box, before or after the many that are alike."""
    head, rest = columns[:SINGLE_COLUMNS], columns[SINGLE_COLUMNS:]
    middle, tail = rest[:-SINGLE_COLUMNS], rest[-SINGLE_COLUMNS:]
    size = math.ceil(len(middle) / BLOCKS) or 1
    yield from ((column,) for column in head)
    yield from (middle[start : start + size] for start in range(0, len(middle), size))
    yield from ((column,) for column in tail)
