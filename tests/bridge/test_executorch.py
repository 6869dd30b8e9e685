"""Real .pte files, from the server to `run`."""

import gc

import numpy as np
import pytest

from shrinkship_bridge import InputError
from tests.bridge.pte import CONTRACTS, pte_family

EXECUTORCH = {"runtimes": [{"name": "executorch", "version": "1.6", "backends": ["xnnpack"]}]}
IMAGE = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 1, 8, 8)
IN_AN_APP = """
import sys
import numpy as np
from shrinkship_bridge import InputError
model = Bridge.from_config("device.json", "own").model(%r)
print(model.update().status, model.run(np.array([[1, 2, 3, 127]]))[0].shape, "torch" in sys.modules)
for bad in ([[1, 2, 3, 128]], [[-1, 2, 3, 4]], np.array([[2**63, 0, 0, 0]], "uint64"), [[1.5, 2, 3, 4]]):
    try:
        model.run(bad)
    except InputError:
        print("refused")
"""


def ship(app, kind, version="old"):
    app.contract = CONTRACTS[kind]
    app.server.ship(app.name, pte_family(kind, version))


def test_a_pte_file_arrives_by_patch_and_runs(app):
    ship(app, "int8")
    model = app.installed(profile=EXECUTORCH)
    [old] = model.run(IMAGE)
    ship(app, "int8", "new")
    assert model.update().patched
    assert (model.reload(), model.release) == (True, 2)
    assert not np.array_equal(model.run(IMAGE)[0], old)


def test_a_transposed_or_channels_last_array_gives_the_output_of_a_contiguous_copy(app):
    ship(app, "int8")
    model = app.installed(profile=EXECUTORCH)
    for view in (IMAGE.swapaxes(2, 3), IMAGE.reshape(1, 8, 8, 1).transpose(0, 3, 1, 2), IMAGE[..., ::-1]):
        assert np.array_equal(model.run(view)[0], model.run(view.copy())[0])


def test_output_a_is_unchanged_after_input_b_and_after_the_model_is_closed(app):
    ship(app, "int8")
    model = app.installed(profile=EXECUTORCH)
    [first] = model.run(IMAGE)
    kept = first.copy()
    assert not np.array_equal(model.run(1 - IMAGE)[0], kept)
    model.reload()
    gc.collect()
    model.run(-IMAGE)
    assert np.array_equal(first, kept)


def test_batch_three_names_the_expected_shape_and_float64_works(app):
    ship(app, "int8")
    model = app.installed(profile=EXECUTORCH)
    for bad in (IMAGE.repeat(3, axis=0), [[1], [2, 3]], None):
        with pytest.raises(InputError, match=r"float32\[1, 1, 8, 8\]"):
            model.run(bad)
    assert np.array_equal(model.run(IMAGE.astype("float64"))[0], model.run(IMAGE)[0])


def test_a_token_id_outside_the_vocabulary_is_an_error_and_not_a_dead_process(app):
    ship(app, "tied")
    app.config()
    process = app.in_new_process(after=IN_AN_APP % app.name)
    assert process.stdout.splitlines() == ["activated (1, 128) False"] + ["refused"] * 4, process.stderr


def test_a_runtime_that_is_installed_but_broken_says_why(app):
    ship(app, "int8")
    app.config()
    (app.folder / "executorch.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object file')")
    process = app.in_new_process(after=f"print(Bridge.from_config('device.json', 'own').model({app.name!r}).update())")
    assert "executorch cannot be imported: libcudart.so.13" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ({"runtimes": [{"name": "executorch", "version": "1.5", "backends": ["xnnpack"]}]}, "1.6 or newer"),
        ({"runtimes": [{"name": "executorch", "version": "1.6"}]}, "xnnpack backend"),
        (EXECUTORCH | {"abi": "armeabi-v7a"}, "not built for armeabi-v7a"),
    ],
)
def test_an_older_runtime_or_a_missing_backend_is_never_offered_the_file(app, proxy, profile, reason):
    ship(app, "int8")
    result = app.open(profile=profile).update()
    assert (result.status, len(proxy.exchanges)) == ("unavailable", 1)
    assert reason in result.rejected["small"]
