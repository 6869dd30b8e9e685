"""The training rows pass after pass, with no answers from the teacher."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shrinkship.compression.data import Rows, Split
from shrinkship.compression.training.augmentation import are_images, cropped_and_mixed

LABELLED_PASSES = 3


class RowStream:
    """A student could learn repeated rows by heart. So images are changed after one pass, and labels stop later."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self._batches, self._unused, self._passes = self._endless(splits), splits[0].first[:0], 0

    def batch(self, count: int) -> Rows:
        """Up to `count` rows."""
        if not len(self._unused):
            self._unused = next(self._batches)
        rows, self._unused = self._unused[:count], self._unused[count:]
        if self._passes and are_images(rows.inputs):
            return Rows((cropped_and_mixed(rows.inputs[0]),), None)
        return rows if self._passes < LABELLED_PASSES else Rows(rows.inputs, None)

    def inputs(self, count: int) -> tuple[Tensor, ...]:
        """`count` rows, or the whole of one pass if that is fewer and a second would only repeat it."""
        batches = [self.batch(min(count, 64))]
        while (missing := count - sum(map(len, batches))) > 0:
            batch = self.batch(min(missing, 64))
            if self._passes and not are_images(batch.inputs):
                break
            batches.append(batch)
        return tuple(map(torch.cat, zip(*(each.inputs for each in batches), strict=True)))

    def _endless(self, splits: Sequence[Split]) -> Iterator[Rows]:
        """The splits' batches in turn. If they give nothing, as a spent one-shot iterator does, the first again."""
        while True:
            batches = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*splits)))
            yield next(batches, splits[0].first)
            yield from batches
            self._passes += 1
