"""Embedding spaces: which files' vectors can be compared with those that an app has stored."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs
from torch.nn import functional as F

from shrinkship.compression.errors import ExportError
from shrinkship.compression.outputs.agreement import MAX_LIMIT, Outputs
from shrinkship.compression.outputs.parts import Part, worst_part
from shrinkship.compression.variants.choose import Candidate
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.family_files import FamilyFiles
from shrinkship_bridge.protocol.manifest import SignedVariant

# A verification model that deviates by no more than this keeps its match threshold. Past it, the file gets a new space,
# and a threshold for each older space's templates.
MAX_TEMPLATE_DRIFT = 0.01


@dataclass(frozen=True)
class _Member:
    """A file in an embedding space.

    Attributes:
        space: The space's name.
        drift: An upper bound on the deviation of its vectors from those of the space's first file.
        vectors: Its embeddings for the agreement's rows.
        answers: Its answers for all of `val`.
        cross_thresholds: The thresholds for other spaces' templates that it takes over from an earlier family.
    """

    space: str
    drift: float
    vectors: Outputs
    answers: Any
    cross_thresholds: dict[str, float]


class EmbeddingSpaces:
    """Puts each of a family's files in the space of an earlier file that it agrees with, or in a new one."""

    def __init__(self, evaluator: Evaluator, candidates: Sequence[Candidate], previous: FamilyFiles | None) -> None:
        assert evaluator.agreement
        self._evaluator, self._agreement = evaluator, evaluator.agreement
        self._template_task = evaluator.task if evaluator.task.has_templates else None
        self._members: list[_Member] = []
        self._by_candidate: dict[Candidate, _Member] = {}
        if not self._agreement.embeddings:
            return
        if previous:
            self._add_shipped(previous)
        for candidate in candidates:
            self._by_candidate[candidate] = self._assign(candidate)
            self._members.append(self._by_candidate[candidate])

    def drift(self, candidate: Candidate) -> float:
        return self._by_candidate[candidate].drift if self._by_candidate else 0

    def signed(self, candidate: Candidate, floor: float) -> SignedVariant:
        """The candidate's signed description, with its space.

        A verification model also gets match thresholds: one for its own templates, and one for each other space with
        whose templates it still reaches the `floor`.
        """
        signed, own, labels = candidate.measured.signed, self._by_candidate.get(candidate), self._evaluator.val.labels
        if own is None or self._template_task is None:
            return structs.replace(signed, space=own.space if own else None)
        assert labels is not None
        threshold, _ = self._template_task.operating_point(own.answers, own.answers, labels)
        cross = dict(own.cross_thresholds)
        # 0.1.0 named a space after the imported file's original hash, and apps may hold templates from it.
        if candidate.imported:
            cross[_space_name(candidate.imported)] = threshold
        for other in self._members:
            other_threshold, rate = self._template_task.operating_point(other.answers, own.answers, labels)
            if rate >= floor:
                cross[other.space] = other_threshold
        cross.pop(own.space, None)
        return structs.replace(signed, threshold=threshold, space=own.space, cross_thresholds=cross)

    def _add_shipped(self, previous: FamilyFiles) -> None:
        ours, theirs = self._evaluator.contract, previous.contract
        if [(each.dtype, each.shape) for each in (*ours.inputs, *ours.outputs)] != [
            (each.dtype, each.shape) for each in (*theirs.inputs, *theirs.outputs)
        ]:
            return
        for record, variant in zip(previous.record.variants, previous.variants, strict=True):
            if space := record.signed.space:
                with contextlib.suppress(ExportError):  # nothing can be matched to a file that no longer runs
                    answers = (
                        self._evaluator.answers(variant.path, self._evaluator.val) if self._template_task else None
                    )
                    vectors, cross = self._vectors(variant.path), record.signed.cross_thresholds
                    self._members.append(_Member(space, record.drift, vectors, answers, cross))

    def _assign(self, candidate: Candidate) -> _Member:
        """Put the file in the space of the nearest earlier file, or in a new space if it would drift past the limit.

        Drift adds up from release to release, so that many small changes cannot leave a space unnoticed.
        """
        measured, vectors = candidate.measured, self._vectors(candidate.measured.path)
        parts = [Part.measured(vectors, index) for index in range(len(vectors))]
        drifts = [(each.drift + worst_part(parts, vectors, each.vectors)[0], each) for each in self._members]
        limit = MAX_TEMPLATE_DRIFT if self._template_task else min(self._agreement.limit, MAX_LIMIT)
        # A file with the same vectors as a shipped one stays in its space, even if that was joined under a wider limit.
        close = [(drift, each) for drift, each in drifts if drift <= max(limit, each.drift + 1e-6)]
        if not close:
            return _Member(_space_name(measured.signed.file.sha256), 0, vectors, measured.answers, {})
        drift, nearest = min(close, key=lambda pair: pair[0] - pair[1].drift)
        return _Member(nearest.space, round(drift, 6), vectors, measured.answers, nearest.cross_thresholds)

    def _vectors(self, path: Path) -> Outputs:
        outputs = self._evaluator.outputs(path, self._agreement.rows)
        vectors = (outputs[index].float() for index in self._agreement.embeddings)
        return tuple(F.normalize(each) if self._template_task else each for each in vectors)


def _space_name(sha256: str) -> str:
    return sha256[:16]
