"""Limits how far the outputs that a task's metric does not read may deviate from a reference model's.

A floor on the metric says nothing about them: a detector could keep its accuracy and lose its boxes. Such parts are
called "held", since they are held close to the reference.
"""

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

MAX_ROWS = 512  # of `val`, that models are compared on
MAX_OUTPUT_ELEMENTS = 2**24  # in memory at one time
CONSECUTIVE_ROWS = 8  # rows are sampled in runs, so that a split sorted by person still gives matching pairs
MIN_LIMIT, MAX_LIMIT = 0.05, 0.25  # of the default limit; int8 activations alone cause up to about 5%

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Deviation:
    """How far a model's worst held part, `where`, is from the reference. `share` and `limit` are of its spread."""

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
    """A reference model's outputs, and the parts of them that every variant must stay close to.

    Attributes:
        rows: The sample of `val` on which models are compared.
        reference: The reference model's outputs for `rows`. Empty if there is one output, and the metric reads it all.
        held: The parts that the metric does not read.
        embeddings: The positions of the outputs that an app may store, to compare with later ones.
        limit: The greatest deviation of a held part, as a share of its spread.
        output_names: The model's own names for its outputs, if it has any.
        input_names: Likewise for its inputs.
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
        """Find the held parts and the embeddings.

        `run` gives the reference model's outputs, and `names` are those of its outputs and of its inputs.
        """
        assert val.labels is not None
        first, labels = run(val[:1]), val.labels if train_labels is None else torch.cat([val.labels, train_labels])
        rows = val.sample(
            min(MAX_OUTPUT_ELEMENTS // max(sum(each.numel() for each in first), 1), MAX_ROWS), CONSECUTIVE_ROWS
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
        """The deviation of the model whose outputs `run` gives. With no held part it is zero, and `run` is skipped."""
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
    """The default `max_deviation`, which grows with the root of the drop that the strictest tier allows.

    It is 5% where the metric may lose one point, and 10% for four points. A whole family has one limit, since the
    server sees only metrics and so may offer any file to any tier.
    """
    drop = max(reference_metric - highest_floor, 0)
    share = drop if 0 <= reference_metric <= 1 else drop / abs(reference_metric)
    return min(max(math.sqrt(share) / 2, MIN_LIMIT), MAX_LIMIT)


def capped_metric(metric: float, deviation: Deviation, lowest_floor: float, span: float) -> float:
    """The metric, capped so that it is under every floor when the deviation is over its limit.

    This gives the search one figure to optimise. The cap is `lowest_floor + span` for a tiny deviation, hardly falls
    until the limit is near, and is `lowest_floor` at the limit.
    """
    ratio = min(deviation.share / deviation.limit, 1e3)
    return min(metric, lowest_floor + span * (1 - ratio ** (2 if ratio > 1 else 8))) if ratio else metric
