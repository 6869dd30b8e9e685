"""The forms that a teacher comes in, and those that are refused."""

import copy
import threading

import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.export.contract import contract_of
from shrinkship_bridge.errors import InputError
from tests.compression.specimens import Lambda, cnn, error, labelled, mlp, run_file

# PyTorch's own warnings, about the ways in which these teachers are built.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")


def viewing():
    body = cnn()
    return Lambda(lambda m, x: m.head(m.body(x).view(x.size(0), -1)), body=body[:3], head=body[-1]).eval()


def exported(model, x, rows=2, **options):
    return torch.export.export(model, (x[:rows],), **options)


def old_weight_norm(model, _):
    nn.utils.weight_norm(model.head)
    model.lock = threading.Lock()  # neither survives a deep copy
    return model


def made_for_inference(model, _):
    with torch.inference_mode():
        return copy.deepcopy(model)


FORMS = {
    "made in inference mode": made_for_inference,
    "program": lambda model, x: exported(model, x, dynamic_shapes=(({0: torch.export.Dim.AUTO},),)),
    "program for one row": lambda model, x: exported(model, x, 1).module(),
    "decomposed program": lambda model, x: exported(model, x).run_decompositions().module(),
    "program as a part": lambda model, x: nn.Sequential(exported(model, x).module()),
    "compiled": lambda model, _: torch.compile(model),
    "compiled part": lambda model, _: nn.Sequential(torch.compile(model)),
    "data parallel": lambda model, _: nn.DataParallel(model),
    "weight norm": old_weight_norm,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapped_teacher_gives_the_same_layers(form):
    model, (x, y) = viewing(), labelled(1, 8, 8)
    expected, teacher = model(x), FORMS[form](model, x)
    assert error(capture(teacher, [x])(x), expected) < 1e-5
    pruned = ss.prune(teacher, train=(x, y), amount=0.5, epochs=0)
    assert [len(each) for each in pruned.network.weights.values()] == [4, 8, 10]


def test_an_exported_module_keeps_its_own_guards():
    x = torch.randn(4, 1, 8, 8)
    teacher = exported(viewing(), x).module()
    capture(teacher, [x])
    with pytest.raises(AssertionError, match="Guard failed"):
        teacher(x)


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.body(x).float()


@pytest.mark.parametrize(
    ("dtype", "forward"),
    [
        (torch.float16, lambda m, x: m.body(x.half())),
        (torch.bfloat16, lambda m, x: m.body(x.to(torch.bfloat16) + torch.zeros(64, dtype=torch.bfloat16)).float()),
        (torch.float64, lambda m, x: m.body(x.double())),
        (torch.float16, lambda m, x: m.body(x.type_as(m.body[0].weight))),
        (torch.float32, under_autocast),
    ],
)
def test_a_teacher_that_casts_is_read_as_float32(dtype, forward):
    teacher, x = Lambda(forward, body=mlp().to(dtype)), torch.randn(8, 64)
    network = capture(teacher, [x])
    assert network(x).dtype == torch.float32
    assert error(network(x), teacher(x).float()) < 0.02
    assert {each.dtype for each in network.tensors.values()} == {torch.float32}
    assert {each.dtype for each in teacher.parameters()} == {dtype}


def test_work_in_place_changes_neither_the_data_nor_the_teacher():
    def forward(m, x, tokens):
        m.calls += 1
        m.last = x
        return m.body(x.sub_(0.5).div_(0.25) + m.table(tokens.add_(1))[:, 0])

    table = nn.Embedding(9, 64, max_norm=1)  # which rescales its own rows as it reads them
    teacher = Lambda(forward, body=mlp(), table=table, calls=nn.Buffer(torch.zeros(())))
    inputs = torch.randn(48, 64), torch.randint(8, (48, 1))
    before, kept = copy.deepcopy(teacher.state_dict()), copy.deepcopy(inputs)
    student = ss.quantize(ss.prune(teacher, train=(inputs, torch.randint(10, (48,)))), train=(inputs, inputs[1][:, 0]))
    got = student(*inputs)
    assert all(map(torch.equal, inputs, kept))
    assert all(torch.equal(before[name], each) for name, each in teacher.state_dict().items())
    assert not hasattr(teacher, "last")
    assert error(got, teacher(*kept)) < 0.5


def test_a_bare_squeeze_keeps_the_batch_in_a_contract_and_not_in_a_single_file(tmp_path):
    model = Lambda(lambda m, x: m.head(x.mean((2, 3), keepdim=True).squeeze()), head=nn.Linear(3, 10))
    x = torch.randn(4, 3, 2, 2)
    assert contract_of(capture(model, [x]), [x[:1]], None, [{}], ss.Task()).outputs[0].shape == (1, 10)
    [got] = run_file(ss.export(model, tmp_path / "model.onnx", example_inputs=x[:1]), x[:1])
    assert error(got, model(x[:1])) < 1e-5


def packed(m, x):
    lengths = (x[:, :3] < 9).sum(1)
    return m.rnn(nn.utils.rnn.pack_padded_sequence(x.view(-1, 8, 8), lengths, True, False))[1][0]


def stateful(m, x):
    m.state.mul_(0.5)
    return m.layer(x) + m.state


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (packed, "packed sequence.*padded batch"),
        (
            lambda m, x: m.layer(x) * 2 if x.sum() > 0 else m.layer(x),
            r"values \(test_teachers.py, line \d+.*torch.where",
        ),
        (lambda m, x: m.layer(x)[:, : int(x.max())], "sets a shape on a tensor's values"),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.layer(x),)), "control-flow operator cond"),
        (lambda m, x: m.layer(torch.from_numpy(x.numpy() * 2)), "out of PyTorch"),
        (lambda m, x: m.layer(x - x.mean(0)), "depends on the other rows"),
        (lambda m, x: torch.stack([m.layer(row) for row in x]), "one batch size only"),
        (lambda m, x: torch.fft.rfft(m.layer(x)), "complex numbers"),
        (lambda m, x: m.layer(nn.functional.dropout(x)), "random in eval mode"),
        (stateful, "changes its buffer state"),
    ],
)
def test_what_cannot_work_is_refused_with_its_own_cause(forward, message):
    layers = {"layer": nn.Linear(64, 10), "rnn": nn.GRU(8, 10), "state": nn.Buffer(torch.zeros(10))}
    with pytest.raises(ExportError, match=message):
        capture(Lambda(forward, **layers), [torch.randn(4, 64)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.jit.script(mlp()), "TorchScript.*Python module"),
        (lambda: torch.jit.trace(mlp(), torch.randn(1, 64)), "TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(mlp()), "quantized"),
        (lambda: Lambda(lambda m, x: m.body(x.view(1, 64)), body=mlp()), "runs on one row"),
        (lambda: nn.LazyLinear(10), "lazy layers"),
    ],
)
def test_a_teacher_that_is_no_plain_module_is_refused(build, message):
    with pytest.raises((ExportError, InputError), match=message):
        capture(build(), [torch.randn(4, 64)])


def test_a_long_message_is_cut_between_words():
    assert set(first_line(ValueError("unsupported " * 100)).split()) == {"unsupported", "..."}
