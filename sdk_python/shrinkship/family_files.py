"""A family's record and the paths of its files. The compressor builds and reads these, and `Family` adds the rest."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shrinkship_bridge.protocol.contract import Contract
from shrinkship_registry.records import FamilyRecord, Score, Stage, VariantRecord
from shrinkship_registry.tiers import Tier


@dataclass(frozen=True)
class Variant:
    """One compressed student as one runnable file, and what was measured on that file."""

    name: str
    path: Path
    runtime: str
    size_bytes: int
    download_bytes: int
    patch_bytes: int | None
    metric: float
    test: Score | None
    peak_memory_bytes: int
    p50_ms: float
    p95_ms: float
    macs: int | None
    threshold: float | None
    stages: tuple[Stage, ...]


class FamilyFiles:
    """`record` describes it, and `paths` says where each of the record's files is, by hash."""

    def __init__(self, record: FamilyRecord, paths: Mapping[str, Path]) -> None:
        self.record = record
        self.paths = dict(paths)

    @property
    def variants(self) -> list[Variant]:
        return [self._variant(each) for each in self.record.variants]

    @property
    def contract(self) -> Contract:
        return self.record.contract

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return self.record.tiers

    @property
    def assets(self) -> dict[str, Path]:
        return {name: self.paths[file.sha256] for name, file in self.record.assets.items()}

    def _variant(self, record: VariantRecord) -> Variant:
        signed = record.signed
        return Variant(
            name=signed.name,
            path=self.paths[signed.file.sha256],
            runtime=signed.runtime,
            size_bytes=signed.file.size,
            download_bytes=record.download_bytes,
            patch_bytes=record.patch_bytes,
            metric=signed.metric,
            test=record.test,
            peak_memory_bytes=signed.peak_memory_bytes,
            p50_ms=signed.p50_ms,
            p95_ms=signed.p95_ms,
            macs=record.macs,
            threshold=signed.threshold,
            stages=record.stages,
        )


class Built(NamedTuple):
    """What the compressor made. `files` serves the tiers that were met, if any were, and `unmet` explains the rest."""

    files: FamilyFiles | None
    unmet: str


def scratch_folder() -> Path:
    """A folder for a family that is not saved yet. It lasts as long as the process, so paths outlive the family."""
    folder = tempfile.mkdtemp(prefix="shrinkship-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
