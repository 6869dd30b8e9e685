"""What `Model.update` returns."""

from dataclasses import dataclass, field
from typing import Literal

from shrinkship_bridge.errors import ShrinkshipError

Status = Literal["activated", "pending", "current", "needs_consent", "deferred", "unavailable", "failed"]


@dataclass(frozen=True)
class UpdateResult:
    """What `Model.update` did.

    Attributes:
        status: One of these.
            "activated": No model was loaded, and now one is.
            "pending": Another release or variant is on disk, for the next `reload()` or launch.
            "current": There is nothing to change.
            "needs_consent": The release would void enrolled templates. See `Model.accept_space`.
            "deferred": The app declined or cancelled, another process is updating, or the server asked for a pause.
            "unavailable": Nothing on offer works on this device.
            "failed": See `error`.
        release: The release that is running or, for "pending", that `reload()` will try.
        variant: The variant of that release.
        tier: The device's tier, if the server answered.
        downloaded_bytes: All that the update fetched, or 0 if it only checked in.
        patched: Whether a file came as a patch from one that the device held.
        reason: Why the update went no further.
        rejected: For each variant that was passed over, why.
        error: A NetworkError, TrustError, FormatError or StorageError.
        space: The embedding space that needs consent.
        check_after_s: When to update again. After failures it is a back-off.
        stale_space: The space of the enrolled templates, if a withdrawal has brought a variant that cannot match them.
    """

    status: Status
    release: int | None = None
    variant: str | None = None
    tier: str | None = None
    downloaded_bytes: int = 0
    patched: bool = False
    reason: str = ""
    rejected: dict[str, str] = field(default_factory=dict)
    error: ShrinkshipError | None = None
    space: str | None = None
    check_after_s: float = 0
    stale_space: str | None = None
