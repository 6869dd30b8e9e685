import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn import functional as F

import shrinkship as ss
from shrinkship_bridge.errors import InputError


def logits(seed, rows=8, classes=5):
    return torch.randn(rows, classes, generator=torch.Generator().manual_seed(seed))


def people(count, photos, noise, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count).repeat_interleave(photos)
    centres = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))
    return F.normalize(centres[labels] + noise * torch.randn(len(labels), 16, generator=generator)), labels


def test_the_soft_gradient_keeps_its_size_as_the_temperature_rises():
    def gradient(temperature):
        student = logits(0).requires_grad_()
        ss.Classification(temperature).loss(student, logits(1), None).backward()
        return student.grad.norm()

    assert gradient(16) / gradient(4) == pytest.approx(1, abs=0.1)


def test_the_hard_weight_mixes_in_the_labels_and_unlabelled_rows_have_no_hard_term():
    student, teacher, labels = logits(0), logits(1), torch.arange(8) % 5
    soft = ss.Classification(hard_weight=0).loss(student, teacher, labels)
    assert ss.Classification(hard_weight=0.9).loss(student, teacher, None) == soft
    mixed = ss.Classification(hard_weight=0.25).loss(student, teacher, labels)
    assert mixed == pytest.approx(0.75 * soft + 0.25 * F.cross_entropy(student, labels))


def test_the_accuracy_interval_is_wilsons():
    answers, labels = torch.zeros(100, 1, dtype=torch.long), (torch.arange(100) >= 90).long()
    score = ss.Classification().score(answers, labels)
    assert (score.value, score.low, score.high) == pytest.approx((0.9, 0.8256, 0.9448), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "message"), [(torch.tensor([1, 5]), "run from 1 to 5"), (torch.eye(5)[:2], "one class number a row")]
)
def test_labels_that_do_not_suit_the_model_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        ss.Classification().check(logits(0), labels, "val")


def test_a_next_word_student_does_best_by_copying_the_teacher():
    task, teacher = ss.NextWord(), 2 * logits(0, classes=200)
    student = teacher.clone().requires_grad_()
    task.loss(student, task.lesson(teacher), None).backward()
    assert student.grad.abs().max() < 1e-3
    assert task.loss(logits(1, classes=200), task.lesson(teacher), None) > task.loss(
        teacher, task.lesson(teacher), None
    )


def test_a_vocabulary_saved_on_windows_means_the_same_and_another_order_does_not(tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeffthe\r\ncafé\r\n\r\n".encode())
    task = ss.NextWord(vocabulary=["the", "café"])
    assert ss.NextWord(vocabulary=tmp_path / "words.txt").meaning == task.meaning
    assert ss.NextWord(vocabulary=["café", "the"]).meaning != task.meaning
    with pytest.raises(InputError, match="2 words, and the model scores 5"):
        task.check(logits(0), torch.tensor([0]), "val")


@given(st.integers(0, 50), st.sampled_from([0.1, 0.01]), st.floats(0.2, 2))
def test_the_threshold_never_accepts_more_impostors_than_the_rate(seed, far, noise):
    embeddings, labels = people(40, 3, noise, seed)
    threshold, accepted = ss.Verification(far).operating_point(embeddings, embeddings, labels)
    first, second = torch.triu_indices(120, 120, 1)
    passed, same = (embeddings @ embeddings.T)[first, second] >= threshold, labels[first] == labels[second]
    assert 0.9 * far < passed[~same].double().mean() <= far
    assert accepted == pytest.approx(passed[same].double().mean())


def test_a_rate_that_the_pairs_cannot_measure_is_refused():
    with pytest.raises(InputError, match="too few to measure a false-accept rate of 1e-05"):
        ss.Verification(far=1e-5).check(*people(40, 3, 1), "val")


def test_fewer_people_give_a_wider_interval():
    few, many = (ss.Verification(0.01).score(*people(count, 4, 0.9)) for count in (30, 300))
    assert few.low < few.value < few.high
    assert few.high - few.low > 2 * (many.high - many.low)


def test_a_vocabulary_file_gives_the_same_contract_however_it_was_saved(tmp_path):
    path = tmp_path / "mots é.txt"
    path.write_text("café \n \n the\t\n  \n\n", "utf-8-sig", newline="\r\n")
    assert ss.NextWord(vocabulary=path).meaning == ss.NextWord(vocabulary=["café", " ", " the"]).meaning
    for encoding in "cp1252", "utf-16":
        path.write_text("café\nthe\n", encoding)
        with pytest.raises(InputError, match="save it as UTF-8"):
            ss.NextWord(vocabulary=path)
    with pytest.raises(InputError, match="cannot read the vocabulary"):
        ss.NextWord(vocabulary=tmp_path / "absent.txt")
    with pytest.raises(InputError, match="as a list"):
        ss.Classification(labels="labels.txt")


@pytest.mark.parametrize(
    "labels",
    [{"live": 1, "spoof": 0}, {1: "live", 0: "spoof"}, {"1": "live", "0": "spoof"}, np.array(["spoof", "live"])],
)
def test_labels_go_by_their_numbers_in_any_form(labels):
    assert ss.Classification(labels=labels).assets == {"labels.txt": b"spoof\nlive\n"}


@pytest.mark.parametrize("labels", [{"spoof", "live"}, {"spoof": 0, "live": 2}, ["spoof\r", "live"]])
def test_labels_with_no_clear_numbers_are_refused(labels):
    with pytest.raises(InputError):
        ss.Classification(labels=labels)


def test_labels_must_name_every_class_of_the_data():
    with pytest.raises(InputError, match="names 2 classes, the model scores 5, and val has class 4"):
        ss.Classification(labels=["spoof", "live"]).check(logits(0), torch.tensor([4]), "val")
