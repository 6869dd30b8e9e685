import collections
import copy
import dataclasses
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.errors import ExportError
from shrinkship.compression.graph.network import Network
from shrinkship_bridge.errors import FormatError, InputError
from tests.compression.specimens import Lambda, cnn, error, keyboard, labelled, mlp


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize(
    "options", [{"batch_first": True, "bias": False}, {"num_layers": 2, "bidirectional": True}], ids=["plain", "deep"]
)
def test_recurrent_layers_unroll_into_linear_ones_that_can_be_pruned(kind, options):
    def forward(m, x):
        steps = m.cell(x)[0] if m.cell.batch_first else m.cell(x.transpose(0, 1))[0].transpose(0, 1)
        return m.head(steps.mean(1))

    width = 16 if "bidirectional" in options else 8
    model, data = Lambda(forward, cell=kind(5, 8, **options), head=nn.Linear(width, 10)), labelled(3, 5)
    network = capture(model, data[:1])
    assert not {"gru", "lstm", "rnn_tanh"} & {node.kind for node in network.nodes}
    assert error(network(data[0]), model(data[0])) < 1e-5
    pruned = ss.prune(model, train=data, amount=0.5)
    assert pruned.weight_count < 0.5 * network.parameters
    assert pruned(data[0]).shape == (48, 10)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_cells_become_linear_layers_too(kind):
    def forward(m, x):
        state = m.cell(x[:, 1], m.cell(x[:, 0]))
        return sum(state) if kind is nn.LSTMCell else state

    model, x = Lambda(forward, cell=kind(5, 8)), torch.randn(4, 2, 5)
    network = capture(model, [x])
    assert len(network.weights) == 2
    assert error(network(x), model(x)) < 1e-5


Pair = collections.namedtuple("Pair", ["scores", "boxes"])
Detection = dataclasses.make_dataclass("Detection", ["scores", "boxes"])


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b: (a, b), []),
        (Pair, ["scores", "boxes"]),
        (Detection, ["scores", "boxes"]),
        (lambda a, b: {"heads": {"age": a, "maps": [b]}, "note": None}, ["heads.age", "heads.maps.0"]),
    ],
)
def test_outputs_keep_the_teachers_keys_and_fields(wrap, names):
    model, x = Lambda(lambda m, x: wrap(m.layer(x), x + 1), layer=nn.Linear(4, 2)), torch.randn(3, 4)
    network = capture(model, [x]).copy()
    assert network.output_names == names
    assert [each.shape for each in network(x)] == [(3, 2), (3, 4)]


def test_a_bfloat16_teacher_is_read_as_float_and_left_as_it_is():
    teacher, x = mlp().bfloat16(), torch.randn(4, 64)
    assert error(capture(teacher, [x])(x), teacher(x.bfloat16()).float()) < 0.02
    assert teacher[0].weight.dtype == torch.bfloat16


def test_no_stage_changes_the_teacher_or_the_random_state(tmp_path):
    teacher, data = cnn().train(), labelled(1, 8, 8)
    teacher[0].eval()
    before, inputs, random = copy.deepcopy(teacher.state_dict()), data[0].clone(), torch.get_rng_state()
    student = ss.distill(teacher, train=data, epochs=1)
    answers = student(inputs)
    ss.quantize(ss.prune(student, train=data, teacher=teacher), train=data, teacher=teacher, epochs=1, bits=4)
    assert all(torch.equal(before[name], each) for name, each in teacher.state_dict().items())
    assert (teacher.training, teacher[0].training, teacher[2].training) == (True, False, True)
    assert all(each.grad is None and each.requires_grad for each in teacher.parameters())
    assert torch.equal(student(inputs), answers)
    assert torch.equal(data[0], inputs)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_student_of_a_softmax_teacher_learns_from_unlabelled_rows_and_gives_probabilities():
    teacher, x = nn.Sequential(nn.Linear(64, 10), nn.Softmax(1)), 3 * torch.randn(512, 64)
    student = ss.distill(teacher, nn.Linear(64, 10), unlabeled=x, epochs=20)
    assert error(student(x), teacher(x)) < 0.1


@pytest.mark.parametrize(
    ("forward", "kind", "message"),
    [
        (lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x), ExportError, "branches"),
        (lambda m, x: m.layer(x + 5 * torch.randn_like(x)), ExportError, "random"),
        (lambda m, x: m.layer(x).T, ExportError, "first dimension"),
        (lambda m, x: m.layer(x) / 0, InputError, "NaN"),
        (lambda m, x: m.layer(x[:, :5]), InputError, r"float32\[3, 64\]"),
        (lambda m, x: "cat", InputError, "no tensor"),
    ],
)
def test_a_teacher_that_cannot_be_captured_says_why(forward, kind, message):
    with pytest.raises(kind, match=message):
        ss.distill(Lambda(forward, layer=nn.Linear(64, 10)), train=labelled(64))


def test_a_student_must_be_a_known_kind_or_have_the_teachers_outputs():
    for student, message in (("tiny", "low-rank"), ("depthwise", "no layers"), (nn.Linear(64, 3), "shape")):
        with pytest.raises(InputError, match=message):
            ss.distill(mlp(), student, train=labelled(64))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    data, path = labelled(3, tokens=100), tmp_path_factory.mktemp("saved") / "network.safetensors"
    network = ss.quantize(nn.Sequential(keyboard(100), nn.Softmax(-1)), train=data, bits=4, keep_wide=1).network
    network.ranges = [(-1.5, 2.0)]
    network.save(path)
    return network, data[0], path


def test_a_network_comes_back_from_its_file_unchanged(saved, tmp_path):
    network, x, path = saved
    loaded = Network.load(path)
    assert torch.equal(loaded(x), network(x))
    assert (loaded.final_softmax, loaded.ranges, loaded.quantization) == (
        "softmax",
        network.ranges,
        network.quantization,
    )
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_truncated_network_file_is_refused(saved, tmp_path, length):
    (tmp_path / "cut").write_bytes(saved[2].read_bytes()[:length])
    with pytest.raises(FormatError):
        Network.load(tmp_path / "cut")


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": [["x", "from_file.default", {"filename": "notes.txt"}]], "outputs": ["x"]},
        {"nodes": [["x", "save.default", {}]], "outputs": ["x"]},
        {"nodes": [["x", "python.eval", {"0": "1"}]], "outputs": ["x"]},
        {"nodes": [["x", "__class__.default", {}]], "outputs": ["x"]},
        {"nodes": [["x", "relu.default", {"self": {"torch": "load"}}]], "outputs": ["x"]},
        {"nodes": [["x", "relu.default", {"self": {"ref": "missing"}}]], "outputs": ["x"]},
        {"outputs": ["missing"]},
        {"tail": "share_memory_"},
        {"format": 10**6},
    ],
    ids=str,
)
def test_a_network_file_may_hold_only_tensor_operators_on_its_own_values(saved, tmp_path, change):
    with safetensors.safe_open(saved[2], "pt") as file:
        graph = json.loads(file.metadata()["network"]) | change
    safetensors.torch.save_file(safetensors.torch.load_file(saved[2]), tmp_path / "bad", {"network": json.dumps(graph)})
    with pytest.raises(FormatError):
        Network.load(tmp_path / "bad")
