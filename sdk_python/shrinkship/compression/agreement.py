"""A floor covers every output: what the task's metric does not read must stay close to a reference model's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shrinkship.compression.data import Rows
from shrinkship.compression.metric_probe import MetricProbe
from shrinkship.compression.parts import Part, worst_part
from shrinkship.compression.tasks import Task
from shrinkship_bridge.errors import InputError

MOST_ROWS, MOST_ELEMENTS = 512, 2**24  # of `val` and of its outputs, that models are compared on
NEIGHBOURS = 8  # rows are taken in runs, so that a split that is sorted by person still gives pairs
LEAST_LIMIT, MOST_LIMIT = 0.05, 0.25  # int8 activations alone cost up to about the first

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Deviation:
    """How far a model's worst held part is from the reference, as a share of its spread, and how far it may be."""

    share: float = 0
    limit: float = math.inf
    where: str = ""

    @property
    def too_far(self) -> bool:
        return self.share > self.limit

    def __str__(self) -> str:
        return f"{self.where} is off by {self.share:.1%} of its spread, and may be by {self.limit:.1%}"


@dataclass(frozen=True)
class Agreement:
    """The `held` parts may deviate by `limit` from the `reference` outputs for `rows`. `names` are the outputs'.

    `embeddings` are the outputs that an app may store, to compare with later ones.
    """

    rows: Rows
    reference: Outputs
    held: tuple[Part, ...]
    embeddings: tuple[int, ...]
    limit: float
    names: tuple[str, ...]

    @classmethod
    def find(
        cls, task: Task, val: Rows, run: Callable[[Rows], Outputs], limit: float, names: Sequence[str]
    ) -> "Agreement":
        """`run` gives the reference model's outputs."""
        first = run(val[:1])
        rows = _subset(val, MOST_ELEMENTS // max(sum(each.numel() for each in first), 1))
        if any(index not in range(len(first)) for index in task.embeddings or ()):
            raise InputError(f"the task's embeddings must be positions among the model's {len(first)} output(s)")
        if len(first) == 1 and task.scores_first_output:
            return cls(rows, (), (), tuple(task.embeddings or ()), limit, tuple(names))
        assert rows.labels is not None
        probe = MetricProbe(task, run(rows), rows.labels)
        held = probe.unread_parts() if math.isfinite(limit) else []
        return cls(rows, probe.outputs, tuple(held), probe.embeddings(names), limit, tuple(names))

    def deviation(self, run: Callable[[Rows], Outputs]) -> Deviation:
        """Of the model that `run` calls, which is not called if nothing is held."""
        if not self.held:
            return Deviation()
        share, part = worst_part(self.held, run(self.rows), self.reference)
        return Deviation(share, self.limit, part.describe(self.names))

    def note(self) -> str | None:
        if not self.held:
            return None
        parts = "; ".join(part.describe(self.names) for part in self.held)
        return f"Held within {self.limit:.1%} of their spread, as the metric does not read them: {parts}."


def check_limit(max_deviation: float | None) -> None:
    if max_deviation is not None and not (0 < max_deviation < 1 or max_deviation == math.inf):
        raise InputError(f"max_deviation is a share between 0 and 1, such as 0.05, or math.inf; not {max_deviation}")


def default_limit(reference_metric: float, highest_floor: float) -> float:
    """5% where the metric may lose one point, and twice that for four points.

    It is one limit for a whole family, since a server that sees only metrics may offer any file to any tier.
    """
    drop = max(reference_metric - highest_floor, 0)
    share = drop if 0 <= reference_metric <= 1 else drop / abs(reference_metric)
    return min(max(math.sqrt(share) / 2, LEAST_LIMIT), MOST_LIMIT)


def capped_metric(metric: float, deviation: Deviation, lowest_floor: float, span: float) -> float:
    """One figure for the search to steer by: the metric, but under every floor if the held parts are too far off.

    The cap is `span` over the lowest floor for a perfect match. It hardly falls until the limit is near.
    """
    ratio = min(deviation.share / deviation.limit, 1e3)
    return min(metric, lowest_floor + span * (1 - ratio ** (2 if ratio > 1 else 8))) if ratio else metric


def _subset(val: Rows, room: int) -> Rows:
    runs = torch.arange(len(val)).split(NEIGHBOURS)
    chosen = torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))
    count = max(min(room, MOST_ROWS) // NEIGHBOURS, 2)
    return val[torch.cat([runs[index] for index in sorted(chosen[:count].tolist())])]
