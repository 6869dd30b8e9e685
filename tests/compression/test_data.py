import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import shrinkship as ss
from shrinkship.compression.data import Split
from shrinkship_bridge.errors import InputError
from tests.compression.specimens import mlp

X, Y = torch.arange(300 * 64).view(300, 64) / 1024, torch.arange(300) % 10


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


FORMS = {
    "tensors": (X, Y),
    "a list of two tensors": [X, Y],
    "float64 arrays": (X.double().numpy(), Y.numpy()),
    "Fortran order, and labels in a list": (np.asfortranarray(X.numpy()), Y.tolist()),
    "dataset": TensorDataset(X, Y),
    "loader": DataLoader(TensorDataset(X, Y), 7),
    "stream": Stream(),
    "list of pairs": list(zip(X, Y.tolist(), strict=True)),
    "list of array pairs": list(zip(X.double().numpy(), Y.numpy(), strict=True)),
    "mapping": {"input": X, "labels": Y},
    "list of mappings": [{"input": x, "label": y} for x, y in zip(X, Y, strict=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_rows(form):
    rows = Split(FORMS[form], "val").read()
    assert rows.inputs[0].dtype == torch.float32
    assert torch.equal(*rows.inputs, X)
    assert torch.equal(rows.labels, Y)


def test_a_loader_trains_a_student():
    assert ss.distill(mlp(), train=FORMS["loader"], epochs=0.2)(X).shape == (300, 10)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "no labels"),
        (TensorDataset(X), "no labels"),
        ((X, Y[:-1]), "300, 299"),
        ((X[:0], Y[:0]), "empty"),
        ([], "empty"),
        (TensorDataset(X[:0], Y[:0]), "empty"),
        ((X / 0, Y), "NaN"),
        ((X, ["cat"] * 300), "no array of numbers"),
        ("images/", "DataLoader"),
        ((batch for batch in [(X, Y)]), "DataLoader"),
        ([(X[0], 1), (X[1, :5], 2), (X[2], 3)], "one shape"),
        (DataLoader([(X, Y), (X[:, :5], Y)], None), "one shape"),
        (DataLoader(TensorDataset(X, Y), None), "batches"),
    ],
)
def test_bad_data_is_refused_with_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        Split(data, "train").read()


@pytest.mark.parametrize("stage", [ss.distill, ss.prune])
def test_labels_past_the_last_class_are_refused(stage):
    with pytest.raises(InputError, match="classes 0 to 9"):
        stage(mlp(), train=(X, Y + 1))
