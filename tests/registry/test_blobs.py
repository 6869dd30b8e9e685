import io
import os
import random
import stat
import tempfile
from contextlib import closing

import pytest

from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry import publishing
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.blobs import ALWAYS_READ_BYTES, StorageError
from tests.servers import spoil, stored

LARGE = random.Random(0).randbytes(2 * ALWAYS_READ_BYTES + 1)


class Trickle(io.BytesIO):
    """Gives less than is asked for, as a socket does, and can be cut."""

    cut_at = None

    def read(self, size):
        if self.cut_at and self.tell() > self.cut_at:
            raise ConnectionResetError
        return super().read(min(size, 100_001))


@pytest.mark.parametrize("size", [0, 1, ALWAYS_READ_BYTES, len(LARGE)])
def test_a_file_comes_back_as_it_went_in(registry, size):
    file = File.of_bytes(LARGE[:size])
    registry.private.put(Trickle(LARGE[:size]), file.sha256)
    with registry.private.on_disk(file) as path:
        assert File.of(path) == file
    assert (list(registry.private.files()), list(registry.public.files())) == ([file], [])


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_wrong_bytes_neither_appear_under_a_hash_nor_replace_the_right_ones(registry, size):
    blobs, file = registry.private, File.of_bytes(LARGE[:size])
    with pytest.raises(TrustError):
        blobs.put(io.BytesIO(bytes(size)), file.sha256)
    assert blobs.size(file.sha256) is None
    blobs.put_bytes(LARGE[:size])
    with pytest.raises(TrustError):
        blobs.put(io.BytesIO(bytes(size)), file.sha256)
    assert stored(blobs, file) == LARGE[:size]
    assert blobs.sweep(-60) == 0


def test_an_upload_that_is_cut_leaves_nothing(registry):
    stream = Trickle(LARGE)
    stream.cut_at = len(LARGE) * 0.75
    with pytest.raises(ConnectionResetError):
        registry.private.put(stream, File.of_bytes(LARGE).sha256)
    assert (list(registry.private.files()), registry.private.sweep(-60)) == ([], 0)


def test_a_large_file_is_not_read_again_until_something_writes_to_it(registry, monkeypatch):
    blobs = registry.private
    file = blobs.put_bytes(LARGE)
    with monkeypatch.context() as patched:
        patched.setattr(blobs, "open", None)
        assert blobs.has(file)
    spoil(blobs, file.sha256, bytes(file.size))
    assert not blobs.has(file)
    with pytest.raises(StorageError, match="damaged"), blobs.on_disk(file):
        pass
    spoil(blobs, file.sha256, LARGE)
    assert blobs.has(file)
    spoil(blobs, file.sha256, None)
    assert not blobs.has(file)
    with pytest.raises(NotFoundError):
        stored(blobs, file)


def test_no_name_leads_from_the_public_files_to_a_private_one(registry):
    file = registry.private.put_bytes(b"teacher")
    assert registry.private.presigned_url(file.sha256) is None
    for name in (f"../private/{file.sha256}", file.sha256.upper(), f"{file.sha256}\n"):
        with pytest.raises(InputError):
            registry.public.size(name)


def test_other_users_can_read_the_public_files_and_nothing_else(tmp_path):
    umask = os.umask(0o022)
    try:
        with closing(Registry.open(tmp_path)) as registry:
            public = registry.public.put_bytes(b"patch")
            registry.private.put_bytes(b"teacher")
            readable = {path.name for path in tmp_path.rglob("*") if path.stat().st_mode & stat.S_IROTH}
    finally:
        os.umask(umask)
    assert readable == {"blobs", "public", public.sha256}


def test_what_a_killed_publish_left_is_swept_and_work_under_way_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(Registry.open(tmp_path / "home")) as registry:
        whole = registry.private.path(registry.private.put_bytes(b"teacher").sha256)
        drafts = [whole.with_name(f"{name}.part") for name in ("dead", "alive")]
        scratch = [tmp_path / f"shrinkship-scratch-{name}" for name in ("dead", "alive")]
        for draft, folder in zip(drafts, scratch, strict=True):
            draft.touch()
            folder.mkdir()
        for path in (whole, drafts[0], scratch[0]):
            os.utime(path, (0, 0))
        publishing.sweep(registry)
    assert [path.exists() for path in (whole, *drafts, *scratch)] == [True, False, True, False, True]
