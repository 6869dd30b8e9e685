import itertools

import pytest

from tests.bridge.app import App
from tests.servers import serving

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def app(server, tmp_path):
    """An app whose model has release 1 stable in every tier."""
    app = App(server, server.url, f"model-{next(_NUMBERS)}", tmp_path)
    app.publish()
    return app
