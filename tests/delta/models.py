"""Model files for the codec's tests."""

import hashlib
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from shrinkship_registry.delta.layout import read_layout

FIXTURES = Path(__file__).parent / "fixtures"


def pte(name):
    return (FIXTURES / f"{name}.pte").read_bytes()


def onnx_model(*arrays):
    """The names change with the values, so that they are no help in pairing."""
    tensors = [numpy_helper.from_array(array, hashlib.sha1(array.tobytes()).hexdigest()[:8]) for array in arrays]
    return helper.make_model(helper.make_graph([], "weights", [], [], tensors)).SerializeToString()


def with_new_codes(model, change):
    """The `.pte` with its int8 tensors changed, and their keys changed to match, as an exporter would."""
    layout = read_layout(model)
    for tensor in layout.tensors:
        if tensor.width == 1:
            old = layout.of(tensor)
            new = change(old.view(np.int8)).astype(np.int8)
            model = model[: tensor.offset] + new.tobytes() + model[tensor.end :]
            model = model.replace(*(hashlib.sha256(codes).hexdigest().encode() for codes in (old, new)))
    return model


def entropy(values):
    """Order 0, in bytes."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ np.log2(counts.sum() / counts)) / 8
