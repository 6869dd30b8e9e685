"""Changes through the client, against a real server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
import pytest
import urllib3

from shrinkship.client import Client
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.profile import MAX_SPEED, RAM_CLASSES_MB
from shrinkship_registry import rollouts
from shrinkship_registry.admin.rollouts import Pause, Withdraw
from shrinkship_registry.errors import ConflictError, NotFoundError, RoleError
from shrinkship_registry.registry import Registry
from tests.families import CONTRACT
from tests.ops.states import skip_release_numbers
from tests.servers import phone


def at_once(server, calls):
    """Each call gets a client of its own. One that meets a conflict gives None."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        client = Client(server.url, server.token)
        barrier.wait()
        try:
            return call(client)
        except ConflictError:
            return None

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def test_every_change_is_audited_with_who_what_and_why(app, client, server):
    operator = Client(server.url, client.create_token("night-shift", "operator"))
    operator.rollout(app.name, app.publish(percent=0), tier="entry", percent=np.float32(0.1), reason="canary")
    operator.raise_rollout(app.name, 5)
    for _ in range(2):
        operator.pause(app.name, reason="=alarm; <b>")
    operator.set_guard(app.name, False, tier="flagship", reason="forged reports")
    operator.edit_tier(app.name, "entry", max_p95_ms=20, reason="jank")
    operator.deny(app.name, "large", chip="MT6765", release=2)
    entries = client.audit(app.name, actor="night-shift")[::-1]
    assert [(each.action, each.detail, each.reason) for each in entries] == [
        ("rollout", "entry: stable 1, candidate 2 at 0.1% (was stable 1)", "canary"),
        ("raise", "entry: stable 1, candidate 2 at 5% (was stable 1, candidate 2 at 0.1%)", ""),
        ("pause", "entry: stable 1, candidate 2 paused at 5% (was stable 1, candidate 2 at 5%)", "=alarm; <b>"),
        ("set-guard", "flagship: stable 1, guard off (was stable 1)", "forged reports"),
        ("edit-tier", "tier entry: max_p95_ms 20 (was none)", "jank"),
        ("deny", "denies large of release 2 on chip mt6765", ""),
    ]


def test_an_analyst_may_preview_but_not_change(app, client, server):
    app.publish(percent=5)
    analyst, before = Client(server.url, client.create_token("reader", "analyst")), client.rollouts(app.name)
    assert analyst.preview(app.name, Pause()).after.tiers[0].paused
    with pytest.raises(RoleError):
        analyst.pause(app.name)
    assert client.rollouts(app.name) == before


def test_simultaneous_bare_rollbacks_go_back_one_release(app, client, server):
    app.publish()
    app.publish()
    results = at_once(server, [lambda each: each.rollback(app.name)] * 6)
    assert sum(each is not None for each in results) == 1
    assert [each.summary for each in client.rollouts(app.name)[0].tiers] == ["stable 2, withdrawn 3"] * 2


def test_of_several_people_who_saw_one_revision_one_wins(app, client, server):
    app.publish(percent=1)
    seen = client.rollouts(app.name)[0].revision
    calls = [lambda each, n=n: each.rollout(app.name, 2, percent=n, revision=seen) for n in range(2, 8)]
    [winner] = filter(None, at_once(server, calls))
    assert client.rollouts(app.name) == [winner]
    assert winner.revision == seen + 1


def test_a_raise_that_races_a_pause_never_beats_it(app, client, server):
    app.publish(percent=1)
    for percent in range(2, 8):
        at_once(
            server, [lambda each: each.pause(app.name), lambda each, n=percent: each.rollout(app.name, 2, percent=n)]
        )
        assert client.rollouts(app.name)[0].tiers[0].paused
        client.resume(app.name)


def test_simultaneous_changes_to_different_things_all_land(app, client, server):
    app.publish(percent=1)
    calls = [lambda each: each.pause(app.name, tier="entry"), lambda each: each.complete(app.name, tier="flagship")]
    calls += [lambda each, n=n: each.deny(app.name, "small", chip=f"chip{n}") for n in range(4)]
    assert all(at_once(server, calls))
    [state] = client.rollouts(app.name)
    assert (state.tiers[0].paused, state.tiers[1].stable, len(state.denials)) == (True, 2, 4)


def test_a_stale_view_conflicts_only_in_the_tier_that_changed(app, client):
    app.publish(percent=1)
    seen = client.rollouts(app.name)[0].revision
    client.raise_rollout(app.name, 5, tier="entry", revision=seen)
    client.raise_rollout(app.name, 5, tier="flagship", revision=seen)
    for tier, revision in (("entry", seen), (None, seen + 1), ("entry", 99)):
        with pytest.raises(ConflictError):
            client.raise_rollout(app.name, 50, tier=tier, revision=revision)
    with pytest.raises(ConflictError):
        client.edit_tier(app.name, "entry", prefer="best", revision=seen)


def test_the_guard_stops_only_what_it_judged_and_only_force_overrules_it(app, client, server):
    app.publish(percent=1)
    [judged] = client.rollouts(app.name)
    client.raise_rollout(app.name, 5, tier="flagship")
    with closing(Registry.open(server.location)) as registry:
        with pytest.raises(ConflictError):
            rollouts.stop_candidate(registry, judged, "flagship", "it is slow", withdraw=True)
        rollouts.stop_candidate(registry, judged, "entry", "it is slow", withdraw=False)
    assert [(each.action, each.reason) for each in client.audit(app.name, actor="guard")] == [("pause", "it is slow")]
    for step in (client.resume, client.complete):
        with pytest.raises(ConflictError, match="it is slow"):
            step(app.name)
    assert not client.resume(app.name, force=True).tiers[0].stopped
    assert "overrules the guard on release 2 in entry" in client.audit(app.name)[0].detail


@pytest.mark.parametrize(
    ("tier", "fields"),
    [
        ("flagship", {"min_ram_mb": 4000, "min_speed": 8}),
        ("entry", {"min_ram_mb": 1000}),
        ("entry", {"prefer": "best", "max_p95_ms": 0.2}),
        ("mid", {"add": True, "min_ram_mb": 3000, "max_memory_mb": 0.5}),
    ],
)
def test_the_preview_of_an_edit_is_what_devices_are_then_offered(app, client, server, tier, fields):
    def offered():
        offers = {
            (ram, speed): server.offer(app.name, phone(ram_mb=ram, speed=speed))
            for ram in RAM_CLASSES_MB[:8]
            for speed in (0, 7, 8, 12, MAX_SPEED)
        }
        return {
            key: (each.tier, next((choice.variant for choice in each.stable.choices), None) if each.stable else None)
            for key, each in offers.items()
        }

    preview = client.preview_tier(app.name, tier, **fields)
    before = offered()
    assert client.rollouts(app.name) == [preview.before]
    assert client.edit_tier(app.name, tier, **fields) == preview.after
    moved = {key: [before[key], now] for key, now in offered().items() if now != before[key]}
    assert moved
    assert moved == {
        (ram, speed): [(each.tier, each.stable and each.stable.variant) for each in (move.before, move.after)]
        for move in preview.moves
        for ram, speed in before
        if move.ram_mb[0] <= ram <= move.ram_mb[1] and move.speed[0] <= speed <= move.speed[1]
    }


def test_a_model_with_two_contracts_needs_one_named(app, client):
    other = msgspec.structs.replace(CONTRACT, meaning="another tokenizer")
    app.publish(percent=5, contract=other)
    with pytest.raises(InputError, match="name the release or the contract"):
        client.pause(app.name)
    with pytest.raises(NotFoundError, match="no contract"):
        client.pause(app.name, contract="0" * 64)
    with pytest.raises(InputError, match="has the contract"):
        client.withdraw(app.name, 1, contract=other.hash)
    assert client.pause(app.name, contract=other.hash[:8]).contract == other.hash


def test_a_misspelt_field_changes_nothing(app, client, server):
    before = client.rollouts(app.name)
    with pytest.raises(InputError, match="max_ram"):
        client.edit_tier(app.name, "entry", max_ram=1)
    for change in ({"action": "rollback", "teir": "entry"}, {"action": "roll"}, {"release": 1}):
        url, headers = f"{server.url}/v1/admin/models/{app.name}/changes", {"Authorization": f"Bearer {server.token}"}
        assert urllib3.request("POST", url, json={"change": change}, headers=headers).status == 400
    assert client.rollouts(app.name) == before


def test_a_conflict_says_who_changed_what_and_a_repeat_that_it_is_saved(app, client, server):
    app.publish(percent=1)
    other, seen = Client(server.url, client.create_token("sam", "operator")), client.rollouts(app.name)[0].revision
    other.pause(app.name, tier="entry", revision=seen)
    with pytest.raises(ConflictError, match=r"someone else .* By sam at .* entry: stable 1, candidate 2 paused at 1%"):
        client.pause(app.name, tier="entry", revision=seen)
    with pytest.raises(ConflictError, match=r"^this change is saved already, by sam"):
        other.pause(app.name, tier="entry", revision=seen)
    with pytest.raises(ConflictError, match="or you have in another window"):
        other.complete(app.name, tier="entry", revision=seen)
    client.resume(app.name)
    with pytest.raises(ConflictError, match=r"someone else .* By sam .* By admin "):
        other.pause(app.name, tier="entry", revision=seen)


def test_only_a_number_that_a_restore_skipped_is_withdrawn_unknown(app, client, server):
    with pytest.raises(NotFoundError, match="no release 2"):
        client.withdraw(app.name, 2)
    with skip_release_numbers(server, up_to=100):
        assert [each.kind for each in client.preview(app.name, Withdraw(2)).warnings] == ["unknown"]
        client.withdraw(app.name, 2)
        client.rollback(app.name, 100)
        for call, number in ((client.withdraw, 101), (client.rollback, 101), (client.rollout, 3)):
            with pytest.raises(NotFoundError, match=f"no release {number}"):
                call(app.name, number)
        assert app.publish() == 101
    offer = server.offer(app.name)
    assert (offer.stable.release, offer.withdrawn) == (101, (2, 100))
