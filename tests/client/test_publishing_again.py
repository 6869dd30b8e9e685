"""Retries, deliberate republishing, and changes of key."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from shrinkship import keys
from shrinkship.cli import main
from shrinkship.family import Family
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.signatures import verify
from tests.families import CONTRACT, SPECS, make_family


@pytest.fixture
def families(tmp_path):
    return [make_family(tmp_path / "files", version, SPECS[:1]) for version in (401, 402, 403)]


def test_a_retry_gives_the_same_release(server, families, tmp_path):
    first = server.publish("retried", families[0])
    server.publish("retried", families[1])
    families[0].save(tmp_path / "saved")
    again = server.publish("retried", Family.load(tmp_path / "saved"))
    assert (again.info, first.repeated, again.repeated) == (first.info, False, True)
    assert "Release 1 of retried was published already" in again.summary()
    server.client.rollout("retried", 1)
    server.client.rollout("retried", 2, percent=10)
    assert [server.publish("retried", each, new_contract=True) for each in families[:2]] == [1, 2]
    assert [each.action for each in server.client.audit("retried")].count("publish") == 2


def test_retries_that_race_give_one_release(server, families):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: server.publish("raced", families[0]), range(4))) == [1] * 4


def test_a_retry_may_mark_the_release_as_bundled(server, families):
    releases = [server.publish("marked", families[0], bundled=each) for each in (False, True, False)]
    assert [(each, each.info.bundled) for each in releases] == [(1, False), (1, True), (1, True)]


def test_another_min_release_is_another_release(server, families):
    assert [server.publish("floor", families[0], min_release=each) for each in (0, 2, 2, 0)] == [1, 2, 2, 3]


def test_a_family_that_devices_have_left_comes_back_as_a_new_release(server, families):
    for family in families[:2]:
        server.ship("back", family)
    assert server.publish("back", families[0]) == server.publish("back", families[0]) == 3
    server.client.rollout("back", 3, percent=10)
    server.client.rollback("back")
    assert server.ship("back", families[0]) == 4 == server.offer("back").stable.release


def test_a_key_that_no_app_trusts_is_refused_unless_it_is_asked_for(server, families, tmp_path):
    old, new, third = server.signing_key, keys.make_key(tmp_path / "new.pem"), keys.make_key(tmp_path / "third.pem")

    def publish(family, key, **options):
        return server.client.publish("keys", family, signing_key=key, quiet=True, **options)

    publish(families[0], old)
    for family in families[:2]:
        with pytest.raises(InputError, match=r"key that signed release 1\. To change keys, .* new_key=True"):
            publish(family, [new, third], new_contract=True)
    both = publish(families[0], [new, old])
    assert verify(server.fetch(both.info.manifest.sha256).data, [keys.public_pem(new)]).release == both == 2
    assert (publish(families[0], new), publish(families[1], new)) == (2, 3)

    families[2].save(tmp_path / "saved")
    line = f"publish keys {tmp_path / 'saved'} --signing-key {third} --url {server.url} --token {server.token}"
    assert "--new-key" in CliRunner().invoke(main, line).stderr
    assert "Release 4 of keys" in CliRunner().invoke(main, f"{line} --new-key").stdout


def test_keys_count_for_each_contract_and_once_they_have_signed_again(server, families, tmp_path):
    new, other = (
        keys.make_key(tmp_path / "new.pem"),
        make_family(tmp_path, 404, contract=replace(CONTRACT, outcomes=())),
    )
    server.publish("counted", families[0])
    server.client.publish("counted", other, signing_key=new, new_contract=True, quiet=True)
    with pytest.raises(InputError, match="new_key"):
        server.client.publish("counted", families[1], signing_key=new)
    server.client.sign_again("counted", 1, signing_key=new, trusted_keys=server.signing_key)
    assert server.client.publish("counted", families[1], signing_key=new, quiet=True) == 3
