"""Training batches with the teacher's answers attached, asking the teacher as little as the data allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from shrinkship.compression.data import Rows, Split
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.graph.work import Stopwatch, count_work, work_done
from shrinkship.compression.outputs.agreement import MIN_LIMIT
from shrinkship.compression.outputs.parts import Part
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.training.augmentation import Augmentation, are_images, find_augmentations, flip
from shrinkship.compression.training.stream import RowStream
from shrinkship_bridge.errors import InputError

CACHE_BYTES = 2 * 2**30  # for each source of rows
FIRST_ROWS = 256  # that are read at once, to calibrate on; fewer if they are large
TEACHER_SHARE = 0.2  # of the training time, while the teacher still has rows that it has not seen
WEIGHTS_TO_MEMORISE = 2  # for each row: a student with fewer is unlikely to overfit, and gets no augmentation
AUGMENT_AFTER, MIXUP_AFTER = 3, 20  # passes over the images

Batch = tuple[tuple[Tensor, ...], Any, Tensor | None]  # inputs, what the teacher's outputs give to learn, labels


class _RowCache:
    """A ring buffer of one source's rows with the teacher's outputs. Once it is full, new rows replace the oldest."""

    def __init__(self, source: Iterator[Rows], run_teacher: Callable[[Rows], Any]) -> None:
        self.source, self.run_teacher = source, run_teacher
        self.columns: list[Tensor | None] = []
        self.added, self.capacity, self.exhausted = 0, 0, False
        self.order = torch.empty(0, dtype=torch.long)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def read_more(self) -> None:
        rows = next(self.source, None)
        if rows is None:
            self.exhausted = True
            return
        leaves, self.structure = _pytree.tree_flatten((rows.inputs, self.run_teacher(rows), rows.labels))
        if not self.columns:  # pages are taken from the system only as they are written
            self.capacity = max(CACHE_BYTES // sum(each[0].nbytes for each in leaves if each is not None), len(rows))
            self.columns = [None if each is None else each.new_empty(self.capacity, *each.shape[1:]) for each in leaves]
        slots = torch.arange(self.added, self.added + len(rows)) % self.capacity
        for column, leaf in zip(self.columns, leaves, strict=True):
            if column is not None:
                column[slots] = leaf
        self.added += len(rows)

    def draw(self, count: int) -> Batch:
        if len(self.order) < min(count, len(self)):
            self.order = torch.randperm(len(self))
        rows, self.order = self.order[:count], self.order[count:]
        batch: Batch = _pytree.tree_unflatten([None if c is None else c[rows] for c in self.columns], self.structure)
        return batch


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
        # Held parts need float32: bfloat16 alone rounds a pixel coordinate by about its whole limit.
        self.teacher = Forward(teacher, device, logits=True, exact=bool(held))
        self.task, self._held, self._limit = task, [part for part in held if not part.discrete], limit
        self._caches = [_RowCache(self._passes(split), self._run_teacher) for split in splits]
        self.rows = 0  # in one pass over the data, as far as it has been read
        self._suitable: list[Augmentation] = []  # for images that the teacher is then asked about
        self._invariant: list[Augmentation] = []  # for images that keep their cached outputs
        self._on_first_pass = len(self._caches)  # a count of sources
        self._timed, self._may_mix, self._rows_drawn = True, False, 0
        self._teacher_seconds = 0.0
        self._last_draw = work_done()
        self._splits = splits

    def prepare(self, timed: bool = True) -> None:
        """Read the first rows, and find the augmentations that suit the teacher.

        Unless `timed`, the whole first pass is read, and the teacher sees new rows at every draw.
        """
        self._timed = timed
        for cache in self._caches:
            cache.read_more()
        enough = self._splits[0].first.chunk_rows(FIRST_ROWS // 4) * 4
        while self._on_first_pass and not self._caches[0].exhausted and self._caches[0].added < enough:
            self._caches[0].read_more()
        self.read_ahead(0 if timed else math.inf)
        inputs = self._caches[0].draw(128)[0]
        if are_images(inputs):
            self._suitable, self._invariant = find_augmentations(self.teacher, self.task, inputs[0], self._held)
            self._may_mix = timed

    def read_ahead(self, seconds: float) -> None:
        """Spend up to `seconds` on the first pass."""
        stopwatch = Stopwatch()
        while self._on_first_pass and stopwatch.seconds < seconds:
            self._read_more()

    @property
    def data_unread(self) -> bool:
        """Whether there are rows that the teacher has not seen yet."""
        return self._on_first_pass > 0

    def sample(self, count: int) -> tuple[Tensor, ...]:
        """Real rows, for calibration and statistics."""
        return self._caches[0].draw(count)[0]

    def draw(self, count: int, weights: int) -> Batch:
        """A batch of `count` rows. It is augmented only if a student of this many `weights` could overfit."""
        self._rows_drawn += count
        passes = (
            self._rows_drawn / self.rows if weights > WEIGHTS_TO_MEMORISE * self.rows and not self.data_unread else 0
        )
        if self._may_mix and passes > MIXUP_AFTER:
            self._may_mix = False
            self._caches.append(_RowCache(self._mixups(), self._run_teacher))
            self._caches[-1].read_more()
        # The teacher earns time for new rows as the student trains. A pause counts as one second at most.
        now = work_done()
        self._teacher_seconds += min(now - self._last_draw, 1) * TEACHER_SHARE / (1 - TEACHER_SHARE)
        if (self._teacher_seconds > 0 or not self._timed) and not all(cache.exhausted for cache in self._caches):
            self._read_more()
            self._teacher_seconds -= work_done() - now
        self._last_draw = work_done()
        sizes = torch.tensor([float(min(len(cache), self.rows)) for cache in self._caches])
        inputs, answer, labels = self._caches[int(torch.multinomial(sizes, 1))].draw(count)
        count_work(elements=4 * inputs[0].numel() * (1 + len(self._invariant)), calls=8)
        for augmentation in self._invariant if passes > AUGMENT_AFTER else ():
            inputs = (augmentation(inputs[0]),)
        return inputs, answer, labels

    def stream(self) -> RowStream:
        return RowStream(self._splits, crop=bool(self._suitable), mirror=flip in self._suitable)

    def lesson(self, outputs: Any) -> Any:
        """What `loss` needs of the teacher's `outputs`."""
        return self.task.lesson(outputs), [part.of(as_tuple(outputs)) for part in self._held]

    def loss(self, outputs: Any, answer: Any, labels: Tensor | None) -> Tensor:
        """For a student's `outputs` on a drawn batch."""
        if not any(each.requires_grad for each in as_tuple(outputs)):
            raise InputError(
                "no gradient reaches the model's outputs, as after an argmax or a threshold, so no student can learn "
                "them: make it return the scores from before that step, or only quantize it with ss.quantize"
            )
        target, held = answer
        loss = self.task.loss(outputs, target, labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("the task's loss must be one number, as a tensor worked out from the student's outputs")
        if not self._held:
            return loss
        pairs = zip(self._held, held, strict=True)
        deviation = torch.stack([part.deviation(part.of(as_tuple(outputs)), theirs) for part, theirs in pairs]).mean()
        # A user's loss has any scale, so the held parts are weighted to equal it when they are at their limit.
        return loss + loss.detach().abs().clamp(min=1e-3) * deviation / self._limit

    def _read_more(self) -> None:
        min((cache for cache in self._caches if not cache.exhausted), key=lambda cache: cache.added).read_more()

    def _run_teacher(self, rows: Rows) -> Any:
        return self.lesson(self.teacher(rows.inputs))

    def _passes(self, split: Split) -> Iterator[Rows]:
        """One pass over the split, and more for as long as they give rows that the cache does not hold."""
        seen: set[int] = set()
        size = 0
        for rows in split:
            self.rows += len(rows)
            size += sum(each.nbytes for each in rows.inputs)
            if split.in_memory is None and size < CACHE_BYTES:
                seen.update(rows.checksums())
            yield rows
        self._on_first_pass -= 1
        while split.in_memory is None or size > CACHE_BYTES:
            empty = True  # a one-shot iterator gives nothing on its second pass
            for rows in split:
                if size < CACHE_BYTES and seen.issuperset(checksums := rows.checksums()):
                    return
                if size < CACHE_BYTES and len(seen) < 20 * self.rows:
                    seen.update(checksums)
                empty = False
                yield rows
            if empty:
                return

    def _mixups(self) -> Iterator[Rows]:
        """Weighted means of two images. They have no label, so the student learns the teacher's outputs alone."""
        for _ in range(0, 20 * self.rows, 128):
            first, second = self.sample(128)[0], self.sample(128)[0]
            for augmentation in self._suitable:
                first, second = augmentation(first), augmentation(second)
            yield Rows((torch.lerp(first, second, torch.rand(len(first), 1, 1, 1) / 2),), None)
