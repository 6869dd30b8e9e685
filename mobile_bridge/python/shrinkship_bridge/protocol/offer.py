"""The server's answer to a profile. It is not signed: it only points at what is."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256

COHORTS = 100_000
MAX_DENIED = 256


class Patch(Struct, frozen=True):
    """`file` turns the file with hash `base` into `target`. A full download has the empty file as its base."""

    base: Sha256
    target: File
    file: File
    format: int


class Choice(Struct, frozen=True, omit_defaults=True):
    """A variant to try. `stepped_down` names the lower tier whose floor it meets, if it misses the device's own."""

    variant: Name
    stepped_down: Name | None = None


class OfferedRelease(Struct, frozen=True):
    """`manifest` is the signed envelope. `choices` are ranked, and `rejected` says why each other variant lost.

    `patches` lead, in one step or several, to each choice's file and to each asset.
    """

    release: Count
    manifest: File
    choices: tuple[Choice, ...]
    patches: tuple[Patch, ...]
    rejected: dict[Name, str]


class Denied(Struct, frozen=True, omit_defaults=True):
    """A variant that this device must leave, in one release or in all."""

    variant: Name
    release: Count | None = None


class Offer(Struct, frozen=True, kw_only=True):
    """The candidate is for devices whose cohort, of `COHORTS`, is under `cohorts`.

    A file is at `urls[sha256]` if listed, and otherwise at `files + sha256`; either may be relative to the offer's
    own URL. The budgets are the tier's, for an app that gives none. `note` says why an offer is empty.
    """

    tier: Name | None
    stable: OfferedRelease | None = None
    candidate: OfferedRelease | None = None
    cohorts: Count = 0
    withdrawn: tuple[Count, ...] = ()
    denied: tuple[Denied, ...] = ()
    max_memory_mb: float | None = None
    max_p95_ms: float | None = None
    files: str
    urls: dict[Sha256, str] = {}
    check_after_s: Count
    note: str = ""
    format: int = FORMAT
