"""The bodies of the admin API. The client imports this module, so it needs no database library."""

import re
from datetime import date, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.wire import FORMAT, Count, File, Name, Sha256
from shrinkship_registry.records import FamilyRecord, TeacherRecord
from shrinkship_registry.tiers import Tier

MAX_RELEASE = 2**31 - 1

Number = Annotated[int, Meta(ge=1, le=MAX_RELEASE)]
Dimension = Literal["tier", "variant", "release", "chip", "day"]


def check_model_name(model: str) -> str:
    try:
        msgspec.convert(model, Name)
    except msgspec.ValidationError as error:
        raise InputError(f"{model!r} is no model name: use up to 64 letters, digits, '.', '-' and '_'") from error
    return model


def clean_token(text: str, where: str) -> str:
    """The admin token without what editors and shells put around it. `where` names it in errors."""
    token = text.removeprefix("\ufeff").strip() if isinstance(text, str) else ""
    if not re.fullmatch("[!-~]+", token):
        raise InputError(f"{where} is empty, or has spaces or characters outside ASCII")
    return token


class Draft(Struct, frozen=True):
    """A family that is about to be published."""

    family: FamilyRecord
    new_contract: bool = False
    format: int = FORMAT


class Plan(Struct, frozen=True):
    """The answer to a draft: the number to sign, and the files to upload first."""

    release: Number
    missing: tuple[File, ...]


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
    """What a variant costs a device: in full, and as the smallest patch from an earlier release."""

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


class TierRollout(Struct, frozen=True):
    """What one tier is offered. `earlier` are its former stable releases, oldest first, for rolling back.

    `revision` is that of the `Rollout` in which this tier last changed.
    """

    rule: Tier
    stable: Number | None = None
    candidate: Number | None = None
    cohorts: Count = 0
    earlier: tuple[Number, ...] = ()
    withdrawn: tuple[Number, ...] = ()
    revision: Count = 0


class Rollout(Struct, frozen=True):
    """The tiers of one contract of a model, from lowest to highest."""

    model: Name
    contract: Sha256
    revision: Count
    tiers: tuple[TierRollout, ...]


# These two refuse unknown fields: a misspelt "tier" or "percent" would otherwise mean every device.
class RolloutRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """With `revision`, the request fails if a tier that it would change has changed since that revision."""

    release: Number
    tier: Name | None = None
    percent: Annotated[float, Meta(ge=0, le=100)] = 100
    revision: Count | None = None
    format: int = FORMAT


class RollbackRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Without `release`, the one to withdraw is the newest candidate, or else the newest stable release."""

    release: Number | None = None
    tier: Name | None = None
    revision: Count | None = None
    format: int = FORMAT


class LatencyRow(Struct, frozen=True, omit_defaults=True):
    """`simulated` says that some of the reports come from a simulated day."""

    reports: Count
    p50_ms: float
    p95_ms: float
    simulated: bool
    tier: str | None = None
    variant: str | None = None
    release: int | None = None
    chip: str | None = None
    day: date | None = None


class AppInfo(Struct, frozen=True):
    """The server's part of `device.json`: the app key, and the contract of each model's newest release."""

    app_key: str
    contracts: dict[Name, Sha256]


class Problem(Struct, frozen=True):
    """The body of every refusal."""

    error: str
