import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import urllib3

from shrinkship_bridge.update.transport import Transport
from shrinkship_registry.storage.blobs import StorageError
from shrinkship_registry.storage.bucket import open_bucket
from tests import backends, servers
from tests.families import make_family


@pytest.fixture
def store():
    return servers.BACKENDS[1]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    family = make_family(tmp_path_factory.mktemp("family"))
    with servers.serving(tmp_path_factory.mktemp("server")) as server:
        server.ship("digits", family)
        yield server, family


def test_a_device_is_sent_to_the_bucket_and_resumes_there(shipped, store):
    server, _ = shipped
    file = server.offer("digits").stable.manifest
    url = f"{server.url}/v1/files/{file.sha256}"
    redirect = urllib3.request("GET", url, redirect=False)
    assert (redirect.status, redirect.data, redirect.headers["Cache-Control"]) == (307, b"", "public, max-age=300")
    assert redirect.headers["Location"].startswith(store.endpoint)
    with closing(Transport(server.url, False, 30)) as device, device.get_from(url, 10, file.size) as (start, chunks):
        assert (start, b"".join(chunks)) == (10, servers.stored(server.public, file)[10:])


def test_a_teacher_leaves_only_through_the_server_and_with_a_token(shipped):
    server, family = shipped
    teacher = family.record.teacher.weights.sha256
    assert server.fetch(teacher).status == 404
    url = urllib3.request("GET", f"{server.url}/v1/files/{teacher}", redirect=False).headers["Location"]
    assert urllib3.request("GET", url.replace("/public/", "/private/")).status == 403
    headers = {"Authorization": f"Bearer {server.token}"}
    response = urllib3.request("GET", f"{server.url}/v1/admin/blobs/{teacher}", headers=headers, redirect=False)
    assert (response.data, response.headers["Cache-Control"]) == (b"private weights 1", "no-store")


def test_a_listing_goes_past_its_first_page(store):
    public, _ = open_bucket(store.fresh())
    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(public.put_bytes, (b"%d" % number for number in range(1010))))
    assert list(public.files()) == sorted(files, key=lambda file: file.sha256)


def test_a_killed_upload_is_swept_once_it_is_old_and_only_under_its_own_prefix(store):
    (_, ours), (_, theirs) = open_bucket(store.fresh()), open_bucket(store.fresh())
    for blobs in (ours, theirs):
        where = {"Bucket": blobs.bucket, "Key": blobs.prefix + "a" * 64}
        upload = blobs.client.create_multipart_upload(**where)["UploadId"]
        blobs.client.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"begun")
    assert list(ours.files()) == []
    assert [ours.sweep(), ours.sweep(-60), ours.sweep(-60), theirs.sweep(-60)] == [0, 1, 0, 1]


def test_a_wrong_key_is_a_failure_that_names_no_key_and_is_no_missing_file(store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    public, _ = open_bucket(store.fresh())
    with pytest.raises(StorageError, match="403"):
        public.size("a" * 64)
    with pytest.raises(StorageError, match="SignatureDoesNotMatch") as failure:
        public.put_bytes(b"patch")
    assert os.environ["AWS_ACCESS_KEY_ID"] not in str(failure.value)


def test_a_store_that_is_away_fails_and_then_recovers_with_its_files(tmp_path):
    with backends.seaweedfs(tmp_path) as own:
        public, _ = open_bucket(own.fresh())
        file = public.put_bytes(bytes(100_000))
        own.stop()
        with pytest.raises(StorageError, match="EndpointConnectionError"):
            public.has(file)
        own.start()
        assert public.has(file)
