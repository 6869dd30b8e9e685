"""How often a device's trial passes broken outputs, and whether it passes correct runtimes that round differently.

python -m benchmarks.trial --data DIR [NAME ...]

Each public model is exported in fp32 and int8 for both runtimes, and imported as an app team's own file would be.
The families stay in build/trial, for `benchmarks.trial_elsewhere` to try on other CPUs.
"""

import argparse
import functools
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import shrinkship as ss
from benchmarks.pretrained import contexts
from shrinkship_bridge import runtimes
from shrinkship_bridge.protocol.manifest import Sample
from shrinkship_bridge.runtimes.sample import matches, probe_inputs, sample_inputs

OUT = Path(__file__).parent.parent / "build" / "trial"
ROWS, FAULTS = 96, 4000  # half of the rows are `val`, and the others give the simulated faults


class Unscored(ss.Task):
    """The trial does not depend on the metric."""

    embeddings = ()

    def metric(self, outputs, labels):
        return 0.0


class Head(nn.Module):
    def __init__(self, body: nn.Module, head: Callable) -> None:
        super().__init__()
        self.body, self.head = body.eval(), head

    def forward(self, x):
        return self.head(self.body, x)


def vision(head: Callable, data: Path) -> tuple[nn.Module, torch.Tensor]:
    with zipfile.ZipFile(data / "imagenet_sample.zip") as photos:
        names = sorted(name for name in photos.namelist() if not name.endswith("/"))[1::10][:ROWS]
        pixels = np.stack([Image.open(photos.open(name)).convert("RGB") for name in names])
    images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    return Head(timm.create_model("resnet18.a1_in1k", pretrained=True), head), images.contiguous()


def text(kind, name: str, head: Callable, data: Path) -> tuple[nn.Module, torch.Tensor]:
    tokens, _ = contexts(data / "conversation_test.txt", AutoTokenizer.from_pretrained(name), ROWS, seed=0)
    return Head(kind.from_pretrained(name), head), tokens


def class_map(body, x):
    """Where in the image a cat is."""
    scores = F.conv2d(body.forward_features(x), body.fc.weight[281:282, :, None, None], body.fc.bias[281:282])
    return F.interpolate(scores, 256, mode="bilinear").sigmoid()


GPT, SST = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "1000-class-softmax": functools.partial(vision, lambda body, x: body(x).softmax(1)),
    "1000-class-logits": functools.partial(vision, lambda body, x: body(x)),
    "one-probability": functools.partial(vision, lambda body, x: body(x)[:, 281:282].sigmoid()),
    "image-embedding": functools.partial(vision, lambda body, x: F.normalize(body.forward_features(x).mean((2, 3)))),
    "256x256-map": functools.partial(vision, class_map),
    "text-embedding": functools.partial(
        text, AutoModel, "sentence-transformers/all-MiniLM-L6-v2", lambda body, x: body(x).last_hidden_state.mean(1)
    ),
    "2-class-softmax": functools.partial(
        text, AutoModelForSequenceClassification, SST, lambda body, x: body(x).logits.softmax(1)
    ),
    "word-logits": functools.partial(
        text, AutoModelForCausalLM, GPT, lambda body, x: body(x, use_cache=False, logits_to_keep=1).logits[:, -1]
    ),
}


def broken(real: np.ndarray, calls: int) -> dict[str, Iterator[list[np.ndarray]]]:
    """For each kind of fault, the outputs of many trials. `real` has the file's outputs for real rows."""
    random = np.random.default_rng(1)
    levels = np.quantile(real, np.linspace(0, 1, 101))
    return {
        "zeros": iter([[np.zeros_like(real[0])] * calls]),
        "constants": ([np.full_like(real[0], level)] * calls for level in levels),
        "other rows'": ([real[row] for row in random.integers(len(real), size=calls)] for _ in range(FAULTS)),
        "shuffled": (
            [np.roll(real[row], random.integers(real[0].size)) for row in random.integers(len(real), size=calls)]
            for _ in range(FAULTS)
        ),
    }


def unoptimised(path: Path) -> runtimes.Engine:
    """ONNX Runtime with no fused or integer kernels in place of the file's own operators."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {session.get_inputs()[0].name: inputs[0]})


def report(name: str, data: Path) -> Iterator[str]:
    model, rows = MODELS[name](data)
    x, unseen = rows[::2].contiguous(), rows[1::2].contiguous()
    student = ss.quantize(model, train=x, task=Unscored())
    paths = [
        ss.export(each, OUT / f"{name}-{kind}{suffix}", example_inputs=x[:1])
        for kind, each in (("fp32", model), ("int8", student))
        for suffix in (".pte", ".onnx")
    ]
    ranges = None if x.is_floating_point() else [(0, model.body.config.vocab_size - 1)]
    for path in paths:
        try:
            family = ss.Family.from_files([path], val=(x, torch.zeros(len(x))), task=Unscored(), ranges=ranges)
        except ss.ExportError as error:
            yield f"{path.name}: refused: {error}"
            continue
        family.save(OUT / f"{path.name}-family")
        signed, contract = family.record.variants[0].signed, family.contract
        sample, engine = signed.sample, runtimes.load(signed.runtime, path)
        inputs = [
            sample_inputs(contract, sample.seed),
            *(probe_inputs(contract, p, sample.ranges) for p in sample.probes),
        ]
        real = np.stack([engine([row.numpy()])[0] for row in unseen.split(1)])
        evenly = Sample(sample.seed, sample.outputs, sample.tolerances)
        shares = []
        for fault, trials in broken(real, len(inputs)).items():
            passed = [
                [matches(each, [trial[0]], ([output] for output in trial[1:])) for each in (sample, evenly)]
                for trial in trials
            ]
            shares.append(f"{fault} {' / '.join(f'{share:.2%}' for share in np.mean(passed, 0))}")
        others = {
            "fp16 outputs": lambda call: [each.astype("e").astype("f") for each in engine(call)],  # noqa: B023
            **({"unoptimised": unoptimised(path)} if path.suffix == ".onnx" else {}),
        }
        failed = [kind for kind, run in others.items() if not matches(sample, run(inputs[0]), map(run, inputs[1:]))]
        yield (
            f"{path.name}: {len(inputs)} calls, {len(msgspec.json.encode(sample))} B; passed, and by the evenly spaced "
            f"values alone: {'; '.join(shares)}; correct runtimes that failed: {failed or 'none'} of {len(others)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for chosen in arguments.names:
        for line in report(chosen, arguments.data):
            print(line, flush=True)
