"""Cuts that need no training: refitting by least squares, correcting biases, and trimming a word model."""

import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.data import Rows
from shrinkship.compression.student import Student, with_window
from shrinkship.compression.techniques.pruning import prune_share
from shrinkship.compression.techniques.word_models import factor_rare_words, trimmed
from tests.compression.specimens import Lambda, error, keyboard, run_file

TOKENS = torch.randint(2000, (512, 8), generator=torch.Generator().manual_seed(0))


def common_words_first():
    model = keyboard(width=64)
    model.head.bias.data = -torch.arange(2000.0) / 20
    return model


def windowed(model, window):
    return with_window(model, Rows((TOKENS,), None), ss.NextWord(), [{}], window)


def test_the_channels_that_are_left_stand_in_for_their_pruned_twins():
    first, images = nn.Conv2d(3, 16, 3, bias=False), torch.randn(64, 3, 12, 12)
    first.weight.data[:8] /= first.weight.data[:8].abs().mean((1, 2, 3), keepdim=True)
    first.weight.data[8:] = first.weight.data[:8] / 3
    network = capture(nn.Sequential(first, nn.ReLU(), nn.Conv2d(16, 4, 3, stride=2, padding=1)), [images])
    pruned = prune_share(network, [images], 0.5)
    assert pruned.parameters < 0.6 * network.parameters
    unseen = torch.randn(16, 3, 12, 12)
    assert error(pruned(unseen), network(unseen)) < 0.05


def test_rounding_the_weights_leaves_the_mean_of_each_channel_where_it_was():
    model, images = nn.Sequential(nn.Conv2d(16, 8, 3), nn.Flatten()), 5 + torch.randn(64, 16, 6, 6)
    drift = ss.quantize(model, train=images, task=ss.Task(), bits=3)(images) - model(images)
    assert drift.view(64, 8, -1).mean((0, 2)).abs().max() < 0.01 < drift.std()


def test_a_trimmed_word_model_takes_the_same_window_and_scores_common_words_as_the_teacher_does(tmp_path):
    model = common_words_first()
    kind, network = trimmed(
        capture(model, [TOKENS]), lambda n: windowed(model, n) if n > 4 else None, [TOKENS], lambda _: True
    )
    assert kind == "the last 5 tokens and low-rank rare words"
    student = ss.quantize(Student(network, Rows((TOKENS,), None)), train=TOKENS)
    [got] = run_file(ss.export(student, tmp_path / "trimmed.pte"), TOKENS[:16])
    assert got.shape == (16, 2000)
    assert error(got[:, :496], model(TOKENS[:16, -5:])[:, :496]) < 0.02


def test_no_cut_is_made_that_costs_too_much():
    model = common_words_first()
    assert trimmed(capture(model, [TOKENS]), lambda n: windowed(model, n), [TOKENS], lambda _: False) is None


def test_a_vocabulary_in_no_order_keeps_its_head():
    assert factor_rare_words(capture(keyboard(width=64), [TOKENS]), [TOKENS]) is None


def test_a_model_that_needs_its_whole_window_keeps_it():
    model = Lambda(lambda m, x: m.head(m.embed(x).flatten(1)), embed=nn.Embedding(2000, 4), head=nn.Linear(32, 2000))
    assert windowed(model, 5) is None
