"""Writes what the tests of the engines, tensors and probe compare with: engine_files.py FOLDER."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from shrinkship.coverage.play_export import os_of
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.runtimes.sample import sample_inputs
from shrinkship_bridge.runtimes.speed import _PROBE

folder = Path(sys.argv[1])
rng = np.random.default_rng(0)


def write(name, nodes, inputs, outputs, weights=None):
    def described(values):
        return [helper.make_tensor_value_info(key, *value) for key, value in values.items()]

    constants = [numpy_helper.from_array(value, key) for key, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, name, described(inputs), described(outputs), constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    (folder / f"{name}.onnx").write_bytes(model.SerializeToString())


for dtype in ("float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    write(dtype, [helper.make_node("Identity", ["x"], ["y"])], {"x": (code, None)}, {"y": (code, None)})

floats, wide = (TensorProto.FLOAT, None), TensorProto.DOUBLE
write("widen", [helper.make_node("Cast", ["x"], ["y"], to=wide)], {"x": floats}, {"y": (wide, None)})
nodes = [helper.make_node("Sub", ["z", "a"], ["minus"]), helper.make_node("Add", ["z", "a"], ["both"])]
write("two", nodes, {"z": floats, "a": floats}, {"minus": floats, "both": floats})
nodes = [helper.make_node("Gather", ["table", "ids"], ["rows"]), helper.make_node("Softmax", ["rows"], ["y"])]
write("lookup", nodes, {"ids": (TensorProto.INT64, None)}, {"y": floats}, {"table": rng.standard_normal((9, 5), "f")})
onnxruntime.InferenceSession(folder / "lookup.onnx").run(None, {"ids": np.array([8, 0, 3])})[0].tofile(
    folder / "lookup"
)

# Every float16, the points halfway between neighbours, where rounding is closest, and those just beside them.
halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(float)
middles = np.append((halves[:-2] + halves[1:-1]) / 2, [65520, 1e300, 1e-300])
doubles = np.concatenate([halves, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
doubles = np.concatenate([doubles, -doubles])
with np.errstate(over="ignore"):
    doubles.tofile(folder / "doubles")
    doubles.astype(np.float16).tofile(folder / "halves")
    doubles.astype(np.float16).astype(np.float32).tofile(folder / "widened")

sample_inputs(Contract((_PROBE,), ()), seed=0)[0].tofile(folder / "probe")
(folder / "systems").write_text(" ".join(map(os_of, range(24, 40))))
