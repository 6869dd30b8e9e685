"""Which contract a new app pins."""

import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from shrinkship import keys
from shrinkship.cli import main
from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.releases import AppInfo
from shrinkship_registry.errors import NotFoundError
from tests.families import CONTRACT, SPECS, make_family

OTHER = replace(CONTRACT, outcomes=())


@pytest.fixture
def publish(server, tmp_path):
    def publish(model, *contracts):
        for version, contract in enumerate(contracts, 500):
            server.publish(model, make_family(tmp_path, version, SPECS[:1], contract=contract), new_contract=True)

    return publish


def test_it_pins_what_is_live(server, publish):
    client = server.client

    def pinned(**options):
        return client.device_config("live", trusted_keys=server.signing_key, **options).contracts["live"]

    publish("live", CONTRACT, OTHER)
    assert pinned() == OTHER.hash
    client.rollout("live", 1, percent=10)
    assert (pinned(), pinned(release=2)) == (CONTRACT.hash, OTHER.hash)
    assert client._server.call("GET", "app", AppInfo).contracts["live"] == CONTRACT.hash  # what 0.1.0's client pins
    client.complete("live")
    client.rollout("live", 2, tier="flagship")
    with pytest.raises(InputError, match=r"release 2 of 'live' has a new contract .* release="):
        pinned()
    client.rollout("live", 2)
    assert (pinned(), pinned(release=1)) == (OTHER.hash, CONTRACT.hash)
    publish("live", OTHER, CONTRACT)
    client.rollout("live", 4)  # a fix for the older apps
    assert pinned() == OTHER.hash
    client.rollback("live", 2)
    assert pinned() == CONTRACT.hash
    with pytest.raises(NotFoundError, match="no release 9"):
        pinned(release=9)


def test_the_command_takes_a_release_for_each_model(server, publish):
    for model in ("left", "right"):
        publish(model, CONTRACT, OTHER)
        server.client.rollout(model, 1)
    usual = f"--trusted-key {server.signing_key} --url {server.url} --token {server.token}"

    def run(line):
        return CliRunner().invoke(main, f"device-config {line} {usual}", catch_exceptions=False)

    assert json.loads(run("left --release 2").stdout)["contracts"] == {"left": OTHER.hash}
    both = run("left right --release right=2")
    assert json.loads(both.stdout)["contracts"] == {"left": CONTRACT.hash, "right": OTHER.hash}
    assert ("--release left=2" in both.stderr, "right" in both.stderr) == (True, False)
    mistakes = {
        "left right --release 2": "whose release",
        "left --release right=2": "not among the models",
        "left --release 1 --release 2": "give one number",
        "left --release 0": "no release number",
        "absent": "no model 'absent'",
    }
    for line, cause in mistakes.items():
        assert cause in run(line).stderr


def test_an_app_must_trust_a_key_that_signed_what_it_would_get(server, publish, tmp_path):
    client, old, spare = server.client, server.signing_key, keys.make_key(tmp_path / "spare.pem")
    publish("trusted", CONTRACT)
    with pytest.raises(InputError, match="none of the trusted keys signed release 1 "):
        client.device_config("trusted", trusted_keys=spare)
    assert len(client.device_config("trusted", trusted_keys=[spare, old]).trusted_keys) == 2
    client.rollout("trusted", 1)
    client.publish("trusted", make_family(tmp_path, 509), signing_key=spare, new_key=True, quiet=True)
    assert client.device_config("trusted", trusted_keys=spare).contracts == {"trusted": CONTRACT.hash}
    client.rollout("trusted", 2)
    with pytest.raises(InputError, match="signed release 2 "):
        client.device_config("trusted", trusted_keys=old)
