import msgspec

from shrinkship_bridge import Bridge
from tests.backup.registries import run
from tests.families import make_family
from tests.servers import location_of, serving


def test_a_device_with_a_release_that_the_backup_lacks_takes_the_next_one(tmp_path):
    families = [make_family(tmp_path / "families", version) for version in (1, 2, 3)]
    old, new = tmp_path / "old", tmp_path / "new"

    def update(config):
        (tmp_path / "device.json").write_bytes(msgspec.json.encode(config))
        model = Bridge.from_config(tmp_path / "device.json", cache_dir=tmp_path / "device").model("m")
        model.update()
        model.reload()
        return model.release

    with serving(old) as server:
        server.ship("m", families[0])
        run(server.location, "backup", tmp_path / "backup")
        server.ship("m", families[1], min_release=2)
        config = server.client.device_config("m", trusted_keys=server.signing_key)
        assert update(config) == 2

    number = run(location_of(new / "home"), "restore", tmp_path / "backup", "--json")["next_release"]
    new.mkdir(exist_ok=True)
    (old / "signing.pem").rename(new / "signing.pem")
    with serving(new) as server:
        config = msgspec.structs.replace(config, server=server.url)
        assert update(config) == 2
        assert server.publish("m", families[0]) == number > 100  # as release 1, this device would never take it
        assert server.ship("m", families[2]) == number + 1
        assert update(config) == number + 1
        assert all(each.patch_bytes for each in server.client.release("m", number + 1).downloads)
        assert server.publish("published-since", families[0]) == number
