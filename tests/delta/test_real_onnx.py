"""Files as ONNX Runtime's own tools write them."""

import hdiffpatch
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from shrinkship_registry.delta.layout import read_layout

WIDTH = 128


def network(layers):
    """Nodes and weights are numbered in order, so an added or removed layer renames all after it."""
    nodes, weights = [], []
    for index, layer in enumerate(layers):
        weights.append(numpy_helper.from_array(layer, f"w{index}"))
        nodes.append(helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"h{index}"], f"layer{index}"))
        nodes.append(helper.make_node("Tanh", [f"h{index}"], [f"x{index + 1}"], f"tanh{index}"))
    first = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, layers[0].shape[0]])
    last = helper.make_tensor_value_info(f"x{len(layers)}", TensorProto.FLOAT, [1, layers[-1].shape[1]])
    graph = helper.make_graph(nodes, "network", [first], [last], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


class Rows(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(np.random.default_rng(0).standard_normal((4, 1, WIDTH), "f"))

    def get_next(self):
        return next(({"x0": row} for row in self.rows), None)


def static_int8(model, path):
    quantization.quantize_static(model, path, Rows(), per_channel=True, reduce_range=True)


def dynamic_int8(model, path):
    quantization.quantize_dynamic(model, path, per_channel=True)


def static_int4(model, path):
    quantization.quantize_static(model, path, Rows(), per_channel=True, weight_type=quantization.QuantType.QInt4)


def blockwise_int4(model, path):
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def fp16(model, path):
    onnx.save(convert_float_to_float16(model), path)


@pytest.fixture(params=[static_int8, dynamic_int8, static_int4, blockwise_int4, fp16, onnx.save])
def export(request, tmp_path):
    def run(layers):
        request.param(network(layers), tmp_path / "model.onnx")
        return (tmp_path / "model.onnx").read_bytes()

    return run


@pytest.fixture
def layers():
    return list(np.random.default_rng(1).standard_normal((5, WIDTH, WIDTH), "f") / 11)


def tuned(layers):
    """Every weight moves a little, and so does every channel's scale."""
    rng = np.random.default_rng(2)
    return [
        layer * (1 + 0.005 * rng.standard_normal(WIDTH, "f")) + 0.001 * rng.standard_normal(layer.shape, "f")
        for layer in layers
    ]


def test_the_reader_finds_all_the_weights(export, layers):
    model = export(layers)
    stored = [tensor.raw_data for tensor in onnx.load_from_string(model).graph.initializer]
    layout = read_layout(model)
    assert {data for data in stored if len(data) >= 32} <= {layout.of(tensor).tobytes() for tensor in layout.tensors}
    assert sum(tensor.size for tensor in layout.tensors) > 0.85 * len(model)


def test_a_fine_tune_costs_less_than_with_hdiffpatch_or_in_full(round_trip, export, layers):
    old, new = export(layers), export(tuned(layers))
    assert len(round_trip(old, new)) < min(len(hdiffpatch.diff(old, new, "lzma2")), len(round_trip(None, new)))


def test_a_removed_layer_costs_nothing_and_an_added_one_only_itself(round_trip, export, layers):
    deep, shallow = export(layers), export(tuned(layers)[:1] + tuned(layers)[2:])
    same_depth = len(round_trip(deep, export(tuned(layers))))
    assert len(round_trip(deep, shallow)) < 0.85 * same_depth + 300
    assert len(round_trip(shallow, deep)) < 0.85 * same_depth + len(round_trip(None, deep)) / 5 + 300


def test_a_narrower_variant_as_base_gives_the_layers_that_it_shares(round_trip, export, layers):
    narrow, wide = export([*layers[:3], layers[3][:, :48], layers[4][:48]]), export(layers)
    assert len(round_trip(narrow, wide)) < 0.45 * len(round_trip(None, wide))


def test_a_damaged_file_still_round_trips(round_trip, export, layers):
    """The damage falls between the tensors, where the reader looks."""
    model, rng = export(layers[:2]), np.random.default_rng(3)
    places = [place for gap in read_layout(model).gaps for place in gap]
    for _ in range(8):
        damaged = np.frombuffer(model, np.uint8).copy()
        damaged[rng.choice(places, 3)] = rng.integers(256, size=3)
        round_trip(model, damaged.tobytes())
