"""Classification, judged by accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.tasks.assets import Labels, as_lines
from shrinkship.compression.tasks.base import Task
from shrinkship_bridge.errors import InputError
from shrinkship_registry.records import Score
from shrinkship_registry.wilson import wilson_interval


class Classification(Task):
    """A classifier, judged by the accuracy of its first output.

    Args:
        temperature: Softens the teacher's probabilities for distillation.
        hard_weight: The share of the loss that is cross-entropy on the labels. The rest is divergence from the teacher.
        labels: The names of the classes, as a list or a mapping between names and numbers. They ship as `labels.txt`.

    Raises:
        InputError: If an argument is out of range.
    """

    name = "accuracy"
    is_share = scores_first_output = wants_logits = True
    top_k = 1

    def __init__(self, temperature: float = 4.0, hard_weight: float = 0.3, labels: Labels = ()) -> None:
        if not 0 < temperature < math.inf or not 0 <= hard_weight <= 1:
            raise InputError("temperature must be above 0, and hard_weight from 0 to 1")
        self.temperature, self.hard_weight = temperature, hard_weight
        self.assets = {"labels.txt": text} if (text := as_lines(labels)) else {}

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        logits = first_output(outputs)
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError(
                f"{self.name} needs a score for each class, and the model gives {list(logits.shape[1:])} a row"
            )
        if labels.ndim != 1 or labels.is_floating_point():
            raise InputError(
                f"the labels of {split} must be one class number a row, not {labels.dtype}{list(labels.shape[1:])}"
            )
        named = self.assets.get("labels.txt", b"").count(b"\n")
        if named and not labels.max() < named <= logits.shape[1]:
            raise InputError(
                f"the task names {named} classes, the model scores {logits.shape[1]}, "
                f"and {split} has class {labels.max()}"
            )
        if labels.min() < 0 or labels.max() >= logits.shape[1]:
            raise InputError(
                f"the labels of {split} run from {labels.min()} to {labels.max()}, "
                f"and the model has classes 0 to {logits.shape[1] - 1}"
            )

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """The columns of `first` before and after all the classes in `labels`, such as a box joined to the scores.

        There are none if a softmax ties them to the others, or if they could be classes that `labels` lacks by chance.
        """
        width = first.shape[1]
        spare = [*range(int(labels.min())), *range(int(labels.max()) + 1, width)]
        named = self.assets.get("labels.txt", b"").count(b"\n")
        softmax = any(abs(float(each[0].sum()) - 1) < 0.02 for each in (first.float().abs(), first.float().exp()))
        return () if softmax or named == width or (1 - len(spare) / width) ** len(labels) > 1e-6 else spare

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        temperature = self.temperature
        softened = (
            F.log_softmax(first_output(student) / temperature, 1),
            F.log_softmax(first_output(teacher) / temperature, 1),
        )
        soft = temperature**2 * F.kl_div(*softened, reduction="batchmean", log_target=True)
        return (
            soft
            if labels is None
            else torch.lerp(soft, F.cross_entropy(first_output(student), labels.long()), self.hard_weight)
        )

    def answer(self, outputs: Any) -> Tensor:
        logits = first_output(outputs)  # int8 scores can tie, and then an app's argmax takes the first
        return logits.argmax(1, keepdim=True) if self.top_k == 1 else logits.topk(self.top_k).indices

    def metric(self, outputs: Tensor, labels: Tensor) -> float:
        return float((outputs == labels[:, None]).any(1).double().mean())

    def score(self, outputs: Tensor, labels: Tensor) -> Score:
        """The accuracy of `outputs` against `labels`, with its 95% Wilson interval."""
        share = self.metric(outputs, labels)
        low, high = wilson_interval(share, len(labels), 1.96)
        return Score(share, float(low), float(high))


def first_output(outputs: Any) -> Tensor:
    first: Tensor = outputs[0] if isinstance(outputs, tuple) else outputs
    return first
