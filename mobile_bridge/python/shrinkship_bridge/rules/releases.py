"""Which releases of an offer a device looks into, and whether a manifest is the one that it asked for. No I/O."""

import hashlib

from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.protocol.fit import over_latency
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_bridge.protocol.offer import COHORTS, Offer, OfferedRelease
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.state import MAX_SLOW_DAYS, ModelSet, State, is_allowed, with_budgets


def cohort(secret: str, model: str, release: int) -> int:
    digest = hashlib.sha256(f"{secret}/{model}/{release}".encode()).digest()
    return int.from_bytes(digest[:4], "big") % COHORTS


def wanted_releases(
    offer: Offer, state: State, model: str, profile: Profile, best: ModelSet | None
) -> list[OfferedRelease]:
    """The releases to look into, best first. `best` is the best set that the device could run now.

    A device moves below it only once it is withdrawn. It looks into its own release again unless it has the first
    choice, and that is fast enough. Another manifest under the same number may be another server's release.
    """

    def is_wanted(offered: OfferedRelease) -> bool:
        if offered.release in offer.withdrawn:
            return False
        if not best or not is_allowed(state, best):
            return True
        if offered.release != best.release:
            return offered.release > best.release
        if offered.manifest != best.manifest:
            return True
        return is_too_slow(best, state, profile) or [each.variant for each in offered.choices[:1]] != [best.variant]

    candidate = offer.candidate
    if candidate and cohort(state.secret, model, candidate.release) >= offer.cohorts:
        candidate = None
    return [each for each in (candidate, offer.stable) if each and is_wanted(each)]


def check_manifest(manifest: Manifest, model: str, contract: str, release: int, min_release: int) -> None:
    """Refuse a manifest that is well signed, but is not the one that this app asked for."""
    if manifest.model != model:
        raise TrustError(f"the manifest is for the model {manifest.model!r}, not {model!r}")
    if manifest.contract_hash != contract:
        raise TrustError(f"release {manifest.release} has another contract than the one that this app pins")
    if manifest.release != release:
        raise TrustError(f"the manifest is for release {manifest.release}, and was offered as release {release}")
    if release < (lowest := max(min_release, manifest.min_release)):
        raise TrustError(f"release {release} is below the publisher's min_release of {lowest}")


def is_too_slow(held: ModelSet, state: State, profile: Profile) -> bool:
    """Whether to look for a faster variant of the same release."""
    budget = with_budgets(state, profile).max_p95_ms
    return held.slow_days >= MAX_SLOW_DAYS or over_latency(held.p95_ms, budget) is not None
