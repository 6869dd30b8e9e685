"""Chosen candidates become a family: named, given their operating points, and copied somewhere that lasts."""

import functools
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from shrinkship.compression.errors import UnmetTierError
from shrinkship.compression.variants.certify import Certifier, judge
from shrinkship.compression.variants.choose import ADVICE, Candidate, Demand, choose, explain_unmet
from shrinkship.compression.variants.evaluate import Examiner
from shrinkship.compression.variants.spaces import Spaces
from shrinkship.family import Family, scratch_folder
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.records import FamilyRecord, Score, TeacherRecord, VariantRecord

Chosen = list[tuple[Demand, list[Candidate]]]


class Assembly:
    """Collects a family's files."""

    def __init__(self, examiner: Examiner, assets: Mapping[str, bytes]) -> None:
        self.examiner, self.folder = examiner, scratch_folder()
        self.paths: dict[str, Path] = {}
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
            teacher = teacher and structs.replace(teacher, test=certifier.teacher_score)
        met = [demand for demand, _ in served]
        kept = {each: _name(demand, each) for demand, own in served for each in own}
        if names:
            kept = {each: name for each, name in names.items() if any(demand.meets_floor(each) for demand in met)}
        family = None
        if met:
            floors = {demand.tier.name: demand.floor for demand in met}
            spaces = Spaces(self.examiner, list(kept), previous)
            assert self.examiner.agreement
            record = FamilyRecord(
                contract=self.examiner.contract,
                metric=self.examiner.task.name,
                tiers=tuple(demand.tier for demand in met),
                floors=floors,
                variants=tuple(
                    self._variant(each, name, spaces, floors, tests.get(each)) for each, name in kept.items()
                ),
                assets=self.assets,
                teacher=teacher,
                parent=previous.record.hash if previous else None,
                notes=tuple(notes),
                input_names=self.examiner.agreement.input_names,
                output_names=self.examiner.agreement.output_names,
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
        self, candidate: Candidate, name: str, spaces: Spaces, floors: Mapping[str, float], test: Score | None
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


def _name(demand: Demand, candidate: Candidate) -> str:
    precision = candidate.network.quantization.precision if candidate.network else "file"
    runtime = "-onnx" if candidate.measured.signed.runtime == "onnxruntime" else ""
    return f"{demand.tier.name[:50]}-{'int8' if precision == 'dynamic' else precision}{runtime}"
