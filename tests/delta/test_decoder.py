import json
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from shrinkship.cli import main
from shrinkship_bridge.errors import PatchError
from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.delta import make_patch
from tests.delta.make_vectors import FOLDER, assemble, good
from tests.delta.models import FIXTURES, onnx_model

VECTORS = json.loads((FOLDER / "vectors.json").read_text())
BASE, UPDATE = FOLDER / "model.base", FOLDER / "model-update.patch"


@pytest.mark.parametrize("vector", VECTORS["good"], ids=lambda vector: vector["patch"])
def test_a_good_vector_gives_its_target(tmp_path, vector):
    expected = File(vector["sha256"], vector["size"])
    base = vector["base"] and FOLDER / vector["base"]
    assert apply_patch(base, FOLDER / vector["patch"], tmp_path / "out", expected) == expected
    assert File.of(tmp_path / "out") == expected


@pytest.mark.parametrize("vector", VECTORS["bad"], ids=lambda vector: vector["patch"])
def test_a_bad_vector_is_refused_and_the_old_output_stays(tmp_path, vector):
    out = tmp_path / "out"
    out.write_bytes(b"precious")
    with pytest.raises(PatchError, match=vector["error"]):
        apply_patch(FOLDER / vector["base"], FOLDER / vector["patch"], out)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == b"precious"


def test_a_patch_for_an_unexpected_target_is_refused_before_any_writing(tmp_path):
    with pytest.raises(PatchError, match="expected"):
        apply_patch(BASE, UPDATE, tmp_path / "no such folder" / "out", File.of(BASE))


def test_a_missing_base_is_named(tmp_path):
    with pytest.raises(PatchError, match=r"cannot read .*gone"):
        apply_patch(tmp_path / "gone", UPDATE, tmp_path / "out")


def test_a_target_larger_than_the_disk_is_refused(tmp_path):
    (tmp_path / "patch").write_bytes(assemble(b"", [], base=b"", size=2**49 - 1))
    with pytest.raises(PatchError, match="disk"):
        apply_patch(None, tmp_path / "patch", tmp_path / "out")


def apply_or_refuse(base, patch, folder, target):
    (folder / "patch").write_bytes(patch)
    try:
        apply_patch(base, folder / "patch", folder / "out")
    except PatchError:
        assert [path.name for path in folder.iterdir()] == ["patch"]
    else:
        assert (folder / "out").read_bytes() == target
        (folder / "out").unlink()


def test_a_flipped_bit_in_any_byte_never_gives_a_wrong_file(tmp_path):
    patch, target = UPDATE.read_bytes(), (FIXTURES / "int4_new.pte").read_bytes()
    for index, byte in enumerate(patch):
        apply_or_refuse(BASE, patch[:index] + bytes([byte ^ 1 << index % 8]) + patch[index + 1 :], tmp_path, target)


@settings(max_examples=1000)
@given(st.sampled_from(list(good())), st.lists(st.tuples(st.integers(0, 40), st.binary(max_size=3)), max_size=3))
def test_edited_instructions_never_give_a_wrong_file(tmp_path_factory, vector, edits):
    _, target, control, *lanes = vector
    control = bytearray(control)
    for index, replacement in edits:
        index %= len(control) + 1
        control[index : index + 1] = replacement
    folder = tmp_path_factory.getbasetemp() / "edited"
    folder.mkdir(exist_ok=True)
    apply_or_refuse(FOLDER / "counting.base", assemble(target, control, *lanes), folder, target)


def test_memory_stays_far_below_the_size_of_the_model(tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.integers(-127, 128, (4000, 4000), np.int8)
    old, new, patch = tmp_path / "old", tmp_path / "new", tmp_path / "patch"
    old.write_bytes(onnx_model(weights))
    new.write_bytes(onnx_model(weights + rng.integers(-9, 10, weights.shape, np.int8)))
    assert make_patch(old, new, patch).size > 8_000_000
    tracemalloc.start()
    try:
        apply_patch(old, patch, tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def delta(*arguments):
    return CliRunner().invoke(main, ["delta", *map(str, arguments)])


def test_the_commands_update_a_file_in_place(tmp_path):
    model, new, patch = tmp_path / "model.pte", FIXTURES / "int4_new.pte", tmp_path / "patch"
    model.write_bytes(BASE.read_bytes())
    assert delta("make", model, new, "-o", patch).exit_code == 0
    assert delta("apply", model, patch, "-o", model).exit_code == 0
    assert model.read_bytes() == new.read_bytes()
    again = delta("apply", model, patch, "-o", model)
    assert again.exit_code != 0
    assert "another base" in again.output


def test_make_does_not_overwrite_a_model_with_the_patch(tmp_path):
    model = tmp_path / "model.pte"
    model.write_bytes(b"weights")
    assert "overwrite" in delta("make", model, BASE, "-o", model).output
    assert model.read_bytes() == b"weights"


@pytest.mark.parametrize("command", ["make", "apply"])
def test_a_missing_output_folder_is_made(tmp_path, command):
    assert delta(command, BASE, UPDATE, "-o", tmp_path / "new" / "out").exit_code == 0
    assert (tmp_path / "new" / "out").is_file()
