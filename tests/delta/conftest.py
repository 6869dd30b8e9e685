import pytest

from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.delta import make_patch


@pytest.fixture(scope="session")
def round_trip(tmp_path_factory):
    """The patch between two byte strings, once it has been seen to give the second."""
    folder = tmp_path_factory.mktemp("round_trip")
    base, target, patch, out = (folder / name for name in ("base", "target", "patch", "out"))

    def run(old, new):
        base.write_bytes(old or b"")
        target.write_bytes(new)
        source = None if old is None else base
        assert make_patch(source, target, patch) == File.of(patch)
        assert apply_patch(source, patch, out) == File.of_bytes(new)
        assert out.read_bytes() == new
        return patch.read_bytes()

    return run
