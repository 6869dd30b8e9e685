"""What a trial's `downloaded_bytes` adds to the sums."""

import pytest
from msgspec.structs import replace

from shrinkship.fleet import Fleet, Phone
from shrinkship_bridge.protocol.report import TrialReport
from shrinkship_registry.admin.releases import Download
from shrinkship_server.devices.savings import download_totals
from tests.families import CONTRACT, make_family
from tests.servers import phone


@pytest.fixture(scope="module")
def sums(server, tmp_path_factory):
    release = server.publish("counted", make_family(tmp_path_factory.mktemp("counted"))).info

    def fetched_and_saved(fetched, full, patch, all_bytes=True):
        about = {"model": "counted", "contract": CONTRACT.hash, "release": 1, "variant": "small", "verdict": "passed"}
        report = TrialReport(**about, profile=phone().to_segment(), downloaded_bytes=fetched)
        totals = download_totals(report, replace(release, downloads=(Download("small", full, patch),)), None, all_bytes)
        return totals["downloaded_bytes"], totals["full_bytes"] - totals["downloaded_bytes"]

    return fetched_and_saved


@pytest.mark.parametrize(
    ("fetched", "full", "patch", "saved"),
    [
        pytest.param(2800, 50_000, 2000, 48_000, id="a patch"),
        pytest.param(900, 500, 100, 400, id="a patch to a file that is smaller than its manifest"),
        pytest.param(53_000, 50_000, 2000, 0, id="an install"),
        pytest.param(50_000, 50_000, 2000, 0, id="a second variant, in full"),
        pytest.param(800, 50_000, 0, 0, id="an unchanged file"),
        pytest.param(50_100, 50_000, None, 0, id="no patch exists"),
    ],
)
def test_the_saving_is_the_patchs_own(sums, fetched, full, patch, saved):
    assert sums(fetched, full, patch) == (fetched, saved)


def test_a_longer_route_saves_less_and_a_failed_patch_loses(sums):
    assert 29_000 < sums(21_000, 50_000, 2000)[1] < 31_000
    assert sums(90_000, 50_000, 40_000)[1] < -30_000


def test_a_forged_figure_is_capped(sums):
    assert sums(2**53, 50_000, 2000)[0] < 200_000


def test_an_older_bridge_gets_the_manifest_and_a_check_in_added(sums):
    fetched, saved = sums(5000, 50_000, 2000, all_bytes=False)
    assert fetched > 7000
    assert saved == 45_000
    assert sums(50_000, 50_000, 2000, all_bytes=False)[1] == 0


def test_new_devices_save_nothing_by_a_patch_that_they_cannot_use(server, tmp_path):
    for version in (1, 2):
        server.ship("late", make_family(tmp_path / f"v{version}", version))
    phones = [Phone({"ram_mb": 4096, "speed": 10})] * 20
    with Fleet(server.device_json(tmp_path / "device.json", "late"), "late", tmp_path / "phones", phones) as fleet:
        fetched = sum(each.downloaded_bytes for each in fleet.update())
    server.close_day()
    [row] = server.client.savings("late").itertuples()
    assert (row.release, row.downloaded_bytes, row.saved_bytes) == (2, fetched, 0)
