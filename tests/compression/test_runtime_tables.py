"""A runtime needs a row in each of three tables, and one that is in none is refused."""

import pytest

from shrinkship.compression.export import EXPORTERS
from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.runtimes import RUNTIMES


def test_every_runtime_has_an_engine_and_an_exporter_and_an_unknown_one_is_an_error(tmp_path):
    assert RUNTIMES.keys() == runtimes.ENGINES.keys() == EXPORTERS.keys()
    with pytest.raises(EngineError, match="no runtime 'abacus'"):
        runtimes.load("abacus", tmp_path / "model")
    with pytest.raises(EngineError, match="no runtime 'abacus'"):
        runtimes.start("abacus")
