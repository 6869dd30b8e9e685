"""What a device makes of an offer: which release, by which patches, and when to ask again. No I/O."""

import hashlib
import heapq
from collections.abc import Collection, Sequence

from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.fit import over_latency
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_bridge.protocol.offer import COHORTS, Offer, OfferedRelease, Patch
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.state import DAY_S, MAX_SLOW_DAYS, ModelSet, State, in_good_standing, with_budgets

MIN_WAIT_S = 60
_PATCH_OVERHEAD = 4096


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
        if not best or not in_good_standing(state, best):
            return True
        if offered.release != best.release:
            return offered.release > best.release
        if offered.manifest != best.manifest:
            return True
        return outgrown(best, state, profile) or [each.variant for each in offered.choices[:1]] != [best.variant]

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


def outgrown(held: ModelSet, state: State, profile: Profile) -> bool:
    """Whether to look for a faster variant of the same release."""
    budget = with_budgets(state, profile).max_p95_ms
    return held.slow_days >= MAX_SLOW_DAYS or over_latency(held.p95_ms, budget) is not None


def cheapest_chain(patches: Sequence[Patch], held: Collection[str], target: File) -> list[Patch] | None:
    """The patches with the fewest bytes that lead from a held file, or from nothing, to `target`.

    Only the target's size is signed, so it bounds every step and the whole download.
    """
    limit = 2 * target.size + _PATCH_OVERHEAD
    leading_to: dict[str, list[int]] = {}
    for index, patch in enumerate(patches):
        if patch.target.size <= limit and (patch.target.sha256 != target.sha256 or patch.target == target):
            leading_to.setdefault(patch.target.sha256, []).append(index)
    queue: list[tuple[int, str, tuple[int, ...]]] = [(0, target.sha256, ())]
    while queue:
        cost, sha256, chain = heapq.heappop(queue)
        if cost > limit:
            break
        if sha256 in held or sha256 == EMPTY.sha256:
            return [patches[index] for index in chain]
        for index in leading_to.pop(sha256, ()):
            heapq.heappush(queue, (cost + patches[index].file.size, patches[index].base, (index, *chain)))
    return None


def next_check_s(asked_s: float, failed_updates: int, chance: float) -> float:
    """At least what the server asked, or a back-off if that is longer, and up to half as much again by `chance`."""
    back_off = MIN_WAIT_S * 2.0 ** min(max(failed_updates - 1, 0), 30)
    return min(max(asked_s, back_off), DAY_S) * (1 + chance / 2)
