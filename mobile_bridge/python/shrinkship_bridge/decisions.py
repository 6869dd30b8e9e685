"""What a device makes of an offer: which release, which variant, by which patches, and when to ask again. No I/O."""

import hashlib
import heapq
from collections.abc import Collection, Sequence

from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.fit import over_latency
from shrinkship_bridge.manifest import Manifest, SignedVariant
from shrinkship_bridge.offer import COHORTS, Offer, OfferedRelease, Patch
from shrinkship_bridge.state import DAY_S, ModelSet
from shrinkship_bridge.wire import EMPTY, File

MAX_SLOW_DAYS = 3
MIN_WAIT_S = 60
_PATCH_OVERHEAD = 4096


def cohort(secret: str, model: str, release: int) -> int:
    digest = hashlib.sha256(f"{secret}/{model}/{release}".encode()).digest()
    return int.from_bytes(digest[:4], "big") % COHORTS


def wanted_releases(offer: Offer, secret: str, model: str, held: int) -> list[OfferedRelease]:
    """The releases to try, best first. `held` is the newest good release on the device, which never moves below it."""
    candidate = offer.candidate
    if candidate and cohort(secret, model, candidate.release) >= offer.cohorts:
        candidate = None
    offered = (each for each in (candidate, offer.stable) if each)
    return [each for each in offered if each.release >= held and each.release not in offer.withdrawn]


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


def under_floor(manifest: Manifest, variant: SignedVariant) -> str | None:
    floor = min(manifest.floors.values(), default=variant.metric)
    return None if variant.metric >= floor else f"scores {variant.metric:.4g}, under the lowest floor of {floor:.4g}"


def outgrown(held: ModelSet, max_p95_ms: float | None) -> bool:
    """Whether to look for a faster variant of the same release."""
    return held.slow_days >= MAX_SLOW_DAYS or over_latency(held.p95_ms, max_p95_ms) is not None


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
