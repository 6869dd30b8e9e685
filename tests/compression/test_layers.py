"""Every common layer is captured, pruned and trained, and some of each kind are run in both runtimes.

`python -m benchmarks.operators` takes all of them through the exporters.
"""

import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.export.module import ExportModule
from shrinkship.compression.export.rewrites.substitutes import FOR_EXECUTORCH, FOR_ONNX
from shrinkship.compression.graph.network import Network
from tests.compression.layers import LAYERS, build
from tests.compression.specimens import Lambda, error, run_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's own, about these layers' speed
NAMES, TOGETHER, ROWS = list(LAYERS), 11, 16
MASKS = ("lowest_added", "filled_with_minus_infinity", "masked_maximum", "spectrogram")
REWRITTEN = ("max_channels", "AdaptiveMaxPool2d_uneven", "masked_update", "shared_conv", "MaxPool3d", "filtered")
NEXT_TO_INT8 = ("LocalResponseNorm", "ZeroPad2d", "clamps", "ConvTranspose1d", "shared_linear", "shared_conv1d")


def side_by_side(names, rows):
    """One model with an input and an output for each layer, since most of a small capture's time is fixed."""
    models, shapes = zip(*map(build, names), strict=True)
    model = Lambda(lambda m, *xs: [each(x) for each, x in zip(m.all, xs, strict=True)], all=nn.ModuleList(models))
    inputs = tuple(torch.randn(rows, *shape) for shape in shapes)
    return model, inputs, {"train": (inputs, torch.zeros(rows)), "task": ss.Task()}


def names_over_limit(limit, names, got, expected):
    return {name: each for name, each in zip(names, map(error, got, expected), strict=True) if not each <= limit}


@pytest.mark.parametrize("start", range(0, len(NAMES), TOGETHER), ids=NAMES.__getitem__)
@torch.no_grad()
def test_layers_are_captured_rewritten_pruned_and_trained(start, tmp_path):
    names = NAMES[start : start + TOGETHER]
    model, inputs, options = side_by_side(names, ROWS)
    student, row = ss.quantize(model, precision="fp32", **options), [each[:1] for each in inputs]
    expected = model(*inputs)
    assert not names_over_limit(1e-3, names, student(*row), [each[:1] for each in expected])
    for substitutes in (FOR_EXECUTORCH, FOR_ONNX):
        assert not names_over_limit(1e-3, names, ExportModule(student.network, substitutes)(*inputs), expected)
    pruned = ss.prune(student, amount=0.25, epochs=2, **options)
    assert pruned.weight_count <= student.weight_count
    pruned.network.save(tmp_path / "state")
    assert not names_over_limit(0.9, names, Network.load(tmp_path / "state")(*inputs), expected)


@pytest.mark.parametrize(
    ("names", "precision", "suffix", "limit"),
    [
        (REWRITTEN, "fp32", ".pte", 1e-4),
        (REWRITTEN + MASKS, "int8", ".onnx", 0.05),
        (NEXT_TO_INT8 + MASKS[:1], "int8", ".pte", 0.05),
        (MASKS, "fp16", ".pte", 0.01),
    ],
    ids=["rewritten", "onnx", "next to int8", "masks in fp16"],
)
@torch.no_grad()
def test_files_follow_the_layers(tmp_path, names, precision, suffix, limit):
    model, inputs, options = side_by_side(names, 64)
    path = ss.export(ss.quantize(model, precision=precision, **options), tmp_path / f"model{suffix}")
    rows = [each[:8] for each in inputs]
    assert not names_over_limit(limit, names, run_file(path, *rows), model(*rows))
