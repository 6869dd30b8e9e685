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
    """One compressed student as one runnable file, with what was measured on that file on the publisher's machine.

    Attributes:
        name: Its name within the family, as rollouts and field figures show it.
        path: Where the file is.
        runtime: The runtime that loads it, such as "executorch".
        size_bytes: The file's size on a device's disk.
        download_bytes: The size of a full download, which is compressed.
        patch_bytes: The size of the patch from the file that it updates, or None if it was not made as an update.
        metric: The task's metric on `val`.
        test: The metric on `test` with its 95% interval, or None if there was no such split.
        peak_memory_bytes: The most memory that loading and running it took.
        p50_ms: The median time of a call.
        p95_ms: The 95th percentile of that time.
        macs: The multiply-adds in a call, or None for a file that was made elsewhere.
        threshold: For `Verification`, the similarity from which two embeddings match. Otherwise None.
        stages: The figures after each step of compression, in order.
    """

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
    """The part of `Family` that the compressor needs: its record, and where its files are."""

    def __init__(self, record: FamilyRecord, paths: Mapping[str, Path]) -> None:
        """Wrap a `record`, and the `paths` of its files by SHA-256. Nothing is checked: use `Family.load` for that."""
        self.record = record
        self.paths = dict(paths)

    @property
    def variants(self) -> list[Variant]:
        """Each variant's file and measurements."""
        return [self._variant(each) for each in self.record.variants]

    @property
    def contract(self) -> Contract:
        """The inputs and outputs that all the variants share, and that an app's code relies on."""
        return self.record.contract

    @property
    def effort(self) -> tuple[float, ...] | None:
        """The work of the search, to give to `compress` for the same files. None if no search recorded any."""
        return self.record.effort or None

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """The classes of device that the family serves."""
        return self.record.tiers

    @property
    def assets(self) -> dict[str, Path]:
        """The paths of the files that ship with every variant, such as labels or a vocabulary, by name."""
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
    """A folder for a family that is not saved yet. It lasts until the process ends, so `Variant.path` stays valid."""
    folder = tempfile.mkdtemp(prefix="shrinkship-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
