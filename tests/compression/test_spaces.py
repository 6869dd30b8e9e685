"""An update asks the app's consent exactly when its stored vectors would stop matching."""

import numpy as np
import pytest
import torch

import shrinkship as ss
from shrinkship_bridge import Bridge
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import File
from tests.compression.onnx_files import linear_file

RANDOM = np.random.default_rng(0)
PEOPLE = torch.arange(60).repeat(5)
VAL = torch.tensor(RANDOM.normal(size=(60, 16))[PEOPLE] + 0.2 * RANDOM.normal(size=(300, 16))).float(), PEOPLE
WEIGHTS, OTHER = RANDOM.normal(size=(2, 16, 16))


class Retrieval(ss.Task):
    def metric(self, outputs, labels):
        nearest = torch.cdist(outputs, outputs).fill_diagonal_(torch.inf).argmin(1)
        return (labels[nearest] == labels).float().mean()


def imported(path, weights, task, previous=None, **options):
    return ss.Family.from_files([linear_file(path, weights, **options)], val=VAL, task=task, previous=previous)


def signed(family):
    return family.record.variants[0].signed


@pytest.mark.parametrize("task", [Retrieval(), ss.Verification()], ids=["own", "faces"])
def test_only_a_model_with_other_vectors_needs_consent(server, tmp_path, task):
    name = type(task).__name__
    family = imported(tmp_path / "1.onnx", WEIGHTS, task)
    server.ship(name, family)
    model = Bridge.from_config(server.device_json(tmp_path / "device.json", name), tmp_path).model(name)
    model.update()
    space = model.space
    for opset in (18, 19):  # each is another file, and knows only the one before it
        family = imported(tmp_path / f"{opset}.onnx", WEIGHTS, task, family, opset=opset)
        release = server.ship(name, family)
        assert model.update().status == "pending"
        model.reload()
        assert (model.release, model.space) == (release, space)
    server.ship(name, imported(tmp_path / "other.onnx", OTHER, task, family))
    assert model.update().status == "needs_consent"


def test_small_steps_add_up_to_another_space(tmp_path):
    family, spaces = None, []
    for step in range(3):
        family = imported(tmp_path / f"{step}.onnx", WEIGHTS + 0.03 * step * OTHER, Retrieval(), family)
        spaces.append(signed(family).space)
    assert spaces[0] == spaces[1] != spaces[2]


def test_a_face_model_that_moved_a_little_gets_a_threshold_for_the_old_templates(tmp_path):
    old = imported(tmp_path / "old.onnx", WEIGHTS, ss.Verification(), note="built on Monday")
    new = signed(imported(tmp_path / "new.onnx", WEIGHTS + 0.03 * OTHER, ss.Verification(), old))
    assert new.space != signed(old).space
    assert new.cross_thresholds == {signed(old).space: pytest.approx(new.threshold, abs=0.02)}
    # 0.1.0 named a space after the file as it was given.
    assert signed(old).cross_thresholds == {File.of(tmp_path / "old.onnx").sha256[:16]: signed(old).threshold}


def test_a_classifier_has_no_space(tmp_path):
    val = VAL[0], torch.tensor((VAL[0].numpy() @ WEIGHTS).argmax(1))
    assert signed(ss.Family.from_files([linear_file(tmp_path / "m.onnx", WEIGHTS)], val=val)).space is None


def test_other_vectors_cannot_follow_a_family_that_has_no_space(tmp_path):
    """0.1.0 gave none to an embedder with its own task, and its apps would take any update without asking."""
    shipped = imported(tmp_path / "old.onnx", WEIGHTS, type("Spaceless", (Retrieval,), {"embeddings": ()})())
    assert signed(imported(tmp_path / "same.onnx", WEIGHTS, Retrieval(), shipped)).space
    with pytest.raises(InputError, match="has no embedding space"):
        imported(tmp_path / "new.onnx", OTHER, Retrieval(), shipped)
