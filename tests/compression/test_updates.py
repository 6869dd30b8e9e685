import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.graph.network import Network
from shrinkship.compression.search import export_and_measure
from shrinkship_bridge import Bridge
from tests.compression.digits import TRAIN, VAL, compress, trained
from tests.servers import serving

TIERS = [ss.Tier("all", max_drop=0.05)]


def smudged(images):
    """The data has shifted: a dozen pixels are now always dark."""
    return images.index_fill(1, torch.arange(18, 30), 1)


@pytest.fixture(scope="module")
def shipped():
    student = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    return compress(trained(), students=[student], tiers=TIERS)


def test_an_update_from_a_downloaded_family_reaches_the_new_floor_and_the_device_as_a_small_patch(shipped, tmp_path):
    train, val = ((smudged(images), labels) for images, labels in (TRAIN, VAL))
    with serving(tmp_path) as server:
        first = server.ship("digits", shipped)
        model = Bridge.from_config(server.device_json(tmp_path / "device.json", "digits"), tmp_path).model("digits")
        model.update()

        def accuracy():
            return (
                float(sum(model.run(row[None].numpy())[0].argmax() == label for row, label in zip(*val, strict=True)))
                / 400
            )

        previous = server.client.download("digits", first)
        update = compress(trained(x=train[0]), train=train, val=val, tiers=TIERS, previous=previous, effort=14)
        [variant], floor = update.variants, update.record.floors["all"]
        assert accuracy() < floor
        release = server.ship("digits", update)
        assert model.update().patched
        model.reload()
    assert accuracy() == pytest.approx(variant.metric)
    assert variant.metric >= floor
    assert release.info.downloads[0].patch_bytes == variant.patch_bytes < variant.download_bytes / 2
    assert update.record.parent == shipped.record.hash


@pytest.mark.parametrize("tier", ["all", "new"])
def test_a_variant_that_still_meets_the_floor_is_shipped_again_without_being_written(shipped, monkeypatch, tier):
    written, write = [], export_and_measure.write_model
    monkeypatch.setattr(
        export_and_measure, "write_model", lambda *args: written.append(args[0].quantization) or write(*args)
    )
    [variant] = compress(trained(), tiers=[ss.Tier(tier, max_drop=0.2)], previous=shipped).variants
    assert not any(each.integer for each in written)
    assert variant.patch_bytes == 0
    assert variant.path.read_bytes() == shipped.variants[0].path.read_bytes()


def test_inputs_that_have_outgrown_the_shipped_ranges_get_new_ones(shipped):
    train, val = ((4 * images - 3, labels) for images, labels in (TRAIN, VAL))
    update = compress(trained(x=train[0]), train=train, val=val, tiers=TIERS, previous=shipped, effort=14)
    [before], [after] = (
        [Network.load(family.paths[each.state.sha256]).ranges[0] for each in family.record.variants]
        for family in (shipped, update)
    )
    assert update.variants[0].patch_bytes
    assert (before, after) == (pytest.approx((0, 1)), pytest.approx((-3, 1)))


def test_a_changed_contract_gets_new_students_and_the_record_says_so(shipped):
    update = compress(trained(outputs=12), previous=shipped, effort=7)
    assert update.variants[0].patch_bytes is None
    assert "students are new" in update.summary()
