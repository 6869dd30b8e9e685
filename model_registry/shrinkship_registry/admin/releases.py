"""Publishing and reading releases, on the wire."""

from datetime import datetime

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256
from shrinkship_registry.admin.common import Number
from shrinkship_registry.records import FamilyRecord, TeacherRecord


class Draft(Struct, frozen=True):
    """A family that is about to be published. `signers` are the ids of its keys, so a wrong one costs no upload."""

    family: FamilyRecord
    new_contract: bool = False
    new_key: bool = False
    signers: tuple[Sha256, ...] = ()
    format: int = FORMAT


class Plan(Struct, frozen=True):
    """The answer to a draft: the number to sign, the files to upload first, and the contract's `meaning` to sign.

    `meaning` is None while the family's labels or vocabulary are missing: upload those, and ask again.
    """

    release: Number
    missing: tuple[File, ...]
    meaning: str | None = None


class Publication(Struct, frozen=True):
    """`manifest` is the signed envelope. A `bundled` release ships inside an app, so it stays a base for patches."""

    draft: Draft
    manifest: bytes
    bundled: bool = False
    format: int = FORMAT


class Signatures(Struct, frozen=True):
    """A new envelope around a release's unchanged manifest."""

    manifest: bytes
    format: int = FORMAT


class Download(Struct, frozen=True):
    """What a variant costs a device: in full, and as the smallest patch from an earlier release (0 if unchanged)."""

    variant: Name
    full_bytes: Count
    patch_bytes: Count | None


class ReleaseInfo(Struct, frozen=True):
    model: Name
    number: Number
    contract: Sha256
    min_release: Count
    manifest: File
    bundled: bool
    created: datetime
    family: FamilyRecord
    downloads: tuple[Download, ...]


class TeacherInfo(Struct, frozen=True):
    """A teacher, and the (model, release) pairs that were made from it."""

    record: TeacherRecord
    releases: tuple[tuple[Name, Number], ...]

    @property
    def sha256(self) -> str:
        return self.record.weights.sha256


class PinQuery(Struct, frozen=True, forbid_unknown_fields=True):
    release: Number | None = None


class Pin(Struct, frozen=True):
    """A contract for an app to pin, the `releases` that the app would get, and the ids of the keys that signed them.

    `later` is a release with a newer contract, which is not on offer.
    """

    contract: Sha256
    releases: tuple[Number, ...]
    signers: tuple[str, ...]
    later: Number | None = None


class AppInfo(Struct, frozen=True):
    """The server's part of `device.json`: the app key, and each model's live contract, or else its newest."""

    app_key: str
    contracts: dict[Name, Sha256]
