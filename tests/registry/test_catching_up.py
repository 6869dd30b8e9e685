"""Devices that are many releases behind, through the real server and bridge."""

import functools
import itertools

import pytest

from shrinkship_bridge.protocol.basics import EMPTY
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases.patches import read_patches
from tests.bridge.app import App
from tests.families import Spec
from tests.servers import spoil

# Each test has weights of its own, since models with the same files share their patches.
_WIDTHS = itertools.count(32)


@pytest.fixture
def app(server, tmp_path):
    width = next(_WIDTHS)
    app = App(server, server.url, f"model-{width}", tmp_path)
    app.publish = functools.partial(app.publish, specs=(Spec("small", width, 0.96),))
    app.publish()
    return app


def publish(app, count):
    for _ in range(count):
        app.publish()


def patches_of(app):
    registry = Registry.open(app.server.location)
    try:
        return read_patches(registry, app.name)
    finally:
        registry.close()


def size_of(app, base, release):
    [patch] = [each for each in patches_of(app) if (each.base, each.target) == (base, app.variant(release).file)]
    return patch.file.size


def patch_bytes(model):
    """Those of an update, without its check-in and manifest."""
    totals = []
    assert model.update(progress=lambda _, total: totals.append(total)).patched
    return totals[-1]


def fewest_bytes(app, start, end):
    """Over every route among the patches that were built, offered or not."""
    patches = patches_of(app)

    @functools.cache
    def cost(file):
        if file in (app.variant(start).file.sha256, EMPTY.sha256):
            return 0
        return min(cost(each.base) + each.file.size for each in patches if each.target.sha256 == file)

    return cost(app.variant(end).file.sha256)


def test_a_device_ten_releases_behind_pays_for_the_cheapest_route(app):
    model = app.installed()
    publish(app, 10)
    assert patch_bytes(model) == fewest_bytes(app, 1, 11) < size_of(app, EMPTY.sha256, 11) / 4
    assert model.reload()
    assert app.gives_output_of(model, 11)
    assert app.cache_is_whole()


def test_a_bundled_release_reaches_the_eleventh_in_one_patch(app):
    app.server.client.mark_bundled(app.name, 1)
    publish(app, 10)
    model = app.open(bundled=app.bundle(1))
    assert patch_bytes(model) == size_of(app, app.variant(1).file.sha256, 11)
    assert model.reload()
    assert app.gives_output_of(model, 11)


def test_a_lost_patch_on_the_route_leaves_the_full_download(app):
    model = app.installed()
    publish(app, 10)
    for patch in patches_of(app):
        if patch.base != EMPTY.sha256 and patch.target == app.variant(11).file:
            spoil(app.server.public, patch.file.sha256, None)
    result = model.update()
    assert (result.status, result.release, result.patched) == ("pending", 11, False)
    assert model.reload()
    assert app.gives_output_of(model, 11)


def test_a_cache_with_room_for_one_more_model_still_catches_up(app):
    model = app.installed(bridge={"max_cache_mb": 0.04})
    publish(app, 10)
    result = model.update()
    assert result.status == "pending", result
    assert model.reload()
    assert app.gives_output_of(model, 11)
