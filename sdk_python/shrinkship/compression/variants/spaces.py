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

UNCHANGED = 0.01  # a deviation that moves no face model's threshold; past it, another space gets a threshold of its own


@dataclass(frozen=True)
class _Member:
    """A file in `space`. Its `vectors` deviate from those of the space's first file by at most `drift`.

    `answers` are for all of `val`, and `cross_thresholds` those that an earlier family signed for the file.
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
        self._faces = evaluator.task if evaluator.task.has_templates else None
        self._members: list[_Member] = []
        self._placed: dict[Candidate, _Member] = {}
        if not self._agreement.embeddings:
            return
        if previous:
            self._add_shipped(previous)
        for candidate in candidates:
            self._placed[candidate] = self._place(candidate)
            self._members.append(self._placed[candidate])

    def drift(self, candidate: Candidate) -> float:
        return self._placed[candidate].drift if self._placed else 0

    def signed(self, candidate: Candidate, floor: float) -> SignedVariant:
        """A face model also gets thresholds: for its own templates, and for others that still reach the `floor`."""
        signed, own, labels = candidate.measured.signed, self._placed.get(candidate), self._evaluator.val.labels
        if own is None or self._faces is None:
            return structs.replace(signed, space=own.space if own else None)
        assert labels is not None
        threshold, _ = self._faces.operating_point(own.answers, own.answers, labels)
        cross = dict(own.cross_thresholds)
        if candidate.imported:  # templates enrolled under the file as it was given, with its exporter's notes
            cross[_name(candidate.imported)] = threshold
        for other in self._members:
            other_threshold, rate = self._faces.operating_point(other.answers, own.answers, labels)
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
                with contextlib.suppress(ExportError):  # a file that no longer runs vouches for no space
                    answers = self._evaluator.answers(variant.path, self._evaluator.val) if self._faces else None
                    vectors, cross = self._vectors(variant.path), record.signed.cross_thresholds
                    self._members.append(_Member(space, record.drift, vectors, answers, cross))

    def _place(self, candidate: Candidate) -> _Member:
        """Drift adds up from release to release, so that many small steps cannot leave a space unnoticed."""
        measured, vectors = candidate.measured, self._vectors(candidate.measured.path)
        parts = [Part.measured(vectors, index) for index in range(len(vectors))]
        drifts = [(each.drift + worst_part(parts, vectors, each.vectors)[0], each) for each in self._members]
        limit = UNCHANGED if self._faces else min(self._agreement.limit, MAX_LIMIT)
        # A file that a shipped one vouches for stays in its space, even if it drifted there under a wider limit.
        close = [(drift, each) for drift, each in drifts if drift <= max(limit, each.drift + 1e-6)]
        if not close:
            return _Member(_name(measured.signed.file.sha256), 0, vectors, measured.answers, {})
        drift, nearest = min(close, key=lambda pair: pair[0] - pair[1].drift)
        return _Member(nearest.space, round(drift, 6), vectors, measured.answers, nearest.cross_thresholds)

    def _vectors(self, path: Path) -> Outputs:
        outputs = self._evaluator.outputs(path, self._agreement.rows)
        vectors = (outputs[index].float() for index in self._agreement.embeddings)
        return tuple(F.normalize(each) if self._faces else each for each in vectors)


def _name(sha256: str) -> str:
    return sha256[:16]
