import io
import logging
import socket

import msgspec
import pytest
import urllib3

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.rollouts import RollOut
from shrinkship_registry.errors import ServerError
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.tokens import adopt_admin_token
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.processes.admin_token import admin_token
from tests.families import make_family
from tests.servers import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("mon serveur à moi"), embedded=True) as server:
        server.ship("digits", make_family(tmp_path_factory.mktemp("family")))
        yield server


def test_an_upload_that_is_cut_leaves_nothing_and_can_be_repeated(server, tmp_path):
    family = make_family(tmp_path, 3)
    variant = family.record.variants[0].signed.file
    head = f"PUT /v1/admin/blobs/{variant.sha256} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {variant.size}\r\n"
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(server.url).port), timeout=60) as connection:
        connection.sendall(f"{head}Authorization: Bearer {server.token}\r\n\r\n".encode())
        connection.sendall(family.paths[variant.sha256].read_bytes()[:1000])
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    assert server.private.size(variant.sha256) is None
    assert server.publish("cut", family) == 1
    assert list(server.home.rglob("*.part")) == []


def test_a_chunked_body_has_the_same_limit(server):
    assert urllib3.request("POST", f"{server.url}/v1/reports", body=iter([b" " * 70_000])).status == 413


def test_a_rollout_with_a_misspelt_tier_does_not_go_to_every_tier(server):
    headers = {"Authorization": f"Bearer {server.token}"}
    body = {"change": msgspec.to_builtins(RollOut(release=1, percent=100)) | {"teir": "entry"}}
    response = urllib3.request("POST", f"{server.url}/v1/admin/models/digits/changes", json=body, headers=headers)
    assert (response.status, b"teir" in response.data) == (400, True)


def test_an_impossible_date_is_a_bad_request(server):
    manifest = server.offer("digits").stable.manifest.sha256
    assert server.fetch(manifest, If_Modified_Since="Mon, 01 Jan 99999999999999 00:00:00 GMT").status == 400


def test_the_scheme_of_the_token_has_any_case(server):
    headers = {"Authorization": f"bearer {server.token}"}
    assert urllib3.request("GET", f"{server.url}/v1/admin/app", headers=headers).status == 200


def test_a_disk_that_fails_is_named_and_the_publish_can_be_repeated(server, tmp_path):
    family, public = make_family(tmp_path, 2), server.home / "blobs/public"
    kept = public.rename(tmp_path / "kept")
    public.touch()
    with pytest.raises(ServerError, match=r"storage failed \(Not a directory\)"):
        server.publish("digits", family)
    public.unlink()
    kept.rename(public)
    assert server.publish("digits", family) == 2


def test_a_failing_database_is_named_and_its_parameters_are_not_logged(tmp_path, monkeypatch):
    written = io.StringIO()
    monkeypatch.setattr(logging.getLogger(create_app.__module__), "handlers", [logging.StreamHandler(written)])
    registry = Registry.open(tmp_path)
    client = create_app(registry, Catalogue(registry)).test_client()
    adopt_admin_token(registry, "t" * 30)
    tables.releases.drop(registry.database)
    response = client.get("/v1/admin/models/unlogged/releases/1", headers={"Authorization": f"Bearer {'t' * 30}"})
    registry.close()
    assert response.status_code == 503
    log = written.getvalue()
    assert "no such table" in log
    assert "unlogged" not in log


def test_a_token_file_is_cleaned_or_refused_at_the_start(tmp_path):
    (tmp_path / "admin.token").write_text("t" * 30 + "\n", "utf-8-sig", newline="\r\n")
    assert admin_token(tmp_path) == "t" * 30
    (tmp_path / "admin.token").write_text("t" * 30, "utf-16")
    with pytest.raises(InputError, match="outside ASCII"):
        admin_token(tmp_path)
