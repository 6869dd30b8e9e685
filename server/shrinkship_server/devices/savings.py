"""What a patch saved a device, which reports only the total that it fetched. No I/O."""

import gzip
import threading
import zlib

import msgspec
from cachetools import LRUCache, cached
from msgspec.structs import replace

from shrinkship_bridge.protocol.report import TrialReport
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_server.catalogue.offer_cache import parse_profile
from shrinkship_server.selection.offers import LiveContract, make_offer

LARGE_OFFER_BYTES = 4000


def download_totals(
    report: TrialReport, release: ReleaseInfo, live: LiveContract | None, all_bytes: bool
) -> dict[str, int]:
    """The download measures of a trial. `full_bytes` is what the device would have fetched without a patch.

    Bytes beyond what one install can take, as after retries, count as a negative saving.
    """
    download = next(each for each in release.downloads if each.variant == report.variant)
    check_in, fetched = _check_in_bytes(release, live, report.profile), report.downloaded_bytes
    manifest = _packed_bytes(release) if all_bytes else release.manifest.size
    # A device's second variant of a release comes without the manifest.
    came_whole = fetched - download.full_bytes in (0, check_in)
    if not all_bytes:
        fetched += check_in + manifest
    most = download.full_bytes - download.patch_bytes if download.patch_bytes and not came_whole else 0
    saved = min(check_in + manifest + download.full_bytes - fetched, most)
    assets = sum(each.size for each in release.family.assets.values())
    install = LARGE_OFFER_BYTES + release.manifest.size + download.full_bytes + assets
    return {
        "downloads": 1,
        "full_bytes": fetched + saved if saved > 0 else min(fetched, install),
        "downloaded_bytes": min(fetched, 3 * install),  # capped, since anyone can forge a report
    }


def _offer_key(release: ReleaseInfo, live: LiveContract | None, segment: str) -> object:
    return release.manifest, live and live.rollout.revision, segment


@cached(LRUCache(4096), _offer_key, threading.Lock())
def _check_in_bytes(release: ReleaseInfo, live: LiveContract | None, segment: str) -> int:
    """The size of today's offer with only this release in it. The device's own offer may have named no other."""
    offer = make_offer(live, parse_profile(segment))
    stable, candidate = (
        each if each and each.release == release.number else None for each in (offer.stable, offer.candidate)
    )
    return len(gzip.compress(msgspec.json.encode(replace(offer, stable=stable, candidate=candidate)), 6))


@cached(LRUCache(256), lambda release: release.manifest, threading.Lock())
def _packed_bytes(release: ReleaseInfo) -> int:
    """The size of the compressed manifest. It is a little under what a device fetches, as it lacks the signatures."""
    manifest = release.family.manifest(release.model, release.number, release.min_release)
    return len(zlib.compress(msgspec.json.encode(manifest), 9))
