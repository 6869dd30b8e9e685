"""Damaged, forged and replayed files never reach `run`."""

import base64

import msgspec
import pytest
from msgspec.structs import replace

from shrinkship import keys
from shrinkship_bridge import TrustError
from shrinkship_bridge.protocol import signatures
from shrinkship_bridge.protocol.basics import File
from tests.bridge.proxy import flipped
from tests.families import CONTRACT


def serve_instead(proxy, genuine, forged):
    """Swap a file as whoever owns the server could, with an offer that gives the forgery's true hash."""
    old, new = File.of_bytes(genuine), File.of_bytes(forged)

    def spoil(exchange):
        if exchange.is_offer:
            exchange.body = exchange.body.replace(msgspec.json.encode(old), msgspec.json.encode(new))
        elif exchange.path.endswith(new.sha256):
            exchange.status, exchange.body = 200, forged

    proxy.spoil = spoil


def signed_manifest(app, release):
    return app.server.fetch(app.server.client.release(app.name, release).manifest.sha256).data


@pytest.mark.parametrize("kind", ["is_patch", "is_manifest"])
def test_a_byte_flipped_on_the_way_never_reaches_run(app, proxy, kind):
    def flip(exchange):
        if getattr(exchange, kind):
            exchange.body = flipped(exchange.body, len(exchange.body) // 2)

    for release, before in ((1, None), (2, 1)):
        app.publish()
        model, proxy.spoil = app.open(), flip
        assert isinstance(model.update().error, TrustError)
        model.reload()
        assert model.release == before
        assert not app.cached(release).exists()
        assert app.cache_is_whole()
        proxy.spoil = None
        assert app.gives_output_of(app.installed(), release)


def test_a_patch_altered_on_the_server_never_reaches_run(app, proxy):
    app.publish()
    patch = app.server.fetch(app.server.offer(app.name).stable.patches[0].file.sha256).data
    for at in (3, 20, len(patch) // 2):
        serve_instead(proxy, patch, flipped(patch, at))
        model = app.open()
        assert "patch" in model.update().reason
        assert not model.reload()
        assert app.cache_is_whole()


def test_a_manifest_altered_on_the_server_never_reaches_run(app, proxy):
    app.publish()
    signed = signed_manifest(app, 1)
    envelope = msgspec.json.decode(signed)
    payload = base64.b64decode(envelope["payload"])
    altered = flipped(payload, payload.index(b"0.91") + 3)
    serve_instead(proxy, signed, msgspec.json.encode(envelope | {"payload": altered}))
    model = app.open()
    assert "not signed by a key that this app trusts" in model.update().reason
    assert not model.reload()
    assert not list(app.cache.glob("*/*"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": "other"}, "for the model 'other'"),
        ({"contract_hash": "0" * 64}, "another contract"),
        ({"release": 7}, "offered as release 1"),
        ({"floors": {"entry": 0.99}}, "under the lowest floor"),
        ({"variants": ()}, "did not sign"),
    ],
)
def test_a_well_signed_manifest_for_something_else_is_refused(app, proxy, change, reason):
    app.publish()
    signed = signed_manifest(app, 1)
    other = signatures.sign(
        replace(signatures.read_unverified(signed), **change), [keys.load_key(app.server.signing_key)]
    )
    serve_instead(proxy, signed, other)
    model = app.open()
    assert reason in model.update().reason
    assert not model.ready
    assert not any(each.is_patch for each in proxy.exchanges)


@pytest.mark.parametrize("part", ["variant", "asset", "manifest"])
def test_a_byte_flipped_in_the_cache_never_reaches_run_and_is_repaired(app, part):
    app.publish()
    model = app.installed()
    manifest = app.cache / "files" / File.of_bytes(signed_manifest(app, 1)).sha256
    path = {"variant": app.cached(1), "asset": model.assets["labels.txt"], "manifest": manifest}[part]
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 2))
    model = app.open()
    assert not model.ready
    assert "damaged" in model.reason
    assert model.update().status == "activated"
    assert app.gives_output_of(model, 1)
    assert app.cache_is_whole()


def test_a_damaged_active_file_falls_back_to_the_previous_release(app):
    for _ in range(2):
        app.publish()
        app.installed()
    app.cached(2).write_bytes(b"")
    assert app.gives_output_of(app.open(), 1)
    assert app.gives_output_of(app.installed(), 2)


def test_a_damaged_state_file_costs_no_download_but_the_files_are_verified_again(app, proxy):
    app.publish()
    app.installed()
    (app.cache / "state.json").write_text('{"secret": ')
    model = app.open()
    assert not model.ready
    result = model.update()
    assert (result.status, result.downloaded_bytes) == ("activated", 0)


@pytest.mark.parametrize("fault", ["base", "patch", "missing"])
def test_a_full_download_follows_a_damaged_base_or_a_failed_patch(app, proxy, fault):
    app.publish()
    model = app.installed()
    app.publish()
    base = app.variant(1).file.sha256
    [patch] = (each.file for each in app.server.offer(app.name).stable.patches if each.base == base)
    genuine = app.server.fetch(patch.sha256).data
    if fault == "base":
        app.cached(1).write_bytes(flipped(app.cached(1).read_bytes(), 999))
    elif fault == "patch":
        serve_instead(proxy, genuine, genuine[:-1])
    else:
        proxy.edit_offers(lambda offer: offer.update(urls={patch.sha256: "/nowhere"}))
    result = model.update()
    assert (result.status, result.patched) == ("pending", False)
    model.reload()
    assert app.gives_output_of(model, 2)


def test_a_replayed_offer_cannot_take_a_device_below_min_release(app, proxy):
    app.publish()
    app.installed()
    old = msgspec.json.decode(proxy.exchanges[0].body)
    app.publish(min_release=2)
    model = app.installed()
    proxy.edit_offers(lambda offer: offer.update(old))
    assert model.update().status == "current"
    proxy.edit_offers(lambda offer: offer.update(old, withdrawn=[2]))
    assert "min_release of 2" in model.update().reason
    model.reload()
    assert model.release == 2


def test_after_a_key_is_dropped_its_release_runs_only_until_it_is_signed_again(app):
    app.publish()
    app.installed()
    new_key = app.folder / "new.pem"
    keys.make_key(new_key)
    app.keys = [new_key]
    model = app.open()
    assert isinstance(model.update().error, TrustError)
    assert model.reload()
    app.server.client.sign_again(app.name, 1, signing_key=new_key, trusted_keys=app.server.signing_key)
    assert model.update().status == "pending"
    model.reload()
    assert model.update().status == "current"


def test_an_app_only_ever_runs_the_contract_that_it_pins(app):
    app.publish()
    model = app.installed()
    changed = replace(CONTRACT, meaning="another tokenizer")
    app.publish(contract=changed)
    assert (model.update().status, model.release) == ("current", 1)
    app.contract = changed
    assert not app.open().ready
    assert app.installed().contract == changed
