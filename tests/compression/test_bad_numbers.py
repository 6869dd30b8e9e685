"""Numbers that would give a wrong result, or none, are refused by name."""

import math
import traceback

import pytest
import safetensors.torch
import torch

import shrinkship as ss
from shrinkship.keys import make_key
from shrinkship_bridge.errors import InputError
from tests.compression.digits import TRAIN, VAL, compress, trained
from tests.compression.specimens import Lambda


class OwnAccuracy(ss.Task):
    def metric(self, outputs, labels):
        return (outputs.argmax(1) == labels).float().mean()


@pytest.fixture(scope="module")
def teacher():
    return trained()


@pytest.mark.parametrize(
    ("floor", "task", "message"),
    [
        ({"max_drop": 3}, None, r"for 3%, write 0\.03"),
        ({"max_drop": 1}, OwnAccuracy(), r"for 1%, write 0\.01"),
        ({"max_drop": 0.999}, None, "anything would pass"),
        ({"min_metric": 90}, None, r"for 90%, write 0\.9"),
        ({"min_metric": -1}, None, "runs from 0 to 1"),
        ({"max_drop": math.nan}, OwnAccuracy(), "needs a number"),
        ({"min_metric": -math.inf}, OwnAccuracy(), "needs a number"),
        ({"max_p95_ms": math.nan}, None, "max_p95_ms"),
    ],
)
def test_a_floor_that_means_nothing_is_refused(teacher, floor, task, message):
    with pytest.raises(InputError, match=message):
        compress(teacher, tiers=[ss.Tier("all", **floor)], task=task)


@pytest.mark.parametrize("limit", [5, 0, -0.1, math.nan])
def test_a_deviation_is_a_share(teacher, limit):
    with pytest.raises(InputError, match="max_deviation is a share"):
        compress(teacher, max_deviation=limit)


def test_a_metric_of_nan_sets_no_floor(teacher):
    task = type("Broken", (ss.Task,), {"metric": lambda *_: math.nan})()
    with pytest.raises(InputError, match="is nan"):
        compress(teacher, task=task)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda outputs: outputs.log().mean(), "NaN or infinite"),
        (lambda outputs: (outputs - outputs.detach()).square().mean().sqrt(), "NaN or infinite"),
        (lambda outputs: outputs.detach().mean(), "worked out from the student's outputs"),
        (lambda outputs: outputs.mean(1), "one number"),
    ],
)
@pytest.mark.parametrize("epochs", [0.2, 5])
def test_a_loss_that_teaches_nothing_gives_no_student(teacher, loss, message, epochs):
    task = type("Broken", (OwnAccuracy,), {"loss": lambda _, outputs, *__: loss(outputs)})()
    with pytest.raises(InputError, match=message):
        ss.distill(teacher, train=TRAIN, task=task, epochs=epochs)


def test_a_rare_batch_with_no_gradient_is_skipped(teacher):
    batches = iter(range(10_000))

    class Unlucky(ss.Classification):
        def loss(self, *arguments):
            return super().loss(*arguments) * (math.nan if next(batches) % 7 == 0 else 1)

    assert (ss.distill(teacher, train=TRAIN, task=Unlucky())(VAL[0]).argmax(1) == VAL[1]).float().mean() > 0.9


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        *(
            (stage, {"epochs": bad})
            for stage in (ss.distill, ss.prune, ss.quantize)
            for bad in (-1, math.nan, math.inf)
        ),
        (ss.prune, {"seed": math.nan}),
        (ss.prune, {"rounds": 1.5}),
        (ss.prune, {"threshold": math.nan}),
        (ss.prune, {"sparsity": math.nan}),
        (ss.quantize, {"keep_wide": 0.5}),
    ],
)
def test_counts_and_sizes_are_checked(teacher, stage, options):
    with pytest.raises(InputError, match=next(iter(options))):
        stage(teacher, train=TRAIN, **options)


@pytest.mark.parametrize("make", [lambda: ss.NextWord(top_k=0), lambda: ss.Classification(temperature=math.inf)])
def test_a_tasks_settings_are_checked(make):
    with pytest.raises(InputError, match=r"top_k|temperature"):
        make()


def test_a_students_state_loads_into_another_and_changes_no_third(teacher, tmp_path):
    start = ss.prune(teacher, train=TRAIN, epochs=0)
    first, second = (ss.quantize(start, train=TRAIN, bits=bits) for bits in (8, 2))
    before = start(VAL[0])
    safetensors.torch.save_file(first.state_dict(), tmp_path / "student")
    assert not torch.equal(first(VAL[0]), second(VAL[0]))
    second.load_state_dict(safetensors.torch.load_file(tmp_path / "student"))
    assert torch.equal(first(VAL[0]), second(VAL[0]))
    assert torch.equal(start(VAL[0]), before)
    assert sum(each.numel() for each in start.parameters()) == start.weight_count


def test_a_tilde_is_the_home_folder(teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("text")
    assert ss.export(teacher, "~/out/m.onnx", example_inputs=VAL[0][:1]) == tmp_path / "out/m.onnx"
    family = ss.Family.from_files(["~/out/m.onnx"], val=VAL, assets={"notes.txt": "~/notes"})
    assert family.assets["notes.txt"].read_text() == "text"
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda key, teacher: ss.export(teacher, f"{key}.pte", example_inputs=VAL[0][:1]),
        lambda key, teacher: compress(teacher, assets={"notes.txt": key}),
        lambda key, teacher: compress(teacher, device=key),
        lambda key, _: ss.NextWord(vocabulary=key),
        lambda key, _: ss.Family.load(key),
        lambda key, _: ss.Family.from_files([key], val=VAL),
    ],
)
def test_a_key_in_place_of_a_path_is_in_no_traceback(teacher, tmp_path, call):
    key = make_key(tmp_path / "key.pem").read_text()
    with pytest.raises(InputError, match="holds a private key") as raised:
        call(key, teacher)
    assert key.splitlines()[1][-20:] not in "".join(traceback.format_exception(raised.value))


def test_a_private_key_is_no_asset(teacher, tmp_path):
    with pytest.raises(InputError, match=r"the asset key\.pem holds a private key"):
        compress(teacher, assets={"key.pem": make_key(tmp_path / "key.pem")})


def test_a_model_that_gives_only_its_decision_is_told_why_it_cannot_be_trained(teacher):
    decisions = Lambda(lambda m, x: (m.scores(x) > 0).float(), scores=teacher)
    with pytest.raises(InputError, match="return the scores from before that step"):
        ss.distill(decisions, train=TRAIN)
