import itertools

import pytest

from tests.bridge.app import App
from tests.bridge.proxy import proxying
from tests.servers import serving

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def proxy(server):
    with proxying(server.url) as proxy:
        yield proxy


@pytest.fixture
def app(server, proxy, tmp_path):
    return App(server, proxy.url, f"model-{next(_NUMBERS)}", tmp_path)
