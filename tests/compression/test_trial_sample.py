"""The trial's sample, on models written in NumPy, whose faults and rounding a test can choose."""

import msgspec
import numpy as np
import pytest
from scipy.special import expit, softmax

from shrinkship.compression.errors import ExportError
from shrinkship.compression.variants.trial_sample import make_sample
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.manifest import Sample
from shrinkship_bridge.runtimes.sample import matches, probe_inputs, sample_inputs

SEEDS = range(4)
FEATURES = TensorSpec("x", "float32", (1, 48))
TOKENS = TensorSpec("tokens", "int64", (1, 6), low=0, high=499)
GRID = np.stack(np.meshgrid(*[np.linspace(-2, 2, 256)] * 2))


def int8(values, step):
    return np.round(values / step) * step


def boxes_and_scores(logits):
    return np.concatenate([320 + 40 * logits[:200], expit(3 * logits[200:] - 4)]).reshape(6, 50)


# Each is the input, the number of logits with a spread of one, and what the model makes of them.
KINDS = {
    "1,000-class softmax": (FEATURES, 1000, lambda logits: softmax(4 * logits)),
    "nearly flat softmax": (FEATURES, 1000, lambda logits: softmax(0.2 * logits)),
    "int8 softmax": (FEATURES, 1000, lambda logits: int8(softmax(4 * logits), 1 / 256)),
    "10 logits": (FEATURES, 10, lambda logits: 3 * logits),
    "two classes": (FEATURES, 2, lambda logits: softmax(6 * logits)),
    "one rare event": (FEATURES, 1, lambda logits: expit(3 * logits - 8)),
    "yes or no": (FEATURES, 2, lambda logits: logits.argmax(keepdims=True)),
    "a class number": (FEATURES, 30, lambda logits: logits.argmax(keepdims=True)),
    "word logits": (TOKENS, 20_000, lambda logits: 3 * logits - 100 + np.linspace(8, -8, len(logits))),
    "word probabilities": (TOKENS, 8000, lambda logits: softmax(3 * logits + np.linspace(4, -4, len(logits)))),
    "an embedding": (FEATURES, 128, lambda logits: logits / np.linalg.norm(logits)),
    "an embedding with dead channels": (TOKENS, 128, lambda logits: logits * np.r_[1e-33, 1e-7, 1e-5, [0.3] * 125]),
    "a map with one spot": (FEATURES, 2, lambda at: np.exp(-2 * np.square(GRID - at[:, None, None]).sum(0))),
    "boxes beside scores": (FEATURES, 300, boxes_and_scores),
}


class Model:
    def __init__(self, kind, seed):
        self.spec, width, self.head = KINDS[kind]
        random = np.random.default_rng(seed)
        self.table, self.weights = random.normal(size=(500, 8)), random.normal(size=(48, width)).astype("f") / 7
        rows = random.integers(500, size=(64, 1, 6)) if self.spec is TOKENS else random.normal(size=(64, 1, 48))
        self.rows = rows.astype(self.spec.dtype)
        self.real = [self([row])[0] for row in self.rows]
        self.contract = Contract((self.spec,), (TensorSpec("y", self.real[0].dtype.name, self.real[0].shape),))

    def __call__(self, inputs, noise=None):
        """`noise` stands for another chip's rounding: an error in each logit of 3% of the logits' spread."""
        hidden = np.tanh(self.table[inputs[0]].ravel() if self.spec is TOKENS else inputs[0][0])
        logits = 1.5 * hidden.astype("f") @ self.weights
        output = self.head(logits + noise.normal(0, 0.03, len(logits)) if noise else logits)[None]
        return [output if output.dtype.kind == "i" else output.astype("f")]

    def signed(self):
        """The sample as a device reads it, and its inputs."""
        made = make_sample(
            self.contract, lambda calls: list(map(self, calls)), [self.rows], [np.concatenate(self.real[:32])]
        )
        sample = msgspec.json.decode(msgspec.json.encode(made), type=Sample)
        probed = (probe_inputs(self.contract, each, sample.ranges) for each in sample.probes)
        return sample, [sample_inputs(self.contract, sample.seed), *probed]


def passes(sample, outputs):
    return matches(sample, outputs[0], outputs[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_broken_outputs_fail_and_other_rounding_passes(kind):
    random, passed = np.random.default_rng(9), 0
    for seed in SEEDS:
        model, stranger = Model(kind, seed), Model(kind, 100 + seed)
        sample, calls = model.signed()
        for level in [0, *np.quantile(model.real, np.linspace(0, 1, 11))]:
            assert not passes(sample, [[np.full_like(model.real[0], level)]] * len(calls))
        assert not any(passes(sample, [[stuck]] * len(calls)) for stuck in model.real)
        for source in (model, stranger):
            draws = random.integers(32, 64, size=(250, len(calls)))
            passed += sum(passes(sample, [[source.real[row]] for row in rows]) for rows in draws)
        assert all(passes(sample, [model(call, random) for call in calls]) for _ in range(25))
        assert passes(sample, [[each.astype("e")] for call in calls for each in model(call)])
        assert len(msgspec.json.encode(sample)) < 3500
    assert passed < 0.001 * 500 * len(SEEDS)


def test_scores_of_zero_do_not_hide_behind_correct_boxes():
    model = Model("boxes beside scores", 0)
    sample, calls = model.signed()
    assert not passes(sample, [[model(call)[0] * (np.arange(6) < 4)[:, None]] for call in calls])


def test_a_score_that_noise_hardly_ever_raises_is_still_checked_beside_its_box():
    model = Model("boxes beside scores", 0)
    model.rows[::2, :, 0] += 30
    model.__class__ = type(
        "Quiet", (Model,), {"__call__": lambda _, x: [np.c_[99 + x[0][:, 1:5], expit(x[0][:, :1] - 25)]]}
    )
    model.real = [model([row])[0] for row in model.rows]
    model.contract = Contract((FEATURES,), (TensorSpec("y", "float32", (1, 5)),))
    sample, calls = model.signed()
    assert not passes(sample, [[model(call)[0] * (np.arange(5) < 4)] for call in calls])


def test_a_model_that_answers_every_input_alike_gets_no_sample():
    model = Model("one rare event", 0)
    model.head = np.zeros_like
    with pytest.raises(ExportError, match="could not tell it from a broken one"):
        model.signed()


def test_probes_stay_inside_the_contracts_range():
    model = Model("10 logits", 0)
    model.contract = Contract((TensorSpec("x", "float32", (1, 48), low=-1, high=0.5),), model.contract.outputs)
    assert all(-1 <= x.min() <= x.max() <= 0.5 for [x] in model.signed()[1])
