"""Chosen candidates become a family: named, given their operating points, and copied somewhere that lasts."""

import functools
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from shrinkship.compression.certification import Certifier, judge
from shrinkship.compression.errors import UnmetTierError
from shrinkship.compression.examiner import Examiner
from shrinkship.compression.selection import ADVICE, Candidate, Demand, choose, explain_unmet
from shrinkship.compression.verification import Verification
from shrinkship.family import Family, scratch_folder
from shrinkship_bridge.manifest import SignedVariant
from shrinkship_bridge.wire import File
from shrinkship_registry.records import FamilyRecord, Score, TeacherRecord, VariantRecord

Chosen = list[tuple[Demand, list[Candidate]]]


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
        certifier: Certifier | None = None,
    ) -> Family:
        """With `names`, every named candidate that reaches a floor is kept. Raises UnmetTierError."""
        chosen, notes = choose(demands, candidates), list(notes)
        unmet = self._unmet(chosen, candidates, runtimes)
        served = [(demand, own) for demand, own in chosen if own]
        tests: dict[Candidate, Score] = {}
        if certifier:
            served, tests = _certified(served, certifier, notes, unmet)
        met = [demand for demand, _ in served]
        kept = {each: _name(demand, each) for demand, own in served for each in own}
        if names:
            kept = {each: name for each, name in names.items() if any(demand.meets_floor(each) for demand in met)}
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
                variants=tuple(
                    self._variant(each, name, enrolled, floors, tests.get(each)) for each, name in kept.items()
                ),
                assets=self.assets,
                teacher=teacher,
                parent=previous.record.hash if previous else None,
                notes=tuple(notes),
            )
            family = Family(record, self.paths)
        if unmet:
            raise UnmetTierError("\n".join([*unmet, *notes, ADVICE]), family)
        assert family is not None
        return family

    def _unmet(self, chosen: Chosen, candidates: Sequence[Candidate], runtimes: Sequence[str]) -> list[str]:
        unmet = [explain_unmet(demand, candidates, self.examiner.task.name) for demand, own in chosen if not own]
        for (demand, own), runtime in itertools.product(chosen, runtimes):
            if own and all(each.measured.signed.runtime != runtime for each in own):
                tried = [each for each in candidates if each.measured.signed.runtime == runtime]
                unmet.append(f"For {runtime}: {explain_unmet(demand, tried, self.examiner.task.name)}")
        return unmet

    def _variant(
        self,
        candidate: Candidate,
        name: str,
        enrolled: Sequence[tuple[str, Any]],
        floors: Mapping[str, float],
        test: Score | None,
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
            test,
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


def _certified(
    served: Chosen, certifier: Certifier, notes: list[str], unmet: list[str]
) -> tuple[Chosen, dict[Candidate, Score]]:
    """The tiers that stand, and their files' scores. Adds to `notes` and `unmet`."""
    certify = functools.cache(lambda candidate: certifier.certify(candidate.measured))
    standing: Chosen = []
    for demand, own in sorted(served, key=lambda pair: -pair[0].floor):
        # The server knows only `val` metrics, so it may also offer this tier the files of the higher ones.
        offered = [*own, *(each for _, others in standing for each in others)]
        stands, remark = judge(demand.tier, certifier.floor(demand.tier), [certify(each).score for each in offered])
        if remark:
            (notes if stands else unmet).append(remark)
        if stands:
            standing.append((demand, own))
    standing = [pair for pair in served if pair in standing]
    for each, name in {each: _name(demand, each) for demand, own in standing for each in own}.items():
        if (rate := certify(each).false_accepts) is not None:
            notes.append(f"On test, {name} has a false-accept rate of {rate:.2g} at its signed threshold.")
    return standing, {each: certify(each).score for _, own in standing for each in own}


def _space(sha256: str) -> str:
    return sha256[:16]


def _name(demand: Demand, candidate: Candidate) -> str:
    precision = candidate.network.quantization.precision if candidate.network else "file"
    runtime = "-onnx" if candidate.measured.signed.runtime == "onnxruntime" else ""
    return f"{demand.tier.name[:50]}-{'int8' if precision == 'dynamic' else precision}{runtime}"
