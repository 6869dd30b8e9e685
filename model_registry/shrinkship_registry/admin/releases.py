"""Requests and answers for publishing and reading releases."""

from datetime import datetime

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256
from shrinkship_registry.admin.common import Number
from shrinkship_registry.records import FamilyRecord, TeacherRecord


class Draft(Struct, frozen=True):
    """A family that is about to be published, for the server to check before any large upload.

    Attributes:
        family: The family's record.
        new_contract: Whether it may get a contract that no earlier release of the model has.
        new_key: Whether it may be signed only by keys that signed no earlier release of its contract.
        signers: The ids of the keys that will sign it, so that a wrong key is refused before the upload.
        format: The version of the request's format.
    """

    family: FamilyRecord
    new_contract: bool = False
    new_key: bool = False
    signers: tuple[Sha256, ...] = ()
    format: int = FORMAT


class Plan(Struct, frozen=True):
    """The answer to a `Draft`.

    Attributes:
        release: The release number to sign.
        missing: The files to upload first.
        meaning: The contract's `meaning` to sign. It is None while the family's labels or vocabulary are missing:
            upload those, and ask again.
    """

    release: Number
    missing: tuple[File, ...]
    meaning: str | None = None


class Publication(Struct, frozen=True):
    """A request to make a signed family the model's next release.

    Attributes:
        draft: The draft that was checked.
        manifest: The manifest in its signed envelope.
        bundled: Whether the release ships inside an app, so that every later one gets a patch from it.
        format: The version of the request's format.
    """

    draft: Draft
    manifest: bytes
    bundled: bool = False
    format: int = FORMAT


class Signatures(Struct, frozen=True):
    """A request to replace a release's signatures. `manifest` is a new envelope around the unchanged manifest."""

    manifest: bytes
    format: int = FORMAT


class Download(Struct, frozen=True):
    """What a device downloads for one variant.

    Attributes:
        variant: The variant's name.
        full_bytes: The size of the full download.
        patch_bytes: The size of the smallest patch to it. It is 0 if the release before has the same file, and None if
            there is no patch.
    """

    variant: Name
    full_bytes: Count
    patch_bytes: Count | None


class ReleaseInfo(Struct, frozen=True):
    """A published release.

    Attributes:
        model: The model's name.
        number: The release's number. Later releases of the model have higher ones.
        contract: The hash of its contract, which apps pin.
        min_release: The oldest release that a device may go back to after this one.
        manifest: The hash and size of its signed manifest.
        bundled: Whether it ships inside an app, so that every later release gets a patch from it.
        created: When it was published, in UTC.
        family: Its tiers, variants and measurements.
        downloads: The download sizes of each variant.
    """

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
    """A teacher that the registry keeps.

    Attributes:
        record: Its architecture, weights file and measurements.
        releases: The releases that were made from it, as (model, number).
    """

    record: TeacherRecord
    releases: tuple[tuple[Name, Number], ...]

    @property
    def sha256(self) -> str:
        """The hash of its weights, which identifies it."""
        return self.record.weights.sha256


class PinQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """Which `release`'s contract to pin. Without one, the server chooses from what is rolled out."""

    release: Number | None = None


class Pin(Struct, frozen=True):
    """A contract for an app to pin.

    Attributes:
        contract: The contract's hash.
        releases: The releases that such an app would get, newest first.
        signers: The ids of the keys that signed them.
        later: A release with a newer contract that is not on offer, if there is one.
    """

    contract: Sha256
    releases: tuple[Number, ...]
    signers: tuple[str, ...]
    later: Number | None = None


class AppInfo(Struct, frozen=True):
    """The server's part of `device.json`.

    Attributes:
        app_key: The key that devices send with their reports.
        contracts: For each model, the hash of the contract that is rolled out, or else of its newest.
    """

    app_key: str
    contracts: dict[Name, Sha256]
