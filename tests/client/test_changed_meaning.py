"""Labels, vocabularies and named outputs that change between releases."""

from functools import partial
from itertools import count

import pytest
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship_bridge import Bridge
from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_registry.meaning import declared
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import list_releases
from tests.bridge.app import PROFILE
from tests.families import CONTRACT, SPECS, make_family

OLD, NEW = b"spoof\nlive\n", b"live\nspoof\n"


@pytest.fixture
def model(request):
    return request.node.name.replace("[", "-").strip("]")[-60:].strip("_-")


@pytest.fixture
def family(tmp_path):
    versions = count(300)

    def family(labels=None, name="labels.txt", **options):
        return make_family(tmp_path, next(versions), SPECS[:1], assets={name: labels} if labels else {}, **options)

    return family


@pytest.fixture
def ship(server, model):
    """Gives the contract that the release got."""
    return lambda family, **options: server.ship(model, family, **options).info.contract


@pytest.mark.parametrize("name", ["labels.txt", "vocabulary.txt", "Classes.txt", "tokens.txt"])
def test_an_installed_app_never_gets_another_order(server, model, family, ship, name, tmp_path):
    family = partial(family, name=name)

    def install(folder):
        config = server.client.device_config(model, trusted_keys=server.signing_key)
        return Bridge(config, tmp_path / folder, profile=PROFILE).model(model)

    def updated(app):
        app.update()
        app.reload()
        return app.release, app.assets[name].read_bytes()

    assert ship(family(OLD)) == CONTRACT.hash
    old_app = install("old")
    for changed in (NEW, b"spoof\nmask\n", b"spoof\n", OLD + b"mask\n"):
        with pytest.raises(InputError, match=rf"line \d of its {name} is .* release 1 .*new_contract=True"):
            ship(family(changed))
    second = ship(family(NEW), new_contract=True)
    new_app = install("new")
    assert (updated(old_app), updated(new_app)) == ((1, OLD), (2, NEW))

    on_windows = b"\xef\xbb\xbfspoof\r\nlive"
    assert (ship(family(NEW)), ship(family(on_windows))) == (second, CONTRACT.hash)
    assert (updated(old_app), updated(new_app)) == ((4, on_windows), (3, NEW))
    assert ship(family(OLD), new_contract=True) == CONTRACT.hash


def test_a_refused_family_costs_no_upload_of_its_weights(server, family, ship):
    ship(family(OLD))
    refused = family(b"never\nseen\n")
    refused.variants[0].path.unlink()
    with pytest.raises(InputError, match="would misread"):
        ship(refused)


def test_labels_may_appear_but_not_vanish(family, ship):
    assert ship(family()) == ship(family(OLD)) == CONTRACT.hash
    with pytest.raises(InputError, match=r"it has no labels\.txt, and release 2 has one"):
        ship(family())
    without = ship(family(), new_contract=True)
    with pytest.raises(InputError, match="line 1"):
        ship(family(NEW))
    assert (ship(family(OLD)), ship(family())) == (CONTRACT.hash, without)
    assert len({CONTRACT.hash, without, ship(family(NEW), new_contract=True)}) == 3


def test_first_labels_that_are_said_to_be_a_change_are_kept_from_installed_apps(family, ship):
    ship(family())
    labelled = ship(family(NEW), new_contract=True)
    with pytest.raises(InputError, match="line 1"):
        ship(family(OLD))
    assert (ship(family(NEW)), ship(family())) == (labelled, CONTRACT.hash) != (CONTRACT.hash,) * 2


def test_outputs_that_change_places_need_a_new_contract(family, ship):
    two = replace(CONTRACT, outputs=CONTRACT.outputs * 2)

    def named(names):
        return family(contract=two, output_names=tuple(names.split()))

    assert {ship(named(names)) for names in ("", "age mood", "linear linear_1", "")} == {two.hash}
    with pytest.raises(InputError, match="'mood' is its output 0, and output 1 of release 2"):
        ship(named("mood age"))
    swapped = ship(named("mood age"), new_contract=True)
    assert [ship(named(names)) for names in ("mood years", "age mood")] == [swapped, two.hash] != [two.hash] * 2
    with pytest.raises(InputError, match="do not say which order"):
        ship(named("first second"))


def test_a_downloaded_family_keeps_its_contract_elsewhere(server, model, family, ship):
    ship(family(OLD))
    changed = family(NEW)
    contract = ship(changed, new_contract=True)
    downloaded = server.client.download(model, 2)
    assert (downloaded.contract.hash, declared(downloaded.contract)) == (contract, CONTRACT)
    assert server.publish(model, downloaded) == server.publish(model, changed) == 2
    assert server.publish("moved", downloaded).info.contract == contract
    assert server.publish("moved", family(NEW)).info.contract == contract
    server.publish("promoted", family(OLD))
    with pytest.raises(InputError, match="would misread"):
        server.publish("promoted", downloaded)
    assert server.publish("promoted", downloaded, new_contract=True).info.contract == contract

    relabelled = family(OLD)
    relabelled = Family(replace(relabelled.record, contract=downloaded.contract), relabelled.paths)
    assert ship(relabelled) == CONTRACT.hash

    registry = Registry.open(server.location)
    assert list_releases(registry, model)[1].families == {changed.record.hash, downloaded.record.hash}
    registry.close()


@pytest.mark.parametrize("asked", ["another tokenizer", f" #labels={'0' * 64}", " #labels=none"], ids=range(3))
def test_a_server_cannot_choose_the_contract_that_is_signed(server, model, family, monkeypatch, asked):
    honest = server.client._upload_missing
    monkeypatch.setattr(server.client, "_upload_missing", lambda *given: replace(honest(*given), meaning=asked))
    with pytest.raises(TrustError, match="not this family's"):
        server.publish(model, family(OLD))
