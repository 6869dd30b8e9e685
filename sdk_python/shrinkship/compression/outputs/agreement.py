"""A floor covers every output: what the task's metric does not read must stay close to a reference model's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shrinkship.compression.data import Rows
from shrinkship.compression.outputs.metric_probe import MetricProbe
from shrinkship.compression.outputs.parts import Part, parts_among, worst_part
from shrinkship.compression.tasks.base import Task
from shrinkship_bridge.errors import InputError

MOST_ROWS = 512  # of `val`, that models are compared on
MAX_OUTPUT_ELEMENTS = 2**24  # of a model's outputs, held at one time
NEIGHBOURS = 8  # rows are taken in runs, so that a split that is sorted by person still gives pairs
MIN_LIMIT, MAX_LIMIT = 0.05, 0.25  # int8 activations alone cost up to about the first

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
    """The `held` parts may deviate by `limit` from the `reference` outputs for `rows`. The names are the model's own.

    `embeddings` are the outputs that an app may store, to compare with later ones.
    """

    rows: Rows
    reference: Outputs
    held: tuple[Part, ...]
    embeddings: tuple[int, ...]
    limit: float
    output_names: tuple[str, ...]
    input_names: tuple[str, ...]

    @classmethod
    def find(
        cls,
        task: Task,
        val: Rows,
        run: Callable[[Rows], Outputs],
        limit: float,
        names: tuple[Sequence[str], Sequence[str]],
        train_labels: Tensor | None = None,
    ) -> "Agreement":
        """`run` gives the reference model's outputs, and `names` are those of its outputs and of its inputs."""
        assert val.labels is not None
        first, labels = run(val[:1]), val.labels if train_labels is None else torch.cat([val.labels, train_labels])
        rows = val.sample(
            min(MAX_OUTPUT_ELEMENTS // max(sum(each.numel() for each in first), 1), MOST_ROWS), NEIGHBOURS
        )
        if any(index not in range(len(first)) for index in task.embeddings or ()):
            raise InputError(f"the task's embeddings must be positions among the model's {len(first)} output(s)")
        output_names, input_names = map(tuple, names)
        spare = task.spare_columns(first[0], labels)
        if len(first) == 1 and task.scores_first_output and not spare:
            return cls(rows, (), (), tuple(task.embeddings or ()), limit, output_names, input_names)
        assert rows.labels is not None
        probe = MetricProbe(task, run(rows), rows.labels)
        held = [*parts_among(probe.outputs, spare), *probe.unread_parts()] if math.isfinite(limit) else []
        return cls(rows, probe.outputs, tuple(held), probe.embeddings(output_names), limit, output_names, input_names)

    def deviation(self, run: Callable[[Rows], Outputs]) -> Deviation:
        """Of the model that `run` calls, which is not called if nothing is held."""
        if not self.held:
            return Deviation()
        share, part = worst_part(self.held, run(self.rows), self.reference)
        return Deviation(share, self.limit, part.describe(self.output_names))

    def note(self) -> str | None:
        if not self.held:
            return None
        parts = "; ".join(part.describe(self.output_names) for part in self.held)
        return f"Held within {self.limit:.1%} of their spread, as the metric does not read them: {parts}."


def default_limit(reference_metric: float, highest_floor: float) -> float:
    """5% where the metric may lose one point, and twice that for four points.

    It is one limit for a whole family, since a server that sees only metrics may offer any file to any tier.
    """
    drop = max(reference_metric - highest_floor, 0)
    share = drop if 0 <= reference_metric <= 1 else drop / abs(reference_metric)
    return min(max(math.sqrt(share) / 2, MIN_LIMIT), MAX_LIMIT)


def capped_metric(metric: float, deviation: Deviation, lowest_floor: float, span: float) -> float:
    """One figure for the search to steer by: the metric, but under every floor if the held parts are too far off.

    The cap is `span` over the lowest floor for a perfect match. It hardly falls until the limit is near.
    """
    ratio = min(deviation.share / deviation.limit, 1e3)
    return min(metric, lowest_floor + span * (1 - ratio ** (2 if ratio > 1 else 8))) if ratio else metric
