"""Taking reports in. Nothing that a device says becomes a key of a sum unless the publisher has declared it."""

import functools
import gzip
import hmac
import threading
from collections import Counter
from datetime import date

import msgspec

from shrinkship_bridge.profile import Profile
from shrinkship_bridge.report import BUCKETS, Report, Reports, TrialReport
from shrinkship_registry.admin.common import MAX_RELEASE
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.errors import AccessError, BusyError, NotFoundError
from shrinkship_registry.field.cells import OTHER, Cell, Tally, bucket_measure, usage_totals
from shrinkship_registry.field.sums import add_tallies, today
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release
from shrinkship_registry.tiers import tier_of
from shrinkship_server import metrics
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.devices.commits import GroupCommit
from shrinkship_server.devices.offer_cache import parse_profile
from shrinkship_server.selection.offers import LiveContract, make_offer

LOOK_UPS, LOOK_UP_WAIT_S = 2, 10.0
LARGE_OFFER_BYTES = 4000


def tally(
    report: Report, release: ReleaseInfo, live: LiveContract | None, day: date, all_bytes: bool = True
) -> Tally | None:
    """What a report adds to the sums, or None if the release has no such variant. `all_bytes` is its request's."""
    profile = parse_profile(report.profile)
    variant = next((each.signed for each in release.family.variants if each.signed.name == report.variant), None)
    if variant is None or report.contract != release.contract:
        return None
    tier = live.tier_of(profile) if live else tier_of(profile, release.family.tiers)
    kind = "trial" if isinstance(report, TrialReport) else "usage"
    cell = Cell(day, report.model, kind, report.release, report.variant, tier.name if tier else OTHER, profile.chip)
    if not isinstance(report, TrialReport):
        return Tally(cell, usage_totals(report, release.family.contract.outcomes))
    totals = Counter({"reports": 1, "stepped_down": int(report.stepped_down), f"verdict:{report.verdict}": 1})
    if report.repeat:
        totals["repeats"] = 1
    if report.downloaded_bytes:
        left_out = 0 if all_bytes else release.manifest.size + _check_in_bytes(live, profile)
        totals.update(_download(report.downloaded_bytes + left_out, report.variant, release))
    # A trial too slow to finish still counts, or the slowest devices would vanish from their class.
    p95 = BUCKETS - 1 if report.p95 is None and report.verdict == "slow" else report.p95
    if p95 is not None:
        totals[bucket_measure(p95)] = 1
    return Tally(cell, totals, profile.speed)


def _check_in_bytes(live: LiveContract | None, profile: Profile) -> int:
    """Those of today's offer, which stands in for the one that the device got."""
    return len(gzip.compress(msgspec.json.encode(make_offer(live, profile)), 6))


def _download(fetched: int, variant: str, release: ReleaseInfo) -> dict[str, int]:
    """`full_bytes` is the least that the device would have fetched without patches, so no saving is overstated.

    That is the variant's full download, unless its file is the last release's. A device that fetched more saved
    nothing, and has lost only what a first install cannot explain.
    """
    download = next(each for each in release.downloads if each.variant == variant)
    assets = sum(each.size for each in release.family.assets.values())
    install = download.full_bytes + assets + release.manifest.size + LARGE_OFFER_BYTES
    least = 0 if download.patch_bytes == 0 else download.full_bytes
    return {
        "downloads": 1,
        "full_bytes": max(least, min(fetched, install)),
        "downloaded_bytes": min(fetched, 3 * install),  # anyone can send a report
    }


class Intake:
    def __init__(self, registry: Registry, catalogue: Catalogue) -> None:
        self._registry, self._catalogue = registry, catalogue
        self._release = functools.lru_cache(256)(self._look_up)
        self._turns = threading.Semaphore(LOOK_UPS)
        self._commits = GroupCommit(functools.partial(add_tallies, registry))

    def accept(self, body: Reports) -> None:
        """Reports about an unknown release or variant are dropped, and the rest still count."""
        if not hmac.compare_digest(body.app_key.encode(), self._registry.app_key.encode()):
            raise AccessError("the app key is not this server's")
        day, live = today(), self._catalogue.current().live
        tallies = []
        for report in body.reports:
            try:
                release = self._release(report.model, report.release) if report.release <= MAX_RELEASE else None
            except NotFoundError:
                continue
            rolled_out = live.get((report.model, report.contract))
            if release and (found := tally(report, release, rolled_out, day, body.all_bytes)):
                tallies.append(found)
        if tallies:
            self._commits.add(tallies)
        if dropped := len(body.reports) - len(tallies):
            metrics.REPORTS.labels("dropped").inc(dropped)

    def _look_up(self, model: str, number: int) -> ReleaseInfo:
        """Anyone can report on releases that do not exist, and must not take the connections that a rollback needs."""
        if not self._turns.acquire(timeout=LOOK_UP_WAIT_S):
            raise BusyError("the server has too many reports about releases that it has not read")
        try:
            return read_release(self._registry, model, number)
        finally:
            self._turns.release()
