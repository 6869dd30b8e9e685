"""The interface of a task, whose defaults suit a user's subclass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from shrinkship_bridge.errors import InputError
from shrinkship_registry.records import Score

RESAMPLES = 200


@dataclass(frozen=True)
class Certificate:
    """A score on `test`. `false_accepts` is a face model's rate there, at its signed threshold."""

    score: Score
    false_accepts: float | None = None


class Task:
    """What a model is for. Subclass it with `metric`, and with `loss` unless squared error from the teacher will do.

        class Regression(ss.Task):
            name = "negative error"

            def metric(self, outputs, labels):
                return -(outputs[:, 0] - labels).abs().mean()

    Outputs are one tensor, or a tuple for a model with several, with rows as the first dimension. Whatever part of
    them the metric does not read is trained towards the teacher's, and held close to it.

    Attributes:
        name: The metric's name in reports.
        embeddings: The positions of the outputs that an app stores, to compare with later ones. Left as None, they
            are found from what the metric does with them.
        is_share: Whether the metric runs from 0 to 1.
        scores_first_output: Whether the metric is known to read all of the first output.
        wants_logits: Whether `loss` needs the scores from before a final softmax.
        reads_sequence: Whether the inputs are tokens, and only the output for the last position counts.
        has_templates: Whether an app matches embeddings by cosine, at a threshold from `operating_point`.
        batch_size: Rows in a training batch.
        meaning: Text that becomes part of the contract, such as a tokenizer's name.
        outcomes: The names that an app may give to `record_outcome`.
        assets: Files that ship with the model, by name.
    """

    name = "metric"
    embeddings: Sequence[int] | None = None
    is_share = False
    scores_first_output = False
    wants_logits = False
    reads_sequence = False
    has_templates = False
    batch_size = 64
    meaning = ""
    outcomes: tuple[str, ...] = ()
    assets: Mapping[str, bytes] = {}

    def metric(self, outputs: Any, labels: Tensor) -> float:
        """The quality of a whole split's `outputs`, as `answer` gives them, against its `labels`. Higher is better."""
        raise InputError(f"{type(self).__name__} must define metric(outputs, labels)")

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        """The training loss for a batch.

        Args:
            student: The student's outputs.
            teacher: The teacher's, as `lesson` gives them.
            labels: The batch's labels, or None for unlabelled rows.
        """
        pairs = zip(student, teacher, strict=True) if isinstance(student, tuple) else [(student, teacher)]
        return torch.stack([F.mse_loss(ours.float(), theirs.float()) for ours, theirs in pairs]).sum()

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        """Raise InputError if the teacher's `outputs` for a few rows, or the `labels` of `split`, do not suit."""

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """The columns of the `first` output that the metric never reads, given these `labels`."""
        return ()

    def lesson(self, teacher: Any) -> Any:
        """The part of the `teacher` outputs that `loss` needs. Only this is cached for training."""
        return teacher

    def answer(self, outputs: Any) -> Any:
        """The part of a model's `outputs` that `metric` needs. Only this is kept in memory for a split."""
        return outputs

    def score(self, outputs: Any, labels: Tensor) -> Score:
        """The metric of `outputs` against `labels`, with a 95% bootstrap interval."""
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randint(len(labels), (len(labels),), generator=generator) for _ in range(RESAMPLES))
        resampled = (self.metric(tree_map(itemgetter(rows), outputs), labels[rows]) for rows in draws)
        return interval(float(self.metric(outputs, labels)), map(float, resampled))

    def operating_point(self, templates: Any, probes: Any, labels: Tensor) -> tuple[float, float]:
        """The match threshold, and the metric at it. Only a task that `has_templates` needs this.

        Args:
            templates: The embeddings of the model that enrols.
            probes: Those of the model that matches, for the same rows.
            labels: The identity in each row.
        """
        raise InputError(f"{type(self).__name__} must define operating_point(templates, probes, labels)")

    def test_score(self, on_val: Any, val_labels: Tensor, on_test: Any, test_labels: Tensor) -> Certificate:
        """The score on the `test` split. A task with a threshold takes that from `val`.

        Args:
            on_val: The model's outputs for `val`, as `answer` gives them.
            val_labels: The labels of `val`.
            on_test: Its outputs for `test`.
            test_labels: The labels of `test`.
        """
        return Certificate(self.score(on_test, test_labels))


def interval(value: float, resampled: Iterable[float]) -> Score:
    """The 95% interval of a metric, from its `resampled` values. A resample on which it is undefined is left out."""
    low, high = np.percentile([each for each in resampled if not np.isnan(each)] or [value], [2.5, 97.5])
    return Score(value, min(float(low), value), max(float(high), value))
