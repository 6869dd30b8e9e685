"""What `Model.update` returns."""

from dataclasses import dataclass, field
from typing import Literal

from shrinkship_bridge.errors import ShrinkshipError

Status = Literal["activated", "pending", "current", "needs_consent", "deferred", "unavailable", "failed"]


@dataclass(frozen=True)
class UpdateResult:
    """What an update did.

    `release` and `variant` name what is running, or for "pending" what `reload()` will try. `reason` says why the
    update went no further, and `rejected` why each variant lost. `space` is the embedding space that needs consent.
    `stale_space` is that of the enrolled templates, if a withdrawal has brought a variant that cannot match them.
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
