"""Curvature, and the rounding that uses it."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.graph.weight_grid import Grid, codes_of, on_grid
from shrinkship.compression.techniques.curvature import cholesky
from shrinkship.compression.techniques.fisher import measure_curvature
from shrinkship.compression.techniques.rounding import second_order_rounded
from shrinkship.compression.techniques.tables import centre_tables, factor_tables
from shrinkship.compression.variants.evaluate import patch_bytes
from tests.compression.digits import TRAIN, VAL, trained

pytestmark = pytest.mark.usefixtures("no_gradients")


def entropy(network):
    """Bits a weight."""
    counts = [codes_of(network, name).unique(return_counts=True)[1].double() for name in network.scales]
    return float(sum((each * (each.sum() / each).log2()).sum() for each in counts) / sum(map(sum, counts)))


def error(network, reference, inputs):
    wanted = reference(*inputs)
    return float((network(*inputs) - wanted).square().mean() / wanted.var())


def smooth(*shape):
    """Inputs that are correlated along their last dimension, as real ones are, and have a mean."""
    return torch.randn(shape).cumsum(-1) / shape[-1] ** 0.5 + 1


class Words(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(400, 32), nn.Linear(32, 32), nn.Linear(32, 400 if tied else 4)
        self.table.weight.data += 2
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens).mean(1)).tanh())


def tokens(rows):
    return (400 ** torch.rand(rows, 6)).long() - 1


LAYERS = {
    "linear": lambda: (nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 16)), smooth(1024, 48)),
    "no bias": lambda: (nn.Linear(48, 64, bias=False), smooth(1024, 48)),
    "strided": lambda: (nn.Conv2d(8, 16, (3, 5), (2, 1), (1, 2), (2, 1)), smooth(64, 8, 10, 12)),
    "grouped": lambda: (nn.Conv2d(16, 32, 3, groups=2), smooth(64, 16, 8, 12)),
    "depthwise": lambda: (nn.Conv2d(32, 32, 5, padding=2, groups=32), smooth(64, 32, 8, 12)),
    "1-D": lambda: (nn.Conv1d(8, 32, 5, 2), smooth(128, 8, 32)),
    "table": lambda: (Words(tied=False), tokens(2048)),
    "tied table": lambda: (Words(tied=True), tokens(2048)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_it_loses_less_than_nearest_rounding_on_unseen_rows_for_the_same_bits(kind):
    model, rows = LAYERS[kind]()
    network, (seen, unseen) = capture(model.eval(), (rows,), None), rows.chunk(2)
    ours = second_order_rounded(network, measure_curvature(network, (seen,), logits=False), Grid(3))
    nearest = on_grid(network, Grid(3))
    # Each further bit would quarter the error.
    assert error(ours, network, (unseen,)) * 4 ** entropy(ours) < 0.6 * error(
        nearest, network, (unseen,)
    ) * 4 ** entropy(nearest)
    for name, steps in ours.scales.items():
        assert torch.equal(codes_of(ours, name).flatten(1) * steps[:, None], ours.tensors[name].flatten(1))


def test_rows_that_matter_more_get_finer_steps_and_the_bits_are_about_those_asked_for():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).eval()
    model[2].weight[:, :8] *= 30
    network = capture(model, rows := (torch.randn(512, 64),), None)
    rounded = second_order_rounded(network, measure_curvature(network, rows, logits=False), Grid(3))
    steps = next(iter(rounded.scales.values()))
    assert steps[:8].max() < steps[8:].min() / 4
    assert entropy(rounded) == pytest.approx(3, abs=0.6)


def test_positions_that_no_output_reads_are_left_out_of_a_covariance():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x, mask):
            return (self.layer(x) * mask[..., None]).sum(1)

    mask = (torch.rand(256, 8) < 0.5).float()
    rows = torch.where(mask[..., None] > 0, torch.randn(256, 8, 4), 1000), mask
    [curvature] = measure_curvature(capture(Masked(), rows, None), rows, logits=False).values()
    assert curvature.columns[0] == pytest.approx(torch.eye(4), abs=0.2)
    assert curvature.means.abs().max() < 0.2


def test_an_indefinite_or_broken_covariance_still_gets_a_factor():
    for matrix in ([[1.0, 2], [2, 1]], [[0.0, 0], [0, 0]], [[float("nan"), 0], [0, 1]]):
        assert cholesky(torch.tensor(matrix)).isfinite().all()


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_without_its_mean_gives_the_same_outputs(tied):
    network = capture(Words(tied), rows := (tokens(16),), None)
    centred = centre_tables(network)
    assert error(centred, network, rows) < 1e-9
    assert max(centred.weights.values(), key=torch.numel).mean().abs() < 1e-5


def test_a_factored_table_keeps_the_directions_that_the_outputs_read():
    network = capture(Words(tied=False), rows := (tokens(1024),), None)
    factored = factor_tables(network, measure_curvature(network, rows, logits=False))
    assert factored.parameters < 0.6 * network.parameters
    assert error(factored, network, (tokens(256),)) < 0.02
    tied = capture(Words(tied=True), rows, None)
    assert factor_tables(tied, measure_curvature(tied, rows, logits=False)) is None


@pytest.fixture(scope="module")
def teacher():
    with torch.enable_grad():
        return trained(width=512).eval()


def accuracy(model):
    return float((model(VAL[0]).argmax(1) == VAL[1]).float().mean())


@pytest.mark.parametrize(("suffix", "epochs"), [(".pte", 0), (".onnx", 0), (".pte", 2)])
def test_two_bits_a_weight_reach_the_download_in_each_runtime_with_or_without_training(
    teacher, tmp_path, suffix, epochs
):
    student = ss.quantize(teacher, train=TRAIN, bits=2, epochs=epochs)
    assert accuracy(student) > accuracy(teacher) - 0.02
    assert 8 * patch_bytes(None, ss.export(student, tmp_path / f"model{suffix}")) < 3.3 * student.weight_count


def test_weights_that_were_pruned_stay_zero(teacher):
    sparse = ss.prune(teacher, train=TRAIN, sparsity=0.5, epochs=0)
    rounded = ss.quantize(sparse, train=TRAIN, bits=4).network
    assert all(not rounded.tensors[name][each == 0].any() for name, each in sparse.network.weights.items())


def test_a_model_that_gives_no_gradient_is_still_rounded(teacher):
    class Decides(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = teacher

        def forward(self, x):
            return self.scores(x).argmax(1)

    student = ss.quantize(Decides(), train=TRAIN[0], bits=3, task=ss.Task())
    assert (student(VAL[0]) == VAL[1]).float().mean() > accuracy(teacher) - 0.02


@pytest.mark.parametrize(("outputs", "labels"), [(1, torch.randint(2, (512,))), (3, torch.randn(512, 3))])
def test_a_model_that_scores_no_classes_is_rounded_as_well_with_no_task_as_with_its_own(outputs, labels):
    model, train = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, outputs)), (smooth(512, 48), labels)
    default, own = (ss.quantize(model, train=train, bits=3, task=task) for task in (None, ss.Task()))
    assert torch.equal(default(train[0]), own(train[0]))


def test_one_seed_repeats_a_dataset_that_draws_from_numpy_and_python_and_leaves_their_states_alone(teacher):
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            image, label = super().__getitem__(row)
            return image + np.random.rand() * random.random(), label

    before = random.getstate()
    first, second = (ss.quantize(teacher, train=Noisy(*TRAIN), bits=3) for _ in range(2))
    assert torch.equal(first(VAL[0]), second(VAL[0]))
    assert random.getstate() == before
