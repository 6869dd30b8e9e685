"""Whatever a file holds, its layout must tile it: the encoder relies on nothing else."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.delta.layout import read_layout
from shrinkship_registry.delta.planes import varint
from shrinkship_registry.delta.readers import READERS
from tests.delta.models import onnx_model, pte

MODELS = [pte(f"{kind}_old") for kind in ("int8", "int4", "fp16", "fp32", "tied")]
MODELS.append(onnx_model(*(np.arange(64).reshape(8, 8).astype(dtype) for dtype in ("i1", "f2", "f4", "i8"))))
EXTREMES = st.sampled_from([0, 1, 2**15, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]).map(struct.Struct("<I").pack)


def assert_tiled(data):
    layout, position = read_layout(data), 0
    for gap, tensor in zip(layout.gaps, layout.tensors, strict=False):
        assert position == gap.start <= gap.stop == tensor.offset < tensor.end <= len(data)
        assert tensor.size % tensor.width == 0 < tensor.rows
        position = tensor.end
    assert (layout.gaps[-1].start, layout.gaps[-1].stop) == (position, len(data))


def field(number, payload):
    return varint(number * 8 + 2) + varint(len(payload)) + payload


@pytest.mark.parametrize("model", MODELS, ids=range(len(MODELS)))
@settings(max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(0, 2**32), EXTREMES | st.binary(min_size=4, max_size=4)), max_size=5))
def test_edited_offsets_and_lengths_never_break_a_reader(model, edits):
    places, data = np.concatenate([np.array(gap, int) for gap in read_layout(model).gaps]), bytearray(model)
    for seed, word in edits:
        place = np.random.default_rng(seed).choice(places) // 2 * 2
        data[place : place + 4] = word
    assert_tiled(bytes(data))


@given(st.sampled_from([b"\x08\x09", b"\x08\x09\x3a", b"\x20\0\0\0ET12eh00"]), st.binary(max_size=200))
def test_a_file_that_only_opens_like_a_model_is_read(opening, rest):
    assert_tiled(opening + rest)


def test_each_reader_is_of_a_known_runtime_and_recognizes_only_its_files():
    assert READERS.keys() <= RUNTIMES.keys()
    found = [[name for name, reader in READERS.items() if reader.recognizes(model)] for model in MODELS]
    assert found == [["executorch"]] * 5 + [["onnxruntime"]]


def test_graphs_nested_without_end_are_plain_bytes(round_trip):
    graph = field(5, field(9, bytes(range(64))))
    assert read_layout(b"\x08\x09" + field(7, graph)).tensors
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    model = b"\x08\x09" + field(7, graph)
    assert not read_layout(model).tensors
    round_trip(None, model)


def test_thousands_of_tiny_tensors_are_still_paired(round_trip):
    tensors = np.random.default_rng(0).integers(-100, 100, (1500, 64), np.int8)
    old, new = (
        b"\x08\x09" + field(7, b"".join(field(5, field(9, row.tobytes())) for row in rows))
        for rows in (tensors, tensors + 1)
    )
    assert len(round_trip(old, new)) < len(new) / 100
