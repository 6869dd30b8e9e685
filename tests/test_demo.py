import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs
from sklearn.datasets import load_digits

import shrinkship as ss
from shrinkship_bridge import Bridge
from shrinkship_bridge.bridge import read_config
from shrinkship_server.processes.child import running


def demo(*options):
    command = [sys.executable, "-c", "from shrinkship.cli import main; main()", "demo", "--exit", *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("démo home")
    result = demo("--home", home, "--port", 0)
    assert result.returncode == 0, result.stderr
    return home, result.stdout


def test_the_demo_ends_on_a_table_of_tiers_with_simulated_speeds_marked(finished):
    rows = re.findall(r"^ *(entry|mid|flagship) +(\S+) +\d+\.\d%", finished[1], re.MULTILINE)
    assert [tier for tier, _ in rows] == ["entry", "mid", "flagship"]
    assert re.search(r"All 72 updated, [1-9]\d of them by patch", finished[1])
    assert "simulated" in finished[1].partition("* From the phones")[2]


def test_the_demo_ends_with_the_dashboards_address_and_how_to_log_in(finished):
    address, login = finished[1].splitlines()[-2:]
    assert re.search(r"http://127\.0\.0\.1:\d+/dashboard/$", address)
    assert login.endswith(str(finished[0] / "admin.token"))


def test_a_copy_of_the_demos_home_serves_int8_digits_on_another_port(finished, tmp_path):
    home = shutil.copytree(finished[0], tmp_path / "copy")
    digits = load_digits()
    with running(home, 0) as url:
        client = ss.Client(url, (home / "admin.token").read_text())
        family = client.download("digits", 2)
        assert len(client.teachers()) == 2
        assert client.latency("digits", by=["day", "release"])["release"].tolist() == [1, 1, 2, 2]
        config = structs.replace(read_config(home / "device.json"), server=url)
        model = Bridge(config, tmp_path).model("digits")
        assert model.update().status == "activated"
    assert family.record.parent
    assert all("int8" in each.stages[-1].detail and each.stages[-1].delegated > 0.7 for each in family.variants)
    guesses = [model.run(image[None, None] / 16)[0].argmax() for image in digits.images]
    assert np.mean(guesses == digits.target) > 0.85


def test_a_busy_port_is_named_before_any_training(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = demo("--home", tmp_path, "--port", port)
    assert result.returncode == 6
    assert str(port) in result.stderr
    assert "Traceback" not in result.stderr
