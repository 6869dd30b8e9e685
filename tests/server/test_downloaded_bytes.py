"""What a trial's `downloaded_bytes` adds to the sums."""

import pytest

from shrinkship_bridge.report import TrialReport
from shrinkship_registry.field.sums import today
from shrinkship_server.devices.intake import tally
from tests.families import CONTRACT, make_family
from tests.servers import phone


@pytest.fixture(scope="module")
def release(server, tmp_path_factory):
    return server.publish("counted", make_family(tmp_path_factory.mktemp("counted"))).info


def sums(release, fetched, all_bytes=True):
    about = {"model": "counted", "contract": CONTRACT.hash, "release": 1, "variant": "small", "verdict": "passed"}
    report = TrialReport(**about, profile=phone().to_segment(), downloaded_bytes=fetched)
    totals = tally(report, release, None, today(), all_bytes).totals
    return totals["downloaded_bytes"], totals["full_bytes"]


def test_a_patch_saves_bytes_an_install_none_and_a_failed_patch_loses_some(release):
    full = release.downloads[0].full_bytes
    assert sums(release, 1500) == (1500, full)
    assert sums(release, full + 1500) == (full + 1500, full + 1500)
    fetched, without_patches = sums(release, 2 * full)
    assert fetched == 2 * full > without_patches


def test_a_forged_figure_is_capped(release):
    assert sums(release, 2**53)[0] < 10 * release.downloads[0].full_bytes


def test_an_older_bridge_gets_the_manifest_and_a_check_in_added(release):
    assert sums(release, 100, all_bytes=False)[0] > 100 + release.manifest.size
    assert sums(release, 0, all_bytes=False) == (0, 0)
