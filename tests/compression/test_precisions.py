import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.errors import ExportError
from shrinkship.compression.variants.evaluate import patch_bytes
from shrinkship_bridge.errors import InputError
from tests.compression.specimens import cnn, error, keyboard, labelled, mlp, run_file


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model, its data, and its static int8 file."""
    torch.manual_seed(0)
    model, data = mlp(256).eval(), labelled(64)
    return model, data, ss.export(ss.quantize(model, train=data), tmp_path_factory.mktemp("plain") / "int8.pte")


def weights(model):
    return sum(each.numel() for each in model.parameters())


def test_static_int8_takes_about_a_byte_a_weight(plain):
    model, (x, _), path = plain
    assert path.stat().st_size < 1.2 * weights(model)
    assert error(*run_file(path, x), model(x)) < 0.04


@pytest.mark.parametrize(
    ("precision", "size", "limit"), [("fp16", 2.1, 0.01), ("dynamic", 1.2, 0.03), ("int4", 0.7, 0.25)]
)
def test_each_precision_has_its_size_and_follows_the_model(plain, tmp_path, precision, size, limit):
    model, data, _ = plain
    path = ss.export(ss.quantize(model, train=data, precision=precision), tmp_path / "model.pte")
    assert 0.7 * size < path.stat().st_size / weights(model) < size
    assert error(*run_file(path, data[0]), model(data[0])) < limit


def test_coarse_weights_halve_the_download_of_a_file_of_the_same_size(plain, tmp_path):
    model, data, fine = plain
    student = ss.quantize(model, train=data, bits=3)
    coarse = ss.export(student, tmp_path / "coarse.pte")
    assert coarse.stat().st_size == fine.stat().st_size
    assert patch_bytes(None, coarse) < 0.5 * patch_bytes(None, fine)
    assert error(*run_file(coarse, data[0]), student(data[0])) < 0.04


def test_magnitude_pruning_shrinks_the_download_and_not_the_file(plain, tmp_path):
    model, data, dense = plain
    student = ss.quantize(ss.prune(model, train=data, sparsity=0.8, rounds=2), train=data, epochs=1)
    assert all((weight == 0).float().mean() > 0.79 for weight in student.network.weights.values())
    sparse = ss.export(student, tmp_path / "sparse.pte")
    assert sparse.stat().st_size == dense.stat().st_size
    assert patch_bytes(None, sparse) < 0.5 * patch_bytes(None, dense)


def test_a_threshold_zeroes_exactly_the_weights_under_it(plain):
    model, data, _ = plain
    pruned = ss.prune(model, train=data, threshold=0.05, epochs=0).network
    assert torch.equal(next(iter(pruned.weights.values())) == 0, model[0].weight.abs() < 0.05)


@pytest.mark.parametrize(("epochs", "other_teacher"), [(0.2, False), (10, True)])
def test_quantization_aware_training_is_kept_only_where_it_does_better_than_rounding(tmp_path, epochs, other_teacher):
    model, data = cnn().eval(), labelled(1, 8, 8, rows=512)
    teacher = cnn().eval() if other_teacher else model
    options = {"train": data, "task": ss.Classification(hard_weight=0), "bits": 2, "teacher": teacher}
    rounded, trained = ss.quantize(model, **options), ss.quantize(model, epochs=epochs, **options)
    x = data[0][:64]
    if other_teacher:
        [got], wanted = run_file(ss.export(trained, tmp_path / "model.pte"), x), teacher(x).log_softmax(1)
        assert error(got.log_softmax(1), wanted) < 0.8 * error(rounded(x).log_softmax(1), wanted)
    else:
        assert torch.equal(trained(x), rounded(x))


def test_the_layer_that_int8_ruins_is_found_and_left_in_float(tmp_path):
    model, data = nn.Sequential(*mlp(32), nn.ReLU(), nn.Linear(10, 10)).eval(), labelled(64)
    with torch.no_grad():  # one input is huge and unused, so the others fall into a single int8 step
        data[0][:, 0] *= 1000
        model[0].weight[:, 0] = 0
        model[0].weight *= 30
    with pytest.raises(ExportError, match="sensitive layers"):
        ss.export(ss.quantize(model, train=data), tmp_path / "model.pte")
    path = ss.export(ss.quantize(model, train=data, keep_wide=1), tmp_path / "model.pte")
    assert error(*run_file(path, data[0]), model(data[0])) < 0.05


def test_int4_leaves_convolutions_in_a_form_that_loads(tmp_path):
    model, data = cnn().eval(), labelled(1, 8, 8)
    student = ss.quantize(model, train=data, precision="int4")
    assert error(*run_file(ss.export(student, tmp_path / "model.pte"), data[0]), student(data[0])) < 0.03


def test_a_tied_table_is_quantized_and_stored_once(tmp_path):
    model, data = keyboard(width=96).eval(), labelled(4, tokens=2000)
    path = ss.export(ss.quantize(model, train=data, task=ss.NextWord()), tmp_path / "model.pte")
    assert path.stat().st_size < 1.2 * weights(model)
    assert error(*run_file(path, data[0]), model(data[0])) < 0.04


def test_a_channel_with_a_huge_mean_does_not_ruin_dynamic_int8(tmp_path):
    model, data = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10)).eval(), labelled(64)
    with torch.no_grad():
        model[0].bias[0] = 300
        model[1].bias -= 300 * model[1].weight[:, 0]
    path = ss.export(ss.quantize(model, train=data, precision="dynamic"), tmp_path / "model.pte")
    assert error(*run_file(path, data[0]), model(data[0])) < 0.03


@pytest.mark.parametrize("options", [{"precision": "int3"}, {"bits": 0}, {"bits": 9}, {"keep_wide": -1}])
def test_settings_out_of_range_are_refused(options):
    with pytest.raises(InputError):
        ss.quantize(mlp(), train=labelled(64), **options)
