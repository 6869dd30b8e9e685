"""Builds a family from the chosen candidates: names them, sets their thresholds, and copies their files."""

import functools
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from shrinkship.compression.variants.certify import Certifier, judge_on_test
from shrinkship.compression.variants.choose import ADVICE, Candidate, TierTarget, choose, explain_unmet
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.compression.variants.spaces import EmbeddingSpaces
from shrinkship.family_files import Built, FamilyFiles, scratch_folder
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.records import FamilyRecord, Score, TeacherRecord, VariantRecord

Chosen = list[tuple[TierTarget, list[Candidate]]]


class FamilyBuilder:
    """Collects a family's files in a scratch folder, and writes its record."""

    def __init__(self, evaluator: Evaluator, assets: Mapping[str, bytes], effort: tuple[float, ...] = ()) -> None:
        self.evaluator, self.effort, self.folder = evaluator, effort, scratch_folder()
        self.paths: dict[str, Path] = {}
        self.assets = {}
        for name, content in assets.items():
            (self.folder / name).write_bytes(content)
            self.assets[name] = self.keep(self.folder / name)

    def keep(self, path: Path) -> File:
        file = File.of(path)
        self.paths[file.sha256] = Path(shutil.move(path, self.folder / f"{file.sha256[:16]}{path.suffix}"))
        return file

    def build(
        self,
        targets: Sequence[TierTarget],
        candidates: Sequence[Candidate],
        notes: Sequence[str] = (),
        teacher: TeacherRecord | None = None,
        previous: FamilyFiles | None = None,
        runtimes: Sequence[str] = (),
        names: Mapping[Candidate, str] | None = None,
        certifier: Certifier | None = None,
    ) -> Built:
        """Choose each tier's files and build the family, with an explanation of any tier that is not met.

        With `names`, every named candidate that reaches a floor is kept, not only the smallest.
        """
        chosen, notes = choose(targets, candidates), list(notes)
        unmet = self._unmet(chosen, candidates, runtimes)
        served = [(target, files) for target, files in chosen if files]
        tests: dict[Candidate, Score] = {}
        if certifier:
            served, tests = _certified(served, certifier, notes, unmet)
            teacher = teacher and structs.replace(teacher, test=certifier.teacher_score)
        met = [target for target, _ in served]
        kept = {each: _name(target, each) for target, files in served for each in files}
        if names:
            kept = {each: name for each, name in names.items() if any(target.meets_floor(each) for target in met)}
        family = None
        if met:
            floors = {target.tier.name: target.floor for target in met}
            spaces = EmbeddingSpaces(self.evaluator, list(kept), previous)
            assert self.evaluator.agreement
            record = FamilyRecord(
                contract=self.evaluator.contract,
                metric=self.evaluator.task.name,
                tiers=tuple(target.tier for target in met),
                floors=floors,
                variants=tuple(
                    self._variant(each, name, spaces, floors, tests.get(each)) for each, name in kept.items()
                ),
                assets=self.assets,
                teacher=teacher,
                parent=previous.record.hash if previous else None,
                notes=tuple(notes),
                input_names=self.evaluator.agreement.input_names,
                output_names=self.evaluator.agreement.output_names,
                effort=self.effort,
            )
            family = FamilyFiles(record, self.paths)
        return Built(family, "\n".join([*unmet, *notes, ADVICE]) if unmet else "")

    def _unmet(self, chosen: Chosen, candidates: Sequence[Candidate], runtimes: Sequence[str]) -> list[str]:
        unmet = [explain_unmet(target, candidates, self.evaluator.task.name) for target, files in chosen if not files]
        for (target, files), runtime in itertools.product(chosen, runtimes):
            if files and all(each.measured.signed.runtime != runtime for each in files):
                tried = [each for each in candidates if each.measured.signed.runtime == runtime]
                unmet.append(f"For {runtime}: {explain_unmet(target, tried, self.evaluator.task.name)}")
        return unmet

    def _variant(
        self, candidate: Candidate, name: str, spaces: EmbeddingSpaces, floors: Mapping[str, float], test: Score | None
    ) -> VariantRecord:
        measured, state = candidate.measured, None
        self.keep(Path(shutil.copy(measured.path, self.folder / f"variant{measured.path.suffix.lower()}")))
        if candidate.network:
            candidate.network.save(self.folder / "state.safetensors")
            state = self.keep(self.folder / "state.safetensors")
        floor = max(floor for floor in floors.values() if floor <= candidate.metric)
        return VariantRecord(
            structs.replace(spaces.signed(candidate, floor), name=name),
            measured.download_bytes,
            candidate.stages[-1].macs,
            candidate.stages,
            test,
            state,
            candidate.previous,
            candidate.patch_bytes,
            spaces.drift(candidate),
        )


def _certified(
    served: Chosen, certifier: Certifier, notes: list[str], unmet: list[str]
) -> tuple[Chosen, dict[Candidate, Score]]:
    """The tiers that also pass on `test`, and their files' scores there. Appends to `notes` and `unmet`."""
    certify = functools.cache(lambda candidate: certifier.certify(candidate.measured))
    passing: Chosen = []
    for target, files in sorted(served, key=lambda pair: -pair[0].floor):
        # The server knows only `val` metrics, so it may also offer this tier the files of the higher ones.
        offered = [*files, *(each for _, others in passing for each in others)]
        passes, remark = judge_on_test(
            target.tier, certifier.floor(target.tier), [certify(each).score for each in offered]
        )
        if remark:
            (notes if passes else unmet).append(remark)
        if passes:
            passing.append((target, files))
    passing = [pair for pair in served if pair in passing]
    for each, name in {each: _name(target, each) for target, files in passing for each in files}.items():
        if (rate := certify(each).false_accepts) is not None:
            notes.append(f"On test, {name} has a false-accept rate of {rate:.2g} at its signed threshold.")
    return passing, {each: certify(each).score for _, files in passing for each in files}


def _name(target: TierTarget, candidate: Candidate) -> str:
    precision = candidate.network.quantization.precision if candidate.network else "file"
    tag = RUNTIMES[candidate.measured.signed.runtime].name_tag
    return f"{target.tier.name[:50]}-{'int8' if precision == 'dynamic' else precision}{tag}"
