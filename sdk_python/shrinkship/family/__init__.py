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
    """The variants that were made from one teacher: their files, and the record of what was measured on them.

    A family comes from `compress`, `Family.from_files`, `Family.load` or `Client.download`. Read it with `summary` and
    `report`, keep it with `save`, and ship it with `Client.publish`. To update it later with small patches, give it to
    `compress` as `previous`. Until it is saved, its files last only as long as the process.

    Example:
        family = ss.compress(teacher, train=train, val=val, tiers=tiers)
        print(family.summary())
        family.save("out/v1")
        client.publish("digits", ss.Family.load("out/v1"), signing_key="signing.pem")

    Attributes:
        record: What `family.json` holds: the contract, tiers, floors, variants, teacher and notes.
        paths: Where each of the record's files is, by its SHA-256.
    """

    def summary(self) -> str:
        """A text table of each variant's tiers, metric, sizes and latency, followed by the search's notes."""
        return summarise(self.record)

    def report(self, path: str | Path) -> None:
        """Write the trade-off plot and each variant's stages of compression as one self-contained HTML file.

        Args:
            path: The file to write. Its folder is made if it is missing.
        """
        from shrinkship.family.report import write_report

        refuse_secrets(path=path)
        write_report(self.record, Path(path).expanduser())

    def __repr__(self) -> str:
        return self.summary()

    def save(self, folder: str | Path) -> None:
        """Write the family into a folder, as `family.json` and its files, for `load` and `shrinkship publish`.

        The folder also gets the teacher's weights and the training state, under `private/`, so do not put it in an app.

        Args:
            folder: Where to write it. A family that is there already stays whole until this one is, and is then
                deleted. Other files are left alone.

        Raises:
            FormatError: The folder holds a family from a newer version of Shrinkship, which would be lost.
        """
        refuse_secrets(folder=folder)
        folder, files = Path(folder).expanduser(), layout(self.record)
        if newer := newer_format(folder / RECORD):
            raise FormatError(f"{folder} holds a family that would be lost: its {newer}")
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
        """Open a saved family, and check each file against its hash. Nothing is unpickled or run.

        Args:
            folder: The folder that `save` wrote, or its `family.json`.

        Raises:
            InputError: The folder holds no family.
            FormatError: A file is missing or has changed, or the family is from a newer version of Shrinkship.
        """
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
        """Make a family of model files that were exported elsewhere, by running and measuring them.

        This needs the `compress` extra.

        Args:
            paths: The files, such as `.pte` and `.onnx` ones. Each must take one row of `val` a call.
            val: The labelled data that they are scored on, as in `compress`.
            task: How they are scored. The default is `Classification()`.
            tiers: The classes of device. A tier's `max_drop` counts from the best of the files. A file that is under
                every floor is left out.
            ranges: The least and greatest value of each input, by name or in the order of `val`. Integer inputs need
                one, since a token past the end of a table can crash the app.
            assets: Files that ship with the model, such as its labels, by name.
            previous: The shipped family. An embedding model that still agrees with it keeps users' templates valid.
            max_deviation: How far a file may differ from the best one in the outputs that the metric does not read.

        Raises:
            InputError: An argument is not valid, or the files disagree with each other or with `previous`.
            ExportError: A file does not load, or does not run on `val`.
            UnmetTierError: No file meets some tier's floor and budgets.
        """
        refuse_secrets(paths=paths)
        with needs_extra("compress"):
            from shrinkship.compression.from_files import from_files

        return family_of(from_files(paths, val, task, tiers, ranges, assets, previous, max_deviation))


class UnmetTierError(ShrinkshipError):
    """No variant meets some tier's quality floor and budgets. The message names the tiers, and says why.

    Attributes:
        family: A `Family` for the tiers that were met, which can be saved and published, or None if none was.
    """

    def __init__(self, message: str, family: Family | None) -> None:
        super().__init__(message)
        self.family = family


def family_of(built: Built) -> Family:
    """The compressor's result as a `Family`. Raises UnmetTierError if a tier has no variant."""
    family = Family(built.files.record, built.files.paths) if built.files else None
    if built.unmet or family is None:
        raise UnmetTierError(built.unmet, family)
    return family


def layout(record: FamilyRecord) -> dict[str, File]:
    """Where a saved family keeps each file. Names hold part of the hash, so saving never overwrites other content."""
    return {_portable(name): file for name, file in _plain_layout(record).items()}


def _portable(name: str) -> str:
    """A file name that Windows can store: it takes a name such as aux.int8.onnx for a device, and drops a final dot."""
    return re.sub(r"(?i)(?<=/)(?=(con|prn|aux|nul|com\d|lpt\d)\.)|(?<=\.)$", "_", name)


def _plain_layout(record: FamilyRecord) -> dict[str, File]:
    files = {f"assets/{file.sha256[:12]}-{name}": file for name, file in record.assets.items()}
    for variant in record.variants:
        signed = variant.signed
        suffix = RUNTIMES[signed.runtime].suffix if signed.runtime in RUNTIMES else ""  # a newer version may know it
        files[f"variants/{signed.name}-{signed.file.sha256[:12]}{suffix}"] = signed.file
    return files | {f"private/{file.sha256[:12]}.safetensors": file for file in record.private_files}


def _saved_names(folder: Path) -> set[str]:
    """The files of the family that is in `folder`, if there is one."""
    try:
        return set(layout(decode((folder / RECORD).read_bytes(), FamilyRecord, RECORD)))
    except (FileNotFoundError, FormatError):
        return set()
