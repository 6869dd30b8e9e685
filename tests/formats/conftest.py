import json
import shutil

import pytest

from tests.formats.released import VERSIONS


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def old(request, tmp_path):
    """A copy of what a released version wrote."""
    return shutil.copytree(request.param, tmp_path / "old")


@pytest.fixture
def expected(old):
    return json.loads((old / "expected.json").read_bytes())
