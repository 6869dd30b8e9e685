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
    """Subclass it with `metric`, and with `loss` unless matching the teacher's outputs by squared error will do.

    Outputs are one tensor, or a tuple for a model with several, with rows as the first dimension. Whatever part of
    them the metric does not read is trained towards the teacher's, and held close to it.

    `embeddings` are the positions of the outputs that an app stores, to compare with later ones. Left as None, they
    are found from what the metric does with them.
    """

    name = "metric"
    embeddings: Sequence[int] | None = None
    is_share = False  # whether the metric runs from 0 to 1
    scores_first_output = False  # whether the metric is known to cover all of it
    wants_logits = False  # whether `loss` needs the scores from before a final softmax
    reads_sequence = False  # whether the inputs are tokens, and only the output for the last position counts
    has_templates = False  # whether an app matches embeddings by cosine, at a threshold from `operating_point`
    batch_size = 64
    meaning = ""
    outcomes: tuple[str, ...] = ()
    assets: Mapping[str, bytes] = {}

    def metric(self, outputs: Any, labels: Tensor) -> float:
        """The quality of `outputs` for a whole split. Higher is better."""
        raise InputError(f"{type(self).__name__} must define metric(outputs, labels)")

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        """The loss for a batch. `labels` is None for unlabelled rows."""
        pairs = zip(student, teacher, strict=True) if isinstance(student, tuple) else [(student, teacher)]
        return torch.stack([F.mse_loss(ours.float(), theirs.float()) for ours, theirs in pairs]).sum()

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        """Raise InputError if the teacher's outputs for a few rows, or a split's labels, do not suit the task."""

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """The columns of a scored `first` output that no metric on such `labels` reads."""
        return ()

    def lesson(self, teacher: Any) -> Any:
        """What `loss` needs of the teacher's outputs, which is all that is cached."""
        return teacher

    def answer(self, outputs: Any) -> Any:
        """What `metric` needs of a model's outputs, which is all that is held for a split."""
        return outputs

    def score(self, outputs: Any, labels: Tensor) -> Score:
        """The metric, with a bootstrap interval."""
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randint(len(labels), (len(labels),), generator=generator) for _ in range(RESAMPLES))
        resampled = (self.metric(tree_map(itemgetter(rows), outputs), labels[rows]) for rows in draws)
        return interval(float(self.metric(outputs, labels)), map(float, resampled))

    def operating_point(self, templates: Any, probes: Any, labels: Tensor) -> tuple[float, float]:
        """For a task that `has_templates`: the threshold, and the metric there, where two models enrol and probe."""
        raise InputError(f"{type(self).__name__} must define operating_point(templates, probes, labels)")

    def test_score(self, on_val: Any, val_labels: Tensor, on_test: Any, test_labels: Tensor) -> Certificate:
        """The score on `test`, for a task that may have to take a threshold from `val`."""
        return Certificate(self.score(on_test, test_labels))


def interval(value: float, resampled: Iterable[float]) -> Score:
    low, high = np.nanpercentile(list(resampled), [2.5, 97.5])
    return Score(value, min(float(low), value), max(float(high), value))
