"""Parts of very different sizes in one tensor, which one int8 range would reduce to the largest."""

import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.export.activations import int8_nodes
from tests.compression.specimens import Lambda, conv, error, run_file

PIXELS = 320


def int8(model, inputs):
    return ss.quantize(
        model, train=(tuple(inputs), torch.zeros(len(inputs[0]))), precision="int8", task=ss.Task()
    ).network


def detector():
    def forward(m, x):
        x = m.body(x)
        boxes, scores = (m.boxes(x) + 1) * PIXELS, (m.scores(x) * 4 - 2).sigmoid()
        joined, filled = torch.cat([boxes, scores], 1), x.new_empty(x.shape[0], 8, 4, 4)
        filled[:, :4], filled[:, 4:] = boxes, scores
        return (
            torch.cat([joined.flatten(2), joined[..., :2].flatten(2)], 2).mT,
            torch.stack([boxes, scores], 1).flatten(1, 2).movedim(1, -1),
            filled.movedim(1, -1),
            (m.both(x) * torch.tensor([PIXELS] * 4 + [1] * 4).view(8, 1, 1)).movedim(1, -1),
            m.inside(joined).movedim(1, -1),
            m.rows(torch.cat([boxes, scores], 2)).movedim(2, -1),
        )

    heads = {name: nn.Conv2d(8, width, 1) for name, width in {"boxes": 4, "scores": 4, "both": 8, "inside": 8}.items()}
    with torch.no_grad():  # as training leaves a layer that has a use for both parts
        heads["inside"].weight[:, :4] /= PIXELS
    return Lambda(forward, body=conv(3, 8), rows=nn.Conv2d(4, 4, 1), **heads).eval()


@pytest.mark.parametrize("suffix", [".pte", ".onnx"])
def test_scores_survive_beside_boxes_wherever_they_are_joined(tmp_path, suffix):
    model, x = detector(), torch.randn(136, 3, 4, 4)
    student = ss.quantize(model, train=x[8:], precision="int8", task=ss.Task())
    for got, wanted in zip(run_file(ss.export(student, tmp_path / f"model{suffix}"), x[:8]), model(x[:8]), strict=True):
        assert max(error(got[..., :4], wanted[..., :4]), error(got[..., 4:], wanted[..., 4:])) < 0.06


def test_a_layer_that_reads_boxes_and_scores_as_channels_stays_int8():
    x = torch.randn(64, 3, 4, 4)
    network = int8(detector(), [x])
    left = {layer.args["weight"] for layer in network.layers if layer.name not in int8_nodes(network, [x])}
    assert left == {"p_model_both_weight", "p_model_rows_weight"}


def test_an_even_join_between_layers_stays_int8():
    layers = {"left": conv(3, 8), "right": conv(3, 8), "mix": conv(16, 8)}
    model, x = Lambda(lambda m, x: m.mix(torch.cat([m.left(x), m.right(x)], 1)), **layers), torch.randn(16, 3, 4, 4)
    network = int8(model, [x])
    assert int8_nodes(network, [x]) == {node.name for node in network.nodes}


def test_a_mask_stays_float_though_no_calibration_row_is_masked():
    def forward(m, x, hidden):
        return m.head(nn.functional.max_pool1d(m.layer(x) + hidden[:, None] * -1e9, 6).flatten(1))

    inputs = [torch.randn(16, 3, 6), torch.zeros(16, 6)]
    network = int8(Lambda(forward, layer=nn.Conv1d(3, 8, 1), head=nn.Linear(8, 2)), inputs)
    assert int8_nodes(network, inputs) == {layer.name for layer in network.layers}
