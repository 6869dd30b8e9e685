"""Text that breaks a rule is refused in words."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_bridge.protocol.basics import NAME_RULE


def test_a_chip_with_a_space_is_refused_with_an_example(server):
    arguments = ["latency", "digits", "--chip", "SM 8550"]
    output = (
        CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token}).invoke(main, arguments).output
    )
    assert "Expected a chip's name such as sm8550" in output
    assert "regex" not in output


def test_the_server_says_what_a_tokens_name_may_hold(server):
    with pytest.raises(ShrinkshipError, match=re.escape(f"Expected {NAME_RULE} - at `$.name`")):
        server.client.create_token("data team", "analyst")


def test_a_query_is_refused_in_words(server):
    with pytest.raises(InputError, match=re.escape(NAME_RULE)):
        server.client.audit("my model")


def test_every_pattern_has_its_words():
    folders = ("server", "model_registry", "sdk_python", "mobile_bridge/python")
    sources = [path for each in folders for path in (Path(__file__).parents[2] / each).rglob("*.py")]
    assert [path.name for path in sources if re.search(r"Meta\(.*pattern=", path.read_text())] == ["basics.py"]
