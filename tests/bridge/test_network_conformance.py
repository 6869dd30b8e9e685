"""The cases in mobile_bridge/conformance/network, which every bridge must pass."""

import base64
import json
from pathlib import Path

import msgspec
import pytest

from shrinkship_bridge.errors import FormatError
from shrinkship_bridge.protocol.packed import unpack
from shrinkship_bridge.rules.fetched import Fetched
from shrinkship_bridge.rules.journal import Journal, with_unsent
from shrinkship_bridge.update.send_reports import may_send_again

FILES = sorted((Path(__file__).parents[2] / "mobile_bridge/conformance/network").glob("*.json"))
CASES = {
    f"{path.stem}: {case['name']}": (path.stem, case)
    for path in FILES
    for case in json.loads(path.read_bytes())["cases"]
}


def after_put_back(journal, unsent):
    after = with_unsent(msgspec.convert(journal, Journal), msgspec.convert(unsent, Journal))
    return {
        "trials": [each.release for each in after.trials],
        "usage": [[each.subject.variant, each.day, each.times_ms.count] for each in after.usage],
        "reported_day": after.reported_day,
    }


def reported(downloads):
    fetched = Fetched()
    for each in downloads:
        fetched = fetched.after(**each)
    return fetched.reported


def unpacked(packed, held, size):
    try:
        return unpack(base64.b64decode(packed), held.encode(), size).decode()
    except FormatError:
        return {"error": "format"}


ANSWERS = {"resends": may_send_again, "unsent": after_put_back, "fetched": reported, "packed": unpacked}


@pytest.mark.parametrize(("kind", "case"), CASES.values(), ids=CASES)
def test_case(kind, case):
    assert ANSWERS[kind](**case["given"]) == case["expect"]
