"""A saved family, as a released version left it."""

import json

import pytest
import safetensors
import safetensors.torch

import shrinkship as ss
from shrinkship.compression.graph.network import Network
from shrinkship_bridge import FormatError
from tests.formats.released import contents
from tests.formats.training import RECIPE, rows_of, untrained_teacher


def test_an_update_starts_from_its_training_state(old, expected):
    family, teacher = ss.Family.load(old / "family"), untrained_teacher()
    teacher.load_state_dict(safetensors.torch.load_file(family.paths[family.record.teacher.weights.sha256]))
    rows = rows_of(teacher)
    update = ss.compress(teacher, train=rows, val=rows, previous=family, **RECIPE)
    [shipped], [renewed] = family.record.variants, update.record.variants
    assert update.record.parent == expected["family"]
    assert update.contract.hash == family.contract.hash
    assert renewed.previous == shipped.signed.file.sha256
    assert renewed.signed.metric == pytest.approx(shipped.signed.metric, abs=0.02)


def test_a_newer_one_is_neither_loaded_nor_saved_over(old):
    family, record = ss.Family.load(old / "family"), old / "family/family.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"format": 2}))
    before = contents(old)
    for call in (ss.Family.load, family.save):
        with pytest.raises(FormatError, match="has format 2"):
            call(old / "family")
    assert contents(old) == before


def test_newer_training_state_is_refused(old):
    family = ss.Family.load(old / "family")
    path = family.paths[family.record.variants[0].state.sha256]
    with safetensors.safe_open(path, "pt") as file:
        network = json.loads(file.metadata()["network"]) | {"format": 2}
    safetensors.torch.save_file(safetensors.torch.load_file(path), old / "newer", {"network": json.dumps(network)})
    with pytest.raises(FormatError, match="newer Shrinkship"):
        Network.load(old / "newer")
