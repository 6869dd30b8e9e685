"""The training rows pass after pass, with no answers from the teacher."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shrinkship.compression.data import Rows, Split
from shrinkship.compression.training.augmentation import cropped_and_mixed


class RowStream:
    """With `crop`, the rows are images, which after the first pass are cropped and blended, and have no labels."""

    def __init__(self, splits: Sequence[Split], crop: bool = False, mirror: bool = False) -> None:
        self._crop, self._mirror = crop, mirror
        self._batches, self._unused, self._passes = self._endless(splits), splits[0].first[:0], 0

    def batch(self, count: int) -> Rows:
        """Up to `count` rows."""
        if not len(self._unused):
            self._unused = next(self._batches)
        rows, self._unused = self._unused[:count], self._unused[count:]
        return Rows((cropped_and_mixed(rows.inputs[0], self._mirror),), None) if self._passes and self._crop else rows

    def inputs(self, count: int) -> tuple[Tensor, ...]:
        """`count` rows, or the whole of one pass if that is fewer and a second would only repeat it."""
        batches = [self.batch(min(count, 64))]
        while (missing := count - sum(map(len, batches))) > 0:
            batch = self.batch(min(missing, 64))
            if self._passes and not self._crop:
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
