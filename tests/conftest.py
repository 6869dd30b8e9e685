import os
import time
from pathlib import Path

import hypothesis
import pytest

_TESTS = Path(__file__).parent
_DAY_S, _LONGEST_FILE_S = 24 * 3600, 300

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for _name in [name for name in os.environ if name.startswith("SHRINKSHIP_")]:  # they may name a real registry
    del os.environ[_name]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["embedded", "production"],
        default="embedded",
        help="production: use PostgreSQL and S3, and also collect tests/production and tests/deploy",
    )


def pytest_ignore_collect(collection_path, config):
    needs_services = collection_path in (_TESTS / "production", _TESTS / "deploy")
    return True if needs_services and config.getoption("backend") == "embedded" else None


@pytest.fixture(scope="session", autouse=True)
def _backend(request, tmp_path_factory):
    if request.config.getoption("backend") == "embedded":
        yield
        return
    from tests import backends, servers

    folder = tmp_path_factory.mktemp("backends")
    with backends.postgres(folder) as database, backends.seaweedfs(folder) as store:
        servers.BACKENDS[:] = database, store
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """So that no search resumes from an earlier run of the tests, and no bridge leaves a note in the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _within_one_day():
    """Servers close the open day at midnight UTC, so a file of tests that might cross it starts after it."""
    if (left_s := -time.time() % _DAY_S) < _LONGEST_FILE_S:
        time.sleep(left_s + 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tests.servers import serving

    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server
