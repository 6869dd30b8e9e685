import copy
import gc
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shrinkship as ss
from shrinkship_bridge.errors import FormatError, InputError
from tests.compression.digits import TEST, TRAIN, VAL, X, Y, compress, outputs_of, trained

TIERS = [ss.Tier("entry", max_drop=0.25), ss.Tier("flagship", min_ram_mb=6000, max_drop=0.05)]


@pytest.fixture(scope="module")
def teacher():
    return trained()


@pytest.fixture(scope="module")
def family(teacher):
    before = copy.deepcopy(teacher.state_dict())
    family = compress(teacher, test=TEST, tiers=TIERS, effort=10)
    assert teacher.training
    assert all(torch.equal(before[name], tensor) for name, tensor in teacher.state_dict().items())
    return family


def test_each_metric_is_that_of_the_file_and_each_tier_has_a_variant_over_its_floor(family):
    for variant in family.variants:
        assert variant.metric == pytest.approx(
            (outputs_of(variant, VAL[0]).argmax(1) == VAL[1]).double().mean().item(), abs=0.005
        )
        assert variant.test.low < variant.test.value < variant.test.high
    assert family.record.floors["flagship"] >= family.record.teacher.stage.score.value - 0.05
    assert all(any(variant.metric >= floor for variant in family.variants) for floor in family.record.floors.values())


def test_the_teachers_score_on_test_is_recorded(family, teacher):
    with torch.no_grad():
        right = copy.deepcopy(teacher).eval()(TEST[0]).argmax(1) == TEST[1]
    assert family.record.teacher.test.value == pytest.approx(right.double().mean().item(), abs=0.005)


def test_every_stage_has_every_figure_beside_the_teachers(family):
    teacher = family.record.teacher.stage
    for stage in (teacher, *(stage for variant in family.variants for stage in variant.stages)):
        assert None not in (stage.parameters, stage.macs, stage.size_bytes, stage.peak_memory_bytes, stage.delegated)
        assert 0 < stage.p50_ms <= stage.p95_ms
    assert teacher.macs == 64 * 96 + 96 * 10
    assert min(variant.download_bytes for variant in family.variants) < teacher.download_bytes / 6


def test_a_saved_family_loads_whole_and_a_changed_file_is_noticed(family, tmp_path):
    family.save(tmp_path / "v 1")
    loaded = ss.Family.load(tmp_path / "v 1")
    assert loaded.record == family.record
    path = loaded.variants[0].path
    del loaded
    gc.collect()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FormatError, match="has changed"):
        ss.Family.load(tmp_path / "v 1")


def test_a_budget_that_nothing_meets_is_an_error_that_keeps_the_other_tiers(teacher):
    tiers = [ss.Tier("watch", max_drop=0.1, max_macs=10), ss.Tier("phone", min_ram_mb=2000, max_drop=0.1)]
    with pytest.raises(
        ss.UnmetTierError, match=r"(?s)'watch'.*the budget is 10.*knee.*lower input resolution"
    ) as raised:
        compress(teacher, tiers=tiers)
    assert list(raised.value.family.record.floors) == ["phone"]


def test_a_floor_that_holds_on_val_but_not_on_test_is_not_passed_and_no_other_file_is_tried(teacher, capsys):
    with pytest.raises(ss.UnmetTierError, match=r"met its floor on val, but has 0\.\d+ on test") as raised:
        compress(teacher, tiers=[ss.Tier("all", min_metric=0.6)], test=(TEST[0], TEST[1].roll(1)), effort=6.5)
    assert raised.value.family is None
    assert capsys.readouterr().err.count("executorch, ") == 1


def test_an_interrupted_search_carries_on_from_its_last_cycle_with_the_work_that_it_had_left(teacher):
    class Counting(ss.Classification):
        batches, most = 0, 600

        def loss(self, *given):
            Counting.batches += 1
            if Counting.batches > Counting.most:
                raise KeyboardInterrupt
            return super().loss(*given)

    with pytest.raises(KeyboardInterrupt):
        compress(teacher, task=Counting(), effort=11)
    Counting.batches, Counting.most = 0, 10**6
    assert re.search(r"resumed after \d cycle", compress(teacher, task=Counting(), effort=11).summary())
    resumed, Counting.batches = Counting.batches, 0
    compress(teacher, task=Counting(), effort=11)
    assert Counting.batches - 650 < resumed < Counting.batches - 100


def test_a_given_student_learns_from_unlabelled_rows_and_ships_for_both_runtimes(teacher):
    student = nn.Sequential(nn.Linear(64, 24), nn.Tanh(), nn.Linear(24, 10))
    few = TRAIN[0][:10], TRAIN[1][:10]
    runtimes = ["executorch", "onnxruntime"]
    family = compress(teacher, train=few, unlabeled=TRAIN[0], students=[student], runtimes=runtimes)
    assert sorted(variant.runtime for variant in family.variants) == runtimes
    assert all("given student 1" in variant.stages[0].detail for variant in family.variants)


def test_a_task_of_the_users_own_sets_the_loss_and_the_metric():
    class Regression(ss.Task):
        name = "negative error"

        def metric(self, outputs, labels):
            return -(outputs[:, 0] - labels).abs().mean()

    teacher = trained(1, lambda outputs, labels: F.mse_loss(outputs[:, 0], labels.float()))
    family = compress(teacher, task=Regression(), tiers=[ss.Tier("all", max_drop=0.3)])
    [variant] = family.variants
    assert family.record.metric == "negative error"
    assert variant.metric == pytest.approx(-(outputs_of(variant, VAL[0])[:, 0] - VAL[1]).abs().mean().item(), abs=0.01)


def test_each_face_variant_has_its_own_threshold_and_space():
    teacher = trained(16, lambda outputs, labels: F.cross_entropy(8 * F.normalize(outputs), labels))
    family = compress(teacher, task=ss.Verification(far=0.01), tiers=TIERS, test=TEST, effort=10)
    first, second = torch.triu_indices(400, 400, 1)
    impostors = VAL[1][first] != VAL[1][second]
    embeddings = {
        each.signed.space: F.normalize(outputs_of(v, VAL[0]))
        for each, v in zip(family.record.variants, family.variants, strict=True)
    }
    assert len(embeddings) == len(family.variants)
    for signed in (each.signed for each in family.record.variants):
        for space, threshold in {signed.space: signed.threshold, **signed.cross_thresholds}.items():
            cosines = (embeddings[space] @ embeddings[signed.space].T)[first, second]
            assert (cosines[impostors] >= threshold).double().mean().item() == pytest.approx(0.01, abs=0.003)
    first, second = torch.triu_indices(len(TEST[1]), len(TEST[1]), 1)
    same = TEST[1][first] == TEST[1][second]
    for variant in family.variants:
        held_out = F.normalize(outputs_of(variant, TEST[0]))
        accepted = ((held_out @ held_out.T)[first, second] >= variant.threshold).double()
        assert variant.test.value == pytest.approx(accepted[same].mean().item(), abs=5e-4)
        assert f"{variant.name} has a false-accept rate" in family.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": (X[:, :60], Y)}, r"cannot run on a batch of the data, float32\[3, 60\]"),
        ({"val": (X.view(-1, 8, 8), Y)}, r"val has rows of float32\[8, 8\], and train has float32\[64\]"),
        ({"val": (X, Y + 1)}, "labels of val run from 1 to 10"),
        ({"tiers": [ss.Tier("a"), ss.Tier("b")]}, "match the same devices"),
        ({"students": [nn.Linear(64, 3)]}, "a student gives outputs of shape"),
        ({"runtimes": ["coreml"]}, "runtimes is a list"),
        ({"max_minutes": 0}, "max_minutes"),
        ({"max_minutes": "5"}, "max_minutes must be a number"),
        *(({"effort": each}, "effort is a family's effort") for each in (0, "60", [], (5, -1), True, float("nan"))),
        ({"device": "cuda:99"}, "cannot train on"),
    ],
)
def test_bad_arguments_are_named_before_any_training(teacher, options, message):
    with pytest.raises(InputError, match=message):
        compress(teacher, **options)


def test_named_inputs_in_another_order_are_not_swapped(teacher):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = teacher

        def forward(self, top, bottom):
            return self.whole(torch.cat([top, bottom], 1))

    train = {"top": TRAIN[0][:, :32], "bottom": TRAIN[0][:, 32:], "labels": TRAIN[1]}
    val = {"labels": VAL[1], "bottom": VAL[0][:, 32:], "top": VAL[0][:, :32]}
    assert compress(Halves(), train=train, val=val, effort=6).variants[0].metric > 0.8
    with pytest.raises(InputError, match=r"val has the inputs \['top'\]"):
        compress(Halves(), train=train, val={"top": val["top"], "labels": VAL[1]})
