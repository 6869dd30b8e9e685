import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from shrinkship_registry.location import Location
from tests import servers
from tests.bridge.app import App


def test_a_device_takes_its_files_from_a_web_server_that_has_the_public_folder(tmp_path, monkeypatch):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "home/blobs/public")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as cdn:
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        location = Location(tmp_path / "home", files_url=f"http://127.0.0.1:{cdn.server_port}")
        monkeypatch.setattr(servers, "location_of", lambda _: location)
        try:
            with servers.serving(tmp_path) as server:
                app = App(server, server.url, "digits", tmp_path)
                app.publish()
                assert app.installed().release == 1
                assert f"/{server.client.release('digits', 1).manifest.sha256}" in asked
        finally:
            cdn.shutdown()
