"""Selection from end to end: a real server, and real bridges where a trial matters."""

import pytest
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship_bridge.protocol.offer import Choice
from shrinkship_bridge.protocol.profile import Runtime
from tests.bridge.app import App
from tests.families import TIERS, Spec, make_family
from tests.servers import phone

ENTRY, FLAGSHIP = TIERS
ONNX = Runtime("onnxruntime", "1.32")


def offered(server, model, **device):
    return [each.variant for each in server.offer(model, phone(**device)).stable.choices]


def with_small_as(family, **changes):
    small, large = family.record.variants
    variants = (replace(small, signed=replace(small.signed, **changes)), large)
    return Family(replace(family.record, variants=variants), family.paths)


def test_a_tier_that_prefers_the_best_gets_it_if_it_fits(server, tmp_path):
    specs = (Spec("small", 32, 0.91), Spec("large", 128, 0.96, 50_000_000))
    server.ship("best", make_family(tmp_path, specs=specs, tiers=[replace(ENTRY, prefer="best")]))
    assert offered(server, "best") == ["large", "small"]
    assert offered(server, "best", max_memory_mb=20) == ["small"]


def test_a_flagship_steps_down_only_if_its_tier_allows(server, tmp_path):
    specs = (Spec("small", 32, 0.91), Spec("large", 128, 0.96, 50_000_000))
    server.ship("steps", make_family(tmp_path, specs=specs))
    server.ship("strict", make_family(tmp_path, specs=specs, tiers=[ENTRY, replace(FLAGSHIP, fallback=False)]))
    device = phone(ram_mb=8192, max_memory_mb=20)
    assert server.offer("steps", device).stable.choices == (Choice("small", "entry"),)
    refused = server.offer("strict", device)
    assert refused.note == "no variant fits this device"
    assert "50 MB of memory" in refused.stable.rejected["large"]
    assert "under the floor of tier flagship" in refused.stable.rejected["small"]


@pytest.mark.parametrize(
    ("abi", "executorch", "expected"),
    [
        ("arm64-v8a", Runtime("executorch", "1.10", ("xnnpack",)), ["small", "large"]),
        ("armeabi-v7a", Runtime("executorch", "1.6", ("xnnpack",)), ["large"]),
        ("arm64-v8a", Runtime("executorch", "1.5", ("xnnpack",)), ["large"]),
        ("arm64-v8a", Runtime("executorch", "1.6"), ["large"]),
    ],
    ids=["newer runtime", "32-bit", "older runtime", "no backend"],
)
def test_a_device_that_cannot_load_the_pte_gets_the_onnx_variant(server, tmp_path, abi, executorch, expected):
    family = with_small_as(make_family(tmp_path), runtime="executorch", runtime_version="1.6.0", backends=("xnnpack",))
    server.ship("mixed", family)
    assert offered(server, "mixed", abi=abi, runtimes=(executorch, ONNX)) == expected


def run_devices(app, count, **options):
    """Each has a cache of its own. Any admin change then makes the worker read their trials at once."""
    for number in range(count):
        app.cache = app.folder / f"device-{number}" / app.name
        app.open(profile={"chip": "sm8550"}, **options).update()
    app.server.client.rollout(app.name, 1)


def test_real_trials_that_miss_the_budget_reorder_this_release_and_the_next(server, tmp_path):
    app = App(server, server.url, "slow", tmp_path)
    app.publish()
    assert len(offered(server, "slow", max_p95_ms=1)) == 2
    run_devices(app, 10, slowdown=100_000, max_p95_ms=1)
    [reason] = server.offer("slow", phone(max_p95_ms=1)).stable.rejected.values()
    assert reason == "misses the budget of 1 ms at p95 (from trials on such devices)"
    app.publish()
    [reason] = server.offer("slow", phone(max_p95_ms=1)).stable.rejected.values()
    assert "from related trials" in reason
    assert len(offered(server, "slow", max_p95_ms=1, chip="another")) == 2


def test_real_trials_that_give_a_wrong_output_demote_the_variant(server, tmp_path):
    family = make_family(tmp_path)
    server.ship("wrong", with_small_as(family, sample=family.record.variants[1].signed.sample))
    assert offered(server, "wrong") == ["small", "large"]
    run_devices(App(server, server.url, "wrong", tmp_path), 10)
    assert offered(server, "wrong") == ["large", "small"]
