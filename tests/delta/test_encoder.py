import re
import subprocess
import sys
import zlib

import bsdiff4
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from shrinkship_registry.delta.layout import read_layout
from tests.delta.models import entropy, onnx_model, pte, with_new_codes

KINDS = ["int8", "int4", "fp16", "fp32", "tied"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def codes(rng, *shape):
    return rng.normal(0, 30, shape).round().clip(-127, 127).astype(np.int8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fine_tuned_pte_costs_less_than_with_bsdiff(round_trip, kind):
    old, new = pte(f"{kind}_old"), pte(f"{kind}_new")
    assert len(round_trip(old, new)) < len(bsdiff4.diff(old, new)) / 1.3


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_download_costs_less_than_with_deflate(round_trip, kind):
    assert len(round_trip(None, pte(f"{kind}_new"))) < 0.95 * len(zlib.compress(pte(f"{kind}_new"), 9))


@pytest.mark.parametrize("kind", KINDS)
def test_every_key_in_a_pte_is_stamped_and_not_sent(kind):
    model = pte(f"{kind}_new")
    keys = [match.start() for match in re.finditer(rb"[0-9a-f]{64}", model)]
    assert keys
    assert sorted(place for places in read_layout(model).stamps.values() for place in places) == keys


def test_the_reader_finds_the_weights_scales_and_biases_of_an_int8_pte():
    found = {
        (tensor.size, tensor.width, tensor.floating, tensor.rows) for tensor in read_layout(pte("int8_old")).tensors
    }
    assert found >= {(24 * 16 * 9, 1, False, 24), (24 * 4, 4, True, 24), (24 * 4, 4, False, 24)}


@pytest.mark.parametrize(("kind", "matrix_bytes"), [("tied", 128 * 64), ("int4", 128 * 32)])
def test_a_tied_matrix_is_paid_for_once(round_trip, kind, matrix_bytes):
    model = pte(f"{kind}_new")
    first, _ = (tensor for tensor in read_layout(model).tensors if (tensor.size, tensor.rows) == (matrix_bytes, 128))
    untied = model[: first.offset] + model[first.offset : first.end][::-1] + model[first.end :]
    assert len(round_trip(None, untied)) - len(round_trip(None, model)) > 0.8 * matrix_bytes


def test_the_change_to_a_tied_matrix_is_paid_for_once(round_trip, rng):
    old = codes(rng, 500, 64)
    new = old + rng.integers(-3, 4, old.shape, np.int8)
    assert len(round_trip(onnx_model(old, old), onnx_model(new, new))) < 1.05 * entropy(new - old) + 200


def test_a_layer_added_to_a_pte_or_removed_costs_about_itself(round_trip):
    assert len(round_trip(pte("int8_old"), pte("int8_deeper"))) < 1600
    assert len(round_trip(pte("int8_deeper"), pte("int8_old"))) < 1300


def test_layers_of_one_shape_are_paired_after_some_are_added_removed_and_moved(round_trip, rng):
    layers = [codes(rng, 64, 64) for _ in range(7)]
    tuned = [layers[index] + rng.integers(0, 2, (64, 64), np.int8) for index in (6, 0, 3, 2, 5)]
    assert len(round_trip(onnx_model(*layers[:6]), onnx_model(*tuned))) < 4096 + 4 * 4096 / 8 + 300


def test_a_grown_vocabulary_costs_only_its_new_rows(round_trip, rng):
    grown = codes(rng, 5100, 64)
    assert len(round_trip(onnx_model(grown[:5000]), onnx_model(grown))) < 100 * 64 + 200


def test_an_unrelated_variant_as_base_costs_no_more_than_a_full_download(round_trip):
    assert len(round_trip(pte("fp32_old"), pte("int8_new"))) < 1.02 * len(round_trip(None, pte("int8_new")))


@pytest.mark.parametrize("share", [0.002, 0.03, 0.15, 0.5])
def test_coarse_steps_cost_about_their_entropy(round_trip, rng, share):
    old = codes(rng, 1000, 600)
    steps = rng.choice([-64, -32, 32, 64], old.shape, p=[0.02, 0.48, 0.48, 0.02]) * (rng.random(old.shape) < share)
    patch = round_trip(onnx_model(old), onnx_model(old + steps.astype(np.int8)))
    assert len(patch) < 1.06 * entropy(steps) + 200


@pytest.mark.parametrize("step", [16, 32, 64, 100])
def test_weights_with_few_values_cost_about_their_entropy(round_trip, rng, step):
    weights = ((codes(rng, 300, 300) / step).round() * step).clip(-127, 127).astype(np.int8)
    assert len(round_trip(None, onnx_model(weights))) < 1.04 * entropy(weights) + 200


def test_one_changed_code_in_each_tensor_does_not_pay_for_new_keys(round_trip):
    old = pte("int8_old")
    new = with_new_codes(old, lambda values: values + 32 * (np.arange(len(values)) == 7))
    assert len(round_trip(old, new)) < 220


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 1), (np.float16, 1), (np.int8, 30), (ml_dtypes.int4, 2)])
def test_a_fine_tuned_onnx_file_costs_less_than_with_bsdiff(round_trip, rng, dtype, spread):
    weights = rng.normal(0, spread, (200, 200))
    tuned = weights + rng.normal(0, spread / 50, weights.shape)
    old, new = (onnx_model(values.clip(-3.5 * spread, 3.5 * spread).astype(dtype)) for values in (weights, tuned))
    assert len(round_trip(old, new)) < len(bsdiff4.diff(old, new))


def test_an_edited_vocabulary_is_matched_by_bytes(round_trip, rng):
    words = [rng.bytes(4).hex().encode() for _ in range(40_000)]
    edited = [*words[20_000:], b"a new word", *words[:9_000], *words[9_005:20_000]]
    assert len(round_trip(b"\n".join(words), b"\n".join(edited))) < 200


def test_long_runs_and_near_copies_are_matched(round_trip, rng):
    """These take bsdiff quadratic time."""
    part, zeros = rng.bytes(1 << 20), bytes(1 << 20)
    near = part[:-5] + b"other"
    assert len(round_trip(part + near, near + part)) < 200
    assert len(round_trip(b"x" + zeros + zeros, b"yy" + zeros + b"z" + zeros)) < 3000


def test_the_same_files_give_the_same_patch(round_trip):
    assert round_trip(pte("int4_old"), pte("int4_new")) == round_trip(pte("int4_old"), pte("int4_new"))


def test_the_encoder_needs_no_heavy_library():
    check = "import sys, shrinkship_registry.delta; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "executorch", "onnx", "sqlalchemy", "flask"} & set(loaded)


@given(st.lists(st.binary(max_size=60), min_size=1, max_size=6), st.data())
def test_any_bytes_round_trip(round_trip, parts, data):
    old, new = (b"".join(data.draw(st.lists(st.sampled_from(parts), max_size=30))) for _ in range(2))
    round_trip(old, new)


@given(st.sampled_from(["i1", "u1", "i2", "f2", "i4", "f4", "i8", "f8"]), st.data())
def test_any_tensors_round_trip(round_trip, dtype, data):
    tensors = st.lists(arrays(dtype, st.tuples(st.sampled_from([0, 1, 5, 40]), st.sampled_from([1, 33]))), max_size=4)
    round_trip(onnx_model(*data.draw(tensors)), onnx_model(*data.draw(tensors)))


@settings(max_examples=200)
@given(st.sampled_from([*KINDS, "onnx"]), st.integers(0, 2**32), st.integers(1, 40), st.booleans())
def test_a_damaged_model_still_round_trips(round_trip, kind, seed, count, cut):
    rng = np.random.default_rng(seed)
    model = onnx_model(*(codes(rng, 8, 8) for _ in range(9))) if kind == "onnx" else pte(f"{kind}_old")
    damaged = np.frombuffer(model, np.uint8).copy()
    damaged[rng.integers(min(len(model), 7000), size=count)] = rng.choice([0, 1, 4, 127, 128, 255], count)
    damaged = damaged[: rng.integers(len(model)) if cut else None].tobytes()
    round_trip(*((model, damaged) if seed % 2 else (damaged, model)))
