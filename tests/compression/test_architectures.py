"""Models from each library, and blocks whose channels are tied together."""

import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.export import write_model
from shrinkship.compression.export.contract import contract_of
from tests.compression.specimens import Lambda, conv, error, keyboard, labelled, run_file


def pooled(function, width, **layers):
    return Lambda(lambda m, x: m.head(function(m, x).mean((2, 3))), head=nn.Linear(width, 10), **layers).eval()


def residual():
    return pooled(lambda m, x: (y := m.stem(x)) + m.body(y), 16, stem=conv(3, 16), body=conv(16, 16))


def separable():
    return pooled(lambda m, x: m.all(x), 16, all=nn.Sequential(conv(3, 16), conv(16, 16, groups=16), conv(16, 16, 1)))


def joined():
    layers = {"left": conv(3, 8), "right": conv(3, 12, 1), "norm": nn.BatchNorm2d(20), "mix": conv(20, 16)}
    return pooled(lambda m, x: m.mix(m.norm(torch.cat([m.left(x), m.right(x)], 1))), 16, **layers)


def squeeze_excitation():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(16, 8, 1), nn.Conv2d(8, 16, 1), nn.Hardsigmoid())
    stem = nn.Sequential(conv(3, 16), nn.Hardswish())
    return pooled(lambda m, x: (y := m.stem(x)) * m.gate(y), 16, stem=stem, gate=gate)


def heads(student, x):
    shapes = student.network.shapes([x[:2]])
    return {shapes[n.name][1] for n in student.network.nodes if n.kind == "scaled_dot_product_attention"}


def exported(student, x, tmp_path):
    """How far the student's quantized file is from the student."""
    path = ss.export(ss.quantize(student, train=x), tmp_path / "model.pte")
    return error(*run_file(path, x), student(x))


@pytest.mark.parametrize("build", [residual, separable, joined, squeeze_excitation])
def test_pruning_halves_every_layer_of_a_block_and_the_file_runs(build, tmp_path):
    model, data = build(), labelled(3, 8, 8)
    before = capture(model, data[:1]).weights.values()
    for by in ("l1", "bn"):
        student = ss.prune(model, train=data, amount=0.5, by=by)
        assert [len(each) for each in student.network.weights.values()] == [
            10 if len(each) == 10 else len(each) // 2 for each in before
        ]
    assert exported(student, data[0], tmp_path) < 0.05


@pytest.mark.parametrize("by", ["l1", "bn"])
def test_pruning_takes_the_idle_channels_and_keeps_the_function(by):
    model, data = residual(), labelled(3, 8, 8)
    with torch.no_grad():
        for block in (model.stem, model.body):
            block[1].weight[::2] = 1e-4
    pruned = ss.prune(model, train=data, amount=0.5, by=by, epochs=0)
    assert error(pruned(data[0]), model(data[0])) < 0.01


def test_rounds_compound():
    pruned = ss.prune(nn.Sequential(nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 10)), train=labelled(8), rounds=3)
    assert [len(each) for each in pruned.network.weights.values()] == [51, 10]


def test_heads_of_multihead_attention_are_pruned(tmp_path):
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Lambda(
        lambda m, x: m.head(m.block(m.stem(x))[:, 0]), stem=nn.Linear(6, 32), block=block, head=nn.Linear(32, 10)
    )
    data = labelled(5, 6)
    student = ss.prune(model, train=data, amount=0.5)
    assert heads(student, data[0]) == {2}
    assert exported(student, data[0], tmp_path) < 0.05


def test_heads_of_a_timm_vision_transformer_are_pruned(tmp_path):
    from timm.models.vision_transformer import VisionTransformer

    model, data = VisionTransformer(16, 8, num_classes=10, embed_dim=32, depth=1, num_heads=4), labelled(3, 16, 16)
    student = ss.prune(model, train=data, amount=0.5)
    assert heads(student, data[0]) == {2}
    assert exported(student, data[0], tmp_path) < 0.05


def test_gpt2_suggests_the_next_word_with_fewer_heads_and_a_tied_table(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=200, n_embd=32, n_layer=1, n_head=4, n_positions=16, initializer_range=0.2)
    model, data = GPT2LMHeadModel(config).eval(), labelled(6, tokens=200)
    options = {"train": data, "task": ss.NextWord()}
    path = ss.export(ss.quantize(model, **options), tmp_path / "whole.pte")
    assert error(*run_file(path, data[0]), model(data[0]).logits[:, -1]) < 0.05
    student = ss.prune(model, amount=0.5, **options)
    assert heads(student, data[0]) == {2}
    assert [each.shape for each in student.network.weights.values() if len(each) == 200] == [(200, 16)]


def test_bert_ignores_masked_tokens_after_pruning_and_export(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    model = BertForSequenceClassification(BertConfig(vocab_size=100, num_labels=10, initializer_range=0.2, **sizes))
    (tokens, labels), mask = labelled(6, tokens=100), (torch.arange(6) < torch.randint(2, 7, (48, 1))).long()
    student = ss.prune(model, train={"input_ids": tokens, "attention_mask": mask, "labels": labels}, amount=0.5)
    path = ss.export(student, tmp_path / "model.pte")
    assert error(*run_file(path, tokens * mask, mask), student(input_ids=tokens, attention_mask=mask)) < 1e-4


def test_a_keras_model_is_pruned_and_still_gives_probabilities(tmp_path):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential([
        layers.Input((8, 8, 1)), layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(),
        layers.MaxPooling2D(), layers.Conv2D(16, 3, activation="relu"), layers.BatchNormalization(),
        layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, activation="softmax"),
    ])  # fmt: skip
    data = labelled(8, 8, 1)
    student = ss.prune(model, train=data, amount=0.5)
    assert [len(each) for each in student.network.weights.values()] == [4, 8, 10]
    assert student.network.final_softmax == "softmax"
    assert torch.allclose(student(data[0]).sum(1), torch.ones(48))
    assert exported(student, data[0], tmp_path) < 0.05


def test_a_one_dimensional_net_with_gates_and_prelu(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(2, 16, 3, padding="same"), nn.GLU(1), nn.MaxPool1d(2),
        nn.Conv1d(8, 8, 3), nn.PReLU(8), nn.Flatten(), nn.Linear(48, 10),
    )  # fmt: skip
    data = labelled(2, 16)
    student = ss.prune(model, train=data, amount=0.5)
    assert [len(each) for each in student.network.weights.values()] == [8, 4, 10]
    assert exported(student, data[0], tmp_path) < 0.05


@pytest.mark.parametrize("kind", ["narrower", "low-rank"])
def test_students_of_a_keyboard_keep_its_table_tied(kind):
    student = ss.distill(keyboard(), kind, train=labelled(4, tokens=2000), task=ss.NextWord(), epochs=1)
    [table] = [each for each in student.network.weights.values() if len(each) == 2000]
    assert table.shape[1] <= 24


def test_an_unrolled_lstm_runs_almost_wholly_inside_the_delegate(tmp_path):
    model = Lambda(
        lambda m, x: m.head(m.lstm(x)[1][0][-1]), lstm=nn.LSTM(4, 8, batch_first=True), head=nn.Linear(8, 10)
    )
    x, path = torch.randn(48, 3, 4), tmp_path / "model.pte"
    network = ss.quantize(model, train=x).network
    assert write_model(network, contract_of(network, [x[:1]], None, [{}], ss.Task()), [x], path).delegated > 0.95
    assert error(*run_file(path, x), model(x)) < 0.05


@pytest.mark.parametrize("kind", ["strided", "shallower", "depthwise", "low-rank"])
def test_each_derived_student_does_less_work_and_learns(kind):
    from shrinkship.compression.graph.cost import count_macs

    body = nn.Sequential(conv(3, 32), nn.MaxPool2d(2), conv(32, 32), conv(32, 32))
    model, x = pooled(lambda m, x: m.body(x), 32, body=body), torch.randn(128, 3, 8, 8) + torch.randn(128, 3, 1, 1)
    start, trained = (ss.distill(model, kind, unlabeled=x, epochs=epochs) for epochs in (0, 8))
    before, after = (count_macs(each, each.shapes([x[:1]])) for each in (capture(model, [x]), trained.network))
    assert after < 0.9 * before
    assert error(trained(x).softmax(1), model(x).softmax(1)) < error(start(x).softmax(1), model(x).softmax(1))
