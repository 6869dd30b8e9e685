import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship_bridge.errors import FormatError, InputError, TrustError
from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_registry import publishing, rollouts
from shrinkship_registry.admin.releases import Draft
from shrinkship_registry.admin.rollouts import ChangeRequest, RollOut
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_releases
from shrinkship_registry.releases.patch_routes import cheapest_routes
from shrinkship_registry.releases.patches import read_patches
from shrinkship_registry.storage import tables
from tests.families import CONTRACT, Spec, make_family
from tests.servers import spoil, stored

ONE = (Spec("small", 32, 0.96),)


def file_of(family):
    return family.record.variants[0].signed.file


def labelled(folder, version, labels):
    return make_family(folder, version, ONE, assets={"labels.txt": labels} if labels else {})


def bases_of(registry, family):
    return {patch.base for patch in read_patches(registry, "m") if patch.target == file_of(family)}


def test_the_migrations_give_the_declared_tables(registry):
    with registry.database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_database_from_a_newer_version_is_refused(registry):
    with registry.database.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(FormatError, match="newer Shrinkship"):
        Registry.open(registry.location)


def test_patches_come_from_the_latest_releases_and_bundled_ones(registry, publish, tmp_path):
    families = [make_family(tmp_path, version, ONE) for version in range(1, 7)]
    for index, family in enumerate(families):
        publish(family, bundled=index == 0)
    assert bases_of(registry, families[5]) == {EMPTY.sha256, *(file_of(families[n]).sha256 for n in (0, 3, 4))}


def test_a_device_ten_releases_behind_gets_there_in_hops(registry, publish, tmp_path):
    families = [make_family(tmp_path, version, ONE) for version in range(1, 12)]
    for family in families:
        publish(family)
    target = file_of(families[-1])
    steps = {patch.base: patch for patch in cheapest_routes(target.sha256, read_patches(registry, "m"))}
    held, cost, hops = families[0].variants[0].path, 0, 0
    while File.of(held) != target:
        step, hops = steps[File.of(held).sha256], hops + 1
        with registry.public.on_disk(step.file) as patch:
            apply_patch(held, patch, tmp_path / f"hop{hops}")
        held, cost = tmp_path / f"hop{hops}", cost + step.file.size
    assert hops >= 5
    assert cost < steps[EMPTY.sha256].file.size


def test_a_renamed_variant_is_still_patched(publish, tmp_path):
    publish(make_family(tmp_path, 1, ONE))
    [download] = publish(make_family(tmp_path, 2, (Spec("renamed", 32, 0.96),))).downloads
    assert download.patch_bytes < download.full_bytes


def test_a_damaged_base_costs_only_its_patch(registry, publish, tmp_path):
    old, new = make_family(tmp_path, 1, ONE), make_family(tmp_path, 2, ONE)
    publish(old)
    spoil(registry.private, file_of(old).sha256, bytes(file_of(old).size))
    publish(new)
    assert bases_of(registry, new) == {EMPTY.sha256}


def test_a_refused_publication_leaves_no_release(registry, publish, tmp_path):
    family = make_family(tmp_path)
    manifest = family.record.manifest("m", 1, 0)
    with pytest.raises(InputError, match="not been uploaded"):
        publish(family, upload=False)
    with pytest.raises(TrustError, match="no signature"):
        publish(family, keys=())
    for forged in (replace(manifest, floors={"entry": 0.1}), replace(manifest, model="another")):
        with pytest.raises(TrustError, match="does not describe"):
            publish(family, signed_as=forged)
    with pytest.raises(ConflictError, match="not the next release"):
        publish(family, signed_as=replace(manifest, release=2))
    with pytest.raises(InputError, match="min_release 2"):
        publish(family, signed_as=replace(manifest, min_release=2))
    assert read_releases(registry, "m") == read_patches(registry, "m") == []


def test_new_signatures_cannot_change_a_release(registry, publish, tmp_path):
    publish(make_family(tmp_path, 1))
    other = stored(registry.public, publish(make_family(tmp_path, 2)).manifest)
    with pytest.raises(TrustError, match="never changes"):
        publishing.replace_signatures(registry, "m", 1, other, "tester")


def test_a_teacher_can_be_neither_an_asset_nor_a_base(registry, publish, tmp_path):
    old, new = make_family(tmp_path, 1, ONE), make_family(tmp_path, 2, ONE)
    publish(old)
    weights = old.record.teacher.weights
    with pytest.raises(InputError, match="devices would get it"):
        publish(Family(replace(new.record, assets={"weights": weights}), new.paths))
    variants = (replace(new.record.variants[0], previous=weights.sha256),)
    publish(Family(replace(new.record, variants=variants), new.paths))
    assert weights.sha256 not in bases_of(registry, new)


def test_an_earlier_releases_training_state_cannot_become_an_asset(publish, tmp_path):
    family = make_family(tmp_path, 1, ONE)
    (tmp_path / "state").write_bytes(b"training state")
    state = File.of(tmp_path / "state")
    paths = family.paths | {state.sha256: tmp_path / "state"}
    publish(Family(replace(family.record, variants=(replace(family.record.variants[0], state=state),)), paths))
    with pytest.raises(InputError, match="devices would get it"):
        publish(Family(replace(family.record, assets={"state": state}), paths))


def test_publishing_a_family_again_repairs_its_damaged_files(registry, publish, tmp_path):
    publish(make_family(tmp_path, 1, ONE))
    family = make_family(tmp_path, 2, ONE)
    publish(family)
    files = dict.fromkeys((file_of(family), family.record.teacher.weights), registry.private)
    files |= {patch.file: registry.public for patch in read_patches(registry, "m") if patch.target == file_of(family)}
    assert len(files) == 4
    for file, blobs in files.items():
        spoil(blobs, file.sha256, bytes(file.size))
    assert publish(family).number == 2
    assert [File.of_bytes(stored(blobs, file)) for file, blobs in files.items()] == list(files)


def test_two_models_cannot_differ_only_in_case(registry, publish, tmp_path):
    record = publish(make_family(tmp_path, 1, ONE)).family
    with pytest.raises(InputError, match="already a model 'm'"):
        publishing.plan(registry, "M", Draft(record))


def test_a_release_whose_manifest_is_lost_is_published_anew(registry, publish, tmp_path):
    family = make_family(tmp_path, 1, ONE)
    spoil(registry.public, publish(family).manifest.sha256, None)
    assert publish(family).number == 2


def test_a_client_that_signs_no_marks_cannot_change_the_labels_of_a_contract(registry, publish, tmp_path):
    publish(labelled(tmp_path, 1, b"spoof\nlive\n"))
    with pytest.raises(InputError, match="line 1 of its labels"):
        publish(labelled(tmp_path, 2, b"live\nspoof\n"))
    with pytest.raises(InputError, match="upgrade Shrinkship"):
        publish(labelled(tmp_path, 2, b"live\nspoof\n"), new_contract=True)
    with pytest.raises(InputError, match="no earlier release of this contract was signed"):
        publish(labelled(tmp_path, 2, b"spoof\nlive\n"), keys=[ec.generate_private_key(ec.SECP256R1())])
    assert len(read_releases(registry, "m")) == 1


@pytest.mark.parametrize(
    ("past", "live", "accepted", "refused"),
    [
        ([b"a\nb", b"b\na"], 1, [b"a\nb"], [b"b\na", None]),
        ([b"a\nb", b"b\na"], 2, [b"b\na"], [b"a\nb", None]),
        ([b"a\nb", None], 2, [None, b"a\nb"], [b"b\na"]),
    ],
)
def test_where_unchecked_releases_disagree_the_live_one_decides(
    registry, publish, tmp_path, monkeypatch, past, live, accepted, refused
):
    with monkeypatch.context() as unchecked:
        unchecked.setattr(publishing, "as_released", lambda registry, draft, *_: draft.family)
        for version, labels in enumerate(past, 1):
            publish(labelled(tmp_path, version, labels))
    rollouts.apply(registry, "m", ChangeRequest(RollOut(live)), "tester")
    for labels in refused:
        with pytest.raises(InputError, match="would misread"):
            publish(labelled(tmp_path, 3, labels))
    assert {publish(labelled(tmp_path, 3, labels)).contract for labels in accepted} == {CONTRACT.hash}


def test_lost_labels_match_nothing_but_themselves(registry, publish, tmp_path):
    spoil(registry.private, publish(labelled(tmp_path, 1, b"a\nb")).family.assets["labels.txt"].sha256, None)
    with pytest.raises(InputError, match="unreadable file"):
        publish(labelled(tmp_path, 2, b"b\na"))
    assert publish(labelled(tmp_path, 2, b"a\nb")).number == 2
