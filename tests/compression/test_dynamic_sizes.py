"""Inputs whose length varies: arithmetic on it, and a least size of 0."""

import math

import pytest
import torch
from torch import nn

import shrinkship as ss
from shrinkship.compression.capture import capture
from shrinkship.compression.errors import ExportError
from shrinkship.compression.export.contract import contract_of, read_dynamic
from shrinkship_bridge.errors import InputError
from tests.compression.specimens import Lambda, error, run_file


def arithmetic(m, x):
    y, n = m.layer(x), x.shape[1]
    steps = torch.arange(n)[:, None]
    return (
        y.sum(1) / n**0.5,
        y.sum(1) / math.sqrt(n),
        y.sum(1) * n**2 / (n - 1),
        y[:, : math.ceil(n / 3)].sum(1) + y[:, math.floor(n * 0.4) :].sum(1) + y[:, n // 2],
        (y * (steps < n * 0.6) * (steps != n - 2)).sum(1) + (y > 1 / n).sum(1),
        y.mean(1) + y.amax(1) * min(n, 7) + y.clamp(max=n / 9).mean(1),
        (y * torch.linspace(0, 1, n)[:, None]).sum(1) * math.log(n) * round(n / 2),
        nn.functional.pad(y, (0, 0, 0, -n % 4)).mean(1) * -(-n // 4),
        nn.functional.adaptive_max_pool1d(y.mT, 2),
    )


@pytest.mark.parametrize("suffix", [".pte", ".onnx"])
def test_arithmetic_on_a_length_holds_at_other_lengths(tmp_path, suffix):
    model = Lambda(arithmetic, layer=nn.Linear(3, 4))
    options = {"example_inputs": torch.randn(1, 8, 3), "dynamic_shapes": [{1: (4, 30)}]}
    path = ss.export(model, tmp_path / f"model{suffix}", **options)
    for length in (6, 25):
        x = torch.randn(2, length, 3)
        assert max(map(error, run_file(path, x), model(x))) < 1e-5


def test_a_branch_on_a_length_is_refused_and_not_frozen():
    model = Lambda(lambda m, x: m.layer(x).sum(1) if x.shape[1] > 6 else m.layer(x).mean(1), layer=nn.Linear(3, 4))
    with pytest.raises(ExportError, match=r"not for inputs of shape \[\[2, 4, 3\]\]"):
        capture(model, [torch.randn(4, 8, 3)], dynamic=[{1: (4, 20)}])


def cached(m, token, cache):
    cache = torch.cat([cache, m.key(new := m.table(token))], 1)
    return m.head(((new @ cache.mT).softmax(-1) @ cache)[:, 0]), cache


@pytest.mark.parametrize(("suffix", "precision", "length"), [(".pte", "dynamic", 0), (".onnx", "int8", 4)])
def test_a_cache_starts_empty_and_grows(tmp_path, suffix, precision, length):
    model = Lambda(cached, table=nn.Embedding(20, 8), key=nn.Linear(8, 8), head=nn.Linear(8, 20))
    tokens, shapes = torch.randint(20, (64, 1)), [None, {1: (0, 32)}]
    inputs = tokens, model.key(torch.randn(64, length, 8)).detach()
    student = ss.quantize(model, train=(inputs, tokens[:, 0]), precision=precision, dynamic_shapes=shapes)
    contract = contract_of(student.network, [each[:1] for each in inputs], None, student.dynamic, ss.Task())
    assert str(contract.inputs[1]) == "float32[1, 0..32, 8]"
    path, cache = ss.export(student, tmp_path / f"model{suffix}"), torch.zeros(1, 0, 8)
    for token in tokens[:2].split(1):
        expected, (scores, cache) = model(token, cache), run_file(path, token, cache)
        assert max(map(error, (scores, cache), expected)) < 0.1


def test_a_model_that_cannot_take_an_empty_input_is_refused(tmp_path):
    model = Lambda(lambda m, x: m.layer(x.mean(1)), layer=nn.Linear(3, 4))
    with pytest.raises(InputError, match="NaN or infinity on an empty input"):
        ss.export(model, tmp_path / "model.pte", example_inputs=torch.randn(1, 8, 3), dynamic_shapes=[{1: (0, 9)}])


@pytest.mark.parametrize(
    "sizes",
    [{1: (math.nan, 9)}, {1: (-1, 9)}, {1: (True, 9)}, {1: (9, 2)}, {1: (1.5, 9)}, {1: (1, math.inf)}, {0: (0, 4)}],
    ids=str,
)
def test_bounds_that_are_no_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="dynamic_shapes"):
        read_dynamic([sizes], [torch.zeros(1, 8)], None)


def test_a_dim_without_a_least_size_starts_at_one():
    assert read_dynamic([{1: torch.export.Dim("length", max=9)}], [torch.zeros(1, 8)], None) == [{1: (1, 9)}]
