"""A server's home, as a released version left it."""

import sqlite3
from contextlib import closing
from datetime import date

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from shrinkship.keys import public_pem
from shrinkship_bridge import Bridge, FormatError
from shrinkship_bridge.bridge import read_config
from shrinkship_bridge.protocol import signatures as trust
from shrinkship_registry import tokens
from shrinkship_registry.backup.verify import verify_registry
from shrinkship_registry.field import sums
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from tests.bridge.app import PROFILE
from tests.families import Spec, make_family
from tests.formats.released import ADMIN_TOKEN, contents
from tests.servers import serving


def test_it_migrates_to_the_declared_tables(old):
    """This fails if a released migration is edited, where a new one was needed."""
    with closing(Registry.open(old / "home")) as registry, registry.database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert tokens.holder_of(registry, ADMIN_TOKEN).role == "admin"
        assert sums.class_trials(registry, "digits", 2)["common", 10]["small"]["verdict:passed"] > 0
    assert not verify_registry(Location(old / "home")).damage


def test_it_is_served_and_its_history_goes_on(old, expected, tmp_path):
    with closing(Registry.open(old / "home")) as registry:
        sums.close_days(registry, sums.today())
    (old / "home/admin.token").write_text(ADMIN_TOKEN)
    config = read_config(old / "device.json")
    (old / "public.pem").write_text(config.trusted_keys[0])
    with serving(old, embedded=True) as server:
        client = server.client
        assert [(each.number, each.bundled) for each in client.releases("digits")] == [(n, n == 1) for n in range(1, 5)]
        assert client.download("digits", 2).record.hash == expected["family_2"]
        assert client.app_key() == config.app_key
        [rollout] = client.rollouts("digits")
        assert [each.summary for each in rollout.tiers] == [
            "stable 2, candidate 4 paused at 10%, withdrawn 3",
            "stable 2, withdrawn 3",
        ]
        assert [each.summary for each in rollout.denials] == ["large of every release on chip mt6765"]
        assert {each.name: bool(each.revoked) for each in client.tokens()} == {
            "admin": False,
            "reader": False,
            "former": True,
        }
        assert ("rollback", "wrong output") in [(each.action, each.reason) for each in client.audit("digits")]

        latency = client.latency("digits", by="day", until=date(2024, 1, 2))
        assert list(latency.reports) == [25, 21]
        assert list(latency.p50_ms) == pytest.approx([10, 10], rel=0.1)
        assert list(client.outcomes("digits", until=date(2024, 1, 1)).rate) == [0.75]

        client.sign_again("digits", 2, signing_key=server.signing_key, trusted_keys=old / "public.pem")
        signed, new_key = server.fetch(client.release("digits", 2).manifest.sha256).data, public_pem(server.signing_key)
        assert trust.verify(signed, [new_key]) == trust.verify(signed, config.trusted_keys)

        family = make_family(tmp_path / "next", 5, [Spec("small", 4, 0.96, space="first")])
        client.rollout("digits", server.publish("digits", family), force=True)
        config = replace(config, server=server.url, trusted_keys=(*config.trusted_keys, new_key))
        with Bridge(config, old / "cache", profile=PROFILE).model("digits") as model:
            assert model.update().patched
            assert model.reload()
            assert model.release == 5


def test_a_newer_one_is_refused_and_left_as_it_is(old):
    with closing(sqlite3.connect(old / "home/registry.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = contents(old)
    with pytest.raises(FormatError, match="newer Shrinkship"):
        Registry.open(old / "home")
    assert contents(old) == before
