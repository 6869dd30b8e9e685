import functools
import socket
import threading
from contextlib import contextmanager, nullcontext
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import TestCase

import pytest

from shrinkship_registry.backup.verify import verify_registry
from shrinkship_registry.errors import ServerError
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.cdn import private_places
from shrinkship_server.processes.child import running
from tests import servers
from tests.bridge.app import App
from tests.bridge.proxy import proxying


@contextmanager
def web_server(root):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as cdn:
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{cdn.server_port}", asked
        finally:
            cdn.shutdown()


def test_a_device_takes_its_files_from_a_web_server_that_has_the_public_folder(tmp_path, monkeypatch):
    def refuse_packed(exchange):
        if exchange.is_packed:
            exchange.status, exchange.headers = 503, {"Retry-After": 60}

    with web_server(tmp_path / "home/blobs/public") as (url, asked):
        monkeypatch.setattr(servers, "location_of", lambda home: Location(home, files_url=url))
        with servers.serving(tmp_path) as server, proxying(server.url) as proxy:
            app = App(server, proxy.url, "digits", tmp_path)
            manifest = app.publish().info.manifest
            model = app.installed()
            [packed] = [each for each in proxy.exchanges if "/files/" in each.path]
            assert packed.is_packed
            assert len(packed.body) < manifest.size / 2
            assert f"/{manifest.sha256}" not in asked

            manifest, proxy.spoil = app.publish().info.manifest, refuse_packed
            result = model.update()
            assert (result.status, result.release, result.patched) == ("pending", 2, True)
            assert f"/{manifest.sha256}" in asked


@pytest.mark.parametrize(
    ("root", "path", "exposed"),
    [
        ("blobs/public", "", None),
        ("blobs/private", "", "/"),
        ("blobs", "/public", "/private/"),
        ("blobs", "", "/private/"),
        (".", "/blobs/public", "/blobs/private/"),
        (".", "/files/v1", "/blobs/private/"),
    ],
)
def test_verify_finds_a_cdn_that_has_the_private_files(tmp_path, root, path, exposed):
    Registry.open(tmp_path).close()
    with web_server(tmp_path / root) as (url, _):
        location = Location(tmp_path, files_url=url + path)
        with pytest.raises(ServerError, match=f"private files at {url}{exposed}:") if exposed else nullcontext():
            verify_registry(location)


def test_a_server_does_not_start_behind_a_cdn_that_has_the_private_files(tmp_path):
    with web_server(tmp_path / "blobs") as (url, _), pytest.raises(ServerError, match="anyone can read teachers"):
        running(Location(tmp_path, files_url=f"{url}/public")).__enter__()


def test_a_cdn_that_is_away_gets_a_warning(tmp_path):
    Registry.open(tmp_path).close()
    with socket.socket() as deaf, TestCase().assertLogs("shrinkship_registry.storage.cdn") as logged:
        deaf.bind(("127.0.0.1", 0))
        assert not verify_registry(Location(tmp_path, files_url=f"http://127.0.0.1:{deaf.getsockname()[1]}")).damage
    assert "cannot check that" in logged.output[0]


def test_a_buckets_prefix_is_looked_for_at_every_depth(tmp_path):
    places = private_places(Location(tmp_path, blobs="s3://bucket/team/models", files_url="https://cdn.example"))
    paths = ["", "private/", "team/models/private/", "models/private/"]
    assert places == [f"https://cdn.example/{path}" for path in paths]
