"""What released versions left on devices and in apps, and what newer ones may."""

import base64
import json
import shutil

import pytest
from msgspec.structs import replace

from shrinkship_bridge import Bridge, FormatError, StorageError
from shrinkship_bridge.bridge import read_config
from shrinkship_bridge.disk import read_json
from shrinkship_bridge.local.device import Device
from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol import signatures as trust
from shrinkship_bridge.protocol.manifest import manifest_in
from shrinkship_bridge.rules.journal import Journal
from shrinkship_bridge.rules.state import State
from tests.bridge.app import PROFILE, X
from tests.bridge.proxy import proxying
from tests.formats.released import contents

NEWER = "has format 2, and this Shrinkship reads"


def opened(old, server=None, **options):
    config = read_config(old / "device.json")
    return Bridge(replace(config, server=server or ""), old / "cache", profile=PROFILE).model("digits", **options)


def rewrite(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def rewrite_payload(path, **fields):
    payload = json.loads(base64.b64decode(json.loads(path.read_bytes())["payload"])) | fields
    rewrite(path, payload=base64.b64encode(json.dumps(payload).encode()).decode())


def assert_runs(model, release, expected):
    assert (model.release, model.variant) == (release, "small"), model.reason
    assert model.run(X)[0].ravel().tolist() == pytest.approx(expected["outputs"][str(release)], abs=1e-4)


def test_a_manifest_verifies_with_the_key_in_the_device_config(old, expected):
    config = read_config(old / "device.json")
    manifest = trust.verify((old / "manifest.json").read_bytes(), config.trusted_keys)
    assert (config.server, config.contracts) == ("https://models.example.com", {"digits": expected["contract"]})
    assert (manifest.model, manifest.release, manifest.min_release) == ("digits", 2, 1)
    assert manifest.contract.hash == manifest.contract_hash == expected["contract"]
    assert manifest.floors == {"entry": 0.9, "flagship": 0.95}
    assert [(each.name, each.threshold) for each in manifest.variants] == [("small", 0.5), ("large", 0.6)]


def test_a_patch_makes_the_next_release_from_the_bundled_one(old):
    base, target = (
        manifest_in((old / name / "manifest.json").read_bytes()).variants[0].file for name in ("bundle", "")
    )
    assert apply_patch(old / "bundle" / base.sha256, old / "1-to-2.patch", old / "made") == target


def test_a_bundle_runs(old, expected):
    shutil.rmtree(old / "cache")
    with opened(old, bundled=old / "bundle") as model:
        assert_runs(model, 1, expected)
        assert model.assets["labels.txt"].read_text().splitlines()[9] == "digit 9"


def test_a_cache_runs_and_remembers(old, expected):
    with opened(old) as model:
        assert_runs(model, 2, expected)
        assert (model.space, model.threshold) == ("first", 0.5)
    state, journal = (
        read_json(old / "cache/digits/state.json", State),
        read_json(old / "cache/digits/reports.json", Journal),
    )
    assert (state.previous.release, state.min_releases) == (1, {expected["contract"]: 1})
    assert [(each.set.release, each.verdict) for each in state.blocks] == [(3, "wrong_output")]
    assert (journal.trials[0].release, journal.trials[0].verdict) == (3, "wrong_output")
    assert journal.usage[-1].outcomes["accepted"].values == (1,) * 4
    (old / "cache/digits/files" / state.active.manifest.sha256).unlink()
    with opened(old) as model:
        assert_runs(model, 1, expected)


def test_fields_that_a_later_version_adds_are_ignored(old, expected):
    for name in ("device.json", "cache/digits/state.json", "cache/digits/reports.json"):
        rewrite(old / name, later={"a": [1]})
    rewrite_payload(old / "bundle/manifest.json", later={"a": [1]})
    with opened(old) as model:
        assert_runs(model, 2, expected)
    shutil.rmtree(old / "cache")
    with opened(old, bundled=old / "bundle") as model:
        assert_runs(model, 1, expected)


@pytest.mark.parametrize("name", ["state.json", "reports.json"])
def test_a_newer_cache_is_left_as_it_is_and_the_bundle_runs(old, expected, name):
    (old / "cache/digits" / name).write_text('{"format": 2, "sets": []}')
    before = contents(old)
    with proxying("") as proxy, opened(old, proxy.url, bundled=old / "bundle", max_p95_ms=1000) as model:
        assert_runs(model, 1 if name == "state.json" else 2, expected)
        result = model.update()
        assert isinstance(result.error, StorageError)
        assert f"{name} {NEWER}" in result.reason
        assert f"{name} {NEWER}" in model.reason
        with pytest.raises(StorageError, match=NEWER):
            model.accept_space("second")
    assert contents(old) == before


def test_a_newer_config_bundle_or_patch_is_refused(old):
    shutil.rmtree(old / "cache")
    rewrite_payload(old / "bundle/manifest.json", format=2)
    model = opened(old, bundled=old / "bundle")
    assert not model.ready
    assert f"the manifest {NEWER}" in model.reason
    rewrite(old / "device.json", format=2)
    with pytest.raises(FormatError, match=NEWER):
        opened(old)
    (old / "newer.patch").write_bytes(b"SSP\x02" + (old / "1-to-2.patch").read_bytes()[4:])
    with pytest.raises(FormatError, match=NEWER):
        apply_patch(None, old / "newer.patch", old / "made")


def test_the_speed_class_is_the_best_yet_and_a_newer_probe_stays(tmp_path):
    path = tmp_path / "_speed.json"

    def speed_after(**fields):
        rewrite(path, **fields)
        return Device(path, {"runtimes": []}).profile().speed

    Device(path, {"runtimes": []}).profile()
    assert speed_after(speed=-99) == json.loads(path.read_bytes())["speed"] > -99
    assert speed_after(speed=99) == 99
    assert speed_after(format=2) < 99
    assert json.loads(path.read_bytes())["format"] == 2
