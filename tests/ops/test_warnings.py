"""What a preview warns of, checked against what the server then offers."""

import pytest
from msgspec.structs import replace

from shrinkship.client import Client
from shrinkship.family import Family
from shrinkship_registry.admin.rollouts import Complete, Deny, EditTier, Pause, Raise, RemoveTier, RollBack, RollOut
from tests.families import make_family
from tests.ops.states import crash_trials
from tests.servers import phone


def warnings(client, app, change):
    return [each.text for each in client.preview(app.name, change).warnings]


@pytest.mark.parametrize(
    ("earlier", "change", "who", "device"),
    [
        ([], RemoveTier("entry"), "New devices with 512 to 4096 MB of RAM will", {}),
        ([], EditTier("entry", min_speed=12), "512 to 4096 MB of RAM and speed class 0 to 11 will", {}),
        ([], EditTier("flagship", max_memory_mb=0.5), "6144 to 32768 MB of RAM will", {"ram_mb": 8192}),
        ([], EditTier("entry", max_p95_ms=0.2), "speed class 0 to ", {"speed": 0}),
        ([], RollBack(1, "entry"), "Tier entry will have no stable release", {}),
        ([Deny("large", "a1")], Deny("small", "A-1"), "New devices with chip a-1 will", {"chip": "a1"}),
        ([Deny("large", "a1")], Deny("small", os="android 14"), "chip a1 with OS android-14 will", {"chip": "a1"}),
        (
            [EditTier("flagship", fallback=False)],
            Deny("large", "a1"),
            "chip a1 and 6144 to 32768 MB of RAM will",
            {"chip": "a1", "ram_mb": 8192},
        ),
    ],
)
def test_a_change_that_leaves_new_devices_with_no_model_says_which(app, client, server, earlier, change, who, device):
    def served():
        stable = server.offer(app.name, phone(**device)).stable
        return bool(stable and stable.choices)

    for each in earlier:
        assert warnings(client, app, each) == []
        client.change(app.name, each)
    [text] = warnings(client, app, change)
    assert who in text
    assert served()
    client.change(app.name, change)
    assert not served()
    assert warnings(client, app, Deny("small", "another")) == []


def test_a_release_without_an_onnx_variant_warns_of_32_bit_devices_once_it_would_be_stable(
    app, client, server, tmp_path
):
    family = make_family(tmp_path / "pte", 2)
    variants = [replace(each, signed=replace(each.signed, runtime="executorch")) for each in family.record.variants]
    server.publish(app.name, Family(replace(family.record, variants=tuple(variants)), family.paths))
    assert warnings(client, app, RollOut(2, percent=5)) == []
    [text] = warnings(client, app, RollOut(2))
    assert text.startswith("New 32-bit devices will get no model")


def test_only_operators_are_told_that_the_guard_calls_a_spreading_release_worse(app, client, server):
    app.publish(percent=5)
    assert warnings(client, app, Complete()) == []
    client.set_guard(app.name, False)
    crash_trials(server, app.name, 2, "entry")
    for change in (Complete(), Complete("flagship"), Raise(50), RollOut(2)):
        [text] = warnings(client, app, change)
        assert text.startswith("The guard calls release 2 worse in entry. Release 2 crashes too often.")
    assert warnings(client, app, Pause()) == warnings(client, app, RollBack()) == []
    analyst = Client(server.url, client.create_token("curious", "analyst"))
    assert warnings(analyst, app, Complete()) == []


def test_a_harmful_release_that_a_person_rolled_back_is_warned_of_when_it_returns(app, client, server):
    client.set_guard(app.name, False)
    app.publish(percent=5)
    crash_trials(server, app.name, 2, "entry")
    client.rollback(app.name)
    assert warnings(client, app, RollOut(2, "flagship", 5, force=True)) == [
        "The guard calls release 2 worse in entry. Release 2 crashes too often."
    ]
