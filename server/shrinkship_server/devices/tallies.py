"""What a report adds to the sums. Nothing that a device says becomes a key unless the publisher has declared it."""

from collections import Counter
from datetime import date

from shrinkship_bridge.protocol.report import BUCKETS, Report, TrialReport
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.field.cells import OTHER, Cell, Tally, bucket_measure, usage_totals
from shrinkship_registry.tiers import tier_of
from shrinkship_server.catalogue.offer_cache import parse_profile
from shrinkship_server.devices.savings import download_totals
from shrinkship_server.selection.offers import LiveContract


def tally(
    report: Report, release: ReleaseInfo, live: LiveContract | None, day: date, all_bytes: bool = True
) -> Tally | None:
    """What a report adds to the sums, or None if the release has no such variant.

    `all_bytes` says that the device's count of bytes includes the check-in and the manifest.
    """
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
        totals.update(download_totals(report, release, live, all_bytes))
    # A trial too slow to finish still counts, or the slowest devices would vanish from their class.
    p95 = BUCKETS - 1 if report.p95 is None and report.verdict == "slow" else report.p95
    if p95 is not None:
        totals[bucket_measure(p95)] = 1
    return Tally(cell, totals, profile.speed)
