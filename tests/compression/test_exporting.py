import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship import isolated_runtime
from shrinkship.compression.errors import ExportError
from shrinkship.compression.quiet import quietly
from shrinkship.compression.variants.evaluate import patch_bytes
from shrinkship.isolated_runtime import load_isolated
from shrinkship_bridge.errors import EngineError, InputError
from tests.compression.specimens import Lambda, cnn, error, keyboard, labelled, mlp, run_file

SUFFIXES = [".pte", ".onnx"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model, rows labelled as it labels them, and its float files for both runtimes."""
    torch.manual_seed(0)
    model, x, folder = cnn().eval(), torch.randn(48, 1, 8, 8), tmp_path_factory.mktemp("files")
    paths = [ss.export(model, folder / f"model{suffix}", example_inputs=x[:1]) for suffix in SUFFIXES]
    return model, (x, model(x).argmax(1)), paths


def test_float_files_match_the_model(files):
    model, (x, _), paths = files
    for path in paths:
        assert error(*run_file(path, x), model(x)) < 1e-5


def test_no_file_holds_a_path_of_the_machine_that_made_it(files):
    for path in files[2]:
        for private in (".py", "site-packages", str(path.parent), str(Path(ss.__file__).parent)):
            assert private.encode() not in path.read_bytes()


def test_static_int8_onnx_keeps_the_small_download_of_a_coarse_grid(tmp_path):
    model, data = nn.Sequential(*cnn()[:-1], nn.Linear(256, 64), *mlp()[1:2], *mlp()).eval(), labelled(1, 8, 8)
    students = [ss.quantize(model, train=data, bits=bits) for bits in (8, 3)]
    fine, coarse = (ss.export(each, tmp_path / f"{index}.onnx") for index, each in enumerate(students))
    assert fine.stat().st_size < 1.4 * students[0].weight_count
    assert patch_bytes(None, coarse) < 0.7 * patch_bytes(None, fine)
    for student, path in zip(students, (fine, coarse), strict=True):
        assert error(*run_file(path, data[0]), student(data[0])) < 0.05
        assert b".py" not in path.read_bytes()


def test_dynamic_int8_onnx_quantizes_tables_and_layers_but_not_a_wide_one(tmp_path):
    model, data = keyboard().eval(), labelled(3, tokens=2000)
    student = ss.quantize(model, train=data, task=ss.NextWord(), keep_wide=1)
    path = ss.export(student, tmp_path / "model.onnx")
    assert error(*run_file(path, data[0]), model(data[0])) < 0.05
    [wide] = student.network.quantization.wide
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert {each.size for each in stored if each.dtype == np.float32 and each.size > 2000} == {
        student.network.tensors[wide].numel()
    }


def test_dynamic_int8_onnx_stores_a_tied_table_once(tmp_path):
    model, data = keyboard().eval(), labelled(3, tokens=2000)
    path = ss.export(ss.quantize(model, train=data, task=ss.NextWord()), tmp_path / "model.onnx")
    assert error(*run_file(path, data[0]), model(data[0])) < 0.05
    assert path.stat().st_size < 2 * model.embed.weight.numel()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_named_inputs_and_several_outputs(tmp_path, suffix):
    def forward(m, *, tokens, features):
        hidden = (m.embed(tokens).mean(1) + m.mix(features)).relu()
        return {"classes": m.classes(hidden), "size": m.size(hidden)}

    layers = {"embed": nn.Embedding(30, 16), "mix": nn.Linear(5, 16), "classes": nn.Linear(16, 10)}
    model = Lambda(forward, size=nn.Linear(16, 2), **layers)
    inputs = {"features": torch.randn(48, 5), "tokens": torch.randint(30, (48, 4))}
    data = {**inputs, "labels": torch.randint(10, (48,))}
    student = ss.quantize(ss.prune(model, train=data, amount=0.25), train=data)
    got = run_file(ss.export(student, tmp_path / f"model{suffix}"), *inputs.values())
    assert [each.shape for each in got] == [(48, 10), (48, 2)]
    assert max(map(error, got, student(**inputs))) < 0.05


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_quantized_student_takes_a_second_length_and_batch(tmp_path, suffix):
    model = Lambda(
        lambda m, x: m.head(m.block(m.embed(x)).mean(1)),
        embed=nn.Embedding(30, 16),
        block=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        head=nn.Linear(16, 10),
    ).eval()
    shapes = [{0: (1, 4), 1: (2, 20)}]
    student = ss.quantize(model, train=labelled(8, tokens=30), dynamic_shapes=shapes)
    path = ss.export(student, tmp_path / f"model{suffix}")
    for batch, length in ((1, 5), (3, 20)):
        x = torch.randint(30, (6, length))
        assert error(*run_file(path, x, batch=batch), model(x)) < 0.05


def test_a_float_model_takes_other_image_sizes(tmp_path):
    model = nn.Sequential(*cnn()[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)).eval()
    sizes = {2: torch.export.Dim("height", min=4, max=16), 3: (4, 16)}
    path = ss.export(model, tmp_path / "model.pte", example_inputs=torch.randn(1, 1, 8, 8), dynamic_shapes=[sizes])
    x = torch.randn(2, 1, 12, 6)
    assert error(*run_file(path, x), model(x)) < 1e-5


def test_a_length_cannot_be_freed_after_a_stage_has_fixed_it(tmp_path):
    student = ss.quantize(keyboard(), train=labelled(4, tokens=2000))
    with pytest.raises(InputError, match="first step"):
        ss.export(student, tmp_path / "model.pte", dynamic_shapes=[{1: (2, 8)}])


@pytest.mark.parametrize(
    "shapes", [[{1: (1, 200)}], [{1: (1, 8)}], [{5: (1, 8)}], [{}, {}], [{0: (4, 2)}], [{0: "n"}], "batch"], ids=str
)
def test_dynamic_shapes_that_cannot_hold_are_refused(tmp_path, shapes):
    with pytest.raises(InputError):
        ss.export(mlp(), tmp_path / "model.pte", example_inputs=torch.randn(1, 64), dynamic_shapes=shapes)


def test_a_recurrent_layer_with_a_dynamic_length_is_told_to_fix_its_window(tmp_path):
    with pytest.raises(ExportError, match="fixed window"):
        ss.export(
            keyboard(), tmp_path / "model.pte", example_inputs=torch.ones(1, 4).long(), dynamic_shapes=[{1: (2, 8)}]
        )


def test_an_lstm_with_explicit_state_streams(tmp_path):
    def step(m, x, hidden, memory):
        y, (hidden, memory) = m.lstm(x, (hidden[None], memory[None]))
        return y, hidden[0], memory[0]

    model, x = Lambda(step, lstm=nn.LSTM(4, 8, batch_first=True)), torch.randn(1, 6, 4)
    state = [np.zeros((1, 8), np.float32)] * 2
    path = ss.export(model, tmp_path / "model.pte", example_inputs=(x[:, :2], *state))
    with load_isolated("executorch", path, [x[:, :2].numpy(), *state]) as file:
        for piece in x.split(2, 1):
            [[last, *state]] = file.run([[piece.numpy(), *state]])
    assert error(torch.from_numpy(last), model.lstm(x)[0][:, -2:]) < 1e-5


def test_a_failed_export_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match="ExecuTorch only"):
        ss.export(ss.quantize(mlp(), train=labelled(64), precision="int4"), path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_an_operator_that_the_runtime_lacks_is_named_and_no_file_is_left(tmp_path):
    with pytest.raises(ExportError, match=r"no operator for .*(det|linalg).*other torch functions"):
        ss.export(
            Lambda(lambda _, x: torch.linalg.det(x.view(-1, 2, 2))),
            tmp_path / "model.pte",
            example_inputs=torch.randn(1, 4),
        )
    assert not list(tmp_path.iterdir())


def test_rows_picked_by_index_are_named_as_the_cause(tmp_path):
    def routed(m, x):
        result, chosen = torch.zeros_like(x), m.gate(x).argmax(1)
        for number, expert in enumerate(m.experts):
            [rows] = torch.where(chosen == number)
            result.index_add_(0, rows, expert(x[rows]))
        return result

    model = Lambda(routed, gate=nn.Linear(8, 2), experts=nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]))
    with pytest.raises(ExportError, match="Use a boolean mask"):
        ss.export(model, tmp_path / "model.pte", example_inputs=torch.randn(1, 8))


def test_a_token_past_the_table_is_an_error_and_no_crash(tmp_path):
    model = nn.Sequential(nn.Embedding(30, 8), nn.Flatten(), nn.Linear(16, 10))
    path = ss.export(ss.quantize(model, train=labelled(2, tokens=30)), tmp_path / "model.pte")
    with pytest.raises(EngineError, match="could not run"):
        run_file(path, torch.tensor([[1, 30]]))


def test_a_file_that_kills_the_runtime_takes_only_its_own_process(tmp_path):
    with quietly():  # ExecuTorch warns of deprecations in its own code
        import executorch.kernels.quantized  # noqa: F401
        from executorch.exir import to_edge

    table, steps = torch.ones(30, 10, dtype=torch.int8), torch.ones(30)
    look_up = torch.ops.quantized_decomposed.embedding_byte  # aborts on a token past the end of its table
    model = Lambda(lambda _, tokens: look_up(table, steps, None, -128, 127, tokens[0]))
    path = tmp_path / "fragile.pte"
    with quietly():
        path.write_bytes(to_edge(torch.export.export(model, (torch.ones(1, 1).long(),))).to_executorch().buffer)
    with pytest.raises(ExportError, match=r"fragile\.pte: the runtime died of SIG"):
        ss.Family.from_files([path], val=labelled(1, tokens=30), ranges=[(30, 99)])


def test_a_runtime_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(isolated_runtime, "TRIAL_S", 1)
    os.mkfifo(tmp_path / "endless.pte")  # opening it waits for a writer
    with pytest.raises(EngineError, match="hung"), load_isolated("executorch", tmp_path / "endless.pte", []):
        pass


def test_files_made_elsewhere_become_a_family(files, tmp_path):
    _, val, paths = files
    ss.Family.from_files(paths, val=val).save(tmp_path / "family")
    variants = ss.Family.load(tmp_path / "family").variants
    assert {each.runtime: each.metric for each in variants} == {"executorch": 1, "onnxruntime": 1}
    assert {each.path.read_bytes() for each in variants} == {path.read_bytes() for path in paths}


@pytest.mark.parametrize("index", [0, 1], ids=SUFFIXES)
def test_a_damaged_file_is_named(files, tmp_path, index):
    _, val, paths = files
    cut = tmp_path / f"cut{paths[index].suffix}"
    cut.write_bytes(paths[index].read_bytes()[:-3000])
    with pytest.raises(ExportError, match=cut.name):
        ss.Family.from_files([paths[0], cut], val=val)


def test_imported_files_need_data_of_their_shape_and_ranges_for_tokens(files):
    paths = files[2]
    with pytest.raises(ExportError, match=r"float32\[1, 9, 9\]"):
        ss.Family.from_files(paths, val=labelled(1, 9, 9))
    with pytest.raises(InputError, match="ranges="):
        ss.Family.from_files(paths, val=labelled(4, tokens=30))
    with pytest.raises(InputError, match="no such model file"):
        ss.Family.from_files([paths[0].with_stem("other")], val=files[1])
