from shrinkship_registry import tokens
from shrinkship_registry.admin.access import TokenRequest
from shrinkship_registry.location import Location
from tests.backup.registries import assert_copied, fill, opened, run
from tests.servers import location_of


def test_a_registry_moves_from_sqlite_to_postgresql_and_s3_and_back(tmp_path):
    first = fill(Location(tmp_path / "first"), tmp_path / "families")
    second, third = location_of(tmp_path / "second"), Location(tmp_path / "third")
    assert all([second.database, second.blobs])
    for source, target in ((first, second), (second, third)):
        run(source, "backup", tmp_path / "backup", "--open-day")
        output = run(target, "restore", tmp_path / "backup", "--move")
        assert second.database not in output  # it has the password
        assert_copied(source, target)
        with opened(target) as registry:  # the audit log's sequence has to be past the restored rows
            made = tokens.create_token(registry, TokenRequest(target.home.name, "analyst"), "admin")
            tokens.log_in(registry, made.token)
