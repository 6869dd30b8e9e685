"""`shrinkship bundle`, and what a device does with its folder."""

import pytest
from click.testing import CliRunner

from shrinkship import keys
from shrinkship.cli import main
from shrinkship_bridge.protocol.basics import File


@pytest.fixture
def bundle(app):
    def run(release, *options, key=app.server.signing_key):
        server = ["--url", app.server.url, "--token", app.server.token, "--trusted-key", str(key)]
        line = ["bundle", app.name, str(release), "-o", str(app.folder / "app" / "model"), *server, *options]
        return CliRunner().invoke(main, line, catch_exceptions=False)

    return run


def held(app):
    return {path.name for path in (app.folder / "app" / "model").iterdir()}


def test_a_bundle_works_on_first_launch_with_no_network_and_stays_a_base_for_patches(app, proxy, bundle):
    app.publish(percent=0)
    assert bundle(1).exit_code == 0
    labels = app.families[1].record.assets["labels.txt"]
    assert held(app) == {"manifest.json", app.variant(1).file.sha256, labels.sha256}
    model = app.open(bundled=app.folder / "app" / "model")
    assert app.gives_output_of(model, 1)
    assert File.of(model.assets["labels.txt"]) == labels
    assert not proxy.exchanges
    assert app.server.client.release(app.name, 1).bundled
    app.publish()
    assert model.update().patched


def test_bundling_again_replaces_the_release_and_leaves_other_files(app, bundle):
    for _ in range(2):
        app.publish()
    bundle(1)
    (app.folder / "app" / "model" / "notes.txt").write_text("mine")
    bundle(2, "--variant", "small", "--variant", "large")
    assert held(app) >= {"notes.txt", app.variant(2).file.sha256}
    assert app.variant(1).file.sha256 not in held(app)
    assert app.gives_output_of(app.open(bundled=app.folder / "app" / "model"), 2, "large")


def test_a_mistake_in_bundling_names_its_cause_and_changes_nothing(app, bundle):
    app.publish()
    assert "it has small, large" in bundle(1, "--variant", "tiny").output
    assert "not signed by a key" in bundle(1, key=keys.make_key(app.folder / "other.pem")).output
    assert "no release 9" in bundle(9).output
    assert not (app.folder / "app").exists()
    (app.folder / "app" / "model").mkdir(parents=True)
    (app.folder / "app" / "model" / "manifest.json").write_text('{"name": "a web app"}')
    assert "would be lost" in bundle(1).output
    assert held(app) == {"manifest.json"}
    assert not app.server.client.release(app.name, 1).bundled


def test_when_the_very_first_downloaded_release_is_withdrawn_the_bundled_model_is_back(app):
    app.publish(percent=0)
    app.publish()
    model = app.installed(bundled=app.bundle(1))
    assert model.release == 2
    app.server.client.rollback(app.name)
    assert model.update().status == "pending"
    model.reload()
    assert app.gives_output_of(model, 1)
    assert model.update().status == "current"


def test_an_upgraded_app_with_the_same_bundle_elsewhere_downloads_nothing_and_runs_no_trial(app, proxy):
    app.publish()
    folder = app.bundle(1)
    app.installed(bundled=folder)
    result = app.open(bundled=folder.rename(app.folder / "version-2")).update()
    assert (result.status, result.downloaded_bytes, len(proxy.reports("trial"))) == ("current", 0, 1)
