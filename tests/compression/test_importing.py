"""Files made elsewhere are measured and shipped as a device will run them."""

import math

import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn

import shrinkship as ss
from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import describe
from shrinkship.compression.from_files.input_order import bind, shared_order
from shrinkship.compression.quiet import quietly
from shrinkship_bridge import Bridge, runtimes
from shrinkship_bridge.errors import InputError
from tests.compression.onnx_files import linear_file
from tests.compression.specimens import Lambda

RANDOM = np.random.default_rng(0)
X = torch.tensor(RANDOM.normal(size=(120, 12))).float()
SCORES, BOXES, EYES = RANDOM.normal(size=(3, 12, 4))
Y = torch.tensor((X.numpy() @ SCORES).argmax(1))
NAMED = {"c": X[:, 8:], "a": X[:, :4], "labels": Y, "b": X[:, 4:8]}


def plain_pte(path, model, *inputs, **named):
    """With no delegate."""
    with quietly():  # ExecuTorch warns of deprecations in its own code
        from executorch.exir import to_edge

        path.write_bytes(to_edge(torch.export.export(model, inputs, named)).to_executorch().buffer)
    return path


def scorer(function):
    return Lambda(function, weights=nn.Buffer(torch.tensor(SCORES).float()))


def test_weights_in_another_file_reach_the_device_and_the_exporters_notes_do_not(server, tmp_path):
    saving = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    path = linear_file(tmp_path / "made/m.onnx", SCORES, note="/home/someone/train.py", **saving)
    family = ss.Family.from_files([path], val=(X, Y))
    assert b"train.py" not in family.variants[0].path.read_bytes()
    (tmp_path / "made/weights.bin").unlink()
    server.ship("folded", family)
    model = Bridge.from_config(server.device_json(tmp_path / "device.json", "folded"), tmp_path).model("folded")
    assert model.update().status == "activated"
    assert model.run(X[:1].numpy())[0] == pytest.approx(X[:1].numpy() @ SCORES, abs=1e-4)
    with pytest.raises(ExportError, match=r"m\.onnx: its weights are in another file.*weights\.bin"):
        ss.Family.from_files([path], val=(X, Y))


def test_named_inputs_are_bound_by_name_in_every_file(tmp_path):
    paths = [linear_file(tmp_path / f"{order}.onnx", SCORES, inputs=list(order)) for order in ("bac", "cba")]
    family = ss.Family.from_files(paths, val=NAMED | {"unused": X}, ranges={"a": (-9, 9)})
    assert [(spec.name, spec.high) for spec in family.contract.inputs] == [("b", None), ("a", 9), ("c", None)]
    for variant in family.variants:
        [scores] = runtimes.load(variant.runtime, variant.path)([NAMED[name][:1].numpy() for name in "bac"])
        assert (variant.metric, scores) == (1, pytest.approx(X[:1].numpy() @ SCORES, abs=1e-4))
    again = ss.Family.from_files(paths[1], val=NAMED, ranges=[None, (-9, 9), None], previous=family)
    assert again.contract == family.contract


def test_a_pte_file_is_bound_by_its_names_or_refused_if_another_order_is_better(tmp_path):
    model, call = scorer(lambda m, a, b, c: torch.cat([a, b, c], 1) @ m.weights), X[:1].split(4, 1)
    named = plain_pte(
        tmp_path / "named.pte", model, **{key: each.clone() for key, each in zip("abc", call, strict=True)}
    )
    family = ss.Family.from_files([named], val=NAMED)
    assert ([spec.name for spec in family.contract.inputs], family.variants[0].metric) == (["a", "b", "c"], 1)
    assert family.record.variants[0].signed.backends == ()
    with pytest.raises(InputError, match=r"plain\.pte: it scores 1.0000 on the inputs in the order a, b, c"):
        ss.Family.from_files([plain_pte(tmp_path / "plain.pte", model, *map(torch.clone, call))], val=NAMED)


def test_the_contract_takes_the_order_that_is_hardest_to_change():
    given, shipped, ours, theirs = map(tuple, ("abcx", "cab", "bac", "cba"))
    assert shared_order([theirs], [ours], given, shipped) == theirs
    assert shared_order([None], [ours], given, shipped) == tuple("abc")
    assert shared_order([], [ours, theirs], given, shipped) == shipped
    assert shared_order([], [None, ours], given, ("other",)) == ours
    assert shared_order([None], [None], given, shipped) == given


@given(st.permutations("abcd"), st.permutations("abcd"), st.integers(1, 4))
def test_binding_follows_the_names_whatever_their_order(keywords, names, count):
    assert bind(keywords, [name.upper() for name in names[:count]]) == tuple(names[:count])
    assert bind(keywords, ["w", "x", "y", "z"]) is None
    with pytest.raises(InputError, match="it takes the inputs"):
        bind(keywords, ["z", *names[1:]])


@pytest.mark.parametrize(
    ("names", "weights", "message"),
    [
        (["scores", "eyes", "boxes"], [SCORES, EYES, BOXES], "export 'eyes' at one position"),
        (["p", "q", "r"], [SCORES, EYES, BOXES], "give their outputs in different orders"),
        (["scores", "boxes", "eyes"], [SCORES, BOXES, 0.7 * EYES], "disagree.*output 'eyes' is off by"),
    ],
)
def test_variants_whose_outputs_differ_are_no_family(tmp_path, names, weights, message):
    first = linear_file(tmp_path / "a.onnx", [SCORES, BOXES, EYES], outputs=["scores", "boxes", "eyes"])
    with pytest.raises(InputError, match=message):
        ss.Family.from_files([first, linear_file(tmp_path / "b.onnx", weights, outputs=names)], val=(X, Y))


def test_variants_that_agree_are_kept_and_one_under_the_floor_is_named(tmp_path):
    weights = {"a": [SCORES, BOXES], "b": [SCORES, 1.02 * BOXES], "c": [EYES, BOXES]}
    paths = [linear_file(tmp_path / f"{key}.onnx", each, outputs=["scores", "boxes"]) for key, each in weights.items()]
    family = ss.Family.from_files(paths, val=(X, Y))
    assert [each.name for each in family.variants] == ["a.onnx", "b.onnx"]
    assert family.record.output_names == ("scores", "boxes")
    assert "c.onnx is left out" in family.summary()


def test_a_file_that_keeps_state_between_calls_cannot_be_signed(tmp_path):
    model = scorer(lambda m, x: x @ m.weights + m.calls.add_(1))
    model.calls = nn.Buffer(torch.zeros(1))
    with pytest.raises(ExportError, match="keeps state between calls"):
        ss.Family.from_files([plain_pte(tmp_path / "counter.pte", model, X[:1])], val=(X, Y))


@pytest.mark.parametrize(
    ("ir", "opset", "version"), [(8, 13, "1.17"), (10, 18, "1.18"), (10, 22, "1.21"), (99, 18, None)]
)
def test_an_onnx_file_needs_the_oldest_runtime_that_reads_it(tmp_path, ir, opset, version):
    assert describe(linear_file(tmp_path / "m.onnx", SCORES, ir=ir, opset=opset)).runtime_version == version


def test_a_phone_with_an_older_runtime_than_the_publishers_is_served(server, tmp_path):
    from tests.servers import Runtime, phone

    family = ss.Family.from_files([linear_file(tmp_path / "m.onnx", SCORES)], val=(X, Y))
    server.ship("older", family)
    offers = [
        server.offer("older", phone(runtimes=(Runtime("onnxruntime", version),)), family.contract)
        for version in ("1.17", "1.16")
    ]
    assert [bool(each.stable and each.stable.choices) for each in offers] == [True, False]


@pytest.mark.parametrize("ranges", [[(9, -9)], [(math.nan, 9)], [(0, 1, 2)], [None, None], {"x": (0, 1)}, [9]], ids=str)
def test_ranges_that_make_no_sense_are_refused(tmp_path, ranges):
    with pytest.raises(InputError, match="ranges="):
        ss.Family.from_files([linear_file(tmp_path / "m.onnx", SCORES)], val=(X, Y), ranges=ranges)


def test_inputs_that_change_places_between_releases_do_not_reach_installed_apps(server, tmp_path):
    def family(order, **options):
        val = tuple(NAMED[name] for name in order), Y
        return ss.Family.from_files([linear_file(tmp_path / "m.onnx", SCORES, inputs=list(order))], val=val, **options)

    shipped = family("abc")
    server.ship("moved", shipped)
    with pytest.raises(InputError, match="its input 'b' has another position than in release 1"):
        server.publish("moved", family("bac"))
    with pytest.raises(InputError, match="the input 'b' has another position than in `previous`"):
        family("bac", previous=shipped)


def test_unnamed_outputs_that_change_places_are_found_beside_the_previous_family(tmp_path):
    shipped = ss.Family.from_files([linear_file(tmp_path / "1.onnx", [SCORES, BOXES, EYES], outputs="abc")], val=(X, Y))
    with pytest.raises(InputError, match="output 1 is what output 2 was in `previous`"):
        ss.Family.from_files(
            [linear_file(tmp_path / "2.onnx", [SCORES, EYES, BOXES], outputs="pqr")], val=(X, Y), previous=shipped
        )


def test_an_output_with_no_dimension_for_rows_is_kept(tmp_path):
    model = scorer(lambda m, x: (x @ m.weights, x.view(3, 1, 4) * 2))
    family = ss.Family.from_files([plain_pte(tmp_path / "state.pte", model, X[:1])], val=(X, Y))
    assert ([each.shape for each in family.contract.outputs], family.variants[0].metric) == ([(1, 4), (3, 1, 4)], 1)
