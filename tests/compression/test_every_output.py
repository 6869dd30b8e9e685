"""A floor covers the outputs that the metric does not read, and training keeps them close to the teacher's."""

import math

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.data import Rows
from shrinkship.compression.export import check_other_shape
from shrinkship.compression.export.contract import contract_of
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.outputs.agreement import Agreement, Deviation, capped_metric, default_limit
from shrinkship.compression.outputs.metric_probe import MetricProbe
from shrinkship.compression.outputs.parts import parts_of, worst_part
from shrinkship.compression.training.augmentation import find_augmentations
from tests.compression.digits import TRAIN, VAL, compress, trained
from tests.compression.specimens import Lambda, run_file


def task(metric, **members):
    return type("Own", (ss.Task,), {"metric": lambda _, outputs, labels: metric(outputs, labels), **members})()


def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean()


def nearest_neighbour(vectors, labels):
    return (labels[torch.cdist(vectors, vectors).fill_diagonal_(math.inf).argmin(1)] == labels).float().mean()


def off_by(got, wanted):
    return float((got - wanted).norm() / (wanted - wanted.mean(0)).norm())


@pytest.fixture(scope="module")
def detector():
    """A class, and beside it four pixel coordinates that have nothing to do with the class."""
    body = trained().eval()
    return Lambda(
        lambda m, x: {"scores": m.body(x), "boxes": 320 + 400 * m.boxes(m.body[:3](x))},
        body=body,
        boxes=nn.Linear(96, 4),
    ).requires_grad_(False)


def test_boxes_stay_close_under_the_default_task(detector):
    family = compress(detector, tiers=[ss.Tier("all", max_drop=0.04)])
    [variant] = family.variants
    assert off_by(run_file(variant.path, VAL[0])[1], detector(VAL[0])["boxes"]) <= 0.1
    assert family.record.output_names == ("scores", "boxes")
    assert "Held within 10.0% of their spread, as the metric does not read them: output 'boxes'" in family.summary()
    free = compress(detector, tiers=[ss.Tier("all", max_drop=0.04)], max_deviation=math.inf)
    assert off_by(run_file(free.variants[0].path, VAL[0])[1], detector(VAL[0])["boxes"]) > 0.1


def test_columns_that_an_own_loss_and_metric_both_skip_are_trained_and_held(detector):
    joined = Lambda(lambda m, x: torch.cat([m.inner(x)["scores"], m.inner(x)["boxes"] / 64], 1), inner=detector)
    own = task(
        lambda outputs, labels: accuracy(outputs[:, :10], labels),
        loss=lambda _, ours, theirs, labels: F.cross_entropy(ours[:, :10], theirs[:, :10].softmax(1)),
    )
    student = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 14))
    family = compress(joined, task=own, students=[student], max_deviation=0.25, effort=14)
    [variant] = family.variants
    assert "given student" in variant.stages[0].detail
    assert off_by(run_file(variant.path, VAL[0])[0][:, 10:], joined(VAL[0])[:, 10:]) <= 0.25


def test_a_stage_trains_the_outputs_after_the_first(detector):
    student = Lambda(
        lambda m, x: (m.scores(x), 320 + 100 * m.boxes(x)), scores=nn.Linear(64, 10), boxes=nn.Linear(64, 4)
    )
    wanted = detector(VAL[0])["boxes"]
    errors = [off_by(ss.distill(detector, student, train=TRAIN, epochs=n)(VAL[0])[1], wanted) for n in (0, 30)]
    assert errors[1] < 0.7 < 1 < errors[0]  # a linear student can come no closer than about a half


def joined_outputs():
    labels = torch.arange(200) % 3
    scores = (F.one_hot(labels) + 0.2 * torch.randn(200, 3)).softmax(1)
    return scores, 640 * torch.rand(200, 4), labels


@pytest.mark.parametrize("dim", [1, 2])
def test_scores_of_zero_are_not_lost_beside_pixel_boxes(dim):
    whole = torch.cat([640 * torch.rand(50, 4, 30), torch.rand(50, 80, 30) ** 8 * torch.rand(80, 1)], 1).movedim(1, dim)
    parts = parts_of([whole])
    assert [(part.dim, part.columns) for part in parts] == [(dim, (0, 1, 2, 3)), (dim, tuple(range(4, 84)))]
    share, part = worst_part(parts, [whole.index_fill(dim, torch.arange(4, 84), 0)], [whole])
    assert (share > 1, part.describe()) == (True, "columns 4 to 83 of output 0")


def test_a_softmax_with_rare_classes_is_one_part():
    assert len(parts_of([(torch.randn(64, 500) + torch.linspace(0, -30, 500)).softmax(1)])) == 1


@pytest.mark.parametrize(
    ("arrange", "metric", "unread"),
    [
        (lambda s, b: (s, b), lambda o, y: accuracy(o[0], y), ["output 1"]),
        (lambda s, b: (b, s), lambda o, y: accuracy(o[1], y), ["output 0"]),
        (lambda s, b: (s, b.long()), lambda o, y: accuracy(o[0], y), ["output 1"]),
        (lambda s, b: (s,), accuracy, []),
        (lambda s, b: (torch.cat([b, s], 1),), lambda o, y: accuracy(o[:, 4:], y), ["columns 0 to 3 of output 0"]),
        (
            lambda s, b: (torch.cat([s, b / 640], 1),),
            lambda o, y: accuracy(o[:, :3], y),
            ["columns 3 to 6 of output 0"],
        ),
    ],
)
def test_the_probe_finds_what_a_metric_does_not_read(arrange, metric, unread):
    scores, boxes, labels = joined_outputs()
    assert [
        part.describe() for part in MetricProbe(task(metric), arrange(scores, boxes), labels).unread_parts()
    ] == unread


def test_scores_that_hardly_move_a_mean_error_count_as_unread():
    scores, boxes, _ = joined_outputs()
    whole = torch.cat([boxes, scores], 1)
    probe = MetricProbe(task(lambda outputs, labels: -(outputs - labels).abs().mean()), [whole], whole)
    assert [part.describe() for part in probe.unread_parts()] == ["columns 4 to 6 of output 0"]


def test_embeddings_are_known_by_what_the_metric_does_with_them():
    people = torch.arange(40).repeat(5)
    centres = torch.randn(40, 24)
    vectors, others = (centres[people] + 0.4 * torch.randn(200, 24) for _ in range(2))
    logits = 5 * F.one_hot(people) + torch.randn(200, 40)

    def found(metric, *outputs, labels=people, names=(), **members):
        return MetricProbe(task(metric, **members), outputs, labels).embeddings(names)

    assert found(nearest_neighbour, vectors) == (0,)
    assert found(lambda o, y: nearest_neighbour(o[1], y), logits, vectors) == (1,)
    assert found(lambda o, y: (y[(o[0] @ o[1].T).argmax(1)] == y).float().mean(), vectors, others) == (0, 1)
    assert found(lambda o, y: F.cosine_similarity(o, y).mean(), vectors, labels=centres[people]) == (0,)
    assert found(lambda o, y: accuracy(o[0], y), logits, F.normalize(vectors)) == (1,)
    assert found(lambda o, y: accuracy(o[0], y), logits, vectors, names=("logits", "image_embeds")) == (1,)
    assert found(lambda o, y: accuracy(o[0], y), logits, vectors, embeddings=[1]) == (1,)
    assert found(nearest_neighbour, vectors, embeddings=()) == ()
    for scores in (logits, logits.softmax(1), (9 * logits).softmax(1)):
        assert found(accuracy, scores) == ()
    assert found(lambda o, y: -F.cross_entropy(o, y), logits) == ()
    assert found(lambda o, y: ((o > 0) == y).float().mean(), vectors, labels=centres[people] > 0) == ()
    assert found(lambda o, y: ((o.sigmoid() > 0.5) == y).float().mean(), vectors, labels=centres[people] > 0) == ()
    assert found(lambda o, y: nearest_neighbour(o.flatten(1), y), vectors[..., None, None]) == (0,)
    assert found(lambda o, y: nearest_neighbour(o.float(), y), (20 * vectors).to(torch.int8)) == (0,)
    assert found(lambda o, y: -(o - y).abs().mean(), vectors, labels=centres[people]) == ()
    assert found(lambda o, y: -(o.sum(1) - y).abs().mean(), vectors, labels=centres[people].sum(1)) == ()


@given(st.floats(0, 1), st.floats(0, 5), st.floats(0.01, 0.5))
def test_the_search_never_takes_a_student_that_is_too_far_off_for_one_over_the_floor(metric, share, limit):
    deviation = Deviation(share, limit)
    steered = capped_metric(metric, deviation, lowest_floor=0.8, span=0.1)
    assert steered <= metric
    assert (steered >= 0.8) == (metric >= 0.8 and not deviation.too_far)


def test_the_limit_follows_the_strictest_tier():
    limits = [default_limit(*pair) for pair in ((0.9, 0.9), (0.9, 0.89), (0.9, 0.86), (-50, -52), (0.9, 0.1))]
    assert limits == pytest.approx([0.05, 0.05, 0.1, 0.1, 0.25])


def centre_of_brightness(images):
    weights = images.sum((1, 2))
    return (weights * torch.arange(32)).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("outputs", "own", "invariant"),
    [
        (lambda x: (x.mean((2, 3)), x.amax((2, 3))), False, 2),
        (lambda x: (x.mean((2, 3)), centre_of_brightness(x)), False, 0),
        (lambda x: (torch.cat([1000 * x.mean((2, 3)), centre_of_brightness(x) / 32], 1),), True, 0),
        (centre_of_brightness, True, 0),
    ],
)
def test_images_keep_their_cached_outputs_only_under_changes_that_move_none_of_them(outputs, own, invariant):
    images = torch.zeros(128, 3, 32, 32)
    for image, (top, left) in zip(images, torch.randint(3, 25, (128, 2)), strict=True):
        image[:, top : top + 4, left : left + 4] = 0.1 + torch.rand(3, 1, 1)
    teacher = Forward(capture(Lambda(lambda _, x: outputs(x)), [images]), torch.device("cpu"))
    assert len(find_augmentations(teacher, ss.Task() if own else ss.Classification(), images)[1]) == invariant


def test_a_class_whose_mirror_image_is_another_class_rules_out_flips():
    def scores(x):
        side = centre_of_brightness(x) > 15.5
        return torch.cat(
            [40 * x[:, :2].mean((2, 3)), x[:, 2, 0, :1].add(x[:, 2, 0, -1:]) * torch.cat([side, ~side], 1)], 1
        )

    images = torch.rand(128, 3, 1, 1).mul(0.1).expand(128, 3, 32, 32).clone()
    images[:, 2] = 0
    teacher = Forward(capture(Lambda(lambda _, x: scores(x)), [images]), torch.device("cpu"))
    assert len(find_augmentations(teacher, ss.Classification(), images)[1]) == 2
    images[:2, 2, :, :8] = 2
    assert [len(each) for each in find_augmentations(teacher, ss.Classification(), images)] == [2, 1]


def test_five_heads_that_a_metric_reads_alike_are_all_read():
    labels = torch.randint(4, (200, 5))
    heads = [F.one_hot(each) + 0.1 * torch.randn(200, 4) for each in labels.T]
    metric = task(lambda o, y: sum(map(accuracy, o, y.T)) / 5)
    assert MetricProbe(metric, heads, labels).unread_parts() == []


@pytest.mark.parametrize(
    ("finish", "named", "held"),
    [(lambda x: x, (), ["columns 3 to 6 of output 0"]), (lambda x: x.softmax(1), (), []), (lambda x: x, "abcdefg", [])],
)
def test_the_default_task_holds_a_box_that_is_joined_to_its_scores(finish, named, held):
    scores, boxes, labels = joined_outputs()
    rows = Rows((torch.cat([9 * scores, boxes / 640], 1),), labels)
    found = Agreement.find(
        ss.Classification(labels=list(named)), rows, lambda r: (finish(r.inputs[0]),), 0.05, ((), ())
    )
    assert [part.describe() for part in found.held] == held


def test_export_refuses_a_file_whose_scores_are_lost_beside_its_boxes(tmp_path):
    def detector(gain):
        return Lambda(lambda _, x: torch.cat([320 + 99 * x[:, :4], gain * x[:, 4:].sigmoid()], 1))

    rows = torch.randn(16, 8)
    network, path = capture(detector(1), [rows]), ss.export(detector(0), tmp_path / "m.onnx", example_inputs=rows[:1])
    with pytest.raises(ss.ExportError, match="disagrees"):
        check_other_shape(network, contract_of(network, [rows[:1]], None, [{}], ss.Task()), [rows], path)
