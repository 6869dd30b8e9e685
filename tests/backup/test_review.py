"""A restore brings back nothing that may have been withdrawn or revoked after its snapshot."""

import json
import shlex
import shutil
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship.client import Client
from shrinkship_bridge import Bridge
from shrinkship_registry import rollouts, tokens
from shrinkship_registry.admin.access import ConfirmRequest, RevokeRequest, TokenRequest
from shrinkship_registry.admin.rollouts import ChangeRequest, Deny, Pause, RollBack, RollOut, Withdraw
from shrinkship_registry.errors import AccessError, ConflictError, NotFoundError
from shrinkship_server.guard import read_guard
from shrinkship_server.processes.admin_token import TOKEN_VARIABLE, admin_token, adopt_token
from tests.backup.registries import fill, opened, publish, rows_of, run
from tests.families import make_family
from tests.servers import location_of, serving


@pytest.fixture
def source(tmp_path):
    """Release 1 is stable, and 2 is published."""
    return fill(location_of(tmp_path / "source"), tmp_path / "families")


@pytest.fixture
def target(tmp_path):
    return location_of(tmp_path / "target")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup"


def change(location, *changes):
    with opened(location) as registry:
        return [rollouts.apply(registry, "m", ChangeRequest(each), "ops") for each in changes][-1]


def create(registry, *names):
    return {name: tokens.create_token(registry, TokenRequest(name, "operator"), "admin").token for name in names}


def suspended(registry):
    return [each.name for each in tokens.read_tokens(registry) if each.suspended]


def test_nothing_comes_back_until_an_operator_says_so(tmp_path, folder):
    def device(name):
        model = Bridge.from_config(tmp_path / "device.json", cache_dir=tmp_path / name).model("m")
        model.update()
        return model

    def runs(model):
        model.update()
        model.reload()
        return model.release

    with serving(tmp_path / "old") as old:
        old.ship("m", make_family(tmp_path / "families", 1))
        old.device_json(tmp_path / "device.json", "m")
        phones = heard, unaware = device("heard"), device("unaware")
        old.ship("m", make_family(tmp_path / "families", 2))
        assert list(map(runs, phones)) == [2, 2]
        old.publish("m", make_family(tmp_path / "families", 3))
        old.client.rollout("m", 3, tier="flagship", percent=0.001)
        kept, leaked = (old.client.create_token(name, "operator") for name in ("kept", "leaked"))
        run(old.location, "backup", folder)
        old.client.withdraw("m", 2)
        old.client.revoke_token("leaked")
        assert runs(heard) == 1

    output = run(location_of(tmp_path / "new/home"), "restore", folder)
    commands = [line.strip() for line in output.splitlines() if line.startswith("  shrinkship")]
    assert commands == ["shrinkship rollout m 2", "shrinkship rollout m 3 --percent 0.001 --tier flagship"]
    assert "suspended: kept, leaked" in output

    with serving(tmp_path / "new", urlsplit(old.url).port) as new:

        def command(line, code=0):
            result = CliRunner().invoke(main, [*shlex.split(line)[1:], "--url", new.url, "--token", new.token])
            assert result.exit_code == code, result.output
            return result.output

        assert (runs(heard), runs(unaware), device("fresh").release) == (1, 2, None)
        assert "offers nothing until" in command("shrinkship audit m")
        assert "entry: release 2 off offer since a restore, until" in command("shrinkship status m")
        assert "Devices will forget every withdrawal" in command(commands[0], code=2)
        assert command("shrinkship tokens list").count("suspended by a restore") == 2
        for token, cause in ((kept, "suspended"), (leaked, "suspended"), (old.token, "revoked")):
            with pytest.raises(AccessError, match=cause):
                Client(new.url, token).whoami()

        command("shrinkship tokens confirm kept")
        operator = Client(new.url, kept)
        operator.withdraw("m", 2)
        with pytest.raises(ConflictError, match="withdrawn"):
            operator.rollout("m", 2)
        operator.rollout("m", 1)
        command(commands[1])
        assert (runs(heard), runs(unaware), runs(device("fresh"))) == (1, 1, 1)
        with pytest.raises(AccessError, match="suspended"):
            Client(new.url, leaked).whoami()


def test_rolling_out_again_gives_the_tiers_of_the_snapshot(source, target, folder):
    before = change(source, RollOut(2, "entry"), RollOut(2, "flagship", 5), Deny("small", chip="sm8550"))
    run(source, "backup", folder)
    [review] = run(target, "restore", folder, "--json")["reviews"]
    assert [line.removeprefix("shrinkship rollout m ") for line in review["commands"]] == [
        "2 --tier entry",
        "1 --tier flagship",
        "2 --percent 5 --tier flagship",
    ]
    after = change(target, RollOut(2, "entry"), RollOut(1, "flagship"), RollOut(2, "flagship", 5))
    assert [(each.summary, each.earlier) for each in after.tiers] == [
        (each.summary, each.earlier) for each in before.tiers
    ]
    assert after.denials == before.denials


def test_a_restored_tier_says_what_is_off_offer_and_claims_no_rollback(source, target, folder):
    before = change(source, RollOut(2, "entry", 5), RollOut(2, "flagship"), Withdraw(1, "entry"))
    with opened(source) as registry:
        rollouts.stop_candidate(registry, before, "entry", "it is slower", withdraw=False)
    run(source, "backup", folder)
    run(target, "restore", folder)
    with opened(target) as registry:
        assert read_guard(registry, "m")[0].summary == "Paused by the guard: it is slower."
    assert [each.summary for each in change(target, RollOut(1, "flagship", 5)).tiers] == [
        "nothing on offer since a restore, withdrawn 1",
        "stable none, candidate 1 at 5%, withdrawn 2",
    ]


def test_an_older_snapshot_keeps_what_newer_ones_withdrew_denied_paused_and_revoked(source, target, folder, tmp_path):
    with opened(source) as registry:
        publish(registry, make_family(tmp_path / "families", 3))
        secrets = create(registry, "leaked")
        change(source, RollOut(2), RollOut(3, percent=5))
        run(source, "backup", folder)
        adopt_token(registry)
        tokens.revoke_token(registry, RevokeRequest("leaked"), "admin")
        change(source, Pause(), RollBack(2, "entry"), Deny("small", chip="sm8550"))
        publish(registry, make_family(tmp_path / "families", 4))
    for _ in range(2):
        run(source, "backup", folder)
    (folder / "snapshots/000002/table-releases.jsonl.gz").unlink()
    (folder / "snapshots/000003/table-rollouts.jsonl.gz").write_bytes(b"damaged")
    (folder / "snapshots/000004").mkdir()

    outcome = run(target, "restore", folder, "--snapshot=1", "--skip-releases=0", "--json")
    assert (outcome["next_release"], outcome["suspended"]) == (5, ["reader"])
    assert outcome["reviews"][0]["commands"] == [
        "shrinkship rollout m 1 --tier entry",
        "shrinkship rollout m 2 --tier flagship",
    ]
    with opened(target) as registry:
        [rollout] = rollouts.read_rollouts(registry)
        assert ([each.withdrawn for each in rollout.tiers], rollout.offered) == ([(2,), ()], set())
        assert [each.chip for each in rollout.denials] == ["sm8550"]
        with pytest.raises(NotFoundError):
            tokens.confirm_token(registry, ConfirmRequest("leaked"), "admin")
        with pytest.raises(AccessError, match="revoked"):
            tokens.holder_of(registry, secrets["leaked"])


def test_a_suspension_ends_by_revoking_or_reissuing_and_outlasts_a_second_restore(source, target, folder, tmp_path):
    with opened(source) as registry:
        secrets = create(registry, "revoked", "reissued")
    run(source, "backup", folder)
    run(target, "restore", folder)
    with opened(target) as registry:
        assert tokens.revoke_token(registry, RevokeRequest("revoked"), "admin").revoked
        create(registry, "reissued")
        assert suspended(registry) == ["reader"]
        for name, secret in secrets.items():
            with pytest.raises(NotFoundError):
                tokens.confirm_token(registry, ConfirmRequest(name), "admin")
            with pytest.raises(AccessError, match="revoked"):
                tokens.holder_of(registry, secret)
    run(target, "backup", folder)
    again = run(location_of(tmp_path / "third"), "restore", folder, "--json")
    assert again["suspended"] == ["reader", "reissued"]
    assert again["reviews"][0]["commands"] == ["shrinkship rollout m 1"]


def test_the_old_admin_token_lets_nobody_in_from_the_environment_or_the_home(source, target, folder, monkeypatch):
    with opened(source) as registry:
        adopt_token(registry)
    old = admin_token(source.home)
    run(source, "backup", folder)
    run(target, "restore", folder)
    with opened(target) as registry:
        with monkeypatch.context() as environment:
            environment.setenv(TOKEN_VARIABLE, old)
            assert "give it a new value" in adopt_token(registry)
        target.home.mkdir(exist_ok=True)
        shutil.copy(source.home / "admin.token", target.home)
        adopt_token(registry)
        assert tokens.holder_of(registry, admin_token(target.home)).name == "admin"
        with pytest.raises(AccessError):
            tokens.holder_of(registry, old)


def test_a_move_refuses_a_snapshot_that_may_miss_changes(source, target, folder):
    run(source, "backup", folder, "--open-day")
    index = folder / "snapshots/000001/snapshot.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"created": "2020-01-01T00:00:00Z"}))
    assert "over a day old" in run(target, "restore", folder, "--move", code=1)
    run(source, "backup", folder)
    assert "lacks the open day" in run(target, "restore", folder, "--move", code=1)
    assert "not the newest" in run(target, "restore", folder, "--move", "--snapshot=1", code=1)
    assert not rows_of(target)["releases"]
