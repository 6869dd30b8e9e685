"""Parts of real models that go wrong only together: masks, grouped heads, epsilons, raw inputs and full tables."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.export.executorch.xnnpack import for_xnnpack
from shrinkship.compression.export.module import ExportModule
from shrinkship.compression.export.rewrites.substitutes import FOR_EXECUTORCH
from shrinkship.compression.techniques.pruning import prune_share
from shrinkship.compression.training.loop import trainable
from tests.compression.specimens import Lambda, error, run_file


def attend(m, x, mask=None, **options):
    heads = m.layer(x).unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, mask, **options)


def left_padded(m, x):
    causal = torch.ones(6, 6, dtype=torch.bool).tril()
    keep = causal & (x[:, None, None, :, 0] > 0)
    added = (torch.where(keep, 0.0, hidden) for hidden in (-math.inf, torch.finfo().min))
    return [attend(m, x, mask) for mask in (keep, causal.tril(-1), *added)]


@pytest.mark.parametrize("suffix", [".pte", ".onnx"])
def test_fully_masked_rows_give_what_pytorch_gives(tmp_path, suffix):
    model, x = Lambda(left_padded, layer=nn.Linear(3, 8)), torch.randn(8, 6, 3)
    x[:4, :2, 0] = -1
    path = ss.export(model, tmp_path / f"model{suffix}", example_inputs=x[:1])
    assert max(map(error, run_file(path, x), model(x))) < 1e-5


def test_attention_that_hides_no_row_gets_no_guard():
    def run(m, x):
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        return attend(m, x), attend(m, x, is_causal=True), attend(m, x, causal), attend(m, x, causal.float().log())

    x = torch.randn(4, 6, 3)
    graph = for_xnnpack(capture(Lambda(run, layer=nn.Linear(3, 8)), [x]), [x[:1]], dynamic=False)
    assert [node.kind for node in graph.nodes].count("mul") == 4  # the scale of each query


def test_a_key_head_is_pruned_with_its_group_of_query_heads():
    def run(m, x):
        parts = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (m.query, m.key, m.value))
        return m.out(F.scaled_dot_product_attention(*parts, enable_gqa=True).transpose(1, 2).flatten(2))

    model = Lambda(run, query=nn.Linear(6, 32), key=nn.Linear(6, 16), value=nn.Linear(6, 16), out=nn.Linear(32, 3))
    for weight in (model.query.weight[8:16], model.key.weight[4:8], model.value.weight[4:8], model.out.weight[:, 8:16]):
        weight.detach().mul_(1e-5)
    x = torch.randn(16, 5, 6)
    pruned = prune_share(capture(model, [x]), [x], 0.25)
    assert sorted(map(len, pruned.weights.values())) == [3, 12, 12, 24]
    assert error(pruned(x), model(x)) < 1e-3


def test_a_convolution_with_a_group_for_each_row_is_left_whole():
    def run(m, x):
        y = m.second(m.first(x).relu())
        matches = F.conv2d(y.flatten(0, 1)[None], y[..., :2, :2].flatten(0, 1)[:, None], groups=y.shape[0] * 4)
        return matches.view(-1, 4, 3, 3)

    model, x = Lambda(run, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 4, 1)), torch.randn(8, 3, 4, 4)
    assert sorted(map(len, prune_share(capture(model, [x]), [x], 0.25).weights.values())) == [4, 6]


def test_training_leaves_the_normalisation_of_raw_inputs_alone():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2)).eval()
    model[0].running_mean.fill_(1e5), model[0].running_var.fill_(1e8)
    x = torch.randn(64, 3) * 1e4 + 1e5
    assert error(ss.quantize(model, train=x, task=ss.Task(), epochs=2)(x), model(x)) < 0.05


def test_a_mel_filter_bank_is_neither_trained_nor_quantized():
    layers = {"bank": nn.Buffer(torch.rand(9, 4)), "head": nn.Linear(4, 2)}
    model = Lambda(lambda m, x: m.head((x.square() @ m.bank).clamp(min=1e-10).log()), **layers)
    network = capture(model, [torch.randn(4, 9)])
    assert len(network.layers) == 1
    assert sum(network.tensors[name].numel() for name in trainable(network)) == 10


def extremes(m, x):
    y = m.layer(x).relu() * (x[:, :1] > 0)
    return (
        y / (y.mean(1, keepdim=True) + 1e-10),
        (y + m.epsilon).log(),
        (m.layer(x).mul(40).softmax(1) + 1e-12).log(),
        m.loud(x * 1e6),
    )


@pytest.mark.parametrize("suffix", [".pte", ".onnx"])
def test_epsilons_and_values_past_float16_keep_their_meaning(tmp_path, suffix):
    model = Lambda(extremes, layer=nn.Linear(3, 8), loud=nn.Linear(3, 8), epsilon=nn.Buffer(torch.tensor(1e-9)))
    x = torch.randn(16, 3)
    path = ss.export(ss.quantize(model, train=x, task=ss.Task(), precision="fp16"), tmp_path / f"model{suffix}")
    assert all(each < 0.02 for each in map(error, run_file(path, x), model(x)))


def sized(m, x):
    y, n = m.layer(x), x.shape[2]
    return (
        y + m.table[:4, :n],
        y @ m.table[:n, :n],
        y @ m.table[-n:, -n:],
        y.mT + m.table[12 - n :, :4],
        F.max_pool1d(y, n),
        F.avg_pool2d(y[:, None], (2, y.size(2))),
    )


def test_a_length_may_fill_a_table_and_be_the_width_of_a_pool(tmp_path):
    model = Lambda(sized, layer=nn.Conv1d(3, 4, 1), table=nn.Buffer(torch.randn(12, 12)))
    options = {"example_inputs": torch.randn(1, 3, 12), "dynamic_shapes": [{2: (1, 12)}]}
    path = ss.export(model, tmp_path / "model.pte", **options)
    for length in (5, 12):
        x = torch.randn(2, 3, length)
        assert max(map(error, run_file(path, x), model(x))) < 1e-5


def test_experts_take_their_rows_by_a_mask():
    def run(m, x):
        choice, y = x[..., 0] > 0, torch.zeros_like(x)
        for index, expert in enumerate(m.experts):
            y[choice == index] = expert(x[choice == index])
        return y

    experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in range(2))
    model, x = Lambda(run, experts=experts), torch.randn(4, 5, 4)
    program = torch.export.export(ExportModule(capture(model, [x]), FOR_EXECUTORCH), (x,))
    assert not program.range_constraints  # no size depends on the data
    assert error(program.module()(x)[0], model(x)) < 1e-5


def test_one_dimensional_convolutions_are_reshaped_only_where_they_meet_other_operators(tmp_path):
    def run(m, x):
        hidden = m.first(x).relu()
        joined = (m.skip(hidden) + m.second(F.max_pool1d(hidden, 3, 1, 1))).relu()
        return m.head(F.adaptive_avg_pool1d(joined, 1).flatten(1)), joined

    layers = {"first": nn.Conv1d(4, 8, 3), "skip": nn.Conv1d(8, 8, 1, 2), "second": nn.Conv1d(8, 8, 3, 2, 2, 2, 2)}
    model, x = Lambda(run, **layers, head=nn.Linear(8, 3)), torch.randn(64, 4, 20)
    student = ss.quantize(model, train=x, precision="int8")
    kinds = [node.kind for node in for_xnnpack(student.network, [x[:1]], dynamic=False).nodes]
    assert (kinds.count("conv1d"), kinds.count("conv2d")) == (0, 3)
    assert kinds[kinds.index("add") - 1 : kinds.index("add") + 3] == ["conv2d", "add", "relu", "adaptive_avg_pool2d"]
    assert max(map(error, run_file(ss.export(student, tmp_path / "model.pte"), x), model(x))) < 0.05


def test_layer_normalisation_is_delegated_with_the_layers_around_it(tmp_path):
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 8), nn.LayerNorm(8, bias=False))
    nn.init.normal_(model[1].bias)
    x = 100 + torch.randn(4, 5, 6)
    path = ss.export(model, tmp_path / "model.pte", example_inputs=x[:1])
    assert b"native_layer_norm" not in path.read_bytes()
    assert error(run_file(path, x)[0], model(x)) < 1e-4
