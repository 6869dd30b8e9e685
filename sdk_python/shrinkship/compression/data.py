"""The forms that users' data comes in, read as batches of tensors."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from shrinkship.compression.errors import first_line
from shrinkship_bridge.errors import InputError

READ_ROWS = 256
CHUNK_ELEMENTS = 2**22  # large rows, such as photos, are copied in smaller chunks
_LABEL_KEYS = ("labels", "label")
_IN_MEMORY = (Sequence, Mapping, Tensor, np.ndarray)


@dataclass(frozen=True)
class Rows:
    """A batch of examples: a tensor for each model input, and the labels if there are any.

    `keywords` are the inputs' names, if the data gave them as a mapping.
    """

    inputs: tuple[Tensor, ...]
    labels: Tensor | None
    keywords: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: slice | Tensor) -> "Rows":
        return Rows(
            tuple(each[rows] for each in self.inputs), None if self.labels is None else self.labels[rows], self.keywords
        )

    def sample(self, count: int, run: int = 1) -> "Rows":
        """About `count` rows, the same ones at every call, drawn in runs of `run` consecutive rows."""
        runs = torch.arange(len(self)).split(run)
        if len(self) <= count:
            return self
        chosen = torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))[: max(count // run, 2)]
        return self[torch.cat([runs[index] for index in sorted(chosen.tolist())])]

    def chunks(self, size: int) -> Iterator["Rows"]:
        size = self.chunk_rows(size)
        return (self[start : start + size] for start in range(0, len(self), size))

    def chunk_rows(self, most: int) -> int:
        """`most`, halved until that many rows fit in a chunk, down to 16."""
        while most > 16 and most * sum(each[:1].numel() for each in self.inputs) > CHUNK_ELEMENTS:
            most //= 2
        return most

    @property
    def fingerprint(self) -> int:
        """A checksum of the rows that does not depend on their order."""
        return sum(self.checksums())

    def checksums(self) -> list[int]:
        columns = [each.contiguous().numpy() for each in (*self.inputs, self.labels) if each is not None]
        return [zlib.crc32(b"".join(each[row].tobytes() for each in columns)) for row in range(len(self))]

    @property
    def signature(self) -> str:
        """The dtype and shape of one row of each input, such as "float32[3, 32, 32]"."""
        return ", ".join(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape[1:])}" for each in self.inputs)


class Split:
    """One split of the user's data, such as train or val.

    It is given as a DataLoader, a Dataset, a list of pairs, `(inputs, labels)` or, if not `labelled`, inputs alone.
    Arrays are kept in `in_memory`, and anything else is read through `loader`. `first` is the first batch.
    """

    def __init__(self, data: Any, name: str, labelled: bool = True, like: "Split | None" = None) -> None:
        """Named inputs are put in the order that they have in `like`."""
        self.name, self.labelled = name, labelled
        self.keywords: tuple[str, ...] | None = like.keywords if like else None
        self.in_memory: Rows | None = None
        self.loader: Iterable[Any] = ()
        if isinstance(data, DataLoader):
            self.loader = data
        elif _is_dataset(data):
            shuffle = name not in ("val", "test") and not isinstance(data, IterableDataset) and len(data) > 0
            self.loader = DataLoader(data, READ_ROWS, shuffle=shuffle, collate_fn=self._collate)
        elif isinstance(data, str) or not isinstance(data, _IN_MEMORY):
            raise InputError(f"{name} must be a DataLoader, a Dataset or arrays, not {type(data).__name__}")
        else:
            self.in_memory = self._rows(data)
        first = self.in_memory[:READ_ROWS] if self.in_memory is not None else next(map(self._rows, self.loader), None)
        if first is None or not len(first):
            raise InputError(f"{name} is empty")
        self.first = first

    @property
    def fingerprint(self) -> tuple[int, int]:
        """The size, and a checksum of evenly spaced rows or of a loader's first batch, whose shuffle is seeded."""
        if self.in_memory is not None:
            return len(self.in_memory), self.in_memory[:: len(self.in_memory) // 20_000 + 1].fingerprint
        dataset = getattr(self.loader, "dataset", None)
        return len(dataset) if isinstance(dataset, Sized) else 0, self.first.fingerprint

    def __iter__(self) -> Iterator[Rows]:
        """One pass. Rows held in memory come shuffled, so that any part of a pass is a fair sample."""
        if self.in_memory is not None:
            order = torch.randperm(len(self.in_memory))
            return map(self.in_memory.__getitem__, order.split(self.in_memory.chunk_rows(READ_ROWS)))
        return (self._check_signature(self._rows(batch)) for batch in self.loader)

    def read(self, at_least: float = math.inf) -> Rows:
        """All the rows, or only as many batches as it takes to reach `at_least` rows."""
        if self.in_memory is not None and len(self.in_memory) <= at_least:
            return self.in_memory
        batches, count = [], 0
        for batch in self:
            batches.append(batch)
            if (count := count + len(batch)) >= at_least:
                break
        inputs = tuple(map(torch.cat, zip(*(batch.inputs for batch in batches), strict=True)))
        labels = [batch.labels for batch in batches if batch.labels is not None]
        return Rows(inputs, torch.cat(labels) if labels else None, self.first.keywords)

    def _collate(self, rows: list[Any]) -> Any:
        try:
            return default_collate(rows)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"the rows of {self.name} must be arrays of one shape: {first_line(error)}") from error

    def _check_signature(self, rows: Rows) -> Rows:
        if rows.signature != self.first.signature:
            raise InputError(
                f"{self.name} has rows of {self.first.signature} and of {rows.signature}: pad them to one shape"
            )
        return rows

    def _rows(self, batch: Any) -> Rows:
        inputs, labels = batch, None
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
            inputs = {key: value for key, value in batch.items() if key not in _LABEL_KEYS}
        elif self.labelled and isinstance(batch, tuple | list) and len(batch) > 1:
            *inputs, labels = batch
        if self.labelled and labels is None:
            raise InputError(
                f"{self.name} has no labels: give (inputs, labels), or a Dataset or DataLoader of such pairs"
            )
        if isinstance(inputs, tuple | list) and len(inputs) == 1:
            [inputs] = inputs
        keywords = None
        if isinstance(inputs, Mapping):
            keywords = self.keywords = self.keywords or tuple(inputs)
            if set(inputs) != set(keywords):
                raise InputError(f"{self.name} has the inputs {sorted(inputs)}, in place of {sorted(keywords)}")
            inputs = [inputs[key] for key in keywords]
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        tensors = [self._tensor(each) for each in (*values, *([labels] if self.labelled else []))]
        if len({len(each) for each in tensors}) > 1:
            raise InputError(
                f"the arrays of {self.name} differ in length: {', '.join(str(len(each)) for each in tensors)}"
            )
        return Rows(tuple(tensors[: len(values)]), tensors[-1] if self.labelled else None, keywords)

    def _tensor(self, value: Any) -> Tensor:
        try:
            tensor = (
                value.detach().cpu()
                if isinstance(value, Tensor)
                else torch.from_numpy(np.require(value, requirements=("C", "W")))
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} holds a {type(value).__name__} that is no array of numbers") from error
        if tensor.ndim == 0:
            raise InputError(f"{self.name} must come in batches, with rows as the first dimension")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise InputError(f"{self.name} holds NaN or infinity")
        return tensor.float() if tensor.is_floating_point() else tensor


def _is_dataset(data: Any) -> bool:
    """Whether `data` yields one example at a time, and so must be batched."""
    if isinstance(data, list):
        return all(isinstance(row, tuple | Mapping) for row in data)
    return isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not isinstance(data, _IN_MEMORY))
