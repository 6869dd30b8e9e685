"""Training batches with the teacher's answers attached, asking the teacher as little as the data allows."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from shrinkship.compression.data import Rows, Split
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.outputs.agreement import MIN_LIMIT
from shrinkship.compression.outputs.parts import Part
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.augmentation import Augmentation, find_augmentations
from shrinkship_bridge.errors import InputError

CACHE_BYTES = 2 * 2**30
TEACHER_SHARE = 0.2  # of the training time, while the teacher still has rows that it has not seen
WEIGHTS_TO_MEMORISE = 2  # for each row
VARY_AFTER, BLEND_AFTER = 3, 20  # passes over the images

Lesson = tuple[tuple[Tensor, ...], Any, Tensor | None]  # inputs, the teacher's answer, labels


class _Pool:
    """A ring of lessons from one source. Once it is full, new ones replace the oldest."""

    def __init__(self, source: Iterator[Rows], teach: Callable[[Rows], Any]) -> None:
        self.source, self.teach = source, teach
        self.columns: list[Tensor | None] = []
        self.added, self.capacity, self.done = 0, 0, False
        self.order = torch.empty(0, dtype=torch.long)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def grow(self) -> None:
        rows = next(self.source, None)
        if rows is None:
            self.done = True
            return
        leaves, self.structure = _pytree.tree_flatten((rows.inputs, self.teach(rows), rows.labels))
        if not self.columns:  # pages are taken from the system only as they are written
            self.capacity = max(CACHE_BYTES // sum(each[0].nbytes for each in leaves if each is not None), len(rows))
            self.columns = [None if each is None else each.new_empty(self.capacity, *each.shape[1:]) for each in leaves]
        places = torch.arange(self.added, self.added + len(rows)) % self.capacity
        for column, leaf in zip(self.columns, leaves, strict=True):
            if column is not None:
                column[places] = leaf
        self.added += len(rows)

    def draw(self, count: int) -> Lesson:
        if len(self.order) < min(count, len(self)):
            self.order = torch.randperm(len(self))
        rows, self.order = self.order[:count], self.order[count:]
        lesson: Lesson = _pytree.tree_unflatten([None if c is None else c[rows] for c in self.columns], self.structure)
        return lesson


class DistillationBatches:
    """Each row is shown to the teacher once. A loader that augments is read again for as long as it gives new rows.

    The `held` parts of the outputs are trained to within `limit` of the teacher's, whatever the task's loss reads.
    """

    def __init__(
        self,
        teacher: Network,
        device: torch.device,
        task: Task,
        splits: Sequence[Split],
        held: Sequence[Part] = (),
        limit: float = MIN_LIMIT,
    ) -> None:
        # bfloat16 rounds a pixel coordinate by about as much as it may be off in all.
        self.teacher = Forward(teacher, device, for_distillation=True, exact=bool(held))
        self.task, self._held, self._limit = task, [part for part in held if not part.discrete], limit
        self.pools = [_Pool(self._passes(split), self._teach) for split in splits]
        self.rows = 0  # in one pass over the data, as far as it has been read
        self._suitable: list[Augmentation] = []  # for images that the teacher is then asked about
        self._invariant: list[Augmentation] = []  # for images that keep their cached outputs
        self._passing = len(self.pools)  # sources that are still on their first pass
        self._owed, self._timed, self._may_blend, self._drawn = 0.0, True, False, 0
        self._last = time.perf_counter()

    def prepare(self, seconds: float, timed: bool = True) -> None:
        """Spend up to `seconds` on a first pass, and find what the teacher is indifferent to.

        Unless `timed`, the lessons depend on the seed alone, and not on the clock.
        """
        deadline, self._timed = time.perf_counter() + seconds, timed
        for pool in self.pools:
            pool.grow()
        while self._passing and time.perf_counter() < deadline:
            self._grow()
        inputs = self.pools[0].draw(128)[0]
        if len(inputs) == 1 and inputs[0].ndim == 4 and inputs[0].is_floating_point():
            self._suitable, self._invariant = find_augmentations(self.teacher, self.task, inputs[0], self._held)
            self._may_blend = timed

    @property
    def read_through(self) -> bool:
        """Whether the teacher has seen every row."""
        return not self._passing

    def sample(self, count: int) -> tuple[Tensor, ...]:
        """Real rows, for calibration and statistics."""
        return self.pools[0].draw(count)[0]

    def draw(self, count: int, weights: int) -> Lesson:
        """For a student with this many `weights`. Varied images help only one that could learn the rows by heart."""
        self._drawn += count
        passes = self._drawn / self.rows if weights > WEIGHTS_TO_MEMORISE * self.rows and self.read_through else 0
        if self._may_blend and passes > BLEND_AFTER:
            self._may_blend = False
            self.pools.append(_Pool(self._blends(), self._teach))
            self.pools[-1].grow()
        now = time.perf_counter()
        self._owed += min(now - self._last, 1) * TEACHER_SHARE / (1 - TEACHER_SHARE)
        if (self._owed > 0 or not self._timed) and not all(pool.done for pool in self.pools):
            self._grow()
            self._owed -= time.perf_counter() - now
        self._last = time.perf_counter()
        sizes = torch.tensor([float(min(len(pool), self.rows)) for pool in self.pools])
        inputs, answer, labels = self.pools[int(torch.multinomial(sizes, 1))].draw(count)
        for augmentation in self._invariant if passes > VARY_AFTER else ():
            inputs = (augmentation(inputs[0]),)
        return inputs, answer, labels

    def loss(self, outputs: Any, answer: Any, labels: Tensor | None) -> Tensor:
        """For a student's `outputs` on a drawn batch."""
        if not any(each.requires_grad for each in as_tuple(outputs)):
            raise InputError(
                "no gradient reaches the model's outputs, as after an argmax or a threshold, so no student can learn "
                "them: make it return the scores from before that step, or only quantize it with ss.quantize"
            )
        lesson, held = answer
        loss = self.task.loss(outputs, lesson, labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("the task's loss must be one number, as a tensor worked out from the student's outputs")
        if not self._held:
            return loss
        pairs = zip(self._held, held, strict=True)
        deviation = torch.stack([part.deviation(part.of(as_tuple(outputs)), theirs) for part, theirs in pairs]).mean()
        # A user's loss has any scale. At their limit, the held parts weigh as much as it does.
        return loss + loss.detach().abs().clamp(min=1e-3) * deviation / self._limit

    def _grow(self) -> None:
        min((pool for pool in self.pools if not pool.done), key=lambda pool: pool.added).grow()

    def _teach(self, rows: Rows) -> Any:
        outputs = self.teacher(rows.inputs)
        return self.task.lesson(outputs), [part.of(as_tuple(outputs)) for part in self._held]

    def _passes(self, split: Split) -> Iterator[Rows]:
        seen: set[int] = set()
        size = 0
        for rows in split:
            self.rows += len(rows)
            size += sum(each.nbytes for each in rows.inputs)
            if split.in_memory is None and size < CACHE_BYTES:
                seen.update(rows.checksums())
            yield rows
        self._passing -= 1
        while split.in_memory is None or size > CACHE_BYTES:
            empty = True  # as a stream is, the second time
            for rows in split:
                if size < CACHE_BYTES and seen.issuperset(checksums := rows.checksums()):
                    return
                if size < CACHE_BYTES and len(seen) < 20 * self.rows:
                    seen.update(checksums)
                empty = False
                yield rows
            if empty:
                return

    def _blends(self) -> Iterator[Rows]:
        """Mixtures of two images. They have no label, but the teacher has an opinion, and the student can copy it."""
        for _ in range(0, 20 * self.rows, 128):
            first, second = self.sample(128)[0], self.sample(128)[0]
            for augmentation in self._suitable:
                first, second = augmentation(first), augmentation(second)
            yield Rows((torch.lerp(first, second, torch.rand(len(first), 1, 1, 1) / 2),), None)
