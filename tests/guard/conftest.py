import pytest

from tests.families import make_family
from tests.servers import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def model(server, tmp_path, request):
    """A model whose release 1 is stable, and whose release 2 is published."""
    name = request.node.name.removeprefix("test_")[:60]
    server.ship(name, make_family(tmp_path / "files"))
    server.publish(name, make_family(tmp_path / "files", version=2))
    return name
