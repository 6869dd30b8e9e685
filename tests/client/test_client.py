from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import shrinkship as ss
from shrinkship import keys
from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_bridge.protocol.signatures import verify
from shrinkship_registry.errors import AccessError, NotFoundError
from tests.families import CONTRACT, TIERS, make_family
from tests.servers import spoil


def test_a_file_that_the_release_before_had_costs_no_bytes(server, tmp_path):
    families = [make_family(tmp_path, version, tiers=tiers) for version in (1, 2) for tiers in (TIERS, TIERS[:1])]
    releases = [server.publish("unchanged", family) for family in families]
    patches = [each.downloads[0].patch_bytes for each in server.client.releases("unchanged")]
    assert patches == [each.info.downloads[0].patch_bytes for each in releases]
    assert patches == [None, 0, patches[2] or "a patch", 0]
    assert "patch       0 B" in releases[1].summary()


def test_publishing_shows_full_and_patch_bytes(server, tmp_path, capsys):
    server.publish("shown", make_family(tmp_path, 1))
    release = server.client.publish("shown", make_family(tmp_path, 2), signing_key=server.signing_key, min_release=2)
    assert release == 2
    assert all(each.patch_bytes < each.full_bytes for each in release.info.downloads)
    shown = capsys.readouterr().out
    assert shown.count("patch") == 2
    assert "below 2" in shown
    assert "32-bit" not in shown


def test_publishing_names_the_abis_that_no_variant_runs_on(server, tmp_path, monkeypatch):
    family = make_family(tmp_path)
    variants = tuple(
        replace(each, signed=replace(each.signed, runtime="executorch")) for each in family.record.variants
    )
    release = server.publish("pte", ss.Family(replace(family.record, variants=variants), family.paths))
    assert "no variant for onnxruntime, so 32-bit apps (armeabi-v7a, x86) will get nothing" in release.summary()
    monkeypatch.setitem(RUNTIMES, "third", RUNTIMES["onnxruntime"]._replace(abis=("armeabi-v7a",)))
    assert "no variant for onnxruntime or third, so 32-bit apps (armeabi-v7a) will" in release.summary()
    assert "no variant for onnxruntime, so 32-bit apps (x86) will" in release.summary()


def test_the_token_crosses_plain_http_only_on_loopback_or_by_choice():
    # Making a client opens no connection.
    for url in ("http://models.invalid", " HTTP://localhost.invalid:8470/", "http://localhost@models.invalid"):
        with pytest.raises(InputError, match="use HTTPS"):
            ss.Client(url, "token")
        ss.Client(url, "token", allow_http=True)
    for url in ("https://models.invalid", "http://localhost:8470", "http://[::1]:8470"):
        ss.Client(url, "token")


def test_a_downloaded_family_is_whole_with_its_training_state(server, tmp_path):
    family = make_family(tmp_path)
    (tmp_path / "state").write_bytes(np.random.default_rng(0).bytes(5_000_000))
    state = File.of(tmp_path / "state")
    record = replace(family.record, variants=tuple(replace(each, state=state) for each in family.record.variants))
    release = server.publish("whole", ss.Family(record, family.paths | {state.sha256: tmp_path / "state"}))
    server.client.download("whole", release).save(tmp_path / "saved")
    assert ss.Family.load(tmp_path / "saved").record == record


def test_teachers_are_listed_with_their_releases_and_fetched(server, tmp_path):
    for tiers in (TIERS, TIERS[:1]):
        server.publish("taught", make_family(tmp_path, 9, tiers=tiers))
    [teacher] = [each for each in server.client.teachers() if ("taught", 1) in each.releases]
    assert teacher.releases == (("taught", 1), ("taught", 2))
    assert server.client.download_teacher(teacher, tmp_path / "out").read_bytes() == b"private weights 9"
    spoil(server.private, teacher.sha256, b"private weights 0")
    with pytest.raises(TrustError, match="damaged"):
        server.client.download_teacher(teacher.sha256, tmp_path / "empty/out")
    assert list((tmp_path / "empty").iterdir()) == []


def test_a_file_that_changed_on_disk_is_not_published(server, tmp_path):
    family = make_family(tmp_path, 8)
    family.variants[0].path.write_bytes(bytes(family.variants[0].size_bytes))
    with pytest.raises(TrustError, match="damaged"):
        server.publish("changed", family)
    with pytest.raises(NotFoundError, match="no model"):
        server.client.releases("changed")
    assert list(server.home.rglob("*.part")) == []


def test_a_new_contract_needs_consent_and_old_apps_keep_their_release(server, tmp_path):
    server.ship("contracts", make_family(tmp_path))
    contract = replace(CONTRACT, meaning="another tokenizer")
    changed = make_family(tmp_path, 2, contract=contract)
    with pytest.raises(InputError, match="new_contract=True"):
        server.publish("contracts", changed)
    server.ship("contracts", changed, new_contract=True)
    assert [server.offer("contracts", contract=each).stable.release for each in (CONTRACT, contract)] == [1, 2]
    with pytest.raises(InputError, match="name the release"):
        server.client.rollback("contracts")
    assert server.client.rollback("contracts", 2).contract == contract.hash


def test_simultaneous_publishers_get_a_number_each(server, tmp_path):
    families = [make_family(tmp_path, version) for version in (3, 4, 5)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda family: server.publish("race", family), families)) == [1, 2, 3]


def test_an_old_release_is_signed_again_for_apps_with_a_new_key(server, tmp_path):
    release, new_key = server.ship("rotated", make_family(tmp_path)), keys.make_key(tmp_path / "new.pem")
    with pytest.raises(TrustError):
        server.client.sign_again("rotated", release, signing_key=new_key, trusted_keys=new_key)
    server.client.sign_again("rotated", release, signing_key=new_key, trusted_keys=server.signing_key)
    signed = server.fetch(server.offer("rotated").stable.manifest.sha256).data
    assert [verify(signed, [keys.public_pem(key)]).release for key in (new_key, server.signing_key)] == [1, 1]


def test_mistakes_are_named(server, tmp_path):
    with pytest.raises(AccessError, match="token is wrong"):
        ss.Client(server.url, "guess").publish("m", make_family(tmp_path), signing_key=server.signing_key)
    with pytest.raises(InputError, match="no model name"):
        server.client.rollback("../teachers")
    with pytest.raises(NotFoundError, match="no release 7"):
        server.client.rollout("absent", 7)
    with pytest.raises(InputError, match="percent"):
        server.client.rollout("absent", 1, percent=150)
    with pytest.raises(InputError, match="'device'"):
        server.client.latency("absent", by="device")
    with pytest.raises(InputError, match="must start with http"):
        ss.Client("localhost:8470", "token")


def test_a_token_read_from_a_file_saved_on_windows_works(server):
    assert ss.Client(server.url, f"\ufeff{server.token}\r\n").teachers() == server.client.teachers()
    with pytest.raises(InputError, match="token is empty"):
        ss.Client(server.url, None)


def test_arguments_of_the_wrong_kind_change_nothing(server, tmp_path):
    client = server.client
    server.publish("kinds", make_family(tmp_path))
    for release in (1.9, -1, None):
        with pytest.raises(InputError, match="no release number"):
            client.rollout("kinds", release)
    assert client.rollouts("kinds") == []
    assert client.release("kinds", np.int64(1)).number == 1
    with pytest.raises(InputError, match=r"Family\.load"):
        server.publish("kinds", tmp_path)
    with pytest.raises(InputError, match="must start with http"):
        client.device_config("kinds", trusted_keys=server.signing_key, server="models.invalid")
    with pytest.raises(InputError, match="is a folder"):
        client.download_teacher(client.teachers()[0], tmp_path)
