"""Cells packed as a sparse matrix, which is how the table `sheets` stores them, and adding them up. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shrinkship_registry.admin.analytics import Dimension

Key = tuple[Any, ...]
Counts = NDArray[np.int64]


class PackedCells(Struct, frozen=True):
    """The `data` of a row of the table `sheets`, stored as MessagePack.

    `keys` has a list for each dimension, with one entry a cell. Cell `i` owns the next `lengths[i]` entries of
    `columns`, which point into `measures`, and of `values`. All three are little-endian unsigned integers: the first
    two of 2 bytes, and `values` of `width` bytes.
    """

    keys: dict[str, list[Any]]
    measures: list[str]
    lengths: bytes
    columns: bytes
    values: bytes
    width: int


decode = msgspec.msgpack.Decoder(PackedCells).decode
encode = msgspec.msgpack.encode


@dataclass(frozen=True)
class Sums:
    """Cells as a dense matrix, with a row for each key and a column for each measure. Keys are tuples of `by`."""

    by: Sequence[Dimension]
    keys: list[Key]
    measures: list[str]
    values: Counts

    @classmethod
    def of(cls, by: Sequence[Dimension], cells: Mapping[Key, Mapping[str, int]]) -> Self:
        keys, measures = sorted(cells), sorted(set().union(*cells.values()))
        values = np.array([list(map(cells[key].get, measures, repeat(0))) for key in keys], np.int64)
        return cls(by, keys, measures, values.reshape(len(keys), len(measures)))

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.measures)}

    def __getitem__(self, measure: str) -> Counts:
        return self.values[:, self.places[measure]] if measure in self.places else np.zeros(len(self.keys), np.int64)

    def labels(self, dimension: Dimension) -> list[Any]:
        place = self.by.index(dimension)
        return [key[place] for key in self.keys]

    def take(self, rows: Sequence[int] | NDArray[np.intp]) -> "Sums":
        return Sums(self.by, [self.keys[row] for row in rows], self.measures, self.values[rows])

    def groups(self, by: Sequence[Dimension]) -> tuple[list[Key], NDArray[np.intp]]:
        """The keys that are left with fewer dimensions, and which of them each row belongs to."""
        each = list(zip(*map(self.labels, by), strict=True)) if by else [()] * len(self.keys)
        places = {key: place for place, key in enumerate(sorted(set(each)))}
        return list(places), np.array([places[key] for key in each], np.intp)

    def pack(self) -> PackedCells:
        rows, columns = np.nonzero(self.values)
        values = self.values[rows, columns]
        width = np.min_scalar_type(values.max(initial=0)).itemsize
        return PackedCells(
            keys={name: self.labels(name) for name in self.by},
            measures=self.measures,
            lengths=np.bincount(rows, minlength=len(self.keys)).astype("<u2").tobytes(),
            columns=columns.astype("<u2").tobytes(),
            values=values.astype(f"<u{width}").tobytes(),
            width=width,
        )


def add_up(
    matrices: Sequence[PackedCells],
    by: Sequence[Dimension],
    where: Mapping[str, Sequence[Any]] = {},
    wanted: Callable[[str], bool] = bool,
) -> Sums:
    """The `wanted` measures of the cells that have one of the values in `where`, for each value of `by`."""
    measures = sorted(filter(wanted, set().union(*(matrix.measures for matrix in matrices))))
    places = {name: place for place, name in enumerate(measures)}
    found: dict[Key, int] = defaultdict(count().__next__)
    chosen = [_choose(matrix, by, where, found) for matrix in matrices]
    keys = sorted(found)
    # What is not asked for is added to a spare last row or column, which costs less than taking it out.
    totals = np.zeros((len(keys) + 1, len(measures) + 1), np.int64)
    starts = np.append(np.argsort([found[key] for key in keys]), len(keys)) * totals.shape[1]
    for matrix, rows in zip(matrices, chosen, strict=True):
        if (rows >= 0).any():
            columns = np.array([places.get(name, len(measures)) for name in matrix.measures], np.intp)
            targets = np.repeat(starts[rows], np.frombuffer(matrix.lengths, "<u2"))
            targets += columns.take(np.frombuffer(matrix.columns, "<u2"))
            np.add.at(totals.reshape(-1), targets, np.frombuffer(matrix.values, f"<u{matrix.width}").astype(np.int64))
    return Sums(by, keys, measures, totals[:-1, :-1])


def _choose(
    matrix: PackedCells, by: Sequence[Dimension], where: Mapping[str, Sequence[Any]], found: dict[Key, int]
) -> NDArray[np.intp]:
    """The number that `found` gives each cell's key, or -1 for a cell that is left out."""
    size = len(matrix.keys["release"])
    kept = [True] * size
    for name, values in where.items():
        kept = [keep and value in values for keep, value in zip(kept, matrix.keys[name], strict=True)]
    keys = zip(*(matrix.keys[name] for name in by), strict=True) if by else repeat((), size)
    return np.array([found[key] if keep else -1 for key, keep in zip(keys, kept, strict=True)], np.intp)
