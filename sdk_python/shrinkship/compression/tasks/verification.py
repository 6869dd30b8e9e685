"""Verification, as for face unlock: an embedding model, judged on pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shrinkship.compression.tasks.base import RESAMPLES, Certificate, Task, interval
from shrinkship_bridge.errors import InputError
from shrinkship_registry.records import Score

MIN_FALSE_ACCEPTS = 30  # fewer, and the rate at the threshold is not known to within a third
MIN_MATCHING_PAIRS = 30
BLOCK = 3000  # rows are paired inside blocks of about this size, so the work grows no faster than the split


class Verification(Task):
    """An embedding model, judged by the share of same-person pairs that it accepts at a fixed false-accept rate.

    Labels are identities. The people in `val` should not be in `train`. Each variant gets its own cosine threshold.

    Args:
        far: The share of different-person pairs that the threshold accepts.

    Raises:
        InputError: If `far` is not between 0 and 1.
    """

    embeddings = (0,)
    is_share = scores_first_output = has_templates = True

    def __init__(self, far: float = 1e-3) -> None:
        if not 0 < far < 1:
            raise InputError(f"far is a rate between 0 and 1, not {far}")
        self.far, self.name = far, f"TAR at FAR {far:g}"

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        if isinstance(outputs, tuple) or outputs.ndim != 2 or labels.ndim != 1:
            raise InputError("Verification needs one embedding and one identity for each row")
        if split == "train":
            return
        counts = [(int(same.sum()), int((~same).sum())) for *_, same in _pairs(labels)]
        matching, others = map(sum, zip(*counts, strict=True))
        if matching < MIN_MATCHING_PAIRS:
            raise InputError(f"{split} has {matching} same-person pairs, and at least {MIN_MATCHING_PAIRS} are needed")
        if others * self.far < MIN_FALSE_ACCEPTS:
            raise InputError(
                f"{split} has {others:,} different-person pairs, too few to measure a false-accept rate of "
                f"{self.far:g}: that takes {MIN_FALSE_ACCEPTS / self.far:,.0f}. Add people, or raise far."
            )

    def lesson(self, teacher: Tensor) -> Tensor:
        return F.normalize(teacher)

    def answer(self, outputs: Tensor) -> Tensor:
        return F.normalize(outputs)

    def loss(self, student: Tensor, teacher: Tensor, labels: Tensor | None) -> Tensor:
        """Cosine distance of `student` from `teacher`, plus how differently they rank the batch. Needs no `labels`."""
        student = F.normalize(student.float())
        ranking = F.cross_entropy(16 * student @ teacher.T, (16 * teacher @ teacher.T).softmax(1))
        return 4 * (1 - (student * teacher).sum(1)).mean() + 0.25 * ranking

    def metric(self, outputs: Tensor, labels: Tensor) -> float:
        return self.operating_point(outputs, outputs, labels)[1]

    def operating_point(self, templates: Tensor, probes: Tensor, labels: Tensor) -> tuple[float, float]:
        """The threshold and the true-accept rate, matching `probes` with `templates`. `labels` are the identities."""
        similarity, same, _ = _compare(templates, probes, labels)
        others = similarity[~same]
        threshold = others.topk(int(self.far * len(others)) + 1).values[-1].nextafter(torch.tensor(2.0))
        return float(threshold), float((similarity[same] >= threshold).double().mean())

    def score(self, outputs: Tensor, labels: Tensor) -> Score:
        """The true-accept rate of `outputs`. Its interval resamples the people in `labels`, not their pairs."""
        similarity, same, people = _compare(outputs, outputs, labels)
        total = int((~same).sum())
        hardest = similarity.masked_fill(same, -2).topk(min(total, int(8 * self.far * total) + 100)).indices
        matching, owners = similarity[same], people[0, same]

        def resampled(drawn: Tensor) -> float:
            accepted = drawn[people[:, hardest]].prod(0).cumsum(0)
            threshold = similarity[hardest[min(int((accepted <= self.far * total).sum()), len(hardest) - 1)]]
            return float(drawn[owners] @ (matching > threshold).double() / drawn[owners].sum())

        return interval(self.metric(outputs, labels), map(resampled, _draws(people)))

    def test_score(self, on_val: Tensor, val_labels: Tensor, on_test: Tensor, test_labels: Tensor) -> Certificate:
        """The true- and false-accept rates `on_test` by `test_labels`, at the threshold `on_val` by `val_labels`."""
        threshold, _ = self.operating_point(on_val, on_val, val_labels)
        similarity, same, people = _compare(on_test, on_test, test_labels)
        accepted, owners = (similarity[same] >= threshold).double(), people[0, same]
        resampled = (float(drawn[owners] @ accepted / drawn[owners].sum()) for drawn in _draws(people))
        false_accepts = float((similarity[~same] >= threshold).double().mean())
        return Certificate(interval(float(accepted.mean()), resampled), false_accepts)


def _draws(people: Tensor) -> Iterator[Tensor]:
    """For each resampling, how often each person was drawn."""
    generator, count = np.random.default_rng(0), int(people.max()) + 1
    for _ in range(RESAMPLES):
        yield torch.from_numpy(generator.multinomial(count, np.full(count, 1 / count))).double()


def _pairs(labels: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each block: its rows, the pairs as two positions in it, and which pairs are one person."""
    for rows in labels.argsort(stable=True).tensor_split(-(-len(labels) // BLOCK)):
        pairs = torch.triu_indices(len(rows), len(rows), 1)
        yield rows, pairs, labels[rows][pairs[0]] == labels[rows][pairs[1]]


def _compare(templates: Tensor, probes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each pair: its cosine, whether it is one person, and its two people."""
    person = labels.unique(return_inverse=True)[1].int()
    blocks = [
        ((templates[rows] @ probes[rows].T)[pairs[0], pairs[1]], same, person[rows][pairs])
        for rows, pairs, same in _pairs(labels)
    ]
    similarity, same, people = (torch.cat(parts, -1) for parts in zip(*blocks, strict=True))
    return similarity, same, people
