"""What a real server keeps and shows after real bridges have used it."""

import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3

from shrinkship.fleet import Fleet, Phone
from shrinkship_registry.admin.analytics import DIMENSIONS, VIEWS
from tests.families import make_family
from tests.servers import serving

COMMON, RARE, RARE_OS, FORWARDED, AGENT = "commonchip", "onlyonechip", "oddos-99", "203.0.113.77", "OddBrowser"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("privacy")
    usual = {"chip": COMMON, "ram_mb": 4096, "speed": 10}
    phones = [Phone(usual)] * 20 + [Phone(usual | {"chip": RARE, "os": RARE_OS})]
    with serving(folder, embedded=True) as server:
        server.ship("digits", make_family(folder / "v1"))
        with Fleet(server.device_json(folder / "device.json", "digits"), "digits", folder / "phones", phones) as fleet:
            times = [times_of_day(server)]
            fleet.update()
            fleet.use([np.zeros((1, 64), "f")] * 3)
            times.append(times_of_day(server))
            server.ship("digits", make_family(folder / "v2", 2))
            times.append(times_of_day(server))
            updates = fleet.next_day()
        headers = {"X-Forwarded-For": FORWARDED, "User-Agent": AGENT}  # as a proxy would pass them on
        assert urllib3.request("GET", server.offer_url("digits"), headers=headers).status == 200
        bad = f'{{"app_key": "", "reports": [{{"profile": "chip={RARE}"}}]}}'
        assert urllib3.request("POST", f"{server.url}/v1/reports", body=bad, headers=headers).status == 400
        while_open = kept(server)
        server.close_day()
        times.append(times_of_day(server))
        yield SimpleNamespace(
            server=server, phones=folder / "phones", while_open=while_open, times=times, updates=updates
        )


def times_of_day(server):
    """Each that the database holds, with its table."""
    with closing(sqlite3.connect(server.home / "registry.db")) as database:
        lines = list(database.iterdump())
    return [(line.split('"')[1], time) for line in lines for time in re.findall(r"\d\d:\d\d:\d\d[.\d]*", line)]


def kept(server):
    """Every file but the blobs, as it lies on disk, and the metrics. The server's own URL is no device's address."""
    files = {path.name: path.read_bytes() for path in server.home.iterdir() if path.is_file()}
    assert {"registry.db", "registry.db-wal", "server.log"} <= files.keys()
    metrics = urllib3.request("GET", f"{server.url}/metrics")
    assert b'shrinkship_reports_total{result="stored"}' in metrics.data
    assert [name for name in ("digits", "entry", "small", COMMON) if name.encode() in metrics.data] == []
    return {name: data.replace(server.url.encode(), b"") for name, data in (files | {"metrics": metrics.data}).items()}


def holders(places, text):
    return {name for name, data in places.items() if text.encode() in data}


def test_no_address_secret_or_profile_is_ever_kept(run):
    server, phones, while_open = run.server, run.phones, run.while_open
    secrets = {
        each for path in phones.rglob("state.json") for each in re.findall(r'"secret":\s*"([^"]+)"', path.read_text())
    }
    assert len(secrets) == 21
    for places in (while_open, kept(server)):
        for text in ("127.0.0.1", FORWARDED, AGENT, "urllib3", RARE_OS, "ram=", "device-00", *secrets):
            assert holders(places, text) == set(), text


def test_a_rare_chip_is_only_in_the_open_days_sums_and_leaves_no_trace_once_that_closes(run):
    server, while_open = run.server, run.while_open
    assert set() < holders(while_open, RARE) <= {"registry.db", "registry.db-wal"}
    assert holders(kept(server), COMMON)
    assert holders(kept(server), RARE) == set()


def test_only_what_people_did_has_a_time_of_day(run):
    shipped, installed, shipped_again, updated = run.times
    assert (installed, updated) == (shipped, shipped_again)
    assert {table for table, _ in updated} == {"audit", "releases", "rollouts", "tokens"}


def test_no_view_counts_or_names_the_rare_device(run):
    client = run.server.client
    assert client.filter_values("digits").chips == (COMMON,)
    assert client.latency("digits", by=[]).reports.tolist() == [20]
    assert client.trials("digits", by="release").trials.tolist() == [20, 20]
    for name in VIEWS.keys() - {"compare"}:
        assert RARE not in str(client.view(name, "digits", DIMENSIONS))


def test_the_bytes_that_the_fleet_downloaded_show_as_saved_by_the_patch(run):
    client = run.server.client
    first, second = client.savings("digits").itertuples()
    [download] = [each for each in client.releases("digits")[1].downloads if each.variant == "small"]
    assert (first.downloads, first.saved_bytes) == (20, 0)
    assert second.saved_bytes == 20 * (download.full_bytes - download.patch_bytes) > 0
    assert second.downloaded_bytes == sum(each.downloaded_bytes for each in run.updates[:20])
