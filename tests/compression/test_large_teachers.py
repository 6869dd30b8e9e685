"""Teachers that are too large to train again. Small ones stand in for them, with the limits lowered."""

import hypothesis.strategies as st
import pytest
import torch
import transformers
from hypothesis import given, seed
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.data import Split
from shrinkship.compression.graph.cost import Costs, count_macs
from shrinkship.compression.search import schedule
from shrinkship.compression.search.cuts import CUT, Step, by_likely_size, next_step
from shrinkship.compression.search.forecast import Goal, Progress
from shrinkship.compression.search.resume import Checkpoint
from shrinkship.compression.techniques.architectures import lower_resolution
from shrinkship.compression.techniques.fisher import measure_curvature
from shrinkship.compression.techniques.pruning import prune_to_cost
from shrinkship.compression.techniques.pruning_by_effect import prune_by_effect
from shrinkship.compression.training.batches import DistillationBatches
from shrinkship.compression.training.loop import Cycle
from shrinkship.compression.training.recovery import recover
from shrinkship.compression.training.stream import RowStream
from shrinkship_bridge.errors import InputError
from tests.compression.digits import TRAIN, VAL, compress, outputs_of, trained
from tests.compression.specimens import Lambda
from tests.compression.test_rounding import error

GOAL = Goal(floor=0.89, teacher=0.9, noise=0.02)


def cost(network, rows):
    return float(Costs.of(network, network.shapes([each[:2] for each in rows])).overall())


def language_model():
    config = transformers.GPT2Config(vocab_size=200, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


class Blocks(nn.Module):
    """The second block adds next to nothing but its bias, and half of the first one's neurons repeat the others."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2))
        self.head = nn.Linear(16, 4)
        for each in (self.first[0].weight, self.first[0].bias):
            each.data[32:] = each.data[:32]
        self.second[2].weight.data *= 1e-3

    def forward(self, x):
        x = x + self.first(x)
        return self.head(x + self.second(x))


@pytest.mark.usefixtures("no_gradients")
def test_a_useless_branch_is_dropped_and_repeated_neurons_are_merged():
    network = capture(Blocks(), rows := (torch.randn(2048, 16),), None)
    target, unseen = 0.4 * cost(network, rows), (torch.randn(256, 16),)
    pruned = prune_by_effect(network, measure_curvature(network, rows, logits=False), rows, target)
    assert [len(each) for each in pruned.weights.values()] == [32, 16, 4]
    assert error(pruned, network, unseen) < error(prune_to_cost(network, rows, target), network, unseen) / 2


@pytest.mark.usefixtures("no_gradients")
def test_a_branch_stays_while_any_of_the_layers_that_it_joins_matters():
    def run(m, x):
        return x + m.join(torch.cat([m.useless(x).relu(), m.needed(x).relu()], 1))

    model = Lambda(run, useless=nn.Linear(16, 64), needed=nn.Linear(16, 64), join=nn.Linear(128, 16))
    model.join.weight[:, :64] *= 1e-4
    network = capture(model, rows := (torch.randn(1024, 16),), None)
    pruned = prune_by_effect(network, measure_curvature(network, rows, False), rows, 0.75 * cost(network, rows))
    assert pruned.parameters < 0.8 * network.parameters
    assert error(pruned, network, rows) < 1e-4


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize(
    "between", [F.glu, lambda x: x[..., :4] * x[..., 4:].mean(1, keepdim=True), lambda x: x[..., :4] + x.shape[0] * 0]
)
def test_selecting_a_position_early_changes_no_output(between):
    model, x = (
        Lambda(lambda m, x: m.b(between(m.a(x))[:, -1]), a=nn.Linear(3, 8), b=nn.Linear(4, 2)),
        torch.randn(5, 6, 3),
    )
    assert torch.allclose(capture(model, (x,), None)(x), model(x), atol=1e-6)


@pytest.mark.usefixtures("no_gradients")
def test_a_language_model_loses_heads_and_neurons_and_distillation_brings_it_nearer_again():
    rows, unseen, task = (torch.randint(200, (512, 8)),), (torch.randint(200, (128, 8)),), ss.Task()
    network = capture(language_model(), rows, None, last_position=True)
    pruned = prune_by_effect(network, measure_curvature(network, rows, False), rows, 0.55 * cost(network, rows))
    assert cost(pruned, rows) < 0.6 * cost(network, rows)
    assert pruned.shapes(unseen)[pruned.outputs[0]] == (128, 200)
    batches = DistillationBatches(network, torch.device("cpu"), task, [Split(rows[0], "train", labelled=False)])
    batches.prepare(timed=False)
    recovered = recover(pruned, batches, batches.stream(), Cycle(epochs=3, rate=0.01))
    assert error(recovered, network, unseen) < 0.9 * error(pruned, network, unseen)


@pytest.mark.usefixtures("no_gradients")
def test_after_its_last_attention_a_transformer_works_on_one_position_and_its_gelu_is_one_operator():
    model, rows = language_model(), (torch.randint(200, (4, 8)),)
    network = capture(model, rows, None, last_position=True)
    assert torch.allclose(network(*rows), model(*rows).logits[:, -1], atol=1e-5)
    shapes = network.shapes(rows)
    assert [shapes[node.name] for node in network.nodes if node.kind == "gelu"] == [(4, 8, 128), (4, 128)]
    assert not any(node.kind == "tanh" for node in network.nodes)


@pytest.mark.usefixtures("no_gradients")
def test_a_lower_resolution_keeps_the_inputs_and_outputs_or_does_not_apply():
    rows, start = (torch.randn(2, 3, 64, 64),), [nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU()]
    network = capture(nn.Sequential(*start, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)), rows, None)
    smaller = lower_resolution(network, network.shapes(rows))
    assert smaller(*rows).shape == (2, 3)
    assert count_macs(smaller, smaller.shapes(rows)) < 0.6 * count_macs(network, network.shapes(rows))
    for end in ([], [nn.Flatten(), nn.Linear(4096, 3)]):
        sized = capture(nn.Sequential(*start, *end), rows, None)
        assert lower_resolution(sized, sized.shapes(rows)) is None


def test_only_images_that_may_be_cropped_change_after_the_first_pass_and_a_spent_iterator_still_gives_rows():
    images = TRAIN[0][:40].view(-1, 1, 8, 8)
    for crop in (False, True):
        stream = RowStream([Split((images, TRAIN[1][:40]), "train")], crop)
        batches = [stream.batch(16) for _ in range(5)]
        assert [each.labels is None for each in batches] == [False] * 3 + [crop] * 2
        assert any(torch.equal(batches[-1].inputs[0][0], each) for each in images) is not crop
    once = Split(TRAIN, "train")
    once.in_memory, once.loader = None, iter([])
    assert len(RowStream([once]).inputs(1000)[0]) == len(once.first)


@pytest.mark.parametrize(
    ("students", "cycles_left", "step"),
    [
        ([], 7, Step(0, CUT)),
        ([(75, 0.899)], 7, Step(1, CUT)),
        ([(75, 0.899)], 1, Step(1, 1)),  # no time to recover from another cut
        ([(75, 0.88)], 7, Step(1, 1)),
        ([(75, 0.87), (75, 0.888)], 6, Step(2, 1)),
        ([(75, 0.7), (75, 0.76)], 6, Step(0, CUT**0.5)),
        ([(75, 0.9), (56, 0.7), (56, 0.76)], 1, Step(1, 1)),
        ([(75, 0.7), (75, 0.76), (87, 0.8), (87, 0.81)], 5, None),
        ([(75, 0.897), (87, 0.898)], 5, Step(1, CUT)),  # a higher floor gave up the first
    ],
)
def test_it_cuts_with_metric_to_spare_trains_without_and_gives_up_a_cut_that_will_not_recover(
    students, cycles_left, step
):
    reached = [Progress(cost, metric, 1) for cost, metric in [(100, 0.9), *students]]
    assert next_step(reached, GOAL, cycles_left) == step


@seed(0)
@given(st.lists(st.tuples(st.floats(1, 99), st.floats(0, 1)), max_size=8), st.floats(0.25, 9))
def test_any_history_gets_a_step_from_one_of_its_checkpoints_and_the_teacher_is_always_among_the_files(students, left):
    reached = [Progress(cost, metric, 1) for cost, metric in [(100, 0.9), *students]]
    index, kept = next_step(reached, GOAL, left) or (0, 1)
    assert index in range(len(reached))
    assert CUT <= kept <= 1
    order = by_likely_size([Checkpoint(each, 0, (), round(each.cost)) for each in reached], GOAL)
    assert set(order) == {at for at, each in enumerate(reached) if each.metric >= GOAL.floor}


def test_a_large_teacher_is_pruned_and_rounded_for_each_runtime_and_updated_by_a_small_patch(monkeypatch):
    monkeypatch.setattr(schedule, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(schedule, "WEIGHTS_PER_TRAINING_ROW", 1)
    teacher, options = trained(width=1024), {"tiers": [ss.Tier("all", max_drop=0.03)], "effort": 18}
    family = compress(teacher, runtimes=["executorch", "onnxruntime"], **options)
    weights = family.record.teacher.stage.parameters
    for variant in family.variants:
        assert "pruned by effect" in variant.stages[0].detail
        assert 8 * variant.download_bytes < 1.5 * weights
        assert (outputs_of(variant, VAL[0]).argmax(1) == VAL[1]).double().mean() >= family.record.floors["all"]
    train, val = ((images.index_fill(1, torch.arange(20, 24), 1), labels) for images, labels in (TRAIN, VAL))
    [update] = compress(trained(x=train[0], width=1024), train=train, val=val, previous=family, **options).variants
    assert 0 < update.patch_bytes < update.download_bytes / 2


def test_a_teacher_past_the_limit_is_refused_before_it_runs():
    with pytest.raises(InputError, match="has 640,000,000 weights, and the most that can be compressed is 500,000,000"):
        compress(nn.Linear(64, 10**7, bias=False, device="meta"))
