"""Scores the chosen files on the `test` split, once each. It can fail a tier, but never picks between files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shrinkship.compression.data import Rows
from shrinkship.compression.tasks.base import Certificate
from shrinkship.compression.variants.evaluate import Evaluator, Measured
from shrinkship_registry.records import Score
from shrinkship_registry.tiers import Tier


@dataclass(frozen=True)
class Certifier:
    """Scores files on `test`. `teacher` holds the teacher's answers for `val` and for `test`."""

    evaluator: Evaluator
    test: Rows
    teacher: tuple[Any, Any]

    @cached_property
    def teacher_score(self) -> Score:
        return self._certificate(*self.teacher).score

    def floor(self, tier: Tier) -> float:
        return tier.floor(self.teacher_score.value)

    def certify(self, measured: Measured) -> Certificate:
        return self._certificate(measured.answers, self.evaluator.answers(measured.path, self.test))

    def _certificate(self, on_val: Any, on_test: Any) -> Certificate:
        task, labels = self.evaluator.task, self.evaluator.val.labels
        assert labels is not None
        assert self.test.labels is not None
        certificate = task.test_score(on_val, labels, on_test, self.test.labels)
        self.evaluator.check_finite(certificate.score)
        return certificate


def judge_on_test(tier: Tier, floor: float, scores: Sequence[Score]) -> tuple[bool, str | None]:
    """Whether a tier passes, given the `test` scores of the files that it may be served, and a note if one is needed.

    A file chosen for just clearing the floor on `val` lands under it on other data about half the time. So a tier fails
    only if a score's whole confidence interval is under the floor.
    """
    worst = min(scores, key=lambda each: (each.high >= floor, each.value))
    if worst.value >= floor:
        return True, None
    figures = f"{worst.value:.4f} on test ({worst.low:.4f} to {worst.high:.4f}), where its floor is {floor:.4f}"
    if worst.high >= floor:
        return True, f"Tier {tier.name!r} has {figures}: under the floor, but by no more than chance explains."
    return False, f"Tier {tier.name!r} met its floor on val, but has {figures}."
