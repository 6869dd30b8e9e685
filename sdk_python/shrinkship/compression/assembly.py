"""Chosen candidates become a family: named, given their operating points, and copied somewhere that lasts."""

import itertools
import shutil
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from shrinkship.compression.errors import UnmetTierError
from shrinkship.compression.examiner import Examiner
from shrinkship.compression.selection import ADVICE, Candidate, Demand, choose, explain_unmet
from shrinkship.compression.verification import Verification
from shrinkship.family import Family, scratch_folder
from shrinkship_bridge.manifest import SignedVariant
from shrinkship_bridge.wire import File
from shrinkship_registry.records import FamilyRecord, TeacherRecord, VariantRecord


class Assembly:
    """Collects a family's files."""

    def __init__(self, examiner: Examiner, assets: Mapping[str, bytes]) -> None:
        self.examiner, self.folder = examiner, scratch_folder()
        self.paths: dict[str, Path] = {}
        self._shipped: dict[File, SignedVariant] = {}
        self.assets = {}
        for name, content in assets.items():
            (self.folder / name).write_bytes(content)
            self.assets[name] = self.keep(self.folder / name)

    def keep(self, path: Path) -> File:
        file = File.of(path)
        self.paths[file.sha256] = Path(shutil.move(path, self.folder / f"{file.sha256[:16]}{path.suffix}"))
        return file

    def family(
        self,
        demands: Sequence[Demand],
        candidates: Sequence[Candidate],
        notes: Sequence[str] = (),
        teacher: TeacherRecord | None = None,
        previous: Family | None = None,
        runtimes: Sequence[str] = (),
        names: Mapping[Candidate, str] | None = None,
    ) -> Family:
        """With `names`, every named candidate that reaches a floor is kept. Raises UnmetTierError."""
        chosen = choose(demands, candidates)
        met = [demand for demand, own in chosen if own]
        kept = {each: _name(demand, each) for demand, own in chosen for each in own}
        if names:
            honest = [c for c in names if all(d.meets_floor(c) for d in met if d.meets_val_floor(c))]
            kept = {each: names[each] for each in honest if any(demand.meets_floor(each) for demand in met)}
        if dropped := [each for each in candidates if _passed_over(each, chosen, kept)]:
            notes = [*notes, f"Left out {dropped[0]}: it clears a higher tier's floor on val, but not on test."]
        family = None
        if met:
            floors = {demand.tier.name: demand.floor for demand in met}
            enrolled = [(each.measured.signed.file.sha256, each.measured.answers) for each in kept]
            enrolled += self._enrolled_before(previous)
            self._shipped = {each.signed.file: each.signed for each in previous.record.variants} if previous else {}
            record = FamilyRecord(
                contract=self.examiner.contract,
                metric=self.examiner.task.name,
                tiers=tuple(demand.tier for demand in met),
                floors=floors,
                variants=tuple(self._variant(each, name, enrolled, floors) for each, name in kept.items()),
                assets=self.assets,
                teacher=teacher,
                parent=previous.record.hash if previous else None,
                notes=tuple(notes),
            )
            family = Family(record, self.paths)
        unmet = [explain_unmet(demand, candidates, self.examiner.task.name) for demand, own in chosen if not own]
        for (demand, own), runtime in itertools.product(chosen, runtimes):
            if own and all(each.measured.signed.runtime != runtime for each in own):
                tried = [each for each in candidates if each.measured.signed.runtime == runtime]
                unmet.append(f"For {runtime}: {explain_unmet(demand, tried, self.examiner.task.name)}")
        if unmet:
            raise UnmetTierError("\n".join([*unmet, *notes, ADVICE]), family)
        assert family is not None
        return family

    def _variant(
        self, candidate: Candidate, name: str, enrolled: Sequence[tuple[str, Any]], floors: Mapping[str, float]
    ) -> VariantRecord:
        measured, state = candidate.measured, None
        self.keep(Path(shutil.copy(measured.path, self.folder / f"variant{measured.path.suffix.lower()}")))
        if candidate.network:
            candidate.network.save(self.folder / "state.safetensors")
            state = self.keep(self.folder / "state.safetensors")
        floor = max(floor for floor in floors.values() if floor <= candidate.metric)
        signed = self._with_thresholds(structs.replace(measured.signed, name=name), measured.answers, enrolled, floor)
        return VariantRecord(
            signed,
            measured.download_bytes,
            candidate.stages[-1].macs,
            candidate.stages,
            candidate.test,
            state,
            candidate.previous,
            candidate.patch_bytes,
        )

    def _with_thresholds(
        self, signed: SignedVariant, probes: Any, enrolled: Sequence[tuple[str, Any]], floor: float
    ) -> SignedVariant:
        """Each file is a space of its own. Another's templates get a threshold only if they still reach the floor."""
        task, labels = self.examiner.task, self.examiner.val.labels
        if not isinstance(task, Verification) or labels is None:
            return signed
        points = {_space(sha256): task.operating_point(templates, probes, labels) for sha256, templates in enrolled}
        space = _space(signed.file.sha256)
        cross = {other: threshold for other, (threshold, rate) in points.items() if other != space and rate >= floor}
        if signed.file in self._shipped:  # the same file still matches the templates that it matched before
            cross = self._shipped[signed.file].cross_thresholds | cross
        return structs.replace(signed, threshold=points[space][0], space=space, cross_thresholds=cross)

    def _enrolled_before(self, previous: Family | None) -> list[tuple[str, Any]]:
        if (
            previous is None
            or not isinstance(self.examiner.task, Verification)
            or previous.contract != self.examiner.contract
        ):
            return []
        return [(File.of(each.path).sha256, self.examiner.measure(each.path).answers) for each in previous.variants]


def _passed_over(
    candidate: Candidate, chosen: Sequence[tuple[Demand, list[Candidate]]], kept: Container[Candidate]
) -> bool:
    """Whether some tier would have taken it, for being smaller than what it got."""
    size, runtime = candidate.measured.download_bytes, candidate.measured.signed.runtime
    return candidate not in kept and any(
        demand.accepts(candidate) and each.measured.signed.runtime == runtime and size < each.measured.download_bytes
        for demand, own in chosen
        for each in own
    )


def _space(sha256: str) -> str:
    return sha256[:16]


def _name(demand: Demand, candidate: Candidate) -> str:
    precision = candidate.network.quantization.precision if candidate.network else "file"
    runtime = "-onnx" if candidate.measured.signed.runtime == "onnxruntime" else ""
    return f"{demand.tier.name[:50]}-{'int8' if precision == 'dynamic' else precision}{runtime}"
