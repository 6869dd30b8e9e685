"""Two large public models, quantized with no training: distilgpt2 and ResNet-50.

python -m benchmarks.pretrained --data DIR [distilgpt2] [resnet50]
"""

import argparse
import random
from pathlib import Path

import numpy as np
import timm
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shrinkship as ss
from benchmarks import stock
from benchmarks.compression import OUT, float_metric
from shrinkship.compression.data import Split
from shrinkship.compression.quiet import quietly
from shrinkship.compression.variants.evaluate import Evaluator
from shrinkship.isolated_runtime import load_isolated

TOKENS = 16


def contexts(path: Path, tokenizer, count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """One window of 16 tokens, and the token after it, from each of `count` sentences."""
    chance, lines = random.Random(seed), sorted(set(path.read_text("utf-8").splitlines()))
    long = [ids for ids in tokenizer(chance.sample(lines, 10 * count)).input_ids if len(ids) > TOKENS][:count]
    rows = torch.tensor([ids[(start := chance.randrange(len(ids) - TOKENS)) : start + TOKENS + 1] for ids in long])
    return rows[:, :-1].contiguous(), rows[:, -1].contiguous()


def distilgpt2(data: Path) -> str:
    name, task = "distilbert/distilgpt2", ss.NextWord(top_k=3, tokenizer="gpt2")
    teacher, tokenizer = AutoModelForCausalLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    x, y = contexts(data / "conversation_train.txt", tokenizer, 1200, seed=0)
    test = contexts(data / "conversation_test.txt", tokenizer, 1500, seed=1)
    tiers = [ss.Tier("all", max_drop=0.015)]
    family = ss.compress(
        teacher, train=(x[:200], y[:200]), val=(x[200:], y[200:]), task=task, tiers=tiers, max_minutes=4
    )
    [ours] = family.variants
    before = float_metric(lambda rows: teacher(rows, logits_to_keep=1).logits[:, -1], task, test)
    after = Evaluator(family.contract, task, Split(test, "val").read()).measure(ours.path).score.value
    return (
        f"distilgpt2: top-3 {before:.4f} to {after:.4f} on {len(test[1])} test contexts; {ours.download_bytes:,} B to "
        f"download, a file of {ours.size_bytes:,} B, p50 {ours.p50_ms:.1f} ms; {ours.stages[-1].detail}"
    )


@torch.no_grad()
def resnet50(data: Path) -> str:
    """The images are CIFAR's, enlarged. Being blurred and not ImageNet's, they often leave the model unsure."""
    teacher, file = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), np.load(data / "cifar10_subset.npz")

    def images(pixels: np.ndarray) -> torch.Tensor:
        mean, spread = (torch.tensor(teacher.default_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        large = torch.nn.functional.interpolate(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, 224, mode="bicubic")
        return ((large - mean) / spread).contiguous()

    calibration, test = images(file["x_train"][::250]), images(file["x_test"][::10])
    path = ss.export(ss.quantize(teacher, train=(calibration, torch.zeros(len(calibration)))), OUT / "resnet50.pte")
    with quietly():
        whole = stock.export(teacher, test, OUT / "resnet50-fp32.pte", int8=False).stat().st_size
        peer = stock.export(teacher, calibration, OUT / "resnet50-peer.pte")
    theirs = torch.cat([teacher(rows) for rows in test.split(8)]).argmax(1, keepdim=True).numpy()

    def agreement(file: Path) -> str:
        with load_isolated("executorch", file, [test[:1].numpy()]) as model:
            scores = np.concatenate([outputs[0] for outputs in model.run([[row.numpy()] for row in test.split(1)])])
        same = np.argsort(-scores, kind="stable")[:, :5] == theirs
        return f"first for {same[:, 0].mean():.1%}, and in the top five for {same.any(1).mean():.1%}"

    return (
        f"resnet50: {path.stat().st_size:,} B from {whole:,} B; on {len(test)} images fp32's top class is "
        f"{agreement(path)}; in the stock export it is {agreement(peer)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["distilgpt2", "resnet50"])
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in arguments.names:
        print({"distilgpt2": distilgpt2, "resnet50": resnet50}[chosen](arguments.data), flush=True)
