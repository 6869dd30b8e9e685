"""The released bridge, which is in apps that will never be updated, against today's server."""

import re

import numpy as np
import urllib3

from shrinkship_bridge import runtimes as engines
from tests.bridge.app import PROFILE, X
from tests.families import make_family
from tests.formats.old_bridge import run_old_app


def test_it_installs_takes_a_patch_reports_and_goes_back(server, tmp_path):
    families = {number: make_family(tmp_path / "files", number) for number in (1, 2)}
    server.ship("digits", families[1])
    config = server.device_json(tmp_path / "device.json", "digits")

    def launch(release, days_later=0):
        app = run_old_app(config, tmp_path / "cache", "digits", [X], profile=PROFILE, days_later=days_later)
        assert (app.release, app.variant) == (release, "small"), app
        np.testing.assert_array_equal(app.outputs, engines.load("onnxruntime", families[release].variants[0].path)([X]))
        return app

    installed = launch(1)
    assert (installed.status, installed.patched) == ("activated", False)
    assert installed.assets["labels.txt"].read_bytes() == families[1].assets["labels.txt"].read_bytes()

    server.ship("digits", families[2])
    updated = launch(2)
    assert (updated.status, updated.patched) == ("pending", True)
    assert updated.downloaded_bytes < installed.downloaded_bytes / 2
    entry = server.client.guard("digits")[0]
    assert entry.baseline.passed == 1

    server.client.rollback("digits")
    assert launch(1, days_later=1).downloaded_bytes == 0

    # Figures are not shown for one device, so this counts its two trials and the two releases' usage reports.
    metrics = urllib3.request("GET", f"{server.url}/metrics").data.decode()
    assert dict(re.findall(r'reports_total\{result="(\w+)"\} ([1-9]\d*)', metrics)) == {"stored": "4"}
