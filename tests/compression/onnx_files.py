"""Small ONNX files, as another tool might write them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def linear_file(path, weights, inputs=("x",), outputs=("y",), opset=17, ir=9, note="", **saving):
    """Each output is the inputs, joined in the order of their sorted names, times its own matrix of `weights`."""
    matrices = [np.asarray(each, "f") for each in (weights if isinstance(weights, list) else [weights])]
    nodes = [helper.make_node("Concat", sorted(inputs), ["joined"], axis=1, doc_string=note)]
    nodes += [helper.make_node("MatMul", ["joined", f"to_{name}"], [name]) for name in outputs]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info(name, 1, [1, len(matrices[0]) // len(inputs)]) for name in inputs],
        [helper.make_tensor_value_info(n, 1, [1, m.shape[1]]) for n, m in zip(outputs, matrices, strict=True)],
        [numpy_helper.from_array(m, f"to_{n}") for n, m in zip(outputs, matrices, strict=True)],
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=ir, opset_imports=[helper.make_opsetid("", opset)]), path, **saving)
    return path
