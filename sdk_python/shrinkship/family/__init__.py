"""A family: the variants made from one teacher, as files beside their record."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from shrinkship.family.summary import summarise
from shrinkship.family_files import Built, FamilyFiles
from shrinkship_bridge.disk import newer_format, write_file
from shrinkship_bridge.errors import FormatError, InputError, ShrinkshipError, refuse_secrets
from shrinkship_bridge.protocol.basics import File, decode
from shrinkship_bridge.protocol.contract import Contract as Contract
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.extras import needs_extra
from shrinkship_registry.records import FamilyRecord
from shrinkship_registry.records import Score as Score
from shrinkship_registry.records import Stage as Stage
from shrinkship_registry.records import VariantRecord as VariantRecord
from shrinkship_registry.tiers import Tier

if TYPE_CHECKING:
    from shrinkship.compression.tasks.base import Task

RECORD = "family.json"


class Family(FamilyFiles):
    """The variants that were made from one teacher, as `compress` returns them."""

    def summary(self) -> str:
        return summarise(self.record)

    def report(self, path: str | Path) -> None:
        """Write the trade-off plot and the stage tables as one HTML file that needs no other."""
        from shrinkship.family.report import write_report

        refuse_secrets(path=path)
        write_report(self.record, Path(path).expanduser())

    def __repr__(self) -> str:
        return self.summary()

    def save(self, folder: str | Path) -> None:
        """Write the family into `folder`. One saved there before stays whole until this one is, and then goes."""
        refuse_secrets(folder=folder)
        folder, files = Path(folder).expanduser(), layout(self.record)
        if refusal := newer_format(folder / RECORD):
            raise FormatError(f"{folder} holds a family that would be lost: its {refusal}")
        replaced = _saved_names(folder) - files.keys()
        for name, file in files.items():
            target = folder / name
            if not target.exists() or File.of(target) != file:
                target.parent.mkdir(parents=True, exist_ok=True)
                write_file(target, self.paths[file.sha256], durable=True)
        write_file(folder / RECORD, msgspec.json.format(msgspec.json.encode(self.record)), durable=True)
        kept = [folder / name for name in files]
        for old in (folder / name for name in replaced):
            if old.exists() and not any(map(old.samefile, kept)):  # a disk may ignore letter case
                old.unlink()

    @classmethod
    def load(cls, folder: str | Path) -> "Family":
        """Open a saved family and check its files. Nothing is unpickled or run."""
        refuse_secrets(folder=folder)
        folder = Path(folder).expanduser().resolve()
        if folder.name == RECORD and folder.is_file():
            folder = folder.parent
        if not (folder / RECORD).is_file():
            raise InputError(f"{folder} is no saved family: it has no {RECORD}")
        record = decode((folder / RECORD).read_bytes(), FamilyRecord, str(folder / RECORD))
        paths = {}
        for name, file in _plain_layout(record).items():
            # 0.1.0 saved every file under its plain name.
            path = paths[file.sha256] = folder / (_portable(name) if (folder / _portable(name)).exists() else name)
            if not path.is_file() or File.of(path) != file:
                raise FormatError(f"{path} is missing, or has changed since the family was saved")
        return cls(record, paths)

    @staticmethod
    def from_files(
        paths: Sequence[str | Path],
        *,
        val: object,
        task: "Task | None" = None,
        tiers: Sequence[Tier] = (Tier("all"),),
        ranges: Sequence[tuple[float, float] | None] | Mapping[str, tuple[float, float] | None] | None = None,
        assets: Mapping[str, str | Path] | None = None,
        previous: "Family | None" = None,
        max_deviation: float | None = None,
    ) -> "Family":
        """Measure `.pte` and `.onnx` files that take one row of `val` a call. `max_drop` counts from the best of them.

        `ranges` gives the least and greatest value of each input, by name or in the order of `val`. Integer inputs need
        one. `previous` is the shipped family: an embedding model that still agrees with it keeps users' templates.
        `max_deviation` is how far the files may differ in the outputs that the metric does not read.
        """
        refuse_secrets(paths=paths)
        with needs_extra("compress"):
            from shrinkship.compression.from_files import from_files

        return family_of(from_files(paths, val, task, tiers, ranges, assets, previous, max_deviation))


class UnmetTierError(ShrinkshipError):
    """No candidate meets some tier. `family` serves the tiers that were met, if any were."""

    def __init__(self, message: str, family: Family | None) -> None:
        super().__init__(message)
        self.family = family


def family_of(built: Built) -> Family:
    """Raises UnmetTierError if a tier has no variant."""
    family = Family(built.files.record, built.files.paths) if built.files else None
    if built.unmet or family is None:
        raise UnmetTierError(built.unmet, family)
    return family


def layout(record: FamilyRecord) -> dict[str, File]:
    """Where a saved family keeps each file. Names hold part of the hash, so saving never overwrites other content."""
    return {_portable(name): file for name, file in _plain_layout(record).items()}


def _portable(name: str) -> str:
    """Windows takes a name such as aux.int8.onnx for a device, and drops a final dot."""
    return re.sub(r"(?i)(?<=/)(?=(con|prn|aux|nul|com\d|lpt\d)\.)|(?<=\.)$", "_", name)


def _plain_layout(record: FamilyRecord) -> dict[str, File]:
    files = {f"assets/{file.sha256[:12]}-{name}": file for name, file in record.assets.items()}
    for variant in record.variants:
        signed = variant.signed
        suffix = RUNTIMES[signed.runtime].suffix if signed.runtime in RUNTIMES else ""  # a later release may add one
        files[f"variants/{signed.name}-{signed.file.sha256[:12]}{suffix}"] = signed.file
    return files | {f"private/{file.sha256[:12]}.safetensors": file for file in record.private_files}


def _saved_names(folder: Path) -> set[str]:
    """The files of the family that is in `folder`, if there is one."""
    try:
        return set(layout(decode((folder / RECORD).read_bytes(), FamilyRecord, RECORD)))
    except (FileNotFoundError, FormatError):
        return set()
